"""`torch.compile(fullgraph=True)` against the oracles, and `torch.library.opcheck`."""

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

from rl_engine import backends, ops, verify
from rl_engine.verify import Maker, actions, attention, decoding, logprobs, losses, sampling, scans
from rl_engine.verify.compare import named_outputs
from rl_engine.verify.inputs import map_tensors

pytestmark = pytest.mark.slow

CASES = {str(case): case for case in verify.cases()}
COMPILED = [
    "logprob_entropy-every_option-bfloat16",
    "logprob_entropy-sliced-float32",
    "linear_logprob_entropy-fp32_head-bfloat16",
    "gae-every_option_bt-float32",
    "vtrace-mixed_tb-bfloat16",
    "group_advantages-leave_one_out_batch_unscored-float32",
    "policy_loss-clip_every_option-float32",
    "policy_loss-gspo_packed-bfloat16",
    "policy_loss-tensor_normalizer-float32",
    "linear_policy_loss-every_head_option-float32",
    "linear_policy_loss-frozen_head-bfloat16",
    "linear_policy_loss-gspo_packed-float32",
    "attention-mixed-bfloat16",
    "attention-one_tensor-float32",
    "attention-packed_not_causal-float32",
    "attention-sinks_every_option-bfloat16",
    "attention-sinks_frozen-float32",
    "attention-sinks_alone_train-float32",
    "decode_attention-every_option-bfloat16",
    "decode_attention-sinks_every_option-float32",
    "rms_norm-every_option-bfloat16",
    "add_rms_norm-autocast-bfloat16",
    "add_rms_norm-weight_alone-float32",
    "add_rms_norm-normed_unused-float32",
    "rotary_embedding-every_option-bfloat16",
    "rotary_embedding-k_frozen-float32",
    "rotary_embedding_to_cache-slots_out_of_range-float32",
    "gated_activation-gelu_tanh-bfloat16",
    "causal_conv-every_option-bfloat16",
    "causal_conv-only_the_filter_trains-float32",
    "causal_conv_step-every_option-bfloat16",
    "gated_delta_step-normalize-bfloat16",
    "gated_linear_attention_step-every_option-float32",
    "gated_delta_rule-every_option-bfloat16",
    "gated_linear_attention-q_is_k-float32",
    "grouped_linear-every_option-bfloat16",
]
# Traced, these take the PyTorch path whatever is forced, so that a compiler can fuse them.
FUSED = [
    "mlp-elu_last-float32",
    "action_logprob_entropy-mixed_own_std-float32",
    "actor_critic_loss-every_part-float32",
    "value_loss-every_option-bfloat16",
    "adam_step-shared_gradient-float32",
]
SIZES = {
    "logprob_entropy": {"kept": 0.8, "temperature": 0.7},
    "gae": scans.ENDS,
    "policy_loss": {"kept": 0.8, **losses.KL},
    "linear_policy_loss": {"kept": 0.8},
    "add_rms_norm": {},
    "gated_activation": {"merged": True},
}


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


@pytest.fixture
def compile_op(monkeypatch):
    """Replaces an op with its compiled form, which `verify.check` then finds."""

    def compile_op(op, backend="aot_eager", **options):
        compiled = torch.compile(getattr(ops, op), fullgraph=True, backend=backend, **options)
        monkeypatch.setattr(ops, op, compiled)

    return compile_op


def runs_our_kernels(function):
    with profile(activities=[ProfilerActivity.CPU]) as profiler:
        function()
    return any(event.name.startswith("rl_engine::") for event in profiler.events())


@pytest.mark.parametrize("name", COMPILED)
def test_compiled_case(target, compile_op, name):
    compile_op(CASES[name].op)
    result = verify.check(CASES[name], *target)
    assert result.passed, str(result)


@pytest.mark.parametrize("name", FUSED)
def test_compiled_case_of_a_small_op(compile_op, name):
    compile_op(CASES[name].op)
    result = verify.check(CASES[name], "native")
    assert result.passed, str(result)
    assert result.ran == {"torch"}


@pytest.mark.parametrize("deterministic", [False, True])
def test_compiled_sample_actions(deterministic):
    inputs = actions.build_sampled(Maker(), allowed=0.7, deterministic=deterministic)
    del inputs["generator"]
    compiled = torch.compile(ops.sample_actions, fullgraph=True, backend="aot_eager")
    results = []
    for sample in (ops.sample_actions, compiled):
        with torch.random.fork_rng():
            torch.manual_seed(0)
            results.append(tuple(sample(**inputs)))
    torch.testing.assert_close(*results)


def test_the_step_that_a_compiler_sees_passes_the_whole_table(monkeypatch):
    monkeypatch.setattr(torch.compiler, "is_compiling", lambda: True)
    results = [verify.check(case, "torch") for case in verify.cases("adam_step")]
    assert not [str(result) for result in results if not result.passed]


def test_inductor(target, compile_op):
    if target.backend == "torch":
        case = CASES["logprob_entropy-every_option-float32"]
    else:
        case = CASES["linear_policy_loss-every_head_option-float32"]
    compile_op(case.op, backend="inductor")
    result = verify.check(case, *target)
    assert result.passed, str(result)


@pytest.mark.parametrize("op", SIZES)
def test_dynamic_shapes(target, compile_op, op):
    compile_op(op, dynamic=True)
    for index, shape in enumerate([(4, 9), (6, 13)]):
        # The PyTorch paths loop over steps or chunks, which a trace unrolls for each size.
        stance = "fail_on_recompile" if index and target.backend != "torch" else "default"
        with torch.compiler.set_stance(stance):
            result = verify.check(
                verify.TABLES[op].case("sized", shape=shape, **SIZES[op]), *target
            )
        assert result.passed, str(result)


@pytest.mark.parametrize(
    ("op", "shapes"),
    [
        (
            "attention",
            [attention.group(9, 4, 7), attention.tree((5, 0, 8, 1, 9), (-1, 0, 1, -1, 2))],
        ),
        ("decode_attention", [{"spans": decoding.groups((n, *range(n)))} for n in (5, 7)]),
    ],
    ids=["attention", "decode_attention"],
)
def test_one_trace_serves_every_tree(target, compile_op, op, shapes):
    compile_op(op, dynamic=True)
    for stance, shape in zip(("default", "fail_on_recompile"), shapes, strict=True):
        with torch.compiler.set_stance(stance):
            result = verify.check(verify.TABLES[op].case("sized", window=11, **shape), *target)
        assert result.passed, str(result)


@pytest.mark.parametrize("options", [{"temperature": 0}, {}, sampling.EVERY_FILTER], ids=str)
def test_compiled_sample(target, options):
    logits = sampling.build(Maker(target.device))["logits"]
    results = []
    for sample in (ops.sample, torch.compile(ops.sample, fullgraph=True, backend="aot_eager")):
        with torch.random.fork_rng():
            torch.manual_seed(0)
            results.append(tuple(sample(logits, **options)))
    torch.testing.assert_close(*results)


def test_a_compiled_op_follows_a_change_of_back_end():
    inputs = logprobs.build(Maker())
    compiled = torch.compile(ops.logprob_entropy, fullgraph=True, backend="aot_eager")
    for backend in ("native", "torch", "native"):
        with backends.use(backend):
            compiled(**inputs)
            assert runs_our_kernels(lambda: compiled(**inputs)) == (backend == "native")


@pytest.mark.parametrize("bad", [-100, 5, 2**40])
def test_a_bad_token_gives_nan_or_an_error_when_compiled(target, bad):
    compiled = torch.compile(ops.logprob_entropy, fullgraph=True, backend="aot_eager")
    logits = torch.zeros(2, 5, device=target.device)
    try:
        result = compiled(logits, torch.tensor([1, bad], device=target.device))
    except (RuntimeError, ValueError, IndexError) as error:
        if isinstance(error, torch._dynamo.exc.TorchDynamoException):
            raise
    else:
        assert result.logprobs.isnan().tolist() == [False, True]


def test_opcheck_on_every_registered_op(spy, monkeypatch):
    # The ops that stand in for the kernels are called only while a trace is being made.
    with monkeypatch.context() as patch, backends.use("native"):
        for tracing in (False, True):
            patch.setattr(torch.compiler, "is_compiling", lambda tracing=tracing: tracing)
            for case in verify.kernel_cases("cpu"):
                dtype = verify.TABLES[case.op].kernel_dtypes[:2][-1]  # bf16, if they take it
                if "quick" in case.tags and case.dtype == dtype:
                    inputs = case.inputs()
                    with spy:
                        output, *_ = named_outputs(getattr(ops, case.op)(**inputs)).values()
                        if output.requires_grad:
                            output.sum().backward()
    with spy:
        torch.ops.rl_engine.matmul_kernel(
            torch.ones(2, 3), torch.ones(3, 5), True, torch.ones(2, 5)
        )
        torch.ops.rl_engine.linear_kernel(
            torch.ones(2, 3), [torch.ones(5, 3)], [torch.ones(5)], torch.ones(2, 5)
        )
    calls = {op.name(): (op, args, kwargs) for op, args, kwargs, _ in spy.kernels}
    registered = torch._C._dispatch_get_all_op_names()
    # A `bind_*` op runs nothing: it keeps a kernel's arguments, for calls that skip the dispatcher.
    ours = {name for name in registered if name.startswith("rl_engine::")}
    ours.remove("rl_engine::guard")  # It is decomposed before any dispatch mode sees it.
    assert set(calls) == {name.replace("::bind_", "::") for name in ours}

    for name, (op, args, kwargs) in calls.items():
        args = tuple(map_tensors(x, torch.Tensor.detach) for x in args)
        # A raw kernel writes into its arguments and is never traced, so it has a schema alone.
        only = {"test_utils": "test_schema"} if name.endswith("_kernel") else {}
        assert set(torch.library.opcheck(op, args, kwargs, **only).values()) == {"SUCCESS"}

"""Second derivatives, forward mode and `torch.func` through every op: right, or refused by name."""

from typing import NamedTuple

import pytest
import torch
from torch import func
from torch.autograd import forward_ad

from rl_engine import backends, ops, verify
from rl_engine.verify.compare import in_fp64, named_outputs
from rl_engine.verify.inputs import map_tensors, tensors

FIRST_ORDER = {"linear_logprob_entropy", "policy_loss", "linear_policy_loss", "attention"}
FIRST_ORDER |= {"grouped_linear"}
FIRST_ORDER |= {"causal_conv"}
FIRST_ORDER |= {"gated_delta_rule", "gated_linear_attention"}
CONSTANT = {"sample", "gae", "vtrace", "group_advantages", "decode_attention", "sample_actions"}
CONSTANT |= {"rotary_embedding_to_cache", "causal_conv_step"}
CONSTANT |= {"gated_delta_step", "gated_linear_attention_step"}
# Under torch.compile these are first-order too.
ONLY_EAGERLY = {
    "logprob_entropy",
    "rms_norm",
    "add_rms_norm",
    "rotary_embedding",
    "gated_activation",
}
QUICK = {c.op: c for c in verify.cases() if "quick" in c.tags and c.dtype == torch.float32}
DIFFERENTIABLE = [op for op in verify.TABLES if op not in CONSTANT | {"adam_step"}]
START, V = torch.tensor([0.3, -0.5, 0.8]), torch.tensor([1.0, 0.5, -2.0])


def wave(like, pace):
    return torch.arange(like.numel()).mul(pace).cos().view(like.shape).to(like)


def as_function(op, inputs, results, moves):
    """The op as a scalar function of three numbers, which reach its inputs through tanh.

    So a derivative that leaves out the op's own term still exists, and is wrong.
    """
    index = {id(x): i for i, x in enumerate(tensors(inputs).values())}

    def f(theta):
        def move(x):
            if not (x.is_floating_point() and moves(x)):
                return x.detach()
            ways = torch.stack([wave(x, 1 + index[id(x)] + k / 3) for k in range(3)], -1)
            return x.detach() + ways @ (theta.tanh() - START.to(theta).tanh()).to(x) / 2

        found = op(**{name: map_tensors(x, move) for name, x in inputs.items()})
        found = found if isinstance(found, dict) else named_outputs(found)
        return sum((found[name] * wave(found[name], 0.7)).sum() for name in results).cpu()

    return f


class Exact(NamedTuple):
    """The oracle's value and derivatives at START, by plain backward passes in fp64."""

    value: torch.Tensor
    gradient: torch.Tensor
    hessian: torch.Tensor


def function_and_exact(name, device, op=None, only_first=False):
    """Every floating input moves, so those that must count as constants carry tangents too."""
    inputs = QUICK[name].inputs(device)
    wide, oracle = in_fp64(inputs), verify.TABLES[name].judge.oracle
    results = [key for key, x in oracle(**wide).items() if x.requires_grad]
    first, wide_first = (next(iter(tensors(x).values())) for x in (inputs, wide))
    refused = {id(inputs.get(table)) for table in ("cos", "sin")}  # if they need a gradient
    f = as_function(
        op or getattr(ops, name),
        inputs,
        results,
        lambda x: x is first if only_first else id(x) not in refused,
    )
    g = as_function(
        oracle, wide, results, lambda x: x is wide_first if only_first else x.requires_grad
    )
    at, autograd = START.double(), torch.autograd.functional
    return f, Exact(g(at), autograd.jacobian(g, at), autograd.hessian(g, at))


def leaf():
    return START.clone().requires_grad_()


def penalty(f):
    theta = leaf()
    (slope,) = torch.autograd.grad(f(theta), theta, create_graph=True)
    return torch.autograd.grad(slope.square().sum(), theta)[0]


def dual(f, at=START, tangent=V):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(f(forward_ad.make_dual(at, tangent))).tangent


def pullback(f):
    theta = leaf()
    out = f(theta)
    return lambda upstream, **options: torch.autograd.grad(out, theta, upstream, **options)[0]


def along_v(exact):
    return exact.gradient @ V.double()


# Each gives what it finds through `f`, and what it should find.
MODES = {
    "penalty": lambda f, x: (penalty(f), 2 * x.hessian @ x.gradient),
    "dual": lambda f, x: (dual(f), along_v(x)),
    "dual_without_grad": lambda f, x: (dual(torch.no_grad()(f)), along_v(x)),
    "dual_through_backward": lambda f, x: (
        dual(lambda theta: torch.autograd.grad(f(theta), theta)[0], leaf()),
        x.hessian @ V.double(),
    ),
    "dual_upstream": lambda f, x: (dual(pullback(f), V[0], V[1]), V[1] * x.gradient),
    "batched_upstream": lambda f, x: (
        pullback(f)(V, is_grads_batched=True),
        V[:, None] * x.gradient,
    ),
    "jvp": lambda f, x: (func.jvp(f, (START,), (V,))[1], along_v(x)),
    "jacrev": lambda f, x: (func.jacrev(f)(START), x.gradient),
    "hessian": lambda f, x: (func.hessian(f)(START), x.hessian),
    "vmap": lambda f, x: (func.vmap(f)(START.expand(2, 3)), x.value.expand(2)),
    "vmap_grad": lambda f, x: (
        func.vmap(func.grad(f))(START.expand(2, 3)),
        x.gradient.expand(2, 3),
    ),
}


def assert_right(found, expected):
    torch.testing.assert_close(found.double(), expected, rtol=0, atol=1e-4 * expected.abs().max())


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_every_mode_is_right_or_refused(name, target):
    f, exact = function_and_exact(name, target.device)
    for mode in MODES.values():
        if name in FIRST_ORDER:
            with pytest.raises(NotImplementedError, match=f"^{name} "):
                mode(f, exact)
        else:
            assert_right(*mode(f, exact))


@pytest.mark.parametrize("name", sorted(CONSTANT))
def test_results_without_a_gradient_have_no_tangent(name, target):
    inputs = QUICK[name].inputs(target.device)
    found = named_outputs(getattr(ops, name)(**inputs))
    results = [key for key, x in found.items() if x.is_floating_point()]
    f = as_function(getattr(ops, name), inputs, results, lambda x: True)
    assert dual(f) is None
    assert func.jvp(f, (START,), (V,))[1] == 0


def test_adam_refuses_tangents(target):
    weight = torch.ones(3, device=target.device)

    def step(gradient):
        return ops.adam_step([weight], [gradient.to(weight)], [ops.AdamState.zeros(weight)], lr=1)

    with pytest.raises(NotImplementedError, match="adam_step"):
        dual(step)


def test_a_tangent_elsewhere_does_not_stop_a_first_order_op(target):
    inputs = QUICK["attention"].inputs(target.device)
    total = ops.attention(**inputs).sum().cpu()
    assert dual(lambda theta: ops.attention(**inputs).sum().cpu() * theta[0]) == total


@pytest.mark.slow
@pytest.mark.parametrize("name", DIFFERENTIABLE)
@pytest.mark.parametrize("compiler", ["eager", "aot_eager"])
def test_a_penalty_through_a_compiled_op_is_right_or_refused(name, compiler):
    torch.compiler.reset()
    op = torch.compile(getattr(ops, name), backend=compiler, fullgraph=True)
    f, exact = function_and_exact(name, "cpu", op, only_first=True)
    with backends.use("native"):
        if compiler == "eager" and name not in FIRST_ORDER | ONLY_EAGERLY:
            assert_right(*MODES["penalty"](f, exact))
        else:
            with pytest.raises(RuntimeError, match=r"no second derivatives|double backward"):
                penalty(f)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["logprob_entropy", "mlp", "policy_loss"])
def test_forward_mode_inside_a_compiled_function(name):
    torch.compiler.reset()
    op = torch.compile(getattr(ops, name), backend="aot_eager")
    f, exact = function_and_exact(name, "cpu", op)
    f(START)  # A graph that was compiled without tangents must not serve.
    with pytest.raises(RuntimeError, match=r"reverse mode only|drops the tangents"):
        dual(f)
    if name not in FIRST_ORDER:
        assert_right(*MODES["jvp"](f, exact))


def test_the_differentiable_log_probs_pass_the_whole_table():
    with forward_ad.dual_level():
        cases = [case for case in verify.cases("logprob_entropy") if "heavy" not in case.tags]
        results = [verify.check(case, "torch") for case in cases]
    assert not [str(result) for result in results if not result.passed]

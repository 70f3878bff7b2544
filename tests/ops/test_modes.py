"""The ops under autocast, inference mode, checkpointing and repeated backward passes."""

import math
from contextlib import nullcontext

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from rl_engine import ops, verify
from rl_engine.verify import Maker
from rl_engine.verify.compare import in_fp64, named_outputs
from rl_engine.verify.inputs import tensors

DIFFERENTIABLE = ["logprob_entropy", "linear_logprob_entropy", "policy_loss", "linear_policy_loss"]
DIFFERENTIABLE += ["action_logprob_entropy", "actor_critic_loss", "value_loss"]
DIFFERENTIABLE += ["rms_norm", "add_rms_norm", "rotary_embedding", "gated_activation"]
DIFFERENTIABLE += ["grouped_linear"]
DIFFERENTIABLE += ["causal_conv"]
DIFFERENTIABLE += ["gated_delta_rule", "gated_linear_attention"]
QUICK = [c for c in verify.cases() if "quick" in c.tags and c.dtype == torch.float32]
GSPO = verify.TABLES["linear_policy_loss"].case("gspo", kept=0.8, loss={"objective": "gspo"})
UNSAVED_RESULTS = [*(case for case in QUICK if case.op in DIFFERENTIABLE), GSPO]
WITH_GRADIENTS = UNSAVED_RESULTS + [case for case in QUICK if case.op in ("attention", "mlp")]


def leaves(inputs):
    return [x for x in tensors(inputs).values() if x.requires_grad]


def total(result):
    if torch.is_tensor(result):
        return result.sum()
    return sum(x.sum() for x in result if torch.is_tensor(x))


def outputs_and_gradients(case, device, around_forward=None):
    inputs = case.inputs(device)
    with around_forward or nullcontext():
        result = getattr(ops, case.op)(**inputs)
    trained = leaves(inputs) and not case.writes and case.op != "sample_actions"
    gradients = torch.autograd.grad(total(result), leaves(inputs)) if trained else ()
    return named_outputs(result), gradients


def assert_identical(got, want):
    torch.testing.assert_close(got, want, rtol=0, atol=0)


@pytest.mark.parametrize("case", [*QUICK, GSPO], ids=str)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_autocast_changes_nothing_on_the_cpu(target, case, dtype):
    want = outputs_and_gradients(case, target.device)
    autocast = torch.autocast("cpu", dtype)
    assert_identical(outputs_and_gradients(case, target.device, autocast), want)
    # Inside the block, torch narrows the backward pass of its own linear layers.
    if case.op != "mlp" or target.backend == "native":
        with autocast:
            assert_identical(outputs_and_gradients(case, target.device), want)


@pytest.mark.parametrize("case", [*QUICK, GSPO], ids=str)
@pytest.mark.parametrize("mode", [torch.inference_mode, torch.no_grad])
def test_without_gradients(target, case, mode):
    want, _ = outputs_and_gradients(case, target.device)
    with mode():
        got = named_outputs(getattr(ops, case.op)(**case.inputs(target.device)))
    assert_identical(got, want)
    assert not any(x.requires_grad for x in got.values())


@pytest.mark.parametrize("case", WITH_GRADIENTS, ids=str)
def test_backward_twice(target, case):
    inputs = case.inputs(target.device)
    loss = total(getattr(ops, case.op)(**inputs))
    first = torch.autograd.grad(2 * loss, leaves(inputs), retain_graph=True)
    kept = [gradient.clone() for gradient in first]
    second = torch.autograd.grad(loss / 2, leaves(inputs))
    assert_identical(list(first), kept)
    assert_identical([4 * gradient for gradient in second], kept)


@pytest.mark.parametrize("case", WITH_GRADIENTS, ids=str)
@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(target, case, reentrant):
    _, want = outputs_and_gradients(case, target.device)
    inputs = case.inputs(target.device)

    def forward(*values):
        return total(getattr(ops, case.op)(**dict(zip(inputs, values, strict=True))))

    checkpoint(forward, *inputs.values(), use_reentrant=reentrant).backward()
    assert_identical([x.grad for x in leaves(inputs)], list(want))


@pytest.mark.parametrize("case", UNSAVED_RESULTS, ids=str)
def test_results_may_be_changed_in_place(target, case):
    inputs = case.inputs(target.device)

    def first_output():
        return next(iter(named_outputs(getattr(ops, case.op)(**inputs)).values()))

    want = torch.autograd.grad(2 * first_output().sum(), leaves(inputs)[0])
    result = first_output()
    result *= 2
    assert_identical(torch.autograd.grad(result.sum(), leaves(inputs)[0]), want)


@pytest.mark.parametrize("op", ["logprob_entropy", "linear_logprob_entropy"])
def test_a_nan_upstream_gradient_under_the_mask_is_not_read(target, op):
    inputs = verify.TABLES[op].build(Maker(target.device), kept=0.5)
    outputs = getattr(ops, op)(**inputs)

    def gradients(under_the_mask):
        upstream = torch.where(inputs["mask"], 0.7, under_the_mask)
        return torch.autograd.grad(outputs, leaves(inputs), [upstream] * 2, retain_graph=True)

    assert_identical(gradients(math.nan), gradients(0.0))


@pytest.mark.parametrize(
    ("op", "options", "loss_scale"),
    [
        # A loss scaler must find the gradients whole, though unscaled they are far below fp16's
        # smallest number; and a small upstream gradient must find no overflow.
        ("policy_loss", {"normalizer": 2.0**30}, 2.0**30),
        ("linear_policy_loss", {"loss": {"normalizer": 2.0**30}}, 2.0**30),
        ("linear_policy_loss", {"loss": {"normalizer": 2.0**30, "objective": "gspo"}}, 2.0**30),
        ("linear_policy_loss", {"loss": {"normalizer": 2.0**-20}}, 2.0**-20),
    ],
    ids=str,
)
def test_fp16_gradients_survive_loss_scaling(target, op, options, loss_scale):
    inputs = verify.TABLES[op].build(Maker(target.device, torch.float16), **options)
    exact = in_fp64(inputs)
    got = torch.autograd.grad(getattr(ops, op)(**inputs).loss * loss_scale, leaves(inputs))
    loss = verify.TABLES[op].judge.oracle(**exact)["loss"]
    want = torch.autograd.grad(loss * loss_scale, leaves(exact))
    assert all(gradient.abs().max() > 0.1 for gradient in want)
    torch.testing.assert_close([x.cpu().double() for x in got], list(want), rtol=2e-3, atol=2e-3)


def test_weights_may_be_one_a_row(target):
    logprobs = torch.zeros(2, 3, device=target.device)
    weights = torch.tensor([0.25, 1.0], device=target.device)
    assert ops.policy_loss(logprobs, None, logprobs + 1, weights=weights).loss == -0.625

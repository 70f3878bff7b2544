"""Faults that users of other RL libraries have reported, each with its worked answer."""

import math
from functools import partial

import pytest
import torch

from rl_engine import ops

INF, NAN = math.inf, math.nan


@pytest.fixture
def tensor(target):
    return partial(torch.tensor, device=target.device)


def close(got, want):
    want = torch.as_tensor(want, dtype=got.dtype, device=got.device)
    torch.testing.assert_close(got.detach(), want, atol=1e-5, rtol=0)


def gradient(output, leaf):
    return torch.autograd.grad(output.sum(), leaf, retain_graph=True)[0]


@pytest.mark.parametrize("softcap", [None, 30.0])
@pytest.mark.parametrize("lead", [0, 8192])
def test_forbidden_tokens(tensor, lead, softcap):
    logits = tensor([[-INF] * lead + [0, 0, -INF]], requires_grad=True)
    logprobs, entropy = ops.logprob_entropy(logits, tensor([lead]), softcap=softcap)
    close(logprobs, [-0.693147])
    close(entropy, [0.693147])
    close(gradient(logprobs, logits), [[0] * lead + [0.5, -0.5, 0]])
    close(gradient(entropy, logits), [[0] * lead + [0, 0, 0]])


@pytest.mark.parametrize("softcap", [None, 30.0])
def test_a_forbidden_target_has_no_probability(tensor, softcap):
    logprobs, entropy = ops.logprob_entropy(tensor([[0, 0, -INF]]), tensor([2]), softcap=softcap)
    close(logprobs, [-INF])
    close(entropy, [0.693147])


def test_last_partial_tile(tensor):
    close(ops.logprob_entropy(tensor([[-100.0] * 1025]), tensor([1024])).logprobs, [-6.93245])


def test_offsets_past_32_bits(tensor, target):
    # The first, middle and last rows of 16,384. Memory that is never touched costs nothing.
    vocab = 151_936
    everything = torch.empty(16_384, vocab, dtype=torch.bfloat16, device=target.device)
    logits = everything[1::8191].zero_()
    assert 2 * logits.stride(0) > 2**31
    logits[-1, 7] = 30
    logprobs, _ = ops.logprob_entropy(logits.requires_grad_(), tensor([7, 7, 7]))
    close(logprobs, [-11.93121, -11.93121, 0])
    close(gradient(logprobs, logits)[:, 7], [1, 1, 0])
    assert ops.sample(logits.detach(), top_p=0.9).tokens[-1] == 7


def test_scan_offsets_past_32_bits(tensor, target):
    stride = 2**30 + 8
    memory = torch.empty(2 * stride + 3, dtype=torch.bfloat16, device=target.device)
    rewards = memory.as_strided((3, 3), (stride, 1)).copy_(tensor([[0, 0, 1]] * 3))
    values = torch.zeros_like(rewards)
    along_rows = ops.gae(rewards, values, dim=1, gamma=0.5, lam=1.0).advantages
    along_columns = ops.gae(rewards, values, dim=0, gamma=0.5, lam=1.0).advantages
    close(along_rows, [[0.25, 0.5, 1]] * 3)
    close(along_columns, [[0, 0, 1.75], [0, 0, 1.5], [0, 0, 1]])


def test_shifted_logits_and_a_summed_loss(target):
    generator = torch.Generator().manual_seed(0)
    logits = torch.randn(3, 6, 37, generator=generator).to(target.device).requires_grad_()
    tokens = torch.randint(37, (3, 6), generator=generator).to(target.device)
    view = ops.logprob_entropy(logits[:, :-1], tokens[:, 1:])
    copy = ops.logprob_entropy(logits[:, :-1].contiguous(), tokens[:, 1:].contiguous())
    for got, want in zip(view, copy, strict=True):
        close(got, want.detach())
        dense = torch.autograd.grad(want, logits, torch.ones_like(want), retain_graph=True)[0]
        close(gradient(got, logits), dense)


def test_transposed_rewards(tensor):
    rewards = tensor([[0.0, 0.0], [0.0, 0.0], [1.0, 2.0]]).T
    advantages, _ = ops.gae(rewards, tensor([[0.0] * 3] * 2), dim=1, gamma=0.5, lam=1.0)
    close(advantages, [[0.25, 0.5, 1], [0.5, 1, 2]])


def test_uneven_upstream_gradient(tensor):
    weight = tensor([[0.0], [0.0]], requires_grad=True)
    logprobs, _ = ops.linear_logprob_entropy(tensor([[1.0], [1.0]]), weight, tensor([0, 0]))
    logprobs.backward(tensor([0.0, 1.0]))
    close(weight.grad, [[0.5], [-0.5]])


def test_input_is_not_overwritten(tensor):
    z = tensor([1.0, 0.0], requires_grad=True)
    (z.square().sum() + ops.logprob_entropy(z, tensor(0)).logprobs).backward()
    close(z.grad, [2.26894, -0.26894])
    assert z.tolist() == [1, 0]


@pytest.mark.parametrize(
    ("logit", "option", "want"),
    [(60.0, {"softcap": 30.0}, -28.92083), (8.0, {"scale": 0.125}, -1.31326)],
)
def test_cap_and_scale(tensor, logit, option, want):
    close(ops.logprob_entropy(tensor([[logit, 0]]), tensor([1]), **option).logprobs, [want])
    head = tensor([[1.0]]), tensor([[logit], [0]]), tensor([1])
    close(ops.linear_logprob_entropy(*head, **option).logprobs, [want])
    close(ops.linear_policy_loss(*head, None, tensor([1.0]), **option).stats["logprobs"], [want])


def test_head_bias(tensor):
    bias = tensor([2.0, 0.0], requires_grad=True)
    head = tensor([[0.0]]), tensor([[0.3], [0.7]]), tensor([0])
    logprobs, _ = ops.linear_logprob_entropy(*head, bias=bias)
    close(logprobs, [-0.12693])
    close(gradient(logprobs, bias), [0.11920, -0.11920])
    loss, _ = ops.linear_policy_loss(*head, None, tensor([-1.0]), bias=bias)
    close(gradient(loss, bias), [0.11920, -0.11920])


def test_masking_is_not_multiplying(tensor):
    logprobs = tensor([[-1.0, -1.0]], requires_grad=True)
    loss, _ = ops.policy_loss(logprobs, tensor([[-1, NAN]]), tensor([2.0]), mask=tensor([[1, 0]]))
    close(loss, -2)
    close(gradient(loss, logprobs), [[-2, 0]])


def test_kl_overflow(tensor):
    logprobs = tensor([[-100.0]], requires_grad=True)
    loss, stats = ops.policy_loss(
        logprobs, None, tensor([0.0]), ref_logprobs=tensor([[0.0]]), kl_coef=1.0, kl="k3"
    )
    assert loss.item() == pytest.approx(math.exp(20) - 21, rel=1e-5)
    assert stats["kl"].item() == pytest.approx(math.exp(20) - 21, rel=1e-5)
    assert gradient(loss, logprobs).item() == 0


@pytest.mark.parametrize("reduction", ["token_mean", "sequence_mean"])
def test_nothing_unmasked(tensor, reduction):
    logprobs, mask = tensor([[-1.0, -2.0]], requires_grad=True), tensor([[False, False]])
    loss, stats = ops.policy_loss(logprobs, None, tensor([2.0]), mask=mask, reduction=reduction)
    assert loss.item() == 0
    assert gradient(loss, logprobs).tolist() == [[0, 0]]
    assert all(value.isfinite().all() for value in stats.values())


@pytest.mark.parametrize(
    ("option", "want"),
    [
        ({}, -0.01),
        ({"objective": "gspo"}, -0.01),
        ({"objective": "cispo"}, 0.01 * math.log(2)),
        ({"dual_clip": 3.0}, -0.01),
        ({"reduction": "sequence_mean"}, -0.01),
        ({"normalizer": 4}, -0.0025),
        ({"entropy_coef": 0.1}, -0.01 - 0.1 * math.log(2)),
        ({"ref_logprobs": 0.25, "kl_coef": 0.1, "kl": "k1"}, -0.01 + 0.1 * math.log(2)),
        ({"ref_logprobs": 0.25, "kl_coef": 0.1, "kl": "k2"}, -0.01 + 0.05 * math.log(2) ** 2),
        ({"ref_logprobs": 0.25, "kl_coef": 0.1}, -0.01 + 0.1 * (math.log(2) - 0.5)),
        ({"sampler_logprobs": 0.4}, -0.0125),
        ({"sampler_logprobs": 0.1}, -0.02),
        ({"sampler_logprobs": 0.1, "correction": "token_mask"}, 0),
        ({"sampler_logprobs": 0.1, "correction": "sequence_truncate"}, -0.02),
        ({"sampler_logprobs": 0.1, "correction": "sequence_mask"}, 0),
    ],
    ids=str,
)
@pytest.mark.parametrize("on_policy", [False, True])
def test_no_fast_path_drops_an_option(tensor, option, want, on_policy):
    # One token of probability 1/2. The table gives the other policies' as probabilities.
    option = {k: tensor([[v]]).log() if k.endswith("logprobs") else v for k, v in option.items()}
    logprobs = tensor([[0.5]]).log()
    option |= {"old_logprobs": None if on_policy else logprobs, "advantages": tensor([1.0])}
    option |= {"weights": tensor([[0.01]])}
    close(ops.policy_loss(logprobs, entropy=-logprobs, **option).loss, want)
    head = tensor([[[1.0]]]), tensor([[0.0], [0.0]]), tensor([[0]])
    close(ops.linear_policy_loss(*head, **option).loss, want)


@pytest.mark.parametrize("baseline", ["mean", "leave_one_out"])
@pytest.mark.parametrize("scale", ["group", "batch", "none"])
def test_equal_rewards(tensor, baseline, scale):
    advantages = ops.group_advantages(tensor([[0.35] * 8]), baseline=baseline, scale=scale)
    assert advantages.tolist() == [[0] * 8]


def test_unscored_sample(tensor):
    close(ops.group_advantages(tensor([[1, NAN, 3]]), scale="none"), [[-1, 0, 1]])


def test_scan_off_by_one(tensor):
    rewards, zeros = tensor([0.0, 0.0, 1.0]), tensor([0.0] * 3)
    close(ops.gae(rewards, zeros, dim=0, gamma=0.5, lam=1.0).advantages, [0.25, 0.5, 1])
    close(ops.vtrace(rewards, zeros, zeros, dim=0, gamma=0.5).advantages, [0.25, 0.5, 1])


def test_a_gap_is_not_an_end(tensor):
    rewards, values = tensor([0.0, 0, 0, 3]), tensor([0.0, 100, 100, 0])
    options = {"dim": 0, "gamma": 1.0, "lam": 1.0, "mask": tensor([1, 0, 0, 1])}
    close(ops.gae(rewards, values, **options).returns, [3, 0, 0, 3])
    close(ops.vtrace(rewards, values, 0 * values, **options).returns, [3, 0, 0, 3])


@pytest.mark.parametrize(
    ("flags", "want"), [(["truncated"], 8), (["terminated"], -1), (["terminated", "truncated"], -1)]
)
def test_a_time_limit_is_not_an_end(tensor, flags, want):
    options = {"dim": 0, "gamma": 0.9, "lam": 0.95, "next_values": tensor([10.0])}
    options |= dict.fromkeys(flags, tensor([True]))
    close(ops.gae(tensor([1.0]), tensor([2.0]), **options).advantages, [want])
    close(ops.vtrace(tensor([1.0]), tensor([2.0]), tensor([0.0]), **options).advantages, [want])


def test_vtrace_does_not_read_the_next_episode(tensor):
    values, zeros = tensor([2.0, 2, 50, 50]), tensor([0.0] * 4)
    options = {"dim": 0, "gamma": 1.0, "next_values": values, "truncated": tensor([0, 1, 0, 0])}
    close(ops.vtrace(zeros, values, zeros, **options).advantages, [0, 0, 0, 0])


@pytest.mark.parametrize("softcap", [None, 30.0])
def test_an_unmasked_nan_logit_shows_in_its_own_row_alone(tensor, softcap):
    logits = tensor([[0.0] * 40 + [NAN] + [0.0] * 40, [0.0] * 81])
    for output in ops.logprob_entropy(logits, tensor([0, 0]), softcap=softcap):
        assert output.isnan().tolist() == [True, False]


@pytest.mark.parametrize("objective", ["clip", "gspo", "cispo"])
@pytest.mark.parametrize(
    "name", ["logprobs", "old_logprobs", "advantages", "ref_logprobs", "sampler_logprobs"]
)
def test_no_clamp_hides_an_unmasked_nan(tensor, objective, name):
    names = "logprobs", "old_logprobs", "advantages", "ref_logprobs", "sampler_logprobs"
    inputs = dict.fromkeys(names, tensor([[-1.0] * 3])) | {name: tensor([[-1, NAN, -1]])}
    assert ops.policy_loss(**inputs, objective=objective, kl_coef=0.1).loss.isnan()


def test_a_nan_stays_inside_its_episode(tensor):
    rewards, zeros = tensor([1, 1, NAN]), tensor([0.0] * 3)
    options = {"dim": 0, "gamma": 0.5, "lam": 1.0, "terminated": tensor([0, 1, 0])}
    close(ops.gae(rewards, zeros, **options).returns[:2], [1.5, 1])
    close(ops.vtrace(rewards, zeros, zeros, **options).returns[:2], [1.5, 1])

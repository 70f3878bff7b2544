"""Attention after a prefix, against a dense mask in float64."""

import random

import pytest
import torch

from rl_engine.ops.tree_attention import limits, prefix
from rl_engine.ops.tree_attention.prefix import attention_after


def dense(q, k, v, keys, values, sinks=None, *, lengths, parents, window=None, softcap=None):
    paths = {-1: list(range(len(keys)))}
    visible, row = torch.zeros(len(q), len(keys) + len(q), dtype=torch.bool), 0
    for i, (length, parent) in enumerate(zip(lengths, parents, strict=True)):
        paths[i] = list(paths[parent])
        for _ in range(length):
            paths[i].append(len(keys) + row)
            visible[row, paths[i][-(window or 0) :]] = True
            row += 1
    group = q.shape[1] // k.shape[1]
    k, v = (torch.cat(x).repeat_interleave(group, 1) for x in ((keys, k), (values, v)))
    scores = torch.einsum("qhd,khd->hqk", q, k) * q.shape[2] ** -0.5
    scores = softcap * (scores / softcap).tanh() if softcap else scores
    scores = scores.masked_fill(~visible, -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks[:, None, None].expand(-1, len(q), 1)], 2)
    return torch.einsum("hqk,khd->qhd", scores.softmax(2)[..., : len(v)], v)


def assert_matches(
    seed, length, device="cpu", dtype=torch.float32, v_dim=16, sinks=None, **options
):
    """A random forest after `length` keys: the output, and the gradients of all the inputs.

    With `sinks`, each head has a sink near that value.
    """
    draw, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    lengths = [draw.randrange(12) for _ in range(4)] + [1]
    parents = [draw.randrange(-1, i) for i in range(5)]
    tokens, key_heads = sum(lengths), draw.randint(1, 2)
    heads = key_heads * draw.randint(1, 3)
    shapes = [(tokens, heads, v_dim), (tokens, heads, 16)]
    shapes += [(rows, key_heads, dim) for rows in (tokens, length) for dim in (16, v_dim)]
    upstream, *inputs = (torch.randn(x, generator=generator).to(dtype) for x in shapes)
    if sinks is not None:
        inputs.append(sinks + torch.randn(heads, generator=generator))

    exact = [x.double().requires_grad_() for x in inputs]
    want = dense(*exact, lengths=lengths, parents=parents, **options)
    ours = q, k, v, keys, values, *logits = [x.to(device).requires_grad_() for x in inputs]
    tree = torch.tensor([0, *lengths]).cumsum(0), torch.tensor(parents)
    got = attention_after((keys, values), q, k, v, *tree, sinks=next(iter(logits), None), **options)
    assert got.dtype == dtype
    assert got.is_contiguous()
    tolerance = 2e-5 if dtype == torch.float32 else 4e-2
    torch.testing.assert_close(
        [x.cpu().double() for x in (got, *torch.autograd.grad(got, ours, upstream.to(device)))],
        [want, *torch.autograd.grad(want, exact, upstream.double())],
        rtol=tolerance,
        atol=tolerance,
    )


@pytest.mark.parametrize(
    "options", [{}, {"softcap": 1.5}, {"window": 1}, {"window": 140}, {"window": 999}], ids=str
)
def test_any_forest_after_any_prefix(target, options):
    for seed, length in enumerate([1, 9, 129, 256, 397]):
        assert_matches(seed, length, target.device, **options)


@pytest.mark.parametrize(
    "options",
    [
        {"sinks": 4.0},
        {"sinks": 4.0, "v_dim": 9, "window": 140, "softcap": 1.5},
        {"sinks": 4.0, "v_dim": 24, "dtype": torch.bfloat16},
        {"sinks": 1e4},
        {"sinks": -torch.inf, "v_dim": 9},
    ],
    ids=str,
)
def test_sinks_and_values_of_another_size(target, options):
    for seed, length in enumerate([9, 129, 397]):
        assert_matches(seed, length, target.device, **options)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_in_16_bits(target, dtype):
    for seed, length in enumerate([9, 397]):
        assert_matches(seed, length, target.device, dtype)


@pytest.mark.parametrize(("length", "tokens"), [(1024, 64), (2000, 300), (1500, 1400), (64, 900)])
def test_the_prefix_does_not_attend_to_itself_again(length, tokens, monkeypatch):
    scores, forward = [], prefix._forward

    def counting(backend, heads, tree, causal, scoring):
        squares = sum((s.end - s.start) ** 2 for s in tree.segments) / (2 if causal else 1)
        inherited = sum(s.position * (s.end - s.start) for s in tree.segments)
        scores.append((squares + inherited) * heads.q.shape[1])
        return forward(backend, heads, tree, causal, scoring)

    monkeypatch.setattr(prefix, "_forward", counting)
    q, k, keys = torch.ones(tokens, 4, 8), torch.ones(tokens, 2, 8), torch.ones(length, 2, 8)
    attention_after((keys, keys), q, k, k, torch.tensor([0, tokens]), torch.tensor([-1]))
    needed = 4 * tokens * (length + tokens / 2)
    assert needed <= sum(scores) < 1.3 * needed


@pytest.mark.parametrize("length", [9, 397], ids=["padded", "blocks"])
def test_later_layers_plan_nothing(length, monkeypatch):
    q, keys = torch.ones(5, 2, 8), torch.ones(length, 2, 8)
    arguments = (keys, keys), q, q, q, torch.tensor([0, 5]), torch.tensor([-1])
    first = attention_after(*arguments)
    for owner, name in ((prefix, "_Deal"), (prefix, "_under_root"), (limits, "of_libraries")):
        monkeypatch.setattr(owner, name, lambda *_, name=name: pytest.fail(f"{name} ran again"))
    assert torch.equal(attention_after(*arguments), first)

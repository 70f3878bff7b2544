"""`linear_logprob_entropy` with the head's rows divided among ranks."""

import pytest
import torch

from rl_engine import backends, ops
from rl_engine.llm import SFTConfig
from rl_engine.llm.parallel import ranks as joining
from tests.distributed.launching import rank


def inputs(sizes, dtype=torch.float32, forbidden=slice(0), spread=1.0):
    generator = torch.Generator().manual_seed(sum(sizes))
    vocab = sum(sizes)
    hidden, weight, bias, upstream = (
        torch.randn(shape, generator=generator)
        for shape in [(2, 9, 5), (vocab, 5), vocab, (2, 2, 9)]
    )
    bias[forbidden] = -torch.inf
    allowed = bias.isfinite().nonzero()[:, 0]
    tokens = allowed[torch.randint(len(allowed), (2, 9), generator=generator)]
    edges = torch.tensor([0, sizes[0] - 1, sizes[0], vocab - 1])
    tokens[0, :4] = edges.where(bias[edges].isfinite(), tokens[0, :4])
    mask = torch.ones(2, 9, dtype=torch.bool)
    mask[1, 2:5] = False
    return (hidden * spread).to(dtype), weight.to(dtype), bias.to(dtype), tokens, mask, upstream


def group():
    return joining.join(SFTConfig(device="cpu")).group


def sharded(backend, sizes, given, options):
    hidden, weight, bias, tokens, mask, upstream = inputs(sizes, **given)
    hidden[~mask], tokens[~mask] = torch.nan, -7
    leaves = hidden, weight.split(sizes)[rank()], bias.split(sizes)[rank()]
    hidden, weight, bias = leaves = [x.clone().requires_grad_() for x in leaves]
    with backends.use(backend):
        result = ops.linear_logprob_entropy(
            hidden, weight, tokens, bias=bias, mask=mask, group=group(), **options
        )
    (torch.stack(result) * upstream).sum().backward()
    return *[x.detach() for x in result], *[x.grad for x in leaves]


def naive(sizes, given, temperature=1.0, scale=1.0, softcap=None):
    *leaves, tokens, mask, upstream = inputs(sizes, **given)
    hidden, weight, bias = leaves = [x.double().requires_grad_() for x in leaves]
    allowed = bias.isfinite()
    z = scale * (hidden @ weight[allowed].T + bias[allowed])
    z = (z if softcap is None else softcap * (z / softcap).tanh()) / temperature
    everything = z.log_softmax(-1)
    chosen = everything.gather(-1, (allowed.cumsum(0) - 1)[tokens][..., None])[..., 0]
    result = torch.stack([chosen, -(everything.exp() * everything).sum(-1)]) * mask
    (result * upstream).sum().backward()
    return *result.detach(), *[x.grad for x in leaves]


CASES = {
    "uneven": ([37, 4], {}, {"temperature": 0.7}),
    "no padding column": ([32, 64], {}, {}),
    "one row": ([1, 1025], {}, {"scale": 0.4, "softcap": 1.5, "temperature": 0.7}),
    "a forbidden shard": ([8, 13], {"forbidden": slice(9)}, {"temperature": 0.7}),
    "a forbidden shard, capped": ([8, 13], {"forbidden": slice(8, None)}, {"softcap": 2.0}),
    "huge logits": ([19, 18], {"spread": 300.0}, {}),
    "bf16": ([19, 18], {"dtype": torch.bfloat16}, {"temperature": 0.7}),
    "three": ([5, 40, 7], {}, {"temperature": 0.7}),
}


@pytest.mark.parametrize("backend", ["torch", "native"])
@pytest.mark.parametrize("case", CASES)
def test_it_equals_the_whole_head(case, backend, request):
    sizes, given, options = CASES[case]
    ranks = request.getfixturevalue("two" if len(sizes) == 2 else "three")
    results = ranks.run(sharded, backend, sizes, given, options)
    *whole, d_weight, d_bias = naive(sizes, given, **options)
    rtol = 1e-2 if case == "bf16" else 1e-4
    for i, result in enumerate(results):
        expected = *whole, d_weight.split(sizes)[i], d_bias.split(sizes)[i]
        actual = [x.double() for x in result]
        torch.testing.assert_close(actual, expected, rtol=rtol, atol=1e-5 * given.get("spread", 1))
        torch.testing.assert_close(result[:3], results[0][:3], rtol=0, atol=0)


def with_token(token):
    hidden, weight = torch.zeros(1, 2), torch.zeros(3, 2)
    return ops.linear_logprob_entropy(hidden, weight, torch.tensor([token]), group=group())[
        0
    ].item()


def test_ids_are_checked_against_the_whole_vocabulary(two):
    assert two.run(with_token, 5) == pytest.approx([-1.791759] * 2)
    for error in two.outcomes(with_token, 6):
        assert str(error) == "tokens must lie in [0, 6) where unmasked; got 6"


def test_only_a_process_group_is_taken():
    with pytest.raises(TypeError, match="group must be a process group"):
        ops.linear_logprob_entropy(torch.ones(1, 2), torch.ones(3, 2), torch.tensor([0]), group=2)

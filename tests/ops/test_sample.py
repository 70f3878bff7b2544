"""Worked answers for `sample`. It takes one fp64 uniform a row and inverts the CDF in token
order, so given draws reach what chance would take billions of rows to."""

import math
from functools import partial

import pytest
import torch

from rl_engine import ops
from rl_engine.verify import Maker, sampling

INF = math.inf
ALMOST_ONE = math.nextafter(1, 0)
FILTERS = [{}, {"top_k": 2}, {"top_p": 0.9}, {"min_p": 0.01}, {"temperature": 0.3}]


@pytest.fixture
def draw(target):
    """The tokens that one row of logits gives for each of the uniforms."""

    def draw(logits, uniforms, **options):
        uniforms = torch.as_tensor(uniforms, dtype=torch.float64, device=target.device)
        logits = torch.as_tensor(logits, device=target.device).expand(len(uniforms), -1)
        return ops.sample(logits, uniforms=uniforms, **options).tokens.tolist()

    return draw


def test_uniforms_have_the_shape_of_the_rows_in_any_layout_and_dtype(target):
    uniforms = torch.tensor([[0.1, 0.3, 0.6], [0.9, 0.0, 0.7]], device=target.device).T
    tokens, _ = ops.sample(torch.zeros(3, 2, 4, device=target.device), uniforms=uniforms)
    assert tokens.tolist() == [[0, 3], [1, 0], [2, 2]]


@pytest.mark.parametrize(
    "given",
    [
        {"uniforms": torch.zeros(3)},
        {"uniforms": torch.tensor([0.5, 1.0])},
        {"uniforms": torch.tensor([-0.1, 0.5])},
        {"uniforms": torch.tensor([0.5, math.nan])},
        {"uniforms": torch.zeros(2), "generator": torch.Generator()},
    ],
)
def test_bad_uniforms_are_refused(given):
    with pytest.raises(ValueError, match="uniforms must"):
        ops.sample(torch.zeros(2, 4), **given)


def test_temperature_is_applied_once(target):
    logits = torch.tensor([1.0, 0.0], device=target.device).expand(100_000, 2)
    generator = torch.Generator(target.device).manual_seed(0)
    tokens, _ = ops.sample(logits, temperature=0.5, generator=generator)
    assert (tokens == 0).float().mean().item() == pytest.approx(0.881, abs=0.005)


@pytest.mark.parametrize("options", FILTERS, ids=str)
@pytest.mark.parametrize(("before", "after"), [(0, 1), (1, 0), (2050, 2050)])
def test_draws_at_the_end_points(draw, before, after, options):
    logits = [-INF] * before + [0.0] + [-INF] * after
    assert draw(logits, [0, ALMOST_ONE], **options) == [before, before]


@pytest.mark.parametrize("options", [{"top_k": 3}, {"top_p": 0.9}, {"min_p": 0.5}], ids=str)
def test_draws_at_the_end_points_respect_the_filter(draw, options):
    logits = [-9.0] * 40 + [0.1, 0.0, 0.3] + [-9.0] * 40
    assert draw(logits, [0, ALMOST_ONE], **options) == [40, 42]


@pytest.mark.parametrize("head_first", [True, False])
def test_the_far_tail_is_drawn(draw, head_first):
    # The tail holds 32.8 in 100,000: of that many evenly spaced draws, the outermost 33.
    logits = torch.full([262_145], -20.5)
    head = 0 if head_first else 262_144
    logits[head] = 0
    outermost = (torch.arange(40, dtype=torch.float64) + 0.5) / 100_000
    tokens = draw(logits, 1 - outermost if head_first else outermost)
    assert tokens[33:] == [head] * 7
    assert len(set(tokens[:33]) - {head}) == 33


@pytest.mark.parametrize(
    ("probabilities", "options", "kept"),
    [
        ([0.1, 0.4, 0.2, 0.3], {"top_k": 2}, [1, 3]),
        ([0.2, 0.4, 0.2, 0.15, 0.05], {"top_k": 2}, [0, 1, 2]),
        ([0.1, 0.4, 0.2, 0.3], {"top_p": 0.69}, [1, 3]),
        ([0.1, 0.4, 0.2, 0.3], {"top_p": 0.71}, [1, 2, 3]),
        ([0.2, 0.4, 0.2, 0.15, 0.05], {"top_p": 0.5}, [0, 1, 2]),
        ([0.1, 0.4, 0.2, 0.3], {"top_k": 3, "top_p": 0.75}, [1, 3]),
        ([0.1, 0.4, 0.2, 0.3], {"min_p": 0.45}, [1, 2, 3]),
        ([0.1, 0.4, 0.2, 0.3], {"min_p": 0.45, "temperature": 0.5}, [1, 3]),
        ([0.1, 0.4, 0.2, 0.3], {"top_p": 0.5, "min_p": 0.7}, [1, 3]),
        ([0.1, 0.4, 0.1, 0.4], {"temperature": 0}, [1]),
    ],
    ids=str,
)
def test_kept_set(draw, probabilities, options, kept):
    tokens = draw(torch.tensor(probabilities).log(), torch.arange(100) / 100, **options)
    assert sorted(set(tokens)) == kept


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    "options", [{"top_k": 300}, {"top_p": 0.8}, {"min_p": 0.02}, sampling.EVERY_FILTER], ids=str
)
def test_every_kept_token_of_a_wide_row_has_its_share(draw, dtype, options):
    logits = sampling.build(Maker(dtype=dtype), (2101,))["logits"]
    p = sampling.oracle(logits.double(), **options)
    kept = p.nonzero()[:, 0]
    assert draw(logits, (p.cumsum(0) - p / 2)[kept], **options) == kept.tolist()


WIDE = torch.arange(33_001)
# The CPU kernel guesses a cut-off from the first few of every so many tokens, and sums blocks
# against the peak so far.
TRENDS = {
    "none": 0.0 * WIDE,
    "high where sampled": 6.0 * (WIDE % 1024 < 16),
    "low where sampled": -6.0 * (WIDE % 1024 < 64),
    "banned where sampled": torch.where(WIDE % 1024 < 64, -INF, 0.0),
    "rising": WIDE / 3000,
    "a late leap": 200.0 * (WIDE > 30_000),
}


@pytest.mark.parametrize("trend", TRENDS)
@pytest.mark.parametrize(
    "options",
    [{"temperature": 0.8}, {"top_k": 900}, {"top_p": 0.7}, {"top_k": 900, "top_p": 0.7}],
    ids=str,
)
def test_draws_do_not_depend_on_where_the_likely_tokens_lie(draw, trend, options):
    logits = sampling.build(Maker(), WIDE.shape, std=1.0)["logits"] + TRENDS[trend]
    p = sampling.oracle(logits.double(), **options)
    middles = p.cumsum(0) - p / 2
    clear = (p > 1e-5).nonzero()[:, 0]  # wider than the rounding of the sums before it
    chosen = torch.cat([clear[:: len(clear) // 12], clear[p[clear].argmin()][None]])
    assert draw(logits, middles[chosen], **options) == chosen.tolist()
    assert p[draw(logits, [0.0, ALMOST_ONE], **options)].min() > 0


@pytest.mark.parametrize("options", [{}, {"temperature": 0}, sampling.EVERY_FILTER], ids=str)
def test_an_unchanged_policy_has_ratio_one(target, options):
    inputs = sampling.build(Maker(target.device), (16, 2051), **options)
    tokens, logprobs = ops.sample(**inputs)
    temperature = options.get("temperature") or 1.0
    again = ops.logprob_entropy(inputs["logits"], tokens, temperature=temperature).logprobs
    torch.testing.assert_close(logprobs, again, atol=2e-6, rtol=0)


def test_a_generator_decides_the_draws_and_moves_on(target):
    sample = partial(ops.sample, torch.zeros(64, 50, device=target.device))
    generator = torch.Generator(target.device).manual_seed(3)
    global_state = torch.get_rng_state()
    first, second = (sample(generator=generator).tokens for _ in range(2))
    assert torch.equal(sample(generator=generator.manual_seed(3)).tokens, first)
    assert not torch.equal(first, second)
    assert torch.equal(torch.get_rng_state(), global_state)


def test_the_global_seed_decides_the_draws_without_a_generator(target):
    def tokens(seed):
        with torch.random.fork_rng():
            torch.manual_seed(seed)
            return ops.sample(torch.zeros(64, 50, device=target.device)).tokens.tolist()

    assert tokens(1) == tokens(1) != tokens(2)

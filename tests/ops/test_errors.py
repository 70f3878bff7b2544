"""A bad argument raises `ValueError` or `TypeError` that names it and says what it got."""

import math

import pytest
import torch
from torch import ones, tensor, zeros

from rl_engine import ops

NAN, INF = math.nan, math.inf
TOKENS = zeros(2, 3, dtype=torch.int64)
HEAD = {"hidden": zeros(2, 3, 4), "weight": zeros(5, 4), "tokens": TOKENS}
SCAN = {"rewards": zeros(2, 3), "values": zeros(2, 3), "dim": 1, "gamma": 0.9, "lam": 0.9}
LOSS = {"old_logprobs": zeros(2, 3), "advantages": zeros(2)}
HEADS = {"q": zeros(6, 4, 8), "k": zeros(6, 2, 8), "v": zeros(6, 2, 8)}
SPANS = tensor([[[0, 2]]] * 6)
NORM = {"x": zeros(2, 3, 4), "weight": ones(4)}
ROTARY = {"q": zeros(6, 4, 8), "k": zeros(6, 2, 8), "cos": ones(6, 4), "sin": zeros(6, 4)}
CACHE = {"keys": zeros(7, 2, 8), "values": zeros(7, 2, 8), "slots": torch.arange(6)}
GOOD = {
    "logprob_entropy": {"logits": zeros(2, 3, 5), "tokens": TOKENS},
    "linear_logprob_entropy": HEAD,
    "sample": {"logits": zeros(2, 5)},
    "gae": SCAN,
    "vtrace": SCAN | {"log_ratios": zeros(2, 3)},
    "group_advantages": {"rewards": zeros(2, 3)},
    "policy_loss": LOSS | {"logprobs": zeros(2, 3)},
    "linear_policy_loss": LOSS | HEAD,
    "attention": HEADS | {"offsets": tensor([0, 2, 3, 6]), "parents": tensor([-1, 0, 0])},
    "decode_attention": HEADS | {"spans": SPANS},
    "rms_norm": NORM,
    "add_rms_norm": NORM | {"residual": zeros(2, 3, 4)},
    "rotary_embedding": ROTARY,
    "rotary_embedding_to_cache": ROTARY | CACHE | {"v": zeros(6, 2, 8)},
    "gated_activation": {"gate": zeros(2, 3), "up": zeros(2, 3)},
}

LINEAR = ["linear_logprob_entropy", "linear_policy_loss"]
LOGPROBS = ["logprob_entropy", *LINEAR]
SCANS = ["gae", "vtrace"]
LOSSES = ["policy_loss", "linear_policy_loss"]
ATTENTION = ["attention", "decode_attention"]
NORMS = ["rms_norm", "add_rms_norm"]
TO_CACHE = ["rotary_embedding_to_cache"]
ROTARIES = ["rotary_embedding", *TO_CACHE]

# The ops, the argument, its bad value, and what the message must quote of it.
BAD = [
    (["logprob_entropy", "sample"], "logits", zeros(2, 3, 5, dtype=torch.int32), "int32"),
    (["logprob_entropy", "sample"], "logits", [[0.0]], "list"),
    (["logprob_entropy", "sample"], "logits", zeros(2, 3, 0), "0"),
    (["logprob_entropy", "sample"], "logits", zeros(()), ""),
    (LOGPROBS, "tokens", TOKENS[:, :2], "2, 2"),
    (LOGPROBS, "tokens", TOKENS.float(), "float32"),
    (LOGPROBS, "tokens", TOKENS.to("meta"), "meta"),
    (LOGPROBS, "tokens", TOKENS + 5, "5"),
    (LOGPROBS, "tokens", TOKENS - 100, "-100"),
    (LOGPROBS, "tokens", TOKENS + 2**32, str(2**32)),
    (LOGPROBS, "temperature", 0.0, "0"),
    ([*LOGPROBS, "sample"], "temperature", -0.5, "-0.5"),
    ([*LOGPROBS, "sample"], "temperature", NAN, "nan"),
    (LOGPROBS, "scale", -2.0, "-2"),
    (LOGPROBS, "softcap", 0.0, "0"),
    ([*LOGPROBS, *SCANS, "policy_loss"], "mask", ones(3, 2, dtype=torch.bool), "3, 2"),
    ([*LOGPROBS, *SCANS, "policy_loss"], "mask", torch.full((2, 3), 0.5), "0.5"),
    ([*LOGPROBS, *SCANS, "policy_loss"], "mask", TOKENS + 2, "2"),
    (LINEAR, "hidden", zeros(2, 3, 4, dtype=torch.int64), "int64"),
    (LINEAR, "weight", zeros(5, 7), "5, 7"),
    (LINEAR, "weight", zeros(4), "4"),
    (LINEAR, "weight", zeros(5, 4, device="meta"), "meta"),
    (LINEAR, "bias", zeros(6), "6"),
    (["sample"], "top_k", 0, "0"),
    (["sample"], "top_k", 2.5, "float"),
    (["sample"], "top_p", 0.0, "0"),
    (["sample"], "top_p", 1.5, "1.5"),
    (["sample"], "min_p", -0.1, "-0.1"),
    (["sample"], "min_p", 1.5, "1.5"),
    (SCANS, "rewards", TOKENS, "int64"),
    (SCANS, "values", zeros(2, 4), "2, 4"),
    (SCANS, "values", zeros(2, 3, device="meta"), "meta"),
    (SCANS, "next_values", zeros(2), "2"),
    (SCANS, "dim", 2, "2"),
    (SCANS, "dim", -3, "-3"),
    (SCANS, "gamma", 1.5, "1.5"),
    (SCANS, "gamma", NAN, "nan"),
    (SCANS, "gamma", ones(2), "2"),
    (SCANS, "gamma", ones(2, 2), "2, 2"),
    (SCANS, "lam", -0.1, "-0.1"),
    (SCANS, "terminated", zeros(3, dtype=torch.bool), "3"),
    (SCANS, "terminated", TOKENS + 2, "2"),
    (SCANS, "truncated", zeros(2, 3, dtype=torch.bool), "next_values"),
    (["vtrace"], "log_ratios", zeros(3, 2), "3, 2"),
    (["vtrace"], "rho_clip", -1.0, "-1"),
    (["vtrace"], "c_clip", -1.0, "-1"),
    (["group_advantages"], "rewards", zeros(6), "6"),
    (["group_advantages"], "baseline", "median", "median"),
    (["group_advantages"], "scale", "std", "std"),
    (["group_advantages"], "eps", -1.0, "-1"),
    (["policy_loss"], "logprobs", zeros(2, 3, 1), "2, 3, 1"),
    (["policy_loss"], "entropy", zeros(2), "2"),
    (["policy_loss"], "entropy_coef", 0.1, "entropy"),
    (LOSSES, "old_logprobs", zeros(2, 4), "2, 4"),
    (LOSSES, "advantages", zeros(3), "3"),
    (LOSSES, "ref_logprobs", zeros(2), "2"),
    (LOSSES, "weights", zeros(4, 3), "4, 3"),
    (LOSSES, "sampler_logprobs", zeros(3), "3"),
    (LOSSES, "offsets", tensor([0, 3, 6]), ""),
    (LOSSES, "objective", "ppo", "ppo"),
    (LOSSES, "kl", "k4", "k4"),
    (LOSSES, "kl_coef", 0.1, "ref_logprobs"),
    (LOSSES, "correction", "token", "token"),
    (LOSSES, "correction_bounds", (2.0, 0.5), "0.5"),
    (LOSSES, "reduction", "sum", "sum"),
    (LOSSES, "clip_low", -0.2, "-0.2"),
    (LOSSES, "clip_high", NAN, "nan"),
    (LOSSES, "dual_clip", 0.5, "0.5"),
    (LOSSES, "normalizer", -3, "-3"),
    (LOSSES, "normalizer", 0, "0"),
    (LOSSES, "normalizer", ones(2), "2"),
    (ATTENTION, "q", zeros(6, 32), "6, 32"),
    (ATTENTION, "q", zeros(6, 0, 8), "6, 0, 8"),
    (ATTENTION, "q", zeros(6, 3, 8), "6, 3, 8"),
    (ATTENTION, "q", zeros(6, 4, 7), "6, 4, 7"),
    (ATTENTION, "q", zeros(6, 4, 8, dtype=torch.int64), "int64"),
    (ATTENTION, "k", zeros(6, 2, 8, dtype=torch.bfloat16), "bfloat16"),
    (ATTENTION, "k", zeros(6, 2, 8, device="meta"), "meta"),
    (ATTENTION, "v", zeros(6, 2, 8, dtype=torch.float16), "float16"),
    (ATTENTION, "v", zeros(6, 1, 8), "6, 1, 8"),
    (ATTENTION, "v", zeros(6, 2, 0), "6, 2, 0"),
    (ATTENTION, "sinks", zeros(2), "[2]"),
    (ATTENTION, "sinks", zeros(4, dtype=torch.int64), "int64"),
    (ATTENTION, "sinks", zeros(4, device="meta"), "meta"),
    (ATTENTION, "sinks", 0.5, "float"),
    (ATTENTION, "v", zeros(5, 2, 8), "5, 2, 8"),
    (ATTENTION, "scale", NAN, "nan"),
    (ATTENTION, "scale", INF, "inf"),
    (ATTENTION, "window", 0, "0"),
    (ATTENTION, "window", 2.5, "float"),
    (ATTENTION, "softcap", 0.0, "0"),
    (ATTENTION, "softcap", -1.0, "-1"),
    (["attention"], "q", zeros(5, 4, 8), "5"),
    (["attention"], "offsets", [0, 2, 3, 6], "list"),
    (["attention"], "offsets", tensor([0.0, 2, 3, 6]), "float32"),
    (["attention"], "offsets", tensor([[0, 2, 3, 6]]), "1, 4"),
    (["attention"], "offsets", tensor([0, 2, 3, 6], device="meta"), "meta"),
    (["attention"], "parents", [-1, 0, 0], "list"),
    (["attention"], "parents", tensor([-1.0, 0, 0]), "float32"),
    (["attention"], "parents", tensor([-1, 0, 0], device="meta"), "meta"),
    (["attention"], "parents", tensor([-1, 0]), "2"),
    (["decode_attention"], "spans", SPANS.int(), "int32"),
    (["decode_attention"], "spans", SPANS[:5], "5, 1, 2"),
    (["decode_attention"], "spans", SPANS[:, 0], "6, 2"),
    (["decode_attention"], "spans", SPANS[:, :0], "6, 0, 2"),
    (["decode_attention"], "spans", SPANS[..., :1], "6, 1, 1"),
    (["decode_attention"], "spans", SPANS.to("meta"), "meta"),
    (NORMS, "x", zeros(2, 3, 4, dtype=torch.int64), "int64"),
    (NORMS, "x", zeros(()), "[]"),
    (NORMS, "x", zeros(2, 3, 0), "2, 3, 0"),
    (NORMS, "weight", None, "NoneType"),
    (NORMS, "weight", ones(1), "[1]"),
    (NORMS, "weight", ones(4, device="meta"), "meta"),
    (NORMS, "dtype", torch.int32, "int32"),
    ([*NORMS, *ROTARIES], "eps", -1e-6, "-1e-06"),
    ([*NORMS, *ROTARIES], "eps", None, "NoneType"),
    ([*NORMS, *ROTARIES], "offset", NAN, "nan"),
    (["add_rms_norm"], "residual", zeros(3, 4), "[3, 4]"),
    (["add_rms_norm"], "residual", None, "NoneType"),
    (ROTARIES, "q", zeros(1, 6, 4, 8), "1, 6, 4, 8"),
    (ROTARIES, "q", zeros(6, 0, 8), "6, 0, 8"),
    (ROTARIES, "k", zeros(5, 2, 8), "5, 2, 8"),
    (ROTARIES, "k", zeros(6, 2, 4), "6, 2, 4"),
    (ROTARIES, "k", zeros(6, 2, 8, dtype=torch.bfloat16), "bfloat16"),
    (ROTARIES, "cos", ones(6, 3), "6, 3"),
    (ROTARIES, "cos", ones(6, 10), "6, 10"),
    (ROTARIES, "cos", ones(1, 6, 4), "1, 6, 4"),
    (ROTARIES, "cos", None, "None"),
    (ROTARIES, "sin", None, "None"),
    (ROTARIES, "sin", zeros(6, 8), "6, 8"),
    (ROTARIES, "sin", zeros(6, 4, dtype=torch.float16), "float16"),
    (ROTARIES, "sin", zeros(6, 4, device="meta"), "meta"),
    (ROTARIES, "q_weight", ones(32), "32"),
    (ROTARIES, "k_weight", ones(2, 8), "2, 8"),
    (["rotary_embedding"], "cos", ones(6, 4, requires_grad=True), "gradient"),
    (["rotary_embedding"], "sin", ones(6, 4, requires_grad=True), "gradient"),
    (TO_CACHE, "v", zeros(6, 2, 4), "6, 2, 4"),
    (TO_CACHE, "v", zeros(6, 2, 8, dtype=torch.float16), "float16"),
    (TO_CACHE, "keys", zeros(7, 4, 8), "7, 4, 8"),
    (TO_CACHE, "keys", zeros(7, 2, 8, dtype=torch.bfloat16), "bfloat16"),
    (TO_CACHE, "keys", zeros(7, 2, 16)[..., ::2], "32, 16, 2"),
    (TO_CACHE, "keys", zeros(7, 2, 8, requires_grad=True), "gradient"),
    (TO_CACHE, "values", zeros(1, 2, 8).expand(7, 2, 8), "0, 8, 1"),
    (TO_CACHE, "values", zeros(6, 2, 8), "6, 2, 8"),
    (TO_CACHE, "slots", torch.arange(5), "5"),
    (TO_CACHE, "slots", torch.arange(6, dtype=torch.int32), "int32"),
    (TO_CACHE, "slots", torch.arange(6, device="meta"), "meta"),
    (["gated_activation"], "gate", zeros(2, 3, dtype=torch.int64), "int64"),
    (["gated_activation"], "gate", zeros(()), "[]"),
    (["gated_activation"], "up", zeros(3), "[3]"),
    (["gated_activation"], "activation", "relu", "relu"),
]
ROWS = [(op, *rest) for names, *rest in BAD for op in names]


@pytest.fixture
def call(target):
    """Calls an op with good arguments but for the given ones."""
    if target.device != "cpu":
        pytest.skip("values are checked on the CPU alone")
    return lambda op, **changes: getattr(ops, op)(**GOOD[op] | changes)


@pytest.mark.parametrize("op", GOOD)
def test_the_good_arguments_are_accepted(call, op):
    assert call(op)[0].isfinite().all()


@pytest.mark.parametrize(
    ("op", "name", "value", "quoted"), ROWS, ids=[f"{r[0]}-{r[1]}-{r[3]}" for r in ROWS]
)
def test_a_bad_argument_is_named(call, op, name, value, quoted):
    with pytest.raises((ValueError, TypeError), match=rf"\b{name}\b") as caught:
        call(op, **{name: value})
    assert quoted in str(caught.value)


MALFORMED_TREES = [
    ("offsets", [1, 2, 3, 6], "1 to 6"),
    ("offsets", [0, 2, 3, 5], "0 to 5"),
    ("offsets", [0, 2, 3, 2**32 + 6], str(2**32 + 6)),
    ("offsets", [0, 4, 3, 6], "4 then 3"),
    ("offsets", [0, -1, 3, 6], "-1"),
    ("offsets", [0, 2, 9, 6], "9 then 6"),
    ("parents", [0, 0, 0], "0 at index 0"),
    ("parents", [-1, 2, 1], "2 at index 1"),
    ("parents", [-1, 0, 2], "2 at index 2"),
    ("parents", [-1, -2, 0], "-2 at index 1"),
    ("parents", [-1, 0, 2**32], f"{2**32} at index 2"),
]


@pytest.mark.parametrize(
    "compiled", [False, pytest.param(True, marks=pytest.mark.slow)], ids=["eager", "compiled"]
)
def test_a_malformed_tree_is_refused(target, compiled):
    op = ops.attention
    if compiled:
        torch.compiler.reset()
        op = torch.compile(op, fullgraph=True, backend="aot_eager")
    good = GOOD["attention"] | {name: x.to(target.device) for name, x in HEADS.items()}
    op(**good)
    for name, values, quoted in MALFORMED_TREES:
        with pytest.raises(ValueError, match=f"{name}.*{quoted}"):
            op(**good | {name: tensor(values)})


@pytest.mark.parametrize("offsets", [[], [0], [6]], ids=str)
def test_offsets_without_a_segment_cannot_cover_tokens(call, offsets):
    with pytest.raises(ValueError, match="offsets"):
        call("attention", offsets=tensor(offsets, dtype=torch.int64), parents=None)


def packed(op):
    per_token = {"old_logprobs": zeros(6), "advantages": zeros(6)}
    if op == "policy_loss":
        return per_token | {"logprobs": zeros(6)}
    return per_token | {"hidden": zeros(6, 4), "tokens": TOKENS.flatten()}


@pytest.mark.parametrize("op", LOSSES)
@pytest.mark.parametrize(
    "offsets",
    [[1, 3, 6], [0, 3, 5], [0, 3, 7], [0, 4, 2, 6], [0, -1, 6], [0.0, 6.0], [[0, 6]], []],
    ids=str,
)
def test_bad_offsets(call, op, offsets):
    with pytest.raises((ValueError, TypeError), match="offsets"):
        call(op, **packed(op), offsets=tensor(offsets))


@pytest.mark.parametrize("op", LOSSES)
@pytest.mark.parametrize(
    "option",
    [
        {"objective": "gspo"},
        {"reduction": "sequence_mean"},
        {"sampler_logprobs": zeros(6), "correction": "sequence_mask"},
        {"advantages": zeros(2)},
    ],
    ids=lambda option: list(option)[-1],
)
def test_packed_tokens_without_offsets_refuse_what_needs_rows(call, op, option):
    with pytest.raises(ValueError, match=f"offsets|{list(option)[-1]}"):
        call(op, **packed(op) | option)


@pytest.mark.parametrize("op", SCANS)
def test_dim_has_no_default(op):
    with pytest.raises(TypeError, match="dim"):
        getattr(ops, op)(**{name: x for name, x in GOOD[op].items() if name != "dim"})


@pytest.mark.parametrize("options", [{}, {"temperature": 0}, {"top_k": 2}, {"top_p": 0.5}], ids=str)
@pytest.mark.parametrize(
    "row",
    [[0.0, NAN, 1.0], [-INF] * 3, [NAN] * 3, [0.0] * 2050 + [NAN], [-INF] * 40 + [NAN, 0.0]],
    ids=["nan", "forbidden", "all_nan", "nan_in_the_tail", "nan_among_forbidden"],
)
def test_a_row_that_cannot_be_sampled(call, row, options):
    with pytest.raises(ValueError, match="logits"):
        call("sample", logits=tensor([[0.0] * len(row), row]), **options)

"""Seeded random combinations of sizes, layouts and options, and laws that need no oracle."""

import math

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from rl_engine import ops, verify
from rl_engine.verify import (
    Maker,
    actions,
    actor_critic,
    attention,
    linear,
    logprobs,
    losses,
    scans,
)
from rl_engine.verify.inputs import LAYOUTS

seeded = settings(
    max_examples=40,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)


def one_of(*values):
    return st.sampled_from(values)


SIZE = st.integers(1, 20)
KEPT = one_of(None, 0.2, 0.8)
TRANSFORM = {
    "temperature": one_of(1.0, 0.6, 1.7),
    "scale": one_of(1.0, 0.25, 1.5),
    "softcap": one_of(None, 4.0, 30.0),
    "kept": KEPT,
}
HEAD = TRANSFORM | {
    # A gradient's tolerance follows its typical size, which a lone element that cancels lacks.
    "shape": st.tuples(st.integers(1, 5), st.integers(3, 20)),
    "width": SIZE,
    "vocab": st.integers(9, 150),
    "bias": st.booleans(),
    "frozen": one_of((), ("weight",), ("hidden",)),
}
LOSS = {
    "objective": one_of("clip", "gspo", "cispo"),
    "clip_high": one_of(0.2, 0.3),
    "on_policy": st.booleans(),
    "row_advantages": st.booleans(),
    "weighted": st.booleans(),
    "sampler": st.booleans(),
    "correction": one_of(*losses.CORRECTIONS),
    "correction_bounds": one_of((0.0, 2.0), (0.7, 1.4)),
    "reference": st.just(True),
    "kl_coef": one_of(0.0, 0.2),
    "kl": one_of("k1", "k2", "k3"),
    "kl_importance": st.booleans(),
    "entropy_coef": one_of(0.0, 0.05),
    "reduction": one_of("token_mean", "sequence_mean"),
    "normalizer": one_of(None, 7.5),
}
SCAN = {
    "shape": st.tuples(SIZE, st.integers(1, 3), SIZE),
    "dim": st.integers(-3, 2),
    "gamma": one_of(0.5, 0.99, 1.0),
    "lam": one_of(0.0, 0.9, 1.0),
    "bootstrap": st.booleans(),
    "terminations": one_of(0.0, 0.3),
    "kept": KEPT,
}
SCORING = {
    "heads": one_of((1, 1), (3, 1), (4, 2), (10, 2)),
    "dim": st.integers(1, 40),
    "v_dim": st.none() | st.integers(1, 40),
    "sinks": one_of((), (2.0,), (-math.inf, 0.0, 9.0)),
    "scale": one_of(None, 0.6),
    "window": st.none() | st.integers(1, 120),
    "softcap": one_of(None, 2.0),
}
SPAN = st.tuples(st.integers(-5, 150), st.integers(0, 150))


@st.composite
def forests(draw):
    lengths = draw(st.lists(one_of(0, 1, 2) | st.integers(3, 70), min_size=1, max_size=7))
    parents = [draw(st.integers(-1, i - 1)) for i in range(len(lengths))]
    return {"lengths": lengths, "parents": parents, "causal": draw(one_of(True, True, False))}


@st.composite
def caches(draw):
    """Rows that take their spans from a few, so that they share some, and may repeat one."""
    span = st.sampled_from(draw(st.lists(SPAN, min_size=1, max_size=5)))
    row = st.tuples(*[span] * draw(st.integers(1, 3)))
    return {"spans": draw(st.lists(row, min_size=1, max_size=9)), "slots": 140}


SHAPES = {"attention": forests(), "decode_attention": caches()}
POLICY = {
    "rows": st.integers(0, 40),
    "actions": one_of(*actions.LAYOUT.values()),
    "own_std": st.booleans(),
    "allowed": one_of(None, 0.6),
}
SWITCHES = dict.fromkeys(["kept", "clip", "dual_clip", "value_clip"])
SWITCHES |= dict.fromkeys(["normalize_advantages", "kl_coef", "value_coef", "entropy_coef"], 0)
FLOAT = one_of(None, torch.float32, torch.bfloat16, torch.float16)
NORM = {
    "shape": st.tuples(st.integers(0, 5), SIZE, st.integers(8, 300)),
    "eps": one_of(1e-6, 0.0, 0.4),
    "offset": one_of(0.0, 1.0),
    "weight_dtype": FLOAT,
    "result": FLOAT,
    "frozen": st.sets(one_of("x", "residual", "weight")),
}
ROTARY = {
    "tokens": st.integers(3, 40),
    "heads": SCORING["heads"],
    "rotated": one_of(True, True, False),
    "normed": one_of("", "q", "k", "qk"),
    "offset": one_of(0.0, 1.0),
    "table_dtype": FLOAT,
    "weight_dtypes": st.tuples(FLOAT, FLOAT),
    "frozen": st.sets(one_of("q", "k", "q_weight", "k_weight")),
}
SHAPES["rotary_embedding"] = st.integers(8, 140).flatmap(
    lambda dim: st.builds(dict, dim=st.just(dim), width=one_of(*range(0, dim + 1, 2)))
)
OPTIONS = {
    "logprob_entropy": TRANSFORM
    | {"shape": st.tuples(SIZE, st.integers(24, 2200)), "banned": one_of(None, "inf", "min")},
    "linear_logprob_entropy": HEAD,
    "sample": {
        "shape": st.tuples(SIZE, st.integers(1, 2200)),
        "ties": st.booleans(),
        "banned": one_of(None, "inf"),
        "temperature": one_of(1.0, 0.0, 0.6, 1.7),
        "top_k": st.none() | st.integers(1, 300),
        "top_p": one_of(1.0, 0.31, 0.93),
        "min_p": one_of(0.0, 0.03),
    },
    "gae": SCAN,
    "vtrace": SCAN | {"rho_clip": one_of(1.0, 0.7, 2.0), "c_clip": one_of(1.0, 0.7, 2.0)},
    "group_advantages": {
        "shape": st.tuples(SIZE, SIZE),
        "scored": one_of(1.0, 0.5),
        "baseline": one_of("mean", "leave_one_out"),
        "scale": one_of("group", "batch", "none"),
    },
    "policy_loss": LOSS | {"shape": st.tuples(SIZE, st.integers(1, 70)), "kept": KEPT},
    "linear_policy_loss": HEAD | {"loss": st.fixed_dictionaries(LOSS)},
    "attention": SCORING,
    "decode_attention": SCORING,
    "rms_norm": NORM,
    "add_rms_norm": NORM | {"residual_dtype": FLOAT},
    "rotary_embedding": ROTARY,
    "gated_activation": {
        "shape": st.tuples(st.integers(0, 5), SIZE, st.integers(8, 300)),
        "activation": one_of("silu", "gelu_tanh", "gelu"),
        "frozen": st.sets(one_of("gate", "up")),
    },
    "sample_actions": POLICY | {"deterministic": st.booleans()},
    "actor_critic_loss": POLICY
    | {name: one_of(off, actor_critic.EVERY_OPTION[name]) for name, off in SWITCHES.items()},
}


@pytest.mark.slow
@pytest.mark.parametrize("op", OPTIONS)
@seeded
@given(data=st.data())
def test_any_combination_matches_the_oracle(target, op, data):
    case = verify.TABLES[op].case(
        name=str(data.draw(st.integers(0, 999), label="seed")),
        dtype=data.draw(one_of(torch.float32, torch.bfloat16, torch.float16), label="dtype"),
        layout=data.draw(one_of("contiguous", "mixed", *LAYOUTS), label="layout"),
        **data.draw(st.fixed_dictionaries(OPTIONS[op]), label="options"),
        **data.draw(SHAPES.get(op, st.just({})), label="shape"),
    )
    result = verify.check(case, *target)
    assert result.passed, str(result)


@seeded
@given(seed=st.integers(0, 999), vocab=st.integers(1, 70), temperature=one_of(0.5, 1.3))
def test_the_logprobs_of_all_tokens_give_the_entropy(target, seed, vocab, temperature):
    row = logprobs.build(Maker(target.device, seed=seed), (vocab,))["logits"].detach()
    tokens = torch.arange(vocab, device=target.device)
    log_p, entropy = ops.logprob_entropy(row.expand(vocab, -1), tokens, temperature=temperature)
    assert log_p.exp().sum().item() == pytest.approx(1, abs=1e-5)
    assert entropy[0].item() == pytest.approx(-(log_p.exp() * log_p).sum().item(), abs=1e-5)
    assert -1e-6 <= entropy[0] <= math.log(vocab) + 1e-5


@seeded
@given(seed=st.integers(0, 999), steps=SIZE, lam=one_of(0.0, 0.8, 1.0))
def test_on_policy_vtrace_has_the_returns_of_gae(target, seed, steps, lam):
    options = scans.EVERY_OPTION | {"lam": lam}
    inputs = scans.build(Maker(target.device, seed=seed), (5, steps), **options)
    on_policy = torch.zeros_like(inputs["rewards"])
    torch.testing.assert_close(
        ops.vtrace(log_ratios=on_policy, **inputs).returns, ops.gae(**inputs).returns
    )


@seeded
@given(seed=st.integers(0, 999), cut=st.integers(0, 5), loss=st.fixed_dictionaries(LOSS))
def test_micro_batches_add_up(target, seed, cut, loss):
    make = Maker(target.device, seed=seed)
    inputs = linear.build_loss(make, (5, 7), kept=0.7, loss=loss | {"normalizer": 23.0})
    leaves = inputs["hidden"], inputs["weight"]

    def part(rows):
        per_row = {k: v for k, v in inputs.items() if torch.is_tensor(v) and k != "weight"}
        return ops.linear_policy_loss(**inputs | {k: v[rows] for k, v in per_row.items()}).loss

    whole, parts = part(slice(None)), part(slice(cut)) + part(slice(cut, None))
    torch.testing.assert_close(parts, whole)
    torch.testing.assert_close(*(torch.autograd.grad(x, leaves) for x in (parts, whole)))


@seeded
@given(
    length=st.integers(1, 120),
    cuts=st.lists(st.floats(0, 1)),
    scoring=st.fixed_dictionaries(SCORING),
)
def test_cutting_a_sequence_into_a_chain_changes_nothing(target, length, cuts, scoring):
    whole = attention.build(Maker(target.device), **attention.tree([length]), **scoring)
    offsets = torch.tensor([0, *sorted(round(cut * length) for cut in cuts), length])
    chain = whole | {"offsets": offsets, "parents": torch.arange(-1, len(cuts))}
    torch.testing.assert_close(ops.attention(**chain), ops.attention(**whole))

"""The decoding steps of recurrent layers, beyond their case tables."""

import pytest
import torch
from torch import tensor, zeros

from rl_engine import backends, ops, verify
from rl_engine.verify import Maker

# Each step, with its op over a tree, the arguments that have a row for each token, and its options.
STEPS = {
    "gated_delta_step": ("gated_delta_rule", ("q", "k", "v", "g", "beta"), {"normalize": True}),
    "gated_linear_attention_step": ("gated_linear_attention", ("q", "k", "v", "g"), {"scale": 1.0}),
    "causal_conv_step": ("causal_conv", ("x",), {"activation": "silu"}),
}
each_step = pytest.mark.parametrize("op", STEPS)


def inputs_of(op, device="cpu", **options):
    return verify.TABLES[op].build(Maker(device), **STEPS[op][2], **options)


def rows_of(op, inputs, rows):
    return inputs | {name: inputs[name][rows] for name in (*STEPS[op][1], "slots")}


@each_step
def test_steps_continue_a_sequence_from_its_final_state(op, target):
    inputs, over_tree = inputs_of(op, target.device, rows=9), getattr(ops, STEPS[op][0])

    def run(tokens):
        given = rows_of(op, inputs, slice(tokens))
        del given["states"], given["slots"]
        with torch.no_grad():
            return over_tree(**given, offsets=tensor([0, tokens]), finals=[0])

    want, pool = run(9), {"states": run(2).states, "slots": tensor([0], device=target.device)}
    got = [getattr(ops, op)(**rows_of(op, inputs, [t]) | pool) for t in range(2, 9)]
    exact = {"rtol": 0, "atol": 0} if (op, *target) == ("causal_conv_step", "native", "cpu") else {}
    torch.testing.assert_close(torch.cat(got), want.out[2:], **exact)
    torch.testing.assert_close(pool["states"], want.states, **exact)


@each_step
def test_neither_the_threads_nor_the_other_rows_matter(op, set_threads):
    sizes = {"channels": 1100} if "conv" in op else {"dims": (37, 70)}

    def run(threads, *parts):
        set_threads(threads)
        inputs = inputs_of(op, rows=70, padding=[4, 33], **sizes)
        with backends.use("native"):
            results = [getattr(ops, op)(**rows_of(op, inputs, rows)) for rows in parts]
        return torch.cat(results), inputs["states"]

    others = [run(5, slice(70)), run(2, slice(1), slice(1, 34), slice(34, 70))]
    torch.testing.assert_close(others, [run(1, slice(70))] * 2, rtol=0, atol=0)


@each_step
def test_padding_writes_nothing_around_the_pool(op, target):
    inputs = inputs_of(op, target.device, rows=4, padding=[0, 1])
    states = inputs["states"]
    around = torch.cat([states[:1], states, states[:1]])
    getattr(ops, op)(**inputs | {"states": around[1:-1]})
    assert torch.equal(around[[0, -1]], states[[0, 0]])
    assert not torch.equal(around[1:-1], states)


@each_step
def test_autograd_notices_that_the_states_have_changed(op, target):
    inputs = inputs_of(op, target.device)
    loss = (inputs["states"] * torch.ones((), requires_grad=True)).sum()
    getattr(ops, op)(**inputs)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def keeps_the_states(step, inputs):
    return step(**inputs | {"states": inputs["states"].clone()})


def writes_a_spare_state(step, inputs):
    spare = min(set(range(len(inputs["states"]))) - set(inputs["slots"].tolist()))
    inputs["states"][spare] *= 1 + 1e-6
    return step(**inputs)


@each_step
@pytest.mark.parametrize(
    ("fault", "symptom"),
    [
        (keeps_the_states, "states"),
        (writes_a_spare_state, "states has changed outside the slots"),
        (lambda step, inputs: step(**inputs) * 1.001, "out"),
        (lambda step, inputs: step(**inputs) + 1e-30, "out is not 0 in padding"),
    ],
)
def test_the_table_catches_a_planted_fault(op, fault, symptom, monkeypatch):
    step = getattr(ops, op)
    monkeypatch.setattr(ops, op, lambda **inputs: fault(step, inputs))
    errors = verify.check(verify.TABLES[op].case("padded", padding=[1]), "torch").errors
    assert [name for name, error in errors.items() if error > 1] == [symptom]


RECURRENCES = list(STEPS)[:2]
BAD = [
    (STEPS, "states", lambda x: x.bfloat16(), "bfloat16"),
    (STEPS, "states", lambda x: x.double(), "float64"),
    (STEPS, "states", lambda x: x[:, 1:], "shape"),
    (STEPS, "states", lambda x: x[::2], "strides"),
    (STEPS, "states", lambda x: x.requires_grad_(), "gradient"),
    (STEPS, "states", lambda x: x.to("meta"), "meta"),
    (STEPS, "slots", lambda x: x.int(), "int32"),
    (STEPS, "slots", lambda x: x[:2], "[2]"),
    (STEPS, "slots", lambda x: x.tolist(), "list"),
    (STEPS, "slots", lambda _: tensor([1, -1, 1]), "1 in 2 rows"),
    (RECURRENCES, "q", lambda x: x[0], "2, 12"),
    (RECURRENCES, "k", lambda x: x[:, :1], "3, 1, 12"),
    (RECURRENCES, "v", lambda x: x[:, :3], "3, 3, 20"),
    (RECURRENCES, "v", lambda x: x[:2], "2, 4, 20"),
    (RECURRENCES, "g", lambda x: x[..., None], "3, 4, 1"),
    (RECURRENCES, "g", lambda x: x.long(), "int64"),
    (RECURRENCES, "scale", lambda _: torch.nan, "nan"),
    (["gated_delta_step"], "beta", lambda _: None, "NoneType"),
    (["gated_delta_step"], "beta", lambda _: zeros(3, 2), "3, 2"),
    (["causal_conv_step"], "weight", lambda x: x.T, "4, 19"),
    (["causal_conv_step"], "activation", lambda _: "gelu", "gelu"),
]


@pytest.mark.parametrize(
    ("op", "name", "spoil", "quoted"), [(op, *rest) for names, *rest in BAD for op in names]
)
def test_a_bad_argument_is_named(op, name, spoil, quoted):
    inputs = inputs_of(op)
    with pytest.raises((ValueError, TypeError), match=rf"^{name}\b") as caught:
        getattr(ops, op)(**inputs | {name: spoil(inputs.get(name))})
    assert quoted in str(caught.value)

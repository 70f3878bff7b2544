"""`causal_conv` beyond its case table: random trees, torch's own convolution, and bad arguments."""

import random

import pytest
import torch
from torch import tensor, zeros
from torch.nn import functional

from rl_engine import backends, ops, verify
from rl_engine.verify import Maker
from rl_engine.verify.causal_conv import CAUSAL_CONV, WITH_STATES, build


def random_case(seed):
    """Segments that are mostly shorter than the filter, and some that are longer than a tile."""
    draw = random.Random(seed)
    count = draw.randint(1, 14)
    return CAUSAL_CONV.case(
        f"random_{seed}",
        lengths=[draw.choice([0, 0, 1, 1, 1, 2, 3, 5, 33, 67]) for _ in range(count)],
        parents=[draw.choice([i - 1, draw.randint(-1, i - 1)]) for i in range(count)],
        finals=draw.choices(range(count), k=draw.randint(0, 4)),
        started=draw.random() < 0.6,
        channels=draw.randint(1, 40),
        width=draw.randint(1, 6),
        activation=draw.choice([None, "silu"]),
    )


@pytest.mark.parametrize("seed", range(12))
def test_a_random_tree(target, seed):
    result = verify.check(random_case(seed), *target)
    assert result.passed, str(result)


def test_a_path_through_the_tree_is_torchs_convolution(target):
    inputs = build(Maker(target.device), (5, 4, 1, 6), (-1, 0, 0, 2), activation="silu")
    x, weight, bias = (inputs[name].cpu() for name in ("x", "weight", "bias"))
    path = [*range(5), *range(9, 16)]
    want = functional.conv1d(x[path].T, weight[:, None], bias, padding=3, groups=len(weight))
    got = ops.causal_conv(**inputs).out.cpu()[path]
    torch.testing.assert_close(got, functional.silu(want[:, : len(path)].T))


def test_the_backward_pass_keeps_only_the_inputs(target):
    inputs, kept = build(Maker(target.device), **WITH_STATES), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x) or x, lambda x: x):
        ops.causal_conv(**inputs)
    given = {inputs[name].data_ptr() for name in ("x", "weight", "bias", "initial")}
    assert {x.data_ptr() for x in kept if x.is_floating_point()} == given


def test_a_nan_reaches_only_the_tokens_that_read_it(target):
    inputs = build(Maker(target.device), (3, 6, 6), (-1, 0, 0), activation="silu")
    inputs["x"].detach()[3] = torch.nan
    spoiled = ops.causal_conv(**inputs).out.isnan().any(1)
    assert spoiled.nonzero().flatten().tolist() == [3, 4, 5, 6]


def test_the_threads_do_not_matter(set_threads):
    sizes = {"lengths": (300, *[1] * 700), "parents": (-1, *range(700)), "channels": 600}
    inputs, results = build(Maker(), **sizes, **WITH_STATES), []
    leaves = [inputs[name] for name in ("x", "weight", "bias", "initial")]
    for threads in (1, 2, 5):
        set_threads(threads)
        with backends.use("native"):
            outputs = ops.causal_conv(**inputs)
        upstream = [x.detach() for x in outputs]
        results.append([*outputs, *torch.autograd.grad(outputs, leaves, upstream)])
    torch.testing.assert_close(results[1:], results[:1] * 2, rtol=0, atol=0)


GOOD = {"x": zeros(6, 5), "weight": zeros(5, 4), "bias": zeros(5), "offsets": tensor([0, 2, 3, 6])}
GOOD |= {"parents": tensor([-1, 0, -1]), "initial": zeros(2, 3, 5), "finals": [2]}


@pytest.mark.parametrize(
    ("name", "value", "quoted"),
    [
        ("x", zeros(1, 6, 5), "1, 6, 5"),
        ("x", zeros(6, 5, dtype=torch.int32), "int32"),
        ("weight", zeros(5, 1, 4), "5, 1, 4"),
        ("weight", zeros(4, 5), "4, 5"),
        ("weight", zeros(5, 0), "5, 0"),
        ("weight", zeros(5, 4, device="meta"), "meta"),
        ("bias", zeros(4), "[4]"),
        ("activation", "relu", "relu"),
        ("offsets", tensor([0, 2, 3, 7]), "7"),
        ("parents", tensor([-1, 0]), "2"),
        ("parents", tensor([-1, 1, -1]), "1 at index 1"),
        ("initial", zeros(2, 4, 5), "2, 4, 5"),
        ("initial", zeros(3, 3, 5), "2 roots"),
        ("finals", [3], "3"),
        ("finals", [-1], "-1"),
        ("finals", [0.0], "float"),
        ("finals", 1, "int"),
    ],
)
def test_a_bad_argument_is_named(name, value, quoted):
    with pytest.raises((ValueError, TypeError), match=rf"\b{name}\b") as caught:
        ops.causal_conv(**GOOD | {name: value})
    assert quoted in str(caught.value)

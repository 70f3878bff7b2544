import json

import numpy as np
import pytest
import torch
from gymnasium import spaces as gym
from gymnasium.vector.utils import batch_space

from rl_engine.envs import spaces
from rl_engine.errors import UserError
from rl_engine.nested import apply
from tests.envs.toys import mixed_space

SPACES = [
    gym.Box(np.float32([-np.inf, 0.35]), np.float32([1, np.inf])),
    gym.Box(-np.inf, np.inf, (2, 3)),
    gym.Box(2, 6, ()),
    gym.Box(0, 255, (84, 84, 3), np.uint8),
    gym.Box(-3, 3, (2,), np.int32),
    gym.Box(0, 1, (2,), bool),
    gym.Discrete(3, start=-1),
    gym.MultiDiscrete([[2, 3], [4, 5]], np.int32, start=[[0, 1], [2, 3]]),
    gym.MultiBinary(3),
    gym.MultiBinary([3]),
    gym.Tuple([gym.Discrete(2)] * 11),
    mixed_space(),
]


@pytest.mark.parametrize("space", SPACES, ids=lambda x: type(x).__name__)
def test_a_space_and_its_values_come_back(space):
    text = json.dumps(spaces.to_json(space), allow_nan=False, sort_keys=True)
    loaded = spaces.from_json(json.loads(text))
    assert (loaded, repr(loaded)) == (space, repr(space))
    assert len(text) < 1000
    batch = batch_space(space, 4)
    batch.seed(0)
    tensors = spaces.to_tensors(space, batch.sample())
    arrays = spaces.to_numpy(space, tensors)
    assert batch.contains(arrays)
    torch.testing.assert_close(spaces.to_tensors(space, arrays), tensors)


def test_tensors_hold_the_spaces_own_values():
    values = {
        "image": np.full((1, 3, 4, 2), 200, np.uint8)[:, ::-1],
        "pair": (np.ones((1, 2, 2), np.int8), [[-1, 6]]),
        "gear": [-1],
        "turn": torch.tensor([[0.25, -3]], dtype=torch.float64),
    }
    wanted = {
        "turn": torch.tensor([[0.25, -3]]),
        "gear": torch.tensor([-1]),
        "pair": {"0": torch.ones(1, 2, 2).long(), "1": torch.tensor([[-1, 6]])},
        "image": torch.full((1, 3, 4, 2), 200, dtype=torch.uint8),
    }
    tensors = spaces.to_tensors(mixed_space(), values)
    torch.testing.assert_close(tensors, wanted)
    assert list(tensors) == list(wanted)


PAIR = gym.Dict(a=gym.Discrete(2), b=gym.Discrete(2))


@pytest.mark.parametrize(
    ("space", "values", "message"),
    [
        (gym.Box(0, 1, (4,)), np.zeros(4), r"shape \[4\], where Box.* needs \[batch, 4\]"),
        (gym.Discrete(2), 1, r"shape \[\], where Discrete\(2\) needs \[batch\]"),
        (gym.Discrete(2), [0.5], "fractions"),
        (gym.Box(0, 255, (1,), np.uint8), torch.tensor([[0.5]]), "fractions"),
        (gym.Box(0, 1, (1,)), [["x"]], "not an array of numbers"),
        (gym.Box(0, 1, (1,)), [[None]], "not an array of numbers"),
        (PAIR, {"a": [0]}, "no part 'b'"),
        (PAIR, np.zeros(2), "no part 'a'"),
        (PAIR, {"a": [0], "b": [0, 1]}, r"different batch sizes: \[1, 2\]"),
    ],
)
def test_values_that_do_not_fit_are_named(space, values, message):
    with pytest.raises(UserError, match=message):
        spaces.to_tensors(space, values)


@pytest.mark.parametrize(
    ("space", "given", "wanted"),
    [
        (gym.Discrete(3), np.int8([[1, 0, 1]]), [[1, 0, 1]]),
        (gym.Discrete(2), [[True, False], [False, True]], [[1, 0], [0, 1]]),
        (gym.MultiDiscrete([2, 3]), [[1, 0, 0, 1, 1]], [[1, 0, 0, 1, 1]]),
        (gym.MultiDiscrete([2, 3]), (np.int8([[1, 0]]), np.int8([[0, 1, 1]])), [[1, 0, 0, 1, 1]]),
        (gym.MultiDiscrete([2, 2]), torch.tensor([[[1, 0], [1, 1]]]), [[1, 0, 1, 1]]),
        (gym.MultiBinary(3), np.int8([[0, 1, 2]]), [[1, 0, 0, 1, 1, 1]]),
        (gym.MultiBinary(2), [[1, 0, 1, 1]], [[1, 0, 1, 1]]),
        (gym.Tuple([gym.Box(0, 1), gym.Discrete(2)]), (None, [[0, 1]]), {"1": [[0, 1]]}),
        (PAIR, {"b": np.int8([[0, 1]]), "_b": np.ones(1, bool)}, {"b": [[0, 1]]}),
    ],
)
def test_masks_in_each_form(space, given, wanted):
    masks = spaces.masks_to_tensors(space, given)
    torch.testing.assert_close(masks, apply(lambda x: torch.tensor(x).bool(), wanted))


@pytest.mark.parametrize(
    ("space", "given", "message"),
    [
        (gym.Discrete(3), np.ones(3), r"shape \(3,\), where Discrete\(3\) needs \(1, 3\)"),
        (gym.Discrete(3), np.ones((2, 4)), r"needs \(2, 3\)"),
        (gym.Discrete(2), [["a", "b"]], "not an array"),
        (gym.Box(0, 1), np.ones((1, 1)), "nothing to choose"),
        (PAIR, np.ones((1, 4)), r"not nested as the actions \['a', 'b'\]"),
        (PAIR, {"c": np.ones((1, 2))}, r"\['c'\]"),
    ],
)
def test_masks_that_do_not_fit_are_named(space, given, message):
    with pytest.raises(UserError, match=message):
        spaces.masks_to_tensors(space, given)


@pytest.mark.parametrize(
    ("space", "message"),
    [
        (gym.Text(5), "it is a Text space"),
        (gym.Dict(goal=gym.Tuple([gym.Sequence(gym.Discrete(2))])), "'goal'.*'0'.*Sequence"),
        (gym.Dict(), "no parts"),
        (gym.Box(0, 1, (0,)), "no elements"),
        (None, "not a gymnasium.Space"),
    ],
)
def test_unsupported_spaces_are_named(space, message):
    with pytest.raises(UserError, match=message):
        spaces.check_supported(space)


@pytest.mark.parametrize("saved", [{}, {"type": "Graph"}, {"type": "Discrete", "n": 0}, None])
def test_damaged_json_is_refused(saved):
    with pytest.raises(UserError, match="does not describe a space"):
        spaces.from_json(saved)


@pytest.mark.parametrize("form", [np.array, torch.tensor])
@pytest.mark.parametrize("forbidden", [-np.inf, -1e9, np.nan])
def test_a_mask_meant_to_be_added_to_the_logits_is_refused(form, forbidden):
    assert spaces.masks_to_tensors(gym.Discrete(2), form([[0.0, 1.0]])).tolist() == [[False, True]]
    with pytest.raises(UserError, match="1 allows a choice and 0 forbids it"):
        spaces.masks_to_tensors(gym.Discrete(2), form([[0.0, forbidden]]))


def test_two_parts_cannot_share_a_dotted_name():
    space = gym.Dict({"a.b": gym.Discrete(2), "a": gym.Dict({"b": gym.Discrete(3)})})
    with pytest.raises(UserError, match=r"dotted name 'a\.b'"):
        spaces.check_supported(space)

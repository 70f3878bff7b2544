"""Datasets that Minari wrote, read back or refused."""

import json
import sys

import h5py
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Text, Tuple
from hypothesis import given, settings
from hypothesis import strategies as st

from rl_engine import envs
from rl_engine.datasets import Dataset, load_replay
from rl_engine.datasets.transforms import EpisodeTransforms
from rl_engine.errors import UserError
from rl_engine.replay import ReplayConfig
from tests.datasets.stored import ACTIONS, OBSERVED, counting, edit_metadata, store

FORMATS = pytest.mark.parametrize("data_format", ["hdf5", "arrow", "parquet"])


def transitions(replay, draws=2000):
    """Each distinct (observation, next observation, reward, discount) that is sampled."""
    rows = replay.sample(draws)
    columns = rows["observations"][:, 0], rows["next_observations"][:, 0]
    table = torch.stack([*columns, rows["rewards"], rows["discounts"]], 1).double()
    return sorted(map(tuple, table.round(decimals=4).unique(dim=0).tolist()))


@FORMATS
def test_the_ends_of_episodes_stay_apart(tmp_path, data_format):
    # The second has neither flag, and the third begins where it stopped.
    episodes = [
        counting(0, 2, terminated=True),
        counting(10, 2),
        counting(12, 1, truncated=True),
        counting(20, 1, terminated=True, truncated=True),
    ]
    folder = store(tmp_path / "d", episodes, data_format=data_format)
    assert transitions(load_replay(folder, ReplayConfig(n_step=3), gamma=0.5)) == [
        (0, 2, 0.05, 0),
        (1, 2, 0.1, 0),
        (10, 12, 1.55, 0.25),
        (11, 12, 1.1, 0.5),
        (12, 13, 1.2, 0.5),
        (20, 21, 2, 0),
    ]
    assert Dataset(folder).returns == pytest.approx([0.1, 2.1, 1.2, 2])


@settings(max_examples=10, deadline=None, derandomize=True, database=None)
@given(st.lists(st.tuples(st.integers(1, 5), st.booleans(), st.booleans()), min_size=1, max_size=4))
def test_every_step_is_sampled_and_no_other(tmp_path_factory, shapes):
    episodes = [counting(10 * i, *shape) for i, shape in enumerate(shapes)]
    folder = store(tmp_path_factory.mktemp("d") / "d", episodes)
    expected = [
        (at, at + 1, at / 10, 0 if ends and at % 10 == steps - 1 else 0.5)
        for i, (steps, ends, _) in enumerate(shapes)
        for at in range(10 * i, 10 * i + steps)
    ]
    assert transitions(load_replay(folder, gamma=0.5)) == expected


def test_ids_and_folders_mix(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "root"))
    store(tmp_path / "root" / "mine" / "first-v0", [counting(0, 3)])
    second = store(tmp_path / "second", [counting(10, 2)], data_format="arrow")
    data = Dataset(["mine/first-v0", second / "data"])
    assert (len(data), data.steps, len(load_replay(data))) == (2, 5, 5)
    together = store(tmp_path / "together", [counting(0, 3), counting(10, 2)])
    assert data.fingerprint == Dataset(together).fingerprint != Dataset(second).fingerprint
    with pytest.raises(UserError, match="minari download mine/other-v0"):
        Dataset("mine/other-v0")


@FORMATS
@pytest.mark.parametrize("jpeg", [False, True])
def test_nested_spaces_images_and_masks(tmp_path, data_format, jpeg):
    pair = Tuple([Discrete(3, start=-1), MultiBinary([2, 2])])
    observed = Dict({"eye": Box(0, 255, (32, 32, 3), np.uint8), "a/b": pair})
    shades = np.uint8([10, 120, 250])[:, None, None, None] * np.ones((32, 32, 3), np.uint8)
    bits = np.arange(12).reshape(3, 2, 2).astype(np.int8) % 3 // 2
    masks = np.int8([[1, 0, 0, 1, 1], [0, 1, 1, 0, 0], [0, 0, 0, 0, 0]])
    episode = counting(0, 2, truncated=True) | {
        "observations": {"eye": shades, "a/b": (np.array([-1, 1, 0]), bits)},
        "actions": np.array([[0, 2], [1, 0]]),
        "infos": {"action_mask": masks, "other": np.zeros(3)},
    }
    options = {"data_format": data_format, "jpeg_encoding": jpeg}
    folder = store(tmp_path / "d", [episode], observed, MultiDiscrete([2, 3]), **options)
    (batch,) = Dataset(folder)
    eyes = batch["next_observations"]["eye"]
    assert eyes.dtype == torch.uint8
    assert np.abs(eyes[:, 0].int().numpy() - shades[1:]).max() <= jpeg
    assert batch["observations"]["a/b"]["0"].tolist() == [[-1], [1]]
    assert batch["observations"]["a/b"]["1"][:, 0].tolist() == bits[:2].tolist()
    assert batch["action_masks"][:, 0].tolist() == masks[:2].tolist()
    assert batch["next_action_masks"][-1].all()  # a final mask that allows nothing is opened
    assert "action_masks" not in next(iter(Dataset(folder, action_masks=False)))


@FORMATS
def test_text_is_left_out_of_the_observations(tmp_path, data_format, caplog):
    plain, said = counting(0, 2), ["go", "stop", "go"]
    episode = plain | {"observations": {"mission": said, "where": plain["observations"]}}
    observed = Dict({"mission": Text(9), "where": OBSERVED})
    replay = load_replay(store(tmp_path / "d", [episode], observed, data_format=data_format))
    ((key, seen),) = replay.sample(50)["observations"].items()
    assert (key, seen.unique(dim=0).tolist()) == ("where", [[0, 0], [1, -1]])
    assert "observations.mission is left out" in caplog.text
    only = store(tmp_path / "e", [plain | {"observations": said}], Text(9), data_format=data_format)
    with pytest.raises(UserError, match="it is a Text space"):
        Dataset(only)


def spoil(name, index, value):
    def change(episode):
        episode[name] = episode[name].astype(np.result_type(episode[name], type(value)))
        episode[name][index] = value

    return change


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (spoil("observations", (4, 1), np.nan), "NaN in observations at step 4"),
        (spoil("observations", (1, 0), 1e300), r"1e\+300 in observations at step 1"),
        (spoil("rewards", 2, -np.inf), "-inf in rewards at step 2"),
        (spoil("actions", 3, np.nan), "NaN in actions at step 3"),
        (spoil("actions", 1, 6.5), "6.5 in actions at step 1, which is outside Box"),
        (spoil("terminations", 1, True), "True in terminations at step 1, before its last"),
        (spoil("truncations", 3, np.nan), "NaN in truncations at step 3"),
        (lambda x: x.update(observations=x["observations"][1:]), "4 observations, where its 4"),
        (lambda x: x.update(actions=x["actions"][1:]), "3 actions, where its 4 rewards need 4"),
        (lambda x: x.update(actions=np.full((4, 2), 3)), r"actions of shape \[4, 2\]"),
        (lambda x: x.update(actions=["up"] * 4), "actions that are not an array of numbers"),
        (lambda x: x.update(truncations=None), "no truncations"),
    ],
)
def test_a_fault_is_refused_with_its_episode_and_field(tmp_path, change, message):
    episodes = [counting(0, 3), counting(10, 4)]
    change(episodes[1])
    with pytest.raises(UserError, match=f"d: episode 1 has {message}"):
        load_replay(store(tmp_path / "d", episodes))


def test_real_actions_can_be_clipped(tmp_path):
    episode = counting(0, 2) | {"actions": np.float32([[1.5], [7]])}
    (batch,) = Dataset(store(tmp_path / "d", [episode]), clip_actions=True)
    assert batch["actions"].flatten().tolist() == [2, 6]


@pytest.mark.parametrize(
    ("actions", "masks", "message"),
    [
        ([1, 3], None, "3 in actions at step 1, which is outside Discrete"),
        ([1, 1.5], None, "1.5 in actions at step 1"),
        ([1, 2], [[1, 1], [1, 0], [1, 1]], "2 in actions at step 1, which infos.action_mask forb"),
        ([1, 2], [[1, 1], [1, 1]], r"infos.action_mask of shape \(2, 2\)"),
    ],
)
def test_choices_must_be_possible(tmp_path, actions, masks, message):
    infos = masks and {"action_mask": np.array(masks)}
    episode = counting(0, 2) | {"actions": np.array(actions), "infos": infos}
    with pytest.raises(UserError, match=f"episode 0 has {message}"):
        load_replay(store(tmp_path / "d", [episode], actions=Discrete(2, start=1)))


def test_spaces_must_match(tmp_path):
    folder = store(tmp_path / "d", [counting(0, 2)])
    Dataset(folder, Box(-1, 1, (2,)), Box(2, 6, (1,), np.float64))
    with pytest.raises(UserError, match=r"observation space than the env.*\(2,\).*\(3,\)"):
        Dataset(folder, Box(-1, 1, (3,)), ACTIONS)
    for other in (Box(-1, 1, (1,)), Discrete(3), Dict({"a": ACTIONS})):
        with pytest.raises(UserError, match="action space than the env"):
            Dataset(folder, OBSERVED, other)
    with pytest.raises(UserError, match="action space than dataset"):
        Dataset([folder, store(tmp_path / "e", [counting(0, 2)], actions=Box(0, 6, (1,)))])


@FORMATS
def test_data_that_is_cut_short(tmp_path, data_format):
    folder = store(tmp_path / "d", [counting(0, 3), counting(5, 3)], data_format=data_format)
    for changes, message in (
        ({"total_episodes": 3}, "episode 2 has no data"),
        ({"total_episodes": 2, "total_steps": 7}, "cut short: its episodes hold 6 steps"),
        ({"total_steps": 5}, "episode 1 ends at step 6, past"),
    ):
        edit_metadata(folder, **changes)
        with pytest.raises(UserError, match=message):
            load_replay(folder)
    edit_metadata(folder, total_steps=6)
    file = max(folder.rglob(f"*.{data_format}"))
    file.write_bytes(file.read_bytes()[:-300])
    with pytest.raises(UserError, match="cut short|episode 1 cannot be read"):  # noqa: RUF043
        load_replay(folder)


def test_empty_data(tmp_path):
    with pytest.raises(UserError, match="is empty"):
        Dataset(store(tmp_path / "none", []))
    with pytest.raises(UserError, match="not a Minari dataset"):
        Dataset(tmp_path)
    folder = store(tmp_path / "d", [counting(0, 3)])
    with h5py.File(folder / "data" / "main_data.hdf5", "a") as file:
        file["episode_0/rewards"].resize((0,))
    with pytest.raises(UserError, match="episode 0 has no steps"):
        load_replay(folder)


def test_the_env_that_a_dataset_names_is_never_made(tmp_path, monkeypatch):
    (tmp_path / "planted.py").write_text("raise SystemExit('imported')")
    monkeypatch.syspath_prepend(tmp_path)
    folder = store(tmp_path / "d", [counting(0, 3)])
    spec = json.dumps({"id": "planted:X-v0", "entry_point": "planted:X"})
    edit_metadata(folder, observation_space=None, action_space=None, env_spec=spec)
    with pytest.raises(UserError, match="does not give its observation space"):
        Dataset(folder)
    assert len(load_replay(Dataset(folder, OBSERVED, ACTIONS))) == 3
    assert "planted" not in sys.modules


def test_transforms_take_their_statistics_from_all_the_data(tmp_path):
    data = Dataset(store(tmp_path / "d", [counting(10, 1), counting(20, 2)]))
    both = {"normalize_observations": True, "normalize_rewards": True}
    config = envs.EnvConfig(**both, frame_stack=2, reward_scale=0.35, reward_clip=0.85)
    transforms = EpisodeTransforms(data, data.observation_space, config, 0.5)
    second = transforms(list(data)[1])
    a, b, c = (np.array([20, 21, 22]) - 17) / np.std([10, 20, 21])
    stacks = [[a, -a, a, -a], [a, -a, b, -b], [b, -b, c, -c]]
    np.testing.assert_allclose(second["observations"][:, 0], stacks[:2], 1e-5)
    np.testing.assert_allclose(second["next_observations"][:, 0], stacks[1:], 1e-5)
    scaled = 0.35 * 2 / np.std([1, 2, 0.5 * 2 + 2.1])
    assert second["rewards"].flatten().tolist() == pytest.approx([scaled, 0.85])
    assert len(load_replay(data, history=2, prepare=transforms)) == 3

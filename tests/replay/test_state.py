import dataclasses

import pytest
import torch

from rl_engine import backends
from rl_engine.errors import UserError
from rl_engine.nested import leaves
from rl_engine.replay import Replay, ReplayConfig
from rl_engine.runs import serialization
from tests.replay.episodes import assert_same, by_action, steps
from tests.replay.test_hindsight import reward, walk
from tests.replay.test_properties import drawn_case


def saved(replay, folder):
    serialization.write(folder, replay.state_dict())
    return serialization.read(folder, copy=True)


@pytest.mark.parametrize("seed", range(70, 78))
@pytest.mark.parametrize("used", [False, True])
def test_a_restored_buffer_goes_on_exactly(backend, seed, used, tmp_path):
    world, make, _, lengths = drawn_case(seed, tmp_path)

    def advance(replay, batch):
        replay.add(batch)
        sample = replay.sample(7, 0.5) if replay.ready else {}
        if "indices" in sample:
            replay.update_priorities(sample["indices"], sample["rewards"] * 5)
        return sample

    whole, resumed = make(), make(seed + 1)
    for length in lengths[: 1 + seed % 5]:
        advance(whole, world.batch(length))
    if used:
        advance(resumed, drawn_case(seed, tmp_path)[0].batch(30))
    resumed.load_state_dict(saved(whole, tmp_path))
    for length in lengths:
        batch = world.batch(length)
        assert_same(advance(resumed, batch), advance(whole, batch))
        assert len(resumed) == len(whole)


@pytest.mark.parametrize("seed", range(8))
def test_a_growing_buffer_samples_as_one_of_the_full_size(backend, seed, tmp_path):
    world, make, _, _ = drawn_case(seed, tmp_path)
    config = dataclasses.replace(make().config, buffer_size=90 * world.lanes)
    options = {"gamma": 0.9, "folder": tmp_path, "history": world.history}
    full, growing = Replay(config, **options), Replay(config, expected_steps=1, **options)
    sizes = set()
    for turn, length in enumerate([3, 1, 1, 5, 1, 2, 9, 1, 1, 14, 1, 60, 1]):
        batch = world.batch(length)
        if turn == 3 + seed:
            resumed = Replay(config, expected_steps=turn, **options)
            resumed.load_state_dict(saved(growing if seed % 2 else full, tmp_path))
            growing = resumed
        samples = []
        for replay in (full, growing):
            replay.add(batch)
            samples.append(replay.sample(9) | {"sequences": replay.sample_sequences(4, 30)})
            if config.prioritized:
                replay.update_priorities(samples[-1]["indices"], samples[-1]["rewards"])
        assert_same(*samples)
        sizes.add(growing.ring.index.size)
    assert len(sizes) > 1
    assert max(sizes) == config.buffer_size


@pytest.mark.parametrize(
    ("added", "size", "fits"), [(9, 10, True), (9, 30, True), (10, 10, False), (20, 30, False)]
)
def test_the_size_may_change_while_no_step_is_lost(added, size, fits):
    first, other = (Replay(ReplayConfig(buffer_size=n), gamma=0.5) for n in (20, size))
    first.add(steps(list(range(added + 1)), [1] * added))
    if fits:
        other.load_state_dict(first.state_dict())
        assert_same(other.sample(50), first.sample(50))
    else:
        with pytest.raises(UserError, match=f"20 slots.*this one has {size}"):
            other.load_state_dict(first.state_dict())


def test_a_sample_outlives_the_next_one_unless_it_is_borrowed():
    replay = Replay(ReplayConfig(buffer_size=200), gamma=0.5)
    replay.add(steps(list(range(101)), list(range(100))))
    first = replay.sample(20)
    drawn = first["actions"].tolist()
    borrowed = replay.sample(20, copy=False)
    assert first["actions"].tolist() == drawn != borrowed["actions"].tolist()
    assert replay.sample(20, copy=False)["actions"] is borrowed["actions"]


def test_goals_go_on_exactly_on_the_other_back_end(tmp_path):
    config = ReplayConfig(buffer_size=20, hindsight="future", prioritized=True, n_step=2)
    whole, resumed = (Replay(config, gamma=0.5, compute_reward=reward) for _ in range(2))
    with backends.use("native"):
        whole.add(walk(list(range(9))))
    whole.sample(5)
    with backends.use("torch"):
        resumed.load_state_dict(saved(whole, tmp_path))
    assert_same(resumed.sample(50), whole.sample(50))


def test_only_the_filled_part_is_saved(backend):
    replay = Replay(ReplayConfig(buffer_size=1_000_000, prioritized=True), gamma=0.5)
    replay.add(steps([0, 1, 2], [1, 2]))
    assert sum(getattr(x, "nbytes", 0) for x in leaves(replay.state_dict())) < 200


def test_an_episode_that_the_env_could_not_restore_is_truncated(backend, tmp_path):
    config, masks = ReplayConfig(buffer_size=20, n_step=3), [[True, False]] * 2
    first, resumed = Replay(config, gamma=0.5), Replay(config, gamma=0.5)
    first.add(steps([0, 1, 2], [1, 2], starts=[True, False], action_masks=masks))
    resumed.load_state_dict(saved(first, tmp_path))
    later = steps([50, 51], [100], starts=[True], action_masks=masks[:1])
    resumed.add(later | {"actions": torch.tensor([[2]])})
    sample = resumed.sample(50)
    assert by_action(sample, "rewards") == {0: 2, 1: 2}
    assert by_action(sample, "discounts") == {0: 0.25, 1: 0.5}
    assert by_action(sample, "next_observations") == {0: [2], 1: [2]}
    assert sample["next_action_masks"].all()


def test_an_empty_state_empties_the_buffer(tmp_path):
    empty, used = (Replay(ReplayConfig(buffer_size=20), gamma=0.5) for _ in range(2))
    used.add(steps([0, 1], [1]))
    used.load_state_dict(saved(empty, tmp_path))
    assert not used.ready


@pytest.mark.parametrize(
    ("settings", "history", "message"),
    [
        ({"buffer_size": 20, "prioritized": True}, 1, "prioritized=False"),
        ({"buffer_size": 20}, 2, "history=1"),
    ],
)
def test_another_buffers_state_is_refused(settings, history, message):
    first = Replay(ReplayConfig(buffer_size=20), gamma=0.5)
    first.add(steps([0, 1], [1]))
    other = Replay(ReplayConfig(**settings), gamma=0.5, history=history)
    with pytest.raises(UserError, match=message):
        other.load_state_dict(first.state_dict())
    assert other.ring is None

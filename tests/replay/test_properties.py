"""Random experience through small rings, against lists of episodes."""

import random

import pytest
import torch

from rl_engine import backends
from rl_engine.nested import apply, leaves
from rl_engine.replay import Replay, ReplayConfig
from tests.replay.episodes import World, assert_same, stacked

GAMMA = 0.9


def drawn_case(seed, folder):
    """A world, a maker of buffers for it, their rows, and batch lengths that wrap them around."""
    pick = random.Random(seed).choice
    lanes, history = pick([1, 2, 3]), pick([1, 1, 2, 4])
    world = World(seed, lanes, history, pick([0, 1]), pick([0, 1]), starts=pick([0, 1, 1]))
    rows = history + pick([2, 3, 7, 12])
    config = ReplayConfig(
        buffer_size=rows * lanes,
        buffer_on=pick(["memory", "device", "disk"]),
        n_step=pick([1, 2, 3, 30]),
        prioritized=pick([False, True]),
    )

    def make(seed=seed):
        return Replay(config, gamma=GAMMA, seed=seed, folder=folder, history=history)

    return world, make, rows, [3, *(pick([1, 1, 1, 2, 5]) for _ in range(7)), rows + 2, 1]


@pytest.mark.parametrize("seed", range(24))
def test_transitions_are_exactly_those_of_the_kept_episodes(backend, seed, tmp_path):
    world, make, rows, lengths = drawn_case(seed, tmp_path)
    replay = make()
    for length in lengths:
        replay.add(world.batch(length))
        expected = {
            episode.steps[place]["actions"].item(): (episode, place)
            for lane in world.kept(rows)
            for episode, place in lane
        }
        assert len(replay) == len(expected)
        if not expected:
            assert not replay.ready
            continue
        sample = dict(replay.sample(1000))
        if replay.config.prioritized:
            assert sample.pop("weights").eq(1).all()
            del sample["indices"]
        found = {action: i for i, action in enumerate(sample["actions"].tolist())}
        assert found.keys() == expected.keys()
        ours = apply(lambda x, found=found: x[list(found.values())], sample)
        theirs = [world.transition(*expected[a], replay.config.n_step, GAMMA) for a in found]
        assert_same(ours, stacked(theirs), 1e-6)


@pytest.mark.parametrize("within_episode", [False, True])
@pytest.mark.parametrize("seed", range(30, 40))
def test_sequences_follow_one_env_and_stop_at_the_write_position(
    backend, seed, within_episode, tmp_path
):
    world, make, rows, lengths = drawn_case(seed, tmp_path)
    replay = make()
    for length in lengths:
        replay.add(world.batch(length))
    while not replay.ready:
        replay.add(world.batch(1))

    def sequence(lane, first):
        run = [x for x in lane[first:] if x[0] is lane[first][0] or not within_episode][:6]
        found = []
        for episode, place in run:
            step, last = episode.steps[place], place == len(episode.steps) - 1
            entry = world.transition(episode, place, 1, GAMMA)
            del entry["discounts"]
            entry["terminated"], entry["valid"] = step["terminated"], torch.tensor(True)
            entry["truncated"] = step["truncated"] | (last and episode.end == "truncated")
            found.append(entry | {"starts": torch.tensor(place == 0)})
        padding = apply(torch.zeros_like, found[0])
        padding |= {key: ~x for key, x in padding.items() if key.endswith("action_masks")}
        return stacked(found + [padding] * (6 - len(found)))

    expected = {
        episode.steps[place]["actions"].item(): sequence(lane, first)
        for lane in world.kept(rows)
        for first, (episode, place) in enumerate(lane)
    }
    sample = replay.sample_sequences(40, 6, within_episode=within_episode)
    if replay.config.prioritized:
        assert sample.pop("weights").shape == sample.pop("indices").shape == (40,)
    theirs = stacked([expected[action] for action in sample["actions"][0].tolist()])
    assert_same(sample, apply(lambda x: x.transpose(0, 1), theirs))


@pytest.mark.parametrize("seed", range(50, 58))
def test_both_back_ends_draw_the_same_samples(seed, tmp_path):
    world, make, _, lengths = drawn_case(seed, tmp_path)
    replays = {"torch": make(), "native": make()}
    for length in lengths:
        batch, errors, samples = world.batch(length), torch.randn(5, generator=world.generator), []
        for name, replay in replays.items():
            with backends.use(name):
                replay.add(batch)
            if replay.ready:
                samples.append(replay.sample(5, 0.3))
                if replay.config.prioritized:
                    replay.update_priorities(samples[-1]["indices"], errors)
        if samples:
            assert_same(*samples, 1e-6)
    assert replays["torch"].ring.native is None
    assert replays["native"].ring.native is not None


@pytest.mark.parametrize("on", ["memory", "device"])
@pytest.mark.parametrize("prioritized", [False, True])
def test_any_device_gives_the_samples_of_the_cpu(target, on, prioritized):
    world = World(0, 3, history=2, masks=True, gaps=True)
    config = ReplayConfig(buffer_size=30, buffer_on=on, n_step=3, prioritized=prioritized)
    host, there = (Replay(config, gamma=GAMMA, history=2, device=x) for x in ("cpu", target.device))
    for _ in range(4):
        batch = world.batch(4)
        host.add(batch)
        there.add(apply(lambda x: x.to(target.device), batch))
        there.ring.copies_natively = False  # as on a GPU, where only the draws are native
        for draw in (lambda x: x.sample_sequences(5, 4), lambda x: x.sample(9)):
            ours, theirs = draw(there), draw(host)
            assert {x.device.type for x in leaves(ours)} == {target.device}
            assert_same(apply(torch.Tensor.cpu, ours), theirs, 1e-6)
        if prioritized:
            there.update_priorities(ours["indices"], ours["actions"] / 8)
            host.update_priorities(theirs["indices"], theirs["actions"] / 8)

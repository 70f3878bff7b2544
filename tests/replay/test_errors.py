import pytest
import torch

from rl_engine import backends
from rl_engine.backends import extension
from rl_engine.errors import UserError
from rl_engine.replay import Replay, ReplayConfig, Transitions
from tests.replay.episodes import assert_same, by_action, steps

BATCH = steps([0, 1, 2], [1, 2])


def replay_of(*batches, history=1, **settings):
    replay = Replay(ReplayConfig(**{"buffer_size": 20} | settings), gamma=0.5, history=history)
    for batch in batches:
        replay.add(batch)
    return replay


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"truncated": None}, "needs truncated"),
        ({"terminated": torch.zeros(2)}, r"terminated must be \[T, B\], got \[2\]"),
        ({"valid": torch.ones(2, 1, 3)}, r"valid must be \[2, 1\], got \[2, 1, 3\]"),
        ({"actions": torch.zeros(2, 3)}, r"actions must be \[2, 1, ...\], got \[2, 3\]"),
        ({"next_observations": torch.zeros(2, 1, 5)}, "shapes and dtypes of observations"),
        ({"weights": torch.zeros(2, 1)}, "may not have 'weights'"),
        ({"rewards": {"a": torch.zeros(2, 1)}}, "rewards must be a tensor"),
        ({"action_masks": torch.ones(2, 1, 3)}, "action_masks must be torch.bool"),
        ({"info": "text"}, "info must be a tensor, got str"),
    ],
)
def test_a_bad_first_batch_is_named(change, message):
    with pytest.raises(UserError, match=message):
        replay_of(BATCH | change)


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        (BATCH | {"actions": torch.zeros(2, 1)}, "actions must be torch.int64.*got torch.float32"),
        (BATCH | {"rewards": torch.zeros(1, 1)}, r"rewards must be .*\[2, 1\].*\[1, 1\]"),
        (BATCH | {"observations": torch.zeros(2, 1, 2)}, r"observations must be .*\[2, 1, 1\]"),
        (BATCH | {"observations": {"x": torch.zeros(2, 1, 1)}}, "lacks observations"),
        (BATCH | {"more": torch.zeros(2, 1)}, "has more, which the first one lacked"),
        (BATCH | {"actions": None}, "lacks actions, which the first one had"),
        (list(BATCH.values()), "must be a mapping"),
    ],
)
def test_a_batch_unlike_the_first_changes_nothing(backend, batch, message):
    replay = replay_of(BATCH)
    with pytest.raises(UserError, match=message):
        replay.add(batch)
    assert_same(replay.sample(10), replay_of(BATCH).sample(10))


def test_history_refuses_what_is_not_a_stack(backend):
    stacks = torch.tensor([[0.0, 0], [0, 1], [1, 2]])[:, None]
    good = BATCH | {"observations": stacks[:-1], "next_observations": stacks[1:]}
    bad = good | {"next_observations": torch.tensor([[0.0, 1], [7, 2]])[:, None]}
    replay = replay_of(good, history=2)
    for call in (
        lambda: replay.add(bad),
        lambda: replay_of(bad, history=2),
        lambda: replay_of(good, history=3),
    ):
        with pytest.raises(UserError, match=r"observations must be stacks of \d frames"):
            call()
    assert len(replay) == 2


def test_bad_calls_are_named(backend):
    replay, idle = replay_of(BATCH), BATCH | {"valid": torch.zeros(2, 1, dtype=torch.bool)}
    reader = Transitions(replay.ring, gamma=0.5)
    reader.read([0])
    for call, message in (
        (lambda: replay_of().sample(1), "no step to sample"),
        (lambda: replay_of().sample_sequences(1, 2), "no step to sample"),
        (lambda: replay_of(idle).sample(1), "no step to sample"),
        (lambda: replay_of(idle, prioritized=True).sample(1), "no step to sample"),
        (lambda: replay.sample(0), "n must be a whole number"),
        (lambda: replay.sample(2.0), "n must be a whole number"),
        (lambda: replay.sample_sequences(2, 0), "length must be"),
        (lambda: replay_of(BATCH, prioritized=True).sample(1, -0.5), "progress must be"),
        (lambda: replay.update_priorities([0], [1.0]), "prioritized=True"),
        (lambda: replay_of(BATCH, buffer_size=2), "buffer_size must be at least 3"),
        (lambda: reader.read(torch.tensor([2]).numpy()), "slot 2 holds no step"),
        (lambda: reader.read(torch.tensor([20]).numpy()), "from 0 to 19, got 20"),
        (lambda: Replay(ReplayConfig(), gamma=(0.5, 1.5)), "gamma must be .* got 1.5"),
        (lambda: Replay(ReplayConfig(), gamma=0.5, seed=None), "seed must be an integer"),
        (lambda: ReplayConfig(n_step=0), "n_step must be at least 1"),
    ):
        with pytest.raises(UserError, match=message):
            call()


def test_without_the_extension_it_warns_and_works(monkeypatch):
    monkeypatch.delenv("RL_ENGINE_BACKEND", raising=False)
    for name, value in (("module", None), ("failure", "not built"), ("_warned", False)):
        monkeypatch.setattr(extension, name, value)
    with pytest.warns(RuntimeWarning, match="not built"), backends.record() as used:
        replay = replay_of(BATCH, prioritized=True, n_step=2)
    assert used == {"replay": {"torch"}, "sum_tree": {"torch"}}
    assert by_action(replay.sample(10), "rewards") == {0: 2, 1: 2}
    with backends.use("native"), pytest.raises(backends.BackendError, match="not built"):
        replay_of(BATCH)

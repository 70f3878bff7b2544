"""Samplers, the database and the trainer are killed, and every step is still used exactly once.

The witness is the replay buffer in the last checkpoint, since each step of the env is numbered.
"""

from collections import defaultdict

import numpy as np
import pytest

from rl_engine.distributed.store import StoreConfig
from rl_engine.distributed.store.lease import Lease
from rl_engine.distributed.store.sampler import SamplerClient, Stopped
from rl_engine.distributed.store.schema import SeenKeys
from rl_engine.replay import Replay, ReplayConfig
from rl_engine.runs import read_checkpoint
from tests.distributed import counting
from tests.distributed.fleets import kill, sent_by

ENV = f"{counting.__file__}:Counting"
STEPS, BACKLOG = 8, 40
SMALL = (
    "--steps 1e6 --num-envs 3 --hidden-sizes 8 --batch-size 8 --updates-per-step 0.05 --n-step 3 "
    f"--learning-starts 50 --buffer-size 200000 --backlog {BACKLOG} --checkpoint-every 0"
)


def sampler(fleet, tag, envs, steps=None):
    flags = f"--num-envs {envs} --trajectory-steps {STEPS}" + (f" --steps {steps}" if steps else "")
    files = {"log": fleet.folder / f"made-{tag}", "gate": fleet.folder / "gate"}
    return fleet.sample(ENV, flags, tag=tag, **{name: str(file) for name, file in files.items()})


def made(fleet, tag):
    file = fleet.folder / f"made-{tag}"
    return file.stat().st_size if file.exists() else 0


def audit(fleet, trainer, delivered):
    """Stops the run once it has read all, and returns the steps of each sampler in its replay."""
    fleet.reach(trainer, delivered)
    fleet.wait(trainer, lambda: fleet.store.backlog().waiting == 0)
    assert sum(fleet.store.backlog()) <= BACKLOG
    fleet.store.signal("stop")
    trainer.finish()
    replay = Replay(ReplayConfig(buffer_size=200_000, n_step=3), gamma=1.0)
    replay.load_state_dict(read_checkpoint(fleet.out)[1]["replay"])
    index = replay.ring.index
    slots = np.flatnonzero(index.is_step(np.arange(index.size)))
    streams, totals = defaultdict(list), defaultdict(int)
    for tag, row, step in (replay.ring.gather(slots, slots)["observations",] * 1024).int().tolist():
        streams[tag, row].append(step)
    for (tag, _), steps in streams.items():
        assert sorted(steps) == list(range(len(steps)))
        totals[tag] += len(steps)

    # Each reward is 1, so an n-step return counts the steps that its window spans.
    rows = replay.sample(5000)
    moved = (rows["next_observations"] - rows["observations"]) * 1024
    assert not moved[:, :2].any()
    assert moved[:, 2].tolist() == rows["rewards"].tolist()
    assert moved[:, 2].max() == 3

    lines = fleet.lines
    assert [line["step"] for line in lines] == list(range(1, len(lines) + 1))
    assert (lines[-1]["env_steps"], lines[-1]["store/set_aside"]) == (sum(totals.values()), 0)
    assert max(line["store/unacknowledged"] for line in lines) <= BACKLOG - 8
    return totals


def test_a_sampler_is_killed_and_another_joins(fleet):
    trainer = fleet.train("sac", ENV, SMALL)
    doomed, steady = sampler(fleet, 1, envs=2), sampler(fleet, 2, envs=1, steps=400)
    fleet.wait(doomed, lambda: made(fleet, 1) > 300)
    kill(doomed)
    wide = sampler(fleet, 3, envs=5, steps=400)
    assert (sent_by(steady), sent_by(wide)) == ((50, 400), (10, 400))
    totals = audit(fleet, trainer, 800)
    assert (totals[2], totals[3]) == (400, 400)
    assert 0 <= made(fleet, 1) - totals[1] <= 2 * STEPS  # the one that it had in hand


def test_the_database_restarts_with_its_data_with_older_data_and_with_none(fleet):
    database, trainer = fleet.database, fleet.train("sac", ENV, SMALL)
    samplers = sampler(fleet, 1, envs=2), sampler(fleet, 2, envs=1)
    fleet.wait(trainer, lambda: min(made(fleet, 1), made(fleet, 2)) > 200)
    database.stop()
    # Or MongoDB's client may wait out a quick restart by itself.
    fleet.wait(samplers[0], lambda: "Trying until it is back" in samplers[0].output)
    database.back_up("older")
    for backup in (None, "older", "empty"):
        database.restart(backup)
        before = fleet.lines[-1]["env_steps"]
        fleet.reach(trainer, before + 1000)
    fleet.store.signal("stop")
    sent = [sent_by(each) for each in samplers]
    assert "the store has lost data" in trainer.finish()

    trainer = fleet.resume()  # for those that were still unread
    fleet.wait(trainer, lambda: fleet.store.notes()["signal"] == "resume")
    totals = audit(fleet, trainer, sent[0][1] + sent[1][1])
    assert totals == {1: sent[0][1], 2: sent[1][1]}
    assert fleet.lines[-1]["store/trajectories"] == sent[0][0] + sent[1][0]


@pytest.mark.parametrize("also", ["nothing", "a damaged checkpoint", "an emptied database"])
def test_the_trainer_is_killed_and_resumed(fleet, also):
    trainer = fleet.train("sac", ENV, SMALL)
    (fleet.folder / "gate").touch()  # so that neither is done before the other has begun
    samplers = sampler(fleet, 1, envs=2, steps=2400), sampler(fleet, 2, envs=1, steps=1200)
    fleet.reach(trainer, 600)
    kill(trainer)
    (fleet.folder / "gate").unlink()
    fleet.wait(samplers[0], lambda: fleet.store.backlog().waiting == 8)
    assert 0 < fleet.store.backlog().taken <= BACKLOG - 8
    if also == "a damaged checkpoint":
        newest = max((fleet.out / "checkpoints").glob("step-????????"))
        (newest / "state.json").write_text("{}")
    elif also == "an emptied database":
        fleet.store.clear()
    trainer = fleet.resume()
    assert [sent_by(each) for each in samplers] == [(150, 2400), (150, 1200)]
    assert audit(fleet, trainer, 3600) == {1: 2400, 2: 1200}
    assert fleet.lines[-1]["store/trajectories"] == 300
    assert ("is damaged" in trainer.output) == (also == "a damaged checkpoint")
    assert ("of them again" in samplers[0].output) == (also == "an emptied database")


def test_a_sampler_that_is_told_to_stop_first_puts_back_what_was_lost(store):
    store.publish("description", 0, b"{}")
    lease = Lease(store, StoreConfig(), "run")
    lease.post({}, run=lease.run._asdict())
    client = SamplerClient(store, print)
    lease.end()
    for number in range(12):  # more than may wait
        client.send(f"a/{number}", b"x")
        store.take([f"a/{number}"])
    store.acknowledge([f"a/{number}" for number in range(12)])
    store.publish("acknowledged", 1, SeenKeys({"a/": [0, 1]}).encode())
    store.signal("stop")
    with pytest.raises(Stopped):
        client.wait_until_running(now=True)
    assert store.missing([f"a/{number}" for number in range(12)]) == ["a/0"]

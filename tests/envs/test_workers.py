"""Envs in worker processes: the same steps, named failures, and nothing left behind."""

import gc
import os
import signal
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

import gymnasium
import pytest
import torch

from rl_engine import envs
from rl_engine.envs import EnvConfig
from rl_engine.envs import workers as _workers
from rl_engine.errors import UserError
from tests.envs import toys
from tests.envs.batches import assert_same, play

ROOT = Path(__file__).parents[2]
TOYS = "tests.envs.toys"


def children():
    """Living or unreaped."""
    return {
        int(x) for f in Path("/proc/self/task").glob("*/children") for x in f.read_text().split()
    }


def running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


@pytest.fixture(autouse=True)
def _nothing_is_left():
    gc.collect(0)
    before = children()
    yield
    assert children() <= before


@pytest.mark.parametrize(
    "source", [f"{toys.__file__}:Echo", "GridWorld-v0", lambda: toys.PartlyMasked()]
)
def test_workers_give_the_steps_of_one_process(source):
    def history(workers):
        config = EnvConfig(
            num_envs=5, workers=workers, native_env=False, max_episode_steps=7, frame_skip=2
        )
        with closing(envs.make(source, config)) as env:
            steps = play(env, 20, seed=3)
            steps += play(env, 5, env.restart(torch.tensor([0, 1, 0, 0, 1]).bool()))
            return steps + play(env, 5, env.load_state_dict(env.state_dict()))

    assert_same(history(2), history(0))


@pytest.mark.parametrize("entry_point", [f"{TOYS}:Counter", toys.Counter])
def test_an_id_registered_in_this_process_reaches_the_workers(entry_point, monkeypatch):
    spec = gymnasium.envs.registration.EnvSpec("Own-v0", entry_point, kwargs={"length": 2})
    monkeypatch.setitem(gymnasium.registry, "Own-v0", spec)
    with closing(envs.make("Own-v0", EnvConfig(num_envs=1, workers=1))) as env:
        assert play(env, 2)[-1].terminated.all()


@pytest.mark.parametrize(("source", "has_torch"), [(f"{TOYS}:Witness", 0), (toys.Witness, 1)])
def test_workers_have_their_own_draws_and_outlast_an_interrupt(source, has_torch):
    with closing(envs.make(source, EnvConfig(num_envs=2, workers=2))) as env:
        unseeded = env.reset().observations[:, 2].tolist()
        pids, loaded, draws = env.reset(1).observations.T.tolist()
        assert set(map(int, pids)) <= children()
        assert loaded == [has_torch] * 2
        assert len({*draws, *unseeded}) == 4
        for pid in pids:
            os.kill(int(pid), signal.SIGINT)
        assert play(env, 3, seed=1)[0].observations[:, 2].tolist() == draws


@pytest.mark.parametrize(
    ("source", "fault", "message"),
    [
        (toys.Faulty, "raise", r"\(copy 2\): step\(\) raised KeyError: 'no such lever'.*worker 1"),
        (toys.Faulty, "shape", r"\(copy 2\): step\(\) gave an observation of shape.*worker 1"),
        (toys.Faulty, "exit", r"worker 1 \(copies 2 to 3\) died with exit code 7"),
        (toys.Faulty, "kill", r"worker 1 \(copies 2 to 3\) died of signal 9"),
        (f"{TOYS}:Faulty", "kill", r"worker 1 \(copies 2 to 3\) died of signal 9"),
    ],
)
def test_a_failed_worker_is_named_and_the_rest_are_stopped(source, fault, message):
    env = envs.make(source, EnvConfig(num_envs=4, workers=2, env_kwargs={"fault": fault}))
    with pytest.raises(UserError, match=f"Faulty.*{message}") as caught:
        play(env, 2)
    if fault == "raise":
        assert 'raise KeyError("no such lever")' in str(caught.value.__cause__)
    with pytest.raises(UserError, match="have stopped"):
        env.reset(0)


def test_a_worker_that_cannot_make_its_env_says_why():
    parent = os.getpid()

    def make_env():
        assert os.getpid() == parent, "no licence here"
        return toys.Counter()

    with pytest.raises(UserError, match=r"make_env: making it raised.*no licence here.*worker 0"):
        envs.make(make_env, EnvConfig(workers=2))


@pytest.mark.slow
def test_closing_closes_each_env_and_ends_one_that_hangs(tmp_path, monkeypatch):
    monkeypatch.setattr(_workers, "_CLOSE_SECONDS", 1.0)
    parent = os.getpid()

    class Stubborn(toys.Counter):
        def close(self):
            if os.getpid() != parent:
                (tmp_path / str(os.getpid())).touch()
                time.sleep(600)

    env = envs.make(Stubborn, EnvConfig(num_envs=2, workers=2))
    env.close()
    env.close()
    assert len(list(tmp_path.iterdir())) == 2


def test_a_dropped_env_stops_its_workers():
    before, env = children(), envs.make(toys.Counter, EnvConfig(workers=2))
    assert len(children() - before) == 2
    del env
    assert children() <= before


AFTER_THREADS = """
import os, torch
from rl_engine import envs
from rl_engine.errors import UserError
from tests.envs import toys

torch.set_num_threads(2)
def product():
    return (torch.ones(300, 300) @ torch.ones(300, 300)).exp().sum()
product()

class Threaded(toys.Faulty):
    def step(self, action):
        product()
        return super().step(action)

def play(fault):
    env = envs.make(lambda: Threaded(fault, 1), envs.EnvConfig(num_envs=2, workers=2))
    env.reset(0)
    for _ in range(2):
        env.step(torch.zeros(2).long())

try:
    play("raise")
except UserError as error:
    print(error, flush=True)
play("hang")
"""


@pytest.mark.slow
def test_a_fork_after_threads_works_and_a_killed_parent_leaves_no_worker():
    command = [sys.executable, "-c", AFTER_THREADS]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True) as parent:
        previous = signal.signal(signal.SIGALRM, lambda *_: pytest.fail("it hangs"))
        signal.alarm(120)
        try:
            assert "no such lever" in parent.stdout.readline()
            stuck = int(parent.stdout.readline())
            workers = Path(f"/proc/{parent.pid}/task/{parent.pid}/children").read_text().split()
            assert len(workers) == 2
            assert str(stuck) in workers
            parent.kill()
            while any(map(running, workers)):
                time.sleep(0.05)
        finally:
            signal.alarm(0)
            signal.signal(signal.SIGALRM, previous)
            parent.kill()

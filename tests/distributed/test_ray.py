"""Collectors in a loop of one's own and in `rl_engine.train`, on a real Ray."""

import copy
import json
import os
import shutil
import signal
import sys
from concurrent.futures import ThreadPoolExecutor, wait

import gymnasium
import pytest
import torch

import rl_engine
from rl_engine import algorithms, envs
from rl_engine.distributed.ray import RayCollector, RayConfig
from rl_engine.errors import UserError
from tests.distributed import numbered
from tests.distributed.numbered import Numbered, assert_whole, streams
from tests.distributed.rays import lines, until

pytestmark = pytest.mark.usefixtures("ray_cluster")


@pytest.fixture
def orders(tmp_path):
    (tmp_path / "orders").mkdir()
    return tmp_path / "orders"


def collector_of(kind, config, orders, env=Numbered, num_envs=3, **ray):
    algorithm = kind(Numbered.observation_space, Numbered.action_space, config)
    env_config = envs.EnvConfig(num_envs=num_envs, env_kwargs={"orders": str(orders)})
    return RayCollector(algorithm, env, env_config, RayConfig(**ray)), algorithm


def processes(batch):
    return batch["observations"][0, :, 3].long().tolist()


def test_synchronous_batches_across_a_restore_a_death_and_an_exception(tmp_path, orders, caplog):
    # The factory and its sibling are deleted below, as a worker on another machine would lack them.
    shutil.copy(numbered.__file__, tmp_path / "far_sibling.py")
    (tmp_path / "far.py").write_text("from far_sibling import Numbered as make\n")
    config = algorithms.PPOConfig(rollout_steps=6, recurrent="lstm", hidden_sizes=(8,), epochs=1)
    env = f"{tmp_path}/far.py:make"
    collector, algorithm = collector_of(algorithms.PPO, config, orders, env, collectors=2)
    with collector:
        batches = [next(collector)]
        algorithm.update(batches[0])
        saved = copy.deepcopy(collector.state_dict())
        ahead = next(collector)
        collector.load_state_dict(saved)
        batches.append(next(collector))
        torch.testing.assert_close(batches[1], ahead, rtol=0, atol=0)
        assert ahead["states"]["critic"][0].any()

        for name in ("far", "far_sibling"):
            (tmp_path / f"{name}.py").unlink()
        first, second, _ = processes(ahead)
        os.kill(second, signal.SIGKILL)
        batches += [next(collector) for _ in range(3)]
        assert processes(batches[-1])[0] == first
        assert processes(batches[-1])[1] not in (first, second)
        assert batches[2]["starts"][0].tolist() == [False, True, True]
        found = streams(torch.cat([x["observations"].flatten(0, 1) for x in batches]))
        assert_whole(found)
        assert sorted(map(len, found.values())) == [12, 12, 18, 18, 30]  # each with its own seed
        assert collector.env_steps == 90
        assert collector.metrics() == {"staleness": 0, "staleness_max": 0, "restarts": 1}
        assert "collector 1 died (its process was killed or crashed)" in caplog.text

        (orders / "raise").touch()
        with pytest.raises(UserError, match=r"divided by zero.*far_sibling\.py line.*in collector"):
            next(collector)
    until(lambda: not os.path.exists(f"/proc/{first}"), 20)


def test_a_slow_collector_is_waited_for_only_at_the_bound(orders):
    config = algorithms.IMPALAConfig(rollout_steps=10, hidden_sizes=(8,))
    collector, _ = collector_of(algorithms.IMPALA, config, orders, collectors=2, max_staleness=5)
    with collector:
        batches = [next(collector) for _ in range(6)]
        slow, fast = sorted({pid for batch in batches for pid in processes(batch)})
        (hold := orders / f"hold-{slow}").touch()
        collector.metrics()
        with ThreadPoolExecutor(1) as pool:
            for _ in range(20):
                if not wait([coming := pool.submit(next, collector)], 3).done:
                    break
                batches.append(coming.result())
            hold.unlink()
            batches.append(coming.result())
        assert {pid for x in batches[-3:-1] for pid in processes(x)} == {fast}
        assert slow in processes(batches[-1])
        assert collector.metrics()["staleness_max"] == 5

        # However long the trainer is away, no collector gets more than two trajectories ahead.
        state = collector.state_dict()["feed"]
        assert max(map(len, state["waiting"])) <= 2
        waiting = [x["batch"] for queue in state["waiting"] for x in queue]
        everything = [x["observations"].flatten(0, 1) for x in batches + waiting]
        found = streams(torch.cat(everything))
        assert all(sorted(counts) == list(range(len(counts))) for counts in found.values())
        made = [x["collector"]["env"]["counts"] for _, x in state["workers"].values()]
        assert sum(map(len, found.values())) == torch.cat(made).sum()


def test_a_worker_that_hangs_or_keeps_dying_is_given_up_on(orders, caplog):
    config = algorithms.A2CConfig(hidden_sizes=(8,))
    limits = {"collectors": 1, "collector_restarts": 1, "collector_timeout": 3}
    collector, _ = collector_of(algorithms.A2C, config, orders, **limits)
    with collector:
        os.kill(processes(next(collector))[0], signal.SIGSTOP)
        (orders / "crash").touch()
        with pytest.raises(UserError, match=r"collector 0 died.*2 in a row.*--collector-restarts"):
            next(collector)
    assert "gave no answer in 3 s" in caplog.text


def test_one_collector_and_an_evaluator_train_as_one_process_does(tmp_path, monkeypatch):
    spec = gymnasium.spec("CartPole-v1")
    script = sys.modules["__main__"]  # an id that only this process knows
    monkeypatch.setattr(script, "Pole", type(gymnasium.make(spec).unwrapped), raising=False)
    own = gymnasium.envs.registration.EnvSpec("Own-v0", "__main__:Pole", max_episode_steps=60)
    monkeypatch.setitem(gymnasium.registry, "Own-v0", own)
    settings = {"steps": 1024, "num_envs": 4, "rollout_steps": 32, "epochs": 2, "quiet": True}
    settings |= {"eval_every": 256, "eval_episodes": 3, "seed": 5}
    for name, collectors in (("here", 0), ("there", 1)):
        rl_engine.train("ppo", "Own-v0", out=tmp_path / name, collectors=collectors, **settings)
    for file in ("policy.safetensors", "best.safetensors"):
        assert (tmp_path / "here" / file).read_bytes() == (tmp_path / "there" / file).read_bytes()
    here, there = lines(tmp_path / "here"), lines(tmp_path / "there")
    assert [x["episode_return"] for x in here] == [x["episode_return"] for x in there]
    scores = {x["env_steps"]: x["eval/episode_return"] for x in here if "eval/episodes" in x}
    late = {x["eval/env_steps"]: x["eval/episode_return"] for x in there if "eval/episodes" in x}
    assert late.items() <= scores.items()
    assert there[-1]["eval/env_steps"] == 1024
    assert json.loads((tmp_path / "there" / "config.json").read_text())["num_envs"] == 4

"""`rl-engine train --collectors` in real processes, which are stopped in every way."""

import importlib
import os
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack

import psutil
import pytest

import rl_engine
from rl_engine.cli import main
from rl_engine.distributed.ray import cluster
from rl_engine.distributed.ray.payload import pack_payload, unpack_payload
from rl_engine.errors import UserError
from rl_engine.replay import Replay, ReplayConfig
from rl_engine.runs import RunFolder
from tests.distributed import numbered
from tests.distributed.numbered import assert_unbroken, assert_whole, stored, streams
from tests.distributed.rays import Trainer, lines, require_loopback_only

ENV = f"{numbered.__file__}:Numbered"
DQN = {"num_envs": 3, "n_step": 4, "gamma": 1.0, "buffer_size": 300_000, "hidden_sizes": 8}
DQN |= {"learning_starts": 100, "updates_per_step": 0.02, "batch_size": 8, "log_every": 100}


def flags(settings):
    return [word for name, x in settings.items() for word in (f"--{name.replace('_', '-')}", x)]


def check_replay(out):
    """Returns each env's steps, after finding every counted step in replay once."""
    with RunFolder.open(out) as folder:
        state = folder.load_checkpoint()[1]
    replay = Replay(ReplayConfig(buffer_size=DQN["buffer_size"], n_step=4), gamma=1.0)
    replay.load_state_dict(state["replay"])
    rows = stored(replay)
    assert_unbroken(rows)
    assert len(replay) == state["metrics"]["env_steps"]
    assert_whole(found := streams(rows["observations"]))
    return found


def reached(out):
    return max((line["env_steps"] for line in lines(out)), default=0)


def test_no_step_is_lost_or_doubled_however_a_run_is_stopped(tmp_path, ray_cluster):
    out, orders = tmp_path / "run", tmp_path / "orders"
    orders.mkdir()
    (orders / "slow").touch()
    settings = DQN | {"env_kwargs": f'{{"orders": "{orders}"}}', "checkpoint_every": 200}
    train = "train", "dqn", "--env", ENV, "--out", out, "--collectors", 2, *flags(settings)

    with Trainer(tmp_path, *train) as trainer:
        trainer.until(lambda: reached(out) >= 300)
        held = [x for process in trainer.family() for x in process.net_connections("inet")]
        listening = {x.laddr.ip for x in held if x.status == psutil.CONN_LISTEN}
        assert listening
        assert listening <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}
        workers = trainer.workers()
        workers[0].kill()
        trainer.until(lambda: lines(out)[-1]["restarts"])
        trainer.until(lambda: len(trainer.workers()) == 2)
        goal = reached(out) + 500
        trainer.until(lambda: reached(out) >= goal)
        assert trainer.end_by(signal.SIGKILL) == -signal.SIGKILL
    before = check_replay(out)

    with Trainer(tmp_path, "resume", out) as trainer:
        goal = reached(out) + 400
        trainer.until(lambda: reached(out) >= goal)
        assert trainer.end_by(signal.SIGTERM) == 128 + signal.SIGTERM
    after = check_replay(out)
    assert any(len(after[env]) > len(counts) for env, counts in before.items())
    assert max(line["staleness_max"] for line in lines(out)) <= 4

    # On a cluster that it did not start, with another number of collectors.
    address = ray_cluster.get_runtime_context().gcs_address
    with Trainer(tmp_path, "resume", out, "--collectors", 1, "--ray-address", address) as trainer:
        goal = reached(out) + 400
        trainer.until(lambda: reached(out) >= goal)
        assert trainer.end_by(signal.SIGINT) == 128 + signal.SIGINT
    assert len(check_replay(out)) == len(after) + 3
    assert ray_cluster.get(ray_cluster.put(7)) == 7
    assert [line["step"] for line in lines(out)] == list(range(1, len(lines(out)) + 1))


def test_a_run_moves_onto_ray_and_off_it_again(tmp_path, ray_cluster):
    settings = DQN | {"hidden_sizes": (8,), "normalize_observations": True, "out": tmp_path}
    rl_engine.train("dqn", ENV, steps=300, quiet=True, **settings)
    for steps, collectors in ((600, 1), (900, 0)):
        assert (
            main(["resume", str(tmp_path), f"--steps={steps}", f"--collectors={collectors}"]) == 0
        )
    found = check_replay(tmp_path)
    assert len(found) == 9
    # The normaliser has seen each step of all three stages, and each env's last observation.
    counts = [count for counts in found.values() for count in range(len(counts) + 1)]
    mean = rl_engine.load(tmp_path).pipeline.statistics[0].mean[2]
    assert mean == pytest.approx(sum(counts) / len(counts))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--collectors -1", "collectors must be at least 0"),
        ("--collectors 5 --num-envs 4", "collectors must be at most num_envs (4)"),
        ("--collectors 2 --max-staleness 1", "max_staleness must be 0 for ppo"),
    ],
)
def test_a_bad_setting_is_named(arguments, message, tmp_path, capsys):
    train = ["train", "ppo", "--env", "CartPole-v1", "--out", str(tmp_path / "run")]
    assert main([*train, *arguments.split()]) == 2
    assert message in capsys.readouterr().err


def test_a_local_cluster_turns_away_a_client_without_its_token(ray_cluster):
    address = ray_cluster.get_runtime_context().gcs_address
    code = f"from ray._raylet import GcsClient; GcsClient({address!r}).internal_kv_keys(b'', None)"

    def join(**variables):
        command, env = [sys.executable, "-c", code], os.environ | variables
        return subprocess.run(command, env=env, capture_output=True, text=True, timeout=200)

    assert join().returncode == 0
    assert "AuthenticationError" in join(RAY_AUTH_MODE="disabled", RAY_AUTH_TOKEN="").stderr


def test_a_worker_takes_no_other_version_of_a_source_file(tmp_path):
    file = tmp_path / "game.py"
    file.write_text("REWARD = 1")
    payload = pack_payload("content", "the env", "")._replace(
        files={"game.py": (str(file), b"REWARD = 1")}
    )
    with ExitStack() as stack:
        assert unpack_payload(payload, stack, "the env")[0] == "content"
        file.write_text("REWARD = -1")
        with pytest.raises(UserError, match=r"game\.py differs"):
            unpack_payload(payload, stack, "the env")


def test_a_ray_that_is_too_old_is_refused(monkeypatch):
    monkeypatch.setattr("importlib.metadata.version", lambda name: "2.59.1")
    with pytest.raises(UserError, match=r"Ray 2\.60 or later.* 2\.59\.1 is installed"), cluster():
        pass


def test_an_address_where_nothing_answers_is_named(tmp_path):
    require_loopback_only()
    with socket.socket() as held:  # bound, so that no other has the port, but not listening
        held.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{held.getsockname()[1]}"
        arguments = "--out", tmp_path / "run", "--collectors", 1, "--ray-address", address
        with Trainer(tmp_path, "train", "ppo", "--env", "CartPole-v1", *arguments) as trainer:
            assert trainer.process.wait(120) == 2
    assert f"no Ray cluster answers at {address}" in trainer.output
    assert not (tmp_path / "run").exists()


def test_a_module_that_another_of_its_name_shadows_is_refused(tmp_path, monkeypatch):
    for folder, value in (("trainer", 1), ("worker", 2)):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "shadowed.py").write_text(f"class Mine:\n    value = {value}\n")
    monkeypatch.syspath_prepend(tmp_path / "trainer")
    payload = pack_payload(importlib.import_module("shadowed").Mine, "the algorithm", "")
    del sys.modules["shadowed"]
    monkeypatch.syspath_prepend(tmp_path / "worker")
    with ExitStack() as stack:
        stack.callback(sys.modules.pop, "shadowed", None)
        with pytest.raises(UserError, match=r"imports .*worker.* in place of"):
            unpack_payload(payload, stack, "the algorithm")

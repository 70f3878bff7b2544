"""`rl-engine train --store`, `sample` and `store`, as a user runs them."""

import json
import os
import signal

import pytest

import rl_engine
from rl_engine.distributed.messages import Trajectory
from rl_engine.runs import read_config
from tests.distributed.fleets import kill, sent_by

ENV = "Pendulum-v1"
TINY = "--hidden-sizes 8 --batch-size 8 --updates-per-step 0.02 --learning-starts 200"
ENDLESS = f"--steps 1e7 {TINY} --buffer-size 10000"
# Whatever does not depend on the kind of database is tried on the one that is quick.
on_redis = pytest.mark.parametrize("database", ["redis"], indirect=True)


def test_a_whole_run_over_tls_with_validation_and_no_password_left_anywhere(fleet):
    database = fleet.database
    fleet.where[1] = database.url_with(trusted=database.certificate)
    validator = fleet.sample(ENV, "--validate --episodes 2 --keep-best 2")
    trainer = fleet.train("sac", ENV, f"--steps 2560 {TINY} --normalize-observations")
    for stretch in range(1, 4):
        sent_by(fleet.sample(ENV, f"--steps 640 --seed {stretch}"))
        fleet.wait(validator, lambda: f"{640 * stretch:,} steps:" in validator.output)  # noqa: B023
    sampler = fleet.sample(ENV, "--exploration gaussian --noise-std 0.5")
    trainer.finish()
    assert "the run has stopped" in sampler.finish()
    assert fleet.store.backlog().taken == 0

    scored = [line.split() for line in validator.finish().splitlines() if " steps: " in line]
    scores = {int(x[0].replace(",", "")): float(x[2].replace(",", "")) for x in scored}
    assert 2560 in scores
    status = json.loads(fleet.tell("status"))
    assert (status["trainer"], status["env_steps"], status["trajectories"]) == (False, 2560, 20)
    kept = [entry["episode_return"] for entry in status["kept"]]
    assert kept == pytest.approx(sorted(scores.values(), reverse=True)[:2], abs=0.006)
    best = fleet.tell("best", "--out", "best").split()[1]
    report = fleet.command("eval", best, "--episodes", 2, "--json").finish()
    assert json.loads(report)["episode_return"] == pytest.approx(kept[0], rel=1e-5)

    fleet.out = fleet.folder / "second"
    assert "2 validated weights" in fleet.train("sac", ENV, TINY).finish(2)
    fleet.tell("delete")
    assert "no run named" in fleet.tell("status", code=2)
    assert "***@127.0.0.1" in read_config(fleet.folder / "run")["config"]["store"]
    for file in filter(os.path.isfile, fleet.folder.rglob("*")):  # the commands' output too
        assert b"s3cr" not in file.read_bytes(), file


def test_pause_resume_and_stop(fleet):
    trainer, sampler = fleet.train("td3", ENV, ENDLESS), fleet.sample(ENV)
    fleet.reach(trainer, 500)
    fleet.tell("pause")
    fleet.wait(trainer, lambda: "paused" in trainer.output and "paused" in sampler.output)
    revision = fleet.progress("revision")
    fleet.wait(trainer, lambda: fleet.progress("revision") > revision)
    before = fleet.progress("env_steps"), fleet.store.backlog()
    fleet.wait(trainer, lambda: fleet.progress("revision") > revision + 3)
    assert (fleet.progress("env_steps"), fleet.store.backlog()) == before
    fleet.tell("resume")
    fleet.reach(trainer, before[0] + 2000)
    fleet.tell("stop")
    assert "told to stop" in trainer.finish()
    trajectories, _ = sent_by(sampler)
    assert fleet.lines[-1]["store/trajectories"] + fleet.store.backlog().waiting == trajectories
    assert "has stopped" in fleet.tell("resume", code=2)


@on_redis
def test_ctrl_c_while_waiting_for_samplers_or_for_the_database(fleet):
    trainer = fleet.train("ddpg", ENV, ENDLESS)
    fleet.reach(trainer, 0)
    os.kill(trainer.process.pid, signal.SIGINT)
    assert "rl-engine resume" in trainer.finish(130)
    assert "never saved" in fleet.command("resume", fleet.out).finish(2)

    trainer = fleet.resume()
    sent_by(fleet.sample(ENV, "--steps 128"))
    fleet.reach(trainer, 128)
    fleet.database.stop()
    try:
        fleet.wait(trainer, lambda: "Trying until" in trainer.output)
        os.kill(trainer.process.pid, signal.SIGTERM)
        assert "saved at step 128" in trainer.finish(143)
    finally:
        fleet.database.start()
    assert "s3cr" not in (fleet.out / "config.json").read_text() + trainer.output


def test_bad_trajectories_are_set_aside_and_the_trainer_goes_on(fleet):
    trainer = fleet.train("sac", ENV, f"--steps 512 {TINY}")
    fleet.reach(trainer, 0)
    fleet.store.put("no key at all", b"\x80\x04not safetensors", 8)
    sent_by(fleet.sample(ENV, "--steps 128"))
    fleet.reach(trainer, 128)
    found = None
    while not found or found[0] == "no key at all":  # the trainer takes them back as repeats
        fleet.store.rewind()
        fleet.store.take(["no key at all"])
        found = fleet.store.peek()
    good = Trajectory.decode(found[1])
    for number, actions in enumerate((good.batch["actions"] + 5, good.batch["actions"].double())):
        bad = good._replace(sequence=number + 1, batch=good.batch | {"actions": actions})
        fleet.store.put(f"{bad.sampler}/{bad.sequence}", bad.encode(), 8)
    fleet.sample(ENV).finish()
    assert "set aside trajectory no key at all" in trainer.finish()
    last = fleet.lines[-1]
    assert (last["store/trajectories"], last["store/set_aside"]) == (4, 3)
    reasons = [x["reason"] for x in json.loads(fleet.tell("status"))["last_set_aside"].values()]
    for reason, cause in zip(reasons, ("not a payload", "outside its", "float64"), strict=True):
        assert cause in reason
    assert fleet.store.fetch("aside/0")[1] == b"\x80\x04not safetensors"


@on_redis
def test_a_name_has_one_trainer_and_samplers_follow_it_to_a_new_run(fleet):
    first, sampler = fleet.train("sac", ENV, ENDLESS), fleet.sample(ENV)
    fleet.reach(first, 500)
    fleet.store.signal("pause")
    fleet.out = fleet.folder / "second"
    assert "has a trainer already" in fleet.train("td3", ENV, TINY).finish(2)
    assert "has a trainer" in fleet.tell("delete", code=2)
    assert "observation space" in fleet.sample("MountainCarContinuous-v0").finish(2)
    kill(first)
    held = sum(fleet.store.backlog())
    assert "trajectories of an unfinished run" in fleet.train("td3", ENV, TINY).finish(2)
    assert sum(fleet.store.backlog()) >= held > 0
    fleet.tell("delete")
    fleet.train("td3", ENV, f"--steps 512 {TINY}").finish()
    assert "for td3" in sampler.finish()


@on_redis
def test_a_sampler_runs_nothing_that_the_database_names(fleet):
    trap = fleet.folder / "trap.py"
    trap.write_text("open(__file__ + '.ran', 'w')\ndef make(*args, **kwargs): ...\n")
    trainer = fleet.train("sac", ENV, ENDLESS)
    fleet.reach(trainer, 0)
    description = json.loads(fleet.store.fetch("description")[1])
    description["env"] = description["config"]["module"] = f"{trap}:make"

    def sampled(code, **changes):
        fleet.store.publish("description", 0, json.dumps(description | changes).encode())
        return fleet.sample(ENV, "--steps 1").finish(code)

    assert "takes no samplers" in sampled(2, algorithm=f"{trap}:make")
    assert "--module" in sampled(2, custom={"module": f"{trap}:make"})
    assert "--env-kwargs" in sampled(2, config=description["config"] | {"env_kwargs": '{"g": 1}'})
    sampled(0)
    validator = fleet.sample(ENV, "--validate --episodes 1")
    fleet.wait(validator, lambda: "kept" in validator.output)
    folder = fleet.folder / fleet.tell("best", "--out", "best").split()[1]
    assert "--env" in fleet.command("eval", folder).finish(2)
    rl_engine.load(folder)
    assert not trap.with_suffix(".py.ran").exists()


@on_redis
@pytest.mark.parametrize(
    ("algorithm", "env", "flags"),
    [
        ("dqn", "CartPole-v1", f"{TINY} --prioritized --frame-stack 3 --bonus count"),
        ("dqn", "BitFlip-v0", TINY),
        ("dqn", "Taxi-v4", f"{TINY} --normalize-rewards --publish-every 3"),
        ("impala", "CartPole-v1", "--recurrent gru --normalize-observations"),
        ("impala", ENV, "--eval-every 1000 --eval-episodes 1"),
    ],
)
def test_other_algorithms_and_envs(fleet, algorithm, env, flags):
    trainer = fleet.train(algorithm, env, f"--steps 3000 {flags}")
    samplers = fleet.sample(env, "--num-envs 3 --steps 1500"), fleet.sample(env, "--steps 1500")
    trainer.finish()
    assert all(sent_by(sampler)[1] >= 1000 for sampler in samplers)
    assert fleet.lines[-1]["store/set_aside"] == 0
    assert any("loss" in name for name in fleet.lines[-1])


@on_redis
def test_from_python_with_no_folder_the_backlog_still_empties(fleet, run_name):
    sampler = fleet.sample(ENV)
    where = {"store": fleet.database.url, "run_name": run_name, "backlog": 3}
    policy = rl_engine.train("sac", ENV, steps=1100, batch_size=8, quiet=True, **where)
    assert policy.act([[1.0, 0.0, 0.0]]).shape == (1, 1)
    assert sent_by(sampler)[0] in (9, 10)
    assert fleet.store.backlog().taken == 0

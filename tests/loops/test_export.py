"""Each model drives real envs in onnxruntime beside the policy, by the documented names alone."""

import sys

import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium.spaces import Box

import rl_engine
from rl_engine.errors import UserError
from rl_engine.loops import Policy, export_onnx
from tests.loops import tasks

SHORT = {"steps": 64, "num_envs": 4, "rollout_steps": 8, "epochs": 2, "quiet": True}


def exported(policy, folder):
    export_onnx(policy, folder / "new" / "policy.onnx")
    session = onnxruntime.InferenceSession(folder / "new" / "policy.onnx")
    names = [port.name for port in session.get_outputs()]

    def run(feed):
        return dict(zip(names, session.run(None, feed), strict=True))

    return {port.name: port.shape[1:] for port in session.get_inputs()}, run


@pytest.mark.parametrize("task", [tasks.Drift, tasks.Pixels])
@pytest.mark.slow
def test_raw_observations_in_and_actions_out(task, tmp_path):
    policy = rl_engine.train("ppo", task, normalize_observations=True, **SHORT)
    inputs, run = exported(policy, tmp_path)
    assert inputs == {"observations": list(task.observation_space.shape)}
    for rows in (1, 7):
        observations = np.stack([task().reset(seed=seed)[0] for seed in range(rows)])
        actions = run({"observations": observations})["actions"]
        assert actions == pytest.approx(policy.act(observations), abs=1e-5)
    assert np.ptp(actions[:, 0]) > 1e-3


@pytest.mark.slow
def test_memory_masks_and_nested_spaces(tmp_path):
    settings = {"normalize_observations": True, "frame_stack": 2, "recurrent": "lstm"}
    policy = rl_engine.train("ppo", tasks.Mixed, **settings, **SHORT)
    inputs, run = exported(policy, tmp_path)
    parts = ["pair.0", "pair.1", "where"]
    memory = {"state": np.float32, "frames.where": np.float32}
    memory |= {"frames.pair.0": np.int64, "frames.pair.1": np.int64}
    assert set(inputs) == {
        *(f"observations.{x}" for x in parts),
        "masks.move",
        "episode_starts",
        *memory,
    }

    feed = {name: np.zeros((5, *inputs[name]), dtype) for name, dtype in memory.items()}
    env, random = tasks.Mixed(), np.random.default_rng(0)
    for step in range(6):
        seen, infos = zip(*(env.reset(seed=5 * step + row) for row in range(5)), strict=True)
        batch = tasks.batch(env.observation_space, seen)
        masks = np.stack([info["action_mask"]["move"] for info in infos]).astype(bool)
        starts = (random.random(5) < 0.3) | (step == 0)
        feed |= {
            "observations.where": batch["where"].astype(np.float32),
            "observations.pair.0": batch["pair"][0],
            "observations.pair.1": batch["pair"][1].astype(np.int64),
            "masks.move": masks,
            "episode_starts": starts,
        }
        got = run(feed)
        feed |= {name: got[f"next_{name}"] for name in memory}
        wanted = policy.act(batch, masks={"move": masks}, episode_starts=starts)
        assert got["actions.move"].tolist() == wanted["move"].tolist()
        assert masks[range(5), got["actions.move"] + 1].all()
        for i, part in enumerate(wanted["rest"]):
            assert got[f"actions.rest.{i}"] == pytest.approx(part, abs=1e-5)


class Branching(tasks.Echo):
    def decide(self, observations, *_, **__):
        return (observations if observations.sum() > 0 else -observations), None


class Noisy(tasks.Echo):
    def decide(self, observations, *_, **__):
        return observations + torch.rand_like(observations), None


@pytest.mark.parametrize(("actor", "cause"), [(Branching, "cannot export"), (Noisy, "acts unlike")])
@pytest.mark.slow
def test_a_network_that_does_not_survive_is_not_written(actor, cause, tmp_path):
    space = Box(-9, 9, (2,))
    with pytest.raises(UserError, match=cause):
        export_onnx(Policy(actor(2), space, space), tmp_path / "policy.onnx")
    assert not list(tmp_path.iterdir())


def test_an_existing_file_is_kept(tmp_path):
    space, target = Box(-9, 9, (2,)), tmp_path / "policy.onnx"
    target.write_text("deployed")
    with pytest.raises(UserError, match="already exists"):
        export_onnx(Policy(tasks.Echo(2), space, space), target)
    assert target.read_text() == "deployed"


def test_a_missing_extra_names_its_install_command(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    space = Box(-9, 9, (2,))
    with pytest.raises(UserError, match=r"pip install 'rl-engine\[onnx\]'"):
        export_onnx(Policy(tasks.Echo(2), space, space), tmp_path / "policy.onnx")

"""Run folders that format 1 wrote, which every later version must open whole. Never remake them.

Commit 653c350 made them with `rl-engine train`, on one CPU thread and the native kernels. Each
`config.json` has the settings, with `$FOLDER` in place of this folder's absolute path. The two
datasets are from `rl-engine record` on the `ppo` and `dqn` runs.

`uninterrupted.json` has what the same runs logged next when they were not stopped. Reaching that
takes the weights, the optimiser, the normalisers, the replay and each generator. The env of
`ppo-factory` cannot save its episodes, so that entry has what the commit logged after resuming.
`scores.json` has what its `rl-engine eval` printed for the stored weights.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import rl_engine
from rl_engine import cli, runs
from rl_engine.recipes import registry

STORED = Path(__file__).parent / "format-1"
UNINTERRUPTED = json.loads((STORED / "uninterrupted.json").read_text())
SCORES = json.loads((STORED / "scores.json").read_text())
NAME_CODE = {"grpo-reward-file", "ppo-factory", "ippo", "mappo", "mat", "vdn", "qmix", "self-play"}


@pytest.fixture
def folder(tmp_path):
    folder = shutil.copytree(STORED, tmp_path / "stored")
    for config in folder.rglob("*config.json"):
        config.write_text(config.read_text().replace("$FOLDER", str(folder)))
    return folder


@pytest.fixture(params=UNINTERRUPTED)
def run(request, folder, monkeypatch):
    if request.param in NAME_CODE:
        monkeypatch.setenv("RL_ENGINE_TRUST", "1")
    return folder / request.param


def assert_close(found, expected):
    # Another instruction set rounds differently.
    assert {key: found[key] for key in expected} == pytest.approx(expected, rel=1e-3, abs=1e-6)


def test_every_released_method_has_a_run():
    stored = {runs.read_config(STORED / name)["algorithm"] for name in UNINTERRUPTED}
    assert len(stored) == 24  # A method that came after format 1 has none.
    assert stored <= set(registry.METHODS)


def test_it_resumes_as_if_never_stopped(run):
    before, wanted = runs.read_metrics(run), UNINTERRUPTED[run.name]
    assert cli.main(["resume", str(run), "--steps", str(wanted["steps"])]) == 0
    after = runs.read_metrics(run)
    assert after[: len(before)] == before
    for line, expected in zip(after[len(before) :], wanted["lines"], strict=True):
        assert_close(line, expected)


def test_it_scores_what_it_scored(run, capsys):
    short = [] if (run / "model").exists() else ["--episodes", "2", "--max-steps", "40"]
    for weights, expected in SCORES[run.name].items():
        best = ["--best"] if weights == "best" else []
        assert cli.main(["eval", str(run), "--json", *short, *best]) == 0
        assert_close(json.loads(capsys.readouterr().out), expected)


@pytest.mark.slow
def test_it_can_be_plotted(run, tmp_path):
    # Each panel takes a tenth of a second, so only one run of each loop draws them all.
    metric = "model_loss" if run.name == "dreamer" else "loss"
    panels = [] if run.name in ("ppo", "dqn", "iql", "grpo") else ["--metrics", metric]
    image = tmp_path / "curves.png"
    assert cli.main(["plot", str(run), "--out", str(image), *panels]) == 0
    assert image.read_bytes().startswith(b"\x89PNG")


def test_its_policy_acts_as_its_weights_and_normaliser_say(folder):
    state = runs.read_checkpoint(folder / "ppo")[1]
    moments = state["collector"]["env"]["env"]["NormalizeObservations"]["observations"]
    w0, b0, w1, b1 = (
        state["algorithm"]["network"][f"actor.tower.mlp.{name}"].numpy()
        for name in ("weight0", "bias0", "weight1", "bias1")
    )
    seen = np.float32([[0.6, -0.8, 1.5], [-1, 0, -3]])
    scaled = (seen - moments["mean"].numpy()) / np.sqrt(moments["var"].numpy())
    expected = 2 * (np.tanh(scaled @ w0.T + b0) @ w1.T + b1)  # Pendulum's bounds are -2 and 2.
    np.testing.assert_allclose(rl_engine.load(folder / "ppo").act(seen), expected, rtol=1e-4)

"""The guide's algorithms learn, resume exactly, and are evaluated and exported."""

import sys

import numpy as np
import pytest
import torch

import rl_engine
from rl_engine import cli
from rl_engine.loops import evaluate
from rl_engine.runs import read_metrics
from tests.docs import pages

pytestmark = pytest.mark.slow


def assert_same_weights(first, second):
    weights = (rl_engine.load(run).actor.state_dict() for run in (first, second))
    torch.testing.assert_close(*weights, rtol=0, atol=0)


def test_the_guide(tmp_path, monkeypatch, request):
    onnxruntime = pytest.importorskip("onnxruntime")
    request.addfinalizer(lambda: sys.modules.pop("pqn", None))
    policy = pages.follow("guides/custom-algorithm.md", tmp_path, monkeypatch)["policy"]
    assert evaluate(policy, "CartPole-v1", episodes=10).mean > 150
    assert_same_weights("runs/pqn", "runs/python")  # Only the first was stopped and resumed.

    observations = np.random.default_rng(0).normal(0, 0.2, (50, 4)).astype(np.float32)
    session = onnxruntime.InferenceSession("pqn.onnx", providers=["CPUExecutionProvider"])
    (actions,) = session.run(None, {"observations": observations})
    assert actions.tolist() == policy.act(observations).tolist()

    train = "train optimistic.py:Optimistic --env CartPole-v1 --schedule-steps 1600"
    assert cli.main([*train.split(), "--steps", "1600", "--out", "runs/whole"]) == 0
    assert cli.main([*train.split(), "--steps", "1300", "--out", "runs/split"]) == 0
    assert cli.main(["resume", "runs/split", "--steps", "1600"]) == 0
    assert_same_weights("runs/split", "runs/whole")
    split, whole = (read_metrics(tmp_path / run)[-1] for run in ("runs/split", "runs/whole"))
    assert split["optimism"] < 1
    assert split["updates"] == whole["updates"]

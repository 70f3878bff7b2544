"""The settings that a stopped run's error asks to raise can be given to `rl-engine resume`."""

import pytest

from rl_engine.cli import main
from rl_engine.recipes.llm import LLMRecipe
from rl_engine.runs import RunFolder


def make_run(path, **config):
    names = {"algorithm": "grpo", "model": "owner/m", "tokenizer": None, "data": "d.jsonl"}
    rest = {"eval_data": None, "rewards": ["length"], "custom": {}, "config": config}
    RunFolder.create(path, names | rest).close()
    return str(path)


def test_the_limits_of_vllm_can_be_changed(tmp_path, monkeypatch):
    configs = []
    monkeypatch.setattr(
        LLMRecipe, "_train", lambda _, __, setup, *___, **____: configs.append(setup.config)
    )
    monkeypatch.setattr("rl_engine.recipes.llm._report", lambda *_: 0)
    run = make_run(tmp_path / "run", rollout="vllm-server", vllm_url=["http://127.0.0.1:1"])
    main(["resume", run, "--vllm-timeout", "7", "--vllm-retries", "0", "--max-logprob-gap", "0.5"])
    main(["resume", run, "--vllm-url", "http://127.0.0.1:2"])
    assert [(c.vllm_url, c.vllm_timeout, c.vllm_retries, c.max_logprob_gap) for c in configs] == [
        (("http://127.0.0.1:1",), 7, 0, 0.5),
        (("http://127.0.0.1:2",), 1200, 5, None),
    ]


@pytest.mark.parametrize(
    ("flag", "cause"),
    [
        ("--vllm-url", "vllm_url must be unset without rollout vllm-server"),
        ("--eval-episodes", "--eval-episodes does not apply to resuming a run of grpo"),
    ],
)
def test_other_runs_refuse_them(flag, cause, tmp_path, capsys):
    assert main(["resume", make_run(tmp_path / "run"), flag, "1"]) == 2
    assert cause in capsys.readouterr().err

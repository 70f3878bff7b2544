"""However a run is stopped, going on gives the uninterrupted run, bit for bit."""

import json
import random
import shutil
import signal

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from rl_engine.errors import UserError
from tests.llm import naive, tiny

pytestmark = pytest.mark.slow


def noisy(completion_ids):
    noise = random.random() + np.random.rand() + float(torch.rand(()))
    return [score + noise * i / 9 for i, score in enumerate(tiny.spread(completion_ids))]


def trainer(out, policy=None, **options):
    defaults = {"steps": 8, "kl_coef": 0.2, "warmup_steps": 2, "rewards": [noisy]}
    return tiny.trainer(out, policy, **defaults | options)


def outcome(out):
    timed = ("elapsed", "second", "seconds")
    metrics = [
        {name: value for name, value in line.items() if not name.endswith(timed)}
        for line in naive.read_lines(out / "metrics.jsonl")
    ]
    weights = {k: w.tolist() for k, w in load_file(out / "model/model.safetensors").items()}
    return metrics, naive.read_lines(out / "samples.jsonl"), weights


def checkpoints(out):
    return sorted(int(path.name.removeprefix("step-")) for path in out.glob("checkpoints/step-*"))


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    """The outcome of an uninterrupted run with these settings."""

    def run(**options):
        key = str(options)
        if key not in outcomes:
            out = tmp_path_factory.mktemp("whole")
            trainer(out, **options).train()
            outcomes[key] = outcome(out)
        return outcomes[key]

    outcomes = {}
    return run


@pytest.mark.parametrize("updates", [1, 3])
@pytest.mark.parametrize("stop", [3, 4, 5])
def test_a_finished_run_is_extended(stop, updates, whole, tmp_path):
    first = trainer(tmp_path, steps=stop, updates_per_rollout=updates)
    first.train()
    # Handing back the trained model must not make it the reference.
    second = trainer(tmp_path, first.model, updates_per_rollout=updates, resume=True)
    assert second.step == stop
    random.random()
    second.train()
    assert outcome(tmp_path) == whole(updates_per_rollout=updates)


@pytest.mark.parametrize("killed_after", [1, 3, 7])
def test_a_killed_run_goes_on_from_its_last_checkpoint_or_from_the_start(
    killed_after, whole, tmp_path
):
    for metrics in trainer(tmp_path / "live", checkpoint_every=3, schedule="cosine").steps():
        if metrics["step"] == killed_after:
            shutil.copytree(tmp_path / "live", tmp_path / "killed")
            break
    with open(tmp_path / "killed/metrics.jsonl", "a") as file:
        file.write('{"step": ')
    trainer(tmp_path / "killed", schedule="cosine", resume=True).train()
    assert outcome(tmp_path / "killed") == whole(schedule="cosine")


def test_a_run_killed_before_its_model_was_written_gets_it(whole, tmp_path):
    trainer(tmp_path).train()
    shutil.rmtree(tmp_path / "model")
    assert list(trainer(tmp_path, resume=True).steps()) == []
    assert outcome(tmp_path) == whole()


def test_leaving_the_loop_saves_and_unlocks(whole, tmp_path):
    first = trainer(tmp_path, updates_per_rollout=3, resume=True)  # with no run yet, it starts one
    for metrics in first.steps():
        with pytest.raises(UserError, match="in use"):
            trainer(tmp_path, updates_per_rollout=3, resume=True)
        if metrics["step"] == 2:
            break
    assert checkpoints(tmp_path) == [2]
    assert (tmp_path / "model/config.json").exists()

    trainer(tmp_path, steps=4, updates_per_rollout=3, resume=True).train()
    held = first.steps()
    assert next(held)["step"] == 5
    first.train()
    assert outcome(tmp_path) == whole(updates_per_rollout=3)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_stops_the_run_between_rollouts(number, whole, tmp_path):
    handler = signal.getsignal(number)
    first = trainer(tmp_path, updates_per_rollout=3)
    for metrics in first.steps():
        if metrics["step"] == 4:
            signal.raise_signal(number)
    assert (first.stopped_by, checkpoints(tmp_path)) == (number, [6])
    assert signal.getsignal(number) == handler
    trainer(tmp_path, updates_per_rollout=3, resume=True).train()
    assert outcome(tmp_path) == whole(updates_per_rollout=3)


def test_a_failing_reward_loses_no_step(whole, tmp_path):
    def fails(completion_ids, trainer_state):
        scores = noisy(completion_ids)
        if trainer_state.global_step == 3:
            raise KeyError("answer")
        return scores

    fails.__name__ = "noisy"
    with pytest.raises(UserError, match="'noisy' raised KeyError"):
        trainer(tmp_path, rewards=[fails]).train()
    assert checkpoints(tmp_path) == [3]
    trainer(tmp_path, resume=True).train()
    assert outcome(tmp_path) == whole()


def test_checkpoints_fall_between_rollouts_and_the_newest_stay(tmp_path):
    trainer(
        tmp_path, steps=11, updates_per_rollout=3, checkpoint_every=4, keep_checkpoints=3
    ).train()
    assert checkpoints(tmp_path) == [6, 9, 11]


def test_a_schedule_keeps_its_first_horizon(tmp_path, caplog):
    settings = {"schedule": "linear", "lr": 0.004, "warmup_steps": 0, "final_lr_fraction": 0.5}
    trainer(tmp_path, steps=2, **settings).train()
    trainer(tmp_path, steps=4, resume=True, **settings).train()
    rates = [line["lr"] for line in naive.read_lines(tmp_path / "metrics.jsonl")]
    assert rates == pytest.approx([0.004, 0.003, 0.002, 0.002])
    assert "the linear schedule ends at 2 steps" in caplog.text
    assert json.loads((tmp_path / "config.json").read_text())["config"]["steps"] == 4


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"kl_coef": 0.5}, "kl_coef was 0.2 and is now 0.5"),
        ({"data": tiny.PROMPTS[::-1]}, "the data .* has changed"),
        ({"advantage_fn": torch.tanh}, "advantage_fn was None and is now 'a function'"),
        ({"steps": 1}, "already at step 2"),
        ({"policy": tiny.model(intermediate_size=16)}, "another model: .*down_proj"),
        ({"resume": False}, "already holds a run"),
    ],
)
def test_a_change_is_named_and_the_run_is_left_alone(change, message, tmp_path):
    trainer(tmp_path, steps=2).train()
    before = outcome(tmp_path), (tmp_path / "config.json").read_text()
    with pytest.raises(UserError, match=message):
        trainer(tmp_path, **{"resume": True, **change})
    assert (outcome(tmp_path), (tmp_path / "config.json").read_text()) == before


def test_a_smaller_micro_batch_is_allowed_and_noted(tmp_path, caplog):
    trainer(tmp_path, steps=1, updates_per_rollout=2).train()
    last = trainer(
        tmp_path, steps=2, updates_per_rollout=2, micro_batch_tokens=9, resume=True
    ).train()
    assert last["logprob_gap"] < 1e-5
    assert "micro_batch_tokens was None and is now 9" in caplog.text


def test_held_out_data_that_is_left_out_is_noted(tmp_path, caplog):
    trainer(tmp_path, steps=1, eval_data=tiny.PROMPTS).train()
    assert "eval/reward" in trainer(tmp_path, steps=2, eval_data=tiny.PROMPTS, resume=True).train()
    assert "eval_data" not in caplog.text
    assert "eval/reward" not in trainer(tmp_path, steps=3, resume=True).train()
    assert "began with eval_data (in memory) and goes on without" in caplog.text


def test_routing_to_many_experts_repeats_on_several_threads(tmp_path):
    threads, results = torch.get_num_threads(), []
    torch.set_num_threads(4)
    try:
        for name in "ab":
            model = tiny.model("qwen3_moe", num_experts=8, num_experts_per_tok=6)
            tiny.trainer(tmp_path / name, model, steps=2, group_size=24, max_new_tokens=20).train()
            results.append(outcome(tmp_path / name))
    finally:
        torch.set_num_threads(threads)
    assert results[0] == results[1]

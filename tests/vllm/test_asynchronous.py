import threading

import pytest

from rl_engine.llm.vllm.rollout import UncheckedRollout
from tests.llm import tiny
from tests.vllm import runs

WEIGHTED = {"correction": "token_truncate"}


@pytest.mark.parametrize(
    ("options", "versions"),
    [
        ({"max_staleness": 1}, [0, 0, 1, 2, 3, 4]),
        ({"max_staleness": 2, "lora_rank": 4}, [0, 0, 0, 2, 2, 4]),
        ({"max_staleness": 3, "updates_per_rollout": 2, "ppo": True}, [0, 0, 2]),
    ],
)
def test_each_sample_is_of_the_version_that_it_names(tmp_path, server, options, versions):
    run = runs.trainer(tmp_path, runs.on(server), steps=6, **WEIGHTED, **options)
    metrics = runs.train_and_judge(run, tmp_path)
    found = sorted({(s["step"], s["weight_version"]) for s in runs.samples(tmp_path)})
    assert [version for _, version in found] == versions
    for step, version in found:
        line = metrics[step - 1]
        assert line["staleness"] == step - 1 - version <= options["max_staleness"]
        assert (line["stale_gap"] > 1e-3) == (line["staleness"] > 0)


def test_the_next_rollout_is_sampled_during_the_update(tmp_path, server, monkeypatch):
    """Each waits for the other, so taking them in turn would break the barrier."""
    meeting, generate = threading.Barrier(2, timeout=60), UncheckedRollout.generate
    rollouts = []

    def sampling(self, *args):
        if threading.current_thread() is not threading.main_thread():
            rollouts.append(self.version)
            if len(rollouts) > 1:
                meeting.wait()
        return generate(self, *args)

    def loss_fn(logprobs, advantages):
        if run.step < 2:
            meeting.wait()
        return -advantages * logprobs

    monkeypatch.setattr(UncheckedRollout, "generate", sampling)
    options = {"steps": 3, "max_staleness": 1, "loss_fn": loss_fn}
    run = runs.trainer(tmp_path, runs.on(server), **WEIGHTED, **options)
    run.train()
    assert rollouts == [0, 0, 1]


def test_no_prompt_is_lost_to_a_fault_or_a_resume(tmp_path, server):
    data = [{"prompt": f"what is {i}?"} for i in range(16)]
    faults = [2]

    def fails_once(completion_ids, trainer_state):
        if trainer_state.global_step in faults:
            raise RuntimeError(faults.pop())
        return tiny.spread(completion_ids)

    options = {"data": data, "rewards": [fails_once], "shuffle": False, "max_staleness": 2}
    run = runs.trainer(tmp_path, runs.on(server), steps=8, top_p=0.9, **WEIGHTED, **options)
    with pytest.raises(Exception, match="fails_once"):
        run.train()
    for line in run.steps():
        if line["step"] == 4:
            break
    run.close()
    resumed = runs.trainer(
        tmp_path, runs.on(server), steps=8, top_p=0.9, resume=True, **WEIGHTED, **options
    )
    assert resumed.train()["logprob_gap"] < 1e-4
    assert [s["prompt"] for s in runs.samples(tmp_path)[::3]] == [row["prompt"] for row in data]


def test_rewards_see_their_own_environments_beside_evaluation(tmp_path, server):
    def own(completions, environments, completion_ids):
        for messages, environment in zip(completions, environments, strict=True):
            said = [message for message in messages if message["role"] == "assistant"]
            assert [m["content"].strip() for m in said] == [x.strip() for x in environment.heard]
        return tiny.spread(completion_ids)

    options = {"rewards": [own], "eval_data": runs.CHAT, "eval_every": 1, "max_staleness": 2}
    run = runs.trainer(tmp_path, runs.on(server), **WEIGHTED, **runs.TURNS, **options)
    runs.train_and_judge(run, tmp_path)


def test_dynamic_sampling_draws_on_the_same_queue(tmp_path, server):
    def every_other(completion_ids, useful):
        return [x * use for x, use in zip(tiny.spread(completion_ids), useful, strict=True)]

    data = [{"prompt": f"what is {i}?", "useful": i % 2} for i in range(16)]
    options = {"data": data, "rewards": [every_other], "shuffle": False, "resample_rounds": 3}
    run = runs.trainer(tmp_path, runs.on(server), max_staleness=1, **WEIGHTED, **options)
    assert all(line["sampling_rounds"] >= 2 for line in runs.train_and_judge(run, tmp_path))
    assert {s["step"] - 1 - s["weight_version"] for s in runs.samples(tmp_path)} == {0, 1}

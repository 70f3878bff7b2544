"""What the ranks sample and score, put together, is a rollout like that of one process."""

import itertools
import math
import random

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from rl_engine import llm
from rl_engine.llm.parallel.ranks import partition
from tests.distributed import runs
from tests.distributed.launching import rank
from tests.llm import methods, naive, tiny


@settings(derandomize=True, database=None, deadline=None)
@given(st.lists(st.integers(1, 50), max_size=6), st.integers(1, 3))
def test_a_deal_is_whole_and_near_the_best_one(costs, ranks):
    shares = partition(costs, ranks)
    assert sorted(itertools.chain(*shares)) == list(range(len(costs)))
    best = min(
        max(
            sum(c for c, owner in zip(costs, owners, strict=True) if owner == r)
            for r in range(ranks)
        )
        for owners in itertools.product(range(ranks), repeat=len(costs))
    )
    assert max(sum(costs[i] for i in share) for share in shares) <= best * 4 / 3


def test_ranks_are_balanced_by_tokens_and_not_by_rows(two, tmp_path):
    rows = [{"prompt": p, "completion": "x" * (40 if p == "c" else 9)} for p in "uvcyz"]
    options = {"data": rows, "prompts_per_step": 5, "steps": 1, "shuffle": False}
    first, second = two.run(runs.record, "sft", tmp_path, **options)
    assert first.tokens == [41]  # the prompt and the completion; the EOS predicts nothing
    assert second.tokens == [40]


def by_rank(completion_ids, answer, log_extra):
    log_extra("rank", [rank()] * len(answer))
    log_extra("draw", [random.random()] * len(answer))
    return [
        None if a == "1" or ids[0] % 3 == 0 else int(a) + 0.35
        for ids, a in zip(completion_ids, answer, strict=True)
    ]


def test_samples_and_metrics_are_those_of_all_the_prompts(parallel, two, tmp_path):
    options = {"rewards": [by_rank], "prompts_per_step": 5, "shuffle": False, "parallel": parallel}
    first, _ = two.run(runs.record, "grpo", tmp_path, **options)
    lines = [x for x in naive.read_lines(tmp_path / "samples.jsonl") if x["step"] == 1]
    assert [x["prompt"] for x in lines] == [
        row["prompt"] for row in tiny.PROMPTS[:5] for _ in "abc"
    ]
    groups = [{x["rank"] for x in lines[i : i + 3]} for i in range(0, 15, 3)]
    assert all(len(group) == 1 for group in groups)
    assert set().union(*groups) == {0, 1}
    assert len({x["draw"] for x in lines}) == 2

    for line, expected in zip(lines, methods.logprobs(methods.model(), lines), strict=True):
        assert line["logprobs"] == pytest.approx(expected.tolist(), abs=2e-5)
        assert line["reward"] in (None, pytest.approx(int(line["prompt"][-2]) + 0.35))
    scored = [x["reward"] for x in lines if x["reward"] is not None]
    metrics = naive.read_lines(tmp_path / "metrics.jsonl")
    assert [x["step"] for x in metrics] == [1, 2]
    assert metrics[0]["unscored"] == 15 - len(scored) > 3
    for name in ("reward", "reward/by_rank"):
        assert metrics[0][name] == pytest.approx(sum(scored) / len(scored))
    assert metrics[0]["reward_std"] == pytest.approx(float(torch.tensor(scored).std(correction=0)))
    assert first.metrics[1]["logprob_gap"] < 1e-5  # it sampled with the new weights


def test_ranks_do_not_share_their_draws(two, tmp_path):
    first, _ = two.run(runs.record, "grpo", tmp_path, data=tiny.PROMPTS[:1], steps=1)
    ids = [sample.completion_ids for sample in first.experiences[0].samples]
    assert ids[:3] != ids[3:]


def evaluated(method, out, parallel):
    rows = {"grpo": tiny.PROMPTS[:3], "dpo": methods.PAIRS, "sft": methods.COMPLETIONS[:1]}[method]
    return tuple(runs.trainer(method, out, eval_data=rows, parallel=parallel).evaluate())


@pytest.mark.parametrize("method", ["grpo", "dpo", "sft"])
def test_evaluation_equals_that_of_one_process(method, parallel, two, tmp_path):
    expected, alone = evaluated(method, tmp_path, parallel)
    for metrics, samples in two.run(evaluated, method, tmp_path, parallel):
        assert metrics == pytest.approx(expected, rel=1e-5, abs=1e-5)
        assert [x["completion"] for x in samples] == [x["completion"] for x in alone]


def test_a_sharded_model_samples_in_bf16_as_a_whole_one_does(two, tmp_path):
    options = {"precision": "bf16", "family": "qwen2", "steps": 1}
    whole, sharded = (
        two.run(runs.record, "grpo", tmp_path / kind, parallel=kind, **options)[0]
        for kind in ("data", "fsdp")
    )
    logprobs = [[s.logprobs for s in x.experiences[0].samples] for x in (whole, sharded)]
    assert logprobs[0] == logprobs[1]
    assert sharded.metrics[0]["grad_norm"] == pytest.approx(whole.metrics[0]["grad_norm"], rel=5e-3)


class Echo:
    def reset(self, answer):
        return answer

    def step(self, action):
        return "7", len(action) / 7, False


def in_turns(out, parallel):
    sizes = {"prompts_per_step": 3, "group_size": 2, "max_new_tokens": 40, "max_turns": 3}
    config = llm.PPOConfig(
        **sizes, steps=1, stop_strings=tuple("aeiou123"), parallel=parallel, device="cpu"
    )
    options = {"out": out, "tokenizer": tiny.tokenizer(), "environment": Echo}
    trainer = llm.PPOTrainer(tiny.model(), tiny.PROMPTS, [], config, **options)
    with runs.watching_rollouts() as taken:
        return trainer.train(), taken[0]


def test_turns_keep_their_masks_and_rewards(parallel, two, tmp_path):
    for metrics, experience in two.run(in_turns, tmp_path, parallel):
        assert metrics["logprob_gap"] < 1e-5
        assert metrics["turns"] == pytest.approx(
            sum(len(r["turns"]) for r in experience.records) / 6
        )
        assert metrics["turns"] > 1
        rows = experience.samples, experience.token_rewards, experience.rewards.flatten().tolist()
        for sample, by_token, reward in zip(*rows, strict=True):
            assert len(by_token) == len(sample.logprobs)
            assert math.fsum(by_token) == pytest.approx(reward)

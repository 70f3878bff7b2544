import asyncio
import functools
import math
import random
import re

import numpy as np
import pytest
import torch

from rl_engine.errors import UserError
from rl_engine.llm.rewards import TrainerState
from rl_engine.llm.rewards.scoring import Rewards

VERL_ROWS = [
    {
        "data_source": "openai/gsm8k",
        "prompt": [{"role": "user", "content": "q"}],
        "reward_model": {"style": "rule", "ground_truth": right},
        "extra_info": {"index": index},
    }
    for index, right in enumerate(["007", "8"])
]


def score(*functions, rows=VERL_ROWS):
    rewards = Rewards(functions, timeout=5)
    rewards.check(rows[0])
    return rewards.score(rows, ["007", "9"], [[1], [2, 3]], TrainerState())


TAGS = re.compile("<think>.+</think>")


def has_tags(text):
    return bool(TAGS.match(text))


def thought_about(functions):
    """Each function's score for the answer 4, which has reasoning."""
    scores = Rewards(functions).score(
        *(VERL_ROWS[:1], ["4"], [[1]], TrainerState()),
        messages=[[{"role": "assistant", "reasoning_content": "hm", "content": "4"}]],
        raw=["<think>hm</think>4"],
    )
    return [score for (score,) in scores.by_function.values()]


def test_a_function_that_looks_for_think_tags_finds_them_in_the_content(caplog):
    from trl.rewards import think_format_reward

    def through_a_helper(completions):
        return [has_tags(chat[0]["content"]) for chat in completions]

    def verl(solution_str, tags=("<think>", "</think>")):
        return all(solution_str.count(tag) == 1 for tag in tags)

    def by_delimiter(completions, reasoning_delimiters=None):
        return ["</think>" in completions[0][0]["content"]]

    class Format:
        def __init__(self, pattern):
            self.pattern = pattern

        def fits(self, text):
            return bool(re.match(self.pattern, text))

        def __call__(self, completions):
            return [self.fits(chat[0]["content"]) for chat in completions]

    named = [think_format_reward, through_a_helper, verl, by_delimiter]
    assert thought_about([*named, Format(r"<think>.*<\/think>")]) == [1] * 5
    names = [*(function.__name__ for function in named), "Format"]
    assert [line.split("'")[1] for line in caplog.messages] == names


def test_any_other_function_gets_the_answer_alone(caplog):
    block = "<think>a</think>"
    collected, latest = [block], block

    def documented(completions):
        """The model reasons in <think> and </think> first."""
        return [completions[0][0]["content"] == "4"]

    def guard(solution_str):
        return "<think>" not in solution_str

    def collecting(solution_str):
        nonlocal latest
        collected.append(latest := solution_str)
        return latest == "4"

    class Keeper:
        """Not for <think> and </think>."""

        def __init__(self):
            self.unused = self.last = block

        def __call__(self, solution_str):
            self.last = solution_str
            return self.last == "4"

    def with_raw(completions, raw_completions):
        return [completions[0][0]["content"] == "4" and has_tags(raw_completions[0])]

    assert thought_about([documented, guard, collecting, Keeper(), with_raw]) == [1] * 5
    assert not caplog.messages


def test_a_key_that_a_partial_holds_is_hidden_in_its_error():
    def judge(completions, api_key):
        raise ValueError(f"the server refused {api_key}")

    with pytest.raises(UserError, match=r"the server refused \*\*\*"):
        score(functools.partial(judge, api_key="q8Zr41xPartial"))


def test_a_function_gets_what_verl_would_give_it():
    seen = []

    def compute_score(data_source, solution_str, ground_truth, extra_info=None, **kwargs):
        seen.append((data_source, solution_str, ground_truth, extra_info, kwargs))
        right = solution_str == ground_truth
        return {"score": 0.35 * right, "acc": np.bool_(right), "pred": solution_str}

    scores = score(compute_score)
    assert seen == [
        ("openai/gsm8k", "007", "007", {"index": 0}, {}),
        ("openai/gsm8k", "9", "8", {"index": 1}, {}),
    ]
    assert (scores.total, scores.by_token) == ([0.35, 0], None)
    assert scores.extras == {"acc": [True, False], "pred": ["007", "9"]}
    assert scores.metrics == {
        "reward/compute_score": 0.175,
        "reward/compute_score/acc": 0.5,
        "unscored": 0,
    }


@pytest.mark.parametrize("rows", [VERL_ROWS, [{"prompt": "q", "Answer": a} for a in ("007", "8")]])
def test_verls_other_forms_on_either_layout(rows):
    both = asyncio.Event()

    def short(solution_str, ground_truth):
        return solution_str == ground_truth

    def batch(data_sources, solution_strs, ground_truths, extra_infos):
        return np.array(solution_strs) == np.array(ground_truths)

    async def all_samples_at_once(data_source, solution_str, ground_truth, extra_info):
        await both.wait() if solution_str == "007" else both.set()
        return short(solution_str, ground_truth)

    assert score(short, batch, all_samples_at_once, rows=rows).total == [3, 0]


def test_what_a_verl_function_lacks_is_found_early():
    with pytest.raises(UserError, match=r"'<lambda>' needs the right answers.*has: label$"):
        Rewards(lambda solution_str, ground_truth: 0).check(["prompt", "label"])
    with pytest.raises(UserError, match=r"needs the argument 'method'.*extra_info$"):
        Rewards(lambda solution_str, method: 0).check(["prompt"])


def test_a_column_is_found_however_its_header_was_typed():
    rows = [{"prompt": "q", "Right Answer": value} for value in (1, 2)]
    functions = lambda right_answer: right_answer, lambda **columns: columns["right_answer"]
    assert score(*functions, rows=rows).total == [2, 4]


def spread(*results, weights=None, turns=None, given=None, length=6):
    rewards = Rewards([lambda r=result: [r] for result in results], weights, optional=True)
    row, ids = {"prompt": "q"}, list(range(length))
    turns = turns and [turns]
    return rewards.score([row], ["x"], [ids], TrainerState(), turns=turns, given=given)


def test_rewards_fall_on_their_tokens():
    per_token = {"per_token": torch.tensor([1.0, 2, 0, 0, 3, 4])}
    per_turn = {"per_turn": [10, 20], "score": 0.5}
    scores = spread(
        *(per_token, per_turn, 100, None),
        weights=[0.5, 2, -1, 7],
        turns=[(0, 2), (4, 6)],
        given={"game": [[1000]]},
    )
    assert scores.by_token == [[0.5, 1 + 20 + 1000, 1.5, 2 + 41 - 100]]
    assert scores.total == [966]
    assert (scores.metrics["reward/<lambda>_2"], scores.metrics["reward/game"]) == (30.5, 1000)


def test_an_unscored_sample_has_no_reward_on_any_token():
    scores = spread({"per_turn": [None]}, given={"game": [[]]}, length=2)
    assert math.isnan(scores.total[0])
    assert scores.by_token == [[0, 0]]


@pytest.mark.parametrize("seed", range(10))
def test_the_tokens_add_up_to_the_total(seed):
    draw = random.Random(seed)
    edges = sorted(draw.sample(range(20), 2 * draw.randint(1, 4)))
    turns = [range(a, b) for a, b in zip(edges[::2], edges[1::2], strict=True)]

    def judge(completion_ids, turn_ranges):
        written = [any(i in turn for turn in turn_ranges[0]) for i in completion_ids[0]]
        per_turn = [draw.choice([None, draw.random()]) for _ in turn_ranges[0]]
        return [{"per_token": [draw.random() * w for w in written], "per_turn": per_turn}]

    scores = Rewards([judge, judge], [0.35, -2]).score(
        [{"prompt": "q"}], ["x"], [range(20)], TrainerState(), turns=[turns]
    )
    assert len(scores.by_token[0]) == sum(map(len, turns))
    assert sum(scores.by_token[0]) == pytest.approx(scores.total[0])


@pytest.mark.parametrize(
    ("result", "cause"),
    [
        ([1, 2], "say what these are for"),
        ({"reward": 1}, 'must hold "score"'),
        ({"score": "1"}, "finite number"),
        ({"per_turn": [1]}, "each of its 2 turns; got 1"),
        ({"per_turn": 1}, "got int"),
        ({"per_turn": [1, math.inf]}, "finite number"),
        ({"per_token": [1] * 4}, "each of its 6 completion_ids; got 4"),
        ({"per_token": [1] * 6}, "did not write token 2"),
    ],
)
def test_a_bad_structured_result(result, cause):
    with pytest.raises(UserError, match=f"'<lambda>' returned .* completion 0. .*{cause}"):
        spread(result, turns=[(0, 2), (4, 6)])

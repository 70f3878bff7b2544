import asyncio
import contextlib
import functools
import math
import re
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from rl_engine.errors import UserError
from rl_engine.llm.rewards import TrainerState
from rl_engine.llm.rewards.scoring import Rewards

CHAT = [{"role": "user", "content": "q"}]


def score(*functions, rows=None, **options):
    rows = rows or [{"prompt": "p", "answer": "a"}, {"prompt": "p", "answer": "b"}]
    rewards = Rewards(functions, **options)
    rewards.check(rows[0])
    return rewards.score(rows, ["x", "yy"], [[1], [2, 3]], TrainerState(3, 10, 0.5))


def returning(value):
    def judge(completions):
        return value

    return judge


def in_a_thread(function, *args, **kwargs):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *args, **kwargs).result()


def test_a_function_gets_what_trl_would_give_it():
    seen = {}

    def judge(**keywords):
        seen.update(keywords)
        return [0, 0]

    score(judge, rows=[{"prompt": "p", "answer": 1}, {"prompt": CHAT, "answer": 2}])
    assert callable(seen.pop("log_metric"))
    assert callable(seen.pop("log_extra"))
    assert seen == {
        "prompts": ["p", CHAT],
        "completions": ["x", [{"role": "assistant", "content": "yy"}]],
        "completion_ids": [[1], [2, 3]],
        "answer": [1, 2],
        "trainer_state": TrainerState(global_step=3, max_steps=10, epoch=0.5),
    }


def test_weighted_sum_skips_none():
    scores = score(returning([0.35, None]), returning([1, 2]), weights=[2, -0.5])
    assert scores.total == pytest.approx([0.2, -1.0])
    assert scores.metrics == {"reward/judge": 0.35, "reward/judge_2": 1.5, "unscored": 0}


def test_a_sample_that_nothing_scores_is_counted_and_not_zero():
    scores = score(returning([None, 1]), returning([math.nan, None]))
    assert math.isnan(scores.total[0])
    assert (scores.total[1], scores.metrics["unscored"]) == (1, 1)
    assert math.isnan(scores.metrics["reward/judge_2"])


@pytest.mark.parametrize(
    "result",
    [
        (1, 0),
        [True, False],
        np.array([1, 0], np.float16),
        [np.True_, np.int64(0)],
        torch.tensor([1.0, 0.0], dtype=torch.bfloat16, requires_grad=True),
        [torch.tensor(1), torch.tensor([0.0])],
        (value for value in (1, 0)),
    ],
    ids=range(7),
)
def test_forms_of_result(result):
    assert score(returning(result)).total == [1.0, 0.0]


def test_forms_of_function():
    def length(completions, scale=1):
        return [scale * len(text) for text in completions]

    @functools.wraps(length)
    def passes_on(*args, **kwargs):
        return length(*args, **kwargs)

    class Judge:
        async def __call__(self, *, completions):
            return length(completions)

    class Network(torch.nn.Module):
        def forward(self, completion_ids):
            return length(completion_ids)

    functions = functools.partial(length, scale=10), passes_on, Judge(), Network()
    assert score(*functions, lambda completions: Judge()(completions=completions)).by_function == {
        "length": [10, 20],
        **{name: [1, 2] for name in ("length_2", "Judge", "Network", "<lambda>")},
    }


def test_async_functions_run_together_on_one_lasting_loop():
    ready, loops = asyncio.Event(), set()

    async def waits(completions):
        await ready.wait()
        return [1, 1]

    async def signals(completions):
        loops.add(asyncio.get_running_loop())
        ready.set()
        return [1, 2]

    async def as_in_a_notebook():
        return score(waits, signals, timeout=5).total

    assert score(waits, signals, timeout=5).total == asyncio.run(as_in_a_notebook()) == [2, 3]
    assert len(loops) == 1


def test_logging():
    def judge(log_metric, log_extra):
        log_metric("accuracy", 0.25)
        log_metric("accuracy", torch.tensor(0.75))
        log_extra("parsed", ["a"])
        log_extra("parsed", ["b"])
        return [0, 0]

    scores = score(judge, judge)
    assert scores.metrics["accuracy"] == 0.5
    assert scores.extras == {"parsed": ["a", "b"], "judge_2/parsed": ["a", "b"]}
    with pytest.raises(UserError, match="'<lambda>' gave log_extra 1 values"):
        score(lambda log_extra: log_extra("a", [1]) or [0, 0])


def test_changing_the_arguments_changes_nothing_else():
    def vandal(prompts, completions, completion_ids, tests):
        prompts[0].append(completions.pop())
        completion_ids[0].clear()
        return [tests[0].pop(), tests[1].pop()]

    row = {"prompt": list(CHAT), "tests": [5]}
    assert score(vandal, vandal, rows=[row, row]).total == [10, 10]
    assert row == {"prompt": CHAT, "tests": [5]}


@pytest.mark.parametrize("function", [lambda solution: 0, lambda completions, /: 0])
def test_an_argument_that_nothing_supplies_is_found_early(function):
    with pytest.raises(UserError, match=r"'<lambda>' needs the argument.*log_extra, answer$"):
        Rewards([function]).check(["prompt", "answer"])


@pytest.mark.parametrize(
    ("functions", "options", "cause"),
    [
        ([], {}, "at least one"),
        ([3], {}, "must be a function"),
        ([dict], {}, "must be a function"),
        ([len], {"weights": [1, 2]}, "one finite number for each"),
        ([len], {"weights": [math.nan]}, "one finite number for each"),
        ([len], {"timeout": 0}, "above 0"),
    ],
)
def test_bad_settings(functions, options, cause):
    with pytest.raises(UserError, match=cause):
        Rewards(functions, **options)


def test_an_error_does_not_show_a_rewards_arguments(tmp_path):
    (tmp_path / "j.py").write_text(
        "class Judge:\n    def __init__(self, key): self.key = key\n"
        "    def __repr__(self): return self.key"
    )
    for reward in (f"{tmp_path}/j.py:Judge(key=sk-1)", {"key": "sk-1"}):
        with pytest.raises(UserError) as error:
            Rewards([reward])
        assert "sk-1" not in str(error.value)


@pytest.mark.parametrize(
    ("result", "cause"),
    [
        ([1], "1 values for 2 completions"),
        (iter(int, 1), "values for 2 completions"),
        ([0, -math.inf], "-inf for completion 1"),
        ([1e39, 0], r"1e\+39 for completion 0"),
        ([0, "1"], "'1' for completion 1"),
        (np.zeros((2, 1)), r"\[0.0\] for completion 0"),
        (None, "must return a list"),
        (torch.tensor(0.5), "must return a list"),
        ("10", "must return a list"),
        ({0: 1, 1: 1}, "must return a list"),
    ],
)
def test_a_bad_result_names_the_function(result, cause):
    with pytest.raises(UserError, match=f"'judge' .*{cause}"):
        score(lambda completions: [0, 0], returning(result))


@pytest.mark.parametrize("error", [KeyError("k"), SystemExit(0), TimeoutError()])
@pytest.mark.parametrize("timeout", [None, 30])
def test_an_exception_names_the_function(error, timeout):
    def plain(completions):
        raise error

    async def concurrent(completions):
        raise error

    for function in (plain, concurrent):
        message = f"'{function.__name__}' raised .*{type(error).__name__}"
        with pytest.raises(UserError, match=message):
            score(function, timeout=timeout)
        with pytest.raises(UserError, match=message):
            in_a_thread(score, function, timeout=timeout)


def test_an_exception_is_placed_in_the_users_code():
    line = sys._getframe().f_lineno + 2
    with pytest.raises(UserError, match=rf"test_scoring\.py line {line}\)"):
        score(lambda completions: re.compile("("))


def sleeps(completions):
    time.sleep(20)


def spins(completions):
    while True:
        pass


def backtracks(completions):
    re.match("(a+)+$", "a" * 40 + "b")


def swallows(completions):
    for _ in completions:
        with contextlib.suppress(BaseException):
            threading.Event().wait(20)
    return [0, 0]


def cancels_alarms(completions):
    signal.alarm(0)
    time.sleep(20)


async def awaits(completions):
    await asyncio.sleep(20)


@pytest.mark.parametrize("function", [sleeps, spins, backtracks, swallows, cancels_alarms, awaits])
def test_a_hang_is_an_error_that_names_the_function(function):
    began, handler = time.monotonic(), signal.getsignal(signal.SIGVTALRM)
    with pytest.raises(UserError, match=rf"'{function.__name__}' timed out after 0\.1 seconds"):
        score(function, timeout=0.1)
    assert time.monotonic() - began < 10
    assert signal.getsignal(signal.SIGVTALRM) == handler
    assert signal.getitimer(signal.ITIMER_VIRTUAL)[0] == 0


def uses_an_alarm(completions):
    def give_up(number, frame):
        raise TimeoutError

    previous = signal.signal(signal.SIGALRM, give_up)
    signal.setitimer(signal.ITIMER_REAL, 0.01)
    with contextlib.suppress(TimeoutError):
        time.sleep(20)
    signal.signal(signal.SIGALRM, previous)
    return [0.35, None]


def test_a_function_may_use_its_own_alarm():
    assert score(uses_an_alarm, timeout=10).total[0] == 0.35


def test_off_the_main_thread():
    assert in_a_thread(score, returning([1, 2]), timeout=10).total == [1, 2]
    release = threading.Event()
    with pytest.raises(UserError, match="timed out"):
        in_a_thread(score, lambda completions: release.wait(20), timeout=0.1)
    release.set()
    with pytest.raises(UserError, match=r"'uses_an_alarm' raised .*main thread"):
        in_a_thread(score, uses_an_alarm)

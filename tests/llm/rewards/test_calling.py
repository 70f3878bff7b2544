import asyncio
import random
import signal
import sqlite3
import threading
import time

import pytest

from rl_engine.errors import UserError
from rl_engine.llm import concurrency
from rl_engine.llm.rewards import TrainerState
from rl_engine.llm.rewards.scoring import Rewards


def score(rewards):
    return rewards.score([{"prompt": "p"}], ["x"], [[1]], TrainerState())


def slow(completions):
    time.sleep(0.03)
    return [1]


@pytest.mark.parametrize("threads", [0, 1, 3])
@pytest.mark.parametrize("fails", [False, True])
def test_each_function_is_called_once(threads, fails):
    calls = []

    def paid(completions):
        calls.append("paid")
        return [random.random()]

    async def remote(completions):
        calls.append("remote")
        return [random.random()]

    def last(completions):
        calls.append("last")
        return [1 / (not fails)]

    rewards = Rewards([slow, paid, remote, last], threads=threads)
    if fails:
        with pytest.raises(UserError, match="'last' raised ZeroDivisionError"):
            score(rewards)
        assert calls.count("paid") == calls.count("last") == 1
    else:
        score(rewards)
        assert sorted(calls) == ["last", "paid", "remote"]


def test_plain_functions_run_in_order_on_the_calling_thread_and_then_async_ones():
    database = sqlite3.connect(":memory:")  # which serves one thread only

    def late(completions):
        time.sleep(0.03)
        return [random.random()]

    def early(completions):
        return database.execute("select ?", [random.random()]).fetchone()

    async def last(completions):
        return [random.random()]

    random.seed(3)
    expected = {name: [random.random()] for name in ("late", "early", "last")}
    random.seed(3)
    assert score(Rewards([last, late, early], timeout=60)).by_function == expected


def test_with_threads_plain_and_async_functions_all_overlap():
    barrier = threading.Barrier(4, timeout=30)

    def plain(completions):
        barrier.wait()
        return [1]

    def pinned(completions):
        return [threading.current_thread() is threading.main_thread()]

    async def awaits(completions):
        await asyncio.to_thread(barrier.wait)
        return [10]

    pinned.main_thread = True
    rewards = Rewards([awaits, plain, plain, plain, pinned], [1, 1, 2, 3, 100], threads=3)
    assert score(rewards).total == [116]


def hides_its_alarm(completions):
    try:
        signal.signal(signal.SIGALRM, signal.getsignal(signal.SIGALRM))
    except Exception:
        return [0]
    return [0.35]


async def hides_it_too(completions):
    return hides_its_alarm(completions)


@pytest.mark.parametrize("timeout", [None, 60])
@pytest.mark.parametrize("function", [hides_its_alarm, hides_it_too])
def test_a_function_may_use_signals_as_math_verify_does(function, timeout):
    assert score(Rewards([slow, function], timeout=timeout)).total == [1.35]


def test_async_rewards_share_their_event_loop_with_tools():
    async def tool():
        return id(asyncio.get_running_loop())

    async def judge(completions):
        return [await tool() == expected]

    for _ in range(3):
        expected = concurrency.wait_with_limit(concurrency.in_event_loop(tool()), 30)
        assert score(Rewards(judge)).total == [1]


def test_a_fault_beside_other_functions_names_its_own():
    release = threading.Event()

    def hangs(completions):
        release.wait(20)

    async def waits(completions):
        await asyncio.sleep(20)

    async def blocks(completions):
        time.sleep(20)

    async def fails(completions):
        raise KeyError("k")

    with pytest.raises(UserError, match="'hangs' timed out"):
        score(Rewards([hangs, slow], timeout=0.2, threads=2))
    release.set()
    with pytest.raises(UserError, match="'blocks' timed out"):
        score(Rewards([blocks, waits], timeout=0.2))
    with pytest.raises(UserError, match="'fails' raised KeyError"):
        score(Rewards([waits, fails]))

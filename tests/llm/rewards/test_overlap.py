"""Groups are scored while others decode, by the functions that allow it."""

import asyncio
import random
import signal
import threading
import time
from contextlib import closing

import pytest
import torch

from rl_engine.errors import UserError
from rl_engine.llm import GRPOConfig, concurrency, turns
from rl_engine.llm.data.dataset import load_prompts
from rl_engine.llm.data.prompts import Codec
from rl_engine.llm.generation import CompletionGenerator
from rl_engine.llm.rewards import Length, MathAnswer, TrainerState
from rl_engine.llm.rewards.overlap import Groups
from rl_engine.llm.rewards.scoring import Rewards, make_batch
from tests.llm import tiny

TEXTS = ["a", "bb", "ccc", "dddd", "eeeee", "ffffff"]
ROWS = [{"prompt": f"p{i // 2}", "answer": "1+x"} for i in range(6)]
BATCH = make_batch(ROWS, TEXTS, [[4] * len(text) for text in TEXTS], TrainerState(), group_size=2)
WAIT = 30


def by_group(function):
    function.by_group = True
    return function


def begin(rewards, **options):
    """Begin to score three groups of two."""
    groups = Groups(3, 2, lambda own: BATCH.part(slice(2 * own.start, 2 * own.stop)), **options)
    return closing(rewards.begin(groups))


def scores(rewards, order):
    with begin(rewards) as scoring:
        for group in order:
            scoring.advance([group])
        return rewards.combine(scoring.finish(), BATCH.shapes)


def test_each_kind_of_function_is_called_when_it_was_promised():
    seen = []

    def note(name, *texts):
        seen.append((name, "".join(text[0] for text in texts)))
        return [float(len(text)) for text in texts]

    async def one(solution_str):
        return note("one", solution_str)[0]

    @by_group
    def group(completions):
        return note("group", *completions)

    async def whole(completions):
        return note("whole", *completions)

    with begin(Rewards([one, whole, group])) as scoring:
        scoring.advance([])
        assert not seen
        scoring.advance([2])
        assert seen == [("group", "ef")]
        results = scoring.finish()
    assert [texts for name, texts in seen if name == "whole"] == ["abcdef"]
    assert [texts for name, texts in seen if name == "one"] == list("abcdef")
    for result in results.values():
        assert [value.total for value in result.values] == [1, 2, 3, 4, 5, 6]


class Centred(Length):
    def __call__(self, completions, completion_ids):
        lengths = super().__call__(completions, completion_ids)
        return [n - sum(lengths) / len(lengths) for n in lengths]


def mixed_functions():
    filled = {}

    def fills(completions):
        filled.update(dict.fromkeys(completions, 7))
        return [0] * len(completions)

    async def reads(solution_str):
        return filled.get(solution_str, 0)

    async def draws(solution_str):
        return random.random()

    async def alarms(solution_str):
        try:
            signal.signal(signal.SIGALRM, signal.getsignal(signal.SIGALRM))
        except ValueError:
            return 0
        return 1

    @by_group
    def logs(completions, log_metric, log_extra):
        for text in completions:
            log_metric("length", len(text))
        log_extra("upper", map(str.upper, completions))
        return [{"per_token": [1] * len(text), "odd": len(text) % 2} for text in completions]

    return [[fills, reads], [draws], [alarms], [logs, Length()], [Centred()]]


@pytest.mark.parametrize("threads", [0, 2])
@pytest.mark.parametrize("case", range(len(mixed_functions())))
def test_the_scores_are_those_of_one_whole_batch(case, threads):
    found = []
    for order in ([], [2, 0], [1, 2, 0]):
        random.seed(0)
        functions = mixed_functions()[case]
        functions[0].main_thread = len(functions) > 1
        found.append(scores(Rewards(functions, timeout=WAIT, threads=threads), order))
    assert found[1:] == [found[0]] * 2
    assert all(found[0].total)


def test_the_timeouts_of_math_are_counted_over_the_whole_batch(monkeypatch):
    def judge(self, text, right):
        self._timeouts += 1

    monkeypatch.setattr(MathAnswer, "_judge", judge)
    assert scores(Rewards(MathAnswer()), [1, 0]).metrics["math/timeouts"] == 6


@pytest.mark.parametrize("kind", ["plain", "thread", "async"])
@pytest.mark.parametrize("fault", ["raises", "hangs", "interrupts", "returns"])
def test_a_fault_in_an_early_call_ends_the_scoring_and_is_named(kind, fault):
    def faulty(solution_str):
        if solution_str == "dddd":
            while fault == "hangs" and kind != "async":
                time.sleep(0.01)
            if fault != "returns":
                raise KeyboardInterrupt if fault == "interrupts" else KeyError("k")
            return "x"
        return 1

    async def awaited(solution_str):
        await asyncio.sleep(WAIT if fault == "hangs" else 0)
        return faulty(solution_str)

    awaited.__name__ = "faulty"
    faulty.by_group = awaited.by_group = True
    function, timeout = awaited if kind == "async" else faulty, 0.2 if fault == "hangs" else WAIT
    rewards = Rewards([Length(), function], timeout=timeout, threads=int(kind == "thread"))
    said = {"raises": "raised KeyError", "hangs": "timed out", "returns": ".*for completion 3"}
    error = KeyboardInterrupt if fault == "interrupts" else UserError
    if (kind, fault) == ("async", "interrupts"):  # Ctrl-C never reaches the loop's own thread.
        error, said[fault] = UserError, "raised .*tried to exit"
    with pytest.raises(error, match=f"'faulty' {said[fault]}" if fault in said else None):
        scores(rewards, [1, 0])
    # The event loop is back on its own thread.
    assert concurrency.in_event_loop(asyncio.sleep(0, 5)).result(WAIT) == 5


def test_calls_that_are_under_way_are_cancelled_if_sampling_fails():
    began, cancelled = threading.Event(), threading.Event()

    @by_group
    async def waits(solution_str):
        try:
            began.set()
            await asyncio.sleep(WAIT)
        except asyncio.CancelledError:
            cancelled.set()
            raise

    with begin(Rewards(waits)) as scoring:
        scoring.advance([0])
        assert began.wait(WAIT)
    assert cancelled.wait(WAIT)


def test_groups_that_wait_for_a_thread_take_none_of_their_own():
    released, before = threading.Event(), threading.active_count()
    judge = by_group(lambda completions: [released.wait(WAIT)] * len(completions))
    with begin(Rewards(judge, threads=1)) as scoring:
        for group in range(3):
            scoring.advance([group])
        assert threading.active_count() <= before + 1
        released.set()
        assert [value.total for value in scoring.finish()["<lambda>"].values] == [1] * 6


def test_an_async_function_goes_on_between_polls():
    ended = threading.Event()

    @by_group
    async def asks(solution_str):
        for _ in range(100):
            await asyncio.sleep(0)
        ended.set()

    with begin(Rewards(asks)) as scoring:
        scoring.advance([0])
        assert ended.wait(WAIT)


def test_an_exit_in_an_async_function_is_named_and_the_loop_lives_on():
    async def leaves(solution_str):
        raise SystemExit(0)

    with pytest.raises(UserError, match=r"'leaves' raised .*tried to exit"):
        scores(Rewards(leaves), [])
    assert concurrency.in_event_loop(asyncio.sleep(0, 5)).result(WAIT) == 5


def test_by_group_must_be_a_truth_value():
    def judge(completions):
        pass

    judge.by_group = "yes"
    with pytest.raises(
        UserError, match="by_group of reward function 'judge' must be True or False"
    ):
        Rewards(judge)


def generator_of(functions, environment=None, **settings):
    """A function that collects six groups, of which some end long before others, and the model."""
    config = GRPOConfig(group_size=2, max_new_tokens=24, stop_strings=tuple("abcdef"), **settings)
    model, interaction = tiny.model(num_hidden_layers=1), turns.load(None, environment)
    codec = Codec(tiny.tokenizer(), model.config, config)
    rewards = Rewards(functions, threads=config.reward_threads)
    policy = tiny.policy(model, packing=config.packing)
    made = CompletionGenerator(policy, codec, rewards, config, interaction)
    rows = [{**row, f"only{i}": i} for i, row in enumerate(tiny.PROMPTS[:6])]
    prompts = codec.encode_all(load_prompts(rows), range(6))
    return lambda: made.collect(prompts, TrainerState()), model


class Nudge:
    def reset(self, **row):
        pass

    def step(self, action):
        return "+", 0.5, "a" in action


@pytest.mark.parametrize("kind", ["async", "thread"])
@pytest.mark.parametrize("how", ["packed", "padded", "turns"])
def test_a_judge_waits_while_the_model_decodes(kind, how):
    passes, starts, decoded_since = [], [], threading.Event()

    def judge(completions, only0, only5):
        starts.append(len(passes))
        return [decoded_since.wait(WAIT) * len(text) for text in completions]

    async def awaited(completions, only0, only5):
        return await asyncio.to_thread(judge, completions, only0, only5)

    def on_pass(*_):
        passes.append(1)
        if starts:
            decoded_since.set()
        time.sleep(0.001)  # The judge's thread gets its turn.

    function = awaited if kind == "async" else judge
    settings = {"packing": how != "padded", "environment": Nudge if how == "turns" else None}
    settings["reward_threads"] = int(kind == "thread")
    decoded_since.set()
    expected = generator_of([function], **settings)[0]()
    assert len(starts) == 1

    collect, model = generator_of([by_group(function)], **settings)
    starts.clear()
    decoded_since.clear()
    model.get_input_embeddings().register_forward_hook(on_pass)
    found = collect()
    assert (len(starts), min(starts) < len(passes)) == (6, True)
    assert found.records == expected.records
    assert found.metrics == expected.metrics


def test_time_in_an_early_call_counts_as_the_rewards(monkeypatch):
    now = [0.0]

    @by_group
    def judge(completions):
        now[0] += 1000
        return [0] * len(completions)

    collect, model = generator_of([judge])
    passes = tiny.watch_shapes(model)
    monkeypatch.setattr(time, "perf_counter", lambda: now[0] + len(passes))
    assert collect().seconds == {"rollout": len(passes), "reward": 6000}


@pytest.mark.parametrize("packing", [True, False])
def test_running_out_of_memory_scores_no_group_twice(packing):
    scored = []

    @by_group
    def judge(prompts, completion_ids):
        scored.append((prompts[0], completion_ids))
        return list(map(len, completion_ids))

    def fail_once(*_):
        if scored:
            hook.remove()
            raise torch.OutOfMemoryError("CUDA out of memory")

    collect, model = generator_of([judge], packing=packing)
    hook = model.lm_head.register_forward_hook(fail_once)
    records = collect().records
    assert not model.lm_head._forward_hooks
    pairs = zip(records[::2], records[1::2], strict=True)
    groups = [(a["prompt"], [a["completion_ids"], b["completion_ids"]]) for a, b in pairs]
    assert sorted(scored) == sorted(groups)

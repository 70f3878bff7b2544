import asyncio
import functools
import signal
import sys
import threading
from typing import Literal

import pytest
from transformers.utils import get_json_schema

from rl_engine.errors import UserError
from rl_engine.llm import turns
from tests.llm.turns.scripted import call, collect, outputs


def divide(a: float, b: int = 2) -> float:
    """Divide.

    Args:
        a: The dividend.
        b: The divisor.
    """
    return a / b


def test_a_documented_tool_has_the_schema_that_transformers_gives_it():
    assert turns.load([divide], None).schemas == [get_json_schema(divide)]


def test_rewards_get_the_messages_that_trl_gives_them():
    seen = []

    def reward(completions):
        seen.extend(completions)
        return [1.0] * len(completions)

    experience = collect(["So " + call("divide", a=7), "3.5"], [divide], rewards=[reward])
    function = {"name": "divide", "arguments": {"a": 7}}
    expected = [
        {
            "role": "assistant",
            "content": "So",
            "tool_calls": [{"type": "function", "function": function}],
        },
        {"role": "tool", "name": "divide", "content": "3.5"},
        {"role": "assistant", "content": "3.5"},
    ]
    assert seen == [expected] * 2
    metrics = experience.metrics
    assert (metrics["turns"], metrics["tool_calls"], metrics["tool_failures"]) == (2, 1, 0)
    assert metrics["given_tokens"] == len(experience.samples[0].segments[2].ids)


def leave():
    sys.exit(3)


async def give_up():
    raise TimeoutError("the server is slow")


def huge():
    return 10**5000


@pytest.mark.parametrize(
    ("said", "kind", "message"),
    [
        ("<tool_call>divide(1)</tool_call>", "malformed", "not valid JSON"),
        (call("eval", source="1"), "unknown", "there is no tool eval; the tools are divide"),
        (call("divide"), "bad_arguments", "needs the argument a"),
        (call("divide", a=1, c=1), "bad_arguments", "has no argument c; it takes a, b"),
        (call("divide", a="one"), "bad_arguments", 'a must fit {"type": "number"}'),
        (call("divide", a=1, b=True), "bad_arguments", "b must fit"),
        (call("divide", a=1, b=0), "raised", "division by zero"),
        (call("leave"), "raised", "tried to exit"),
        (call("give_up"), "raised", "the server is slow"),
        (call("huge"), "raised", "Exceeds the limit"),
    ],
)
@pytest.mark.parametrize("concurrency", [1, 64])
def test_a_failure_is_counted_and_told_to_the_model(said, kind, message, concurrency, caplog):
    script = [said + call("divide", a=1), "sorry"]
    experience = collect(script, [divide, leave, give_up, huge], tool_concurrency=concurrency)
    failed, fine = outputs(experience)
    assert failed.startswith("{'error': ")
    assert message in failed
    assert fine == "0.5"
    assert experience.records[1]["tool_failures"] == {kind: 1}
    assert experience.metrics["tool_failures"] == experience.metrics[f"tool_failures/{kind}"] == 1
    assert len(caplog.messages) == (kind == "raised")


def test_arguments_arrive_in_the_types_of_the_hints():
    def show(n: int, text: "str", ns: list[float], unit: Literal["m", "s"], on: bool, x=None):
        ns.append(0)
        return repr((n, text, ns, unit, on, x))

    good = {"n": "7", "text": 7, "ns": ["1.5", 2], "unit": "m", "on": "True", "x": "7"}
    script = [call("show", **good) + call("show", **{**good, "unit": "kg"}), "done"]
    experience = collect(script, [show])
    shown, refused = outputs(experience)
    assert shown == "(7, '7', [1.5, 2, 0], 'm', True, '7')"
    assert "unit must fit" in refused
    assert experience.records[0]["messages"][0]["tool_calls"][0]["function"]["arguments"] == good


def test_what_a_partial_has_fixed_is_hidden_from_the_model():
    third = functools.partial(divide, b=3)
    assert list(turns.load(third, None).schemas[0]["function"]["parameters"]["properties"]) == ["a"]
    experience = collect([call("divide", a=6) + call("divide", a=6, b=1), "done"], [third])
    assert outputs(experience) == ["2.0", "{'error': 'divide has no argument b; it takes a'}"]


@pytest.mark.parametrize("kind", ["loop", "async", "loop on this thread"])
def test_a_tool_that_hangs_is_stopped(kind):
    stopped = threading.Semaphore(0)

    def spin():
        try:
            while True:
                pass
        finally:
            stopped.release()

    async def sleep():
        try:
            await asyncio.Event().wait()
        finally:
            stopped.release()

    tool, concurrency = sleep if kind == "async" else spin, 1 if "thread" in kind else 64
    said = [call(tool.__name__), "oh"]
    experience = collect(said, [tool], tool_timeout=0.2, tool_concurrency=concurrency)
    assert outputs(experience) == [f"{{'error': '{tool.__name__} timed out after 0.2 seconds'}}"]
    assert experience.metrics["tool_failures/timed_out"] == 1
    assert all(stopped.acquire(timeout=20) for _ in experience.samples)


def test_calls_of_different_samples_overlap_up_to_the_limit():
    barrier, inside, most = threading.Barrier(3), [], []

    def meet():
        inside.append(None)
        most.append(len(inside))
        barrier.wait(20)
        inside.pop()
        return "met"

    async def gather():
        return await asyncio.to_thread(meet)

    said = [call("meet"), call("gather"), "done"]
    experience = collect(said, [meet, gather], group_size=6, tool_concurrency=3)
    assert [outputs(experience, i) for i in range(6)] == [["met", "met"]] * 6
    assert max(most) == 3


def test_by_default_plain_calls_run_on_this_thread_and_async_ones_overlap():
    barrier = asyncio.Barrier(4)

    def thread():
        return threading.get_ident()

    async def meet():
        await barrier.wait()
        return "met"

    experience = collect([call("thread"), call("meet"), "done"], [thread, meet], group_size=4)
    assert [outputs(experience, i) for i in range(4)] == [[str(threading.get_ident()), "met"]] * 4


def test_a_tool_that_needs_the_main_thread_is_told_how_to_get_it():
    def alarm():
        signal.signal(signal.SIGALRM, signal.signal(signal.SIGALRM, signal.SIG_IGN))
        return "set"

    with pytest.raises(UserError, match="Set --tool-concurrency to 1"):
        collect([call("alarm"), "done"], [alarm], tool_concurrency=2)
    assert outputs(collect([call("alarm"), "done"], [alarm])) == ["set"]


def test_output_is_bounded_and_must_be_text():
    results = {
        "long": "x" * 50,
        "broken": "a\ud800",
        "parts": [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}],
        "list": [1, 2],
        "image": [{"type": "image", "image": object()}],
    }

    def get(key: str):
        return results[key]

    said = ["".join(call("get", key=key) for key in list(results)[:4]), "done"]
    experience = collect(said, [get], max_tool_output=8)
    assert outputs(experience) == ["xxxxxxxx... (42 more characters)", "a?", "ab", "[1, 2]"]
    assert experience.metrics["cut_outputs"] == 1
    with pytest.raises(UserError, match="tool 'get' returned image content"):
        collect([call("get", key="image")], [get])


def test_turns_and_length_are_bounded_and_a_sample_ends_with_the_model():
    calls = []

    def again():
        calls.append(None)

    endless = collect([call("again")], [again], max_turns=3)
    sample, record = endless.samples[0], endless.records[0]
    assert (len(record["turns"]), len(calls), record["ended_by"]) == (3, 4, "max_turns")
    assert (sample.finish_reason, endless.metrics["out_of_turns_fraction"]) == ("stop", 1)

    (_, first), (second, _), _ = record["turns"]
    for limit, length in [(5, 5), (first, first), (second, first), (second + 1, second + 1)]:
        cut = collect([call("again")], [again], max_new_tokens=limit)
        assert cut.samples[0].completion_ids == sample.completion_ids[:length]
        assert (cut.samples[0].finish_reason, cut.records[0]["ended_by"]) == (
            "length",
            "max_new_tokens",
        )
        assert cut.records[0]["messages"][-1]["role"] == "assistant"


@pytest.mark.parametrize(
    ("tools", "message"),
    [
        ([divide, divide], "two tools are named 'divide'"),
        ([lambda: 1], "needs a name"),
        ([get_json_schema(divide)], "must be a function"),
        ({"divide": divide}, "must be a list"),
        ([divmod], "by keyword"),
        (["nowhere.py:divide"], "there is no file"),
    ],
)
def test_mistakes(tools, message):
    with pytest.raises(UserError, match=message):
        turns.load(tools, None)


def test_tools_and_an_environment_load_from_specs(tmp_path):
    (tmp_path / "mine.py").write_text("def now(): ...\nclass Game:\n    def reset(self): ...\n")
    made = turns.load([f"{tmp_path}/mine.py:now"], f"{tmp_path}/mine.py:Game")
    assert made.tool_specs == [f"{tmp_path}/mine.py:now"]
    assert made.environment_description == {"name": "Game", "spec": f"{tmp_path}/mine.py:Game"}

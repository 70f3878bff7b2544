import json
import random

import pytest

from rl_engine.llm.data.chat_template.calls import Call, Malformed
from rl_engine.llm.data.chat_template.template import ChatTemplate
from tests.llm.turns.scripted import tokenizer

ADD = Call("add", {"a": 1, "b": "x"})
BODY = '{"name": "add", "arguments": {"a": 1, "b": "x"}}'
LLAMA = BODY.replace("arguments", "parameters")
TEMPLATE = ChatTemplate(tokenizer(), tools=[{"function": {"name": "add"}}])


def parse(text):
    reply = TEMPLATE.read(text, "")
    return reply._replace(calls=list(reply.calls))


@pytest.mark.parametrize(
    ("text", "calls", "content"),
    [
        (f"Sure.\n<tool_call>\n{BODY}\n</tool_call>", [ADD], "Sure."),
        (f"<tool_call>{BODY}</tool_call>\n<tool_call>{BODY}", [ADD, ADD], ""),
        (LLAMA, [ADD], ""),
        (f"<|python_tag|>{LLAMA}; {LLAMA}", [ADD, ADD], ""),
        ('{"type": "function", ' + LLAMA[1:], [ADD], ""),
        (f"[TOOL_CALLS] [{BODY}, {BODY}]", [ADD, ADD], ""),
        ('[TOOL_CALLS]add[ARGS]{"a": 1, "b": "x"}', [ADD], ""),
        (f"<tool_call>{json.dumps({'name': 'add', 'arguments': json.dumps(ADD[1])})}", [ADD], ""),
        ('<tool_call>{"name": "now"}</tool_call>', [Call("now", {})], ""),
        (
            "<tool_call>\n<function=add>\n<parameter=a>\n1\n</parameter>\n</function>\n</tool_call>",
            [Call("add", {"a": "1"})],
            "",
        ),
        (
            "<|channel|>commentary to=functions.add <|constrain|>json<|message|>"
            + json.dumps(ADD.arguments),
            [ADD],
            "",
        ),
        ("<function_calls>add(a=1, b='x')\nnow()</function_calls>", [ADD, Call("now", {})], ""),
        (
            "<|tool_call_start|>[a.b(x=-1.5, y={'k': (None, true)})]<|tool_call_end|>So",
            [Call("a.b", {"x": -1.5, "y": {"k": [None, True]}})],
            "So",
        ),
        ("<tool_call>now</tool_call>", [Call("now", {})], ""),
        ("<|tool_call>call:now{}<tool_call|>", [Call("now", {})], ""),
        (f"<think>maybe <tool_call>{BODY}</tool_call></think>\n\n3", [], "3"),
        (f"<think>maybe <tool_call>{BODY}</tool_call>", [], ""),
        (f"<think>yes</think>\n{LLAMA}", [ADD], ""),
        ('{"name": "Ada", "age": 36}', [], '{"name": "Ada", "age": 36}'),
        (f" Such as {LLAMA}", [], f" Such as {LLAMA}"),
    ],
)
def test_forms(text, calls, content):
    parsed = parse(text)
    assert (parsed.calls, parsed.content) == (calls, content)


@pytest.mark.parametrize(
    "body",
    [
        "",
        "add(1, 2)",
        BODY[:-1],
        "[]",
        '{"name": 3}',
        '{"name": "add", "arguments": [1]}',
        '{"name": "add", "arguments": {"a": NaN}}',
        '{"name": "add", "arguments": {"a": 1e999}}',
        '{"name": "add", "arguments": {"a": ' + "[" * 100 + "]" * 100 + "}}",
        "[" * 20_000,
    ],
    ids=lambda body: body[:40],
)
def test_a_malformed_call_does_not_hide_the_next(body):
    first, second = parse(f"<tool_call>{body}</tool_call><tool_call>{BODY}</tool_call>").calls
    assert isinstance(first, Malformed)
    assert second == ADD


@pytest.mark.parametrize(
    "text",
    [
        "<function_calls>add(a=__import__('os').getpid())</function_calls>",
        "<function_calls>add(1)</function_calls>",
        "<function_calls>add(**{'a': 1})</function_calls>",
        "<function_calls>add(a={**b})</function_calls>",
        "<function_calls>add(a=1e999)</function_calls>",
        "<function_calls>add(a=b'x')</function_calls>",
        "<function_calls>add(a=" + "-" * 5000 + "1)</function_calls>",
        "<function_calls></function_calls>",
        "<|tool_call_start|>[add(a=1]<|tool_call_end|>",
        "<|tool_call_start|>[add(a=1)",
        "<|tool_call>call:add{a:}<tool_call|>",
        "<|tool_call>call:add{a:NaN}<tool_call|>",
        "to=functions.add<|channel|>commentary json<|message|>{",
        "<tool_call>add<arg_key>a</arg_key><arg_value>1</tool_call>",
        "<tool_call><function=add><parameter=a>1</function></tool_call>",
        "<tool_call><function=add>",
        '<function name="add"><param name="a">',
        "<atem:function_calls>add",
    ],
    ids=lambda text: text[:50],
)
def test_a_broken_call_of_any_form_is_counted(text):
    first, second = parse(f"{text}<tool_call>{BODY}</tool_call>").calls
    assert isinstance(first, Malformed)
    assert second == ADD


def test_arguments_may_hold_any_text_and_no_text_raises():
    draw = random.Random(0)
    bits = ["<tool_call>", "</tool_call>", "</think>", "[TOOL_CALLS]", BODY, *'{}[]",:\\\n; é7']
    bits += ["<think>", "<function_calls>", "</function_calls>", "f(a=", ")", "\0", "to=functions."]
    bits += ["<|tool_call>call:f", "<tool_call|>", '<|"|>', "<function=f>", "</function>"]
    for _ in range(500):
        noise = "".join(draw.choices(bits, k=draw.randint(0, 8)))
        parse(noise)
        body = json.dumps({"name": "say", "arguments": {"text": noise}})
        assert parse(f"<tool_call>{body}</tool_call>").calls == [Call("say", {"text": noise})]

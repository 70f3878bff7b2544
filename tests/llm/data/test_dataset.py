import gzip
import json
import subprocess
import sys
import threading

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from rl_engine.errors import UserError
from rl_engine.llm.config import TrainerConfig
from rl_engine.llm.data.dataset import load_eval_prompts, load_prompts

ROWS = [
    {"prompt": "café \u2028 \x85 日本 😀", "answer": "007"},
    {"prompt": [{"role": "user", "content": " two\nlines "}], "answer": 1.5},
]
CLEAN = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


@pytest.fixture
def load(tmp_path):
    def write_and_load(content):
        path = tmp_path / "train.jsonl"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return load_prompts(path)

    return write_and_load


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.rstrip("\n"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        "\n \n" + CLEAN.replace("\n", " \t\n\n") + "\x1a",
        "\ufeff" + CLEAN.replace("\n", "\n\ufeff"),
        *(CLEAN.encode(name) for name in ("utf-16", "utf-16-le", "utf-16-be", "utf-32")),
    ],
    ids=range(9),
)
def test_a_file_as_people_save_it(load, content):
    prompts = load(content)
    assert list(prompts) == ROWS
    assert prompts.fingerprint == load(CLEAN).fingerprint


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"prompt": "a"', "not valid JSON"),
        (b"{'prompt': 'a'}", "column 2"),
        (b'{"prompt": "a"} {"prompt": "b"}', "Extra data"),
        (b"prompt,answer", "one whole object on each line"),
        (b'[{"prompt": "a"}]', "a row must be an object"),
        (b"[", "one whole object on each line"),
        (b'{"prompt": [{"role": "User ", "content": "a"}]}', "chat templates expect 'user'"),
        (b'{"question": "a"}', "no \"prompt\". Its keys are ['question']"),
        (b'{"prompt": null}', "text or a list of messages; got None"),
        (b'{"prompt": ""}', "empty"),
        (b'{"prompt": []}', "empty"),
        (b'{"prompt": ["a"]}', "message 1 of the prompt must be like"),
        (b'{"prompt": [{"role": "user", "content": [{"type": "image"}]}]}', "has 0 images"),
        (b'{"prompt": "a", "x": {"n": 1, "n": 2}}', "the key 'n' is given more than once"),
        (b'{"prompt": "\\ud83d"}', "half of a character"),
        (b'{"prompt": "a", "n": ' + b"1" * 5000 + b"}", "too many digits"),
        (b'{"prompt": "a", "x": ' + b"[" * 64 + b"]" * 64 + b"}", "more than 64 levels"),
        (b"[" * 200_000, "more than 64 levels"),
    ],
    ids=range(18),
)
def test_a_bad_row_is_named_by_file_and_line(load, line, cause):
    with pytest.raises(UserError, match=r"train\.jsonl line 4: ") as error:
        load(CLEAN.encode() + b"\n" + line + b"\n" + CLEAN.encode())
    assert cause in str(error.value)
    assert len(str(error.value)) < 400


def test_the_limits_are_exact(load):
    assert len(load('{"prompt": "a", "x": ' + "[" * 63 + "]" * 63 + "}")) == 1
    longest = '{"prompt": "' + "[" * (16_000_000 - 14) + '"}'
    assert len(load(longest + "\n")) == 1
    with pytest.raises(UserError, match="line 1: the row is over 16,000,000"):
        load(longest.replace("[", "[[", 1))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "holds no prompts"),
        (b"\xef\xbb\xbf\r\n", "holds no prompts"),
        (gzip.compress(CLEAN.encode()), "is a gzip file"),
        (CLEAN.encode("utf-16")[:-1], "cut short"),
    ],
    ids=range(4),
)
def test_a_bad_file(load, content, cause):
    with pytest.raises(UserError, match=cause):
        load(content)


def test_what_is_not_data(tmp_path):
    for data, cause in [
        ("arithmetc", r"no data file arithmetc.*\(arithmetic\)"),
        (tmp_path, "is a folder"),
        ({"train": ROWS}, "choose one"),
        (iter(ROWS), "with a length"),
        (None, "got NoneType"),
        ("absent/train.csv", "no data file"),
        (f"{tmp_path}/absent", "no data file"),
        ([*ROWS, "text"], "data row 2: a row must be an object"),
        ([{"prompt": "a", 1: 2}], "column names must be text"),
    ]:
        with pytest.raises(UserError, match=cause):
            load_prompts(data)


def test_rows_are_found_again_and_have_every_column(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.jsonl").write_text('\n{"prompt": "a"}\n\n{"prompt": "b", "answer": 2}\n')
    prompts = load_prompts("a.jsonl")
    assert prompts.columns == ("prompt", "answer")
    assert prompts[0] == {"prompt": "a", "answer": None}
    assert prompts.where(1) == "a.jsonl line 4"
    assert prompts.source == str(tmp_path / "a.jsonl")


def test_rows_in_memory_are_safe_from_later_changes():
    lock = threading.Lock()  # cannot be copied
    rows = [{"prompt": "a", "tests": [[1]], "array": np.zeros(2), "lock": lock}]
    prompts = load_prompts(rows)
    rows[0]["tests"][0].append(2)
    prompts[0]["tests"][0].append(3)
    prompts[0]["array"] += 1
    assert (prompts[0]["tests"], prompts[0]["array"].sum(), prompts[0]["lock"]) == ([[1]], 0, lock)


def test_a_dataset():
    class Indexed:
        def __len__(self):
            return 2

        def __getitem__(self, index):
            return ROWS[index % 2]

    assert list(load_prompts(Indexed())) == ROWS


def test_the_fingerprint_follows_content_and_order():
    def fingerprint(*rows):
        return load_prompts(list(rows)).fingerprint

    a, b = {"prompt": "a", "x": object()}, {"prompt": "b", "x": np.zeros(5000)}
    assert fingerprint(a, b) == fingerprint({"x": object(), "prompt": "a"}, b)
    changed = {"prompt": "b", "x": np.eye(1, 5000, 2500)[0]}
    assert len({fingerprint(a, b), fingerprint(b, a), fingerprint(a), fingerprint(a, changed)}) == 4


def test_a_built_in_task_has_a_disjoint_held_out_split():
    train, held_out = load_prompts("arithmetic"), load_eval_prompts("arithmetic")
    assert len(held_out) > 0
    assert not {str(row) for row in train} & {str(row) for row in held_out}
    assert load_eval_prompts(ROWS) is None
    assert load_eval_prompts("train.jsonl") is None


def test_rows_in_memory_have_the_same_limits():
    deep, loop = [], []
    for _ in range(62):
        deep = [deep]
    loop.append(loop)
    assert len(load_prompts([{"prompt": "a", "x": deep}])) == 1
    for value, cause in [([deep], "64 levels"), (loop, "64 levels"), ("a" * 16_000_000, "over 16")]:
        with pytest.raises(UserError, match=f"data row 1: .*{cause}"):
            load_prompts([{"prompt": "a"}, {"prompt": "a", "x": value}])


def said(role, content):
    return {"role": role, "content": content}


SYSTEM, USER = said("system", "s"), said("user", "q")
YES, NO = said("assistant", "yes"), said("assistant", "no")
PARTS = [{"type": "text", "text": "q", "image": None}, {"type": "text", "text": ""}]


def uniform(row, kind="prompts", **settings):
    return load_prompts([row], TrainerConfig(**settings), kind)[0]


@pytest.mark.parametrize(
    ("row", "settings", "expected"),
    [
        ({" Prompt": "q", "Answer": 1}, {}, {"prompt": "q", "Answer": 1}),
        ({"Prompt": "other", "prompt": "q"}, {}, {"prompt": "q", "Prompt": "other"}),
        ({"Ask": "q", "prompt": "x"}, {"prompt_column": "ask"}, {"prompt": "q", "Ask": "q"}),
        ({"prompt": "q"}, {"chat": True}, {"prompt": [USER]}),
        ({"prompt": "q"}, {"system_prompt": "s"}, {"prompt": [SYSTEM, USER]}),
        ({"prompt": [SYSTEM, USER]}, {"system_prompt": "t"}, {"prompt": [SYSTEM, USER]}),
        ({"prompt": [said("user", PARTS) | {"tool_calls": None}]}, {}, {"prompt": [USER]}),
        ({"prompt": np.array([USER])}, {}, {"prompt": [USER]}),
        ({"prompt": "q", "image": "python:3.11", "images": []}, {}, None),
        ({"prompt": "q", "tools": "12"}, {}, None),
        ({"prompt": "q", "tools": '[{"a": 1}]'}, {}, {"prompt": "q", "tools": [{"a": 1}]}),
    ],
)
def test_forms_of_prompt(row, settings, expected):
    assert uniform(row, **settings) == (expected or row)


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"prompt": "q", "completion": ""}, None),
        ({"prompt": [USER], "completion": "yes"}, {"prompt": [USER], "completion": [YES]}),
        ({"prompt": "q", "Completion": [YES]}, {"prompt": [USER], "completion": [YES]}),
        ({"prompt": "q", "messages": [USER, YES], "id": 1}, {"messages": [USER, YES], "id": 1}),
        ({"text": "t", "messages": None}, {"text": "t"}),
    ],
)
def test_forms_of_completion(row, expected):
    assert uniform(row, "completions") == (expected or row)


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": [USER], "chosen": [YES], "rejected": [NO]},
        {"prompt": [USER], "chosen": "yes", "rejected": "no"},
        {"prompt": "q", "chosen": [YES], "rejected": [NO]},
        {"chosen": [USER, YES], "rejected": [USER, NO]},
        {"prompt": "q", "chosen": [USER, YES], "rejected": [USER, NO]},
        {"prompt": [USER], "chosen": [USER, YES], "rejected": [USER, NO]},
    ],
)
def test_forms_of_preference(row):
    expected = {"prompt": [SYSTEM, USER], "chosen": [YES], "rejected": [NO]}
    assert uniform(row, "preferences", system_prompt="s") == expected


@pytest.mark.parametrize(
    "prompt",
    [
        "\n\nHuman: Hi\n\nAssistant: Hello\n\nHuman: Capital of Peru?\n\nAssistant:",
        "<|im_start|>user\nCapital of Peru?<|im_end|>\n<|im_start|>assistant\n",
    ],
)
def test_the_prompt_of_two_transcripts_ends_at_a_turn(prompt):
    sides = {"chosen": " It is Lima\n\nHuman: Sure?\n\nAssistant: Yes", "rejected": " It is Rome"}
    row = {name: prompt + text for name, text in sides.items()}
    assert uniform(row, "preferences") == {"prompt": prompt, **sides}


def test_a_prompt_is_never_guessed_from_the_words_that_answers_share():
    row = {"question": "Capital of Peru?", "chosen": "It is Lima", "rejected": "It is Rome"}
    for given in (row, row | {"chosen": [YES, YES], "rejected": [YES, NO]}):
        with pytest.raises(UserError, match=r"'question'.*--prompt-column"):
            uniform(given, "preferences")
    named = uniform(row, "preferences", prompt_column="question")
    assert named == row | {"prompt": "Capital of Peru?"}


@pytest.mark.parametrize(
    "sides",
    [
        {"chosen": "Thought: ok\nResponse: Lima", "rejected": "Thought: ok\nResponse: Rome"},
        {"chosen": "Ok\nAssistant: a\nUser: b", "rejected": "Ok\nAssistant: c\nUser: b"},
        {"chosen": [SYSTEM, YES], "rejected": [SYSTEM, NO]},
    ],
)
def test_a_shared_opening_without_a_user_s_turn_is_no_prompt(sides):
    row = {"question": "q", **sides}
    with pytest.raises(UserError, match=r"'question'.*--prompt-column"):
        uniform(row, "preferences")
    chats = {"prompt": [SYSTEM, USER], "chosen": [YES], "rejected": [NO]}
    expected = {"prompt": "q"} if isinstance(sides["chosen"], str) else chats
    assert uniform(row, "preferences", prompt_column="question") == row | expected


def turn(speaker, value, **more):
    return {"from": speaker, "value": value, **more}


CALL = {"name": "f", "arguments": {"a": 1}}
CALLING = said("assistant", None) | {"tool_calls": [{"type": "function", "function": CALL}]}
SHAPES = [
    (
        {"conversations": [turn("system", "s"), turn("human", "q"), turn("gpt", "yes")]},
        [SYSTEM, USER],
    ),
    ({"system": "s", "conversations": [USER, YES]}, [SYSTEM, USER]),
    (
        {
            "conversations": [
                *(turn("Human", "q"), turn("function_call", json.dumps(CALL), weight=0)),
                *(turn("observation", "1"), turn("gpt", "yes")),
            ]
        },
        [USER, CALLING | {"weight": 0}, said("tool", "1")],
    ),
    ({"instruction": "q", "output": "yes"}, [USER]),
    ({"Instruction": "q", "Input": "", "Output": "yes", "topic": "t"}, [USER]),
    ({"instruction": "q", "input": "7", "output": "yes"}, [said("user", "q\n\n7")]),
    (
        {"instruction": "q", "output": "yes", "system": "s", "history": [["q", "no"]]},
        [SYSTEM, USER, NO, USER],
    ),
]


@pytest.mark.parametrize(("row", "prompt"), SHAPES)
def test_sharegpt_and_alpaca_for_every_method(row, prompt):
    assert uniform(row, "completions")["messages"] == [*prompt, YES]
    assert uniform(row) == row | {"prompt": prompt}
    pair = uniform(row | {"chosen": turn("gpt", "yes"), "rejected": "no"}, "preferences")
    assert (pair["prompt"], pair["chosen"], pair["rejected"]) == (prompt, [YES], [NO])


@pytest.mark.parametrize("written", [json.dumps, repr, lambda chat: json.dumps(chat, indent=2)])
def test_a_chat_that_was_saved_as_text_is_a_chat(written):
    asked = [{"name": "ann", **USER}]
    row = {"prompt": written(asked), "completion": written([YES])}
    assert uniform(row, "completions") == {"prompt": asked, "completion": [YES]}
    assert uniform({"messages": written([turn("human", "q"), YES])}, "completions") == {
        "messages": [USER, YES]
    }


@pytest.mark.parametrize(
    "text",
    [
        '[{"name": "Ann", "role": "user"}]',
        '[{"from": "Lima", "to": "Oslo", "value": 3}]',
        '{"name": "add", "arguments": {"role": "user"}}',
        '[{"role": "user", "content": "hi"}] What does this JSON mean?',
    ],
)
def test_other_json_stays_text(text):
    row = {"prompt": text, "completion": text}
    assert uniform(row, "completions") == row


def test_a_null_that_was_meant_stays():
    call = {"function": {"name": "f", "arguments": {"a": None}}}
    tool = {"name": "f", "parameters": {"properties": {"a": {"default": None, "enum": [None]}}}}
    row = {"prompt": [USER, CALLING | {"tool_calls": [call]}], "tools": [tool]}
    assert uniform(row) == row


def test_one_column_may_be_spelt_in_several_ways():
    rows = [{"prompt": "a", "Answer": "1", "C++": 1}, {"Prompt": "b", "answer": "2", "C#": 2}]
    for data in (rows, pd.DataFrame(rows), pa.Table.from_pandas(pd.DataFrame(rows))):
        assert list(load_prompts(data)) == [
            {"prompt": "a", "answer": "1", "C++": 1, "C#": None},
            {"prompt": "b", "answer": "2", "C++": None, "C#": 2},
        ]
    both = {"prompt": "a", "x": 1, "X": 2}
    assert list(load_prompts([both, {"prompt": "b", "X": 3}]))[1] == {
        "prompt": "b",
        "x": None,
        "X": 3,
    }


@pytest.mark.parametrize(
    ("row", "kind", "cause"),
    [
        ({"Prompt": "a", "PROMPT": "b"}, "prompts", "could each be 'prompt'"),
        ({"prompt": "a", "chat_template_kwargs": "yes"}, "prompts", "must be an object"),
        ({"prompt": "a", "images": ["cat.PNG"]}, "prompts", "cat.PNG does not exist"),
        ({"prompt": "a", "Image": {"bytes": b""}}, "prompts", "must be a path"),
        ({"prompt": [said("user", [{"type": "input_audio"}])]}, "prompts", "audio content"),
        ({"prompt": [USER | {"images": ["a.jpg"]}]}, "prompts", "Only text"),
        ({"prompt": "a"}, "completions", 'no "prompt" with a "completion"'),
        ({"messages": "a"}, "completions", "must be a list of messages"),
        ({"prompt": "a", "chosen": "b"}, "preferences", 'no "rejected"'),
        ({"prompt": "a", "chosen": "b", "rejected": None}, "preferences", "got None"),
        ({"chosen": "yes", "rejected": "no"}, "preferences", "share no turn"),
        ({"prompt": '[{"name": "a", "role": "user", "content": "cut'}, "prompts", "like a chat"),
        ({"prompt": json.dumps({"messages": [USER]})}, "prompts", "or a list of messages"),
        ({"prompt": "a", "tools": '[{"name": "cut'}, "prompts", "starts like JSON"),
        ({"conversations": [turn("ann", "q")]}, "completions", "is from 'ann'"),
        ({"instruction": "q", "context": "c", "output": "a"}, "completions", 'needs an "input"'),
        ({"instruction": "q", "input": "", "response": "a"}, "completions", 'no "output"'),
    ],
)
def test_a_row_of_the_wrong_form(row, kind, cause):
    with pytest.raises(UserError, match=f"data row 0: .*{cause}"):
        uniform(row, kind)


def test_loaded_rows_take_the_settings_of_the_run():
    rows = load_prompts([{"prompt": "q"}])
    assert load_prompts(rows, TrainerConfig()) is rows
    assert list(load_prompts(rows, TrainerConfig(chat=True))) == [{"prompt": [USER]}]
    with pytest.raises(UserError, match="no 'ask', which --prompt-column names"):
        load_prompts(rows, TrainerConfig(prompt_column="ask"))


@pytest.mark.slow
def test_checking_data_and_rewards_loads_nothing_slow():
    script = """
import sys
from rl_engine.llm.data.dataset import load_prompts
from rl_engine.llm.rewards.scoring import Rewards
Rewards(["math", "classifier(absent/model)"]).check(load_prompts("arithmetic").columns)
print(*{"transformers", "sympy", "pyarrow", "datasets"} & sys.modules.keys())
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == ""

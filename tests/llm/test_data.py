import gzip
import json
import threading

import numpy as np
import pytest

from rl_engine.errors import UserError
from rl_engine.llm.data import load_eval_prompts, load_prompts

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
        (b"[", "a JSON array starts here"),
        (b'{"prompt": [{"role": "User ", "content": "a"}]}', "chat templates expect 'user'"),
        (b'{"Prompt": "a"}', "no \"prompt\". Its keys are ['Prompt']"),
        (b'{"prompt": null}', "text or a list of messages; got None"),
        (b'{"prompt": ""}', "empty"),
        (b'{"prompt": []}', "empty"),
        (b'{"prompt": ["a"]}', "message 1 of the prompt must be like"),
        (b'{"prompt": [{"role": "user", "content": [{"type": "image"}]}]}', "must have text"),
        (b'{"prompt": "caf\xe9"}', "byte 0xe9 is not UTF-8"),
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
        load(longest + " \n")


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
        (tmp_path, "Is a directory"),
        ({"train": ROWS}, "choose one"),
        (iter(ROWS), "with a length"),
        (None, "got NoneType"),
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

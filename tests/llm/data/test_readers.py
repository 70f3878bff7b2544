import csv
import io
import json
import random

import datasets
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from rl_engine.errors import UserError
from rl_engine.llm.config import TrainerConfig
from rl_engine.llm.data.dataset import load_eval_prompts, load_prompts
from rl_engine.llm.data.readers import arrow, csv_files

ROWS = [
    {"prompt": 'Say "when", café;\n\nplease', "answer": "007"},
    {"prompt": "#2 [x] 日本", "answer": "1,000"},
    {"prompt": "NA", "answer": ""},
    {"prompt": "=1+1", "answer": "1.50"},
]
CHAT = [{"role": "user", "content": "it's \\ hi"}]


def table(rows=ROWS, **dialect):
    text = io.StringIO()
    writer = csv.DictWriter(text, list(rows[0]), **{"lineterminator": "\n", **dialect})
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


CSV, LINES = table(), "".join(json.dumps(row) + "\n" for row in ROWS)


@pytest.fixture
def load(tmp_path):
    def write_and_load(name, content, *arguments):
        path = tmp_path / name
        if isinstance(content, list):
            pq.write_table(pa.Table.from_pylist(content), path)
        else:
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        return load_prompts(path, *arguments)

    return write_and_load


FILES = {
    "clean.csv": CSV,
    "bom.csv": "\ufeff" + CSV.replace("\n", "\r\n") + "\x1a",
    "mac.csv": CSV.replace("\n", "\r"),
    "utf16.txt": table(delimiter="\t").encode("utf-16"),
    "semicolons.csv": table(delimiter=";"),
    "hint.csv": "sep=|\n" + table(delimiter="|", quoting=csv.QUOTE_ALL),
    "tabs.tsv": table(delimiter="\t"),
    "commas.tsv": CSV,
    "title.csv": 'Our "best; prompts,,\nPrompt\n\n' + CSV.replace("prompt,", "Prompt ,"),
    "labels.csv": "Made by,Ann\nDate,today\n" + CSV,
    "blanks.csv": CSV.replace("007\n", "007\n\n,\n \n") + ",,,\n",
    "padded.csv": table(lineterminator=",,\n"),
    "trailing.csv": table(lineterminator=",\n").replace("answer,", "answer"),
    "joined.csv": table(ROWS[:2]) + "\ufeff" + table(ROWS[2:]),
    "spaced.csv": table(delimiter="|", quoting=csv.QUOTE_ALL).replace("|", ", "),
    "index.csv": pd.DataFrame(ROWS).to_csv(),
    "array.json": json.dumps(ROWS, indent=2).encode("utf-16"),
    "array.jsonl": json.dumps(ROWS),
    "lines.json": LINES,
    "lines": LINES,
    "pretty.jsonl": "\n".join(json.dumps(row, indent=1) for row in ROWS),
    "wrapped.json": json.dumps({"version": 1, "authors": [{"name": "a"}], "data": ROWS}),
    "columns.json": json.dumps(pd.DataFrame(ROWS).to_dict("list"), indent=1),
    "pandas.json": pd.DataFrame(ROWS).to_json(),
    "rows.parquet": ROWS,
    "parquet.bin": ROWS,
}


@pytest.mark.parametrize("name", FILES)
def test_every_way_of_saving_gives_the_same_rows(load, name):
    prompts = load(name, FILES[name])
    assert list(prompts) == ROWS
    assert load_prompts(prompts.source).fingerprint == prompts.fingerprint


@pytest.mark.parametrize("seed", range(20))
def test_any_table_comes_back_as_it_was_written(load, seed):
    draw = random.Random(seed)

    def cell():
        return "".join(draw.choices(" ,;\t|\"'\n\\0é[", k=draw.randrange(6)))

    rows = [{"a": cell(), "prompt": f"{cell()}x", "b": cell()} for _ in range(9)]
    text = table(rows, delimiter=draw.choice(",;\t|"), lineterminator=draw.choice(["\n", "\r\n"]))
    assert list(load("t.csv", text.encode(draw.choice(["utf-8-sig", "utf-16"])))) == rows


def test_a_title_as_wide_as_the_table_is_set_apart_by_a_blank_line(load):
    rows = load("t.csv", "Exported,2024-01-31\n,\nprompt,city\na,b")
    assert list(rows) == [{"prompt": "a", "city": "b"}]


def test_the_header_below_a_label_or_a_title(load):
    content = "Text:,v2\nquestion,answer\na,1"
    with pytest.raises(UserError, match=r"line 2: .* could be the header"):
        load("t.csv", content, None, "completions")
    assert load("t.csv", content, TrainerConfig(prompt_column="question"))[0]["prompt"] == "a"
    assert list(load("t.csv", "Prompt:,Level:\na,1")) == [{"prompt": "a", "Level:": "1"}]
    assert list(load("t.csv", "Math problems\nprompt\na\nb")) == [{"prompt": p} for p in "ab"]


@pytest.mark.parametrize(
    "content",
    [
        "Write a prompt, text, or poem\nSay hi, then bye, please",
        "Explain these words: answer, prompt, reply\nName 3 colours",
        "Define these terms:answer,prompt,text\nName 3 colours",
        "Call, text, or write\nSay hi, then bye, please",
    ],
)
def test_a_sentence_that_holds_a_column_s_name_is_no_header(load, content):
    for kind, column in [("prompts", "prompt"), ("completions", "text")]:
        rows = [{column: line} for line in content.splitlines()]
        assert list(load("t.txt", content, None, kind)) == rows


@pytest.mark.parametrize("name", ["id", "row number"])
@pytest.mark.parametrize("gap", [",", ", ", "\t"])
def test_a_text_file_with_a_header_is_a_table(load, name, gap):
    assert list(load("t.txt", f"{name}{gap}prompt\n1{gap}a")) == [{name: "1", "prompt": "a"}]


def test_tsv_that_was_written_without_quoting(load):
    rows = load("t.tsv", 'prompt\tanswer\n"Hi," she said\t5"\n')
    assert list(rows) == [{"prompt": '"Hi," she said', "answer": '5"'}]
    assert list(load("t.tsv", "prompt\na, b\nc|prompt")) == [
        {"prompt": "a, b"},
        {"prompt": "c|prompt"},
    ]
    assert len(load("t.tsv", 'prompt\tanswer\n"Open\t1\nb\t2\nc\t3\nA foot?\t12"\n')) == 4


@pytest.mark.parametrize("encoding", ["cp1252", "utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
def test_a_tiny_file_in_any_usual_encoding(load, encoding):
    for text in ["Café", "naïve", "£5", "3 × 4", "it’s “so” – €½", "Größe", "piñata", "però"]:  # noqa: RUF001
        assert list(load("t.csv", f"prompt\r\n{text}".encode(encoding))) == [{"prompt": text}]


def test_an_encoding_is_chosen_from_the_whole_file(load, caplog):
    text = "prompt\n" + ("a" * 999 + "\n") * 300 + "Café"
    assert load("t.csv", text.encode("cp1252"))[-1] == {"prompt": "Café"}
    assert "t.csv is not UTF-8, and is read as cp1252" in caplog.text


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        ("cp1250", "Jaka jest stolica Polski? Łódź czy Kraków?"),
        ("cp1250", "Kolik je dvě a dvě? Odpověz jedním číslem."),
        ("cp1251", "Сколько будет два плюс два?"),
        ("cp1253", "Ποια είναι η πρωτεύουσα της Ελλάδας;"),
        ("cp1254", "Işık hızı kaçtır?"),  # noqa: RUF001
        ("cp1255", "מה בירת צרפת"),
        ("cp1256", "ما هي عاصمة مصر"),
        ("cp1257", "Kokia yra Lietuvos sostinė? Atsakyk vienu žodžiu be klaidų."),
        ("cp874", "เมืองหลวงของประเทศไทย"),
        ("cp932", "日本の首都はどこですか。"),
    ],
)
def test_excels_csv_from_any_region(load, encoding, text):
    content = f"prompt,answer\r\n{text},4\r\n".encode(encoding)
    assert list(load("t.csv", content)) == [{"prompt": text, "answer": "4"}]


def test_a_text_file_has_a_prompt_on_each_line(load):
    lines = ['[INST] "Hi", she said; 12"', "{x} = 1", "text", "prompt", "Pick: text, prompt, no"]
    content = "\ufeff" + " \r\n\r\n".join(lines)
    assert list(load("t.txt", content)) == [{"prompt": line} for line in lines]
    assert list(load("t.txt", content, None, "completions")) == [{"text": line} for line in lines]
    assert load("t.txt", content).where(1).endswith("t.txt line 3")
    assert list(load("t.txt", "Prompt\na, b")) == [{"prompt": "a, b"}]


@pytest.mark.parametrize(
    "header", ["instruction,output,type", "ask,reply,type", "ask;reply;type", "ask"]
)
def test_a_cell_that_says_text_is_no_header(load, header):
    def content(header):
        cells = header.replace(";", ",").count(",")
        sep = ";" if ";" in header else ","
        return "\n".join([header, *(f"a{sep}" * cells + kind for kind in ("code", "text", "x"))])

    with pytest.raises(UserError, match=r"""no (header with a column )?["']prompt["']"""):
        load("t.csv", content(header), None, "completions")
    assert len(load("t.csv", content("prompt,completion,type"), None, "completions")) == 3


def test_a_wide_table_takes_a_few_looks_at_each_name(load, monkeypatch):
    looks = []

    class Name(str):
        __hash__ = str.__hash__

        def __eq__(self, other):
            looks.append(None)
            return str.__eq__(self, other)

    monkeypatch.setattr(
        csv_files, "_stripped", lambda cells: [Name(cell.strip()) for cell in cells]
    )
    row = {f"column_{i}": "1" for i in range(20_000)} | {"prompt": "a"}
    assert list(load("t.csv", table([row]))) == [row]
    assert 0 < len(looks) < 50 * len(row)


@pytest.mark.parametrize("written", [json.dumps, repr])
def test_a_cell_may_hold_a_chat_or_an_object(load, written):
    row = {"prompt": CHAT, "reward_model": {"ground_truth": "007"}, "answer": '{"a": 1}'}
    cells = {key: written(value) if key != "answer" else value for key, value in row.items()}
    assert list(load("t.csv", table([cells]))) == [row]


def test_a_file_of_one_row_is_not_taken_for_columns(load):
    for row in [{"prompt": CHAT}, {"prompt": "a", "tests": [{"input": "b"}]}]:
        assert list(load("t.json", json.dumps(row, indent=1))) == [row]


BROKEN = [
    ("t.csv", "Title\n" + CSV + "How much?,1,000\n", "line 9: the row has 3 cells .* line 2"),
    ("t.csv", "prompt,answer,note\na,1,\nb,1,000,\n", "line 3: the row has 4 cells"),
    ("t.csv", CSV + "Total\n", "line 8: the row has 1 cell where"),
    ("t.csv", CSV + ",4\n", "line 8: the prompt is empty"),
    ("t.csv", CSV + '"open,4\nb,5\n', "line 8: a quoted cell is never closed"),
    ("t.csv", CSV + '"a" b,4\n', "line 8: a quoted cell has text after it"),
    ("t.csv", CSV.encode() + "é".encode()[:1], "is cut short, damaged or in an unknown encoding"),
    ("t.csv", bytes(range(32)), "is not a text file"),
    ("t.csv", "Prompt:,v2\n" + CSV, "line 2: .* could be the header, and so could line 1"),
    ("t.csv", "Prompt:,v2\nBy:,Ann\nid,prompt\n1,a\n", "line 3: .* could be the header"),
    ("t.csv", "Prompt:,v2\nquestion,answer\na,1\nb,2", "line 2: .* could be the header"),
    ("t.csv", "Prompt,v2\nquestion,answer\na,1\nb,2", "line 2: .* could be the header"),
    ("t.csv", "Prompt:,v2\nFrage,Antwort\na,1", "line 1: .* or a label and its value"),
    ("t.txt", "Prompt, then wait for me\nSay hi, please", "line 1: .* a header or a prompt"),
    ("t.txt", "prompt, answer\na, 1, 2", "line 2: the row has 3 cells"),
    ("t.csv", "Prompt,v2\nid,prompt\n1,a\n", "line 2: .* could be the header"),
    ("t.csv", CSV + "prompt,level\na,1\n", "line 8: .* could be the header"),
    ("t.tsv", 'prompt\tn\n"Open\t1\nb\t2\nc\t3\nA foot is 12"\t4\n', "line 2: .* 1 rows, .* 4"),
    ("t.tsv", 'prompt\n"Open\nb\nc\nA foot is 12"\n', "line 2: .* 1 rows, .* 4"),
    ("t.csv", "ask,kind\na,b\n\nc,prompt\nd,e\n", "has no header"),
    ("t.csv", "ask,to,kind\nc,output,prompt\nd,e,f\n", "has no header"),
    ("t.csv", "ask,to,kind,\nc,d,prompt,note\nd,e,f,\n", "has no header"),
    ("t.json", json.dumps({"prompt": "Be brief", "mine": [{"q": 1}, {"q": 2}]}), "could be one"),
    ("t.txt", "ask\tanswer\na\t1\n", "has no header"),
    ("t.txt", "ask,answer\na,1\n", "has no header"),
    ("t.csv", CSV + "[{'role': 'user',4\n", "line 8: the prompt starts like a chat"),
    ("t.csv", "prompt\n" + "[{'role': " + "[" * 99 + "]" * 99 + "}]", "line 2: .* 64 levels"),
    ("t.csv", 'prompt\n"' + ("a" * 99_999 + "\n") * 161, "line 2: the row is over 16,000,000"),
    ("t.csv", "prompt,a,a\nx,1,2\n", "line 1: two columns are named 'a'"),
    ("t.csv", "Title\nask;answer\nx;1\n", r"has no header .*\['ask', 'answer'\].*--prompt-column"),
    ("t.csv", "prompt,answer\n", "holds no prompts"),
    ("t.csv", b"PK\x03\x04", "is a zip or Excel file"),
    ("t.json", '[\n{"prompt": "a"},\n{"prompt":\n ""}]', r"line 3 \(row 1\): the prompt is empty"),
    ("t.json", '[\n{"prompt": "a"}\n{"prompt": "b"}]', "line 3: not valid JSON .Expecting ','"),
    ("t.json", '[{"prompt": "a",\n"answer": 007}]', "line 2: not valid JSON"),
    ("t.json", '[{"prompt": "a"},\n', "line 2: not valid JSON"),
    ("t.json", '[{"prompt": "a"}]\n[{"prompt": "b"}]', "line 2: .*Extra data"),
    ("t.json", '[\n{"prompt": "a", "prompt": "b"}]', "line 2: the key 'prompt' is given more"),
    ("t.json", json.dumps({"prompt": "Answer briefly", "data": ROWS}), "could be one row"),
    ("t.jsonl", json.dumps({"prompt": "Be brief", "mine": ROWS}), "could be one row"),
    ("t.json", json.dumps({"prompt": "Be brief", "data": [{"q": "a"}]}), "could be one row"),
    ("t.json", "\n" + "[" * 200_000, "line 2: .* 64 levels"),
    ("t.json", json.dumps({"train": ROWS, "test": ROWS}), r"has rows under each of \['train'"),
    ("t.json", "[]", "holds no prompts"),
    ("t.parquet", b"PAR1 cut", "is cut short"),
    ("t.parquet", [*ROWS, {"prompt": None}], "row 4: the prompt must be text"),
    ("t.parquet", [*ROWS, {"prompt": ""}], "row 4: the prompt is empty"),
    ("t.parquet", [*ROWS, {"prompt": "a" * 16_000_001}], "row 4: the row is over 16,000,000"),
    ("t.parquet", [*ROWS, {"prompt": '[{"role": "user"'}], "row 4: the prompt starts like a chat"),
    ("t.parquet", [{"prompt": CHAT}, {"prompt": []}], "row 1: the prompt is empty"),
    ("t.parquet", [{"prompt": CHAT}, {"prompt": [None]}], "row 1: message 1"),
    ("t.parquet", [{"prompt": CHAT}, {"prompt": [{"role": "user"}]}], "row 1: message 1"),
    ("t.parquet", [{"prompt": CHAT}, {"prompt": [CHAT[0] | {"role": "User"}]}], "row 1: .*'User'"),
    ("t.parquet", [{"prompt": "a", "image": v} for v in (None, b"x")], "row 1: .*is damaged"),
]


@pytest.mark.parametrize(("name", "content", "cause"), BROKEN, ids=range(len(BROKEN)))
def test_what_is_broken_is_placed_and_named(load, name, content, cause):
    limit = csv.field_size_limit()
    with pytest.raises(UserError, match=f"{name} {cause}") as error:
        load(name, content)
    assert len(str(error.value)) < 450
    assert csv.field_size_limit() == limit


def test_every_batch_of_a_table_is_checked_and_hashed(load, monkeypatch):
    monkeypatch.setattr(arrow, "_BATCH", 3)
    changed = [*ROWS[:3], {"prompt": "=1+1", "answer": "1.5"}]
    assert load("t.parquet", ROWS).fingerprint != load("t.parquet", changed).fingerprint
    assert load("t.csv", CSV).fingerprint != load("t.csv", table(changed)).fingerprint
    with pytest.raises(UserError, match="row 8: the prompt is empty"):
        load("t.parquet", [*ROWS, *ROWS, {"prompt": ""}])
    pairs = [{"chosen": f"{asked}b", "rejected": f"{asked}c"} for asked in ("[INST]a[/INST]", "")]
    with pytest.raises(UserError, match=r"row 1: .*share no turn"):
        load("t.parquet", pairs, None, "preferences")


@pytest.mark.parametrize("whole", [True, False])
def test_every_source_gives_the_same_chats_and_tools(tmp_path, whole):
    def calling(name, **arguments):
        call = {"type": "function", "function": {"name": name, "arguments": arguments}}
        reply = [{"role": "assistant", "content": None, "tool_calls": [call]}]
        properties = {key: {"type": "string", "enum": [str(v)]} for key, v in arguments.items()}
        tools = [{"name": name, "parameters": {"properties": properties, "required": [*arguments]}}]
        chat = {"messages": CHAT + reply} if whole else {"prompt": CHAT, "completion": reply}
        return chat | {"tools": tools}

    rows = [calling("f", a="x"), calling("g", b=["y", "z"])]
    dataset = datasets.Dataset.from_list(rows)
    with_json = datasets.Dataset.from_list(rows, on_mixed_types="use_json")
    dataset.to_json(tmp_path / "filled.jsonl")
    dataset.to_parquet(tmp_path / "a.parquet")
    with_json.to_parquet(tmp_path / "json.parquet")
    pd.DataFrame(rows).to_csv(tmp_path / "a.csv")
    (tmp_path / "a.json").write_text(json.dumps(rows))
    in_memory = [
        rows,
        dataset,
        with_json,
        dataset.to_list(),
        dataset.to_pandas(),
        pd.DataFrame(rows),
    ]
    for data in [*in_memory, *tmp_path.iterdir()]:
        assert list(load_prompts(data, None, "completions")) == rows


def test_tables_in_memory():
    dataset = datasets.Dataset.from_list(ROWS)
    for data in (dataset, dataset.with_format("numpy"), pd.DataFrame(ROWS), dataset.data.table):
        assert list(load_prompts(data)) == ROWS
    picked = load_prompts(dataset.select([3, 0]))
    assert list(picked) == [ROWS[3], ROWS[0]]
    assert picked.fingerprint == load_prompts(datasets.Dataset.from_list(list(picked))).fingerprint
    assert picked.fingerprint != load_prompts(dataset.select([0, 3])).fingerprint
    shouted = dataset.with_transform(lambda batch: {"prompt": [p.upper() for p in batch["prompt"]]})
    assert load_prompts(shouted)[1] == {"prompt": "#2 [X] 日本"}
    features = datasets.Features({"prompt": datasets.Value("string"), "photo": datasets.Image()})
    with pytest.raises(UserError, match="'photo' holds images"):
        load_prompts(datasets.Dataset.from_dict({"prompt": ["a"], "photo": [None]}, features))


def test_a_saved_data_set_and_its_splits(tmp_path):
    splits = {"train": ROWS[:3], "validation": ROWS[3:]}
    saved = datasets.DatasetDict({k: datasets.Dataset.from_list(v) for k, v in splits.items()})
    saved.save_to_disk(tmp_path)
    train = load_prompts(tmp_path)
    assert (list(train), train.source) == (ROWS[:3], f"{tmp_path}@train")
    held_out = load_eval_prompts(str(tmp_path))
    assert list(held_out) == list(load_prompts(held_out.source)) == ROWS[3:]
    assert load_eval_prompts(train) is load_eval_prompts(train.source) is None
    assert list(load_prompts(tmp_path / "train")) == ROWS[:3]
    assert load_eval_prompts(str(tmp_path / "train")) is None
    with pytest.raises(UserError, match=r"no split 'tset'.*@train, @validation"):
        load_prompts(f"{tmp_path}@tset")


def test_a_name_on_the_hub(tmp_path, monkeypatch):
    """A folder laid out as on the hub stands in for it."""
    card = "".join(
        f"- config_name: {subset}\n  data_files:\n"
        + "".join(f"  - split: {s}\n    path: {subset}-{s}.parquet\n" for s in ("train", "test"))
        for subset in ("main", "other")
    )
    (tmp_path / "README.md").write_text(f"---\nconfigs:\n{card}---\n")
    for name in ("main-train", "main-test", "other-train", "other-test"):
        pq.write_table(pa.table({"question": [name]}), tmp_path / f"{name}.parquet")
    folders, real = {"owner/sums": str(tmp_path)}, datasets.load_dataset
    monkeypatch.setattr(
        datasets,
        "load_dataset",
        lambda name, subset: real(folders[name], subset, cache_dir=str(tmp_path / "cache")),
    )
    config = TrainerConfig(prompt_column="question")
    train = load_prompts("owner/sums:other", config)
    assert (train[0]["prompt"], train.source) == ("other-train", "owner/sums:other@train")
    assert load_prompts("owner/sums:main@test", config)[0]["prompt"] == "main-test"
    assert load_eval_prompts("owner/sums:main", config)[0]["prompt"] == "main-test"
    with pytest.raises(UserError, match=r"\['main', 'other'\].*NAME:SUBSET"):
        load_prompts("owner/sums", config)
    with pytest.raises(UserError, match="cannot load owner/absent, which is no file here"):
        load_prompts("owner/absent")

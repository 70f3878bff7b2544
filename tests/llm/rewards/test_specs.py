import pickle
import sys

import pytest

from rl_engine.errors import UserError
from rl_engine.llm.rewards.scoring import Rewards
from rl_engine.llm.rewards.specs import load_reward


@pytest.fixture(autouse=True)
def write(tmp_path, monkeypatch):
    """Writes a file of a project that is the working directory, and forgets its modules after."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def write_file(name, source):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(source)

    yield write_file
    for name, module in list(sys.modules.items()):
        if str(vars(module).get("__file__") if module else "").startswith(str(tmp_path)):
            del sys.modules[name]


def test_a_file_imports_its_siblings_and_runs_once(write):
    write("my code/early.py", "VALUE = 3")
    write("my code/late.py", "VALUE = 4")
    write(
        "my code/judges.py",
        "from __future__ import annotations\n"
        "import dataclasses, early\n"
        "@dataclasses.dataclass\nclass Result:\n    value: int\n"
        "def first():\n    import late\n    return early.VALUE * late.VALUE\n"
        "def second(): ...\n"
        "if __name__ == '__main__': raise SystemExit\n",
    )
    first, second = (load_reward(f"my code/judges.py:{name}") for name in ("first", "second"))
    assert first() == 12
    assert first.__globals__ is second.__globals__
    assert pickle.loads(pickle.dumps(first)) is first  # as a process pool needs


def test_a_file_takes_no_other_modules_place(write):
    write("a/judges.py", "def f(): return 'a'")
    write("b/judges.py", "def f(): return 'b'")
    write("b/tabnanny.py", "def f(): return 'c'")
    results = [load_reward(f"{name}.py:f")() for name in ("a/judges", "b/judges", "b/tabnanny")]
    assert results == ["a", "b", "c"]
    assert hasattr(__import__("tabnanny"), "check")


def test_specs_work_from_any_directory(write, tmp_path, monkeypatch):
    write("project/__init__.py", "VALUE = 2")
    write("project/judges.py", "from . import VALUE\ndef f(): return VALUE")
    write("single.py", "class Judge:\n    def f(): return 1")
    given = ["single.py:Judge.f", "project.judges:f", "math:sqrt", "arithmetic", len]
    specs = Rewards(given).specs
    assert specs[2:] == ["math:sqrt", "arithmetic", None]
    monkeypatch.chdir("/")
    sys.path.remove(str(tmp_path))
    del sys.modules["project"], sys.modules["project.judges"]
    assert [load_reward(spec)() for spec in specs[:2]] == [1, 2]


@pytest.mark.parametrize(
    ("spec", "source", "cause"),
    [
        ("judges.py", "", r"must be file\.py:function.*arithmetic"),
        ("judges.py:", "", r"must be file\.py:function"),
        ("absent.py:f", "", "there is no file"),
        ("absent:f", "", "No module named 'absent'"),
        ("judges.py:f", "from os import getcwd\ndef g(): ...", "has no 'f'. It defines: g$"),
        ("judges.py:f", "f = 3", "not a function"),
        ("judges.py:f", "\ndef f(:", r"SyntaxError.*judges\.py, line 2"),
        ("judges.py:f", "\nimport absent", r"No module named 'absent'.*judges\.py line 2"),
        ("judges.py:f", "raise SystemExit(0)", "SystemExit"),
    ],
)
def test_mistakes(write, spec, source, cause):
    write("judges.py", source)
    with pytest.raises(UserError, match=cause):
        load_reward(spec)


def test_a_function_or_a_class_takes_arguments(write, tmp_path):
    write("a (1)/judges.py", "def f(score, n=0, s: str = '', x=0): return n, s, x")
    write("single.py", "class C:\n    def __init__(s, n): s.n = n\n    def __call__(s): return s.n")
    spec = Rewards("a (1)/judges.py:f(n=2.5, s=007, x='a:b, c')").specs[0]
    assert spec.startswith(str(tmp_path))
    assert load_reward(spec)(score=1) == (2.5, "007", "a:b, c")
    assert load_reward("single.py:C(3)")() == 3
    with pytest.raises(UserError, match=r"'m'\. Its arguments are: score, n, s, x"):
        load_reward("a (1)/judges.py:f(m=1)")


@pytest.mark.parametrize(
    ("spec", "reward"),
    [
        ("make(n=2)", 2),
        ("make(3)", 3),
        ("make(2, times=4)", 8),
        ("defaults()", 5),
        ("annotated", 6),
        ("loose(n=3)", 3),
        ("loose", 1),
        ("plain(n=7)", 7),
        ("by_keyword(n=9)", 9),
    ],
)
def test_a_factory_is_called_and_a_reward_is_not(spec, reward, write):
    write(
        "judges.py",
        "from typing import Callable\n"
        "def make(n, times=1): return lambda completions: [n * times]\n"
        "def defaults(n=5): return make(n)\n"
        "def annotated(**options) -> Callable: return make(6)\n"
        "def loose(n=1, **rest):\n    def reward(completions): return [n]\n    return reward\n"
        "def plain(completions=None, n=0): return [n]\n"
        "def by_keyword(n, **columns): return [n]\n",
    )
    assert load_reward(f"judges.py:{spec}")(completions=["a"]) == [reward]


def test_trls_factory():
    reward = load_reward("trl.rewards:get_repetition_penalty_reward(ngram_size=3)")
    # Five of the six trigrams repeat the first.
    assert reward(completion_ids=[[1] * 8, [1, 2, 3, 4]]) == pytest.approx([-5 / 6, 0])


@pytest.mark.parametrize("spec", ["rules.py:f", "rules:f"])
def test_a_helper_is_that_of_this_folder_as_it_is_now(spec, write, tmp_path, monkeypatch):
    for folder, value in (("a", 1), ("b", 20), ("b", 300)):
        write(f"{folder}/rules.py", "from values import VALUE\ndef f(): return VALUE")
        write(f"{folder}/values.py", f"VALUE = {value}")
        monkeypatch.chdir(tmp_path / folder)
        assert load_reward(spec)() == value

"""Runs the code in a page of the manual, with a tiny model in place of the one that it names."""

import re
import shlex
from pathlib import Path

from rl_engine import cli

DOCS = Path(__file__).parents[2] / "docs"
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_BLOCK = re.compile(r'^```(\w+)(?: title="(.+?)")?\n(.*?)^```', re.S | re.M)


def run_in_process(program, *arguments):
    assert (program, cli.main(list(arguments))) == ("rl-engine", 0)


def follow(page, folder, monkeypatch, run=run_in_process):
    """Run a page's code blocks in `folder`, and return the names that the Python blocks defined.

    A block with a title is written to that file. `run` is called with the words of each command.
    """
    monkeypatch.chdir(folder)
    monkeypatch.syspath_prepend(folder)
    text, names = (DOCS / page).read_text(), {}
    if MODEL in text:
        from tests.llm import tiny

        text = text.replace(MODEL, tiny.save(folder / "tiny"))
    for language, title, code in _BLOCK.findall(text):
        if title:
            (folder / title).write_text(code)
        elif language == "python":
            exec(compile(code, page, "exec"), names)
        else:
            for line in code.replace("\\\n", "").splitlines():
                run(*shlex.split(line, comments=True))
    return names

import io
import os
import sys
from types import SimpleNamespace

from rl_engine.runs import Progress, printable, progress

HOSTILE = "[bold]a[/nope] :smile: \x1b]0;title\x07\nb"
SHOWN = r"[bold]a[/nope] :smile: \x1b]0;title\x07\nb"


def test_printable():
    assert printable("é日本\n\t") == "é日本\n\t"
    assert printable("\x1b[2J\r\x9b\u202e\ud800") == r"\x1b[2J\r\x9b\u202e\ud800"
    assert printable("a\nb", one_line=True) == r"a\nb"


def test_printable_on_an_ascii_stream(monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "ascii"))
    assert printable("é") == r"\xe9"


def test_piped_output_is_plain_lines(capsys, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    clock = SimpleNamespace(monotonic=lambda: 100)
    monkeypatch.setattr(progress, "time", clock)
    with Progress(10, start=4) as display:
        clock.monotonic = lambda: 130
        display.update({"step": 5, "reward": 0.35, "tokens_per_second": 1234.5}, HOSTILE)
        display.note("saved \x1b")
        clock.monotonic = lambda: 3825
        display.update({"step": 10, "reward": float("nan"), "loss": None})
    assert capsys.readouterr().out.splitlines() == [
        f"step 5/10  reward 0.350  tokens/s 1,234  2:30 left  | {SHOWN}",
        r"saved \x1b",
        "step 10/10  reward nan  took 1:02:05",
    ]


def test_a_terminal_gets_a_live_display(monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setattr(sys, "stdout", terminal := Terminal())
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "100")
    with Progress(4) as display:
        display.update({"step": 1, "reward": 0.1})
        display.update({"step": 2, "reward": float("nan")})
        display.update({"step": 3, "reward": 0.35, "tokens_per_second": 80}, HOSTILE)
        display.note("[/red]")
    screen = terminal.getvalue()
    for text in ("step 3/4", "reward 0.350", "tokens/s 80", " left", "▁█", SHOWN, "[/red]"):
        assert text in screen
    assert "\x1b]" not in screen
    assert screen.rindex("\x1b[?25h") > screen.rindex("\x1b[?25l")  # the cursor is back


def test_a_closed_pipe_does_not_end_the_run(monkeypatch):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w") as pipe:
        monkeypatch.setattr(sys, "stdout", pipe)
        with Progress(2) as display:
            display.update({"step": 1})
        assert os.path.samestat(os.fstat(writer), os.stat(os.devnull))

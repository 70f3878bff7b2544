"""The `rl-engine` command. Each subcommand is a module with `main(argv) -> exit code`."""

import gc
import os
import sys
import warnings
from collections.abc import Sequence
from importlib import import_module

from rl_engine import secrets
from rl_engine.cli.flags import choose
from rl_engine.errors import UserError
from rl_engine.runs import printable
from rl_engine.secrets import conceal_store_urls
from rl_engine.version import __version__

__all__ = ["main"]

_COMMANDS = {
    "train": "Start a run.",
    "resume": "Continue a run from its newest checkpoint.",
    "eval": "Score a run's latest weights, in its env or on held-out data.",
    "record": "Write episodes of a run's policy as a Minari dataset.",
    "export": "Write an env's policy as ONNX, or a language model with its adapter merged in.",
    "sample": "Step envs, or score weights, for a trainer that was given --store.",
    "store": "Watch, pause, resume or stop a run in a database, or fetch its best weights.",
    "serve": "Start a vLLM server for --rollout vllm-server.",
    "plot": "Draw the curves of one run or several to a PNG.",
    "doctor": "Show what was built, what each op will use, and how to get what is missing.",
    "verify": "Check each back end's kernels on this machine, and time them.",
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command. A user's mistake gives 2, and a signal 128 plus its number."""
    arguments = conceal_store_urls(list(sys.argv[1:] if argv is None else argv))
    starred = list(map(secrets.starred, arguments))
    if argv is None:  # Trackers record the command line.
        sys.argv[1:] = starred
    if arguments == ["--version"]:
        print(f"rl-engine {__version__}")
        return 0
    format_warning, warnings.formatwarning = warnings.formatwarning, _format_warning
    try:
        command = choose("rl-engine", "command", _COMMANDS, arguments)
        return import_module(f"{__name__}.{command}").main(arguments[1:])
    except UserError as error:
        if os.environ.get("RL_ENGINE_TRACEBACK") == "1":
            raise
        print(f"error: {printable(str(error))}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        return 130
    except BrokenPipeError:  # as in `| head`; without this, the flush at exit fails again
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except SystemExit as stop:  # how the parsers end `--help` and a bad flag
        if not isinstance(stop.code, int):
            raise
        return stop.code
    finally:
        warnings.formatwarning = format_warning
        if argv is None:
            _hasten_exit()


def _hasten_exit() -> None:
    """Spare the process a search of all of torch for garbage as it ends.

    Libraries bound with nanobind, such as Triton, need that search, or they print a list of leaks.
    """
    if any(kind.__module__ == "nanobind" for kind in type.__subclasses__(type)):
        gc.unfreeze()
    else:
        gc.freeze()


def _format_warning(
    message: Warning | str, category: type[Warning], filename: str, lineno: int, line: object = None
) -> str:
    return f"warning: {printable(str(message))}\n"

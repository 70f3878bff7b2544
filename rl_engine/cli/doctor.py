"""`rl-engine doctor`: what was built, what each op will use, and how to get what is missing."""

import argparse
import importlib.metadata
import platform
import warnings
from collections.abc import Iterator

import rl_engine

_EXTRAS = {"llm": ("transformers", "language models")}


def main(argv: list[str]) -> int:
    argparse.ArgumentParser(prog="rl-engine doctor", description=__doc__).parse_args(argv)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "rl_engine is using")  # The report says it already.
        for section in (_machine, _build, _choices, _extras):
            print("\n".join(section()), end="\n\n")
    return 0


def _machine() -> Iterator[str]:
    import torch

    yield f"rl-engine {rl_engine.__version__}"
    yield f"  Python {platform.python_version()}, torch {torch.__version__}"
    yield f"  CPU: {platform.machine()}, {torch.get_num_threads()} threads"
    names = [torch.cuda.get_device_name(i) for i in range(torch.cuda.device_count())]
    yield f"  GPU: {', '.join(names) or 'none visible to torch'}"


def _build() -> Iterator[str]:
    from rl_engine.backends import _extension

    yield "Compiled kernels"
    if (module := _extension.module) is None:
        yield f"  missing: {_extension.failure}"
        yield f"  {_extension.remedy()}"
    else:
        yield f"  built with compiler {module.compiler()}: {module.__file__}"
        available = ", ".join(module.available_isas())
        yield f"  CPU: using {module.isa()} (this machine runs {available})"


def _choices() -> Iterator[str]:
    import torch

    from rl_engine import backends, ops, verify

    for device in ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]:
        yield f"Back ends for float32 on {device}"
        for op in verify.TABLES:
            case = next(case for case in verify.cases(op) if case.dtype == torch.float32)
            try:
                choice = backends.explain(getattr(ops, op), **case.inputs(device))
            except (backends.BackendError, ValueError) as error:
                yield f"  {op:<24}fails: {error}"
                continue
            why = "; ".join(f"not {name}: {reason}" for name, reason in choice.rejected.items())
            yield f"  {op:<24}{choice.backend:<8}{why or 'its first choice'}"


def _extras() -> Iterator[str]:
    yield "Optional features"
    for extra, (package, purpose) in _EXTRAS.items():
        try:
            yield f"  {purpose}: {package} {importlib.metadata.version(package)}"
        except importlib.metadata.PackageNotFoundError:
            command = f"pip install --no-build-isolation -e '.[{extra}]'"
            yield f"  {purpose}: missing; in the checkout, run {command}"

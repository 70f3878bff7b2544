"""`rl-engine doctor`: what was built, what each op will use, and how to get what is missing."""

import argparse
import importlib.metadata
import platform
import warnings
from collections.abc import Iterator

import rl_engine
from rl_engine.errors import install_command

_EXTRAS = {
    "llm": ("transformers", "language models"),
    "vllm": ("vllm", "rollouts in vLLM"),
    "multi-agent": ("pettingzoo", "several agents"),
    "offline": ("minari", "recorded episodes"),
    "ray": ("ray", "collectors on Ray"),
    "redis": ("redis", "samplers through Redis"),
    "mongo": ("pymongo", "samplers through MongoDB"),
    "onnx": ("onnxscript", "exporting a policy"),
    "render": ("pygame-ce", "films of Gymnasium's classic envs"),
}


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="rl-engine doctor", description=__doc__)
    parser.add_argument("--recheck", action="store_true", help="repeat the GPU kernels' self-check")
    if parser.parse_args(argv).recheck:
        _forget_verdicts()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "rl_engine (is using|WILL NOT)")  # The report says it.
        for section in (_machine, _build, _libraries, _choices, _self_check, _extras):
            print("\n".join(section()), end="\n\n")
    return 0


def _forget_verdicts() -> None:
    import torch

    from rl_engine.backends import verdicts

    for index in range(torch.cuda.device_count() if torch.cuda.is_available() else 0):
        verdicts.forget(torch.device("cuda", index))


def _machine() -> Iterator[str]:
    import torch

    yield f"rl-engine {rl_engine.version.__version__}"
    yield f"  Python {platform.python_version()}, torch {torch.__version__}"
    yield f"  CPU: {platform.machine()}, {torch.get_num_threads()} threads"
    if torch.cuda.device_count() and not torch.cuda.is_available():
        yield "  GPU: present, but torch cannot start it; is the driver too old for this torch?"
        return
    names = [torch.cuda.get_device_name(i) for i in range(torch.cuda.device_count())]
    yield f"  GPU: {', '.join(names) or 'none visible to torch'}"


def _build() -> Iterator[str]:
    import torch

    from rl_engine.backends import extension

    yield "Compiled kernels"
    if (module := extension.module) is None:
        yield f"  missing: {extension.failure}"
        yield f"  {extension.remedy()}"
    else:
        yield f"  built with compiler {module.compiler()}: {module.__file__}"
        available = ", ".join(module.available_isas())
        yield f"  CPU: using {module.isa()} (this machine runs {available})"
        if module.gpu():
            yield f"  GPU: built for {module.gpu()}"
        elif torch.version.hip or torch.version.cuda:
            compiler = "ROCm's hipcc" if torch.version.hip else f"nvcc {torch.version.cuda}"
            yield f"  GPU: not built; with {compiler} installed, run {extension.BUILD_COMMAND}"
        else:
            yield "  GPU: not built; install a CUDA or ROCm build of torch, then build again"


def _libraries() -> Iterator[str]:
    from rl_engine.backends import support, verdicts

    yield "GPU libraries"
    missing = "missing; it comes with the GPU builds of torch for Linux, or: pip install triton"
    yield f"  Triton: {verdicts.triton_version() or missing}"
    if verdicts.triton_version() and (failure := support.triton_launcher_failure()):
        yield f"    It {failure}"
    if failure := support.flash_attn_failure():
        yield f"  flash-attn: {failure}"
        yield "    With a GPU build of torch, run: pip install --no-build-isolation 'flash-attn<3'"
    else:
        yield f"  flash-attn: {verdicts.version('flash-attn')}"
    if failure := support.fla_failure():
        yield f"  flash-linear-attention: {failure}"
        yield "    For hybrid models on a GPU, run: pip install 'flash-linear-attention>=0.6'"
    else:
        yield f"  flash-linear-attention: {verdicts.version('fla-core')}"


def _choices() -> Iterator[str]:
    import torch

    from rl_engine import backends, ops, verify
    from rl_engine.backends import support

    for device in ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]:
        dtype = torch.float32 if device == "cpu" else torch.bfloat16
        yield f"Back ends for {str(dtype).removeprefix('torch.')} on {device}"
        for op in verify.TABLES:
            case = next(case for case in verify.cases(op) if case.dtype == dtype)
            try:
                choice = backends.explain(getattr(ops, op), **case.inputs(device))
            except (backends.BackendError, ValueError) as error:
                yield f"  {op:<24}fails: {error}"
                continue
            rejected = {n: why for n, why in choice.rejected.items() if why != support.NEEDS_GPU}
            why = "; ".join(f"not {name}: {reason}" for name, reason in rejected.items())
            yield f"  {op:<24}{choice.backend:<12}{why}".rstrip()


def _self_check() -> Iterator[str]:
    import torch

    from rl_engine.backends import verdicts

    yield "Self-check of the GPU kernels that have been selected here"
    if not torch.cuda.is_available():
        yield "  none: there is no GPU"
        return
    device = torch.device("cuda", torch.cuda.current_device())
    yield f"  kept in {verdicts.path(device)}"
    for kernel, fault in verdicts.read(device).items():
        yield f"  {kernel:<44}{f'FAILED: {fault}' if fault else 'passed'}"


def _extras() -> Iterator[str]:
    yield "Optional features"
    for extra, (package, purpose) in _EXTRAS.items():
        try:
            yield f"  {purpose}: {package} {importlib.metadata.version(package)}"
        except importlib.metadata.PackageNotFoundError:
            yield f"  {purpose}: missing; run {install_command(extra)}"

"""Compares a GPU kernel with the PyTorch path the first time that it is selected."""

import warnings
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

from rl_engine.backends import verdicts

Kernel = tuple[str, str, torch.device, torch.dtype]
"""The op, the back end, and the tensors' device and dtype."""

trials: dict[str, Callable[[str, str, torch.device, torch.dtype], dict[str, Tensor]]] = {}
"""By op, a function that runs a kernel on a small input. `ops/trials.py` fills this in."""

faults: dict[Kernel, str] = {}
"""The kernels that this process has checked: each kernel's fault, or "" for none."""

_ATTEMPTS = 3
_inconclusive: Counter[Kernel] = Counter()
_TRACERS = torch._C._TorchDispatchModeKey.FAKE, torch._C._TorchDispatchModeKey.PROXY


class _Inconclusive(Exception):
    """The check could not finish, through no fault of the kernel."""


def fault(kernel: Kernel, tracing: bool) -> str:
    """Why a kernel must not be used, or "" if it may be. The first call checks the kernel.

    Where no check may run, as in a trace, the kernel is trusted for this call.
    """
    if (found := faults.get(kernel)) is not None:
        return found
    op, backend, device, dtype = kernel
    name = f"{op} {backend} {str(dtype).removeprefix('torch.')}"
    if (found := verdicts.read(device).get(name)) is None:
        if tracing or _must_not_run():
            return ""
        try:
            # A new thread has none of the caller's grad mode, autocast, hooks or records.
            with ThreadPoolExecutor(1) as thread:
                found = thread.submit(_examine, kernel).result()
        except _Inconclusive as cause:
            _inconclusive[kernel] += 1
            reason = f"could not be checked ({cause})"
            if _inconclusive[kernel] == _ATTEMPTS:
                faults[kernel] = reason
                _warn(
                    f"could not check its {backend} kernel for {op}, and will not use it: {cause}"
                )
            return reason
        verdicts.write(device, name, found)
    faults[kernel] = found and f"failed its self-check ({found})"
    if found:
        _warn(
            f"WILL NOT USE its {backend} kernel for {op} in {dtype} on {device}: it "
            f"{faults[kernel]}. `rl-engine verify --op {op} --backend {backend}` examines it, and "
            "`rl-engine doctor --recheck` repeats the check."
        )
    return faults[kernel]


def known(kernel: Kernel) -> str:
    return faults.get(kernel, "")


def _warn(message: str) -> None:
    warnings.warn(f"rl_engine {message}", RuntimeWarning, stacklevel=2)


def _must_not_run() -> bool:
    return (
        torch.jit.is_tracing()
        or any(torch._C._get_dispatch_mode(key) is not None for key in _TRACERS)
        or torch.cuda.is_current_stream_capturing()
        or torch.cuda.get_sync_debug_mode() != 0  # The check waits for the device.
    )


def _examine(kernel: Kernel) -> str:
    op, _, device, dtype = kernel
    # The caller may be autograd's thread for this device, which is waiting for us.
    with torch.cuda.device(device), torch.autograd.set_multithreading_enabled(False):
        try:
            want = trials[op](op, "torch", device, dtype)
        except Exception as error:
            raise _Inconclusive(summary(error)) from error
        try:
            got = trials[op](*kernel)
        except Exception as error:
            if _transient(error):
                raise _Inconclusive(summary(error)) from error
            return summary(error)
    tolerance = 0.03 if dtype.itemsize == 2 else 0.003  # of the largest value; this allows TF32
    return "; ".join(filter(None, (_differs(x, got.get(x), want[x], tolerance) for x in want)))


def _differs(name: str, got: Tensor | None, want: Tensor, tolerance: float) -> str | None:
    if got is None or (got.shape, got.dtype) != (want.shape, want.dtype):
        return f"{name} is missing, or has the wrong shape or dtype"
    off, size = (float(x.abs().max()) for x in (got.double() - want.double(), want))
    if off <= tolerance * size * want.is_floating_point():
        return None
    return f"{name} is {off:.3g} away from PyTorch's, whose values reach {size:.3g}"


def _transient(error: Exception) -> bool:
    if isinstance(error, (torch.OutOfMemoryError, MemoryError, OSError)):
        return True
    return "out of memory" in str(error) or "ALLOC_FAILED" in str(error)


def summary(error: BaseException) -> str:
    """An exception as one short line. It keeps both ends: compilers put the cause last, CUDA
    first."""
    text = " ".join(f"{type(error).__name__}: {error}".split())
    return text if len(text) <= 400 else f"{text[:200]} ... {text[-200:]}"

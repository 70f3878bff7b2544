"""Argument checks. Each error names the argument and what it got."""

import math
from collections.abc import Sequence
from numbers import Integral, Real

import torch
from torch import Tensor

FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)


def readable(x: Tensor) -> bool:
    """Whether looking at the values of `x` neither stalls a device nor breaks a trace."""
    return x.is_cpu and not torch.compiler.is_compiling() and not _under_vmap()


def _under_vmap() -> bool:
    transforms = torch._C._functorch.get_interpreter_stack()
    return bool(transforms) and any(t.key().name == "Vmap" for t in transforms)


def result_dtype(*tensors: Tensor | None) -> torch.dtype:
    for x in tensors:
        if x is not None and x.dtype == torch.float64:
            return torch.float64
    return torch.float32


def kernel_dtype(x: Tensor, *others: Tensor | None) -> torch.dtype:
    """The dtype that selects a back end: that of `x`, or float64 if any of the tensors has it."""
    return torch.float64 if result_dtype(*others) == torch.float64 else x.dtype


def tensor(
    name: str, x: object, shape: Sequence[int] | None = None, device: torch.device | None = None
) -> None:
    if not isinstance(x, Tensor):
        raise TypeError(f"{name} must be a tensor; got {type(x).__name__}")
    if x.layout != torch.strided:
        raise TypeError(f"{name} must be a dense tensor; got {x.layout}")
    if shape is not None and x.shape != shape:
        raise ValueError(f"{name} must have shape {list(shape)}; got {list(x.shape)}")
    if device is not None and x.device != device:
        raise ValueError(f"{name} must be on the device of the others, {device}; got {x.device}")


def floating(
    name: str, x: Tensor, shape: Sequence[int] | None = None, device: torch.device | None = None
) -> None:
    tensor(name, x, shape, device)
    if x.dtype not in FLOATS:
        raise TypeError(f"{name} must be float32, bfloat16, float16 or float64; got {x.dtype}")


def like(name: str, x: Tensor, other: str, dtype: torch.dtype) -> None:
    if x.dtype != dtype:
        raise TypeError(f"{name} must have the dtype of {other}, {dtype}; got {x.dtype}")


def logits(x: Tensor) -> None:
    floating("logits", x)
    if x.ndim == 0 or x.shape[-1] == 0:
        raise ValueError(f"logits must have shape [..., V] with V >= 1; got {list(x.shape)}")


def flags(
    name: str,
    x: Tensor | None,
    shape: Sequence[int],
    device: torch.device,
    mask: Tensor | None = None,
) -> Tensor | None:
    """Checks `x` and returns it as bool. Its values must be 0 or 1 where `mask` is true."""
    if x is None:
        return None
    tensor(name, x, shape, device)
    if x.dtype == torch.bool:
        return x
    raised = x != 0
    if readable(x):
        wrong = raised & (x != 1) if mask is None else raised & (x != 1) & mask
        if wrong.any():
            raise ValueError(f"{name} must be bool or hold 0 and 1; got {x[wrong][0].item()}")
    return raised


def tokens(
    x: Tensor, shape: Sequence[int], device: torch.device, vocab: int, mask: Tensor | None
) -> Tensor:
    """Checks token ids and returns them as contiguous int64."""
    tensor("tokens", x, shape, device)
    if x.dtype not in INTEGERS:
        raise TypeError(f"tokens must have an integer dtype; got {x.dtype}")
    x = x.long().contiguous()
    if readable(x) and x.numel():
        low, high = torch.aminmax(x if mask is None else x * mask)
        if int(low) < 0 or int(high) >= vocab:
            got = int(low) if low < 0 else int(high)
            raise ValueError(f"tokens must lie in [0, {vocab}) where unmasked; got {got}")
    return x


def host_integers(name: str, x: Tensor) -> Tensor:
    tensor(name, x)
    if x.dtype not in INTEGERS:
        raise TypeError(f"{name} must have an integer dtype; got {x.dtype}")
    if not x.is_cpu:
        raise ValueError(f"{name} must be on the host (device cpu); got {x.device}")
    if x.ndim != 1:
        raise ValueError(f"{name} must have one dimension; got shape {list(x.shape)}")
    return x.long().contiguous()


def offsets(x: Tensor, total: int) -> Tensor:
    """Checks that row boundaries rise from 0 to `total`, and returns them as contiguous int64."""
    x = host_integers("offsets", x)
    if x.shape[0] == 0:
        raise ValueError("offsets must start with 0; got an empty tensor")
    if readable(x):
        first, last = int(x[0]), int(x[-1])
        if first != 0 or last != total:
            raise ValueError(f"offsets must run from 0 to {total}; got {first} to {last}")
        falls = x[1:] < x[:-1]
        if falls.any():
            at = int(falls.nonzero()[0])
            raise ValueError(
                f"offsets must not decrease; got {int(x[at])} then {int(x[at + 1])} at index {at}"
            )
        return x
    sound = (x[0] == 0) & (x[-1] == total) & (x[1:] >= x[:-1]).all()
    torch._assert_async(sound, "offsets must rise from 0 to the number of tokens")
    # A compiler may run the assertion late, so what reads the offsets gets harmless ones.
    return x.where(sound, torch.arange(x.shape[0], device="cpu").sign() * total)


def number(
    name: str,
    x: float,
    low: float = -math.inf,
    high: float = math.inf,
    *,
    above: bool = False,
    finite: bool = True,
) -> float:
    """Checks that `x` lies in [low, high], or in (low, high] with `above`. Returns a float."""
    if isinstance(x, bool) or not isinstance(x, (float, int, Real)):
        raise TypeError(f"{name} must be a number; got {type(x).__name__}")
    if not (low < x if above else low <= x) or not x <= high or (finite and abs(x) == math.inf):
        opening = "(" if above or low == -math.inf else "["
        closing = ")" if finite and high == math.inf else "]"
        raise ValueError(f"{name} must lie in {opening}{low:g}, {high:g}{closing}; got {x}")
    return float(x)


def integer(name: str, x: int, low: int, high: float = math.inf) -> int:
    if isinstance(x, bool) or not isinstance(x, (int, Integral)):
        raise TypeError(f"{name} must be an integer; got {type(x).__name__}")
    if not low <= x <= high:
        bounds = f"be at least {low}" if high == math.inf else f"lie in [{low}, {high}]"
        raise ValueError(f"{name} must {bounds}; got {x}")
    return int(x)


def one_of(name: str, x: str, choices: tuple[str, ...]) -> None:
    if x not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}; got {x!r}")

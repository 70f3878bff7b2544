"""The dtypes that a model's weights are held in: as stored if frozen, and fp32 if trained."""

import copy
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from transformers import core_model_loading

from rl_engine.runs.memory import page_out

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
PRECISIONS = {dtype: name for name, dtype in DTYPES.items()}
HALF = (torch.bfloat16, torch.float16)
NF4_BLOCK, SCALE_BLOCK = 64, 256
"""How many 4-bit weights share a scale, and how many of those 8-bit scales share an fp32 one."""

_SLAB_ELEMENTS = 1 << 22
_PAGED_OUT_BYTES = 1 << 18


@contextmanager
def as_stored(target: torch.device) -> Iterator[None]:
    """Make `from_pretrained` leave each 16-bit tensor as it is, and so mapped from its file.

    transformers has only one dtype for a whole model. It would round a checkpoint's few fp32
    tensors to it, and also the constants that a model computes as it is built.

    A file stays mapped while any of its tensors is in use. So for a model that is to stay on the
    CPU, the pages of a tensor that has been widened, stacked or quantised are given back.
    """
    read = core_model_loading._materialize_copy

    def read_as_stored(tensor: Any, device: Any = None, dtype: Any = None) -> Tensor:
        whole = read(tensor)
        if target.type == "cpu" and whole.nbytes >= _PAGED_OUT_BYTES:
            finalizer = weakref.finalize(
                whole.untyped_storage(), page_out, whole.data_ptr(), whole.nbytes
            )
            finalizer.atexit = False
        return read(
            whole, device, None if whole.dtype in HALF and dtype == torch.float32 else dtype
        )

    with mock.patch.object(core_model_loading, "_materialize_copy", read_as_stored):
        yield


@contextmanager
def stacking_on(device: torch.device) -> Iterator[None]:
    """Make `from_pretrained` move each stack of experts to `device` as soon as it is made.

    Unlike other weights, the stacks are not mapped from the files, so they would fill the heap.
    """
    put = core_model_loading.set_param_for_module

    def put_on_device(model: Any, name: str, value: Tensor, *args: Any, **kwargs: Any) -> Any:
        stacked = ".experts." in name and value.ndim == 3
        return put(model, name, value.to(device) if stacked else value, *args, **kwargs)

    with mock.patch.object(core_model_loading, "set_param_for_module", put_on_device):
        yield


def widen(tensors: Iterable[Tensor]) -> None:
    """Make these weights or buffers fp32, one at a time. Integers and 8-bit floats stay."""
    for tensor in tensors:
        if tensor.dtype in (*HALF, torch.float64):
            tensor.grad, tensor.data = None, tensor.data.float()


def is_quantized(layer: Any) -> bool:
    """Return whether this is one of the layers in `quantized_layers`, without importing those."""
    return hasattr(type(layer), "dequantized")


def count(weight: Any) -> int:
    """Return a parameter's number of weights, which bitsandbytes may have packed two to a byte."""
    return (getattr(weight, "quant_state", None) or weight).shape.numel()


def alias(parameter: nn.Parameter) -> nn.Parameter:
    """Return a new parameter on the same memory. Moving or casting it leaves the other alone."""
    if not type(parameter).__module__.startswith("bitsandbytes"):
        return nn.Parameter(parameter.detach(), parameter.requires_grad)
    new: Any = Tensor._make_subclass(type(parameter), parameter.data, parameter.requires_grad)
    vars(new).update(vars(parameter))
    if getattr(new, "quant_state", None) is not None:
        new.quant_state = copy.copy(new.quant_state)
        new.quant_state.state2 = copy.copy(new.quant_state.state2)
    return new


def row_sums(weight: Tensor) -> Tensor:
    """Sum the bits of each row as it would be in fp32, so that the dtype in memory does not matter.

    Integer sums wrap around alike on every device, and run at the speed of memory.
    """
    rows = torch.atleast_2d(weight).flatten(0, -2)
    slabs = rows.split(max(_SLAB_ELEMENTS // max(rows.shape[1], 1), 1))
    return torch.cat([slab.float().view(torch.int32).sum(-1, dtype=torch.int32) for slab in slabs])


def byte_sums(tensor: Tensor) -> bytes:
    """Return a checksum for each KiB of a tensor's memory, and then the bytes that are left."""
    data = tensor.reshape(-1).view(torch.uint8)
    whole = len(data) // 1024 * 1024
    # A tensor that is mapped from a file may not be aligned for int32, and a copy is.
    slabs = (slab.clone().view(torch.int32) for slab in data[:whole].split(_SLAB_ELEMENTS))
    sums = [slab.view(-1, 256).sum(-1, dtype=torch.int32).view(torch.uint8) for slab in slabs]
    return torch.cat([*sums, data[whole:]]).cpu().numpy().tobytes()

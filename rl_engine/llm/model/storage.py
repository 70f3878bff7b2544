"""The dtypes that a model's weights are held in: as stored if frozen, and fp32 if trained."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from transformers import core_model_loading

HALF = (torch.bfloat16, torch.float16)


@contextmanager
def as_stored() -> Iterator[None]:
    """Make `from_pretrained` leave each 16-bit tensor as it is, and so mapped from its file.

    transformers has only one dtype for a whole model. It would round a checkpoint's few fp32
    tensors to it, and also the constants that a model computes as it is built.
    """
    read = core_model_loading._materialize_copy

    def read_as_stored(tensor: Any, device: Any = None, dtype: Any = None) -> Tensor:
        whole = read(tensor)
        return read(
            whole, device, None if whole.dtype in HALF and dtype == torch.float32 else dtype
        )

    with mock.patch.object(core_model_loading, "_materialize_copy", read_as_stored):
        yield


def widen(tensors: Iterable[Tensor]) -> None:
    """Make these weights or buffers fp32, one at a time. Integers and 8-bit floats stay."""
    for tensor in tensors:
        if tensor.dtype in (*HALF, torch.float64):
            tensor.grad, tensor.data = None, tensor.data.float()

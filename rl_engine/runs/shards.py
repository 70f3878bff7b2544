"""Saves and loads a checkpoint's sharded tensors through torch.distributed.checkpoint.

That library's default storage and its collectives both use pickle. To avoid it, the files are
safetensors whose headers say which rows they hold, and each rank saves and loads by itself.
"""

import dataclasses
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch.distributed.checkpoint as dcp
from torch import Tensor


class _ShardWriter(dcp.HuggingFaceStorageWriter):
    def __init__(self, folder: Path, files: dict[str, int], rank: int) -> None:
        super().__init__(str(folder), fqn_to_index_mapping=files, save_distributed=True)
        self._own_rank = rank

    def prepare_global_plan(self, plans: list[Any]) -> list[Any]:
        """Plan this rank's files. They are named after the plan's place in the list."""
        (plan,) = plans
        items = [item for item in plan.items if item.tensor_data.chunk.sizes.numel()]
        own = dataclasses.replace(plan, items=items)
        return super().prepare_global_plan([own] * (self._own_rank + 1))[-1:]


def write(folder: Path, files: Sequence[Mapping[str, Tensor]], rank: int) -> None:
    """Write this rank's rows, one file for each mapping. Each file is assembled in memory."""
    numbers = {name: number for number, file in enumerate(files, 1) for name in file}
    tensors = {name: tensor for file in files for name, tensor in file.items()}
    with _single_rank():
        dcp.save(tensors, storage_writer=_ShardWriter(folder, numbers, rank), no_dist=True)


def fill(folder: Path, tensors: dict[str, Tensor]) -> None:
    """Read into whole or sharded tensors, however the rows were divided when they were saved."""
    with _single_rank():
        dcp.load(tensors, storage_reader=dcp.HuggingFaceStorageReader(str(folder)), no_dist=True)


@contextmanager
def _single_rank() -> Iterator[None]:
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")
            warnings.filterwarnings("ignore", "Detected an existing checkpoint")
            yield
    except dcp.CheckpointException as failures:  # a BaseException, which would hide a full disk
        ((error, _),) = failures.failures.values()
        raise error from None

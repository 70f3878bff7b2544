"""CUDA graphs: the captured operators run again at the captured addresses."""

import weakref
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from tests.gpu.standin.state import block_of, is_marked, storage_of, tensors_in


class Graph:
    """Like a real graph it keeps no tensor alive, so a stale or freed address shows."""

    def __init__(self):
        self._launches, self._pool, self._count = [], None, None
        self._allocations = weakref.WeakKeyDictionary()

    @contextmanager
    def capturing(self, pool, launches):
        with launches.diverted() as names:
            self._pool, self._count = pool, partial(launches.add, names)
            yield

    def pool(self):
        return self._pool

    def record(self, kernel, args, kwargs, result):
        with torch._C.DisableTorchFunction():
            launch = args, kwargs, tensors_in([result])
            self._launches.append((kernel, _mapped(self._address_of, Tensor, launch)))

    def replay(self):
        self._count()
        with (
            _disable_current_modes(),
            torch._C.DisableTorchFunction(),
            torch._C._DisableAutocast(),
            torch.no_grad(),
        ):
            for kernel, launch in self._launches:
                args, kwargs, outputs = _mapped(_Address.tensor, _Address, launch)
                results = tensors_in([kernel(*args, **kwargs)])
                for output, result in zip(outputs, results, strict=True):
                    output.copy_(result)

    def _address_of(self, tensor):
        if not is_marked(tensor):
            return tensor
        block = block_of(tensor)
        if block not in self._allocations:
            self._allocations[block] = _Allocation(storage_of(tensor), block.pool is self._pool)
        return _Address(self._allocations[block], tensor)


class _Allocation:
    def __init__(self, storage, in_pool):
        self._storage, self._nbytes = weakref.ref(storage), storage.nbytes()
        self._in_pool, self._scratch = in_pool, None

    def storage(self):
        if (storage := self._storage()) is not None and storage.nbytes() >= self._nbytes:
            return storage
        if not self._in_pool:
            raise RuntimeError("a CUDA graph uses memory that has been freed since its capture")
        if self._scratch is None:  # The pool's reserve stands for this, so it has no mark.
            self._scratch = torch.UntypedStorage(self._nbytes)
        return self._scratch


class _Address:
    def __init__(self, allocation, tensor):
        self._allocation, self._dtype = allocation, tensor.dtype
        self._layout = tensor.storage_offset(), tensor.size(), tensor.stride()

    def tensor(self):
        return torch.empty(0, dtype=self._dtype).set_(self._allocation.storage(), *self._layout)


def _mapped(function, kind, value):
    """`value` with `function` applied to each `kind` in it, at any depth."""
    if isinstance(value, kind):
        return function(value)
    if isinstance(value, dict):
        return {key: _mapped(function, kind, x) for key, x in value.items()}
    if isinstance(value, list | tuple):
        items = [_mapped(function, kind, x) for x in value]
        return value._make(items) if hasattr(value, "_make") else type(value)(items)
    return value

"""Counts the bytes that are alive on the stand-in device, as CUDA's caching allocator would."""

import weakref
from contextlib import contextmanager

import torch

_GRAIN = 512


class Pool:
    """The memory of the CUDA graphs that share it. It stays as large as it has ever been."""

    def __init__(self):
        self.allocated = self.peak = 0


class Block:
    """The memory of one storage. The storage holds it, so both are released together."""

    def __init__(self, memory, pool):
        self.memory, self.pool, self.size = memory, pool, 0
        # A temporary of a kernel is in registers on a GPU.
        self.is_temporary = False

    def resize(self, nbytes):
        size = 0 if self.is_temporary else -(-nbytes // _GRAIN) * _GRAIN
        if size != self.size:
            self.memory.grow(size - self.size, self.pool)
            self.size = size

    def __del__(self):
        self.resize(0)


class Memory:
    def __init__(self, total):
        self.total, self.fraction = total, 1.0
        self.allocated = self.peak = self.peak_reserved = 0
        # The pool of the graph that is being captured.
        self.pool = None
        self._pools = weakref.WeakSet()
        self._temporaries = self._sum = None

    @property
    def reserved(self):
        """Nothing is cached or fragmented here, so only the pools hold more than is allocated."""
        return self.allocated + sum(pool.peak - pool.allocated for pool in self._pools)

    def reset_peaks(self):
        self.peak, self.peak_reserved = self.allocated, self.reserved

    def new_pool(self):
        self._pools.add(pool := Pool())
        return pool

    def new_block(self, storage):
        block = Block(self, self.pool)
        if self._temporaries is not None:
            block.is_temporary = True
            self._temporaries.append((weakref.ref(block), storage.nbytes()))
        block.resize(storage.nbytes())
        return block

    def borrow(self, nbytes):
        """Allocate a workspace, and release it."""
        Block(self, self.pool).resize(nbytes)

    def grow(self, size, pool):
        if size > 0:
            self._reserve(size if pool is None else max(pool.allocated + size - pool.peak, 0))
        self.allocated += size
        self.peak = max(self.peak, self.allocated)
        if pool is not None:
            pool.allocated += size
            pool.peak = max(pool.peak, pool.allocated)

    @contextmanager
    def inside_a_kernel(self):
        """Of what is allocated in this block, only what outlives it counts."""
        if self._temporaries is not None:
            yield
            return
        self._temporaries = made = []
        try:
            yield
        finally:
            self._temporaries = None
        for reference, nbytes in made:
            if (block := reference()) is not None:
                block.is_temporary = False
                block.resize(nbytes)

    @contextmanager
    def summing_gradients(self, so_far):
        """Count the sum that autograd makes in this block only at the next `settle`.

        Autograd adds in place to a gradient that nothing else holds, but not under a dispatch mode.
        Whether it would have shows once it has let go of `so_far`, the block of that gradient.
        """
        self._temporaries = made = []
        try:
            yield
        finally:
            self._temporaries = None
        self._sum = weakref.ref(so_far), *made[0], self.allocated

    def settle(self):
        if self._sum is None:
            return
        (so_far, total, nbytes, before), self._sum = self._sum, None
        if (block := total()) is not None:
            block.is_temporary = False
            block.resize(nbytes)
            if so_far() is not None:
                self.peak = max(self.peak, before + block.size)

    def _reserve(self, size):
        reserved = self.reserved
        if reserved + size > self.total * self.fraction:
            raise torch.OutOfMemoryError(
                f"CUDA out of memory. Tried to allocate {size / 2**20:.2f} MiB. GPU 0 has a total "
                f"capacity of {self.total / 2**20:.2f} MiB of which "
                f"{(self.total - reserved) / 2**20:.2f} MiB is free."
            )
        self.peak_reserved = max(self.peak_reserved, reserved + size)

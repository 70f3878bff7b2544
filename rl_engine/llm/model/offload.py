"""Keep the inputs of checkpointed layers in pinned host memory until the backward pass needs them.

All copies run in order on one stream of their own, beside the layers' work. An input leaves while
its layer runs, and comes back while the backward pass is in the layer after it.
"""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

BLOCK_BYTES = 1 << 24
"""Pinned memory is slow to allocate, so it is kept, in equal blocks that suit any input."""


class HostMemory:
    """The pinned blocks and the copying stream of one model."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.stream = torch.cuda.Stream(device)
        self.free: list[Tensor] = []
        self._last: weakref.ref[_Offloaded] | None = None

    def take(self, size: int) -> list[Tensor]:
        """Return enough blocks for `size` bytes."""
        count = -(-size // BLOCK_BYTES)
        while len(self.free) < count:
            self.free.append(torch.empty(BLOCK_BYTES, dtype=torch.uint8, pin_memory=True))
        return [self.free.pop() for _ in range(count)]

    @contextmanager
    def copying(self) -> Iterator[None]:
        """Queue the block's copies behind all the work that the device has been given so far."""
        self.stream.wait_stream(torch.cuda.current_stream(self.device))
        with torch.cuda.stream(self.stream):
            yield

    def join(self) -> None:
        """Make the device's later work wait for the copies. The host does not wait."""
        torch.cuda.current_stream(self.device).wait_stream(self.stream)

    def start_pass(self) -> None:
        self._last = None

    @contextmanager
    def offloading(self, x: Tensor) -> Iterator[None]:
        """Make autograd save the contiguous `x` on the host during the block, and nothing else."""
        identity = (
            x.data_ptr(),
            x.shape,
            x.dtype,
        )  # The hooks outlive `x`, so they must not hold it.

        offloaded = _Offloaded(self, x.detach(), self._last)
        self._last = weakref.ref(offloaded)

        def pack(saved: Tensor) -> Any:
            is_x = (saved.data_ptr(), saved.shape, saved.dtype) == identity
            return offloaded if is_x else saved.detach()

        def unpack(packed: Any) -> Tensor:
            return packed if isinstance(packed, Tensor) else packed.fetch()

        try:
            with torch.autograd.graph.saved_tensors_hooks(pack, unpack):
                yield
        finally:
            self.join()  # From here on, the memory of `x` may be given to another tensor.


class _Offloaded:
    """A tensor in blocks of host memory, which are free again when the graph lets go of it."""

    def __init__(
        self, host: HostMemory, x: Tensor, previous: "weakref.ref[_Offloaded] | None"
    ) -> None:
        self._host, self._previous = host, previous
        self._shape, self._dtype = x.shape, x.dtype
        self._arriving: Tensor | None = None
        self._blocks: list[Tensor] = []  # for `__del__`, if the host is out of memory
        self._blocks = host.take(x.nbytes)
        with host.copying():
            for on_device, on_host in self._pairs(x):
                on_host.copy_(on_device, non_blocking=True)

    def fetch(self) -> Tensor:
        """Return the tensor on the device, and start to fetch the one that was saved before it."""
        x = self._start_fetching()
        self._host.join()
        self._arriving = None
        if self._previous is not None and (previous := self._previous()) is not None:
            previous._start_fetching()
        return x

    def _start_fetching(self) -> Tensor:
        if self._arriving is None:
            self._arriving = torch.empty(self._shape, dtype=self._dtype, device=self._host.device)
            with self._host.copying():
                for on_device, on_host in self._pairs(self._arriving):
                    on_device.copy_(on_host, non_blocking=True)
        return self._arriving

    def _pairs(self, x: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        parts = x.view(-1).view(torch.uint8).split(BLOCK_BYTES)
        return ((part, block[: len(part)]) for part, block in zip(parts, self._blocks, strict=True))

    def __del__(self) -> None:
        if self._arriving is not None:  # Its memory must not be reused while it is being written.
            self._host.join()
        self._host.free += self._blocks

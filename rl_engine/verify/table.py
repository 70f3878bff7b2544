"""A case is one call of one op; a table holds an op's cases."""

import zlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from rl_engine.verify.inputs import Inputs, Maker, lay_out_all

DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)

Judge = Callable[["Case", Callable[..., Any], Inputs], dict[str, float]]
"""Calls the op on the inputs. Returns the error of each result, as a multiple of its tolerance."""


@dataclass(frozen=True, kw_only=True)
class Case:
    """One call of an op.

    The tag "quick" marks the smallest representative cases of each op, and "heavy" those that are
    too slow under an emulator.
    """

    name: str
    op: str
    dtype: torch.dtype
    build: Callable[[Maker], Inputs] = field(repr=False)
    judge: Judge = field(repr=False)
    tags: frozenset[str] = frozenset()
    layout: str | dict[str, str] = "contiguous"
    unused: tuple[str, ...] = ()
    """Outputs that get no upstream gradient."""
    exact_zeros: bool = True
    """Whether a result must be exactly 0 where the oracle's is, as it must under a mask."""
    torch_only: bool = False
    """Whether every kernel turns the call down, as they all do in fp64."""
    writes: tuple[str, ...] = ()
    """The arguments that the op may change."""

    def __str__(self) -> str:
        return f"{self.op}-{self.name}-{str(self.dtype).removeprefix('torch.')}"

    @property
    def seed(self) -> int:
        return zlib.crc32(self.name.encode())

    def inputs(self, device: torch.device | str = "cpu") -> Inputs:
        """Fresh arguments for the op; the same numbers on every call."""
        return lay_out_all(self.build(Maker(device, self.dtype, self.seed)), self.layout)


@dataclass
class Table:
    """The cases of `rl_engine.ops.<op>`.

    `build(maker, **options)` makes the arguments at any size, for benchmarks too. It passes on
    to the op the options that it does not use itself.
    """

    op: str
    build: Callable[..., Inputs]
    judge: Judge
    cases: list[Case] = field(default_factory=list)
    kernels_on: tuple[str, ...] = ("cpu", "cuda")
    """The kinds of device that the op has kernels for. On any other it takes the PyTorch path."""
    native_on_gpu: bool = True
    """Whether its GPU kernels include a native one. Otherwise Triton's is the only one."""
    gpu_libraries: tuple[str, ...] = ()
    """The back ends that serve it on a GPU, if it has no kernel of its own there."""
    kernel_dtypes: tuple[torch.dtype, ...] = DTYPES[:3]
    writes: tuple[str, ...] = ()

    def case(
        self,
        name: str,
        dtype: torch.dtype = torch.float32,
        *,
        tag: str | None = None,
        layout: str | dict[str, str] = "contiguous",
        unused: tuple[str, ...] = (),
        exact_zeros: bool = True,
        torch_only: bool = False,
        **options: Any,
    ) -> Case:
        """A case of this op that is not kept in the table."""
        return Case(
            name=name,
            op=self.op,
            dtype=dtype,
            build=partial(self.build, **options),
            judge=self.judge,
            tags=frozenset([tag] if tag else []),
            layout=layout,
            unused=unused,
            exact_zeros=exact_zeros,
            torch_only=torch_only or dtype not in self.kernel_dtypes,
            writes=self.writes,
        )

    def add(self, name: str, dtypes: Iterable[torch.dtype] = DTYPES, **options: Any) -> None:
        """Adds the case once for each dtype."""
        self.cases += [self.case(name, dtype, **options) for dtype in dtypes]

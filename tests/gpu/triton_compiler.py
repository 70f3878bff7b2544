"""Compiles, for a GPU that is not there, the kernels that the Triton launchers ask for."""

import re
import subprocess
import tempfile
from contextlib import contextmanager
from functools import cached_property
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime import driver
from triton.runtime.jit import JITFunction

from rl_engine import backends, ops, verify
from rl_engine.backends import support
from rl_engine.ops import checks
from rl_engine.ops import triton as our_triton
from rl_engine.ops.tree_attention import tree
from rl_engine.verify.compare import named_outputs


class Gpu(NamedTuple):
    target: GPUTarget
    chip: our_triton.Chip
    shared_bytes: int
    matrix_instruction: str


GPUS = {
    # sm_86 and sm_89 run the tiles of sm_80 in less shared memory, so theirs is the limit.
    "sm_80": Gpu(GPUTarget("cuda", 80, 32), our_triton.Chip("cuda", 108), 99 << 10, "mma.sync"),
    "sm_90": Gpu(GPUTarget("cuda", 90, 32), our_triton.Chip("hopper", 132), 227 << 10, "mma"),
    "gfx942": Gpu(GPUTarget("hip", "gfx942", 64), our_triton.Chip("hip", 304), 64 << 10, "v_mfma"),
}


class Binary:
    def __init__(self, kernel):
        self.kernel, self.name, self.shared_bytes = kernel, kernel.name, kernel.metadata.shared
        self.assembly = kernel.asm["ptx" if "ptx" in kernel.asm else "amdgcn"]

    @cached_property
    def usage(self):
        if "cubin" not in self.kernel.asm:
            return self.assembly
        with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
            file.write(self.kernel.asm["cubin"])
            file.flush()
            command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
            return subprocess.run(command, check=True, capture_output=True, text=True).stdout

    @property
    def spilled_bytes(self):
        return int(re.search(r"(?:STACK|\.private_segment_fixed_size): *(\d+)", self.usage)[1])


@contextmanager
def compiling(gpu):
    """Inside the block a launch compiles its kernel, adds it to the list, and runs nothing."""
    binaries, run = [], JITFunction.run
    absent = SimpleNamespace(
        get_current_device=lambda: gpu.target.arch,
        get_current_stream=lambda _: 0,
        get_current_target=lambda: gpu.target,
    )

    def compile_only(self, *args, **options):
        binaries.append(Binary(run(self, *args, **options | {"warmup": True})))

    tree._cached_tree.cache_clear()  # A tree keeps the launches that were planned for another GPU.
    with (
        mock.patch.object(driver, "_active", absent),
        mock.patch.object(JITFunction, "run", compile_only),
        mock.patch.object(our_triton, "chip", return_value=gpu.chip),
    ):
        yield binaries
    tree._cached_tree.cache_clear()


def call(op, dtype, **options):
    """Forward and backward. No kernel runs, so nothing may look at a result."""
    inputs = verify.TABLES[op].build(verify.Maker(dtype=dtype), **options)
    with (
        backends.use("triton"),
        mock.patch.object(support, "refusal", return_value=None),
        mock.patch.object(checks, "readable", return_value=False),
    ):
        outputs = named_outputs(getattr(ops, op)(**inputs)).values()
        if outputs := [x for x in outputs if x.requires_grad]:
            torch.autograd.backward(outputs, [torch.ones_like(x) for x in outputs])

"""What the host does for attention's Triton kernels. They are compiled, and only recorded."""

from collections import Counter
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from triton.compiler import CompiledKernel
from triton.runtime import driver
from triton.runtime.jit import JITFunction

from rl_engine import backends, ops
from rl_engine.backends import support
from rl_engine.ops import triton as our_triton
from rl_engine.ops.tree_attention import limits, tree, triton_plan
from rl_engine.verify import Maker, attention
from rl_engine.verify.inputs import lay_out
from tests.gpu.triton_compiler import GPUS

LAYER = ["attend", "query_gradients", "key_gradients", "sum_shares"]


@contextmanager
def recording(gpu="sm_90"):
    """Yields a list of what each launch gives Triton's launcher: the binary, grid and arguments."""
    launches, target = [], GPUS[gpu].target
    absent = SimpleNamespace(
        get_current_device=lambda: target.arch,
        get_current_stream=lambda _: 0,
        get_current_target=lambda: target,
    )

    def launcher(binary):
        return lambda *args: launches.append((binary, args[:3], args[9:]))

    tree._cached_tree.cache_clear()
    with (
        mock.patch.object(driver, "_active", absent),
        mock.patch.object(CompiledKernel, "_init_handles"),
        mock.patch.object(CompiledKernel, "run", property(launcher)),
        mock.patch.object(our_triton, "chip", return_value=GPUS[gpu].chip),
        mock.patch.object(support, "refusal", return_value=None),
        backends.use("triton"),
    ):
        yield launches
    tree._cached_tree.cache_clear()


@pytest.fixture
def inputs():
    shape = attention.group(300, 70, 90)
    return attention.build(Maker(dtype=torch.bfloat16), **shape, heads=(8, 2), dim=64)


def layer(inputs):
    out = ops.attention(**inputs)
    torch.autograd.grad(out, [inputs[name] for name in "qkv"], torch.ones_like(out))


def described(x):
    if isinstance(x, tuple | list):
        return [described(part) for part in x]
    return (x.dtype, x.shape, x.stride()) if torch.is_tensor(x) else x


def test_a_pass_is_planned_once(inputs, monkeypatch):
    calls = Counter()

    def count(owner, name):
        original = getattr(owner, name)

        def counting(*args, **options):
            calls[name] += 1
            return original(*args, **options)

        monkeypatch.setattr(owner, name, counting)

    count(tree.SegmentTree, "__init__")
    count(limits, "of_libraries")
    count(JITFunction, "run")
    for name in ("options", "heads_abreast", "group_splits", "_cut"):
        count(triton_plan, name)
    with recording() as launches:
        layer(inputs)
        first = calls.copy()
        for _ in range(3):
            layer(inputs)
    assert len(first) == 7
    assert calls == first
    assert [binary.name for binary, *_ in launches] == LAYER * 4
    # Later layers call each binary themselves, just as Triton did for the first.
    assert described(launches[-4:]) == described(launches[:4])


def test_layers_with_and_without_sinks_get_their_own_binaries(inputs):
    """As in a model that has sinks only in its sliding layers."""
    with_sinks = inputs | {"sinks": torch.zeros(8)}
    with recording() as launches, torch.no_grad():
        for each in (inputs, with_sinks) * 2:
            ops.attention(**each)
    assert described(launches[2:]) == described(launches[:2])
    assert launches[0][0] is not launches[1][0]


@pytest.mark.parametrize("layout", ["misaligned", "sliced"])
def test_a_binary_is_not_reused_for_another_layout(inputs, layout):
    moved = inputs | {"k": lay_out(inputs["k"].detach(), layout)}
    with recording() as launches, torch.no_grad():
        for each in (inputs, moved, inputs, moved):
            ops.attention(**each)
    with recording() as alone, torch.no_grad():
        ops.attention(**moved)
    assert described(launches[1::2]) == described(alone * 2)
    assert described(launches[2]) == described(launches[0]) != described(alone[0])

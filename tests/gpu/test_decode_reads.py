"""Decoding reads a group's prompt once, on the CPU and in the emulated CUDA kernel.

triton_interpreted.py counts the loads of the Triton kernel on the same inputs.
"""

import ctypes
from pathlib import Path

import pytest
import torch

from csrc import build
from rl_engine.verify import Maker, decoding
from tests.gpu.emulator import builds as emulator

HOOKED = ["-fsanitize=kernel-address", "--param=asan-instrumentation-with-call-threshold=0"]
HOOKED += ["--param=asan-stack=0", "--param=asan-globals=0"]


def engine_spans(*groups):
    """As the engine lays rows out: a prompt in two runs, empty runs, own keys, and padding rows."""
    rows = [
        [(start, (start + end) // 2), ((start + end) // 2, end), (0, 0), own]
        for (start, end), own in decoding.groups(*groups)
    ]
    return rows + [[(0, 0)] * 4] * 2


SHARING = {
    # Groups that have shrunk to any size, so that they begin at any row.
    "uneven": {"spans": engine_spans((70, 3, 9, 1), (20, 5), (150, *[4] * 8), (33, 2, 70))},
    # The window ends in the prompt, at the same key for the whole group.
    "window": {"spans": engine_spans((150, 9, 9, 9), (20, 9, 9)), "window": 100},
}


def assert_each_key_is_read_once(run, name):
    """`run(**inputs)` gives the output, and how many of each slot's key elements were loaded."""
    inputs = decoding.build(Maker(), heads=(14, 2), dim=16, scale=0.25, **SHARING[name])
    out, loaded = run(**inputs)
    exact = inputs | {x: inputs[x].double() for x in "qkv"}
    torch.testing.assert_close(out, decoding.oracle(**exact)["out"].float())
    readers = decoding.visibility(inputs["spans"], len(loaded), inputs.get("window")).sum(0)
    assert readers.max() >= 3
    assert (loaded / inputs["k"][0].numel()).tolist() == readers.clamp(max=1).tolist()


@pytest.fixture(scope="module")
def library():
    with emulator.planning("reads") as plan:
        plain = [*emulator.CXX, f"-I{emulator.HERE}", "-fno-strict-aliasing"]
        gpu = [*plain, *HOOKED, "-Wno-unknown-pragmas", "-x", "c++"]
        objects = [
            plan.compile(emulator.HERE / "emulator.cpp", "host", [*plain, "-fcf-protection=none"]),
            plan.compile(Path(__file__).with_name("decode_reads.cpp"), "host", plain),
            plan.compile(build.SOURCES / "gpu/decode.cu", "gpu", gpu),
            *build.cpu_objects(plan, "portable", [*plain, *HOOKED], sources="decode.cpp"),
        ]
        path = plan.link("reads.so", objects, [*build.compiler(), "-shared"])
    return ctypes.CDLL(str(path))


@pytest.mark.parametrize("name", SHARING)
@pytest.mark.parametrize("kernel", ["cpu", "gpu"])
def test_each_key_is_read_once(library, kernel, name):
    def run(q, k, v, spans, scale, window=0):
        out, counts = torch.empty_like(q), torch.zeros(len(k), dtype=torch.int64)
        sizes = torch.tensor([len(q), len(k), q.shape[1], *k.shape[1:], spans.shape[1], window])
        pointers = (ctypes.c_void_p(x.data_ptr()) for x in (sizes, q, k, v, spans, out, counts))
        library.decode(kernel == "gpu", *pointers)
        return out, counts / k.element_size()

    assert_each_key_is_read_once(run, name)

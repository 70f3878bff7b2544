"""Builds csrc/gpu against the emulator, under the sanitizers."""

import fcntl
from contextlib import contextmanager
from pathlib import Path

from csrc import build
from rl_engine import _C
from tests.csrc.builds import FOLDER, SANITIZERS

HERE = Path(__file__).resolve().parent
PLATFORMS = {32: [], 64: ["-D__HIP__"]}
CPU_ONLY = ("matmul", "mlp", "actions", "actor_critic", "adam", "delta_rule*", "causal_conv")
CXX = [*build.compiler(), *build.FLAGS, "-O1"]
# Fresh memory is NaN, so an output or a workspace that was never written shows.
ASAN_OPTIONS = ["malloc_fill_byte=255", "max_malloc_fill_size=16777216"]
ASAN_OPTIONS += ["quarantine_size_mb=16", "detect_stack_use_after_return=0"]


@contextmanager
def planning(name):
    """A plan that runs as the block ends. Test workers take turns in its folder."""
    plan = build.Plan(FOLDER / "emulator" / name)
    plan.folder.mkdir(parents=True, exist_ok=True)
    with open(plan.folder / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield plan
        plan.run()


def emulated(plan, lanes, sources):
    """The objects of these GPU sources, and the emulator's own."""
    command = [*CXX, f"-I{HERE}", *PLATFORMS[lanes], "-fno-strict-aliasing"]
    runtime = plan.compile(HERE / "emulator.cpp", "host", [*command, "-O2", "-fcf-protection=none"])
    command += [*SANITIZERS, "-g1", "-Wno-unknown-pragmas", "-x", "c++"]
    return [runtime, *(plan.compile(source, "gpu", command) for source in sources)]


def planted_faults(lanes):
    with planning(f"faults{lanes}") as plan:
        objects = emulated(plan, lanes, [HERE / "faults.cu"])
        return plan.link("faults", objects, [*build.compiler(), *SANITIZERS])


def libraries(lanes):
    """The extension, without the CPU's versions of the GPU kernels, so that none can stand in."""
    with planning("host") as host:
        defines = ['-DRL_GPU="emulated"', "-DRL_GPU_TAKES_CPU_TENSORS"]
        # The kernels that only the CPU has are built once, and serve every instruction set.
        defines += [f"-D{isa}=portable" for isa in build.host_isas()[1:]]
        objects = build.binding_objects(host, [*CXX, *defines])
        for name in CPU_ONLY:
            objects += build.cpu_objects(host, "portable", CXX, sources=f"{name}.cpp")
    with planning(f"lanes{lanes}") as plan:
        objects = [f"../host/{name}" for name in objects]
        objects += emulated(plan, lanes, build.gpu_sources())
        link = [*build.compiler(), "-shared", *SANITIZERS]
        kernels = plan.link("_kernels.so", objects, link, build.torch_libraries())
    return {"rl_engine._C": _C.__file__, "rl_engine._kernels": kernels}

"""A stand-in for `cuda:0`: the CPU's arithmetic under CUDA's rules.

    with standin.cuda():
        rl_engine.train("ppo", "CartPole-v1", device="cuda")

Every tensor is an ordinary CPU tensor, and a mark on its storage says that it is "on the device".

- `state.py` holds that mark and all else that the device knows.
- `functions.py` sees torch's Python calls. It answers `.device`, moves tensors, and refuses
  `.numpy()` and a generator of the other device.
- `operators.py` sees each operator, in backward passes too. It marks the results, refuses mixed
  devices, and notices whatever would wait for the device.
- `runtime.py` stands in for `torch.cuda`: generators, the sync debug mode and CUDA graphs.

docs/backends.md lists what this does not model.
"""

from contextlib import ExitStack, contextmanager
from unittest import mock

import torch._dynamo  # noqa: F401 (it reads torch.cuda as it loads, and must see the real one)

from rl_engine.backends import support
from rl_engine.ops.tree_attention import reference
from tests.gpu.standin import runtime
from tests.gpu.standin.functions import Functions
from tests.gpu.standin.operators import Operators
from tests.gpu.standin.state import Device


@contextmanager
def cuda():
    """Inside this block, the calling thread has a GPU."""
    device = Device()
    functions, operators = Functions(device), Operators(device)
    parts = [
        *runtime.patches(device),
        functions.in_backward_passes(),
        mock.patch.object(support, "refusal", _only_pytorch_on_the_device(support.refusal)),
        # This reference reads its spans on the host. The kernels that a GPU runs for it do not.
        mock.patch.object(reference, "decode", operators.as_one_kernel(reference.decode)),
        functions,
        operators,
    ]
    with ExitStack() as stack:
        for part in parts:
            stack.enter_context(part)
        yield


def _only_pytorch_on_the_device(refusal):
    def its_refusal(backend, device, *others):
        if device.type == "cuda" and backend != "torch":
            return "cannot run on the stand-in device"
        return refusal(backend, device, *others)

    return its_refusal

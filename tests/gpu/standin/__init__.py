"""A stand-in for `cuda:0`: the CPU's arithmetic under CUDA's rules.

    with standin.cuda():
        rl_engine.train("ppo", "CartPole-v1", device="cuda")

Every tensor is an ordinary CPU tensor, and a mark on its storage says that it is "on the device".

- `state.py` holds that mark and all else that the device knows.
- `functions.py` sees torch's Python calls. It answers `.device`, moves tensors, and refuses
  `.numpy()` and a generator of the other device.
- `operators.py` sees each operator, in backward passes too. It marks the results, refuses mixed
  devices, and notices whatever would wait for the device.
- `runtime.py` stands in for `torch.cuda`: the card, its generators and the sync debug mode.
- `memory.py` counts the bytes of the marked storages, and runs out of them.
- `kernels.py` lists our own kernels, and `launches.py` counts those and torch's.
- `graphs.py` captures and replays CUDA graphs.
- `autocast.py` makes the CPU's autocast behave as CUDA's.

docs/backends.md lists what this does not model.
"""

from contextlib import ExitStack, contextmanager
from unittest import mock

import torch._dynamo  # noqa: F401 (it reads torch.cuda as it loads, and must see the real one)

from rl_engine.backends import bnb, support
from tests.gpu.standin import runtime
from tests.gpu.standin.functions import Functions
from tests.gpu.standin.kernels import KERNELS
from tests.gpu.standin.launches import Launches
from tests.gpu.standin.operators import Operators
from tests.gpu.standin.state import Device

bnb.preload()  # bitsandbytes too chooses its back ends as it loads, and peft loads it.

_launches = Launches()


@contextmanager
def cuda(memory=40 * 2**30, bf16=True):
    """Inside this block, the calling thread has a GPU with `memory` bytes."""
    device = Device(memory, bf16, _launches)
    functions, operators = Functions(device), Operators(device)
    parts = [
        *runtime.patches(device),
        functions.in_backward_passes(),
        functions.in_converted_products(),
        mock.patch.object(support, "refusal", _only_pytorch_on_the_device(support.refusal)),
        *map(operators.standing_in_for, KERNELS),
        functions,
        operators,
    ]
    with ExitStack() as stack:
        for part in parts:
            stack.enter_context(part)
        yield


def launches():
    """`with launches() as names:` lists the kernels that are launched in the block, in order.

    One of torch's goes by its operator's name, as in "mm", and one of ours by its folder and
    function, as in "logprob.forward". A graph's kernels count at each replay, and not at its
    capture. Views, allocations and copies between the host and the device are not kernels.
    """
    return _launches.listing()


def _only_pytorch_on_the_device(refusal):
    def its_refusal(backend, device, *others):
        if device.type == "cuda" and backend != "torch":
            return "cannot run on the stand-in device"
        return refusal(backend, device, *others)

    return its_refusal

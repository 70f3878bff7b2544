"""Which tensors are on the stand-in device, and what that device is doing."""

import torch
from torch import Tensor

from tests.gpu.standin.memory import Memory

CUDA, HOST = torch.device("cuda", 0), torch.device("cpu")

_MARK = "on_the_stand_in"
storage_of = torch._C.TensorBase.untyped_storage


def is_marked(tensor):
    """The mark is on the storage, so views, `.data` and `.detach()` share it."""
    with torch._C.DisableTorchFunction():
        return torch._C._has_storage(tensor) and hasattr(storage_of(tensor), _MARK)


def block_of(tensor):
    """The mark itself, which is the storage's block of the device's memory."""
    with torch._C.DisableTorchFunction():
        return getattr(storage_of(tensor), _MARK)


def resize_storage(storage, nbytes):
    """In the place of `UntypedStorage.resize_`, which reaches no operator."""
    if hasattr(storage, _MARK):
        getattr(storage, _MARK).resize(nbytes)
    return torch._C.StorageBase.resize_(storage, nbytes)


def tensors_in(values):
    """The tensors among `values`, and in any lists and tuples among them."""
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += tensors_in(value)
    return found


def names_cuda(device):
    return torch.device("cuda" if type(device) is int else device).type == "cuda"


class Device:
    def __init__(self, memory, bf16, launches):
        self.memory, self.has_bf16, self.launches = Memory(memory), bf16, launches
        # Whether the Python call under way makes its new tensors on the device.
        self.creating_here = False
        # Whether that call named a device, which then outranks the device of its inputs.
        self.device_was_named = False
        self.sync_debug_mode = 0
        # The CUDA graph that is being captured.
        self.graph = None
        # What draws on the device when a call gives no generator.
        self.default_generator = None

    def mark(self, tensor):
        """Put the tensor's storage on the device. If it is there, an operator may have grown it."""
        with torch._C.DisableTorchFunction():
            if torch._C._has_storage(tensor) and not tensor.is_meta:
                storage = storage_of(tensor)
                if (block := getattr(storage, _MARK, None)) is None:
                    setattr(storage, _MARK, self.memory.new_block(storage))
                else:
                    block.resize(storage.nbytes())
        return tensor

    def wait(self, cause):
        """The host would wait for the device here."""
        if self.graph is not None:
            raise RuntimeError(f"operation not permitted when stream is capturing ({cause})")
        if self.sync_debug_mode in ("error", 2):
            raise RuntimeError(f"called a synchronizing CUDA operation ({cause})")

"""Names the kernels that the stand-in device launches."""

from contextlib import contextmanager

import torch

from tests.gpu.standin.state import tensors_in

_ADDING_TO = {"addmm", "baddbmm"}


class Launches:
    def __init__(self):
        self._lists = []

    def add(self, names):
        for found in self._lists:
            found += names

    def listing(self):
        """A list that gets the names of what is launched in this block."""
        return self._going_to([*self._lists, []])

    def diverted(self):
        """Like `listing`, but the lists that are already open get nothing."""
        return self._going_to([[]])

    @contextmanager
    def _going_to(self, lists):
        before, self._lists = self._lists, lists
        try:
            yield lists[-1]
        finally:
            self._lists = before


def does_work(operator):
    """False for those that only allocate memory, or describe it anew."""
    name = operator.overloadpacket.__name__
    describes = operator.is_view or torch.Tag.inplace_view in operator.tags
    return not (describes or name == "_unsafe_view" or "empty" in name)


def of_operator(operator, args, kwargs, result):
    """What CUDA launches for one of torch's operators, whose tensors are all on the device."""
    name, outputs = operator.overloadpacket.__name__, tensors_in([result])
    if not does_work(operator) or name == "_local_scalar_dense":
        return []
    if outputs and not any(x.numel() for x in outputs):
        return []
    # cuBLAS adds to its output, so torch copies the term there first. Only a bias is fused.
    if name in _ADDING_TO and kwargs.get("beta", 1) != 0 and args[0] is not kwargs.get("out"):
        is_bias = name == "addmm" and args[0].squeeze().ndim <= 1 and kwargs.get("beta", 1) == 1
        return [name] if is_bias else ["copy", name]
    return [name.removesuffix("_")]

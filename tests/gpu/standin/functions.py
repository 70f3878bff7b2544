"""CUDA's rules for torch's Python functions: where tensors are, and how they move."""

from contextlib import contextmanager
from unittest import mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from rl_engine.llm.model import converted_weight
from tests.gpu.standin import autocast
from tests.gpu.standin.runtime import DeviceGenerator
from tests.gpu.standin.state import CUDA, HOST, is_marked, names_cuda, tensors_in

_PROPERTIES = {"device": CUDA, "is_cuda": True, "is_cpu": False}
_MOVES = {"to", "cuda", "cpu", "type_as"}
_FROM_DATA = {"tensor", "as_tensor", "asarray", "new_tensor"}


class Functions(TorchFunctionMode):
    def __init__(self, device):
        super().__init__()
        self._device = device

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = getattr(function, "__name__", ""), dict(kwargs or {})
        if name == "__get__":
            attribute = getattr(function.__self__, "__name__", "")
            if attribute in _PROPERTIES and is_marked(args[0]):
                return _PROPERTIES[attribute]
            return function(*args)
        if name in ("device", "_parse_to"):  # These only read the name of a device.
            return function(*args, **kwargs)
        if name in _MOVES:
            return self._move(name, *args, **kwargs)
        if name == "pin_memory":
            return args[0]
        kwargs.pop("pin_memory", None)
        if name in _FROM_DATA:
            return self._from_data(name, function, args, kwargs)
        if args and isinstance(args[0], Tensor) and is_marked(args[0]):
            if name == "numpy" and kwargs.get("force"):
                return self._move("cpu", args[0].detach()).numpy()
            if name in ("numpy", "__array__"):
                raise TypeError("can't convert cuda:0 device type tensor to numpy")
            if name == "get_device":
                return CUDA.index
            if name == "__deepcopy__":
                return self._device.mark(function(*args, **kwargs))
            if name == "tolist":
                self._device.wait("tolist")
            if name == "record_stream":
                return None
            args, kwargs = autocast.widened(name, args, kwargs)
        return self._call(function, args, kwargs)

    def in_backward_passes(self):
        """torch lifts a mode while that handles `backward`, but Python code runs in there too."""
        run = torch.autograd._engine_run_backward

        def run_under_this_mode(*args, **kwargs):
            with self:
                gradients = run(*args, **kwargs)
            self._device.memory.settle()
            return gradients

        return mock.patch.object(torch.autograd, "_engine_run_backward", run_under_this_mode)

    def in_converted_products(self):
        """The same holds while it handles a product over a `ConvertedWeight`."""
        multiply = converted_weight.frozen_linear

        def multiply_under_this_mode(*args):
            with self:
                return multiply(*args)

        return mock.patch.object(converted_weight, "frozen_linear", multiply_under_this_mode)

    def _call(self, function, args, kwargs):
        named = kwargs.get("device") is not None
        if named:
            here = names_cuda(kwargs["device"])
        else:
            here = any(map(is_marked, tensors_in([args, *kwargs.values()])))
        if named and here:
            kwargs["device"] = HOST
        if (generator := kwargs.get("generator")) is not None:
            if (type(generator) is DeviceGenerator) != here:
                wanted, found = "cuda" if here else "cpu", generator.device.type
                raise RuntimeError(
                    f"Expected a '{wanted}' device type for generator but found '{found}'"
                )
            if here:
                kwargs["generator"] = generator.next_stream()
        with self._creating(here, named=named):
            return function(*args, **kwargs)

    def _from_data(self, name, function, args, kwargs):
        """Python's numbers become a tensor on the host, which is then copied to the device."""
        wanted = kwargs.pop("device", None)
        if wanted is None and name == "new_tensor" and is_marked(args[0]):
            wanted = CUDA
        with self._creating(False, named=False):
            made = function(*args, **kwargs)
        if wanted is None:
            return made
        if kwargs.get("requires_grad"):
            return self._move("to", made.detach(), wanted).requires_grad_()
        return self._move("to", made, wanted)

    def _move(self, name, tensor, *args, copy=False, **kwargs):
        """It calls `Tensor.to` itself, since a subclass's own `to` is what has led here."""
        here = is_marked(tensor)
        if name in ("cuda", "cpu"):
            args, kwargs = (name,), {"non_blocking": kwargs.get("non_blocking", False)}
        elif args and isinstance(like := args[0], Tensor):
            args = (CUDA if is_marked(like) else like.device, like.dtype, *args[1:])
        elif args and type(args[0]) is int:
            args = (CUDA, *args[1:])
        target, dtype, non_blocking, layout = torch._C._nn._parse_to(*args, **kwargs)
        options = {"dtype": dtype or tensor.dtype, "memory_format": layout or torch.preserve_format}
        there = here if target is None else target.type == "cuda"
        if there == here:
            with self._creating(here, named=False):
                return Tensor.to(tensor, None if here else target, copy=copy, **options)
        if target.type == "meta":
            return Tensor.to(tensor, target, **options)
        if not non_blocking:
            self._device.wait("a copy between the host and the device")
        return _Crossing.apply(tensor, self, there, options)

    def copy_across(self, tensor, to_device, options):
        with self._creating(to_device, named=True):
            return Tensor.to(tensor, HOST, copy=True, **options)

    @contextmanager
    def _creating(self, here, *, named):
        device = self._device
        before = device.creating_here, device.device_was_named
        device.creating_here, device.device_was_named = here, named
        try:
            yield
        finally:
            device.creating_here, device.device_was_named = before


class _Crossing(torch.autograd.Function):
    """A copy between the host and the device. Its gradient goes the other way."""

    @staticmethod
    def forward(ctx, tensor, functions, to_device, options):
        ctx.source = HOST if to_device else CUDA, tensor.dtype
        return functions.copy_across(tensor, to_device, options)

    @staticmethod
    def backward(ctx, gradient):
        return gradient.to(*ctx.source), None, None, None

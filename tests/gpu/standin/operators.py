"""CUDA's rules for torch's operators: which may mix devices, and which wait for the device."""

import functools
import sys
from contextlib import nullcontext
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from tests.gpu.standin.launches import does_work, of_operator
from tests.gpu.standin.state import block_of, is_marked, tensors_in

aten = torch.ops.aten

# The host needs their values, or the size of their results.
_WAITING = {
    "_local_scalar_dense",
    "is_nonzero",
    "equal",
    "allclose",
    "_linalg_check_errors",
    "nonzero",
    "masked_select",
    "bincount",
    "_unique2",
    "unique_dim",
    "unique_consecutive",
    "_grouped_mm",  # It has a kernel only for compute capabilities 9 and 10, which this is not.
}
_INDEXING = {"index", "index_put", "_index_put_impl"}
# With the pointwise operators, these take a host tensor of no dimensions as if it were a number.
_TAKING_NUMBERS = {
    "add",
    "sub",
    "mul",
    "div",
    "floor_divide",
    "pow",
    "lerp",
    "clamp",
    "where",
    "fill",
    "masked_fill",
    "index_fill",
    "_foreach_add",
    "_foreach_mul",
}
_COPIES = {"copy", "_to_copy"}
_PRODUCTS = {"mm", "bmm", "addmm", "baddbmm", "mv", "dot"}


class Operators(TorchDispatchMode):
    def __init__(self, device):
        super().__init__()
        self._device = device

    @classmethod
    def _should_skip_dynamo(cls):
        return False  # Nothing is compiled here, and torch's wrapper for that is slow.

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        memory = self._device.memory
        memory.settle()
        with torch._C.DisableTorchFunction():
            if operator is aten.add.Tensor and _sums_gradients(sys._getframe(1), *args):
                with memory.summing_gradients(block_of(args[0])):
                    return self._run(operator, args, kwargs or {})
            return self._run(operator, args, kwargs or {})

    def standing_in_for(self, kernel):
        """A patch that gives the kernel's reference the launches and the memory of a kernel."""
        device, module = self._device, kernel.module("reference")
        function = getattr(module, kernel.function)

        @functools.wraps(function)
        def launch(*args):
            places = set(map(is_marked, tensors_in(args)))
            if True not in places:
                return function(*args)
            device.launches.add(kernel.names(*args))
            if not kernel.opaque:
                with device.launches.diverted(), device.memory.inside_a_kernel():
                    return function(*args)
            if False in places:
                raise _mixed_devices(kernel)
            with _disable_current_modes(), torch._C.DisableTorchFunction():
                function(*args)
            if device.graph is not None:
                device.graph.record(function, args, {}, None)
            return None

        return mock.patch.object(module, kernel.function, launch)

    def _run(self, operator, args, kwargs):
        device, name = self._device, _name_of(operator)
        if name == "set":  # The tensor takes another storage, and the mark comes with that.
            return operator(*args, **kwargs)
        inputs = tensors_in([args, *kwargs.values()])
        on_host = [x for x in inputs if not is_marked(x)]
        here = len(on_host) < len(inputs)
        if here:
            if on_host:
                self._check_mixing(operator, name, args, on_host)
            self._check_support(operator, name, inputs)
            if _waits(operator, name, args, kwargs):
                device.wait(name)
        if not inputs or (device.device_was_named and "device" in kwargs):
            here = device.creating_here
        elif name == "copy":
            here = is_marked(args[0])
        if not here:
            return operator(*args, **kwargs)

        kernel = _ONLY_ON_CUDA.get(operator, operator)
        by_default = _draws(operator) and kwargs.get("generator") is None
        with device.default_generator.replacing_the_hosts() if by_default else nullcontext():
            result = kernel(*args, **kwargs)
        for tensor in tensors_in([result]):
            device.mark(tensor)
        if name == "gemm_4bit":
            device.memory.borrow(_workspace_in_4_bits(*args))
        if not (on_host and name in _COPIES):
            device.launches.add(of_operator(operator, args, kwargs, result))
        if device.graph is not None and does_work(operator):
            device.graph.record(kernel, args, kwargs, result)
        return result

    def _check_mixing(self, operator, name, args, on_host):
        if name == "copy":
            if not (len(args) > 2 and args[2]):  # non_blocking
                self._device.wait("a copy between the host and the device")
            return
        if name in _INDEXING:
            values_fit = name == "index" or is_marked(args[2]) or args[2].ndim == 0
            if not (is_marked(args[0]) and values_fit):
                raise _mixed_devices(operator)
            if not all(map(is_marked, tensors_in(args[1]))):
                self._device.wait("indices from the host")
            return
        takes_numbers = name in _TAKING_NUMBERS or torch.Tag.pointwise in operator.tags
        writes_to_host = operator._schema.is_mutable and not is_marked(tensors_in(args)[0])
        if not takes_numbers or writes_to_host or any(x.ndim for x in on_host):
            raise _mixed_devices(operator)

    def _check_support(self, operator, name, inputs):
        if operator.namespace == "rl_engine":
            raise RuntimeError(f"{operator} is a CPU kernel here, and got a tensor on cuda:0")
        if name in _PRODUCTS and not (inputs[0].is_floating_point() or inputs[0].is_complex()):
            raise RuntimeError(f"\"{name}_cuda\" not implemented for '{inputs[0].dtype}'")


@functools.cache
def _name_of(operator):
    """The same for an operator and for its form that works in place."""
    return operator.overloadpacket.__name__.removesuffix("_")


@functools.cache
def _draws(operator):
    # Attention has the tag too, for a dropout that is nearly always off.
    return torch.Tag.nondeterministic_seeded in operator.tags and "attention" not in str(operator)


def _sums_gradients(caller, so_far, term):
    """Whether autograd's engine itself is adding to a gradient that it might overwrite."""
    by_engine = caller.f_code.co_name == "_engine_run_backward" and not torch.is_grad_enabled()
    if not (by_engine and isinstance(term, torch.Tensor) and is_marked(so_far)):
        return False
    return so_far.shape == term.shape and not so_far._is_view()  # A view's base holds it too.


def _waits(operator, name, args, kwargs):
    if name in _INDEXING:
        by_mask = any(index.dtype is torch.bool for index in tensors_in(args[1]))
        # torch turns `x[mask] = number` into masked_fill, which needs no count of the mask.
        return by_mask and (name == "index" or is_marked(args[2]))
    if operator is aten.repeat_interleave.Tensor:
        return kwargs.get("output_size") is None
    return name in _WAITING


def _mixed_devices(where):
    return RuntimeError(
        f"Expected all tensors to be on the same device, but found cuda:0 and cpu in {where}"
    )


def _widening(product):
    """cuBLAS multiplies 16-bit matrices into fp32."""

    def multiply(*args, out_dtype=torch.float32, **kwargs):
        return product(*(x.to(out_dtype) for x in tensors_in(args)), **kwargs)

    return multiply


def _workspace_in_4_bits(x, packed, shape, scales, block, *_):
    """bitsandbytes dequantises the whole weight, and its scales twice, unless the rows are few.

    How few depends on the card, from 4 to 1,536. This is the worst case.
    """
    weights = shape[0] * shape[1]
    return weights * x.itemsize + 2 * 4 * weights // block if x.shape[:-1].numel() > 4 else 0


def _histogram(x, *args, **kwargs):
    """CUDA's also takes integers."""
    return torch.histc(x.double(), *args, **kwargs).to(x.dtype)


_ONLY_ON_CUDA = {
    aten.mm.dtype: _widening(torch.mm),
    aten.mm.dtype_out: _widening(torch.mm),
    aten.addmm.dtype: _widening(torch.addmm),
    aten.addmm.dtype_out: _widening(torch.addmm),
    aten.histc.default: _histogram,
}

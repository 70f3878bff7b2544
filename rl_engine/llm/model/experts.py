"""Run a mixture's experts, and their LoRA adapters, on `ops.grouped_linear`.

No code here is specific to one model. Experts that go through transformers' `ExpertsInterface`
describe their own layout and gate, and `_forward` is a function of that interface. It replaces the
module's `forward` and is not named in the config, since a piece of an MLP that the backward pass
runs again gets back only the former.

peft adds an adapter to a copy of the whole stack of experts in every pass. Here it is two more
grouped products of the adapter's rank, so the stack is never copied.
"""

import copy
import logging
from collections.abc import Hashable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from rl_engine import ops
from rl_engine.llm.model.converted_weight import as_stored
from rl_engine.llm.model.head import PROBE_FAILURES, agree
from rl_engine.llm.model.patching import Forwards, kind_of
from rl_engine.llm.model.working_weights import using
from rl_engine.ops.checks import FLOATS

_log = logging.getLogger(__name__)

_INTERFACE = "transformers.integrations.moe"
# A config that names any other has asked for kernels of its own.
_BUILT_IN = (None, "eager", "auto", "grouped_mm", "batched_mm")
_WRAPPER = "peft.tuners.lora.layer", "ParamWrapper"


class _Adapter(NamedTuple):
    """Adds `scale * up[e] @ down[e]` to the weight of each expert e."""

    down: Tensor
    """`[E, r, I]`"""
    up: Tensor
    """`[E, O, r]`"""
    scale: float


_Copies = dict[tuple[nn.Module, str], Tensor]
"""A dense and scaled `up`, by its wrapper and its adapter's name. peft interleaves the experts."""


class Experts:
    """The modules of a model that hold stacked experts, and give the same result on our op."""

    def __init__(self, model: nn.Module) -> None:
        self._wrappers: dict[nn.Module, list[Any]] = {}
        self._on_matrices: list[Any] = []  # Most routers' weights have no layer of their own.
        self._buffers: dict[tuple[nn.Module, str, torch.dtype, torch.device], Tensor] = {}
        verdicts: dict[Hashable, bool] = {}
        for module in filter(has_stacked_experts, model.modules()):
            if (kind := kind_of(module)) not in verdicts:
                verdicts[kind] = _gives_the_same(module)
            if verdicts[kind]:
                self._wrappers[module] = []
        if not all(verdicts.values()):
            _log.warning("this model's experts are of an unknown kind, so they run their own code")
        wrapper: Any
        for wrapper in filter(_is_wrapper, model.modules()):
            base = wrapper.get_base_layer()
            if base in self._wrappers and wrapper.parameter_name in _stacks(base):
                self._wrappers[base].append(wrapper)
            elif self._wrappers and wrapper.get_param().ndim == 2:
                self._on_matrices.append(wrapper)

    def for_pass(self, dtype: torch.dtype) -> Forwards:
        """Return the replacements for one pass."""
        return self._forwards(dtype, {}, 0)

    def for_decoding(self, dtype: torch.dtype, rows: int) -> Forwards:
        """Return the replacements for one rollout. A pass of up to `rows` tokens will not wait.

        The adapters are copied once, to the addresses that they had in the last rollout.
        """
        copies: _Copies = {}
        with torch.inference_mode(False), torch.no_grad():
            for wrapper in (x for wrappers in self._wrappers.values() for x in wrappers):
                for name, (_, up, scale) in _adapters(wrapper):
                    if (key := (wrapper, name, dtype, up.device)) not in self._buffers:
                        self._buffers[key] = up.new_empty(up.shape, dtype=dtype)
                    copies[wrapper, name] = self._buffers[key].copy_(up * scale)
        return self._forwards(dtype, copies, rows)

    def release(self) -> None:
        """Free the copies of the adapters, which no CUDA graph may be using."""
        self._buffers.clear()

    def _forwards(self, dtype: torch.dtype, copies: _Copies, rows: int) -> Forwards:
        forwards: dict[nn.Module, Any] = {
            wrapper: partial(_with_sum, wrapper)
            for wrapper in self._on_matrices
            if not wrapper.merged
        }
        for module, wrappers in self._wrappers.items():
            if "forward" in vars(module) or not has_stacked_experts(module):
                continue
            if any("forward" in vars(x) or x.merged for x in wrappers):
                wrappers = []  # peft then puts its adapters into the weights that we read.
            forwards |= {wrapper: wrapper.base_layer for wrapper in wrappers}
            forwards[module] = partial(_forward, module, _Pass(dtype, wrappers, copies, rows))
        return forwards


def has_stacked_experts(module: Any) -> bool:
    """Return whether a module calls one of transformers' own functions for unquantised experts."""
    if getattr(type(module).forward, "__globals__", {}).get("__name__") != _INTERFACE:
        return False
    if module.config._experts_implementation not in _BUILT_IN:
        return False
    stacks = [module._parameters.get(name) for name in _stacks(module)]
    plain = all(x is not None and x.ndim == 3 and x.dtype in FLOATS for x in stacks)
    return plain and not getattr(module, "_is_expert_parallel", False)


class _Pass(NamedTuple):
    """How one module runs."""

    dtype: torch.dtype
    wrappers: list[Any]
    copies: Mapping[tuple[nn.Module, str], Tensor]
    waitless_rows: int


def _forward(
    module: Any, how: _Pass, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    """Return `[T, H]`: the weighted sum of the results of each token's `[T, K]` experts."""
    (tokens, chosen), device = top_k_index.shape, hidden_states.device
    first, second = _stacks(module)
    experts, order = top_k_index.flatten().sort(stable=True)
    numbers = torch.arange(len(getattr(module, second)) + 1, dtype=experts.dtype, device=device)
    offsets = torch.searchsorted(experts, numbers)
    inverse = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=device))
    # A token chooses an expert at most once.
    max_rows = tokens if 0 < tokens <= how.waitless_rows else None
    multiply = partial(ops.grouped_linear, offsets=offsets, max_rows=max_rows)

    def linear(x: Tensor, stack: str) -> Tensor:
        weight = as_stored(getattr(module, stack))
        bias = as_stored(getattr(module, f"{stack}_bias")) if module.has_bias else None
        x = x.to(how.dtype)
        out = multiply(x, weight.mT if module.is_transposed else weight, bias=bias)
        for wrapper in (x for x in how.wrappers if x.parameter_name == stack):
            for name, (down, up, scale) in _adapters(wrapper):
                low = multiply(x, down)
                if (dense := how.copies.get((wrapper, name))) is None:
                    low, dense = low * scale, up.contiguous()
                out += multiply(low, dense)
        return out

    inner = linear(_Gather.apply(hidden_states.to(how.dtype), order // chosen, inverse), first)
    out = linear(module._apply_gate(inner) if module.has_gate else module.act_fn(inner), second)
    if getattr(module, "has_post_expert_norm", False):
        out = module._apply_post_expert_norm(out, experts)
    out = _Gather.apply(out, inverse, order).unflatten(0, (tokens, chosen))
    return (out * top_k_weights[..., None]).sum(1).to(hidden_states.dtype)


def _with_sum(wrapper: Any, *args: Any, **kwargs: Any) -> Any:
    """Call a router with its adapters added to its weight.

    peft's own way rewrites the parameter, so it would seem to have changed in every pass.
    """
    weight = wrapper.get_param()
    for _, (down, up, scale) in _adapters(wrapper):
        weight = weight + (scale * up[0] @ down[0]).to(weight.dtype)
    with using({(wrapper.get_base_layer(), wrapper.parameter_name): weight}):
        return wrapper.base_layer(*args, **kwargs)


class _Gather(torch.autograd.Function):
    """`x[index]`, which takes each row equally often. `places` lists where each row goes, in turn.

    The gradient is then a gather and a sum, where autograd's would sort or use atomics.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, index: Tensor, places: Tensor) -> Tensor:
        ctx.save_for_backward(places)
        ctx.repeats = len(index) // max(len(x), 1)
        return x.index_select(0, index)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        rows = gradient.index_select(0, *ctx.saved_tensors)
        return rows.unflatten(0, (-1, ctx.repeats)).sum(1) if ctx.repeats > 1 else rows, None, None


def _stacks(module: Any) -> tuple[str, str]:
    return "gate_up_proj" if module.has_gate else "up_proj", "down_proj"


def _is_wrapper(module: nn.Module) -> bool:
    return (type(module).__module__, type(module).__name__) == _WRAPPER


def _adapters(wrapper: Any) -> Iterator[tuple[str, _Adapter]]:
    """Yield the adapters that are switched on now, as views of peft's weights."""
    for name in () if wrapper.disable_adapters else wrapper.active_adapters:
        if name in wrapper.lora_A:
            down, up = (as_stored(x[name].weight) for x in (wrapper.lora_A, wrapper.lora_B))
            down = down.unflatten(0, (wrapper.num_experts, -1))
            up = up.unflatten(1, (-1, wrapper.num_experts)).permute(2, 0, 1)
            yield name, _Adapter(down, up, wrapper.scaling[name])


@torch.no_grad()
def _gives_the_same(module: Any) -> bool:
    """Compare `_forward` with the class's own loop, on a twin with two random experts."""
    if module._parameters["down_proj"].is_meta:  # A memory plan's skeleton computes nothing.
        return True
    twin, generator = object.__new__(type(module)), torch.Generator().manual_seed(0)
    vars(twin).update(vars(module))
    twin._parameters, twin.num_experts = copy.copy(module._parameters), 2
    first, second = _stacks(module)
    device = module._parameters[first].device

    def draw(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32).to(device)

    for name in (first, second, f"{first}_bias", f"{second}_bias"):
        if (own := module._parameters.get(name)) is not None:
            twin._parameters[name] = draw(2, *own.shape[1:]) * own.shape[-1] ** -0.5
    width = module._parameters[first].shape[1 if module.is_transposed else 2]
    index = torch.tensor([[0, 1], [1, 0], [1, 0]]).to(device)
    # The last token is large, to reach any clamp.
    inputs = torch.cat([draw(2, width), 30 * draw(1, width)]), index, draw(3, 2)
    try:
        expected = type(module).forward.__wrapped__(twin, *inputs)
        found = _forward(twin, _Pass(torch.float32, [], {}, 0), *inputs)
        return all(map(agree, found, expected))
    except PROBE_FAILURES:
        return False

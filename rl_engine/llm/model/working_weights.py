"""The weights that a pass computes with, where their dtype is not the one that they are held in.

A model's parameters are fp32 masters if they are trained, and otherwise stay as they were stored.
During a pass, substitutes take the places of those that do not suit its precision:

    a weight that is                    in a pass in fp32     in a pass in 16 bits
    fp32, of a matrix product           itself                its one 16-bit copy
    16 bits, large                      a `ConvertedWeight`   itself, or a `ConvertedWeight`
    16 bits, small, such as a norm's    an fp32 copy          itself, or an fp32 copy

Outside a pass the model has its own parameters, so it remains a plain transformers or peft model.
One that mixes dtypes could not run that way, and `keep_callable` mends that.
"""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from rl_engine.llm.model.converted_weight import ConvertedWeight
from rl_engine.llm.model.storage import DTYPES, HALF
from rl_engine.llm.parallel.sharding import WeightKey, is_sharded

Substitutes = Mapping[WeightKey, Tensor]

_LARGE = 1 << 20
_in_pass = ContextVar("in_pass", default=False)
_calls: ContextVar[tuple[ExitStack, ...]] = ContextVar("calls", default=())


def product_dtype(precision: str, *, on_gpu: bool) -> torch.dtype:
    """Return the dtype of matrix products for a value of the setting `precision`."""
    if precision != "auto":
        return DTYPES[precision]
    if not on_gpu:
        return torch.float32
    has_bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.bfloat16 if has_bf16 else torch.float16


def matmul_weights(model: nn.Module) -> Iterator[tuple[WeightKey, nn.Parameter]]:
    """Yield the weights of matrix products, each with its module and its name there."""
    for module in model.modules():
        for name, parameter in module.named_parameters(recurse=False):
            dense = isinstance(module, nn.Linear | Conv1D) and name in ("weight", "bias")
            if dense or (parameter.ndim == 3 and hasattr(module, "num_experts")):
                yield (module, name), parameter


@contextmanager
def using(substitutes: Substitutes) -> Iterator[None]:
    """Put each substitute in its parameter's place during the block."""
    own = [(module._parameters, name, module._parameters[name]) for module, name in substitutes]
    try:
        for (module, name), substitute in substitutes.items():
            module._parameters[name] = substitute  # type: ignore[assignment]
        yield
    finally:
        for parameters, name, parameter in own:
            parameters[name] = parameter


class WorkingWeights:
    """Makes the substitutes for a model's parameters, and owns the copies among them.

    The rollout and the update share those copies. Each is written again for every pass, since
    anyone may have changed its master, and stays at one address, as a CUDA graph needs.

    Args:
        narrows: whether fp32 weights get 16-bit copies. Otherwise autocast casts them at each use.
        keeps: whether the copies are kept between passes.
    """

    def __init__(self, model: Any, *, narrows: bool = True, keeps: bool = True) -> None:
        self.keeps = keeps
        self._model, self._narrows = model, narrows
        self._is_mixed = _is_mixed(model)
        self._multiplied = {place for place, _ in matmul_weights(model)}
        self._places = [
            (module, name)
            for module in model.modules()
            for name, _ in module.named_parameters(recurse=False)
        ]
        self._copies: dict[tuple[WeightKey, torch.dtype], Tensor] = {}
        self._copied: dict[WeightKey, tuple[Tensor, Tensor]] = {}  # the last pass's, with masters
        self._installed: Substitutes | None = None

    @contextmanager
    def installed(self, dtype: torch.dtype) -> Iterator[Substitutes]:
        """Use the weights for products in `dtype`, unless an outer block has installed its own."""
        if self._installed is not None:
            yield self._installed
            return
        self._installed = substitutes = self._substitutes(dtype)
        outer = _in_pass.set(True)
        try:
            with using(substitutes):
                yield substitutes
        finally:
            _in_pass.reset(outer)
            self._installed = None
            if not self.keeps:
                self._copies, self._copied = {}, {}

    def current(self, module: nn.Module, name: str) -> Tensor:
        """Return a weight for one of our own ops: the last pass's 16-bit copy, or else itself."""
        if (found := self._copied.get((module, name))) and found[1].dtype in HALF:
            return _standing_for(*found)
        return getattr(module, name)

    def refresh(self) -> None:
        """Write the copies of the last pass again, from their masters."""
        if self._copied:
            masters, copies = zip(*self._copied.values(), strict=True)
            with torch.no_grad():  # Through `data`, since earlier passes have saved these.
                torch._foreach_copy_([copy.data for copy in copies], masters)

    def gathered_as(self, dtype: torch.dtype) -> torch.dtype | None:
        """Return the dtype that FSDP must gather shards in, or None if each suits as it is."""
        held = {p.dtype for p in self._model.parameters() if p.dtype in HALF}
        return torch.float32 if held and not (held == {dtype} and not self._is_mixed) else None

    def _substitutes(self, dtype: torch.dtype) -> Substitutes:
        substitutes: dict[WeightKey, Tensor] = {}
        self._copied = {}
        for place in self._places:
            weight = place[0]._parameters.get(place[1])
            if weight is None or weight.dtype == dtype == torch.float32 or is_sharded(weight):
                continue
            multiplied, looked_up = place in self._multiplied, isinstance(place[0], nn.Embedding)
            if weight.dtype in HALF:
                if weight.dtype == dtype and (multiplied or looked_up or not self._is_mixed):
                    continue
                wanted = dtype if multiplied else torch.float32
                if weight.ndim > 1 and (multiplied or looked_up or weight.numel() >= _LARGE):
                    substitutes[place] = ConvertedWeight.of(weight, wanted)
                    continue
            elif multiplied and self._narrows and weight.dtype == torch.float32:
                wanted = dtype
            else:
                continue
            self._copied[place] = weight, self._copy_for(place, weight, wanted)
        self.refresh()
        return substitutes | {place: _standing_for(*pair) for place, pair in self._copied.items()}

    def _copy_for(self, place: WeightKey, weight: Tensor, dtype: torch.dtype) -> Tensor:
        copy = self._copies.get((place, dtype))
        if copy is None or copy.shape != weight.shape or copy.device != weight.device:
            with torch.inference_mode(False):
                copy = nn.Parameter(torch.empty_like(weight, dtype=dtype), requires_grad=False)
            self._copies[place, dtype] = copy
        return copy


def keep_callable(model: Any) -> None:
    """If a model mixes dtypes, make its owner's own calls of it compute in fp32."""
    if _is_mixed(model):
        for module in {model, getattr(model, "get_base_model", lambda: model)()}:
            if _begin_call not in module._forward_pre_hooks.values():
                module.register_forward_pre_hook(_begin_call)
                module.register_forward_hook(_end_call, always_call=True)


def _begin_call(model: Any, _: Any) -> None:
    _calls.set((*_calls.get(), stack := ExitStack()))
    if not _in_pass.get():
        stack.enter_context(WorkingWeights(model).installed(torch.float32))


def _end_call(*_: Any) -> None:
    *outer, stack = _calls.get()
    _calls.set(tuple(outer))
    stack.close()


def _is_mixed(model: Any) -> bool:
    """Return whether 16-bit weights meet fp32 ones, other than LoRA's, which peft casts for."""
    named = list(model.named_parameters())
    wide = [p for name, p in named if p.requires_grad and "lora_" not in name]
    wide += [buffer for buffer in model.buffers() if buffer.ndim > 1]
    has_wide = any(x.dtype == torch.float32 for x in wide)
    return has_wide and any(p.dtype in HALF for _, p in named)


def _standing_for(master: Tensor, copy: Tensor) -> Tensor:
    return _Copy.apply(master, copy) if master.requires_grad and torch.is_grad_enabled() else copy


class _Copy(torch.autograd.Function):
    """A cast whose result has been computed already. Its gradient goes to the master."""

    @staticmethod
    def forward(ctx: Any, master: Tensor, copy: Tensor) -> Tensor:
        return copy.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None  # Autograd converts it to the master's dtype.

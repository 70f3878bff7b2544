"""Replace the convolutions and recurrences of a transformers model with ours.

No code here is specific to one model. Its mixers call a few functions that transformers defines in
each model's module, so that libraries of kernels can take their place. We wrap those. Outside our
own passes a wrapper only calls the original, so other users of the module see no change.

Inside a pass, each call becomes a `Recurrence`, and goes to the pass's `Recur`. That knows how the
tokens are laid out and where their states are, and need not know which op it runs.
"""

import logging
import sys
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial, wraps
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.activations import ACT2FN

from rl_engine import ops
from rl_engine.llm.model.attention_patch import UnpackableError, refuse_other_tensors


class Recurrence(NamedTuple):
    """One call of an op that carries a state from each token to the next."""

    key: Hashable
    """Identifies it among the calls of a pass, and again when its layer is recomputed."""
    inputs: tuple[Tensor, ...]
    """Each has a row for each token. The first has the shape of the result."""
    state_shape: tuple[int, ...]
    over_tree: Callable[..., tuple[Tensor, Tensor]]
    """`(offsets, *, parents, initial, finals) -> (out, states)`, as in `ops.gated_delta_rule`."""
    step: Callable[[Tensor, Tensor], Tensor]
    """`(states, slots) -> out`, as in `ops.gated_delta_step`."""


Recur = Callable[[Recurrence], Tensor]


def over_tree(offsets: Tensor, parents: Tensor | None = None) -> Recur:
    """Return the `Recur` for a tree whose roots begin their sequences."""
    return lambda call: call.over_tree(offsets, parents=parents)[0]


@dataclass
class _Pass:
    recur: Recur
    dtype: torch.dtype
    layer: int = 0
    """The address of the last convolution's weight. A mixer convolves before it scans."""


_current: ContextVar[_Pass | None] = ContextVar("recur", default=None)


def mixers_of(model: nn.Module) -> list[nn.Module]:
    """Return the modules whose convolution, and whose scan if they have one, we can replace."""

    def is_known(module: nn.Module) -> bool:
        names = {name for source in sources_of([module]) for name in vars(source)}
        scans = any(name.endswith("A_log") for name, _ in module.named_parameters())
        return "causal_conv1d_fn" in names and not (scans and names.isdisjoint(_SCANS))

    convolving = (m for m in model.modules() if any(map(_is_convolution, m.children())))
    return [module for module in convolving if is_known(module)]


def sources_of(mixers: Sequence[nn.Module]) -> set[ModuleType]:
    """Return the Python modules that hold the functions which these mixers call."""
    found = (sys.modules.get(kind.__module__) for m in mixers for kind in type(m).__mro__)
    return {source for source in found if source and "causal_conv1d_fn" in vars(source)}


@contextmanager
def recurrence_function(
    recur: Recur, dtype: torch.dtype, sources: set[ModuleType]
) -> Iterator[None]:
    """Send this thread's recurrences to `recur` during the block, with inputs of `dtype`."""
    for source in sources:
        for name, replacement in _REPLACEMENTS.items():
            own = vars(source).get(name)
            if own is not None and own not in _wrappers:
                setattr(source, name, _wrapped(own, replacement))
    token = _current.set(_Pass(recur, dtype))
    try:
        yield
    finally:
        _current.reset(token)


@contextmanager
def without_advice() -> Iterator[None]:
    """Keep transformers from advising kernels for the originals, which only a probe is running."""
    log, keeps = logging.getLogger("transformers.integrations.hub_kernels"), lambda _: False
    log.addFilter(keeps)
    try:
        yield
    finally:
        log.removeFilter(keeps)


_wrappers: set[Callable[..., Any]] = set()


def _wrapped(own: Callable[..., Any], replacement: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(own, updated=())
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        current = _current.get()
        return own(*args, **kwargs) if current is None else replacement(current, *args, **kwargs)

    _wrappers.add(wrapper)
    return wrapper


def _is_convolution(module: nn.Module) -> bool:
    return isinstance(getattr(module, "base_layer", module), nn.Conv1d)


def _convolution(
    current: _Pass,
    hidden_states: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    dilation: int = 1,
    **others: Any,
) -> Tensor:
    """`[1, C, T]` in and out."""
    refuse_other_tensors("convolution", others)
    if dilation != 1:
        raise UnpackableError("its convolution is dilated")
    (x,) = hidden_states
    x, fused = x.T, "silu" if activation in ("silu", "swish") else None
    current.layer = weight.data_ptr()
    call = Recurrence(
        key=(current.layer, "convolution"),
        inputs=(x,),
        state_shape=(weight.shape[1] - 1, len(weight)),
        over_tree=partial(ops.causal_conv, x, weight, bias, activation=fused),
        step=partial(ops.causal_conv_step, x, weight, bias, activation=fused),
    )
    out = current.recur(call).T[None]
    return out if fused or activation is None else ACT2FN[activation](out)


def _delta_rule(
    current: _Pass,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    chunk_size: int = 64,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    **others: Any,
) -> tuple[Tensor, None]:
    """`[1, T, heads, D]` in and out."""
    refuse_other_tensors("recurrence", {"initial_state": initial_state, **others})
    q, k, v = (x.squeeze(0).to(current.dtype) for x in (query, key, value))
    inputs, normalize = (q, k, v, g.squeeze(0), beta.squeeze(0)), use_qk_l2norm_in_kernel
    call = Recurrence(
        key=(current.layer, "scan"),
        inputs=(v, q, k, *inputs[3:]),
        state_shape=(v.shape[1], k.shape[2], v.shape[2]),
        over_tree=partial(ops.gated_delta_rule, *inputs, normalize=normalize),
        step=partial(ops.gated_delta_step, *inputs, normalize=normalize),
    )
    return current.recur(call).unsqueeze(0).to(query.dtype), None


def _state_space_scan(
    current: _Pass,
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    chunk_size: int = 256,
    D: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: Sequence[float] = (0.0, float("inf")),
    **others: Any,
) -> Tensor:
    """Mamba-2's scan, which is gated linear attention. `[1, T, heads, D]` in and out."""
    refuse_other_tensors("recurrence", others)
    x, dt = hidden_states.squeeze(0), dt.squeeze(0).float()
    dt = dt if dt_bias is None else dt + dt_bias
    dt = (nn.functional.softplus(dt) if dt_softplus else dt).clamp(*dt_limit)
    q, k, v = (y.to(current.dtype) for y in (C.squeeze(0), B.squeeze(0), x * dt[..., None]))
    g = A * dt
    call = Recurrence(
        key=(current.layer, "scan"),
        inputs=(v, q, k, g),
        state_shape=(v.shape[1], k.shape[2], v.shape[2]),
        over_tree=partial(ops.gated_linear_attention, q, k, v, g, scale=1.0),
        step=partial(ops.gated_linear_attention_step, q, k, v, g, scale=1.0),
    )
    out = current.recur(call).float()
    return (out if D is None else out.addcmul(D[:, None], x)).unsqueeze(0)


def _no_padding(*_: Any, **__: Any) -> None:
    """A packed row has no padding. The model would wait for the device to find that out."""


_SCANS: dict[str, Callable[..., Any]] = {
    "torch_chunk_gated_delta_rule": _delta_rule,
    "mamba2_chunk_scan": _state_space_scan,
}
_REPLACEMENTS: dict[str, Callable[..., Any]] = {
    "causal_conv1d_fn": _convolution,
    "create_recurrent_attention_mask": _no_padding,
    **_SCANS,
}

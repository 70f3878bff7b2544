"""Run MLPs and norms on a few tokens at a time, so that their temporaries stay small.

With gradients, each piece is checkpointed by itself. A module then keeps only its input, and the
backward pass holds the wide activations of one piece at a time.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_unflatten
from torch.utils.checkpoint import checkpoint

from rl_engine.llm.model import patching, tokenwise
from rl_engine.llm.model.tokenwise import Call, Tokenwise
from rl_engine.llm.model.working_weights import WorkingWeights, using

WHOLE_UP_TO = 2
"""A pass runs whole unless it has more tokens than this many of the MLP's pieces."""
NORM_PIECES = 8
"""The most pieces for a norm. It does so little work that more would be bound by their launches."""


def forwards(
    modules: Mapping[nn.Module, Tokenwise],
    fused: patching.Forwards,
    weights: WorkingWeights,
    tokens: int,
    mlp_tokens: int,
) -> patching.Forwards:
    """Return the replacements that run `modules` in pieces, in a pass over `tokens`.

    An MLP's pieces run its replacement in `fused`, if it has one. A fused norm needs no pieces.
    """
    if tokens <= WHOLE_UP_TO * mlp_tokens:
        return {}
    norm_tokens = max(WHOLE_UP_TO * mlp_tokens, -(-tokens // NORM_PIECES))
    return {
        module: partial(
            _in_pieces,
            module,
            fused.get(module) or partial(type(module).forward, module),
            weights,
            own.axis,
            mlp_tokens if own.is_mlp else norm_tokens,
            tokens,
        )
        for module, own in modules.items()
        if (own.is_mlp or module not in fused) and not tokenwise.is_observed(module)
    }


def _in_pieces(
    module: nn.Module,
    forward: Callable[..., Any],
    weights: WorkingWeights,
    axis: int,
    piece_tokens: int,
    pass_tokens: int,
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    whole = args, kwargs
    if not tokenwise.can_split(whole, axis):
        return forward(*args, **kwargs)
    size = max(tokenwise.length(whole, axis) * piece_tokens // pass_tokens, 2)
    calls = tokenwise.split(whole, axis, size)
    if not torch.is_grad_enabled():
        return tokenwise.join([forward(*a, **k) for a, k in calls], calls[0], axis)

    # A checkpointed layer's recomputation stops at the last tensor that the layer saved. All the
    # inputs are saved before any piece runs, so it stops short of an MLP that ends the layer.
    inputs = [_SavedCall(call) for call in calls]
    as_now = patching.as_now(module)
    autocast = _autocast_as_now(tokenwise.device(whole).type)
    trained = [
        (inner, name)
        for inner in module.modules()
        for name, p in inner._parameters.items()
        if p is not None and p.requires_grad and not p.is_leaf
    ]

    def run(saved: _SavedCall) -> Any:
        if (call := saved.take_first()) is not None:
            # With a link of its own to the masters, a piece's gradient is added to theirs in fp32.
            with using({place: weights.current(*place) for place in trained}):
                return forward(*call[0], **call[1])
        call = saved.unpack()
        with as_now(), autocast():
            return forward(*call[0], **call[1])

    piece: Callable[..., Any] = partial(checkpoint, use_reentrant=False, preserve_rng_state=False)
    return tokenwise.join([piece(partial(run, saved)) for saved in inputs], calls[0], axis)


def _autocast_as_now(kind: str) -> Callable[[], torch.autocast]:
    """`checkpoint` finds the device from its arguments, and a piece has none."""
    dtype, enabled = torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)
    return partial(torch.autocast, kind, dtype, enabled, cache_enabled=False)


class _SavedCall:
    """Arguments that autograd saves, so that a checkpoint around them drops and recomputes them."""

    def __init__(self, call: Call) -> None:
        leaves, self._structure = tree_flatten(call)
        self._others = [_Saving if isinstance(x, Tensor) else x for x in leaves]
        tensors = [x for x in leaves if isinstance(x, Tensor)]
        self._node = _Saving.apply(torch.empty(0, requires_grad=True), *tensors).grad_fn
        self._first: Call | None = call

    def take_first(self) -> Call | None:
        """Return the arguments themselves and let go of them. After that, return None."""
        call, self._first = self._first, None
        return call

    def unpack(self) -> Call:
        tensors = iter(self._node.saved_tensors)
        leaves = [next(tensors) if x is _Saving else x for x in self._others]
        return tree_unflatten(leaves, self._structure)


class _Saving(torch.autograd.Function):
    """A node that only saves tensors. No gradient reaches it. `anchor` makes autograd create it."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, *tensors: Tensor) -> Tensor:
        ctx.save_for_backward(*tensors)
        return torch.empty(0)

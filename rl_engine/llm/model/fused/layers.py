"""A decoder layer and its parts, computed with the fused ops.

`Norm`, `GatedNorm`, `GatedMlp` and `DecoderLayer` describe modules of a model. The classes that
begin with `Fused` are `forward` methods for those modules, made for one pass or one rollout.
"""

from collections.abc import Callable, Sequence
from functools import partial
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from rl_engine import ops
from rl_engine.llm.model.attention_patch import CachedAttend, Mask
from rl_engine.llm.model.fused.projection import Projection, Source


class Form(NamedTuple):
    """How the layers compute: in a whole pass, or in a decoding step."""

    dtype: torch.dtype
    project: Callable[[Sequence[nn.Module]], Projection]
    ops: ModuleType = ops
    """Or `ops.unchecked`, which has those that a decoding step repeats."""


class Norm(NamedTuple):
    """An RMSNorm, which scales by `offset + weight`."""

    module: Any
    eps: float
    offset: float

    @property
    def weight(self) -> Tensor:
        return self.module._parameters["weight"]

    def __call__(self, x: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        return ops.rms_norm(x, self.weight, eps=self.eps, offset=self.offset, dtype=dtype)

    def source(self, x: Tensor, dtype: torch.dtype) -> Source:
        function = partial(ops.rms_norm, eps=self.eps, offset=self.offset, dtype=dtype)
        return Source(function, (x, self.weight))


class GatedNorm(NamedTuple):
    """An RMSNorm with a factor of `silu(gate)` on its input, or else on its result."""

    norm: Norm
    gates_input: bool

    def __call__(self, x: Tensor, gate: Tensor) -> Tensor:
        if self.gates_input:
            return self.norm(ops.gated_activation(gate, x), x.dtype)
        return ops.gated_activation(gate, self.norm(x)).to(x.dtype)


class GatedMlp(NamedTuple):
    """`down(activation(gate(x)) * up(x))`."""

    module: nn.Module
    inputs: Sequence[Any]
    """The gate's layer and the other, or one layer that computes both."""
    output: Any
    activation: str


class Attention(NamedTuple):
    """Attention with its projections. The fields that are None are steps that it lacks."""

    module: nn.Module
    inputs: Sequence[nn.Module]
    """The layers for queries, keys and values, or one that computes all three."""
    output: nn.Module
    heads: tuple[int, int]
    """How many there are for queries, and for keys."""
    norms: tuple[Norm, Norm] | None
    """Those of queries and keys. They act on each head, or on all heads together."""
    rotates: bool
    scale: float | None
    softcap: float | None


class Branch(NamedTuple):
    """The norms around attention or the MLP."""

    before: Norm | None
    after: Norm | None


class DecoderLayer(NamedTuple):
    """Attention and then an MLP, each added to the residual stream."""

    module: nn.Module
    attention: Attention
    mlp: nn.Module
    """Any module of one input, such as a mixture of experts."""
    branches: tuple[Branch, Branch]
    gain: float
    """The factor on each branch."""


class FusedNorm:
    """A norm of the residual stream, which is computed along with the sum that comes before it.

    With no `dtype`, the result has the dtype of the input.
    """

    def __init__(self, norm: Norm, form: Form, dtype: torch.dtype | None = None) -> None:
        self._norm, self._ops, self._dtype = norm, form.ops, dtype
        self._ready: Sequence[Tensor] | None = None

    def add(self, x: Tensor, residual: Tensor) -> Tensor:
        """Return `x + residual`, and keep its norm for the next call."""
        norm = self._norm
        self._ready = both = self._ops.add_rms_norm(
            x, residual, norm.weight, eps=norm.eps, offset=norm.offset, dtype=self._dtype
        )
        return both[1]

    def __call__(self, hidden_states: Tensor) -> Tensor:
        ready, self._ready = self._ready, None
        if ready is not None and ready[1] is hidden_states:
            return ready[0]
        return self._norm(hidden_states, self._dtype)


class FusedMlp:
    """Keeps two of the four wide activations that the module itself would keep."""

    def __init__(self, mlp: GatedMlp, form: Form) -> None:
        self.module = mlp.module
        self._inputs, self._output = form.project(mlp.inputs), form.project([mlp.output])
        self._activate = partial(form.ops.gated_activation, activation=mlp.activation)

    def __call__(self, *args: Tensor, **kwargs: Tensor) -> Tensor:
        (x,) = (*args, *kwargs.values())
        return self.run(x)

    def run(self, x: Tensor, source: Source | None = None) -> Tensor:
        wide = self._inputs(x, source)
        gate, up = wide if len(wide) == 2 else wide[0].chunk(2, -1)
        return self._output(self._activate(gate, up), Source(self._activate, (gate, up)))[0]


class FusedAttention:
    def __init__(self, attention: Attention, form: Form) -> None:
        self._attention, self._to_cache = attention, form.ops.rotary_embedding_to_cache
        self._inputs, self._output = (
            form.project(attention.inputs),
            form.project([attention.output]),
        )

    def __call__(self, x: Tensor, source: Source | None, mask: Mask, tables: Any) -> Tensor:
        """Attend over `x` `[1, T, H]`. `tables` are the rotation's, each `[1, T, R]`."""
        own, attend, tokens = self._attention, mask.attend, x.shape[1]
        (heads, key_heads), projected = own.heads, self._inputs(x, source)
        if len(projected) == 1:
            size = projected[0].shape[-1] // (heads + 2 * key_heads)
            projected = projected[0].split([heads * size, key_heads * size, key_heads * size], -1)
        q, k, v = projected
        options: dict[str, Any] = {}
        if own.norms and len(own.norms[0].weight) == q.shape[-1]:
            q, k = own.norms[0](q), own.norms[1](k)
        elif own.norms:
            q_norm, k_norm = own.norms
            options = {"q_weight": q_norm.weight, "k_weight": k_norm.weight}
            options |= {"eps": q_norm.eps, "offset": q_norm.offset}
        q = q.view(tokens, heads, -1)
        k, v = k.view(tokens, key_heads, -1), v.view(tokens, key_heads, -1)
        cos, sin = (tables[0][0], tables[1][0]) if own.rotates else (None, None)
        scoring = {"scale": own.scale, "window": mask.window, "softcap": own.softcap}
        if type(attend) is CachedAttend:
            cache = next(attend.layers)
            q = self._to_cache(q, k, v, cos, sin, *cache, attend.slots, **options)
            out = attend.attention(q, *cache, **scoring)
        else:
            if own.rotates or options:
                q, k = ops.rotary_embedding(q, k, cos, sin, **options)
            out = mask.apply(own.module, q, k, v, **scoring)
        return self._output(out.reshape(1, tokens, -1))[0]


class FusedLayer:
    """Runs a layer in a packed pass. A pass of any other kind runs the module's own code.

    Attributes:
        first_norm: the norm of its input, if it has one.
        following: the norm that takes its output, if it is to compute that too.
    """

    def __init__(self, layer: DecoderLayer, form: Form) -> None:
        self._layer, self._dtype = layer, form.dtype
        self._attention = FusedAttention(layer.attention, form)
        self.first_norm, self._second_norm = (
            norm and FusedNorm(norm, form, form.dtype) for norm, _ in layer.branches
        )
        self.following: FusedNorm | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        layer, dtype = self._layer, self._dtype
        inputs = inputs_of(args, kwargs)
        if inputs is None:
            return type(layer.module).forward(layer.module, *args, **kwargs)
        hidden, mask, tables = inputs
        (first, after_attention), (second, after_mlp) = layer.branches
        wanted = torch.is_grad_enabled()

        x = self.first_norm(hidden) if self.first_norm else hidden
        source = first.source(hidden, dtype) if wanted and first else None
        x = self._finished(self._attention(x, source, mask, tables), after_attention)
        hidden = self._second_norm.add(x, hidden) if self._second_norm else hidden + x
        x = self._second_norm(hidden) if self._second_norm else hidden

        # The MLP may have another `forward` by now, which runs it in pieces.
        if isinstance(mlp := vars(layer.mlp).get("forward"), FusedMlp):
            x = mlp.run(x, second.source(hidden, dtype) if wanted and second else None)
        else:
            x = layer.mlp(x)
        x = self._finished(x, after_mlp)
        return self.following.add(x, hidden) if self.following else hidden + x

    def _finished(self, x: Tensor, norm: Norm | None) -> Tensor:
        x = norm(x) if norm else x
        return x if self._layer.gain == 1 else x * self._layer.gain


def inputs_of(args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Tensor, Mask, Any] | None:
    """Return a layer's hidden states, mask and rotary tables, if this call of it is packed."""
    mask = tables = None
    for value in (*args, *kwargs.values()):
        if type(value) is Mask:
            mask = value
        elif type(value) is tuple and len(value) == 2 and isinstance(value[0], Tensor):
            tables = value
    hidden = args[0] if args else kwargs.get("hidden_states")
    if mask is None or hidden is None or (tables and tables[0].requires_grad):
        return None
    return hidden, mask, tables


def fused_norm(module: nn.Module, norm: Norm | GatedNorm, *args: Any, **kwargs: Any) -> Any:
    """Run a norm outside any fused layer, if it is called as it was in its proof."""
    inputs = 2 if type(norm) is GatedNorm else 1
    if kwargs or len(args) != inputs or getattr(args[-1], "shape", None) != args[0].shape:
        return type(module).forward(module, *args, **kwargs)
    return norm(*args)


def fused_linear(
    layer: nn.Module, projection: Projection, x: Any, *args: Any, **kwargs: Any
) -> Any:
    """Run a linear layer outside any fused module, if the call is in the pass's precision."""
    autocast = torch.is_autocast_enabled(x.device.type)
    dtype = torch.get_autocast_dtype(x.device.type) if autocast else x.dtype
    if args or kwargs or dtype != projection.dtype:
        return type(layer).forward(layer, x, *args, **kwargs)
    return projection(x)[0]

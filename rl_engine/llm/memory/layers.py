"""What each token adds in a layer of attention and an MLP, counted from the layer's shapes.

The counts follow what autograd keeps in fused layers, and in those of Llama's kind that run their
own code. Other layers get a rough count from their widths, which `trace` replaces where it can.
"""

from collections.abc import Collection
from typing import Any, NamedTuple

from torch import nn
from transformers.pytorch_utils import Conv1D

from rl_engine.llm.memory.scan import Scan
from rl_engine.llm.model.experts import has_stacked_experts

_MIXER_BYTES = 48  # what a recurrent layer keeps for each unit that it projects a token to


class Layer(NamedTuple):
    """The bytes of one layer for each token."""

    kept: float
    """What it keeps for the backward pass."""
    backward: float
    """What its backward pass holds beyond that."""
    mlp_scratch: float
    """The most that the MLP holds with no gradient. A piece's backward pass holds twice that."""
    recomputed: float
    """The most that it holds as it is recomputed, beside a piece of its MLP."""
    forward: float
    """The same in a pass with no gradient."""
    keys: float
    """Its keys and values in a cache."""
    mlp_gradient: float
    """Not for each token but for a pass: the gradient of the MLP's own weights."""
    merged: float
    """For a pass too: experts with their adapter added to them."""
    states: tuple[tuple[int, ...], ...] = ()
    """For a sequence: the shape of each of its fp32 states in a cache."""
    scan: Scan | None = None
    scanning: float = 0
    """What it holds during the backward pass of that scan, beside the scan's own workspace."""


class LayerCounter:
    """Counts the bytes for a token in layers of one width.

    Args:
        own: the ids of the parameters that are trained.
        item, residual: the size of an element of an operand, and of what passes between layers.
        lean: the layers, the MLPs and the norms that run fused.

    Attributes:
        guessed: whether any layer so far was of another kind than the counts are made for.
    """

    def __init__(
        self,
        config: Any,
        width: int,
        *,
        own: Collection[int],
        adapted: Collection[nn.Module],
        item: int,
        residual: int,
        lean: Collection[nn.Module] = (),
    ) -> None:
        self.guessed = False
        self._config, self._width, self._own, self._adapted = config, width, own, adapted
        self._item, self._residual, self._fused = item, max(residual, item), set(lean)

    def count(self, layer: nn.Module) -> Layer:
        mixing = mlp = scratch = backward = merged = recurrent = 0.0
        queries = keys = 0
        normed, is_fused = False, layer in self._fused
        loose: list[nn.Module] = []
        states: list[tuple[int, ...]] = []
        for part in layer.children():
            if _is_norm(part):
                mixing += self._norm(part, self._width)
            elif "Attention" in type(part).__name__ and not hasattr(part, "A_log"):
                kept, queries, keys = self._attention(part)
                mixing, normed = mixing + kept, any(map(_is_norm, part.children()))
            elif any(isinstance(m, nn.Conv1d) or hasattr(m, "A_log") for m in part.modules()):
                recurrent += _MIXER_BYTES * sum(_shape(m)[1] for m in _linears([part]))
                states += _guessed_states(part)
                self.guessed = True
            else:
                loose.append(part)
        if loose:
            mlp, scratch, backward, merged = self._mlp(loose, is_fused)
        if is_fused:
            mixing, recomputed, forward = self._fused_mixing(layer, queries, keys, normed)
        else:
            recomputed, forward = self._working(queries, keys, normed)
        if sum(bool(_linears([part])) for part in loose) > 1:  # No one module can run in pieces.
            recomputed, forward = recomputed + mlp + backward, forward + scratch
        own = (p for part in loose for p in part.parameters() if id(p) in self._own)
        return Layer(
            mixing + recurrent + mlp,
            backward,
            scratch,
            recomputed + recurrent,
            forward + recurrent / 2,
            2 * keys * self._item,
            4 * sum(p.numel() for p in own),
            merged,
            tuple(states),
        )

    def _fused_mixing(
        self, layer: nn.Module, q: int, k: int, normed: bool
    ) -> tuple[float, float, float]:
        """Return `Layer.kept`, `Layer.recomputed` and `Layer.forward` of a fused layer.

        Beside its MLP, it keeps its two sums, the input of any further norm, and attention's inputs
        and result.
        """
        stream, narrow = self._residual * self._width, self._item * self._width
        heads = self._item * (q + k)
        attention = (2 + normed) * heads + 4 * getattr(self._config, "num_attention_heads", 1)
        further = (sum(map(_is_norm, layer.children())) - 2) * narrow
        in_mlp = attention + further + 2 * stream + (2 + (stream != narrow)) * narrow
        in_attention = attention + stream + narrow + 2 * heads
        forward = 2 * stream + narrow + 3 * heads
        return 2 * stream + further + attention, max(in_mlp, in_attention), forward

    def _working(self, q: int, k: int, normed: bool) -> tuple[float, float]:
        """Return `Layer.recomputed` and `Layer.forward`, for these widths of queries and keys.

        The factors are counts of live tensors, measured on layers of Llama and Qwen3. A layer's
        peak is either in its MLP's norm or in the backward pass of its attention.
        """
        h, n = self._width, int(normed)
        if self._residual != self._item:
            in_attention = 4 * h + (14 + 8 * n) * q + (4 + 6 * n) * k
            recomputed = max(24 * h + (4 + 2 * n) * (q + k), in_attention)
            return recomputed, 12 * h + (14 + 2 * n) * q + (4 + 2 * n) * k
        in_attention = 4 * h + (10 + 2 * n) * q + (6 + 2 * n) * k
        recomputed = max(13 * h + (4 + 2 * n) * (q + k), in_attention)
        return recomputed * (1 if self._item == 2 else 1.75), (
            6 * h + 8 * q + 4 * k
        ) * self._item / 2

    def _learns(self, module: nn.Module) -> bool:
        own = module.parameters(recurse=False)
        return module in self._adapted or any(id(p) in self._own for p in own)

    def _norm(self, norm: nn.Module, width: int, item: int | None = None) -> float:
        """Its own code keeps its input in fp32, and for a trained scale the normalised input."""
        if norm in self._fused:
            return (item or self._residual) * width
        if isinstance(norm, nn.LayerNorm) or not self._learns(norm):
            return 4 * width
        return (4 + (4 if "Gemma" in type(norm).__name__ else item or self._residual)) * width

    def _inputs(self, linears: list[nn.Module]) -> float:
        """The input that these layers share. Under autocast each keeps its own cast of it."""
        learning = sum(map(self._learns, linears))
        return self._item * self._width * min(learning, 1 if self._residual == self._item else 9)

    def _attention(self, attention: nn.Module) -> tuple[float, int, int]:
        """Return what it keeps, and the widths of its queries and its keys."""
        config, linears = self._config, _linears([attention])
        if not linears:
            return 0, 0, 0
        heads = getattr(config, "num_attention_heads", None) or getattr(config, "num_heads", 1)
        size = getattr(attention, "head_dim", None) or self._width // heads
        queries = heads * size
        keys = size * (getattr(config, "num_key_value_heads", None) or heads)
        # It may have gates, latents, sinks or the keys of another layer.
        projected = sum(_shape(m)[1] for m in linears)
        has_own = bool([*attention.parameters(recurse=False)])
        self.guessed |= has_own or projected != queries + 2 * keys + self._width
        kept: float = self._item * 2 * (queries + keys) + 4 * heads
        outputs = [m for name, m in attention.named_children() if name in _OUTPUT_NAMES]
        kept += self._inputs([m for m in linears if m not in outputs])
        for name, part in attention.named_children():
            if _is_norm(part):
                kept += self._norm(part, queries if name.startswith("q") else keys, self._item)
        return kept, queries, keys

    def _mlp(
        self, parts: list[nn.Module], in_fused_layer: bool
    ) -> tuple[float, float, float, float]:
        item, width, linears = self._item, self._width, _linears(parts)
        ups = [m for m in linears if _shape(m)[0] == width]
        downs = [m for m in linears if _shape(m)[0] != width] or ups[-1:]
        ups = [m for m in ups if m not in downs]
        inner = sum(_shape(m)[0] for m in downs)
        wide = sum(_shape(m)[1] for m in ups)
        gated = wide >= 2 * inner
        # A fused MLP computes again what it gives to its last layer, and a fused layer its input.
        lean = any(m in self._fused for part in parts for m in part.modules())
        elements = wide + (0 if lean else inner * (gated + any(map(self._learns, downs))))
        kept = float(item * elements)
        if not (in_fused_layer and self._fused.intersection(parts)):
            kept += self._inputs(ups[:1] if lean or in_fused_layer else ups)
        scratch, merged = float(item * (wide + inner)), 0.0
        chosen = getattr(self._config, "num_experts_per_tok", None) or 2
        for experts in (m for part in parts for m in part.modules() if hasattr(m, "num_experts")):
            stacks = [p for p in experts.parameters(recurse=False) if p.ndim == 3]
            own = sum(p[0].numel() for p in stacks) / width  # three times the inner width
            learns = self._learns(experts)
            kept += bool(stacks) * chosen * item * (own * (1 + learns / 3) + width * (1 + learns))
            scratch += bool(stacks) * chosen * (item * own + (2 * item + 4) * width)
            if experts in self._adapted and not has_stacked_experts(experts):
                merged += item * sum(p.numel() for p in stacks)
        return kept, scratch, scratch * (1 if lean else 2 / 3), merged


_OUTPUT_NAMES = ("o_proj", "out_proj", "c_proj", "dense", "proj")


def input_width(module: nn.Module) -> int:
    """Return the width that the first linear layer in a module takes."""
    return _shape(_linears([module])[0])[0]


def _guessed_states(mixer: nn.Module) -> list[tuple[int, ...]]:
    """A convolution keeps a window of its inputs, and Mamba a number for each of its decays."""
    kinds = (
        m.weight if isinstance(m, nn.Conv1d) else getattr(m, "A_log", None) for m in mixer.modules()
    )
    return [(x.numel(),) for x in kinds if x is not None]


def _is_norm(module: nn.Module) -> bool:
    return "Norm" in type(module).__name__


def _linears(parts: list[nn.Module]) -> list[nn.Module]:
    return [m for part in parts for m in part.modules() if isinstance(m, nn.Linear | Conv1D)]


def _shape(linear: Any) -> tuple[int, int]:
    """Return the widths of a linear layer's input and output."""
    if isinstance(linear, Conv1D):
        return linear.nx, linear.nf
    return linear.in_features, linear.out_features

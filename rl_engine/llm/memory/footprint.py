"""What a model's weights take, and what each token adds in a pass, read from its layers' shapes.

The model may be on the meta device. The counts for a token follow what autograd keeps in fused
layers, and in those of Llama's kind that run their own code. Other layers, such as recurrent ones,
get a rough count from their widths.
"""

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import nn
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.pytorch_utils import Conv1D

from rl_engine.llm.model import fused, multimodal
from rl_engine.llm.model.storage import HALF, count
from rl_engine.llm.model.working_weights import matmul_weights
from rl_engine.ops.frozen_linear import CPU_SLAB_ELEMENTS, GPU_SLAB_ELEMENTS

_MIXER_BYTES = 48  # what a recurrent layer keeps for each unit that it projects a token to
_MERGED_ADAPTERS = 1.2  # for each weight of an adapter. Most are zeros beside a diagonal.


@dataclass(frozen=True)
class Trained:
    """Which parts of a model are trained. The names are those that it has with no adapter."""

    own: Collection[str] = ()
    """Its own parameters."""
    adapted: Collection[str] = ()
    """The modules that an adapter wraps."""
    added: int = 0
    """The number of weights that the adapter adds."""


class Layer(NamedTuple):
    """The bytes of one layer for each token."""

    mixing: float
    """What attention and the norms keep for the backward pass."""
    mlp: float
    """What the MLP keeps."""
    mlp_scratch: float
    """The most that the MLP holds with no gradient. A piece's backward pass holds twice that."""
    mlp_backward: float
    """What its backward pass holds beyond what it has kept."""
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


@dataclass(frozen=True, kw_only=True)
class Footprint:
    """Sizes are in bytes, and counts in elements."""

    name: str
    count: int
    """The weights of the model, without an adapter."""
    frozen: float
    is_quantized: bool
    trained_count: int
    largest_trained: int
    copies: float
    """The 16-bit copies of fp32 weights."""
    merged_adapters: float
    """The adapters as decoding lays them side by side."""
    converting: float
    """What a product over a quantised or converted weight holds for a moment."""
    layers: Counter[Layer]
    """Each kind of layer, with how many there are."""
    width: int
    residual: int
    """The size of an element of what passes from layer to layer."""
    vocab: int
    trains_head: bool
    ties_head: bool
    casts_head: bool
    """Whether the head is frozen in another 16-bit dtype than that of the products."""
    can_recompute: bool
    recomputes: bool
    """Whether its owner has turned checkpointing on."""
    is_rough: bool
    """Whether some layer is of a kind whose activations are only guessed."""

    @property
    def keys(self) -> float:
        """The bytes of one token in the KV cache."""
        return sum(layer.keys * n for layer, n in self.layers.items())


def footprint_of(
    model: Any,
    trained: Trained,
    dtype: torch.dtype,
    *,
    on_gpu: bool,
    quantized: Mapping[str, float],
    packing: bool,
) -> Footprint:
    """Measure a model that has no adapter. `quantized` gives the bytes of such weights by name."""
    weights = dict(model.named_parameters())
    own = {id(weights[name]) for name in trained.own}
    sizes = {id(weights[name]): size for name, size in quantized.items()}
    counts = {id(p): count(p) for p in weights.values()}
    embedding = model.get_input_embeddings().weight
    head = getattr(model.get_output_embeddings(), "weight", embedding)
    native = id(embedding) not in own and embedding.dtype == dtype
    multiplied = {id(p): p for _, p in matmul_weights(model)}
    wide = [key for key, p in multiplied.items() if key in own or p.dtype == torch.float32]
    copied = sum(counts[key] for key in wide if key not in sizes) + trained.added
    converted = [
        counts[key] if (key in sizes and on_gpu) or p.ndim > 2 else min(counts[key], _slab(on_gpu))
        for key, p in multiplied.items()
        if key in sizes or (key not in own and p.dtype in HALF and p.dtype != dtype)
    ]
    layers = _layers(model)
    lean = fused.would_fuse(model, layers, packing=packing)
    counter = _LayerCounter(model, trained, own, dtype.itemsize, 2 if native else 4, lean)
    return Footprint(
        name=type(model).__name__,
        count=sum(counts.values()),
        frozen=sum(sizes.get(id(p), p.nbytes) for p in weights.values() if id(p) not in own),
        is_quantized=bool(quantized),
        trained_count=sum(counts[key] for key in own) + trained.added,
        largest_trained=max((counts[key] for key in own), default=0),
        copies=0 if dtype == torch.float32 else 2 * copied,
        merged_adapters=_MERGED_ADAPTERS * trained.added * dtype.itemsize * bool(lean),
        converting=max(converted, default=0) * dtype.itemsize,
        layers=Counter(map(counter.count, layers)),
        width=embedding.shape[-1],
        residual=dtype.itemsize if native else 4,
        vocab=len(head),
        trains_head=id(head) in own,
        ties_head=head is embedding,
        casts_head=id(head) not in own and head.dtype in HALF and head.dtype != dtype,
        can_recompute=any(isinstance(layer, GradientCheckpointingLayer) for layer in layers),
        recomputes=all(getattr(layer, "gradient_checkpointing", False) for layer in layers),
        is_rough=counter.guessed,
    )


def _slab(on_gpu: bool) -> int:
    return GPU_SLAB_ELEMENTS if on_gpu else CPU_SLAB_ELEMENTS


def _layers(model: Any) -> list[nn.Module]:
    """Return the repeated blocks of the language model."""
    skipped = multimodal.encoder_weights(model)

    def size(name: str, module: nn.Module) -> int:
        return sum(p.numel() for key, p in module.named_parameters(name) if key not in skipped)

    lists = [(n, m) for n, m in model.named_modules() if isinstance(m, nn.ModuleList)]
    return list(max(lists, key=lambda pair: size(*pair))[1]) if lists else [model]


class _LayerCounter:
    """Counts bytes for a token. `item` is the size of an operand, and `residual` of a layer's."""

    def __init__(
        self,
        model: Any,
        trained: Trained,
        own: set[int],
        item: int,
        residual: int,
        lean: set[nn.Module],
    ) -> None:
        self.guessed = False
        self._config, self._own = model.config.get_text_config(), own
        self._adapted = {m for name, m in model.named_modules() if name in trained.adapted}
        self._width = model.get_input_embeddings().weight.shape[-1]
        self._item, self._residual, self._fused = item, max(residual, item), lean

    def count(self, layer: nn.Module) -> Layer:
        mixing = mlp = scratch = backward = merged = recurrent = 0.0
        queries = keys = 0
        normed, is_fused = False, layer in self._fused
        loose: list[nn.Module] = []
        for part in layer.children():
            if _is_norm(part):
                mixing += self._norm(part, self._width)
            elif "Attention" in type(part).__name__ and not hasattr(part, "A_log"):
                kept, queries, keys = self._attention(part)
                mixing, normed = mixing + kept, any(map(_is_norm, part.children()))
            elif any(isinstance(m, nn.Conv1d) or hasattr(m, "A_log") for m in part.modules()):
                recurrent += _MIXER_BYTES * sum(_shape(m)[1] for m in _linears([part]))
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
            mixing + recurrent,
            mlp,
            scratch,
            backward,
            recomputed + recurrent,
            forward + recurrent / 2,
            2 * keys * self._item,
            4 * sum(p.numel() for p in own),
            merged,
        )

    def _fused_mixing(
        self, layer: nn.Module, q: int, k: int, normed: bool
    ) -> tuple[float, float, float]:
        """Return `Layer.mixing`, `Layer.recomputed` and `Layer.forward` of a fused layer.

        It keeps its two sums, the input of any further norm, and attention's inputs and result.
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
        """It keeps its input in fp32, and for a trained scale the normalised input too."""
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
        heads = getattr(config, "num_attention_heads", 1)
        size = getattr(attention, "head_dim", None) or self._width // heads
        queries = heads * size
        keys = size * (getattr(config, "num_key_value_heads", None) or heads)
        kept = self._item * 2 * (queries + keys) + 4 * heads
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
        scratch, merged = float(item * (wide + inner)), 0
        chosen = getattr(self._config, "num_experts_per_tok", None) or 2
        for experts in (m for part in parts for m in part.modules() if hasattr(m, "num_experts")):
            stacks = [p for p in experts.parameters(recurse=False) if p.ndim == 3]
            own = sum(p[0].numel() for p in stacks) / width  # three times the inner width
            learns = self._learns(experts)
            kept += bool(stacks) * chosen * item * (own * (1 + learns / 3) + width * (1 + learns))
            scratch += bool(stacks) * chosen * (item * own + (2 * item + 4) * width)
            merged += item * sum(p.numel() for p in stacks) * (experts in self._adapted)
        return kept, scratch, scratch * (1 if lean else 2 / 3), merged


_OUTPUT_NAMES = ("o_proj", "out_proj", "c_proj", "dense")


def _is_norm(module: nn.Module) -> bool:
    return "Norm" in type(module).__name__


def _linears(parts: list[nn.Module]) -> list[nn.Module]:
    return [m for part in parts for m in part.modules() if isinstance(m, nn.Linear | Conv1D)]


def _shape(linear: Any) -> tuple[int, int]:
    """Return the widths of a linear layer's input and output."""
    if isinstance(linear, Conv1D):
        return linear.nx, linear.nf
    return linear.in_features, linear.out_features

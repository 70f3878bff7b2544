"""What a model's weights take, and what each token adds in a pass, read from its layers' shapes.

The model may be on the meta device. Layers of plain attention are counted by `layers`. A model with
any other kind, such as recurrent ones, is measured by `trace`.
"""

import math
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import islice, repeat, takewhile
from typing import Any, NamedTuple

import torch
from torch import nn
from transformers.modeling_layers import GradientCheckpointingLayer

from rl_engine.llm.memory.layers import Layer, LayerCounter, input_width
from rl_engine.llm.memory.trace import Learns, Stem, trace
from rl_engine.llm.model import fused, multimodal, packability
from rl_engine.llm.model.storage import HALF, count
from rl_engine.llm.model.working_weights import matmul_weights
from rl_engine.ops.frozen_linear import CPU_SLAB_ELEMENTS, GPU_SLAB_ELEMENTS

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
    stacked: int = 0
    """How many of those are on stacks of experts."""


class Tower(NamedTuple):
    """A model's image encoder. Its tokens are patches."""

    layers: Counter[Layer]
    width: int
    patch: int
    """The numbers that a patch has in the processor's pixels."""
    features: int
    """The vectors that it gives the language model for each of that model's image tokens."""
    learns: bool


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
    experts: int
    """How many there are in all layers."""
    layers: Counter[Layer]
    """Each kind of layer, with how many there are."""
    after_scans: float
    """What the layers after the last one that scans keep for each token."""
    stem: Stem
    tower: Tower | None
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

    @cached_property
    def keys(self) -> float:
        """The bytes of one token in the KV cache."""
        return sum(layer.keys * n for layer, n in self.layers.items())

    @cached_property
    def states(self) -> float:
        """The bytes of one sequence's recurrent states."""
        return sum(4 * math.prod(x) * n for layer, n in self.layers.items() for x in layer.states)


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
    layers = _layers(model, weights.keys() - multimodal.encoder_weights(model)) or [model]
    lean = fused.would_fuse(model, layers, packing=packing)
    if lean and packing:  # RMSNorms run fused even in layers that run their own code.
        lean |= {m for x in layers for m in x.modules() if "RMSNorm" in type(m).__name__}
    adapted = {m for name, m in model.named_modules() if name in trained.adapted}
    residual = dtype if native else torch.float32
    counting = partial(
        LayerCounter, own=own, adapted=adapted, item=dtype.itemsize, residual=residual.itemsize
    )
    text = model.config.get_text_config()
    configs = text.per_layer_config if text.is_heterogeneous else repeat(text)
    counters = [counting(x, embedding.shape[-1], lean=lean) for x in islice(configs, len(layers))]
    counted = [counter.count(x) for counter, x in zip(counters, layers, strict=True)]
    stem, is_rough = Stem(), any(counter.guessed for counter in counters)

    def learns(module: nn.Module, weight: torch.Tensor) -> bool:
        return id(weight) in own or (module in adapted and weight.ndim > 1)

    can_trace = is_rough and packability.may_pack(model)
    if can_trace and (traced := trace(model, layers, learns, dtype, residual)):
        counted = [
            layer._replace(keys=cached.keys * dtype.itemsize, states=cached.states)
            for layer, cached in zip(counted, traced.cached, strict=True)
        ]
        if packing:  # A padded pass runs other code, but caches the same.
            pairs = zip(counted, traced.activations, strict=True)
            counted = [layer._replace(**measured._asdict()) for layer, measured in pairs]
            stem, is_rough = traced.stem, False
    # Decoding copies one of the two factors of an adapter on experts.
    merged = _MERGED_ADAPTERS * (trained.added - trained.stacked) * bool(lean) + trained.stacked / 2
    stacks = (p for x in layers for _, p in matmul_weights(x) if p.ndim == 3)
    return Footprint(
        name=type(model).__name__,
        count=sum(counts.values()),
        frozen=sum(sizes.get(id(p), p.nbytes) for p in weights.values() if id(p) not in own),
        is_quantized=bool(quantized),
        trained_count=sum(counts[key] for key in own) + trained.added,
        largest_trained=max((counts[key] for key in own), default=0),
        copies=0 if dtype == torch.float32 else 2 * copied,
        merged_adapters=merged * dtype.itemsize,
        experts=sum(map(len, stacks)) // 2,
        converting=max(converted, default=0) * dtype.itemsize,
        layers=Counter(counted),
        after_scans=sum(x.kept for x in takewhile(lambda x: not x.scan, reversed(counted))),
        stem=stem,
        tower=_tower(model, counting, learns),
        width=embedding.shape[-1],
        residual=residual.itemsize,
        vocab=len(head),
        trains_head=id(head) in own,
        ties_head=head is embedding,
        casts_head=id(head) not in own and head.dtype in HALF and head.dtype != dtype,
        can_recompute=any(isinstance(layer, GradientCheckpointingLayer) for layer in layers),
        recomputes=all(getattr(layer, "gradient_checkpointing", False) for layer in layers),
        is_rough=is_rough,
    )


def _slab(on_gpu: bool) -> int:
    return GPU_SLAB_ELEMENTS if on_gpu else CPU_SLAB_ELEMENTS


def _layers(model: Any, names: Collection[str]) -> list[nn.Module]:
    """Return the repeated blocks that hold the most of the weights with these names."""

    def size(name: str, module: nn.Module) -> int:
        return sum(p.numel() for key, p in module.named_parameters(name) if key in names)

    lists = {m: size(n, m) for n, m in model.named_modules() if isinstance(m, nn.ModuleList)}
    return list(max(lists, key=lists.__getitem__)) if any(lists.values()) else []


def _tower(model: Any, counting: Callable[..., LayerCounter], learns: Learns) -> Tower | None:
    """Describe the image encoder, if the model has one that is a transformer."""
    if not multimodal.takes_images(model.config):
        return None
    names, config = multimodal.vision_weights(model), model.config.vision_config
    attending = (name for name, m in model.named_modules() if "Attention" in type(m).__name__)
    prefixes = tuple(f"{name}." for name in attending)
    layers = _layers(model, {name for name in names if name.startswith(prefixes)})
    if not (layers and any(isinstance(m, nn.Linear) for m in layers[0].modules())):
        return None
    modules = [m for name, m in model.named_modules() if f"{name}.weight" in names]
    convolutions = [m for m in modules if isinstance(m, nn.Conv2d | nn.Conv3d)]
    embedders = (m for name, m in model.named_modules() if "patch_embed" in name)
    linears = [m for m in embedders if isinstance(m, nn.Linear)]
    width = input_width(layers[0])
    return Tower(
        # Under autocast its norms and its rotation work in fp32, whatever its weights are.
        layers=Counter(map(counting(config, width, residual=4).count, layers)),
        width=width,
        patch=next((m.weight[0].numel() for m in convolutions), 0)
        or next((m.in_features for m in linears), width),
        features=1 + len(getattr(config, "deepstack_visual_indexes", None) or ()),
        learns=any(learns(m, m.weight) for m in modules),
    )

"""A model's layers and what would be trained in them, found without loading a weight."""

import logging
import re
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file

from rl_engine.llm.config import TrainerConfig
from rl_engine.llm.memory.footprint import Footprint, Trained, footprint_of
from rl_engine.llm.model import checkpoint_files, loading, lora, multimodal
from rl_engine.llm.model import quantized as quantizing

_log = logging.getLogger(__name__)

_ADAPTER_WEIGHT = re.compile(r"(?:base_model\.model\.)?(.+?)(?:\.base_layer)*\.lora_.*")


@dataclass(frozen=True)
class Skeleton:
    """A model with no adapter: on the meta device, or else a view of one that is loaded."""

    model: Any
    adapter: Trained | None
    """What the adapter that it came with trains."""
    _footprints: dict[Any, Footprint] = field(default_factory=dict, compare=False)

    def footprint(
        self,
        config: TrainerConfig,
        dtype: torch.dtype,
        *,
        on_gpu: bool,
        trains: bool = True,
        packs: bool = True,
    ) -> Footprint:
        """Measure it once for each set of weights. Loading changes a caller's model in place."""
        settings = config.lora_rank, config.lora_targets, config.quantize, config.train_vision
        packs &= config.packing
        key = *settings, dtype, on_gpu, trains, packs
        if key not in self._footprints:
            trained = self._trained(config) if trains else self.adapter or Trained()
            sizes = quantizing.stored_bytes(self.model, config)
            self._footprints[key] = footprint_of(
                self.model, trained, dtype, on_gpu=on_gpu, quantized=sizes, packing=packs
            )
        return self._footprints[key]

    @property
    def config(self) -> Any:
        """The model's config, as `loading.load_config` gives it."""
        noted = self.adapter is not None and self.model.device.type != "meta"
        return quantizing.under_adapter(self.model.config, "none") if noted else self.model.config

    def bytes_on(self, device: torch.device) -> int:
        return sum(p.nbytes for p in self.model.parameters() if p.device == device)

    def _trained(self, config: TrainerConfig) -> Trained:
        model = self.model
        if self.adapter is not None:
            return self.adapter
        if (rank := config.lora_rank) is None:
            named = model.named_parameters()
            frozen = multimodal.encoder_weights(model)
            if config.train_vision:
                frozen -= multimodal.vision_weights(model)
            return Trained([name for name, p in named if p.requires_grad and name not in frozen])
        targets = lora.choose_targets(model, config)
        added = stacked = 0
        for module in map(model.get_submodule, targets.modules):
            plain = hasattr(module, "in_features")
            added += module.in_features + module.out_features if plain else sum(module.weight.shape)
        for name in targets.parameters:
            shape = model.get_parameter(name).shape
            own = shape[:-2].numel() * sum(shape[-2:]) * (1 + name.endswith(".gate_up_proj"))
            added, stacked = added + own, stacked + own * (len(shape) == 3)
        return Trained((), targets.wrapped_modules, rank * added, rank * stacked)


def skeleton_of(source: Any, kind: Any = None) -> Skeleton:
    """Build the skeleton of a name, a folder or a loaded model. `kind` is a transformers class."""
    if (name := loading.location(source)) is None:
        inner = source.get_base_model() if lora.has_adapter(source) else source
        if not getattr(source, "peft_config", None):
            return Skeleton(source, None)
        plain, (active, *_) = checkpoint_files.without_adapters(inner), source.peft_config
        named = source.named_parameters()
        sizes = {key: p.numel() for key, p in named if p.requires_grad or active in key.split(".")}
        return Skeleton(plain, _trained_by(sizes, plain))
    config = loading.load_config(name)
    with loading.reading(f"model {name}"):
        with torch.device("meta"):
            kind = kind or multimodal.auto_class(config)
            model = kind.from_config(config, dtype=_stored_dtype(config), trust_remote_code=False)
        if not (file := _adapter_file(name)):
            return Skeleton(model, None)
        return Skeleton(
            model, _trained_by({k: x.numel() for k, x in load_file(file).items()}, model)
        )


def reward_skeleton(source: Any) -> Skeleton:
    return skeleton_of(source, transformers.AutoModelForSequenceClassification)


def _adapter_file(name: str) -> Path | None:
    """Reading the config has fetched an adapter's files from the hub, so this need not."""
    if not checkpoint_files.find(name, "adapter_config.json", download=False):
        return None
    return checkpoint_files.find(name, "adapter_model.safetensors", download=False)


def _trained_by(sizes: dict[str, int], model: Any) -> Trained:
    """Describe an adapter from the names and sizes of its weights."""
    owners = {name: found[1] for name in sizes if (found := _ADAPTER_WEIGHT.fullmatch(name))}
    stacks = {name.rpartition(".")[0] for name, p in model.named_parameters() if p.ndim == 3}
    stacked = sum(sizes[name] for name, owner in owners.items() if owner in stacks)
    replaced = {re.sub(r"^base_model\.model\.|\.modules_to_save\.[^.]+", "", x) for x in sizes}
    own = {name: p.numel() for name, p in model.named_parameters() if name in replaced}
    added = sum(sizes.values()) - sum(own.values())
    return Trained(list(own), {*owners.values()}, added, stacked)


def _stored_dtype(config: Any) -> torch.dtype:
    """Return the dtype of most of the weights: from their files if these are at hand."""
    sizes: Counter[torch.dtype] = Counter()
    for tensor in checkpoint_files.stored_weights(config.name_or_path).values():
        if tensor.is_floating_point() and tensor.itemsize > 1:
            sizes[tensor.dtype] += tensor.numel()
    if sizes:
        return sizes.most_common(1)[0][0]
    if (declared := config.dtype or config.get_text_config().dtype) is None:
        _log.warning("the config of %s has no dtype, so the plan takes fp32", config.name_or_path)
    return declared or torch.float32

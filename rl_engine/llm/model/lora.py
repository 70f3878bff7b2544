"""LoRA adapters through peft, which is imported only for a run that has one."""

import dataclasses
import hashlib
import re
import sys
import warnings
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from rl_engine.backends import bnb
from rl_engine.errors import UserError, require
from rl_engine.llm.config import TrainerConfig
from rl_engine.llm.model import lora_targets, multimodal, storage
from rl_engine.llm.parallel import sharding

BASE_CHECKSUM = "base_checksum"
"""The one entry of an adapter's state that is not a weight."""


def check_installed() -> None:
    """Raise if peft is not installed. Call this before importing it."""
    require("peft", "llm", "LoRA needs peft")
    bnb.preload()


def has_adapter(model: Any) -> bool:
    """Return whether the model is a `PeftModel`, without importing peft."""
    peft = sys.modules.get("peft")
    return peft is not None and isinstance(model, peft.PeftModel)


def adapted(model: Any, config: TrainerConfig | None, saved: Collection[str] | None = None) -> Any:
    """Return the model with its own adapter made trainable, or with a new one if `config` asks.

    `saved` names the weights of a checkpoint that the new adapter must be able to take.
    """
    if not has_adapter(model) and getattr(model, "peft_config", None):
        model = _as_peft_model(model)
    if has_adapter(model):
        if config is not None:
            check_same(model.active_peft_config.to_dict(), config)
        _make_trainable(model)
    elif config is not None and config.lora_rank is not None:
        model = _with_new_adapter(model, config.lora_rank, config, saved)
    # peft moves a parameter that it adapts directly to the end of its module in each pass. The
    # base's checksum follows that order, so it must be the same before the first pass.
    for module in reversed(list(model.modules())):
        if hasattr(module, "base_layer") and hasattr(module, "parameter_name"):
            own = module.get_base_layer()._parameters
            own[module.parameter_name] = own.pop(module.parameter_name)
    return model


def choose_targets(model: Any, config: TrainerConfig) -> lora_targets.LoraTargets:
    """Return the layers of a new adapter. `train_vision` adds every linear one of the encoder."""
    targets = lora_targets.choose(model, config.lora_targets)
    modules, parameters = [], []
    for name in sorted(multimodal.vision_weights(model)) if config.train_vision else ():
        owner, _, own = name.rpartition(".")
        parent = model.get_submodule(owner.rpartition(".")[0])
        if own == "weight" and isinstance(model.get_submodule(owner), torch.nn.Linear):
            if not isinstance(parent, torch.nn.MultiheadAttention):  # It never calls its layer.
                modules.append(owner)
        elif own.endswith("projection_weight"):  # Gemma 3's projector is a bare matrix.
            parameters.append(name)
    return lora_targets.LoraTargets(
        targets.modules + modules, targets.parameters + parameters, targets.patterns + modules
    )


def check_same(adapter: dict[str, Any], config: TrainerConfig) -> None:
    """Raise unless the LoRA settings are unset or equal to those of the existing adapter."""
    for name, key in (("lora_rank", "r"), ("lora_alpha", "lora_alpha")):
        if getattr(config, name) not in (None, adapter.get(key)):
            raise _other_adapter(name, getattr(config, name), adapter.get(key))
    modules, parameters = adapter.get("target_modules") or (), adapter.get("target_parameters")
    aliases = lora_targets.FUSED_NAMES if parameters else {}

    def leaves(names: Iterable[str]) -> list[str]:
        own = (lora_targets.leaf(name.removesuffix(".weight")) for name in names)
        return sorted({aliases.get(name, name) for name in own})

    names = [modules] if isinstance(modules, str) else list(modules)
    theirs = leaves(names + list(parameters or ()))
    if config.lora_targets and leaves(config.lora_targets) != theirs:
        raise _other_adapter("lora_targets", list(config.lora_targets), theirs)


def weights(model: Any) -> dict[str, Tensor]:
    """Return the active adapter's weights and those that are trained with it, not copied."""
    active, found = model.active_adapters, {}
    for name, parameter in model.named_parameters():
        if parameter.requires_grad or not {*active}.isdisjoint(name.split(".")):
            # A lone adapter is saved without its name, and so comes back as "default".
            plain = name.replace(f".{active[0]}.", ".default.") if len(active) == 1 else name
            found[plain] = parameter.detach()
    return found


def state(model: Any) -> dict[str, Tensor]:
    """Return the adapter's `weights`, and a checksum of the base's."""
    digest = hashlib.sha256()
    quantized = {id(x.weight): x for x in model.modules() if storage.is_quantized(x)}
    for name, parameter in model.named_parameters():
        if not parameter.requires_grad and _is_of_base(model, name):
            layer = quantized.get(id(parameter))
            digest.update(_sums(parameter) if layer is None else layer.fingerprint())
    if getattr(model, "is_quantized", False):  # Some methods keep their weights in buffers.
        for name, tensor in model.named_buffers():
            module, _, own = name.rpartition(".")
            saved = own not in model.get_submodule(module)._non_persistent_buffers_set
            if saved and module.endswith(".base_layer"):
                digest.update(_sums(tensor))
    return weights(model) | {BASE_CHECKSUM: torch.tensor(list(digest.digest()), dtype=torch.uint8)}


def checksum(state: Mapping[str, Tensor]) -> str:
    """Return the base's checksum from an adapter's `state`, as text."""
    return bytes(state[BASE_CHECKSUM].tolist()).hex()


def trained_base_weights(model: Any) -> dict[str, Tensor]:
    """Return the base's weights that are trained with the adapter, such as biases or norms."""
    named = model.named_parameters()
    return {name: p.detach() for name, p in named if p.requires_grad and _is_of_base(model, name)}


def train_base_weights(model: Any, names: Collection[str]) -> None:
    """Make these weights of the base trainable, and freeze its others."""
    for name, parameter in model.named_parameters():
        if _is_of_base(model, name):
            parameter.requires_grad_(name in names)


def save(model: Any, folder: Path) -> None:
    """Write the active adapter, with an absolute path to its base."""
    active = model.active_adapters
    for settings in map(model.peft_config.get, active):
        if (base := settings.base_model_name_or_path) and Path(base).is_dir():
            settings.base_model_name_or_path = str(Path(base).resolve())
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Setting `save_embedding_layers`|Could not find a config")
        warnings.filterwarnings("ignore", "Unable to fetch remote file")
        model.save_pretrained(folder, selected_adapters=active)
    (folder / "README.md").unlink(missing_ok=True)  # a model card with nothing filled in
    if len(active) == 1 and (named := folder / active[0]).is_dir():
        for file in named.iterdir():
            file.rename(folder / file.name)
        named.rmdir()
    # peft leaves these out, but loads them from its file like any others.
    if trained := trained_base_weights(model):
        for file in list(folder.rglob("adapter_model.safetensors")):
            mapped = load_file(file) | trained
            own = {name: x.to("cpu", copy=True).contiguous() for name, x in mapped.items()}
            del mapped  # They are memory-mapped from the file.
            save_file(own, file, metadata={"format": "pt"})


def _sums(weight: Tensor) -> bytes:
    return storage.row_sums(sharding.full_tensor(weight)).cpu().numpy().tobytes()


def _with_new_adapter(
    model: Any, rank: int, config: TrainerConfig, saved: Collection[str] | None
) -> Any:
    import peft

    targets, alpha = choose_targets(model, config), config.lora_alpha or rank
    # A weight that stacks two layers gets twice the rank.
    doubled = [re.escape(name) for name in targets.parameters if name.endswith(".gate_up_proj")]
    layers: dict[str, Any] = {
        "target_modules": targets.patterns,
        "target_parameters": targets.parameters or None,
        "rank_pattern": dict.fromkeys(doubled, 2 * rank),
        "alpha_pattern": dict.fromkeys(doubled, 2 * alpha),
    }
    if chosen_by_peft := bool(
        saved and _adapted_modules(saved) not in (targets.wrapped_modules, set())
    ):
        # Runs of format 1 let peft choose the layers, and so may have adapted routers.
        layers = {"target_modules": list(config.lora_targets) or "all-linear"}
    # With no task, peft records the base's class, and does not load it as a text-only model.
    task = None if multimodal.is_multimodal(model.config) else "CAUSAL_LM"
    settings = peft.LoraConfig(task_type=task, r=rank, lora_alpha=alpha, **layers)  # type: ignore[arg-type]
    with warnings.catch_warnings():
        # peft corrects the first itself. The second is about merging, which `merged` handles.
        warnings.filterwarnings("ignore", "fan_in_fan_out is set|Model has `tie_word_embeddings")
        try:
            model = peft.get_peft_model(model, settings)
        except ValueError as error:
            cause = " ".join(str(error).split())
            raise UserError(
                f"peft cannot adapt this model: {cause:.300}. Choose its layers with --lora-targets"
            ) from error
    if not chosen_by_peft:  # peft shortens the names, and the short ones may match more layers.
        model.active_peft_config.target_modules = set(targets.patterns)
    if saved is None and not (torch.distributed.is_initialized() and torch.distributed.get_rank()):
        size = sum(p.numel() for p in model.parameters() if p.requires_grad)
        print(f"LoRA of rank {rank} with {size:,} weights on {targets}", file=sys.stderr)
    return model


def _adapted_modules(weights: Iterable[str]) -> set[str]:
    """Return the base's modules that these weights of an adapter belong to."""
    found = (
        re.fullmatch(r"base_model\.model\.(.+?)(\.base_layer)*\.lora_.*", name) for name in weights
    )
    return {match[1] for match in found if match}


def _is_of_base(model: Any, name: str) -> bool:
    return model.peft_config.keys().isdisjoint(name.split("."))


def _as_peft_model(model: Any) -> Any:
    """Wrap a model in which transformers, or another trainer, has left adapter layers."""
    import peft

    if len(model.peft_config) != 1:
        raise UserError("this model holds several adapters, so pass it as a peft.PeftModel")
    ((name, settings),) = model.peft_config.items()
    kept = {key: v.clone() for key, v in model.state_dict().items() if name in key.split(".")}
    if hasattr(settings, "init_lora_weights"):  # Some initialisations would rewrite the base.
        settings = dataclasses.replace(settings, init_lora_weights=True)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that the model is being adapted a second time
        wrapped = peft.get_peft_model(model, settings, adapter_name=name)
    model.load_state_dict(kept, strict=False)
    return wrapped


def _make_trainable(model: Any) -> None:
    if any(getattr(module, "merged_adapters", None) for module in model.modules()):
        raise UserError(
            "this model's adapter is merged into its base, where it gets no gradient. "
            "Call unmerge_adapter() first"
        )
    if model.active_peft_config.is_prompt_learning:
        return
    named = model.named_parameters()
    if not any(p.requires_grad and not _is_of_base(model, name) for name, p in named):
        model.set_requires_grad(model.active_adapters)  # peft loads an adapter frozen by default


def _other_adapter(name: str, ours: Any, theirs: Any) -> UserError:
    flag = "--" + name.replace("_", "-")
    return UserError(
        f"{flag} is {ours}, but the model already has an adapter with {theirs}. Leave out the "
        "LoRA settings to go on training it, or merge it first (rl-engine export) to add a new one"
    )

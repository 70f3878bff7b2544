"""Read and write the files of a transformers checkpoint, with the parts that loading drops."""

import copy
import json
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers import core_model_loading as conversion
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.modeling_utils import remove_tied_weights_from_state_dict

from rl_engine.llm.model import multimodal, storage

SHARD_BYTES = 1 << 30
"""The size of the files that `write_shards` makes, and so the host memory that it takes."""

_TEMPLATE_FILES = ("chat_template.json", "processor_config.json")
_PROCESSOR_FILES = (
    *_TEMPLATE_FILES,
    "preprocessor_config.json",
    "video_preprocessor_config.json",
    "audio_tokenizer_config.json",
)


@dataclass(frozen=True)
class Extras:
    """The parts of a checkpoint that are copied unchanged into every model saved from it.

    They are held in memory, since the checkpoint may be gone by the end of the run.
    """

    weights: dict[str, Tensor] = field(default_factory=dict)
    """Weights for which transformers has no layer, such as a multi-token prediction head."""
    files: dict[str, bytes] = field(default_factory=dict)
    """The processor's settings."""

    def __deepcopy__(self, memo: Any) -> "Extras":
        return self


def find(name: str, file: str, *, download: bool = True) -> Path | None:
    """Return the path of a file in a folder or in a model on the hub, or None if it has none."""
    if Path(name).is_dir():
        return Path(name, file) if Path(name, file).is_file() else None
    try:
        found = transformers.utils.cached_file(
            name, file, local_files_only=not download, _raise_exceptions_for_missing_entries=False
        )
    except (OSError, ValueError):
        if download:
            raise
        return None
    return Path(found) if found else None


def processor_template(name: str) -> str | None:
    """Return the chat template from the files that only a processor reads, if they have one."""
    for file in _TEMPLATE_FILES:
        if (path := find(name, file)) and (
            template := json.loads(path.read_bytes()).get("chat_template")
        ):
            return template
    return None


def extras_of(model: Any) -> Extras:
    """Return what `read_extras` found for a model, or for an adapter's base."""
    return getattr(model, "_rl_engine_extras", Extras())


def read_extras(model: Any, *, download: bool) -> None:
    """Read what `from_pretrained` skipped in the model's checkpoint, and attach it to the model."""
    name = model.name_or_path
    pretrained = name and hasattr(model, "_weight_conversions")
    if not pretrained or hasattr(model, "_rl_engine_extras"):
        return
    if (config := find(name, "config.json", download=False)) is None:
        return
    # A model that was loaded as another class, such as the language model alone, has dropped the
    # rest on purpose.
    own = type(model).__name__
    if own not in (json.loads(config.read_bytes()).get("architectures") or [own]):
        return
    wanted = _PROCESSOR_FILES if multimodal.is_multimodal(model.config) else ()
    paths = {file: find(name, file, download=download) for file in wanted}
    files = {file: path.read_bytes() for file, path in paths.items() if path}
    model._rl_engine_extras = Extras(
        _dropped_weights(without_adapters(model), stored_weights(name)), files
    )


def holds(name: str, model: Any) -> bool:
    """Return whether the checkpoint `name` has exactly the frozen weights of `model`.

    Of a layer that we quantised, it may instead have the weight that the layer was made from.
    """
    if not (stored := stored_weights(name) if name else {}):
        return False
    state = {k: x for k, x in model.state_dict(keep_vars=True).items() if not x.requires_grad}
    state = {k: x for k, x in state.items() if ".quant_state." not in k}  # settings, as JSON
    if not any(".quant_state." in key for key in stored):
        for prefix, module in model.named_modules():
            if getattr(module, "source_sums", None) is not None:
                if not _holds_source(stored, model, prefix):
                    return False
                state = {k: x for k, x in state.items() if not k.startswith(f"{prefix}.weight")}
    uses = Counter(tensor.data_ptr() for tensor in state.values())
    # Undoing a conversion copies the weights, so it is done for one layer at a time.
    for _, layer in groupby(state.items(), lambda item: re.findall(r"\.\d+\.", item[0])[:1]):
        for key, ours in conversion.revert_weight_conversion(model, dict(layer)).items():
            if (theirs := _stored_as(stored, model, key)) is None:
                if uses[ours.data_ptr()] < 2:  # Tied weights are stored under one name.
                    return False
            elif theirs.shape != ours.shape or not (theirs == ours.cpu()).all():
                return False
    return True


def write(model: Any, folder: Path) -> None:
    """Write the model's config, weights and extras."""
    weights, dropped = model.state_dict(), extras_of(model).weights
    if dropped:  # These still have their stored names, so convert only the others.
        weights = remove_tied_weights_from_state_dict(weights, model)
        weights = dropped | conversion.revert_weight_conversion(model, weights)
    # transformers loads generation defaults that it then refuses to save, such as a temperature
    # without do_sample. They are the model's own, so they are written as they came.
    plain = copy.copy(model)
    plain.generation_config = transformers.GenerationConfig()
    plain.save_pretrained(folder, state_dict=weights, save_original_format=not dropped)
    # transformers records the first weight's dtype, and would round wider ones to it on loading.
    if (widest := max((p.dtype for p in model.parameters()), key=_bits)) != model.dtype:
        for config in (plain.config, plain.config.get_text_config()):
            config.dtype = widest
        plain.config.save_pretrained(folder)
    write_settings(model, folder)


def write_shards(weights: Iterable[tuple[str, Tensor]], folder: Path) -> dict[Path, dict[str, int]]:
    """Write the weights as they come, and return the bytes of each, by its file and its name."""
    written: dict[Path, dict[str, int]] = {}
    shard: dict[str, Tensor] = {}

    def flush() -> None:
        save(shard, file := folder / f"model-{len(written)}.safetensors")
        written[file] = {name: x.nbytes for name, x in shard.items()}
        shard.clear()

    size = 0
    for name, tensor in weights:
        if shard and size + tensor.nbytes > SHARD_BYTES:
            flush()
            size = 0
        shard[name], size = tensor.cpu(), size + tensor.nbytes
    flush()
    return written


def save(tensors: Mapping[str, Tensor], file: Path) -> None:
    """Write one safetensors file, which whoever can read its folder can read."""
    seen, own = set(), {}
    for name, tensor in tensors.items():
        tensor = tensor.contiguous().cpu()
        memory = tensor.untyped_storage().data_ptr()
        own[name] = tensor.clone() if memory in seen else tensor  # safetensors refuses aliases
        seen.add(memory)
    save_file(own, file, metadata={"format": "pt"})
    file.chmod(file.parent.stat().st_mode & 0o644)  # safetensors makes it private


def write_settings(model: Any, folder: Path) -> None:
    """Write the model's generation defaults and its processor's files."""
    if (defaults := vars(model).get("generation_config")) is not None:
        defaults.to_json_file(folder / "generation_config.json")
    write_processor(model, folder)


def write_processor(model: Any, folder: Path) -> None:
    """Write the processor's files that came with the model."""
    for file, content in extras_of(model).files.items():
        (folder / file).write_bytes(content)


def _stored_as(stored: Mapping[str, Tensor], model: Any, key: str) -> Tensor | None:
    return stored.get(key, stored.get(key.removeprefix(f"{model.base_model_prefix}.")))


def _holds_source(stored: Mapping[str, Tensor], model: Any, name: str) -> bool:
    """Return whether one stored tensor is the weight that the layer `name` was quantised from."""
    layer = model.get_submodule(name)
    shape = [layer.out_features, layer.in_features][:: -1 if layer.transposed else 1]
    blank = {f"{name}.weight": torch.empty(shape, device="meta")}
    try:
        (key,) = conversion.revert_weight_conversion(model, blank)
    except (ValueError, RuntimeError, KeyError):  # It is stored in parts, or joined to others.
        return False
    if (theirs := _stored_as(stored, model, key)) is None or list(theirs.shape) != shape:
        return False
    return torch.equal(storage.row_sums(theirs), layer.source_sums.cpu())


def _bits(dtype: torch.dtype) -> int:
    return torch.finfo(dtype).bits if dtype.is_floating_point else 0


def stored_weights(name: str) -> dict[str, Tensor]:
    """Memory-map the tensors of a checkpoint whose safetensors files are on this machine."""
    files = [find(name, "model.safetensors", download=False)]
    if not files[0] and (index := find(name, "model.safetensors.index.json", download=False)):
        shards = set(json.loads(index.read_bytes())["weight_map"].values())
        files = [find(name, shard, download=False) for shard in sorted(shards)]
    return {key: x for file in files if file for key, x in load_file(file).items()}


def _dropped_weights(model: Any, stored: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Copy the stored tensors that belong to no module of the model."""
    rules = model._weight_conversions
    rules = get_model_conversion_mapping(model) if rules is None else rules
    renamings = [rule for rule in rules if isinstance(rule, conversion.WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, conversion.WeightConverter)]
    own, prefix = model.state_dict(), model.base_model_prefix

    def is_loaded(key: str) -> bool:
        return any(
            conversion.rename_source_key(key, *applied, prefix, own)[0] in own
            for applied in ((renamings, converters), ([], []))
        )

    return {key: tensor.clone() for key, tensor in stored.items() if not is_loaded(key)}


def without_adapters(module: Any) -> Any:
    """Return the module as it was before peft wrapped its layers, sharing its weights."""
    for wrapped in ("original_module", "base_layer"):
        if hasattr(module, wrapped):
            return without_adapters(getattr(module, wrapped))
    plain = object.__new__(type(module))  # copy.copy would call the constructor under FSDP
    vars(plain).update(vars(module))
    if vars(plain).pop("_hf_peft_config_loaded", False):
        plain._weight_conversions = None  # transformers has replaced them with the adapter's
    children = module._modules.items()
    plain._modules = {name: None if x is None else without_adapters(x) for name, x in children}
    return plain

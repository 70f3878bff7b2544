"""Write a model as a plain transformers checkpoint in one dtype, a layer at a time."""

import json
from collections.abc import Iterable
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from rl_engine.errors import UserError
from rl_engine.llm.data.chat_template.template import ChatTemplate
from rl_engine.llm.model import checkpoint_files, lora, merging, storage


def write(model: Any, tokenizer: Any, folder: Path, dtype: str = "fp32") -> None:
    """Write the model, dequantised and with any adapter merged in, and rounded once to `dtype`.

    It takes the memory of one layer in fp32 and of one shard, and leaves the model as it was.
    """
    merging.check_logits(model)
    inner = model.get_base_model() if lora.has_adapter(model) else model
    config, tied = merging.plain_config(model), _tied_weights(inner)
    if not all(tied.values()):
        config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = False
        tied = {}
    weights = _rounded(merging.named_weights(model, without=tied), dtype, inner)
    dropped = checkpoint_files.extras_of(inner).weights
    _write_weights(chain(weights, dropped.items()), folder)
    parts = (getattr(config, name, None) for name in config.sub_configs)
    for own in filter(None, (config, *parts)):
        own.dtype = storage.DTYPES[dtype]
    config.save_pretrained(folder)
    checkpoint_files.write_settings(inner, folder)
    tokenizer.save_pretrained(folder)
    ChatTemplate(tokenizer).save_generation_config(inner, folder)


def _tied_weights(model: Any) -> dict[str, bool]:
    """For each weight that loading would tie to another, whether the two are equal once merged."""
    plain = checkpoint_files.without_adapters(model)
    weights = plain.state_dict(keep_vars=True)

    def is_adapted(name: str) -> bool:
        parts = name.split(".")
        owners = (model.get_submodule(".".join(parts[:end])) for end in range(1, len(parts)))
        return any(map(merging.is_wrapper, owners))

    return {
        name: weights[name] is weights[source] and not (is_adapted(name) or is_adapted(source))
        for name, source in model.all_tied_weights_keys.items()
        if name in weights and source in weights
    }


def _rounded(weights: merging.Weights, name_of_dtype: str, model: Any) -> merging.Weights:
    """Cast the weights, except those that transformers would hold in fp32 beside that dtype."""
    dtype = storage.DTYPES[name_of_dtype]
    kept = [*(model._keep_in_fp32_modules_strict or ())]
    if dtype == torch.float16:
        kept += model._keep_in_fp32_modules or ()
    for name, weight in weights:
        if not weight.is_floating_point():
            yield name, weight
            continue
        rounded = weight.to(torch.float32 if any(part in name for part in kept) else dtype)
        if weight.numel() and _largest(rounded).isinf() and (size := _largest(weight)).isfinite():
            raise UserError(
                f"{name} holds {float(size):.3g}, which overflows {name_of_dtype}. Export with "
                f"--dtype {'bf16 or fp32' if dtype == torch.float16 else 'fp32'}"
            )
        yield name, rounded


def _largest(weight: Tensor) -> Tensor:
    return torch.stack(weight.aminmax()).abs().max()


def _write_weights(weights: Iterable[tuple[str, Tensor]], folder: Path) -> None:
    """Write one file, or shards and their index, under the names that transformers looks for."""
    shards = checkpoint_files.write_shards(weights, folder)
    if len(shards) == 1:
        next(iter(shards)).rename(folder / "model.safetensors")
        return
    places: dict[str, str] = {}
    for number, (file, sizes) in enumerate(shards.items(), 1):
        file = file.rename(folder / f"model-{number:05d}-of-{len(shards):05d}.safetensors")
        places |= dict.fromkeys(sizes, file.name)
    total = sum(sum(sizes.values()) for sizes in shards.values())
    index = {"metadata": {"total_size": total}, "weight_map": places}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2) + "\n")

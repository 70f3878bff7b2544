"""Export the policy's weights for vLLM, under a checkpoint's names or as a peft adapter."""

import json
import re
import shutil
import stat
import tempfile
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from torch import Tensor, nn

from rl_engine.errors import UserError
from rl_engine.llm.model import checkpoint_files, lora, merging, quantized
from rl_engine.llm.vllm.launch import lora_slot

_LORA_FACTOR = re.compile(r"(.+\.lora_[AB])\.[^.]+\.weight")


def named_weights(model: Any, dtype: torch.dtype, *, merged: bool = True) -> merging.Weights:
    """Yield each tensor under its name in a checkpoint, one layer at a time, matrices in `dtype`.

    A tied head is listed too, or vLLM would keep its old copy. A quantised base is dequantised,
    and an adapter is `merged` in fp32, or else left out. A sharded model must be inside
    `LanguagePolicy.whole`.
    """
    for name, tensor in merging.named_weights(model, merged=merged):
        matrix = tensor.ndim > 1 and tensor.is_floating_point()
        yield name, tensor.to(dtype) if matrix else tensor


def adapter_rank(model: Any) -> int | None:
    """Return the adapter's rank if vLLM can apply it itself: plain LoRA on inner linear layers."""
    if not lora.has_adapter(model) or len(model.active_adapters) != 1:
        return None
    settings, inner = model.active_peft_config, model.get_base_model()
    trained = [name for name, p in model.named_parameters() if p.requires_grad]
    layers = [module for module in inner.modules() if hasattr(module, "base_layer")]
    plain = (
        settings.peft_type == "LORA"
        and not (settings.rank_pattern or settings.alpha_pattern or settings.target_parameters)
        and all(_LORA_FACTOR.fullmatch(name) for name in trained)
        and all(isinstance(x.base_layer, nn.Linear) and not x.lora_variant for x in layers)
        and inner.get_output_embeddings() not in layers
    )
    return settings.r if plain and lora_slot(settings.r) else None


def check_servable(model: Any) -> None:
    """Raise if the base cannot be dequantised, or the adapter unties the head and the embedding."""
    quantized.check_dequantizable(model.config, "vLLM")
    if not lora.has_adapter(model):
        return
    inner = model.get_base_model()
    ends = inner.get_input_embeddings(), inner.get_output_embeddings()
    adapted = any(hasattr(end, "base_layer") or hasattr(end, "modules_to_save") for end in ends)
    if adapted and getattr(inner.config.get_text_config(), "tie_word_embeddings", False):
        raise UserError(
            "vLLM keeps this model's head tied to its embedding, and the adapter sets them apart. "
            "Leave both out of the adapter, or use --rollout builtin"
        )


class WeightExporter:
    """Writes folders for vLLM to read. Each has a new name, and all go when this object does."""

    def __init__(self, parent: str | None) -> None:
        with _writing(parent or tempfile.gettempdir()):
            if parent is not None:
                parent = str(Path(parent).expanduser().absolute())
                Path(parent).mkdir(parents=True, exist_ok=True)
            self._root = Path(tempfile.mkdtemp(prefix="rl-engine-weights-", dir=parent))
            # A server may run as another user, but a sticky folder such as /dev/shm is everyone's.
            if not (mode := self._root.parent.stat().st_mode) & stat.S_ISVTX and parent is not None:
                self._root.chmod(mode & 0o755)
        self._numbers = count()
        weakref.finalize(self, shutil.rmtree, self._root, ignore_errors=True)

    def model(self, weights: Iterable[tuple[str, Tensor]]) -> Path:
        """Write these weights as safetensors shards, and return their folder."""
        with self._folder("model") as folder:
            checkpoint_files.write_shards(weights, folder)
        return folder

    def adapter(self, model: Any) -> Path:
        """Write the adapter of a model that has an `adapter_rank`, and return its folder."""
        settings, (active,) = model.active_peft_config, model.active_adapters
        factors = {
            f"{match[1]}.weight": tensor.detach()
            for name, tensor in model.named_parameters()
            if (match := _LORA_FACTOR.fullmatch(name)) and name.endswith(f".{active}.weight")
        }
        described = {name: getattr(settings, name) for name in ("r", "lora_alpha", "use_rslora")}
        described["peft_type"] = "LORA"
        described["target_modules"] = sorted({name.split(".")[-3] for name in factors})
        with self._folder("adapter") as folder:
            checkpoint_files.save(factors, folder / "adapter_model.safetensors")
            (folder / "adapter_config.json").write_text(json.dumps(described))
        return folder

    @contextmanager
    def _folder(self, kind: str) -> Iterator[Path]:
        """Make a new folder, and delete the last one of its kind."""
        with _writing(self._root):
            for old in self._root.glob(f"{kind}-*"):
                shutil.rmtree(old, ignore_errors=True)
            folder = self._root / f"{kind}-{next(self._numbers)}"
            folder.mkdir()
            yield folder


@contextmanager
def _writing(folder: str | Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:
        raise UserError(
            f"cannot write the weights for vLLM under {folder}: {error}. Choose another place "
            "with --vllm-sync-dir"
        ) from error

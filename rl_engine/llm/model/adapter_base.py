"""Track the base model of an adapter: record it, find it again, and copy it into a run."""

import json
import os
import shutil
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from rl_engine.errors import UserError
from rl_engine.llm.model import checkpoint_files, lora, quantized
from rl_engine.runs import disk, read_checkpoint, read_config
from rl_engine.runs.published import KEPT_BASE, LATEST

_RECORD = "adapter_base.json"
# These ways to initialise an adapter change the base, and do so again on every load.
_INITS_THAT_CHANGE_THE_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga", "astra")


@dataclass(frozen=True)
class BaseRecord:
    """What an adapter's folder says about its base, beyond the name that peft stores."""

    checksum: str
    relative_path: str | None = None
    trained_weights: list[str] = field(default_factory=list)
    """The base's weights that were trained. The adapter holds them, and the checksum skips them."""
    quantize: str = "none"
    """How the base was quantised as it loaded. The adapter was trained on those weights."""


def write_record(model: Any, folder: Path) -> None:
    """Write the checksum and the relative path of the adapter's base into `folder`."""
    base = model.active_peft_config.base_model_name_or_path
    relative = None
    if base and Path(base).is_dir():
        with suppress(ValueError):  # on another drive
            relative = Path(os.path.relpath(base, folder.resolve())).as_posix()
    checksum, trained = lora.checksum(lora.state(model)), [*lora.trained_base_weights(model)]
    record = BaseRecord(checksum, relative, trained, quantized.applied_to(model))
    (folder / _RECORD).write_text(json.dumps(asdict(record), indent=2) + "\n")


def read_record(adapter: str) -> BaseRecord | None:
    """Read an adapter's record of its base. Return None if another program saved it."""
    if file := checkpoint_files.find(adapter, _RECORD):
        return BaseRecord(**json.loads(file.read_bytes()))
    # Runs of format 1 have no record, but their checkpoint holds the checksum.
    folder = Path(adapter)
    if folder.name == LATEST and _is_run(folder.parent):
        with suppress(UserError):
            checkpoint = read_checkpoint(folder.parent, only="model")
            if checkpoint and lora.BASE_CHECKSUM in (state := checkpoint[1]["model"]):
                return BaseRecord(lora.checksum(state), f"../{KEPT_BASE}", [*state])
    return None


def folder_beside(adapter: str, record: BaseRecord | None) -> str | None:
    """Return the base's folder, if it is still at its recorded path relative to the adapter."""
    if record is None or record.relative_path is None or not Path(adapter).is_dir():
        return None
    folder = Path(adapter, record.relative_path).resolve()
    return str(folder) if (folder / "config.json").is_file() else None


def fits(model: Any, record: BaseRecord) -> bool:
    """Return whether a loaded adapter is on the base that the record describes."""
    lora.train_base_weights(model, record.trained_weights)
    return lora.checksum(lora.state(model)) == record.checksum


def keep(model: Any, tokenizer: Any, run: Path, *, just_read: bool) -> None:
    """Copy the base into the run's folder, unless it can be found again where it came from.

    A base inside a run is copied, since a run replaces its `model/` when it is resumed. A model
    that was not `just_read` from its files may have been changed in memory, or have no files.
    """
    base = checkpoint_files.without_adapters(model.get_base_model())
    source, kept = base.name_or_path, run.resolve() / KEPT_BASE
    folder = Path(source).resolve() if source and Path(source).is_dir() else None
    if just_read and folder == kept:
        return
    in_a_run = folder is not None and any(map(_is_run, folder.parents))
    deleted = folder is None and Path(source).is_absolute()
    if not (in_a_run or deleted) and (just_read or checkpoint_files.holds(source, base)):
        return
    if not (kept.is_dir() and checkpoint_files.holds(str(kept), base)):
        with disk.replace_folder(kept) as new:
            if folder is not None and in_a_run:
                with suppress(FileNotFoundError):  # The other run is replacing it just now.
                    _link_files(folder, new)
            if not ((new / "config.json").is_file() and checkpoint_files.holds(str(new), base)):
                for file in new.iterdir():
                    file.unlink()
                checkpoint_files.write(base, new)
                quantized.write_source_sums(base, new)
                tokenizer.save_pretrained(new)
    for settings in model.peft_config.values():
        settings.base_model_name_or_path, settings.revision = str(kept), None
        if rewrites_base(getattr(settings, "init_lora_weights", None)):
            settings.init_lora_weights = True  # The kept base has been rewritten already.


def rewrites_base(init_lora_weights: Any) -> bool:
    """Return whether an adapter with this setting changes its base as it loads."""
    return str(init_lora_weights).lower().startswith(_INITS_THAT_CHANGE_THE_BASE)


def _link_files(source: Path, target: Path) -> None:
    """Hard-link the weights of `source` into `target`, and copy its other files.

    Small files are not linked, since editing one would change it under both names.
    """
    for file in filter(Path.is_file, source.iterdir()):
        if file.suffix == ".safetensors":
            with suppress(OSError):
                os.link(file.resolve(), target / file.name)
                continue
        shutil.copyfile(file, target / file.name)


def _is_run(folder: Path) -> bool:
    try:
        read_config(folder)
    except UserError:
        return False
    return True

"""Load a model's processor for images and text, and give the files that describe it.

transformers' own loader also builds the parts for video and sound, which need torchvision. No run
uses them, so the processor's class is built here without them.
"""

import copy
import dataclasses
import importlib
import importlib.util
import inspect
import json
import re
import sys
from collections.abc import Mapping
from typing import Any
from unittest import mock

import transformers
from huggingface_hub.dataclasses import validate_typed_dict
from transformers.models.auto.image_processing_auto import AutoImageProcessor
from transformers.models.auto.processing_auto import PROCESSOR_MAPPING_NAMES

from rl_engine.errors import UserError
from rl_engine.llm.data.image_settings import CHOSEN, imposed_settings
from rl_engine.llm.model import checkpoint_files, lora

SETTINGS, IMAGE_SETTINGS = "processor_config.json", "preprocessor_config.json"
_TEMPLATE = "chat_template.json"
_MODULES: Mapping[str, str] = transformers._class_to_module  # type: ignore[attr-defined]


def is_processor(value: Any) -> bool:
    """Return whether `value` is a processor, which holds a tokenizer, and not a tokenizer."""
    return hasattr(value, "image_processor") and hasattr(value, "tokenizer")


def is_stored_in(name: str) -> bool:
    """Return whether a folder, or a model on the hub, has the settings of an image processor."""
    return bool(_stored(name, IMAGE_SETTINGS) or "image_processor" in _stored(name, SETTINGS))


def read(name: str, tokenizer: Any, model_type: str) -> Any:
    """Load the processor that is stored in `name`, around `tokenizer`."""
    settings = _stored(name, SETTINGS)
    named = (x.get("processor_class") for x in (settings, _stored(name, IMAGE_SETTINGS)))
    class_name = next(filter(None, named), None) or PROCESSOR_MAPPING_NAMES[model_type]
    images = settings.get("image_processor") or _stored(name, IMAGE_SETTINGS)
    pillow = re.sub("Fast$|Pil$", "", images.get("image_processor_type", "")) + "Pil"
    if pillow in _MODULES and not transformers.utils.is_torchvision_available():
        image_processor = image_processor_class(pillow).from_pretrained(name)
    else:
        image_processor = AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
    return assemble(class_name, image_processor, tokenizer, settings)


def image_processor_class(name: str) -> Any:
    """Import an image processor. transformers 5.17 hides some that need no torchvision."""
    return getattr(importlib.import_module(f"transformers.{_MODULES[name]}"), name)


def assemble(
    class_name: str, image_processor: Any, tokenizer: Any, settings: Mapping[str, Any]
) -> Any:
    """Build one of transformers' processors with no other parts than these two."""
    kind = _imported(class_name)
    accepted = inspect.signature(kind.__init__).parameters
    arguments = {key: value for key, value in settings.items() if key in accepted}
    arguments |= dict.fromkeys(kind.get_attributes())
    arguments |= {"image_processor": image_processor, "tokenizer": tokenizer}
    arguments["chat_template"] = tokenizer.chat_template
    processor = kind.__new__(kind)
    with (
        mock.patch.object(processor, "check_argument_for_proper_class"),  # It refuses a None.
        # SmolVLM's processor insists on this package, with which it counts a video's frames.
        mock.patch.object(sys.modules[kind.__module__], "num2words", str, create=True),
    ):
        processor.__init__(**arguments)
    return processor


def settings_of(processor: Any) -> dict[str, Any]:
    """Return all the settings that apply to its images, as JSON values."""
    settings = json.loads(processor.image_processor.to_json_string()) | imposed_settings(processor)
    return {key: value for key, value in settings.items() if key != "processor_class"}


def with_recorded(processor: Any, settings: Mapping[str, Any]) -> Any:
    """Return a copy of the processor with exactly these settings, which `settings_of` gave."""
    changed = copy.copy(processor)
    changed.image_processor = type(processor.image_processor)(**copy.deepcopy(dict(settings)))
    return changed


def with_settings(processor: Any, settings: Mapping[str, Any]) -> Any:
    """Return a copy of the processor whose image processor has these settings, as chosen."""
    own = processor.image_processor
    stored = copy.deepcopy(own.to_dict())
    typed = own.valid_kwargs.__annotations__.keys() - {"return_tensors", "device"}
    if unknown := sorted(settings.keys() - typed - stored.keys()):
        raise UserError(
            f"--processor-kwargs has {unknown[0]!r}, which {type(own).__name__} does not take. "
            f"It takes {', '.join(sorted(typed))}"
        )
    if "size" in settings:  # Qwen's stored bounds would replace it.
        stored = {key: x for key, x in stored.items() if key not in ("min_pixels", "max_pixels")}
    stored[CHOSEN] = sorted({*stored.get(CHOSEN, ()), *settings})
    changed = copy.copy(processor)
    try:
        validate_typed_dict(own.valid_kwargs, {k: x for k, x in settings.items() if k in typed})
        changed.image_processor = type(own)(**stored | copy.deepcopy(dict(settings)))
    except Exception as error:  # the validator's own, and each image processor's
        cause = " ".join(str(error).split())
        raise UserError(f"{type(own).__name__} refuses --processor-kwargs: {cause:.300}") from None
    return changed


def attach(model: Any, processor: Any) -> None:
    """Have `model`, or its base, saved with this processor in place of its own."""
    _attach_files(model, files(processor, checkpoint_files.extras_of(model).files))


def attach_stored(model: Any, adapter: str) -> None:
    """Have the base `model` saved with the processor that its adapter was trained with, if any."""
    paths = {
        x: checkpoint_files.find(adapter, x, download=False) for x in (SETTINGS, IMAGE_SETTINGS)
    }
    if own := {file: path.read_bytes() for file, path in paths.items() if path}:
        kept = dict(checkpoint_files.extras_of(model).files)
        if not checkpoint_files.find(adapter, _TEMPLATE, download=False):
            kept.pop(_TEMPLATE, None)
        _attach_files(model, kept | own)


def _attach_files(model: Any, contents: dict[str, bytes]) -> None:
    inner = model.get_base_model() if lora.has_adapter(model) else model
    inner._rl_engine_extras = dataclasses.replace(checkpoint_files.extras_of(inner), files=contents)


def files(processor: Any, source: Mapping[str, bytes]) -> dict[str, bytes]:
    """Return a checkpoint's processor files, `source`, with the settings of this processor."""
    own = {key: value for key, value in processor.to_dict().items() if value is not None}
    written = {
        SETTINGS: json.loads(source.get(SETTINGS, b"{}")) | own,
        IMAGE_SETTINGS: own["image_processor"] | {"processor_class": own["processor_class"]},
    }
    # The template is saved with the tokenizer, and either of these would take its place.
    written[SETTINGS].pop("chat_template", None)
    kept = {file: content for file, content in source.items() if file != _TEMPLATE}
    return kept | {
        file: json.dumps(content, indent=2, sort_keys=True).encode()
        for file, content in written.items()
    }


def _stored(name: str, file: str) -> dict[str, Any]:
    path = checkpoint_files.find(name, file)
    return json.loads(path.read_bytes()) if path else {}


def _imported(name: str) -> Any:
    """Import a class of transformers' from its own module, with or without torchvision.

    Some processors take a size formula from their torchvision image processor, and are hidden
    without it. The Pillow one has the same formula.
    """
    if (module := _MODULES.get(name)) is None:
        raise ValueError(f"transformers has no class {name}, and no remote code is run")
    package, _, file = f"transformers.{module}".rpartition(".")
    replaced = f"{package}.image_{file}"
    pillow = replaced.replace(".image_processing_", ".image_processing_pil_")
    lacks = not transformers.utils.is_torchvision_available() and replaced not in sys.modules
    if stands_in := lacks and importlib.util.find_spec(pillow) is not None:
        sys.modules[replaced] = importlib.import_module(pillow)
    try:
        return getattr(importlib.import_module(f"{package}.{file}"), name)
    finally:
        if stands_in:
            del sys.modules[replaced]

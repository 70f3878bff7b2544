"""Load a model's processor for images and text, and give the files that describe it.

transformers' own loader also builds the parts for video and sound, which need torchvision. No run
uses them, so the processor's class is built here without them.
"""

import copy
import importlib
import importlib.util
import inspect
import json
import sys
from collections.abc import Mapping
from typing import Any
from unittest import mock

import transformers
from transformers.models.auto.configuration_auto import model_type_to_module_name
from transformers.models.auto.processing_auto import PROCESSOR_MAPPING_NAMES

from rl_engine.errors import UserError
from rl_engine.llm.model import checkpoint_files

SETTINGS, IMAGE_SETTINGS = "processor_config.json", "preprocessor_config.json"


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
    image_processor = transformers.AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
    return assemble(class_name, image_processor, tokenizer, settings)


def assemble(
    class_name: str, image_processor: Any, tokenizer: Any, settings: Mapping[str, Any]
) -> Any:
    """Build one of transformers' processors with no other parts than these two."""
    kind = _processor_class(class_name)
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


def with_settings(processor: Any, settings: Mapping[str, Any]) -> Any:
    """Return a copy of the processor whose image processor has these settings."""
    own = processor.image_processor
    stored = copy.deepcopy(own.to_dict())
    known = {*stored, *own.valid_kwargs.__annotations__} - {"return_tensors"}
    if unknown := sorted(settings.keys() - known):
        raise UserError(
            f"--processor-kwargs has {unknown[0]!r}, which {type(own).__name__} does not take. "
            f"It takes {', '.join(sorted(own.valid_kwargs.__annotations__))}"
        )
    if "size" in settings:  # Qwen's stored bounds would replace it.
        stored = {key: x for key, x in stored.items() if key not in ("min_pixels", "max_pixels")}
    changed = copy.copy(processor)
    changed.image_processor = type(own)(**stored | copy.deepcopy(dict(settings)))
    # These processors pass their own defaults in each call, over the image processor's settings.
    changed.images_kwargs = _call_defaults(processor, settings)
    return changed


def _call_defaults(processor: Any, settings: Mapping[str, Any]) -> dict[str, Any]:
    defaults = getattr(processor, "images_kwargs", {})
    return {key: settings.get(key, value) for key, value in defaults.items()}


def files(processor: Any, source: Mapping[str, bytes]) -> dict[str, bytes]:
    """Return a checkpoint's processor files, `source`, with the settings of this processor."""
    own = {key: value for key, value in processor.to_dict().items() if value is not None}
    written = {
        SETTINGS: json.loads(source.get(SETTINGS, b"{}")) | own,
        IMAGE_SETTINGS: own["image_processor"] | {"processor_class": own["processor_class"]},
    }
    # The template is saved with the tokenizer, and either of these would take its place.
    written[SETTINGS].pop("chat_template", None)
    kept = {file: content for file, content in source.items() if file != "chat_template.json"}
    return kept | {
        file: json.dumps(content, indent=2, sort_keys=True).encode()
        for file, content in written.items()
    }


def _stored(name: str, file: str) -> dict[str, Any]:
    path = checkpoint_files.find(name, file)
    return json.loads(path.read_bytes()) if path else {}


def _processor_class(name: str) -> Any:
    """Import a processor's class, with or without torchvision.

    Some import a size formula from their torchvision image processor, which the Pillow one has too.
    """
    types = [key for key, value in PROCESSOR_MAPPING_NAMES.items() if value == name]
    for family in map(model_type_to_module_name, types):
        package = f"transformers.models.{family}"
        module, pillow = (
            f"{package}.processing_{family}",
            f"{package}.image_processing_pil_{family}",
        )
        if importlib.util.find_spec(module) is None:
            continue
        replaced = f"{package}.image_processing_{family}"
        stands_in = (
            not transformers.utils.is_torchvision_available() and replaced not in sys.modules
        )
        if stands_in := stands_in and importlib.util.find_spec(pillow) is not None:
            sys.modules[replaced] = importlib.import_module(pillow)
        try:
            if kind := getattr(importlib.import_module(module), name, None):
                return kind
        finally:
            if stands_in:
                del sys.modules[replaced]
    raise ValueError(f"transformers has no processor named {name}")

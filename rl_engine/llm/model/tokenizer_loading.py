"""Find and load a model's tokenizer or processor, with the chat template to use."""

import copy
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import transformers

from rl_engine.errors import UserError
from rl_engine.llm.model import checkpoint_files
from rl_engine.llm.model import processor as processors
from rl_engine.llm.model.loading import (
    adapter_settings,
    file_of,
    load_config,
    location,
    reading,
    sources_of,
)

_TOKENIZER_FILES = ("tokenizer*", "vocab*", "*.model", "tekken.json")


def has_tokenizer(model: Any) -> bool:
    """Return False for a folder with no tokenizer files, unless it is an adapter whose base has."""
    if (name := location(model)) is None:
        return True
    places = [name, *(source.name for source in sources_of(name, adapter_settings(name)))]
    return any(
        not Path(place).is_dir() or any(any(Path(place).glob(x)) for x in _TOKENIZER_FILES)
        for place in places
    )


def load_tokenizer(tokenizer: Any, model: Any) -> Any:
    """Load the tokenizer given, or else the one stored with the model or with an adapter's base."""
    if processors.is_processor(tokenizer):
        return _with_template(tokenizer.tokenizer, tokenizer.chat_template)
    if tokenizer is None:
        tokenizer = model if location(model) else model.config.name_or_path
        if not tokenizer:
            raise UserError("this model was made in memory, so pass its tokenizer as tokenizer=")
    if (name := location(tokenizer)) is None:
        if not hasattr(tokenizer, "get_vocab"):
            raise UserError(
                f"tokenizer must be a name, a folder or a tokenizer, got {type(tokenizer).__name__}"
            )
        return _with_processor_template(tokenizer, getattr(tokenizer, "name_or_path", ""))
    adapter = adapter_settings(name)
    if adapter is not None and file_of(name, "tokenizer_config.json"):
        adapter = None
    name, options, _ = sources_of(name, adapter)[0]
    with reading(f"the tokenizer of {name}"):
        # Where mistral-common is installed, its tokenizer would be chosen, which has no template.
        loaded = transformers.AutoTokenizer.from_pretrained(name, mistral_format=False, **options)
    # With no tokenizer files, transformers may return one that has only its special tokens.
    if len(loaded) <= len(loaded.all_special_ids) + 1:
        raise UserError(f"{name} holds no tokenizer; save one there with save_pretrained")
    return _with_processor_template(loaded, name)


def load_processor(
    given: Any, model: Any, settings: Mapping[str, Any], recorded: Mapping[str, Any] | None = None
) -> Any:
    """Load the processor `given`, or else the one stored with that tokenizer or with the model.

    `settings` replace those of its image processor. Those `recorded` by a run replace all of a
    stored one's. Its tokenizer has the template to use: the processor's, unless a loaded tokenizer
    was given.
    """
    tokenizer = load_tokenizer(given, model)
    if processors.is_processor(given):
        processor = copy.copy(given)
        processor.tokenizer, processor.chat_template = tokenizer, tokenizer.chat_template
    else:
        own = location(model) or model.config.name_or_path
        names = filter(None, (location(given), own, getattr(tokenizer, "name_or_path", None)))
        places = (x for name in names for x in (name, *_bases(name)))
        with reading(f"the processor of {own or 'this model'}"):
            if (name := next(filter(processors.is_stored_in, places), None)) is None:
                raise UserError(
                    "it has no preprocessor_config.json. Save its processor beside it, or pass "
                    "the processor as tokenizer="
                )
            if given is None or location(given) == name:
                tokenizer = _with_template(tokenizer, checkpoint_files.processor_template(name))
            processor = processors.read(name, tokenizer, load_config(model).model_type)
            if recorded is not None:
                return processors.with_recorded(processor, recorded)
    return processors.with_settings(processor, settings) if settings else processor


def _with_processor_template(tokenizer: Any, name: str) -> Any:
    """Return the tokenizer, or a copy with the chat template from its processor's files."""
    if getattr(tokenizer, "chat_template", None) or not name:
        return tokenizer
    with reading(f"the chat template of {name}"):
        if not Path(name).is_dir():  # The hub is asked only about models that have a processor.
            config = checkpoint_files.find(name, "config.json", download=False)
            settings = json.loads(config.read_bytes()) if config else {}
            if not {"text_config", "vision_config", "audio_config"} & settings.keys():
                return tokenizer
        return _with_template(tokenizer, checkpoint_files.processor_template(name))


def _with_template(tokenizer: Any, template: Any) -> Any:
    if template and template != tokenizer.chat_template:
        tokenizer = copy.copy(tokenizer)
        tokenizer.chat_template = template
    return tokenizer


def _bases(name: str) -> list[str]:
    """Return where the base may be, if `name` is an adapter."""
    adapter = adapter_settings(name)
    return [source.name for source in sources_of(name, adapter)] if adapter else []

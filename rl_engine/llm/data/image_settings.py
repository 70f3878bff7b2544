"""Tell which settings of an image processor apply when its processor is called.

Some processors pass defaults of their own in each call, over the image processor's stored values.
Gemma 3's turns pan-and-scan off in this way, and InternVL's turns cropping on. Only a value that a
run has chosen is passed over those in turn.
"""

from typing import Any

CHOSEN = "rl_engine_chosen_settings"
"""The attribute of an image processor that names what runs have set. It is saved with the rest."""


def chosen_options(processor: Any) -> dict[str, Any]:
    """Return the keywords that a call needs for the chosen settings to apply."""
    stored, defaults = processor.image_processor.to_dict(), _call_defaults(processor)
    return {name: stored.get(name) for name in stored.get(CHOSEN, ()) if name in defaults}


def imposed_settings(processor: Any) -> dict[str, Any]:
    """Return the settings that the processor still puts in place of its image processor's."""
    own = processor.image_processor
    names = own.valid_kwargs.__annotations__.keys() - getattr(own, CHOSEN, ())
    return {
        name: value
        for name, value in _call_defaults(processor).items()
        if name in names and not name.startswith("return_")
    }


def _call_defaults(processor: Any) -> dict[str, Any]:
    defaults = getattr(processor.valid_processor_kwargs, "_defaults", {})
    return {**getattr(processor, "images_kwargs", {}), **defaults.get("images_kwargs", {})}

"""Choose the class of a multimodal checkpoint, and which of its encoders are trained."""

import re
from collections.abc import Collection
from typing import Any

import transformers
from transformers.models.auto import modeling_auto

# Some models keep an image or audio encoder inside their decoder.
_OTHER_MODALITIES = re.compile(r"vision|visual|image|audio")


def is_multimodal(config: Any) -> bool:
    """Return whether the checkpoint with this config takes images or sound as well as text."""
    name = modeling_auto.MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES.get(config.model_type)
    if name is None:
        return False
    # A model type can have a text-only class as well, and then the checkpoint says which it is.
    text_only = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(config.model_type, name)
    return text_only == name or text_only not in (config.architectures or ())


def takes_images(config: Any) -> bool:
    """Return whether the checkpoint with this config has an image encoder."""
    return is_multimodal(config) and getattr(config, "vision_config", None) is not None


def auto_class(config: Any, adapted: Collection[str] = ()) -> Any:
    """Return the auto class that loads the whole checkpoint. The causal one may drop encoders.

    `adapted` names an adapter's weights. An adapter that was made on the text model alone fits only
    the causal class.
    """
    has_causal_class = config.model_type in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    made_without = adapted and not any(".language_model." in name for name in adapted)
    if is_multimodal(config) and not (has_causal_class and made_without):
        return transformers.AutoModelForMultimodalLM
    return transformers.AutoModelForCausalLM


def encoder_weights(model: Any) -> set[str]:
    """Return the names of the parameters outside the language model."""
    if not is_multimodal(model.config):
        return set()
    parts = model.get_decoder(), model.get_input_embeddings(), model.get_output_embeddings()
    text = {p for part in parts if part is not None for p in part.parameters()}
    for layer in model.modules():  # Mllama has layers that run only when there is an image.
        if hasattr(layer, "cross_attn") and not hasattr(layer, "self_attn"):
            text.difference_update(layer.parameters())
    return {
        name
        for name, parameter in model.named_parameters()
        if parameter not in text or _OTHER_MODALITIES.search(name)
    }


def vision_weights(model: Any) -> set[str]:
    """Return the names of the parameters of the image encoder and its projector."""
    return {name for name in encoder_weights(model) if "audio" not in name}


def freeze_encoders(model: Any, *, but_vision: bool = False) -> list[str]:
    """Freeze the image and audio encoders, so that no optimiser or reference copies them.

    Return the names of the parameters that were trainable until now.
    """
    names = encoder_weights(model) - (vision_weights(model) if but_vision else set())
    trainable = sorted(name for name in names if model.get_parameter(name).requires_grad)
    for name in trainable:
        model.get_parameter(name).requires_grad_(False)
    return trainable

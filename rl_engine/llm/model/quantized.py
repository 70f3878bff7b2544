"""A quantised base under an adapter (QLoRA): what is refused, what is quantised, and its size.

bitsandbytes is imported only for a model that needs it.
"""

import copy
import logging
import math
import re
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import nn
from transformers.pytorch_utils import Conv1D
from transformers.quantizers import AutoHfQuantizer
from transformers.quantizers.quantizers_utils import should_convert_module

from rl_engine.backends import bnb
from rl_engine.errors import UserError, require
from rl_engine.llm.config import TrainerConfig
from rl_engine.llm.model import checkpoint_files, lora_targets, multimodal, mxfp4, storage

_log = logging.getLogger(__name__)

BITSANDBYTES = "bitsandbytes"
_SOURCE_SUMS = "source_row_sums.safetensors"
_ADAPTER_NOTE = "_rl_engine_adapter_quantize"
_INSTEAD = "Use an unquantised or dequantised checkpoint, with --quantize nf4 if it does not fit"


def under_adapter(model_config: Any, quantize: str) -> Any:
    """Return a copy of a base's config that notes its adapter, and that adapter's `quantize`."""
    noted = copy.copy(model_config)
    setattr(noted, _ADAPTER_NOTE, quantize)
    return noted


def method_of(model_config: Any) -> str | None:
    """Return the name of the method that a checkpoint is quantised with already, or None."""
    if (settings := _settings(model_config)) is None:
        return None
    if settings.get("load_in_4bit") or settings.get("load_in_8bit"):
        return BITSANDBYTES
    method = settings.get("quant_method") or "an unnamed method"
    return str(getattr(method, "value", method))


def check(model_config: Any, config: TrainerConfig) -> None:
    """Raise if a run with these settings cannot train over this model's quantisation.

    `model_config` comes from `loading.load_config`. No weights are read.
    """
    method, quantize = method_of(model_config), _asked(model_config, config)
    check_readable(model_config, quantize)
    if mxfp4.is_stored(model_config) and getattr(config, "rollout", "builtin") != "builtin":
        raise UserError(
            f"--rollout {config.rollout} cannot be combined with a checkpoint in MXFP4, since vLLM "  # type: ignore[attr-defined]
            "would hold its experts quantised and could not take the trainer's. Use a copy in bf16"
        )
    if method is None and quantize == "none":
        return
    what = f"a model that is quantised with {method}" if method else f"--quantize {quantize}"
    if config.lora_rank is None and not hasattr(model_config, _ADAPTER_NOTE):
        raise UserError(
            f"{what} needs an adapter, since quantised weights cannot be trained. Add "
            "--lora-rank, such as --lora-rank 16"
        )
    if config.parallel == "fsdp":
        raise UserError(
            f"{what} cannot be combined with --parallel fsdp, which does not shard quantised "
            "weights. Use --parallel data, where each rank holds the base"
        )
    if getattr(config, "rollout", "builtin") != "builtin":
        check_dequantizable(model_config, f"--rollout {config.rollout}")  # type: ignore[attr-defined]


def check_readable(model_config: Any, quantize: str) -> None:
    """Raise unless the checkpoint's own quantisation is trainable, and goes with `quantize`."""
    method, settings = method_of(model_config), _settings(model_config) or {}
    if method is None and quantize == "none":
        return
    if method and quantize not in ("none", _four_bit_type(settings)):
        raise UserError(
            f"--quantize {quantize} cannot be applied to a model that is quantised already, with "
            f"{method}{' in 8 bits' if settings.get('load_in_8bit') else ''}. Leave out "
            "--quantize, or use the unquantised checkpoint"
        )
    if method in (None, BITSANDBYTES):
        what = "this quantised model" if method else f"--quantize {quantize}"
        require("bitsandbytes", "quantize", f"{what} needs bitsandbytes")
        bnb.preload()
        return
    try:
        _quantizer(settings)
    except UserError as cause:
        raise UserError(f"this model is quantised with {method}, and {cause}. {_INSTEAD}") from None


def check_dequantizable(model_config: Any, need: str) -> None:
    """Raise if `need` takes the dequantised weights of a method other than bitsandbytes."""
    if (method := method_of(model_config)) in (None, BITSANDBYTES):
        return
    # transformers dequantises some as it loads them, such as FP8 where there is no GPU.
    with suppress(UserError):
        settings = _quantizer(_settings(model_config) or {}).quantization_config
        if getattr(settings, "dequantize", False):
            return
    raise UserError(
        f"{need} needs the base's weights, and this model is quantised with {method}. Only "
        "bitsandbytes' weights can be dequantised here"
    )


def stored_bytes(skeleton: Any, config: TrainerConfig) -> dict[str, float]:
    """Return the bytes of each parameter that will be quantised, with its scales, by its name.

    `skeleton` is built on the meta device from what `loading.load_config` gives, with no adapter.
    Stacked experts are never among these. For other methods than bitsandbytes it is an estimate.
    It may also be a loaded model, whose quantised layers are then measured.
    """
    check_readable(skeleton.config, _asked(skeleton.config, config))
    if held := {n: x for n, x in skeleton.named_modules() if _is_bitsandbytes_layer(x)}:
        return {f"{name}.weight": _bytes_held(layer) for name, layer in held.items()}
    if (settings := _settings(skeleton.config)) is None:
        if _asked(skeleton.config, config) == "none":
            return {}
        names = _to_quantize(skeleton)
        settings = {"load_in_4bit": True, "bnb_4bit_use_double_quant": True}
    else:
        skipped = settings.get("llm_int8_skip_modules") or settings.get("modules_to_not_convert")
        names = [
            name
            for name, layer in _linear_layers(skeleton).items()
            if layer is not skeleton.get_output_embeddings()
            if should_convert_module(name, [*(skipped or ()), *_kept_in_fp32(skeleton)])
        ]
    if settings.get("load_in_4bit"):
        nested = settings.get("bnb_4bit_use_double_quant")
        each = 0.5 + (1 + 4 / storage.SCALE_BLOCK if nested else 4) / storage.NF4_BLOCK
    elif settings.get("load_in_8bit"):
        each = 1.0
    elif isinstance(bits := settings.get("bits", settings.get("nbits")), int | float):
        group = settings.get("group_size") or 0
        each = bits / 8 + (4 / group if group > 0 else 0)
    else:
        return {}
    weights = {f"{name}.weight": skeleton.get_submodule(name).weight for name in names}
    for_each_row = 4 if method_of(skeleton.config) is None or settings.get("load_in_8bit") else 0
    return {name: each * x.numel() + for_each_row * len(x) for name, x in weights.items()}


def quantize_base(model: Any, device: torch.device) -> None:
    """Quantise the frozen linear layers of a transformers model to NF4, in place, onto `device`.

    Adapters may be on them already. The embedding, the head, routers, stacked experts and image
    or audio encoders stay as they are stored.
    """
    from rl_engine.llm.model import quantized_layers

    plain = checkpoint_files.without_adapters(model)
    chosen = {id(plain.get_submodule(name).weight) for name in _to_quantize(plain)}
    del plain  # It would keep every weight alive.
    layers = [x for x in _linear_layers(model).values() if id(x.weight) in chosen]
    if getattr(model, "peft_config", None):  # The user may train some beside the adapter.
        layers = [x for x in layers if not x.weight.requires_grad]
    wrappers = [x for x in model.modules() if getattr(x, "base_layer", None) in layers]
    for wrapper in wrappers:
        if type(wrapper) is not sys.modules["peft.tuners.lora.layer"].Linear:
            raise UserError(
                f"--quantize nf4 takes only LoRA on linear layers, and this adapter has "
                f"{type(wrapper).__module__}.{type(wrapper).__name__}"
            )
    for layer in layers:
        quantized_layers.quantize(layer, device)
    for wrapper in wrappers:  # This class knows how to merge into such a layer.
        from peft.tuners.lora.bnb import Linear4bit

        wrapper.__class__, wrapper.fan_in_fan_out = Linear4bit, False
    # With these it is what transformers would have loaded, so transformers and peft can save it.
    skipped = _linear_layers(checkpoint_files.without_adapters(model))
    model.config.quantization_config = transformers.BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=model.dtype,
        llm_int8_skip_modules=[*skipped],
    )
    model.is_quantized = model.is_loaded_in_4bit = True
    model.quantization_method = model.config.quantization_config.quant_method


def adopt(model: Any, read_from: str | None = None) -> None:
    """Give a bitsandbytes model's layers our forward passes. `read_from` is its checkpoint."""
    mxfp4.forget_format(model)
    if method_of(model.config) != BITSANDBYTES:
        return
    from rl_engine.llm.model import quantized_layers

    for layer in model.modules():
        quantized_layers.adopt(layer)
    if rules := getattr(model, "_weight_conversions", None):
        # Saving undoes each rule of loading, and those that unpack bitsandbytes' tensors cannot be.
        model._weight_conversions = [rule for rule in rules if not _unpacks(rule)]
    if read_from and (file := Path(read_from, _SOURCE_SUMS)).is_file():
        for name, sums in load_file(file).items():
            model.get_submodule(name).set_source_sums(sums.clone())


def write_source_sums(model: Any, folder: Path) -> None:
    """Keep beside a base that we quantised what its checksum needs of the original weights."""
    found = {name: getattr(layer, "source_sums", None) for name, layer in model.named_modules()}
    if sums := {name: x.cpu() for name, x in found.items() if x is not None}:
        save_file(sums, folder / _SOURCE_SUMS)


def applied_to(model: Any) -> str:
    """Return the value of `quantize` that made this model's base from its files."""
    ours = any(getattr(layer, "source_sums", None) is not None for layer in model.modules())
    return "nf4" if ours else "none"


def report_experts(model: Any) -> None:
    """Warn of stacked experts, which hold most of a mixture's weights and are not quantised."""
    floats = storage.DTYPES.values()
    stacked = [
        parameter
        for module in model.modules()
        for parameter in module.parameters(recurse=False)
        if parameter.ndim == 3 and parameter.dtype in floats and hasattr(module, "num_experts")
    ]
    if stacked and not (torch.distributed.is_initialized() and torch.distributed.get_rank()):
        _log.warning(
            "only linear layers are quantised, so this model's stacked experts stay as "
            "they are stored: %s weights in %.2f GB",
            f"{sum(x.numel() for x in stacked):,}",
            sum(x.nbytes for x in stacked) / 1e9,
        )


def check_gradients(model: Any) -> None:
    """Raise unless each kind of quantised layer under the adapter passes its gradient back.

    Residual connections would hide one that does not: the adapter would still get a gradient.
    """
    kinds = {
        type(x.base_layer): x
        for x in model.modules()
        if hasattr(x, "base_layer") and not hasattr(x, "parameter_name")
        if not isinstance(x.base_layer, nn.Embedding | Conv1D) and getattr(x, "in_features", None)
    }
    for kind, wrapper in kinds.items():
        if cause := _why_no_gradient(wrapper.base_layer, wrapper.in_features, model):
            raise UserError(
                f"this model is quantised with {method_of(model.config)}, whose {kind.__name__} "
                f"{cause} on {model.device}, so an adapter cannot be trained over it. {_INSTEAD}"
            )


def _why_no_gradient(layer: nn.Module, width: int, model: Any) -> str | None:
    """For a linear `f`, the gradient of `g . f(x)`, times `x`, must be `g . (f(x) - f(0))`."""
    dtype = model.get_input_embeddings().weight.dtype
    x = torch.randn(16, width, generator=torch.Generator().manual_seed(0), dtype=torch.float32)
    x = x.to(model.device, dtype).requires_grad_()
    training = layer.training
    try:
        with torch.enable_grad():
            out = layer.eval()(x)
            change = (out - layer(torch.zeros_like(x))).detach()
            gradient = torch.autograd.grad(out, x, change)[0] if out.requires_grad else None
    except (RuntimeError, NotImplementedError, AssertionError) as error:
        return f"cannot run a backward pass ({' '.join(str(error).split()):.200})"
    finally:
        layer.train(training)
    if gradient is None:
        return "gives no gradient"
    found, expected = (gradient.float() * x.detach()).sum(), change.float().square().sum()
    return None if math.isclose(found, expected, rel_tol=0.1) else "gives a wrong gradient"


def _quantizer(settings: dict[str, Any]) -> Any:
    """Return transformers' quantiser for a checkpoint, or raise why it cannot be trained over."""
    level = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        quantizer = AutoHfQuantizer.from_config(dict(settings), pre_quantized=True)
        if trainable := quantizer.is_trainable:
            quantizer.validate_environment(device_map=None, weights_only=True)
    except Exception as error:  # Each method has its own, for a missing package or device.
        cause = re.sub(r" - supported types.*", "", " ".join(str(error).split())).rstrip(".")
        raise UserError(f"transformers cannot load that here: {cause:.300}") from error
    finally:
        transformers.logging.set_verbosity(level)
    if not trainable:
        raise UserError("transformers cannot train over that, as its layers have no backward pass")
    return quantizer


def _asked(model_config: Any, config: TrainerConfig) -> str:
    recorded = getattr(model_config, _ADAPTER_NOTE, "none")
    return recorded if config.quantize == "none" else config.quantize


def _settings(model_config: Any) -> dict[str, Any] | None:
    if mxfp4.is_stored(model_config):  # It is dequantised as it loads.
        return None
    for owner in (model_config, model_config.get_text_config()):
        if settings := getattr(owner, "quantization_config", None):
            return settings if isinstance(settings, dict) else settings.to_dict()
    return None


def _is_bitsandbytes_layer(layer: nn.Module) -> bool:
    return type(getattr(layer, "weight", None)).__name__ in ("Params4bit", "Int8Params")


def _unpacks(rule: Any) -> bool:
    operations = getattr(rule, "operations", None) or ()
    return any(type(x).__module__.endswith(".bitsandbytes") for x in operations)


def _bytes_held(layer: Any) -> float:
    state = getattr(layer.weight, "quant_state", None)
    scales = 0 if state is None else state.absmax.nbytes
    return layer.weight.nbytes + scales + 4 * layer.out_features


def _four_bit_type(settings: dict[str, Any]) -> str | None:
    return settings.get("bnb_4bit_quant_type", "fp4") if settings.get("load_in_4bit") else None


def _linear_layers(model: Any) -> dict[str, Any]:
    """Return the plain linear layers. A subclass may use its weight in a way of its own."""
    return {name: x for name, x in model.named_modules() if type(x) in (nn.Linear, Conv1D)}


def _kept_in_fp32(model: Any) -> list[str]:
    kept = getattr(model, "_keep_in_fp32_modules", None) or ()
    return [*kept, *(getattr(model, "_keep_in_fp32_modules_strict", None) or ())]


def _to_quantize(model: Any) -> list[str]:
    """Name the layers that `--quantize` applies to, in a model with no adapter."""
    encoders, kept = multimodal.encoder_weights(model), _kept_in_fp32(model)
    embedding = model.get_input_embeddings().weight
    return [
        name
        for name, layer in _linear_layers(model).items()
        if lora_targets.is_inner_layer(model, name) and layer.weight is not embedding
        if f"{name}.weight" not in encoders and not any(part in name for part in kept)
    ]

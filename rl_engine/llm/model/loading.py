"""Read a model from a name, a folder or memory, and write it back with its tokenizer."""

import json
import logging
import os
import warnings
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from safetensors.torch import load_file
from torch import nn

from rl_engine.errors import UserError
from rl_engine.llm.config import TrainerConfig
from rl_engine.llm.data.chat_template.template import ChatTemplate
from rl_engine.llm.model import (
    adapter_base,
    checkpoint_files,
    lora,
    multimodal,
    mxfp4,
    quantized,
    storage,
)
from rl_engine.llm.model import processor as processors
from rl_engine.llm.parallel import sharding
from rl_engine.runs import disk, published, read_checkpoint

_log = logging.getLogger(__name__)
_HOW_TO_NAME_THE_BASE = (
    "Set base_model_name_or_path in its adapter_config.json, or pass a loaded PeftModel"
)


class _ModelSource(NamedTuple):
    """Where a model's files are, the keywords to read them with, and its name in errors."""

    name: str
    options: dict[str, Any]
    what: str


class _Reading(NamedTuple):
    """Whether a model's files must hold its head, and the device that it is read for."""

    needs_head: bool
    device: torch.device


class _Origin(NamedTuple):
    """Whether `load_model` read a model from files, and whether it had an adapter already."""

    just_read: bool
    had_adapter: bool


def location(source: Any) -> str | None:
    """Return the absolute path or the hub name of a model, or None if it is already loaded."""
    if not isinstance(source, str | os.PathLike):
        return None
    name, path = os.fspath(source), Path(source).expanduser()
    if path.is_dir():
        return str(path.resolve())
    if path.exists():
        raise UserError(f"model {name} is a file; give the folder that holds its config.json")
    if isinstance(source, os.PathLike) or name.startswith(("/", ".", "~")) or name.count("/") > 1:
        raise UserError(f"there is no model folder {name}")
    return name


def load_config(model: Any) -> Any:
    """Load the model's config, without reading its weights. That of an adapter's base says so."""
    if (name := location(model)) is None:
        if not isinstance(model, torch.nn.Module) or not hasattr(model, "save_pretrained"):
            raise UserError(
                f"model must be a name, a folder or a loaded model, got {type(model).__name__}"
            )
        adapted = getattr(model, "peft_config", None)
        return quantized.under_adapter(model.config, "none") if adapted else model.config
    if Path(name, "metrics.jsonl").is_file() and Path(name, "model").is_dir():
        raise UserError(f"{model} is a run's folder; its model is {Path(model, 'model')}")
    base, options, what = sources_of(name, adapter := adapter_settings(name))[0]
    with reading(what):
        config = transformers.AutoConfig.from_pretrained(base, **options)
    return config if adapter is None else quantized.under_adapter(config, _recorded_quantize(name))


def load_model(
    model: Any,
    device: torch.device,
    config: TrainerConfig | None = None,
    saved: Mapping[str, torch.Tensor] | None = None,
    *,
    needs_head: bool = True,
    trains: bool = True,
    quantize: str = "none",
) -> Any:
    """Load a model. Its frozen weights stay as they are stored, as all do unless it `trains`.

    Trained weights become fp32, so that small updates are not rounded away.
    A model that is already loaded is changed in place. An adapter is loaded onto its base. Any
    other model gets a new adapter if `config` asks for one; if `saved` holds a checkpoint's
    weights, that goes on the same layers as theirs. Image and audio encoders are frozen, unless
    `config` asks to train the first.

    The base is quantised if `config`, `quantize` or the adapter's folder says so.
    """
    model_config, name = load_config(model), location(model)
    if config is not None:
        quantized.check(model_config, config)
    asked = quantize, config.quantize if config else "none", _recorded_quantize(name)
    quantize = next((x for x in asked if x != "none"), "none")
    quantized.check_readable(model_config, quantize)
    if config is not None and config.lora_rank is not None:
        lora.check_installed()
    if name is not None:
        model = _read_model(name, config, _Reading(needs_head, device))
    inner = model.get_base_model() if lora.has_adapter(model) else model
    if type(inner).forward is torch.nn.Module.forward:
        raise UserError(
            f"{type(inner).__name__} is a chain of models with no forward pass of its own. Load "
            "the part that writes text, and pass that"
        )
    if name is not None or config is not None:  # Otherwise it will be run but never saved.
        with reading(f"the other files of {inner.name_or_path}"):
            checkpoint_files.read_extras(inner, download=name is not None)
        had_adapter = bool(getattr(model, "peft_config", None))
        inner._rl_engine_origin = _Origin(name is not None, had_adapter)
    if "flash" in (model.config._attn_implementation or ""):
        model.set_attn_implementation("sdpa")  # the probes run in fp32, which flash attention lacks
    if getattr(model.config, "rescale_every", 0):
        model.config.rescale_every = 0  # Otherwise RWKV rewrites its weights in eval mode.
    quantized.adopt(inner)
    model = lora.adapted(model, config, saved)
    frozen = multimodal.freeze_encoders(inner, but_vision=bool(config and config.train_vision))
    if frozen and trains and config is not None and lora.has_adapter(model):
        _log.warning(
            "the adapter's %d tensors outside the language model, such as %s, are frozen%s",
            len(frozen),
            frozen[0],
            "" if config.train_vision else ". --train-vision trains those of the image encoder",
        )
    if config is not None and config.train_vision:
        _train_vision(inner, has_adapter=lora.has_adapter(model))
    if name is not None and lora.has_adapter(model):
        processors.attach_stored(inner, name)
    if quantize != "none" and quantized.method_of(inner.config) is None:
        quantized.quantize_base(inner, device)
    method = quantized.method_of(inner.config)
    nn.Module.to(model, device)  # transformers' own refuses to move some quantised models.
    if method and config is not None and trains:
        quantized.report_experts(inner)
        quantized.check_gradients(inner)
    storage.widen(p for p in model.parameters() if (trains and p.requires_grad) or p.itemsize > 4)
    if method in (None, quantized.BITSANDBYTES):  # Others' kernels need their scales as they are.
        storage.widen(model.buffers())
    return model


def saved_adapter(run: Path, config: TrainerConfig, part: str = "model") -> Any:
    """Return a part of the run's newest checkpoint if `config` asks for an adapter, else None."""
    checkpoint = None if config.lora_rank is None else read_checkpoint(run, only=part)
    return checkpoint and checkpoint[1][part]


def keep_base(model: Any, tokenizer: Any, run: Path) -> None:
    """Copy into the run's folder what an adapter's run needs and might not find again.

    That is the adapter that it began with, and a base that lies in another run or only in memory.
    """
    if not lora.has_adapter(model):
        return
    origin: _Origin = model._rl_engine_origin
    with _no_progress_bars():
        adapter_base.keep(model, tokenizer, run, just_read=origin.just_read)
    if origin.had_adapter and not (initial := run / published.INITIAL_ADAPTER).exists():
        with disk.replace_folder(initial) as folder:
            save_model(model, tokenizer, folder)


def trained_state(model: Any) -> dict[str, torch.Tensor]:
    """Return the weights that go into a checkpoint. An adapter's base is left out."""
    return lora.state(model) if lora.has_adapter(model) else model.state_dict()


def load_weights(model: Any, state: Mapping[str, torch.Tensor], *, share: bool = False) -> None:
    """Copy a checkpoint's weights into the model, or raise if the two do not match.

    With `share`, a model that will only be read takes the tensors themselves, which may be mapped.
    """
    own = trained_state(model)
    if (lora.BASE_CHECKSUM in state) != (lora.BASE_CHECKSUM in own):
        kinds = ["a whole model", "a LoRA adapter"]
        there, here = kinds[::-1] if lora.BASE_CHECKSUM in state else kinds
        raise UserError(f"the checkpoint is of {there}, but what is trained here is {here}")
    ours = {name: tuple(tensor.shape) for name, tensor in own.items()}
    theirs = {name: tuple(tensor.shape) for name, tensor in state.items()}
    for name in sorted(ours.keys() | theirs.keys()):
        if ours.get(name) != theirs.get(name):
            raise UserError(
                f"the checkpoint is of another model: {name} is {theirs.get(name, 'absent')} "
                f"there and {ours.get(name, 'absent')} here"
            )
    state = {name: sharding.sharded_like(own[name], tensor) for name, tensor in state.items()}
    checksum = own.pop(lora.BASE_CHECKSUM, None)
    if checksum is not None and not torch.equal(checksum, state[lora.BASE_CHECKSUM].cpu()):
        raise UserError(
            "the checkpoint's adapter was trained on another base: the weights of "
            f"{model.config.name_or_path or 'this model'} are not those that the run began with"
        )
    if checksum is not None:
        storage.widen(p for p in model.parameters() if p.requires_grad)
        for name, weight in lora.weights(model).items():
            weight.copy_(state[name])
    elif share:
        for name, weight in model.state_dict(keep_vars=True).items():
            weight.data = state[name]
    else:
        model.load_state_dict(state)


def save_model(model: Any, tokenizer: Any, folder: Path) -> None:
    """Write a folder that transformers can load, or peft if the model has an adapter."""
    if lora.has_adapter(model):
        lora.save(model, folder)
        adapter_base.write_record(model, folder)
        checkpoint_files.write_processor(model, folder)
    else:
        with _no_progress_bars():
            checkpoint_files.write(model, folder)
    tokenizer.save_pretrained(folder)
    ChatTemplate(tokenizer).save_generation_config(model, folder)


def pick_device(name: str, model: Any) -> torch.device:
    """Return the device `name`, after checking that it works.

    `auto` means the GPU that a loaded model is on, else any GPU, else the CPU.
    """
    if name == "auto":
        if location(model) is None and model.device.type == "cuda":
            return model.device
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        probe = torch.zeros(1, device=name)
        probe.item()  # This fails on the meta device.
        return probe.device
    except (RuntimeError, AssertionError, ImportError) as error:
        cause = _first_line(error).removesuffix(".")
        raise UserError(
            f"cannot use device {name!r}: {cause}. Choose another with --device"
        ) from error


def _train_vision(model: Any, *, has_adapter: bool) -> None:
    """Make sure that some of the image encoder is trained. A user may have frozen part of it."""
    weights = [model.get_parameter(name) for name in multimodal.vision_weights(model)]
    if any(weight.requires_grad for weight in weights):
        return
    if has_adapter or not weights:
        lacks = "its adapter has no layer in" if weights else "it was loaded without"
        raise UserError(
            f"--train-vision has no effect on this model, since {lacks} the image encoder. Merge "
            "any adapter first (rl-engine export), and start from the whole model"
        )
    for weight in weights:
        weight.requires_grad_(True)


def _read_model(name: str, config: TrainerConfig | None, how: _Reading) -> Any:
    """Read a whole model, or an adapter on the first possible base that matches its checksum."""
    if (adapter := adapter_settings(name)) is None:
        return _read_whole(sources_of(name, None)[0], how)
    if config is not None:
        lora.check_same(adapter, config)
    *others, last = sources_of(name, adapter)
    for base in others:
        with suppress(UserError):
            return _read_adapter(name, base, how)
    return _read_adapter(name, last, how)


def _read_whole(base: _ModelSource, how: _Reading, adapted: Collection[str] = ()) -> Any:
    name, options, what = base
    with reading(what):
        config = transformers.AutoConfig.from_pretrained(name, **options)
        options = options | {"dtype": torch.float32, "output_loading_info": True}
        if method := quantized.method_of(config):  # Otherwise it would go to the current GPU.
            options["device_map"] = "cpu"
            if method != quantized.BITSANDBYTES:  # Its kernels may need their device and dtype.
                options |= {"device_map": how.device, "dtype": "auto"}
        with (
            storage.as_stored(how.device),
            storage.stacking_on(how.device),
            mxfp4.dequantizing(config) as further,
        ):
            options |= further
            model, report = multimodal.auto_class(config, adapted).from_pretrained(name, **options)
        quantized.adopt(model, name)
    needed = {key for key, _ in model.named_parameters()}
    if not how.needs_head and (layer := model.get_output_embeddings()) is not None:
        own = set(layer.parameters()) - set(model.get_input_embeddings().parameters())
        needed = {key for key, parameter in model.named_parameters() if parameter not in own}
    if missing := sorted(needed.intersection(report["missing_keys"])):
        more = f" and {len(missing) - 1} more" if len(missing) > 1 else ""
        raise UserError(
            f"the files of {what} lack {missing[0]}{more}, which would be drawn at random. If that "
            "is meant, load the model yourself and pass the object"
        )
    return model


def _read_adapter(name: str, base: _ModelSource, how: _Reading) -> Any:
    import peft

    with reading(f"the adapter {name}"):
        weights = load_file(str(checkpoint_files.find(name, "adapter_model.safetensors")))
    model = _read_whole(base, how, weights.keys())
    # peft would round the weights that replace some of the base's to the dtype of those.
    replaced = {x.removeprefix("base_model.model.").replace(".base_layer.", ".") for x in weights}
    everything = adapter_base.rewrites_base((adapter_settings(name) or {}).get("init_lora_weights"))
    named = model.named_parameters(remove_duplicate=False)
    storage.widen(p for key, p in named if everything or key in replaced)
    with reading(f"the adapter {name} onto {base.name}"), warnings.catch_warnings():
        # peft would go on without those weights, as if they had never been trained.
        warnings.filterwarnings("error", ".*Found (missing|unexpected) adapter keys")
        warnings.filterwarnings("ignore", "Model has `tie_word_embeddings")
        model = peft.PeftModel.from_pretrained(model, name, is_trainable=True, torch_device="cpu")
        # Other kinds of adapter may make their weights in the base's dtype, and round to it.
        if rounded := [
            p for p in model.parameters() if p.requires_grad and p.dtype in storage.HALF
        ]:
            storage.widen(rounded)
            peft.set_peft_model_state_dict(model, weights)
        record = adapter_base.read_record(name)
    if record is not None and not adapter_base.fits(lora.adapted(model, None), record):
        raise UserError(
            f"the adapter {name} was trained on another base: the weights of {base.name} are not "
            f"those that it was saved with. {_HOW_TO_NAME_THE_BASE}"
        )
    model.active_peft_config.base_model_name_or_path = base.name
    return model


def _recorded_quantize(name: str | None) -> str:
    """Return how the base was quantised under the adapter `name`, if it is an adapter of ours."""
    if name is None or adapter_settings(name) is None:
        return "none"
    with reading(f"what the adapter {name} records of its base"):
        record = adapter_base.read_record(name)
        if record is not None and record.quantize not in ("none", "nf4"):
            raise ValueError(f"its quantize is {record.quantize!r}")
    return "none" if record is None else record.quantize


def adapter_settings(name: str) -> dict[str, Any] | None:
    """Return the contents of `adapter_config.json`, or None if `name` is not an adapter."""
    # Offline, each request for a file that is not in the cache takes a while to fail.
    if not Path(name).is_dir() and file_of(name, "config.json"):
        return None
    if (file := file_of(name, "adapter_config.json")) is None:
        return None
    lora.check_installed()
    with reading(str(file)):
        settings = dict(json.loads(file.read_bytes()))
    if file_of(name, "adapter_model.safetensors") is None:
        raise UserError(f"the adapter {name} has no adapter_model.safetensors; no pickle is read")
    return settings


def sources_of(name: str, adapter: dict[str, Any] | None) -> list[_ModelSource]:
    """Return the places that may hold the model's own weights, the likeliest first."""
    options = {"trust_remote_code": False}
    if adapter is None:
        return [_ModelSource(name, options, f"model {name}")]
    with reading(f"what the adapter {name} records of its base"):
        record = adapter_base.read_record(name)
    beside = adapter_base.folder_beside(name, record)
    places: dict[str, dict[str, Any]] = {beside: options} if beside else {}
    if isinstance(base := adapter.get("base_model_name_or_path"), str) and base:
        revision = {"revision": adapter["revision"]} if adapter.get("revision") else {}
        try:
            places.setdefault(str(location(base)), options | revision)
        except UserError as error:
            if not places:
                raise UserError(
                    f"the adapter {name} needs its base, but {error}. {_HOW_TO_NAME_THE_BASE}"
                ) from None
    if not places:
        raise UserError(f"the adapter {name} does not name its base model. {_HOW_TO_NAME_THE_BASE}")
    return [
        _ModelSource(x, own, f"{x}, the base of the adapter {name}") for x, own in places.items()
    ]


def file_of(name: str, file: str) -> Path | None:
    with reading(f"model {name}"):
        return checkpoint_files.find(name, file)


@contextmanager
def reading(what: str) -> Iterator[None]:
    """Hide progress bars in the block, and report any failure as "cannot load `what`"."""
    try:
        with _no_progress_bars():
            yield
    except Exception as error:  # the hub client, JSON, safetensors and tokenizers each have theirs
        raise UserError(f"cannot load {what}: {_first_line(error)}") from error


@contextmanager
def _no_progress_bars() -> Iterator[None]:
    """Hide transformers' progress bars, which would break the live display and fill piped logs."""
    previous = transformers.utils.logging.set_tqdm_hook(
        lambda factory, args, kwargs: factory(*args, **dict(kwargs, disable=True))
    )
    try:
        yield
    finally:
        transformers.utils.logging.set_tqdm_hook(previous)


def _first_line(error: Exception) -> str:
    first, _, rest = str(error).strip().partition("\n")
    if first.endswith(":"):  # a heading, as over torch's list of weights that do not fit
        first += " " + rest.strip().partition("\n")[0]
    return first[:500] or type(error).__name__

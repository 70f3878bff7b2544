"""Read a model as plain weights, with its base dequantised and its adapter merged in fp32.

This works on a copy of one layer at a time. The model itself is never written to, since merging in
place and undoing it would round the base a little further each time.
"""

import copy
import re
import sys
import warnings
from collections.abc import Collection, Iterator
from contextlib import ExitStack
from functools import partial
from itertools import groupby
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from transformers.core_model_loading import revert_weight_conversion
from transformers.pytorch_utils import Conv1D

from rl_engine.errors import UserError
from rl_engine.llm.model import checkpoint_files, head, lora, storage
from rl_engine.llm.model.converted_weight import as_stored
from rl_engine.llm.model.restore import eval_mode
from rl_engine.llm.model.working_weights import WorkingWeights
from rl_engine.runs.memory import is_out_of_memory

Weights = Iterator[tuple[str, Tensor]]


def named_weights(model: Any, *, merged: bool = True, without: Collection[str] = ()) -> Weights:
    """Yield each tensor under its name in a checkpoint, in fp32 or as it is held.

    An adapter is `merged`, or else left out. Tied weights come under each of their names, except
    those in `without`, which are the model's own names.
    """
    inner = model.get_base_model() if lora.has_adapter(model) else model
    plain = checkpoint_files.without_adapters(inner)
    own = (item for item in _own_weights(inner, "", merged) if item[0] not in without)
    for _, layer in groupby(own, lambda item: _layer_of(item[0])):
        # transformers renames some weights as it loads them, and stacks those of experts.
        yield from revert_weight_conversion(plain, dict(layer)).items()


def plain_config(model: Any) -> Any:
    """Return a copy of the base's config, for the weights that `named_weights` gives."""
    inner = model.get_base_model() if lora.has_adapter(model) else model
    config = copy.deepcopy(inner.config)
    config.architectures = [type(inner).__name__.removeprefix("FSDP")]  # as saving sets it
    for own in (config, config.get_text_config()):
        vars(own).pop("quantization_config", None)
    return config


def check_logits(model: Any) -> None:
    """Raise unless the merged weights give the logits of the model with its adapter, in fp32."""
    if not lora.has_adapter(model):
        return
    ids = torch.arange(8, device=model.device)[None] * 7 % model.config.get_text_config().vocab_size
    inner = model.get_base_model()
    with torch.no_grad(), eval_mode(model), WorkingWeights(model).installed(torch.float32):
        expected = model(input_ids=ids, use_cache=False).logits
        with ExitStack() as stack:
            for part in _adapted_parts(inner):
                stack.enter_context(mock.patch.dict(vars(part), forward=partial(_run_merged, part)))
            actual = inner(input_ids=ids, use_cache=False).logits
    if not expected.isfinite().any():
        raise UserError("this model's logits are not finite, so its weights are damaged")
    if not head.agree(actual, expected):
        raise UserError("merging this adapter changes the model's logits, so use it with peft")


def is_wrapper(module: nn.Module) -> bool:
    """Return whether peft has put this module around one of the base's."""
    return hasattr(module, "base_layer") or hasattr(module, "original_module")


def _own_weights(module: Any, prefix: str, merged: bool) -> Weights:
    if is_wrapper(module):
        module = _merged_copy(module) if merged else checkpoint_files.without_adapters(module)
    if storage.is_quantized(module):
        module = _dequantized(module)
    for name, tensor in (module._parameters | module._buffers).items():
        if tensor is not None and name not in module._non_persistent_buffers_set:
            yield prefix + name, tensor.detach()
    for name, child in module._modules.items():
        if child is not None:
            yield from _own_weights(child, f"{prefix}{name}.", merged)


def _layer_of(name: str) -> str:
    numbered = re.match(r".*?\.\d+\.", name)
    return numbered[0] if numbered else name.rpartition(".")[0]


def _adapted_parts(module: nn.Module) -> Iterator[nn.Module]:
    """Yield the blocks that have adapters, and the adapted layers outside any block.

    A block is taken whole, since it may read a layer's weight and so bypass that layer's adapter.
    """
    for child in module.children():
        is_block = isinstance(module, nn.ModuleList) and not isinstance(child, nn.ModuleList)
        if is_wrapper(child) or (is_block and any(map(is_wrapper, child.modules()))):
            yield child
        else:
            yield from _adapted_parts(child)


def _run_merged(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    with mock.patch.dict(vars(module)):
        del vars(module)["forward"]
        merged = _merged_copy(module)
    return merged.forward(*args, **kwargs)


def _merged_copy(module: nn.Module) -> Any:
    """Return a copy of the module in fp32, with plain layers in the places of peft's."""
    copies: dict[int, Any] = {}
    for layer in module.modules():
        if storage.is_quantized(layer):
            copies[id(layer)] = _dequantized(layer)
            continue
        for x in layer.parameters(recurse=False):
            dtype = torch.float32 if x.is_floating_point() else x.dtype
            copies[id(x)] = nn.Parameter(as_stored(x).detach().to(dtype, copy=True), False)
    with torch.no_grad(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Model with `tie_word_embeddings|Input and output embed")
        try:
            return _unwrapped(copy.deepcopy(module, copies))
        except (AttributeError, NotImplementedError, ValueError) as error:
            raise UserError(f"peft cannot merge this adapter: {error}") from error


def _unwrapped(module: Any) -> Any:
    if hasattr(module, "unload_and_optionally_merge_module"):
        module = module.unload_and_optionally_merge_module(
            merge=True, safe_merge=False, adapter_names=None
        )
    elif hasattr(module, "base_layer"):
        if type(module).__module__ == "peft.tuners.lora.bnb":  # It would quantise the sum again.
            module.__class__ = sys.modules["peft.tuners.lora.layer"].Linear
        if hasattr(module, "fan_in_fan_out") and isinstance(module.base_layer, Conv1D):
            module.fan_in_fan_out = True
        try:
            module.merge()
        except RuntimeError as error:  # as for a bias of LoRA's over a layer that has none
            if is_out_of_memory(error):
                raise
            raise UserError(f"peft cannot merge this adapter: {error}") from error
        module = module.get_base_layer()
    for name, child in module.named_children():
        setattr(module, name, _unwrapped(child))
    return module


def _dequantized(layer: Any) -> nn.Module:
    sizes = layer.in_features, layer.out_features
    with torch.device("meta"):
        plain: Any = Conv1D(*sizes[::-1]) if layer.transposed else nn.Linear(*sizes)
    plain.weight = nn.Parameter(layer.dequantized(torch.float32), False)
    bias = None if layer.bias is None else layer.bias.detach().to(torch.float32, copy=True)
    plain.bias = None if bias is None else nn.Parameter(bias, False)
    return plain.train(layer.training)

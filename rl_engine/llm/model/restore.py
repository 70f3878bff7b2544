"""Use a caller's model for a while, and then restore it."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn


@contextmanager
def restored_after(model: Any, *, copy_weights: bool = False) -> Iterator[None]:
    """Undo any cast, move, wrapping, quantisation or change of config that the block makes.

    In the block the model has new parameters on the same memory, so writing to them needs
    `copy_weights`. Anything but a module, such as a model's name, is left alone.
    """
    modules = list(model.modules()) if isinstance(model, nn.Module) else []
    before = [(owner, type(owner), dict(vars(owner))) for owner in (*modules, *_configs(modules))]
    substitutes: dict[int, Tensor] = {}  # so that tied weights stay tied

    def substitute(tensor: Tensor) -> Tensor:
        if id(tensor) not in substitutes:
            from rl_engine.llm.model import storage  # It needs transformers, which is optional.

            new = storage.alias(tensor) if isinstance(tensor, nn.Parameter) else tensor.detach()
            if copy_weights:
                new.data = new.data.clone()
            substitutes[id(tensor)] = new
        return substitutes[id(tensor)]

    try:
        for owner, _, own in before:
            containers = {k: v for k, v in own.items() if isinstance(v, dict | list | set)}
            vars(owner).update({key: copy.copy(value) for key, value in containers.items()})
        for module in modules:
            tensors: Any
            for tensors in (module._parameters, module._buffers):
                tensors.update({k: substitute(x) for k, x in tensors.items() if x is not None})
        substitutes.clear()
        yield
    finally:
        for owner, kind, own in before:
            owner.__class__ = kind
            vars(owner).clear()
            vars(owner).update(own)


def _configs(modules: list[nn.Module]) -> list[Any]:
    """Return the configs of these modules, with their sub-configs and their adapters' configs."""
    from transformers import GenerationConfig, PreTrainedConfig  # an optional dependency

    found: dict[int, Any] = {}
    owners: list[Any] = [*modules]
    while owners:
        own = vars(owners.pop())
        configs = [v for v in own.values() if isinstance(v, PreTrainedConfig | GenerationConfig)]
        for config in (*configs, *own.get("peft_config", {}).values()):
            if id(config) not in found:
                found[id(config)] = config
                owners.append(config)
    return list(found.values())


@contextmanager
def eval_mode(model: nn.Module) -> Iterator[None]:
    """Put the model in eval mode for the block, and then give each module its own mode back."""
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        yield
    finally:
        for module, training in modes.items():
            module.training = training

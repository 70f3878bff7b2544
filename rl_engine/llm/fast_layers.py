"""Stand-ins for the layers of a user's model that cost a CPU more than their arithmetic."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from rl_engine.ops._few_rows import Linear, decoding_linear

Forwards = Mapping[nn.Module, Callable[..., Any]]


@contextmanager
def replacing(forwards: Forwards) -> Iterator[None]:
    """Gives each module another `forward` for a while. One that already has its own keeps it."""
    replaced = [module for module in forwards if "forward" not in vars(module)]
    for module in replaced:
        vars(module)["forward"] = forwards[module]
    try:
        yield
    finally:
        for module in replaced:
            del vars(module)["forward"]


def for_decoding(model: nn.Module, device: torch.device, dtype: torch.dtype) -> Forwards:
    if (linear := decoding_linear(device, dtype)) is None:
        return {}
    return {m: partial(_apply, linear, m) for m in model.modules() if _is_plain_linear(m)}


def _is_plain_linear(module: nn.Module) -> bool:
    return type(module) is nn.Linear and type(module.weight) is nn.Parameter


def _apply(linear: Linear, layer: nn.Linear, input: Tensor) -> Tensor:
    return linear(input, layer.weight, layer.bias)

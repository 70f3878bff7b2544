"""Choose the layers that a new LoRA adapter goes on."""

import difflib
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from rl_engine.errors import UserError
from rl_engine.llm.model import multimodal
from rl_engine.llm.model.working_weights import using

FUSED_NAMES = {
    "gate_proj": "gate_up_proj",
    "up_proj": "gate_up_proj",
    "w1": "gate_up_proj",
    "w3": "gate_up_proj",
    "w2": "down_proj",
}
"""For each layer of an expert, the parameter in which transformers stacks it for all experts."""


@dataclass(frozen=True)
class LoraTargets:
    """The full names of the modules and parameters to adapt."""

    modules: list[str]
    parameters: list[str]
    """Weights with no linear layer of their own: stacked experts, and routers that were named."""
    patterns: list[str]
    """The shortest names by which peft finds `modules`, and nothing else."""

    @property
    def wrapped_modules(self) -> set[str]:
        """The modules that peft will wrap."""
        return set(self.modules) | {name.rpartition(".")[0] for name in self.parameters}

    def __str__(self) -> str:
        counts = Counter(map(leaf, self.modules))
        counts.update(".".join(name.split(".")[-2:]) for name in self.parameters)
        return ", ".join(f"{name} ({count})" for name, count in counts.items())


def choose(model: Any, names: Sequence[str]) -> LoraTargets:
    """Find the language model's layers with these names, or by default all linear ones and experts.

    A router is adapted only by a name that matches nothing else, since moving it changes which
    experts a token reaches.
    """
    frozen = multimodal.encoder_weights(model)
    layers = {
        name: module
        for name, module in model.named_modules()
        if getattr(getattr(module, "weight", None), "ndim", 0) >= 2
        if f"{name}.weight" not in frozen
    }
    experts = [
        name
        for name, parameter in model.named_parameters()
        if parameter.ndim == 3 and leaf(name.rpartition(".")[0]) == "experts" and name not in frozen
    ]
    routers = {name for name in layers if _is_router(model, name)}
    if names:
        chosen = set()
        for name in names:
            found = _named(name, layers, experts)
            chosen |= found - routers or found
            if odd := min((x for x in found if _is_not_dense(layers.get(x))), default=None):
                raise UserError(
                    f"--lora-targets has {name!r}, but {odd} is a {type(layers[odd]).__name__}, "
                    "which does not multiply by its whole weight, so LoRA cannot be added to it"
                )
    else:
        chosen = {name for name in layers if is_inner_layer(model, name)}
        chosen.update(experts)

    # Most routers return their choice of experts, which peft's layer could not add to.
    bare = [n for n in layers if n in chosen & routers and type(layers[n]) is not nn.Linear]
    modules = [name for name in layers if name in chosen and name not in bare]
    parameters = [name for name in experts if name in chosen] + [f"{n}.weight" for n in bare]
    # With these short names, peft would also match the experts or the router.
    taken = {*FUSED_NAMES, "down_proj", "gate"} if experts else set()
    everything = [name for name, _ in model.named_modules()]
    patterns: set[str] = set()
    for name in names or set(map(leaf, modules)):
        own = _ending_in(name, modules)
        exact = own and leaf(name) not in taken and own == _ending_in(name, everything)
        patterns |= {name} if exact else own
    return LoraTargets(modules, parameters, sorted(patterns))


def leaf(name: str) -> str:
    """Return the last part of a dotted name."""
    return name.rpartition(".")[2]


def _named(target: str, layers: Iterable[str], experts: Sequence[str]) -> set[str]:
    """Return the layers that one name matches. Unlike peft, raise if there are none."""
    stacked = target.removesuffix(leaf(target)) + FUSED_NAMES.get(leaf(target), leaf(target))
    if found := _ending_in(target, [*layers, *experts]) | _ending_in(stacked, experts):
        return found
    known = sorted(set(map(leaf, [*layers, *experts])))
    close = difflib.get_close_matches(target, known, n=1)
    raise UserError(
        f"--lora-targets has {target!r}, which is no linear or embedding layer of the language "
        "model"
        + (f" (did you mean {close[0]!r}?)" if close else "")
        + f". It has {', '.join(known)}"
    )


def _ending_in(target: str, names: Iterable[str]) -> set[str]:
    return {name for name in names if f".{name}".endswith(f".{target}")}


def _is_router(model: Any, name: str) -> bool:
    """Return whether the layer routes tokens to experts, or is inside a module that does."""
    parent = model
    for part in name.split("."):
        module = parent.get_submodule(part)
        gates_experts = part in ("gate", "shared_expert_gate") and hasattr(parent, "experts")
        if gates_experts or "router" in part or "Router" in type(module).__name__:
            return True
        parent = module
    return False


def is_inner_layer(model: Any, name: str) -> bool:
    """Return whether this is a linear layer that the model calls, and no head or router."""
    layer, parent = model.get_submodule(name), model.get_submodule(name.rpartition(".")[0])
    if not isinstance(layer, nn.Linear | Conv1D) or layer is model.get_output_embeddings():
        return False
    if _is_router(model, name) or _is_not_dense(layer):
        return False
    # Mamba's kernels read these two weights without calling their layers.
    is_mamba = hasattr(parent, "A_log") and hasattr(parent, "D")
    return not (is_mamba and leaf(name) in ("out_proj", "dt_proj"))


def _is_not_dense(layer: Any) -> bool:
    """Return whether a model's subclass of `nn.Linear` takes or gives other shapes than that does.

    DeepSeek-V4 has one that multiplies each group of heads by its own block of the weight.
    """
    is_models = type(layer).__module__.startswith("transformers.models.")
    if not (is_models and isinstance(layer, nn.Linear)):
        return False
    own = layer.named_parameters(recurse=False)
    blank = {(layer, name): torch.empty(p.shape, device="meta") for name, p in own}
    x = torch.empty(1, layer.in_features, device="meta")
    try:
        with using(blank):  # type: ignore[arg-type]
            return type(layer).forward(layer, x).shape != (1, layer.out_features)
    except (RuntimeError, IndexError):
        return True
    except (TypeError, AttributeError):  # It needs more arguments, or gives more than one result.
        return False

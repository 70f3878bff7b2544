"""Replace the `forward` methods of a user's modules for a while, where nothing would notice."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn

from rl_engine.llm.model.working_weights import using

Forwards = Mapping[nn.Module, Callable[..., Any]]
"""The replacement `forward` of each module."""

_LAYER_NUMBERS = ("layer_idx", "layer_id", "layer_number")
_SCALARS = {bool, int, float, str, type(None)}
_HOOKS = "_forward_hooks", "_forward_pre_hooks"
_ADAPTERS = "_active_adapter", "merged_adapters"
# One call with `output_hidden_states` leaves its hooks for good. We read nothing that they record.
_RECORDS_OUTPUTS = "transformers.utils.output_capturing"


@contextmanager
def replacing(forwards: Forwards) -> Iterator[None]:
    """Replace each module's `forward` during the block, unless it has been patched already."""
    replaced = [module for module in forwards if "forward" not in vars(module)]
    for module in replaced:
        vars(module)["forward"] = forwards[module]
    try:
        yield
    finally:
        for module in replaced:
            del vars(module)["forward"]


def as_now(module: nn.Module) -> Callable[[], AbstractContextManager[None]]:
    """Return a context that gives a module the weights and the `forward` methods that it has now.

    Those belong to the current pass, which will have put them away before any recomputation.
    """
    modules = list(module.modules())
    weights = {(m, name): p for m in modules for name, p in m._parameters.items() if p is not None}
    forwards = {m: vars(m)["forward"] for m in modules if "forward" in vars(m)}

    @contextmanager
    def restored() -> Iterator[None]:
        with using(weights), replacing(forwards):
            yield

    return restored


def has_hooks(module: nn.Module, ignoring: str = "") -> bool:
    """Return whether a call of the module runs any hook, but for those that `ignoring` defines."""
    registry = nn.modules.module
    everywhere = (
        registry._global_forward_hooks
        or registry._global_forward_pre_hooks
        or registry._global_backward_hooks
        or registry._global_backward_pre_hooks
    )
    backward = module._backward_hooks or module._backward_pre_hooks
    after = module._forward_hooks and any(
        getattr(hook, "__module__", None) != ignoring for hook in module._forward_hooks.values()
    )
    return bool(after or module._forward_pre_hooks or backward or everywhere)


def is_untouched(module: nn.Module) -> bool:
    """Return whether a call of the module runs only its class's code, with no dropout."""
    if module.training or "forward" in vars(module):
        return False
    return not has_hooks(module, ignoring=_RECORDS_OUTPUTS)


def settings_of(modules: Iterable[Any], *, hooks: bool = True) -> list[Any]:
    """List all that decides what these modules or configs compute, but for their tensors."""
    found: list[Any] = []
    collections = (*_ADAPTERS, *_HOOKS) if hooks else _ADAPTERS
    for module in modules:
        own = vars(module)
        found += id(module), own.get("forward"), getattr(type(module), "forward", None)
        found += [x for x in own.items() if type(x[1]) in _SCALARS]
        found += [tuple(own[name]) for name in collections if name in own]
        if isinstance(scaling := own.get("scaling"), dict):
            found += scaling.values()
    return found


def kind_of(module: nn.Module) -> Hashable:
    """Describe how a module is built, so that one experiment can stand for all that are alike."""
    return tuple(
        (
            type(inner),
            "forward" in vars(inner),
            *(p.shape for p in inner.parameters(recurse=False)),
            *(
                (name, value)
                for name, value in vars(inner).items()
                if isinstance(value, int | float | str | None) and name not in _LAYER_NUMBERS
            ),
        )
        for inner in module.modules()
    )


def sparse_lookups(model: nn.Module, head: Tensor) -> Forwards:
    """Return replacements that give a sparse gradient to the embedding that is tied to `head`.

    Its few rows are then added straight to the head's gradient, and not first to a table of zeros.
    """

    def look_up(layer: nn.Embedding, input: Tensor) -> Tensor:
        return nn.functional.embedding(input, layer.weight, layer.padding_idx, sparse=True)

    tied = (m for m in model.modules() if type(m) is nn.Embedding and m.weight is head)
    return {m: partial(look_up, m) for m in tied if m.max_norm is None and not m.scale_grad_by_freq}

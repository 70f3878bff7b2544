"""Replace the `forward` methods of a user's modules for a while, where nothing would notice."""

from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn

from rl_engine.llm.model.working_weights import using

Forwards = Mapping[nn.Module, Callable[..., Any]]
"""The replacement `forward` of each module."""

_LAYER_NUMBERS = ("layer_idx", "layer_id", "layer_number")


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


def has_hooks(module: nn.Module) -> bool:
    """Return whether a call of the module runs any hook, in either direction."""
    registry = nn.modules.module
    everywhere = registry._global_forward_hooks or registry._global_forward_pre_hooks
    everywhere = (
        everywhere or registry._global_backward_hooks or registry._global_backward_pre_hooks
    )
    backward = module._backward_hooks or module._backward_pre_hooks
    return bool(module._forward_hooks or module._forward_pre_hooks or backward or everywhere)


def is_untouched(module: nn.Module) -> bool:
    """Return whether a call of the module runs only its class's code, with no dropout."""
    return not (module.training or "forward" in vars(module) or has_hooks(module))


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

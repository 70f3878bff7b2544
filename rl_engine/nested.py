"""Functions over nested dicts of tensors, the form of observations, actions and batches."""

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

Nested: TypeAlias = Any
"""A tensor, or a mapping of names to `Nested` values."""


def is_branch(x: Nested) -> bool:
    """Whether `x` is a mapping rather than a leaf."""
    # Plain dicts are the usual case, and the first test is much cheaper than the second.
    return type(x) is dict or (hasattr(x, "keys") and isinstance(x, Mapping))


def apply(fn: Callable[..., Any], first: Nested, *others: Nested) -> Nested:
    """Call `fn` on the matching leaves, and return plain dicts with the keys of `first`."""
    if is_branch(first):
        return {key: apply(fn, x, *(other[key] for other in others)) for key, x in first.items()}
    return fn(first, *others)


def leaves(x: Nested) -> list[Any]:
    """Return the leaves, depth first."""
    return [leaf for part in x.values() for leaf in leaves(part)] if is_branch(x) else [x]


def named_leaves(x: Nested, name: str) -> dict[str, Any]:
    """Return the leaves by their dotted paths, which begin with `name`."""
    if not is_branch(x):
        return {name: x}
    parts = (named_leaves(part, f"{name}.{key}" if name else key) for key, part in x.items())
    return {path: leaf for part in parts for path, leaf in part.items()}

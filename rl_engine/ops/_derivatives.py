"""Derivatives beyond one backward pass: second order, forward mode and the `torch.func` transforms.

A kernel sees only numbers, so it would drop a tangent or a graph in silence. An op that has a
definition in plain PyTorch runs that instead, and any other op refuses.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch._C._functorch import is_legacy_batchedtensor
from torch.autograd import forward_ad


def transformed() -> bool:
    """Whether tensors may carry tangents, or be wrapped by a `torch.func` transform."""
    return forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active()


def has_tangent(*tensors: Tensor | None) -> bool:
    """Whether one of them carries a tangent. A trace cannot see tangents, and assumes so."""
    return forward_ad._current_level >= 0 and (
        torch.compiler.is_compiling()
        or any(x is not None and forward_ad.unpack_dual(x).tangent is not None for x in tensors)
    )


def backward_is_transformed(*upstream: Tensor) -> bool:
    """Whether the backward pass that is running is itself differentiated, or batched."""
    return torch.is_grad_enabled() or transformed() or _batched(upstream)


def _batched(upstream: Sequence[Tensor]) -> bool:
    """Whether these come from `is_grads_batched=True`, which vectorised Jacobians use."""
    return not torch.compiler.is_compiling() and any(map(is_legacy_batchedtensor, upstream))


def differentiable_gradients(
    define: Callable[..., Tensor | tuple[Tensor, ...]],
    inputs: Sequence[Tensor | None],
    upstream: Tensor | tuple[Tensor, ...],
) -> list[Tensor | None]:
    """The backward pass of `define(*inputs)`, in a form that can be differentiated again."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # Views, so that an input that was computed from another gets its own part alone.
        inputs = [x if x is None else x.view_as(x) for x in inputs]
        outputs = define(*inputs)
    wanted = [x for x in inputs if x is not None and x.requires_grad]
    found = iter(
        torch.autograd.grad(outputs, wanted, upstream, create_graph=create_graph, allow_unused=True)
    )
    return [next(found) if x is not None and x.requires_grad else None for x in inputs]


def refuse_transforms(op: str, *inputs: Tensor | None) -> None:
    """Raises under a `torch.func` transform, or if one of `inputs` carries a tangent."""
    if torch._C._are_functorch_transforms_active() or has_tangent(*inputs):
        raise NotImplementedError(
            f"{op} has first derivatives in reverse mode only. It does not support forward-mode "
            "differentiation or the torch.func transforms"
        )


def refuse_second_order(op: str, *upstream: Tensor) -> None:
    """Raises in a backward pass that is to be differentiated.

    torch's `once_differentiable` is no substitute. It misses a gradient penalty whenever the
    upstream gradient is a constant, and the penalty's gradient then lacks this op's term.
    """
    if torch.is_grad_enabled():
        raise NotImplementedError(
            f"{op} has no second derivatives, so its backward pass cannot run with "
            "create_graph=True"
        )
    refuse_transforms(op, *upstream)
    if _batched(upstream):
        raise NotImplementedError(f"{op} does not support batched gradients")

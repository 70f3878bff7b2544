"""Derivatives beyond one backward pass: second order, forward mode and the `torch.func` transforms.

A kernel sees only numbers, so it would drop a tangent or a graph in silence. An op that has a
definition in plain PyTorch runs that instead, and any other op refuses.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C._functorch import is_legacy_batchedtensor
from torch.autograd import forward_ad


def transformed() -> bool:
    """Whether tensors may carry tangents, or be wrapped by a `torch.func` transform."""
    return forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active()


def wants_gradient(*tensors: Tensor | None) -> bool:
    """Whether autograd would record an op on these tensors."""
    return torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in tensors)


def allow_missing_gradients(ctx: Any) -> None:
    """Makes an unused result's gradient None, which saves filling and reading a tensor of zeros."""
    if not torch.compiler.is_compiling():  # Dynamo cannot trace this.
        ctx.set_materialize_grads(False)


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


def guard(result: Tensor, *inputs: Tensor | None, first_order: str | None = None) -> Tensor:
    """Returns `result`, whose higher derivatives under torch.compile are now right or an error.

    torch.compile loses a second derivative in two ways. Dynamo replays a custom backward pass
    without gradients, so that pass never sees `create_graph=True`. And AOTAutograd's own refusal
    depends on the tensors that a graph has saved, so autograd skips it unless the graph's inputs
    are among them. This makes the backward pass of `result` depend on `inputs`.

    `first_order` is the name of an op whose custom backward pass made `result`.
    """
    if not torch.compiler.is_dynamo_compiling():
        return result
    if torch._C._are_functorch_transforms_active():  # These are traced, and so come out right.
        return result
    if transformed():
        # This fails when the graph runs. An error here would only make Dynamo compile in parts.
        torch._assert_async(
            torch.zeros((), dtype=torch.bool, device="cpu"),
            "torch.compile drops the tangents of dual tensors, so use torch.func.jvp",
        )
    if not result.requires_grad:
        return result
    trained = [x for x in inputs if x is not None and x.requires_grad]
    return torch.ops.rl_engine.guard(result, trained, first_order)


class _Guard(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, result: Tensor, inputs: list[Tensor], first_order: str | None) -> Tensor:
        ctx.save_for_backward(*inputs)
        ctx.first_order = first_order
        return result.clone()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None]:
        if ctx.first_order:
            refuse_second_order(ctx.first_order, upstream)
        for x in ctx.saved_tensors:
            if x.ndim and x.numel() and upstream.numel():
                # Reads one element and discards it. The index comes from the upstream gradient,
                # so the compiler cannot move the read into the forward pass.
                never = upstream.flatten()[:1] > torch.inf
                element = x[(never.long(),) * x.ndim]
                upstream = element.to(upstream.dtype).squeeze().where(never.squeeze(), upstream)
        return upstream, None, None


# Dynamo keeps an operator whole, and AOTAutograd traces through this kind, which leaves no call.
_library = torch.library.Library("rl_engine", "FRAGMENT")
_library.define("guard(Tensor result, Tensor[] inputs, str? first_order) -> Tensor")
_library.impl("guard", _Guard.apply, "CompositeImplicitAutograd")

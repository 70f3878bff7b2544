"""Makes a higher derivative through a compiled op right or an error, and never silently wrong.

torch.compile loses a second derivative in two ways. Dynamo replays a custom backward pass without
gradients, so that pass never sees `create_graph=True`. And AOTAutograd's own refusal hangs on the
tensors that a graph has saved, so autograd skips it unless the graph's inputs are among them.
"""

from typing import Any

import torch
from torch import Tensor

from rl_engine.ops._derivatives import refuse_second_order, transformed


def guard(result: Tensor, *inputs: Tensor | None, first_order: str | None = None) -> Tensor:
    """Returns `result`. In a compiled graph, its backward pass also depends on `inputs`.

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

"""Find out by experiment whether a model's head is a product that the fused ops can take over.

The model's own `forward` always runs, and hooks on its output embedding take or replace what
passes through. So whatever a model does before its head needs no code here, and what it does after
is measured instead of read from its config.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

Forward = Callable[[], Tensor]
"""Runs the model on a fixed `[B, T]` input and returns its logits."""

PROBE_FAILURES = (RuntimeError, ValueError, TypeError, IndexError, AttributeError)
"""How a model says that it cannot run in the way that a probe tried."""


@dataclass(frozen=True)
class LinearHead:
    """The logits are `softcap * tanh(scale * layer(hidden) / softcap)`, or have no cap."""

    layer: nn.Linear
    scale: float
    softcap: float | None

    @property
    def options(self) -> dict[str, Any]:
        """Keywords for the linear ops."""
        return {"bias": self.layer.bias, "scale": self.scale, "softcap": self.softcap}


def hidden_states(layer: nn.Module, forward: Forward) -> Tensor:
    """What the model feeds to `layer`, `[B, T, H]`. The layer itself gets no rows to multiply."""
    seen = []

    def take(hidden: Tensor) -> Tensor:
        seen.append(hidden)
        return hidden[:, :0].detach()

    with _editing_input(layer, take):
        forward()
    (hidden,) = seen
    return hidden


def logits_at(layer: nn.Module, forward: Forward, places: Tensor) -> Tensor:
    """The model's own logits `[N, V]`, computed only at `places` of the flattened input."""
    with _editing_input(layer, lambda hidden: hidden.flatten(0, 1).index_select(0, places)[None]):
        return forward()[0]


def can_select(layer: nn.Module | None, forward: Forward, logits: Tensor) -> bool:
    """Whether `logits_at` reproduces `logits`, the plain result of `forward`."""
    places = torch.arange(1, logits.shape[:2].numel(), 2, device=logits.device)
    try:
        expected = logits.flatten(0, 1)[places]
        return layer is not None and agree(logits_at(layer, forward, places), expected)
    except PROBE_FAILURES:
        return False


def find_linear_head(
    layer: nn.Module | None, forward: Forward, logits: Tensor
) -> LinearHead | None:
    """The head as a product, if that holds now and will go on holding as the model trains."""
    # Not isinstance, and not left to the numbers: a new adapter adds exactly 0 until it is trained.
    if type(layer) is not nn.Linear or "forward" in vars(layer) or layer._forward_hooks:
        return None
    try:
        head = _measure(layer, forward, logits)
        if head is None or _learns_after_head(layer, forward, logits):
            return None
        product = nn.functional.linear(hidden_states(layer, forward), layer.weight, layer.bias)
        return head if agree(_transform(product, head), logits) else None
    except PROBE_FAILURES:
        return None


def agree(actual: Tensor, expected: Tensor) -> bool:
    """Whether two fp32 computations of the same logits differ by rounding alone."""
    if actual.shape != expected.shape:
        return False
    rounding = 1e-4 if expected.is_cpu else 5e-3  # a GPU may multiply in TF32
    allowed = expected > -1e30  # forbidden tokens must not set the scale
    tolerance = rounding * float(expected.where(allowed, 0).abs().max())
    return torch.allclose(actual, expected, rtol=0, atol=tolerance)


def _measure(layer: nn.Linear, forward: Forward, logits: Tensor) -> LinearHead | None:
    """A tiny product reveals the scale and a huge one the cap; a ramp then checks the curve."""
    tiny, huge = 2.0**-20, 2.0**40
    products = torch.linspace(-100, 100, logits.numel(), device=logits.device).view(logits.shape)
    products.view(-1)[:2] = torch.tensor([tiny, huge])
    response = _respond(layer, forward, products).flatten()
    scale, top = float(response[0]) / tiny, float(response[1])
    if not (0 < scale < huge and top > 0):
        return None
    head = LinearHead(
        layer,
        scale=1.0 if abs(scale - 1) < 1e-6 else scale,
        softcap=top if top < scale * huge / 2 else None,
    )
    fits = torch.allclose(response, _transform(products, head).flatten(), rtol=1e-5, atol=0)
    return head if fits else None


def _learns_after_head(layer: nn.Linear, forward: Forward, logits: Tensor) -> bool:
    """Whether a trained parameter reaches the logits around the head, like a learned scale."""
    with torch.enable_grad():
        return _respond(layer, forward, torch.ones_like(logits)).requires_grad


def _respond(layer: nn.Module, forward: Forward, products: Tensor) -> Tensor:
    """The model's logits when `layer` returns `products`."""
    with layer.register_forward_hook(lambda *_: products.clone()):
        return forward()


def _transform(products: Tensor, head: LinearHead) -> Tensor:
    scaled = products * head.scale
    return scaled if head.softcap is None else head.softcap * torch.tanh(scaled / head.softcap)


@contextmanager
def _editing_input(layer: nn.Module, edit: Callable[[Tensor], Tensor]) -> Iterator[None]:
    with layer.register_forward_pre_hook(lambda _, args: (edit(args[0]), *args[1:])):
        yield

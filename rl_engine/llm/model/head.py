"""Test whether a model's head is a linear layer that the fused ops can replace.

The model's own `forward` always runs, and hooks on its output embedding read or replace what passes
through. So nothing that a model does before its head needs code here, and what it does after the
head is measured, not read from its config.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from rl_engine.errors import UserError
from rl_engine.llm.model.restore import eval_mode

Forward = Callable[[], Tensor]
"""Runs the model on a fixed `[B, T]` input and returns its logits."""

PROBE_FAILURES = (RuntimeError, ValueError, TypeError, IndexError, AttributeError)
"""The errors that a model may raise when it cannot run in the way that a probe tried."""


@dataclass(frozen=True)
class LinearHead:
    """A head whose logits are `softcap * tanh(scale * layer(hidden) / softcap)`, or have no cap."""

    layer: nn.Linear
    scale: float
    softcap: float | None

    @property
    def options(self) -> dict[str, Any]:
        """Keywords for the linear ops."""
        return {"bias": self.layer.bias, "scale": self.scale, "softcap": self.softcap}

    def logits(self, products: Tensor) -> Tensor:
        """Apply the scale and the cap to the layer's output."""
        scaled = products * self.scale
        return scaled if self.softcap is None else self.softcap * torch.tanh(scaled / self.softcap)


class ModelHead:
    """A language model's head, in the form that the linear ops take.

    Many models scale or cap their logits, add a bias, or change the hidden states just before the
    head. A few short passes measure what this one does, and leave it as it was.

    Args:
        model: a transformers language model, text-only or multimodal, or a peft model on one.

    Raises:
        UserError: if the head is more than a product, as when it has an adapter. Pass the model's
            own logits to `ops.logprob_entropy` then.
    """

    def __init__(self, model: Any) -> None:
        layer, weight = model.get_output_embeddings(), model.get_input_embeddings().weight
        ids = probe_ids(model, 1, 5, weight.device)
        self._model = model
        with eval_mode(model), torch.no_grad(), torch.autocast(weight.device.type, enabled=False):
            forward = partial(self._logits, ids)
            found = find_linear_head(layer, forward, forward())
        if found is None:
            raise UserError(
                "this model's head is not a plain linear layer with a fixed scale and cap, so the "
                "linear ops cannot replace it. Pass its logits to ops.logprob_entropy instead"
            )
        self._head = found

    @property
    def weight(self) -> Tensor:
        """The head's matrix, `[V, H]`."""
        return self._head.layer.weight

    @property
    def options(self) -> dict[str, Any]:
        """The `bias`, `scale` and `softcap` to give to a linear op."""
        return self._head.options

    def hidden_states(self, input_ids: Tensor, **inputs: Any) -> Tensor:
        """Run the model up to its head, and return the head's input `[B, T, H]`.

        `inputs` go to the model, such as an `attention_mask` for rows padded on the left.
        """
        return hidden_states(self._head.layer, partial(self._logits, input_ids, **inputs))

    def _logits(self, input_ids: Tensor, **inputs: Any) -> Tensor:
        inputs = {"use_cache": False, "return_dict": True, **inputs}
        return self._model(input_ids=input_ids, **inputs).logits


def probe_ids(model: Any, rows: int, length: int, device: torch.device) -> Tensor:
    """Return fixed ids `[rows, length]` for tests of a model, avoiding its special tokens."""
    size = model.config.get_text_config().vocab_size
    ids = torch.arange(rows * length, device=device) * 7 % max(size // 2, 1) + size // 8
    return ids.view(rows, length)


def hidden_states(layer: nn.Module, forward: Forward) -> Tensor:
    """Return the input `[B, T, H]` that the model gives to `layer`, skipping its product."""
    seen = []

    def take(hidden: Tensor) -> Tensor:
        seen.append(hidden)
        return hidden[:, :0].detach()

    with _editing_input(layer, take):
        forward()
    (hidden,) = seen
    return hidden


def logits_at(layer: nn.Module, forward: Forward, places: Tensor) -> Tensor:
    """Return the model's own logits `[N, V]`, computed only at `places` of the flattened input."""
    with _editing_input(layer, lambda hidden: hidden.flatten(0, 1).index_select(0, places)[None]):
        return forward()[0]


def can_select(layer: nn.Module | None, forward: Forward, logits: Tensor) -> bool:
    """Return whether `logits_at` reproduces `logits`, the plain result of `forward`."""
    places = torch.arange(1, logits.shape[:2].numel(), 2, device=logits.device)
    try:
        expected = logits.flatten(0, 1)[places]
        return layer is not None and agree(logits_at(layer, forward, places), expected)
    except PROBE_FAILURES:
        return False


def find_linear_head(
    layer: nn.Module | None, forward: Forward, logits: Tensor
) -> LinearHead | None:
    """Return the head as a `LinearHead`, if it is one now and will stay one in training."""
    # Check the exact type. The numbers cannot tell, since a new adapter adds exactly 0.
    if type(layer) is not nn.Linear or "forward" in vars(layer) or layer._forward_hooks:
        return None
    try:
        head = _measure(layer, forward, logits)
        if head is None or _learns_after_head(layer, forward, logits):
            return None
        product = nn.functional.linear(hidden_states(layer, forward), layer.weight, layer.bias)
        rounded = product.dtype in (torch.bfloat16, torch.float16)
        same = agree(head.logits(product.float()), logits.float(), half=rounded)
        return head if same else None
    except PROBE_FAILURES:
        return None


def agree(actual: Tensor, expected: Tensor, *, half: bool = False) -> bool:
    """Return whether two results differ only by rounding, in fp32 or with `half` in 16 bits."""
    if actual.shape != expected.shape:
        return False
    rounding = 1e-4 if expected.is_cpu else 5e-3  # a GPU may multiply in TF32
    rounding = 3e-2 if half else rounding
    allowed = expected > -1e30  # forbidden tokens must not set the scale
    tolerance = rounding * float(expected.where(allowed, 0).abs().max())
    return torch.allclose(actual, expected, rtol=0, atol=tolerance)


def _measure(layer: nn.Linear, forward: Forward, logits: Tensor) -> LinearHead | None:
    """Measure the scale and the cap that the model applies after `layer`.

    A tiny product reveals the scale and a huge one the cap. A ramp then checks the whole curve.
    """
    tiny, huge = 2.0**-20, 2.0**40
    products = torch.linspace(-100, 100, logits.numel(), device=logits.device).view(logits.shape)
    products.view(-1)[:2] = torch.tensor([tiny, huge])
    response = _logits_for(layer, forward, products).flatten()
    scale, top = float(response[0]) / tiny, float(response[1])
    if not (0 < scale < huge and top > 0):
        return None
    head = LinearHead(
        layer,
        scale=1.0 if abs(scale - 1) < 1e-6 else scale,
        softcap=top if top < scale * huge / 2 else None,
    )
    fits = torch.allclose(response, head.logits(products).flatten(), rtol=1e-5, atol=0)
    return head if fits else None


def _learns_after_head(layer: nn.Linear, forward: Forward, logits: Tensor) -> bool:
    """Return whether a trained parameter acts after the head, as a learned scale does."""
    with torch.enable_grad():
        return _logits_for(layer, forward, torch.ones_like(logits)).requires_grad


def _logits_for(layer: nn.Module, forward: Forward, products: Tensor) -> Tensor:
    """Return the model's logits when `layer` is made to output `products`."""
    with layer.register_forward_hook(lambda *_: products.clone()):
        return forward()


@contextmanager
def _editing_input(layer: nn.Module, edit: Callable[[Tensor], Tensor]) -> Iterator[None]:
    with layer.register_forward_pre_hook(lambda _, args: (edit(args[0]), *args[1:])):
        yield

"""Calls a user's `advantage_fn` and `loss_fn`, and checks what they return."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from rl_engine.errors import UserError
from rl_engine.llm.model.batching import MicroBatch
from rl_engine.llm.objectives.objective import widened

if TYPE_CHECKING:
    from rl_engine.llm.model.policy import LanguagePolicy

AdvantageFn = Callable[[Tensor], Tensor]

_LOSS_INPUTS = (
    "logprobs",
    "old_logprobs",
    "advantages",
    "entropy",
    "ref_logprobs",
    "sampler_logprobs",
    "offsets",
    "normalizer",
)


def checked(**functions: Any) -> dict[str, Any]:
    """Return the arguments, each of which must be a function or None."""
    for name, function in functions.items():
        if function is not None and not callable(function):
            raise UserError(f"{name} must be a function, got {function!r}")
    return functions


def advantages(advantage_fn: AdvantageFn, rewards: Tensor) -> Tensor:
    """Call `advantage_fn` on the rewards `[prompts, group_size]`."""
    advantages = advantage_fn(rewards.float())
    if not isinstance(advantages, Tensor) or advantages.shape != rewards.shape:
        raise UserError(
            f"advantage_fn must return a tensor shaped like the rewards, {list(rewards.shape)}; "
            f"got {_describe(advantages)}"
        )
    if not advantages.isfinite().all():
        hint = "; a NaN reward marks an unscored sample" if rewards.isnan().any() else ""
        raise UserError(f"advantage_fn returned values that are not finite{hint}")
    return advantages.detach().float().cpu()


class CustomLoss:
    """Turns what a `loss_fn` returns into the mean loss of a micro-batch.

    The function returns a term for each token, or a scalar. If it names `normalizer`, the scalar is
    its sum over that; if not, it is the mean over this micro-batch, of tokens or (when
    `sequence_mean`) of rows.
    """

    def __init__(self, loss_fn: Callable[..., Any], sequence_mean: bool) -> None:
        self._loss_fn, self._sequence_mean = loss_fn, sequence_mean
        parameters = inspect.signature(loss_fn).parameters
        for name, p in parameters.items():
            needed = p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
            if needed and (name not in _LOSS_INPUTS or p.kind is p.POSITIONAL_ONLY):
                raise UserError(
                    f"loss_fn needs the argument {name!r}, which nothing supplies. "
                    f"It can take, by keyword: {', '.join(_LOSS_INPUTS)}"
                )
        takes_all = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
        # Only by name: `**kwargs` would leave it unknown whether a scalar is already divided.
        self._inputs = [
            name
            for name in _LOSS_INPUTS
            if name in parameters or (takes_all and name != "normalizer")
        ]

    def __call__(
        self,
        policy: LanguagePolicy,
        batch: MicroBatch,
        targets: Mapping[str, Tensor],
        count: int,
        scale: int = 1,
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """The mean is over `count` tokens or samples, and is further divided by `scale`."""
        logprobs, entropy = policy.logprobs(batch)
        own = {"entropy": entropy.detach().clone()}
        offsets, normalizer = batch.offsets, batch.step_count * scale
        inputs = {
            "logprobs": logprobs,
            "entropy": entropy,
            "old_logprobs": logprobs.detach().clone(),
            "ref_logprobs": None,
            "offsets": offsets,
            "normalizer": normalizer,
            **targets,
        }
        result = self._loss_fn(**{name: inputs[name] for name in self._inputs})
        loss, extra = result if isinstance(result, tuple) and len(result) == 2 else (result, {})
        if not isinstance(loss, Tensor) or loss.shape not in ((), logprobs.shape):
            raise UserError(
                f"loss_fn must return a term for each token, {list(logprobs.shape)}, or a scalar "
                f"tensor; got {_describe(loss)}"
            )
        if not loss.requires_grad:
            raise UserError("loss_fn returned a loss with no gradient: use logprobs or entropy")

        lengths = offsets.diff()
        if loss.ndim == 1:
            if self._sequence_mean:
                loss = loss / lengths.repeat_interleave(lengths).to(loss.device)
            loss = loss.sum() / normalizer
        elif "normalizer" not in self._inputs:
            loss = loss * len(lengths if self._sequence_mean else logprobs) / normalizer
        return widened(loss) * (batch.step_count / count), _stats(extra, len(logprobs)) | own


def _stats(extra: Any, tokens: int) -> dict[str, Tensor]:
    """Repeat each stat's mean for every token, so that micro-batches weigh by their tokens."""
    try:
        return {
            name: torch.as_tensor(value).detach().float().mean().expand(tokens)
            for name, value in extra.items()
        }
    except (AttributeError, TypeError, ValueError, RuntimeError):
        raise UserError(
            f"loss_fn must follow its loss with a dict of numbers or tensors; got {extra!r:.80}"
        ) from None


def _describe(value: Any) -> str:
    return str(list(value.shape)) if isinstance(value, Tensor) else type(value).__name__

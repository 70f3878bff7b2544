"""Categorical, Bernoulli and Gaussian actions, alone or mixed: drawing them and scoring them."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from rl_engine.backends.selection import select
from rl_engine.ops import checks as check
from rl_engine.ops.actions import native, reference
from rl_engine.ops.actions.layout import ActionLayout, check_draws, check_policy
from rl_engine.ops.derivatives import guard
from rl_engine.ops.dispatch import select_small
from rl_engine.ops.logprob import LogprobEntropy


class SampledActions(NamedTuple):
    choices: Tensor
    """`[N, choices + bits]`, int64."""
    controls: Tensor
    """`[N, reals]`: squashed, rescaled and within the bounds."""
    draws: Tensor
    """`[N, choices + bits + reals]`: the action as the losses take it, its reals as drawn."""
    logprobs: Tensor
    """`[N]`. The density of the reals is taken after the squash and before the rescaling."""


def sample_actions(
    outputs: Tensor,
    layout: ActionLayout,
    *,
    log_std: Tensor | None = None,
    allowed: Tensor | None = None,
    deterministic: bool = False,
    generator: torch.Generator | None = None,
) -> SampledActions:
    """Samples an action for each row of `outputs [N, width]`, with no gradient.

    `log_std` is `[reals]`. `allowed` has a column for each category and two for each bit (may be
    0, may be 1); a row that allows nothing of some part gets a NaN log-prob. `deterministic` takes
    the likeliest choices and the means.
    """
    allowed = check_policy(outputs, layout, log_std, allowed)
    dtype = check.result_dtype(outputs, log_std)
    outputs = outputs.detach().to(dtype)
    log_std = None if log_std is None else log_std.detach().to(dtype).contiguous()
    return prepared_sampler(outputs, layout, log_std, deterministic, generator)(outputs, allowed)


def prepared_sampler(
    outputs: Tensor,
    layout: ActionLayout,
    log_std: Tensor | None,
    deterministic: bool,
    generator: torch.Generator | None,
) -> Callable[[Tensor, Tensor | None], SampledActions]:
    """Prepares `sample_actions` for many calls on tensors like `outputs`, which the caller has
    checked. The back end is selected once.

    It follows changes that are made to `log_std` in place, and may reuse its result's memory.
    """
    backend = select_small("sample_actions", outputs, outputs.dtype)
    uniform, normal = (
        outputs.new_empty((outputs.shape[0], n)) if n and not deterministic else None
        for n in (layout.discrete, layout.reals)
    )
    kernel = None
    if backend == "native":
        kernel, filled = native.prepared(outputs, layout, log_std, uniform, normal)
        result = SampledActions(*filled)

    def draw(outputs: Tensor, allowed: Tensor | None) -> SampledActions:
        if uniform is not None:
            uniform.uniform_(generator=generator)
        if normal is not None:
            normal.normal_(generator=generator)
        if kernel is None:
            parts = reference.sample(outputs, layout, log_std, allowed, uniform, normal)
            return SampledActions(*parts)
        kernel(outputs, allowed)
        return result

    return draw


def action_logprob_entropy(
    outputs: Tensor,
    draws: Tensor,
    layout: ActionLayout,
    *,
    log_std: Tensor | None = None,
    allowed: Tensor | None = None,
) -> LogprobEntropy:
    """The log-probs `[N]` of `draws`, as `sample_actions` gives them, and the entropies `[N]`.

    Both are differentiable in `outputs` and `log_std`. A squashed Gaussian's entropy is the
    Gaussian's plus the squash's log slope at the draw. This has the PyTorch path only.
    """
    allowed = check_policy(outputs, layout, log_std, allowed)
    check.tensor("draws", draws, (outputs.shape[0], layout.discrete + layout.reals), outputs.device)
    dtype = check.result_dtype(outputs, log_std)
    draws = draws.detach().to(dtype)
    check_draws(draws, layout)
    select("action_logprob_entropy", ("torch",), outputs.device, dtype)
    wide_log_std = None if log_std is None else log_std.to(dtype)
    parts = reference.logprob_entropy(outputs.to(dtype), draws, layout, wide_log_std, allowed)
    return LogprobEntropy(*[guard(x, outputs, log_std) for x in parts])

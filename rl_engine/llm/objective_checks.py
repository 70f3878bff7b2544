"""Finds the mistakes in a user's objective that would otherwise train on with no error."""

import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from rl_engine.errors import UserError
from rl_engine.llm import minibatches
from rl_engine.llm.minibatches import Minibatch, SplitLosses
from rl_engine.llm.objectives.objective import Objective, is_users
from rl_engine.nn.optimizer import NonFiniteGradientError
from rl_engine.runs import attributes, rng_state, set_rng_state

_log = logging.getLogger(__name__)

_TRIES = 8


class SplitCheck:
    """Refuses a user's loss whose value depends on how a step is divided into micro-batches.

    It compares the loss of two samples or rows together with their losses apart. One step usually
    settles that. Equal lengths or equal losses can hide a wrong mean, so then it tries again.
    """

    def __init__(self, objective: Objective) -> None:
        self._objective = objective
        self._tries_left = _TRIES if is_users(objective.loss) else 0

    @property
    def pending(self) -> bool:
        """Whether the loss has yet to be judged."""
        return self._tries_left > 0

    def check(self, minibatch: Minibatch) -> None:
        """Every rank must call this. It changes no state of the objective, and no generator."""
        pair = minibatches.shortest_and_longest(self._objective, minibatch)
        if pair is None:
            return
        lengths = {sum(len(sample.logprobs) for sample in row) for row in pair}
        if len(lengths) == 1 and self._tries_left < _TRIES:
            return
        twin, outer = self._objective._disposable_copy(), rng_state()
        world = twin.policy.world

        def measure() -> SplitLosses:
            found = minibatches.split_losses(twin, minibatch, pair)
            return SplitLosses(*world.gather("the loss of a split batch", found)[0])

        try:
            found = measure()
            limit = self._tolerance(found)
            if not abs(found.together - found.apart) <= limit:
                # A loss that draws random numbers differs from itself, so it cannot be judged.
                if not any(abs(measure().together - found.together) > limit for _ in range(4)):
                    raise self._refusal(found)
                self._tries_left = 0
                return
        finally:
            set_rng_state(outer)
        contrast = min(abs(found.apart), abs(found.first - found.second))
        settled = len(lengths) == 2 and contrast > 10 * limit
        self._tries_left = 0 if settled else self._tries_left - 1

    def _tolerance(self, found: SplitLosses) -> float:
        relative = 1e-4 if self._objective.policy.dtype == torch.float32 else 1e-2
        return relative * (abs(found.first) + abs(found.second) + 0.1) + 4 * found.rounding

    def _refusal(self, found: SplitLosses) -> UserError:
        name, unit = type(self._objective).__name__, self._objective.average_over
        return UserError(
            f"{name}.loss is not a mean over {unit}, as its average_over says, so its gradient "
            f"would depend on --micro-batch-tokens. A batch gives {found.together:.6g} whole and "
            f"{found.apart:.6g} in two parts. The usual cause is a sum, or a mean over another "
            "unit: x.mean() of log-probs and policy.loss() are means over tokens, while "
            "batch.mean(x) has a term for each sample. Anything that spans samples belongs in "
            'prepare, or within one row under average_over = "rows"'
        )


class UnsteppedCheck:
    """Warns once of each attribute whose weights get a gradient and are then left as they were."""

    def __init__(self, objective: Objective) -> None:
        self._objective = objective
        self._unseen: dict[str, list[Tensor]] | None = None  # those with no gradient so far

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Wrap the objective's `after_step`."""
        if self._unseen is None:
            self._unseen = self._own_weights()
        before = {}
        for name, weights in list(self._unseen.items()):
            if reached := [x for x in weights if x.grad is not None and x.grad.to_dense().any()]:
                before[name] = [(x, x.detach().to("cpu", copy=True)) for x in reached]
                del self._unseen[name]
        yield
        for name, pairs in before.items():
            if all(x.grad is not None and torch.equal(x.cpu(), old) for x, old in pairs):
                _log.warning(
                    "%s gets gradients from %s.loss, but after_step did not change its weights. To "
                    "train it, call self.make_optimizer() in build, and that optimiser's step() "
                    "in after_step. To freeze it, call its requires_grad_(False)",
                    name,
                    type(self._objective).__name__,
                )

    def _own_weights(self) -> dict[str, list[Tensor]]:
        policy, found = self._objective.policy, {}
        if not policy.world.leads:
            return {}
        ours = set(policy.model.parameters())
        for name, value in self._objective._own_attributes().items():
            for path, x in attributes.contents(value, f"self.{name}"):
                held = x.parameters() if isinstance(x, torch.nn.Module) else [x]
                leaves = [p for p in held if isinstance(p, Tensor) and p.is_leaf and p not in ours]
                if weights := [p for p in leaves if p.requires_grad]:
                    found[path] = weights
        return found


def check_targets(objective: Objective, minibatch: Minibatch, step: int) -> None:
    """Name a user's target that is not finite. Call it only once a step has failed.

    Before that such a target is no fault, since a loss may mask it.
    """
    if not is_users(objective.prepare):
        return
    for name, target in minibatch.targets.items():
        if name not in ("old_logprobs", "sampler_logprobs") and not target.isfinite().all():
            hint = ""
            if objective.data == "prompts":
                hint = (
                    ". experience.rewards is NaN for a completion that no reward scored, so use "
                    "nanmean() and nan_to_num() on it"
                )
            raise NonFiniteGradientError(
                f"step {step} failed, as the target {name!r} of {type(objective).__name__}.prepare "
                f"holds NaN or infinity{hint}"
            )


def check_loss(objective: Objective, minibatch: Minibatch, loss: float, step: int) -> None:
    """Raise if a step's loss is not finite, though its gradient was."""
    if not math.isfinite(loss):
        check_targets(objective, minibatch, step)
        raise UserError(
            f"the loss of step {step} is {loss}, though its gradient is finite, so the step was "
            f"not saved. Look in {type(objective).__name__}.loss for a mean of nothing, a "
            "division by 0 or an overflow"
        )

"""Dynamic loss scaling, which keeps small gradients from rounding to 0 in fp16.

The loss is multiplied by a power of two before backward, and the gradients are divided by it
afterwards. If they overflow, the learner runs the same backward pass again at half the scale, so no
step is skipped.
"""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from rl_engine.errors import UserError
from rl_engine.llm.objectives.objective import Objective
from rl_engine.llm.parallel import sharding

INITIAL_SCALE, MAX_SCALE = 2.0**16, 2.0**24
GROWTH_STEPS = 100
"""The scale doubles after this many steps with no overflow."""


class Fp16OverflowError(UserError):
    """The model's numbers do not fit in fp16. The weights were left as they were."""

    def __init__(self, what: str) -> None:
        super().__init__(
            f"{what} in fp16, whose largest number is 65504. Give --precision bf16, or fp32 on a "
            "GPU that lacks bf16; `rl-engine resume` takes that too. If that fails as well, lower "
            "the learning rate, or check the scale of the rewards and loss"
        )


class LossScaler:
    """Holds the scale, which is the same on every rank, and unscales an objective's gradients."""

    def __init__(self, objective: Objective) -> None:
        self.scale = INITIAL_SCALE
        self._objective = objective
        self._steady_steps = 0

    @contextmanager
    def unscaling(self) -> Iterator[None]:
        """Wrap the backward passes of one step. Afterwards every gradient has its true size."""
        policy, inverse = self._objective.policy, 1 / self.scale
        of_models, own = self._weights()

        def unscaled(gradient: Tensor) -> Tensor:
            # A backward pass inside the loss is the objective's own, and has no scale.
            return gradient if policy.in_loss else gradient * inverse

        # The objective's own weights may still hold the gradients of earlier steps, so theirs are
        # unscaled as they arrive.
        with ExitStack() as hooks:
            for weight in own:
                hooks.enter_context(weight.register_hook(unscaled))
            yield
        if gradients := _gradients(of_models):
            torch._foreach_mul_(gradients, inverse)

    def overflowed(self) -> bool:
        """Return whether a gradient is not finite on any rank. Every rank must call this."""
        of_models, own = self._weights()
        norm = torch.nn.utils.get_total_norm(_gradients([*of_models, *own]))
        world = self._objective.policy.world
        return not all(world.gather("whether the gradients are finite", bool(norm.isfinite())))

    def lower(self) -> None:
        self.scale, self._steady_steps = self.scale / 2, 0

    def count_step(self) -> None:
        self._steady_steps += 1
        if self._steady_steps >= GROWTH_STEPS:
            self.scale, self._steady_steps = min(2 * self.scale, MAX_SCALE), 0

    def state_dict(self) -> dict[str, Any]:
        return {"scale": self.scale, "steady_steps": self._steady_steps}

    def load_state_dict(self, state: Mapping[str, Any] | None) -> None:
        """Restore `state`, or start afresh if the checkpoint is from another precision."""
        self.scale = state["scale"] if state else INITIAL_SCALE
        self._steady_steps = state["steady_steps"] if state else 0

    def _weights(self) -> tuple[list[Tensor], list[Tensor]]:
        """List the trained weights of the language models, and then all the others."""
        models = (body.model for body, _ in self._objective._losses())
        of_models = dict.fromkeys(p for x in models for p in x.parameters() if p.requires_grad)
        return [*of_models], [p for p in self._objective._own_weights() if p not in of_models]


def _gradients(weights: list[Tensor]) -> list[Tensor]:
    found = (p.grad for p in weights if p.grad is not None)
    return [g._values() if g.is_sparse else sharding.local(g) for g in found]

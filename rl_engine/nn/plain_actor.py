"""Lets a plain torch module from observations to actions serve as a policy's actor."""

import inspect
import logging
import math
from typing import Any

import torch
from gymnasium import Space, spaces
from torch import Tensor, nn

from rl_engine.errors import UserError
from rl_engine.nested import Nested, leaves

_log = logging.getLogger(__name__)


def as_actor(network: Any, action_space: Space[Any]) -> Any:
    """Return `network` if it is an actor, and else a `PlainActor` that shares its weights."""
    if hasattr(network, "decide") and hasattr(network, "initial_state"):
        return network
    if not isinstance(network, nn.Module):
        raise UserError(f"the actor must be a torch.nn.Module; got a {type(network).__name__}")
    return PlainActor(network, action_space)


class PlainActor(nn.Module):
    """An actor with no memory, whose `module` maps observations `[B, ...]` to actions `[B, ...]`.

    Real actions are clipped to their bounds. For one `Discrete` action the module may instead give
    a score `[B, n]` for each choice, such as Q-values or logits. The best allowed choice is then
    taken, or one is drawn from their softmax. A module whose `forward` has a parameter named
    `masks` also gets the action masks.
    """

    low: Tensor
    high: Tensor

    def __init__(self, module: nn.Module, action_space: Space[Any]) -> None:
        super().__init__()
        self.module, self._space = module, action_space
        self._warned = False
        self._takes_masks = "masks" in inspect.signature(module.forward).parameters
        if next(module.parameters(), None) is None:
            # A policy finds its device from a parameter, and a table of values may have none.
            device = next((x.device for x in module.buffers()), None)
            self.placeholder = nn.Parameter(torch.zeros(1, device=device), requires_grad=False)
        if isinstance(action_space, spaces.Box):
            for name in ("low", "high"):
                bound = torch.tensor(getattr(action_space, name))
                bound = bound.float() if bound.is_floating_point() else bound.long()
                self.register_buffer(name, bound, persistent=False)

    def initial_state(self, rows: int) -> None:
        return None

    def decide(
        self,
        observations: Nested,
        masks: Nested | None = None,
        state: None = None,
        *,
        deterministic: bool,
        generator: torch.Generator | None = None,
        acting: Tensor | None = None,
    ) -> tuple[Nested, None]:
        """Return actions for an env, and no state. With several agents, all of them get one."""
        module, space = self.module, self._space
        outputs = module(observations, masks=masks) if self._takes_masks else module(observations)
        if space.shape is None:  # a Dict or a Tuple, which the env checks
            self._note_no_draws(deterministic)
            return outputs, None
        rows = leaves(observations)[0].shape[0]
        shape = tuple(outputs.shape) if isinstance(outputs, Tensor) else None
        discrete = isinstance(space, spaces.Discrete)
        if isinstance(space, spaces.Discrete) and shape == (rows, int(space.n)):
            scores = outputs if masks is None else outputs.masked_fill(~masks, -math.inf)
            if deterministic:
                return scores.argmax(1) + int(space.start), None
            drawn = torch.multinomial(scores.softmax(1), 1, generator=generator)
            return drawn[:, 0] + int(space.start), None
        if shape != (rows, *space.shape):
            got = f"a {type(outputs).__name__}" if shape is None else f"shape {list(shape)}"
            scores = ", or a score for each choice" if discrete else ""
            raise UserError(
                f"the actor must give actions of shape {[rows, *space.shape]} for {space}{scores}; "
                f"{type(self.module).__name__} gave {got}"
            )
        self._note_no_draws(deterministic)
        if isinstance(space, spaces.Box):
            return outputs.to(self.low.dtype).clamp(self.low, self.high), None
        return outputs.long(), None

    def _note_no_draws(self, deterministic: bool) -> None:
        if not (deterministic or self._warned):
            self._warned = True
            _log.warning(
                "--stochastic and deterministic=False have no effect: the actor %s gives actions, "
                "and no distribution to draw them from",
                type(self.module).__name__,
            )

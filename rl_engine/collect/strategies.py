"""The exploration strategies that an `Explorer` can follow."""

import copy
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from rl_engine.collect.selection import ActionBuffer, ActionSelector
from rl_engine.nested import Nested, apply
from rl_engine.nn import Actor

_INTERVAL = 32  # steps between adaptations of parameter noise; each step gives one observation
_FACTOR = 1.05
_LIMITS = 1e-8, 1e3  # of its std, in case none gives the distance that is wanted

ValueSchedule = Callable[[], float]


class StrategyContext(NamedTuple):
    """The actor, settings, generators and schedules that one explorer's strategies share."""

    actor: Actor
    noise_reversion: float
    parameter_noise_std: float
    random: np.random.Generator
    generator: torch.Generator
    epsilon: ValueSchedule
    temperature: ValueSchedule
    noise_std: ValueSchedule


class Strategy(Protocol):
    """A way to choose the actions of some envs."""

    def act(
        self, selector: ActionSelector, observations: Nested, masks: Nested | None, starts: Tensor
    ) -> None:
        """Write actions to the selector's buffer."""
        ...

    def metrics(self) -> dict[str, float]: ...

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: Mapping[str, Any]) -> None: ...


class Greedy:
    """Takes the likeliest actions."""

    def __init__(self, context: StrategyContext) -> None:
        self._context = context

    def act(
        self, selector: ActionSelector, observations: Nested, masks: Nested | None, starts: Tensor
    ) -> None:
        selector.greedy(observations, masks)

    def metrics(self) -> dict[str, float]:
        return {}

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Nothing is carried from step to step."""


class OwnPolicy(Greedy):
    """Samples from the actor's own distribution."""

    def act(
        self, selector: ActionSelector, observations: Nested, masks: Nested | None, starts: Tensor
    ) -> None:
        selector.sample(observations, masks)


class EpsilonGreedy(Greedy):
    """Takes a uniform action with the chance epsilon, and else the likeliest."""

    def act(
        self, selector: ActionSelector, observations: Nested, masks: Nested | None, starts: Tensor
    ) -> None:
        random, count = self._context.random, len(selector.buffer.choices)
        if count == 1:  # One number is drawn in a fifth of the time of an array.
            if random.random() < self._context.epsilon():
                return selector.uniform(random, masks)
            return selector.greedy(observations, masks)
        (rows,) = (random.random(count) < self._context.epsilon()).nonzero()
        if len(rows) < count:
            selector.greedy(observations, masks)
        if len(rows):
            selector.uniform(random, masks, rows)

    def metrics(self) -> dict[str, float]:
        return {"epsilon": self._context.epsilon()}


class Boltzmann(Greedy):
    """Samples from the softmax of the actor's outputs over a temperature."""

    def act(
        self, selector: ActionSelector, observations: Nested, masks: Nested | None, starts: Tensor
    ) -> None:
        selector.sample(observations, masks, self._context.temperature())

    def metrics(self) -> dict[str, float]:
        return {"boltzmann_temperature": self._context.temperature()}


class Gaussian(Greedy):
    """Adds Gaussian noise to the likeliest real actions."""

    def act(
        self, selector: ActionSelector, observations: Nested, masks: Nested | None, starts: Tensor
    ) -> None:
        selector.greedy(observations, masks)
        fresh = self._context.random.standard_normal(selector.buffer.controls.shape)
        selector.buffer.add_noise(self._context.noise_std() * self._colored(fresh, starts))

    def metrics(self) -> dict[str, float]:
        return {"noise_std": self._context.noise_std()}

    def _colored(self, fresh: np.ndarray, starts: Tensor) -> np.ndarray:
        return fresh


class OrnsteinUhlenbeck(Gaussian):
    """Adds noise that is correlated over time, and that each episode begins afresh.

    It is scaled so that its std is `noise_std` at every step.
    """

    _noise: np.ndarray | None = None

    def state_dict(self) -> dict[str, Any]:
        return {"noise": self._noise}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._noise = state["noise"]

    def _colored(self, fresh: np.ndarray, starts: Tensor) -> np.ndarray:
        if self._noise is not None and self._noise.shape == fresh.shape:
            kept = 1 - self._context.noise_reversion
            carried = kept * self._noise + math.sqrt(1 - kept**2) * fresh
            fresh = np.where(starts.numpy(force=True)[:, None], fresh, carried)
        self._noise = fresh
        return fresh


class ParameterNoise:
    """Adaptive noise on the actor's weights (Plappert et al., 2018).

    It acts greedily by a copy of the actor whose weights are `weights + std * direction`. Its envs
    share the direction, which is drawn again when they have begun an episode each on average. The
    std follows the distance between the two actors: the share of choices that differ is held at
    epsilon-greedy's, and the root mean square gap between reals at `noise_std`.
    """

    def __init__(self, context: StrategyContext) -> None:
        self._context, self.std = context, context.parameter_noise_std
        self._copy = copy.deepcopy(context.actor).requires_grad_(False)
        self._direction: list[Tensor] = []
        self._begun = 0
        self._seen: list[dict[str, Nested]] = []
        self._selectors: tuple[ActionSelector, ActionSelector] | None = (
            None  # the actor's, and the copy's
        )

    def act(
        self, selector: ActionSelector, observations: Nested, masks: Nested | None, starts: Tensor
    ) -> None:
        if self._selectors is None or self._selectors[0] is not selector:
            noisy = ActionSelector(
                self._copy, observations, selector.buffer, self._context.generator
            )
            self._selectors = selector, noisy
        row = self._context.random.integers(len(starts))
        step = {"observations": observations} | ({} if masks is None else {"masks": masks})
        self._seen.append(apply(lambda x: x[row].clone(), step))
        self._begun += int(starts.sum())
        renewed = self._begun >= len(starts) or not self._direction
        if renewed:
            self._direction, self._begun = self._draw(), 0
        if adapted := len(self._seen) >= _INTERVAL:
            self._adapt()
        if renewed or adapted:  # This also brings the copy up to date with learning
            self._perturb(self._direction)
        self._selectors[1].greedy(observations, masks)

    def metrics(self) -> dict[str, float]:
        return {"parameter_noise_std": self.std}

    def state_dict(self) -> dict[str, Any]:
        return {
            "std": self.std,
            "copy": {name: x.clone() for name, x in self._copy.state_dict().items()},
            "direction": list(self._direction),
            "begun": self._begun,
            "seen": list(self._seen),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.std, self._begun, self._seen = state["std"], state["begun"], list(state["seen"])
        self._copy.load_state_dict(state["copy"])
        self._direction = [x.to(self._context.generator.device) for x in state["direction"]]

    def _draw(self) -> list[Tensor]:
        generator = self._context.generator
        return [torch.empty_like(p).normal_(generator=generator) for p in self._copy.parameters()]

    def _perturb(self, direction: list[Tensor]) -> None:
        actor = self._context.actor
        for own, buffer in zip(self._copy.buffers(), actor.buffers(), strict=True):
            own.copy_(buffer)
        for own, weight, x in zip(
            self._copy.parameters(), actor.parameters(), direction, strict=True
        ):
            torch.add(weight, x, alpha=self.std, out=own)

    def _adapt(self) -> None:
        context, layout = self._context, self._context.actor.head.layout
        device = context.generator.device
        seen = apply(lambda *rows: torch.stack([x.to(device) for x in rows]), *self._seen)
        plain, noisy = (ActionBuffer.zeros(layout, len(self._seen)) for _ in range(2))
        self._seen = []
        self._perturb(self._draw())  # Use a new direction, or the std would suit only this one.
        for actor, buffer in ((context.actor, plain), (self._copy, noisy)):
            selector = ActionSelector(actor, seen["observations"], buffer, context.generator)
            selector.greedy(seen["observations"], seen.get("masks"))
        if layout.reals:
            gaps = (plain.controls - noisy.controls) / np.where(
                plain.half_range > 0, plain.half_range, 1
            )
            too_far = np.sqrt(np.square(gaps).mean()) >= context.noise_std()
        else:
            wanted = context.epsilon() * (1 - 1 / plain.sizes).mean()
            too_far = (plain.choices != noisy.choices).mean() >= wanted
        self.std = float(np.clip(self.std / _FACTOR if too_far else self.std * _FACTOR, *_LIMITS))

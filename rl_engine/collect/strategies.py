"""The strategies of exploration that leave the actor's weights alone."""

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

Schedule = Callable[[], float]


class StrategyContext(NamedTuple):
    """What the strategies of one explorer share."""

    actor: Actor
    noise_reversion: float
    parameter_noise_std: float
    random: np.random.Generator
    generator: torch.Generator
    epsilon: Schedule
    temperature: Schedule
    noise_std: Schedule


class Strategy(Protocol):
    def act(
        self, chooser: ActionSelector, observations: Nested, masks: Nested | None, starts: Tensor
    ) -> None:
        """Fills the chooser's draft."""
        ...

    def metrics(self) -> dict[str, float]: ...

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: Mapping[str, Any]) -> None: ...


class Greedy:
    def __init__(self, means: StrategyContext) -> None:
        self._means = means

    def act(
        self, chooser: ActionSelector, observations: Nested, masks: Nested | None, starts: Tensor
    ) -> None:
        chooser.greedy(observations, masks)

    def metrics(self) -> dict[str, float]:
        return {}

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Nothing is carried from step to step."""


class OwnPolicy(Greedy):
    def act(
        self, chooser: ActionSelector, observations: Nested, masks: Nested | None, starts: Tensor
    ) -> None:
        chooser.sample(observations, masks)


class EpsilonGreedy(Greedy):
    def act(
        self, chooser: ActionSelector, observations: Nested, masks: Nested | None, starts: Tensor
    ) -> None:
        random, count = self._means.random, len(chooser.draft.choices)
        if count == 1:  # A number is drawn in a fifth of the time of an array.
            if random.random() < self._means.epsilon():
                return chooser.uniform(random, masks)
            return chooser.greedy(observations, masks)
        (rows,) = (random.random(count) < self._means.epsilon()).nonzero()
        if len(rows) < count:
            chooser.greedy(observations, masks)
        if len(rows):
            chooser.uniform(random, masks, rows)

    def metrics(self) -> dict[str, float]:
        return {"epsilon": self._means.epsilon()}


class Boltzmann(Greedy):
    def act(
        self, chooser: ActionSelector, observations: Nested, masks: Nested | None, starts: Tensor
    ) -> None:
        chooser.sample(observations, masks, self._means.temperature())

    def metrics(self) -> dict[str, float]:
        return {"boltzmann_temperature": self._means.temperature()}


class Gaussian(Greedy):
    def act(
        self, chooser: ActionSelector, observations: Nested, masks: Nested | None, starts: Tensor
    ) -> None:
        chooser.greedy(observations, masks)
        fresh = self._means.random.standard_normal(chooser.draft.controls.shape)
        chooser.draft.shake(self._means.noise_std() * self._colored(fresh, starts))

    def metrics(self) -> dict[str, float]:
        return {"noise_std": self._means.noise_std()}

    def _colored(self, fresh: np.ndarray, starts: Tensor) -> np.ndarray:
        return fresh


class OrnsteinUhlenbeck(Gaussian):
    """Scaled so that its std is `noise_std` at every step. Each episode begins it afresh."""

    _noise: np.ndarray | None = None

    def state_dict(self) -> dict[str, Any]:
        return {"noise": self._noise}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._noise = state["noise"]

    def _colored(self, fresh: np.ndarray, starts: Tensor) -> np.ndarray:
        if self._noise is not None and self._noise.shape == fresh.shape:
            kept = 1 - self._means.noise_reversion
            carried = kept * self._noise + math.sqrt(1 - kept**2) * fresh
            fresh = np.where(starts.numpy(force=True)[:, None], fresh, carried)
        self._noise = fresh
        return fresh


_INTERVAL = 32  # steps between adaptations, each on one observation from every one of them
_FACTOR = 1.05
_LIMITS = 1e-8, 1e3  # where no std gives the distance that is wanted


class ParameterNoise:
    """Acts greedily by a copy of the actor whose weights are `weights + std * direction`.

    Its envs share the direction, which is drawn again when they have begun an episode each on
    average. The std follows the distance between the two actors: the share of choices that differ
    is held at epsilon-greedy's, and the root mean square gap between reals at `noise_std`.
    """

    def __init__(self, means: StrategyContext) -> None:
        self._means, self.std = means, means.parameter_noise_std
        self._copy = copy.deepcopy(means.actor).requires_grad_(False)
        self._direction: list[Tensor] = []
        self._begun = 0
        self._seen: list[dict[str, Nested]] = []
        self._choosers: tuple[ActionSelector, ActionSelector] | None = (
            None  # the actor's, and the copy's
        )

    def act(
        self, chooser: ActionSelector, observations: Nested, masks: Nested | None, starts: Tensor
    ) -> None:
        if self._choosers is None or self._choosers[0] is not chooser:
            noisy = ActionSelector(self._copy, observations, chooser.draft, self._means.generator)
            self._choosers = chooser, noisy
        row = self._means.random.integers(len(starts))
        step = {"observations": observations} | ({} if masks is None else {"masks": masks})
        self._seen.append(apply(lambda x: x[row].clone(), step))
        self._begun += int(starts.sum())
        renewed = self._begun >= len(starts) or not self._direction
        if renewed:
            self._direction, self._begun = self._draw(), 0
        if adapted := len(self._seen) >= _INTERVAL:
            self._adapt()
        if renewed or adapted:  # which also brings the copy up to date with learning
            self._perturb(self._direction)
        self._choosers[1].greedy(observations, masks)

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
        self._direction = [x.to(self._means.generator.device) for x in state["direction"]]

    def _draw(self) -> list[Tensor]:
        generator = self._means.generator
        return [torch.empty_like(p).normal_(generator=generator) for p in self._copy.parameters()]

    def _perturb(self, direction: list[Tensor]) -> None:
        actor = self._means.actor
        for own, buffer in zip(self._copy.buffers(), actor.buffers(), strict=True):
            own.copy_(buffer)
        for own, weight, x in zip(
            self._copy.parameters(), actor.parameters(), direction, strict=True
        ):
            torch.add(weight, x, alpha=self.std, out=own)

    def _adapt(self) -> None:
        means, layout = self._means, self._means.actor.head.layout
        device = means.generator.device
        seen = apply(lambda *rows: torch.stack([x.to(device) for x in rows]), *self._seen)
        plain, noisy = (ActionBuffer.blank(layout, len(self._seen)) for _ in range(2))
        self._seen = []
        self._perturb(self._draw())  # a new direction, or the std would fit this episode's alone
        for actor, draft in ((means.actor, plain), (self._copy, noisy)):
            chooser = ActionSelector(actor, seen["observations"], draft, means.generator)
            chooser.greedy(seen["observations"], seen.get("masks"))
        if layout.reals:
            gaps = (plain.controls - noisy.controls) / np.where(plain.reach > 0, plain.reach, 1)
            too_far = np.sqrt(np.square(gaps).mean()) >= means.noise_std()
        else:
            wanted = means.epsilon() * (1 - 1 / plain.sizes).mean()
            too_far = (plain.choices != noisy.choices).mean() >= wanted
        self.std = float(np.clip(self.std / _FACTOR if too_far else self.std * _FACTOR, *_LIMITS))

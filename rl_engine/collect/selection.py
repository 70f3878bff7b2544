"""Selects greedy, sampled or uniform actions, for the exploration strategies to build on.

The actions are NumPy arrays on the host, where a call costs a fifth of torch's.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rl_engine.nested import Nested, leaves
from rl_engine.nn import Actor
from rl_engine.nn.devices import to_device
from rl_engine.nn.fast_paths import is_unmodified, overrides
from rl_engine.ops.actions import SampledActions, prepared_sampler
from rl_engine.ops.actions.layout import ActionLayout, bounds


class ActionBuffer:
    """Holds the actions of N envs while they are being decided. Its arrays are filled in place."""

    def __init__(self, layout: ActionLayout, choices: np.ndarray, controls: np.ndarray) -> None:
        self.layout = layout
        self.choices = choices
        """`[N, choices + bits]`, counted from 0."""
        self.controls = controls
        """`[N, reals]`, in the env's units."""
        self.sizes = np.array([*layout.categories, *[2] * layout.bits], np.int64)
        table = bounds(layout, torch.empty(0, dtype=torch.float32, device="cpu"))
        rows: Any = np.zeros((4, 0), np.float32) if table is None else table.numpy()
        self._centre, self.half_range, self._low, self._high = rows

    @classmethod
    def zeros(cls, layout: ActionLayout, rows: int) -> "ActionBuffer":
        choices = np.zeros((rows, layout.discrete), np.int64)
        return cls(layout, choices, np.zeros((rows, layout.reals), np.float32))

    def part(self, rows: slice) -> "ActionBuffer":
        """Return a view of some rows."""
        return ActionBuffer(self.layout, self.choices[rows], self.controls[rows])

    def randomize(
        self, random: np.random.Generator, allowed: Tensor | None, rows: np.ndarray | None = None
    ) -> None:
        """Draw uniformly among the allowed actions, in every row or in those that `rows` lists."""
        where = slice(None) if rows is None else rows
        count = len(self.choices if rows is None else rows)
        if self.layout.reals:
            self.set_reals(random.uniform(-1, 1, (count, self.layout.reals)), where)
        if allowed is not None:
            keys = np.where(allowed.numpy(force=True)[where], 1, -1.0)
            keys += random.random(keys.shape)
            for column, part in enumerate(np.split(keys, self.sizes.cumsum()[:-1], 1)):
                self.choices[where, column] = part.argmax(1)
        elif self.layout.discrete:
            self.choices[where] = random.random((count, self.layout.discrete)) * self.sizes

    def set_reals(self, units: np.ndarray, rows: np.ndarray | slice = slice(None)) -> None:
        """Set the real actions from `units`, on the scale where the bounds are -1 and 1."""
        self.controls[rows] = self._within(self._centre + self.half_range * units)

    def add_noise(self, noise: np.ndarray) -> None:
        """Add `[N, reals]` noise, on the scale where the bounds are -1 and 1."""
        self.controls[:] = self._within(self.controls + self.half_range * noise)

    def _within(self, controls: np.ndarray) -> np.ndarray:
        return np.minimum(np.maximum(controls, self._low), self._high)


class ActionSelector:
    """Runs `actor` on batches of observations like `example`, and writes actions to `buffer`."""

    def __init__(
        self, actor: Actor, example: Nested, buffer: ActionBuffer, generator: torch.Generator
    ) -> None:
        self.buffer, self._actor, self._generator = buffer, actor, generator
        head, device = actor.head, generator.device
        layout, self._moved = head.layout, leaves(example)[0].device != device
        self._outputs: Callable[[Nested], Tensor] = actor._outputs_of(self._placed(example))
        like = torch.empty((len(buffer.choices), head.width), dtype=torch.float32, device=device)
        self._draw, self._likeliest = (
            prepared_sampler(like, layout, head.log_std, deterministic, generator)
            for deterministic in (False, True)
        )
        # The actions of an actor that overrides `decide`, such as a flow, need that method.
        self._own_decide = overrides(actor, "decide")
        self._own_head = not is_unmodified(head)
        one_choice = len(layout.categories) == layout.discrete == 1 and not layout.reals
        self._picks = buffer.choices[:, 0] if one_choice else None
        self._on_host = device.type == "cpu"
        self._last: tuple[Tensor | None, np.ndarray] = None, np.empty(0)

    def greedy(self, observations: Nested, masks: Nested | None) -> None:
        """Take the likeliest actions."""
        if self._own_decide:
            return self._decide(observations, masks, deterministic=True)
        outputs = self._outputs(self._placed(observations) if self._moved else observations)
        if self._own_head:
            return self._ask_head(outputs, masks, deterministic=True)
        if masks is not None or self._picks is None:
            return self._take(self._likeliest(outputs, self._allowed(masks)))
        if outputs is not self._last[0] or not self._on_host:
            self._last = outputs, outputs.numpy(force=True)
        self._last[1].argmax(1, self._picks)

    def sample(self, observations: Nested, masks: Nested | None, temperature: float = 1.0) -> None:
        """Sample actions, with the actor's outputs divided by `temperature`."""
        if self._own_decide and temperature == 1:
            return self._decide(observations, masks, deterministic=False)
        if self._own_decide:
            with self._actor.tower.register_forward_hook(
                lambda _, __, result: (result[0] / temperature, result[1])
            ):
                return self._decide(observations, masks, deterministic=False)
        outputs = self._outputs(self._placed(observations) if self._moved else observations)
        outputs = outputs if temperature == 1 else outputs / temperature
        if self._own_head:
            return self._ask_head(outputs, masks, deterministic=False)
        self._take(self._draw(outputs, self._allowed(masks)))

    def uniform(
        self, random: np.random.Generator, masks: Nested | None, rows: np.ndarray | None = None
    ) -> None:
        """Draw uniform actions, in every row or in those that `rows` lists."""
        self.buffer.randomize(random, self._actor.head.allowed(masks), rows)

    def _take(self, sampled: SampledActions) -> None:
        buffer = self.buffer
        if buffer.layout.discrete:
            buffer.choices[:] = sampled.choices.numpy(force=True)
        if buffer.layout.reals:
            buffer.controls[:] = sampled.controls.numpy(force=True)

    def _ask_head(self, outputs: Tensor, masks: Nested | None, *, deterministic: bool) -> None:
        head, masks = self._actor.head, self._placed(masks)
        self._take(
            head.sample(outputs, masks, deterministic=deterministic, generator=self._generator)
        )

    def _decide(self, observations: Nested, masks: Nested | None, *, deterministic: bool) -> None:
        head, masks = self._actor.head, self._placed(masks)
        actions, _ = self._actor.decide(
            self._placed(observations),
            masks,
            deterministic=deterministic,
            generator=self._generator,
        )
        choices, reals = head.draws(actions).split([head.layout.discrete, head.layout.reals], 1)
        self.buffer.choices[:] = choices.numpy(force=True)
        self.buffer.set_reals((reals.tanh() if head.layout.squash else reals).numpy(force=True))

    def _allowed(self, masks: Nested | None) -> Tensor | None:
        allowed = self._actor.head.allowed(masks)
        return allowed if allowed is None else allowed.to(self._generator.device)

    def _placed(self, x: Nested) -> Nested:
        return to_device(x, self._generator.device)

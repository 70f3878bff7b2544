"""Opponents that do not learn, and the two sides of a game."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from gymnasium import Space

from rl_engine.collect.selection import ActionBuffer
from rl_engine.envs import space_layout, spaces
from rl_engine.errors import UserError
from rl_engine.nested import Nested, apply, leaves
from rl_engine.nn import ActionHead
from rl_engine.ops import SampledActions
from rl_engine.user_code import describe, load_object


class RandomPlayer:
    """Plays uniformly among the allowed actions of any action space."""

    def __init__(self, space: Space[Any], random: np.random.Generator) -> None:
        self.space, self._head, self._random = space, ActionHead(space), random

    def __call__(self, rows: int, masks: Nested | None) -> Nested:
        """Draw actions `[rows, ...]` on the CPU. An unbounded real is from -1 to 1."""
        buffer = ActionBuffer.zeros(self._head.layout, rows)
        buffer.randomize(self._random, self._head.allowed(masks))
        choices, controls = torch.from_numpy(buffer.choices), torch.from_numpy(buffer.controls)
        return self._head.actions(SampledActions(choices, controls, controls, controls))

    def forbidden(self, actions: Nested, masks: Nested | None) -> np.ndarray:
        """Return `[rows]`: whether some choice is out of range or masked. All is on the CPU."""
        head, layout = self._head, self._head.layout
        choices = head.draws(actions)[:, : layout.discrete].long()
        sizes = torch.tensor([*layout.categories, *[2] * layout.bits], dtype=torch.int64)
        fine = (choices >= 0) & (choices < sizes)
        if (allowed := head.allowed(masks)) is not None:
            fine &= allowed.gather(1, choices * fine + sizes.cumsum(0) - sizes)
        return ~fine.all(1).numpy()


class ScriptedPlayer:
    """Plays by a user's `file.py:function`, from NumPy `(observations, masks)` to actions."""

    def __init__(self, spec: str) -> None:
        self._spec, self._function = spec, load_object(spec, "opponent")

    def __call__(
        self,
        observations: Nested,
        masks: Nested | None,
        observation_space: Space[Any],
        rules: RandomPlayer,
    ) -> Nested:
        """Return the function's actions on the CPU, once `rules` has found them allowed."""
        name, count, space = self._spec, len(leaves(observations)[0]), rules.space
        seen = spaces.to_numpy(observation_space, observations)
        masks = None if masks is None else apply(torch.Tensor.cpu, masks)
        try:
            given = self._function(seen, None if masks is None else apply(_copied, masks))
        except Exception as error:
            raise UserError(f"opponent {name} raised {describe(error)}") from error
        try:
            actions = spaces.batch_of(space, given, "cpu", "actions")
        except space_layout.EnvError as error:
            raise UserError(f"opponent {name} gave {error}") from None
        if sizes := {len(x) for x in leaves(actions)} - {count}:
            raise UserError(f"opponent {name} gave {min(sizes)} actions for {count} observations")
        if not all(x.isfinite().all() for x in leaves(actions)):
            raise UserError(f"opponent {name} gave an action that holds NaN or infinity")
        if rules.forbidden(actions, masks).any():
            raise UserError(f"opponent {name} gave an action that {space} or its mask rules out")
        return actions


def _copied(x: torch.Tensor) -> np.ndarray:
    return x.numpy().copy()


class Sides:
    """Splits the agents of a game into two sides, and says which has won.

    `side` names the agents of seat 0. Without it, there must be two agents or two teams.
    """

    def __init__(
        self, teams: Mapping[str, Sequence[str]], side: Sequence[str] = (), draw_margin: float = 0.0
    ) -> None:
        agents = [agent for members in teams.values() for agent in members]
        listed = ", ".join(map(str, agents))
        if len(agents) < 2:
            raise UserError(f"self-play needs two sides, and the env's only agent is {listed}")
        if not side and len(agents) > 2 and len(teams) != 2:
            raise UserError(
                f"self-play needs two sides, and cannot tell them among the agents {listed}. Name "
                "those of one side with --side. If they all cooperate, train mappo instead"
            )
        side = side or (agents[:1] if len(agents) == 2 else next(iter(teams.values())))
        if missing := [agent for agent in side if agent not in agents]:
            raise UserError(f"--side names the agent {missing[0]!r}, and the env has only {listed}")
        if len(side) == len(agents):
            raise UserError(f"--side names every agent ({listed}), which leaves no opponent")
        self.seats = np.array([agent not in side for agent in agents], np.int64)
        """`[A]`: each agent's side, 0 or 1."""
        self.names = [
            "+".join(str(a) for a in agents if (a in side) == own) for own in (True, False)
        ]
        self._margin = draw_margin

    def outcome(
        self, returns: np.ndarray, took_part: np.ndarray, seats: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the score (1, 0.5 or 0) and the return of the side `seats [N]` in N games.

        `returns` and `took_part` are the agents', `[N, A]`. A side's return is the mean over its
        agents that took part.
        """
        own = self.seats == seats[:, None]
        ours, theirs = (
            np.where(side, returns, 0).sum(1) / side.sum(1).clip(min=1)
            for side in (own & took_part, ~own & took_part)
        )
        lead = ours - theirs
        return 0.5 + 0.5 * np.sign(lead) * (np.abs(lead) > self._margin), ours

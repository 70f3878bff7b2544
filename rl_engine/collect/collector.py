"""Steps a policy through an env, and stacks what happens."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rl_engine.collect.bonuses import Bonus
from rl_engine.envs import Env, EpisodeTally, Step
from rl_engine.envs.episode_stats import AgentEpisodeStats, Scores
from rl_engine.errors import UserError
from rl_engine.nested import Nested, is_branch
from rl_engine.nn.sampler import ActionSampler

_BEFORE = ("observations", "starts", "action_masks", "global_states", "acting")
_SCORES = ("episode_ends", "episode_returns")  # These are only tallied, and no batch holds them.
_AFTER = tuple(name for name in Step._fields if name not in _BEFORE + _SCORES)
_FEW_STEPS = 8  # Up to this many are tallied faster one by one than together.


class Collector:
    """An endless iterator of batches, each of `steps` steps of every env. Episodes run on from one
    batch into the next.

    `act(step)` gets the env's latest `Step`, with gradients off. It returns the actions, or a
    mapping with "actions" and whatever else should be kept. A batch is a new dict of `[T, B, ...]`
    tensors: those, and the fields of `Step` that the env gives. "observations", "starts",
    "action_masks", "global_states" and "acting" are from before each action, the rest from after.

    With `reuse`, each batch overwrites the last, which saves most of the cost of a short one. A
    `bonus` is added to "rewards", and "raw_rewards" then keeps the env's own.
    """

    def __init__(
        self,
        env: Env,
        act: Callable[[Step], Nested],
        *,
        steps: int,
        seed: int | None = None,
        bonus: Bonus | None = None,
        reuse: bool = False,
    ) -> None:
        if isinstance(steps, bool) or not hasattr(steps, "__index__") or steps < 1:
            raise UserError(f"steps must be a whole number of at least 1, got {steps!r}")
        if not hasattr(env, "load_state_dict"):
            raise UserError(
                f"env must be a batched env, such as rl_engine.envs.make gives; got {env!r}"
            )
        self.env, self.act, self.steps = env, act, int(steps)
        self.bonus, self._reuse = bonus, reuse
        self._kept: Any = None
        self._views: list[tuple[np.ndarray, ...]] = []  # of a short kept batch, step by step
        self.env_steps = 0
        """The transitions so far, over all envs. A step of several agents counts once."""
        spaces = env.spaces if hasattr(env, "teams") else None  # type: ignore[attr-defined]
        self.episodes = (
            AgentEpisodeStats(env.num_envs, spaces) if spaces else EpisodeTally(env.num_envs)
        )
        """The episodes that have ended, with the rewards that the env itself gave."""
        self.latest = env.reset(seed)
        """The env's `Step` that the next action answers. The env may overwrite its tensors."""

    def __iter__(self) -> "Collector":
        return self

    def __next__(self) -> dict[str, Nested]:
        with torch.set_grad_enabled(False):
            scores: list[Scores] = []
            batch = self._play(scores)
            valid, rewards = batch.get("valid"), batch["rewards"]
            every = valid is None or "ended" in batch
            self.env_steps += self.steps * self.env.num_envs if every else int(batch["valid"].sum())
            raw: Any = batch.get("raw_rewards", rewards)
            if self._views and not scores:
                for gains, terminated, truncated in self._views:
                    self.episodes.add_step(gains, np.logical_or(terminated, truncated))
            elif "ended" in batch:
                self.episodes.update(raw, batch["ended"], valid)
            else:
                self.episodes.update(raw, batch["terminated"] | batch["truncated"], valid, scores)
            if self.bonus is None:
                return batch
            return batch | {"rewards": rewards + self.bonus(batch), "raw_rewards": raw}

    def metrics(self) -> dict[str, float]:
        """Those of the bonus since the last call, and with several agents the teams' returns."""
        teams = self.episodes.metrics() if isinstance(self.episodes, AgentEpisodeStats) else {}
        return teams if self.bonus is None else teams | self.bonus.metrics()

    def state_dict(self) -> dict[str, Any]:
        """Includes the state of the env and the bonus, but not the policy's."""
        return {
            "env_steps": self.env_steps,
            "episodes": self.episodes.state_dict(),
            "env": self.env.state_dict(),
            "starts": self.latest.starts.clone(),
            **({} if self.bonus is None else {"bonus": self.bonus.state_dict()}),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.env_steps = state["env_steps"]
        self.episodes.load_state_dict(state["episodes"])
        if self.bonus is not None:
            self.bonus.load_state_dict(state["bonus"])
        step = self.env.load_state_dict(state["env"])
        if step.starts.any():  # The env could not restore its episodes.
            self.episodes.restart()
        self.latest = step._replace(starts=step.starts | state["starts"].to(step.starts.device))

    def _play(self, scores: list[Scores]) -> dict[str, Nested]:
        act, advance, step, kept = self.act, self.env.step, self.latest, self._kept
        before, decisions, after, named, batch = kept or (self._tapes(step, _BEFORE), *[None] * 4)
        for t in range(self.steps):
            for field, column in before:
                column.write(t, step[field])
            decision = act(step)
            if decisions is None:
                named = is_branch(decision) and "actions" in decision
                decisions = tape("" if named else "actions", decision, self.steps, len(step.starts))
            if not t and type(act) is ActionSampler:
                act = act._decide  # It has just checked its networks, which stay for the rollout.
            decisions.write(t, decision)
            step = self.latest = advance(decision["actions"] if named else decision)
            if step.episode_ends is not None and step.episode_returns is not None:
                scores.append((t, step.episode_ends.clone(), step.episode_returns.clone()))
            after = after or self._tapes(step, _AFTER)
            for field, column in after:
                column.write(t, step[field])
        if kept:
            return batch

        decided: Any = decisions.stacked if named else {"actions": decisions.stacked}
        if taken := decided.keys() & set(Step._fields):
            raise UserError(f"act returned {min(taken)!r}, which is the env's to give")
        batch = {Step._fields[field]: column.stacked for field, column in before + after} | decided
        if self._reuse:
            self._kept = before, decisions, after, named, batch
            rewards = batch.get("raw_rewards", batch["rewards"])
            if self.steps <= _FEW_STEPS and rewards.is_cpu and "valid" not in batch:
                columns = rewards, batch["terminated"], batch["truncated"]
                self._views = list(zip(*(x.numpy() for x in columns), strict=True))
        return batch

    def _tapes(self, step: Step, names: tuple[str, ...]) -> list[tuple[int, Any]]:
        fields = [(Step._fields.index(name), name) for name in names]
        rows = self.env.num_envs
        return [(i, tape(n, step[i], self.steps, rows)) for i, n in fields if step[i] is not None]


def tape(name: str, example: Nested, steps: int, rows: int) -> "Leaf | Branch":
    """Room for `steps` values like `example`."""
    kind = Branch if is_branch(example) else Leaf
    return kind(name, example, steps, rows)


class Leaf:
    """On the CPU it copies through NumPy's views, at a tenth of the cost of indexing a tensor."""

    __slots__ = ("_name", "_source", "_target", "_through_numpy", "_view", "stacked")

    def __init__(self, name: str, example: Tensor, steps: int, rows: int) -> None:
        if not isinstance(example, Tensor) or example.shape[:1] != (rows,):
            raise UserError(f"{name} must be a tensor of {rows} rows; got {_describe(example)}")
        self.stacked = example.new_empty((steps, *example.shape))
        self._through_numpy = example.is_cpu and example.dtype != torch.bfloat16
        self._target: Any = self.stacked.numpy() if self._through_numpy else self.stacked
        self._name = name
        self._source: Any = self  # nothing that a step could give
        self._view: Any = None

    def write(self, t: int, x: Tensor) -> None:
        if x is not self._source:
            stacked = self.stacked
            if (
                not isinstance(x, Tensor)
                or x.shape != stacked.shape[1:]
                or x.dtype != stacked.dtype
            ):
                raise UserError(f"{self._name} was {_describe(stacked[0])}, then {_describe(x)}")
            self._source, self._view = x, x.numpy(force=True) if self._through_numpy else x
        self._target[t] = self._view


class Branch:
    __slots__ = ("_name", "_parts")

    def __init__(self, name: str, example: Mapping[str, Nested], steps: int, rows: int) -> None:
        self._name = name
        prefix = f"{name}." if name else ""
        self._parts = [(k, tape(f"{prefix}{k}", x, steps, rows)) for k, x in example.items()]

    @property
    def stacked(self) -> dict[str, Nested]:
        return {key: part.stacked for key, part in self._parts}

    def write(self, t: int, x: Mapping[str, Nested]) -> None:
        try:
            for key, part in self._parts:
                part.write(t, x[key])
            if len(x) == len(self._parts) or len(x.keys()) == len(self._parts):
                return
        except (KeyError, TypeError, IndexError):
            pass
        keys = [key for key, _ in self._parts]
        raise UserError(f"{self._name or 'a step'} had the keys {keys}, then {_describe(x)}")


def _describe(x: object) -> str:
    if isinstance(x, Tensor):
        return f"{x.dtype} {list(x.shape)}"
    return str(list(x.keys())) if isinstance(x, Mapping) else type(x).__name__

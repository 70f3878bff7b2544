"""Steps a policy through an env, and stacks the steps into `[T, B, ...]` batches."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from gymnasium import Space
from gymnasium.spaces import Box
from torch import Tensor

from rl_engine.collect.bonuses import Bonus
from rl_engine.envs import Env, EpisodeTally, Step, space_layout
from rl_engine.envs.episode_stats import AgentEpisodeStats, Scores
from rl_engine.errors import UserError
from rl_engine.nested import Nested, apply, is_branch, leaves
from rl_engine.nn.sampler import skip_checks

_BEFORE = ("observations", "starts", "action_masks", "global_states", "acting")
_SCORES = ("episode_ends", "episode_returns")  # These count episodes, and no batch holds them.
_AFTER = tuple(name for name in Step._fields if name not in _BEFORE + _SCORES)
_FEW_STEPS = 8  # Up to this many steps, episodes are counted faster one step at a time.


class Collector:
    """An endless iterator of batches, each of `steps` steps of every env.

    `act(step)` gets the env's latest `Step`, with gradients off. It returns the actions as tensors
    `[B, ...]`, or a dict with "actions" and any other tensors that the batch should keep. Actions
    are converted to the env's device, and to float32 for a Box or int64 for choices and bits.

    A batch is a new dict of `[T, B, ...]` tensors: what `act` returned, and the fields of `Step`
    that the env gives. "observations", "starts", "action_masks", "global_states" and "acting" are
    from before each action, and the rest from after it. Episodes run on into the next batch.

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
        if not callable(act):
            raise UserError(f"act must be a function from a Step to actions; got {act!r:.100}")
        self.env, self.act, self.steps = env, act, int(steps)
        self.bonus, self._reuse = bonus, reuse
        self._converts: bool | None = None
        """Whether the actions need converting. The first call of `act` settles that."""
        self._kept: Any = None  # with `reuse`, the buffers and the batch
        self._views: list[tuple[np.ndarray, ...]] = []  # of each step of a short kept batch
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
        """Return the bonus's metrics since the last call, and with several agents their returns."""
        teams = self.episodes.metrics() if isinstance(self.episodes, AgentEpisodeStats) else {}
        return teams if self.bonus is None else teams | self.bonus.metrics()

    def state_dict(self) -> dict[str, Any]:
        """Return the counters and the states of the env and the bonus, but not of the policy."""
        state = {
            "env_steps": self.env_steps,
            "episodes": self.episodes.state_dict(),
            "env": self.env.state_dict(),
            "starts": self.latest.starts.clone(),
        }
        if self.bonus is not None:
            state["bonus"] = self.bonus.state_dict()
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore what `state_dict` gave."""
        self.env_steps = state["env_steps"]
        self.episodes.load_state_dict(state["episodes"])
        if self.bonus is not None:
            self.bonus.load_state_dict(state["bonus"])
        step = self.env.load_state_dict(state["env"])
        if step.starts.any():  # The env could not restore its episodes.
            self.episodes.restart()
        self.latest = step._replace(starts=step.starts | state["starts"].to(step.starts.device))

    def _play(self, scores: list[Scores]) -> dict[str, Nested]:
        """Take `steps` steps and return them as a batch. The envs' own returns go to `scores`."""
        act = self._converted_act if self._converts else self.act
        advance, step, kept = self.env.step, self.latest, self._kept
        if kept:
            before, decisions, after, named, batch = kept
        else:
            before, decisions, after = self._buffers(step, _BEFORE), None, None
        for t in range(self.steps):
            for field, column in before:
                column.write(t, step[field])
            if t == 1:
                act = skip_checks(act)
            decision = act(step)
            if decisions is None:
                if self._converts is None and self._check_first(decision):
                    act, decision = self._converted_act, self._convert(decision)
                named = _has_actions(decision)
                name = "" if named else "actions"
                decisions = _rollout_buffer(name, decision, self.steps, len(step.starts), "act's ")
            decisions.write(t, decision)
            step = self.latest = advance(decision["actions"] if named else decision)
            if step.episode_ends is not None and step.episode_returns is not None:
                scores.append((t, step.episode_ends.clone(), step.episode_returns.clone()))
            after = after or self._buffers(step, _AFTER)
            for field, column in after:
                column.write(t, step[field])
        if kept:
            return batch

        decided: Any = decisions.stacked if named else {"actions": decisions.stacked}
        batch = {Step._fields[field]: column.stacked for field, column in before + after} | decided
        if self._reuse:
            self._kept = before, decisions, after, named, batch
            rewards = batch.get("raw_rewards", batch["rewards"])
            if self.steps <= _FEW_STEPS and rewards.is_cpu and "valid" not in batch:
                columns = rewards, batch["terminated"], batch["truncated"]
                self._views = list(zip(*(x.numpy() for x in columns), strict=True))
        return batch

    def _buffers(self, step: Step, names: tuple[str, ...]) -> list[tuple[int, Any]]:
        """Make a buffer for each of these fields that the env gives, paired with its index."""
        return [
            (i, _rollout_buffer(name, step[i], self.steps, self.env.num_envs))
            for i, name in zip(map(Step._fields.index, names), names, strict=True)
            if step[i] is not None
        ]

    def _check_first(self, decision: Any) -> bool:
        """Check the first result of `act`, and settle whether its actions need converting."""
        named = _has_actions(decision)
        if named and (taken := decision.keys() & set(Step._fields)):
            raise UserError(f"act returned {min(taken)!r}, which is the env's to give")
        if not named and is_branch(decision) and space_layout.parts(self.env.action_space) is None:
            raise UserError(f'act returned a dict with no "actions", only {_describe(decision)}')
        given = decision["actions"] if named else decision
        same = apply(lambda new, old: new is old, _env_actions(self.env, given), given)
        self._converts = not all(leaves(same))
        return self._converts

    def _converted_act(self, step: Step) -> Nested:
        return self._convert(self.act(step))

    def _convert(self, decision: Any) -> Nested:
        if _has_actions(decision):
            return dict(decision, actions=_env_actions(self.env, decision["actions"]))
        return _env_actions(self.env, decision)


def _has_actions(decision: Any) -> bool:
    return is_branch(decision) and "actions" in decision


def _env_actions(env: Any, actions: Any) -> Nested:
    """Return `actions` in the dtypes and on the device that `env` takes, or raise `UserError`."""

    def convert(space: Space[Any], x: Any, lead: tuple[int, ...], name: str) -> Nested:
        if (parts := space_layout.parts(space)) is not None:
            if not is_branch(x) or not all(key in x for key in parts):
                raise UserError(
                    f"act must return {name} as a dict with the keys {list(parts)}; got "
                    f"{_describe(x)}"
                )
            converted = {
                key: convert(part, x[key], leads.get((name, key), lead), f"{name}.{key}")
                for key, part in parts.items()
            }
            return dict(x) | converted
        real, shape = isinstance(space, Box), [*lead, *(space.shape or ())]
        if isinstance(x, Tensor) and list(x.shape) == shape and (real or not x.is_floating_point()):
            return x.to(env.device, torch.float32 if real else torch.int64)
        kind = "a float" if real else "an integer"
        hint = '. To keep more than the actions, return a dict with "actions"'
        raise UserError(
            f"act must return {name} as {kind} tensor {shape}, for {env.num_envs} envs with the "
            f"action space {space}; got {_describe(x)}{hint if isinstance(x, tuple) else ''}"
        )

    teams = getattr(env, "teams", {})
    leads = {("actions", team): (env.num_envs, len(agents)) for team, agents in teams.items()}
    return convert(env.action_space, actions, (env.num_envs,), "actions")


def _rollout_buffer(
    name: str, example: Nested, steps: int, rows: int, owner: str = ""
) -> "_TensorBuffer | _DictBuffer":
    """Make room for `steps` values like `example`. Errors call it by `owner` and `name`."""
    if is_branch(example):
        return _DictBuffer(name, example, steps, rows, owner)
    return _TensorBuffer(owner + name, example, steps, rows)


class _TensorBuffer:
    """A rollout buffer `[T, ...]` for one tensor of each step.

    On the CPU it copies through NumPy's views, at a tenth of the cost of indexing a tensor.
    """

    __slots__ = ("_name", "_source", "_target", "_through_numpy", "_view", "stacked")

    def __init__(self, name: str, example: Tensor, steps: int, rows: int) -> None:
        if not isinstance(example, Tensor) or example.shape[:1] != (rows,):
            raise UserError(f"{name} must be a tensor of {rows} rows; got {_describe(example)}")
        self.stacked = example.new_empty((steps, *example.shape))
        self._through_numpy = example.is_cpu and example.dtype != torch.bfloat16
        self._target: Any = self.stacked.numpy() if self._through_numpy else self.stacked
        self._name = name
        self._source: Any = self  # the last tensor written, of which `_view` is a view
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


class _DictBuffer:
    """A rollout buffer for each value of a dict."""

    __slots__ = ("_name", "_parts")

    def __init__(
        self, name: str, example: Mapping[str, Nested], steps: int, rows: int, owner: str
    ) -> None:
        self._name = owner + (name or "result")
        prefix = f"{name}." if name else ""
        self._parts = [
            (k, _rollout_buffer(f"{prefix}{k}", x, steps, rows, owner)) for k, x in example.items()
        ]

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
        raise UserError(f"{self._name} had the keys {keys}, then {_describe(x)}")


def _describe(x: object) -> str:
    if isinstance(x, Tensor):
        return f"{x.dtype} {list(x.shape)}"
    if isinstance(x, Mapping):
        return str(list(x.keys()))
    return "None" if x is None else f"a value of type {type(x).__name__}"

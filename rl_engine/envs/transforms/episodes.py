"""Transforms that limit, shorten or count episodes."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from rl_engine.envs.episode_stats import advance, scores_of
from rl_engine.envs.protocol import Env, Step
from rl_engine.envs.transforms.transform import Transform, check_count, where_rows
from rl_engine.errors import UserError
from rl_engine.nested import Nested, apply


def _require_restart(env: Transform, purpose: str) -> None:
    """Raise `UserError` unless the env can `restart` rows, which ending an episode needs."""
    if not hasattr(env, "restart"):
        raise UserError(
            f"{purpose} needs an env that can reset some of its rows, and {env.name} cannot. Give "
            "it a restart(rows) method, or apply this inside the env"
        )


def _restarted(env: Any, step: Step, rows: Tensor) -> Step:
    """Restart `rows`, and return `step` with their new observations."""
    if rows.device.type == "cpu" and not rows.any():
        return step
    # The env may overwrite any of these when it restarts.
    kept = Step._make(None if x is None else apply(torch.clone, x) for x in step)
    fresh = env.restart(rows)
    if kept.episode_ends is not None or fresh.episode_returns is not None:
        ends, returns = scores_of(kept)
        returns = returns.where(~(rows & returns.isnan()), scores_of(fresh)[1])
        kept = kept._replace(episode_ends=ends | rows, episode_returns=returns)
    return kept._replace(
        observations=fresh.observations,
        starts=kept.starts | fresh.starts,
        action_masks=fresh.action_masks,
        global_states=fresh.global_states,
    )


class StepLimit(Transform):
    """Truncates episodes after `steps` transitions."""

    def __init__(self, env: Env, steps: int) -> None:
        super().__init__(env)
        _require_restart(self, "a step limit (max_episode_steps)")
        self.steps = check_count("steps", steps)
        self._ages = self._zeros(torch.int64)

    def step(self, actions: Nested) -> Step:
        step = self.env.step(actions)
        self._ages += 1 if step.valid is None else step.valid
        late = self._ages >= self.steps
        if step.valid is not None:
            late &= step.valid
        step = step._replace(truncated=step.truncated | late)
        return self.begin(_restarted(self.env, step, late & ~step.starts))

    def begin(self, step: Step) -> Step:
        self._ages.masked_fill_(step.starts, 0)
        return step

    def save(self) -> dict[str, Any]:
        return {"ages": self._ages.clone()}

    def load(self, state: Mapping[str, Any]) -> None:
        self._ages.copy_(state["ages"])


class FrameSkip(Transform):
    """Repeats each action `count` times, or until the episode ends, and adds up the rewards.

    A batch cannot wait for some of its rows. Those that end early go on with the rest, unseen, and
    then start afresh.
    """

    def __init__(self, env: Env, count: int) -> None:
        super().__init__(env)
        _require_restart(self, "skipping frames (frame_skip)")
        self.count = check_count("count", count)

    def step(self, actions: Nested) -> Step:
        total = Step._make(
            None if x is None else apply(torch.clone, x) for x in self.env.step(actions)
        )
        for _ in range(self.count - 1):
            total = _extended(total, self.env.step(actions))
        return _restarted(self.env, total, (total.terminated | total.truncated) & ~total.starts)


def _extended(total: Step, step: Step) -> Step:
    """Merge `step` into the `total` before it, in the rows whose episode had not ended."""
    live = ~(total.terminated | total.truncated)

    def added(so_far: Tensor, more: Tensor) -> Tensor:
        return torch.where(live, so_far + more, so_far)

    raw, valid, masks = total.raw_rewards, total.valid, total.next_action_masks
    raw = None if raw is None or step.raw_rewards is None else added(raw, step.raw_rewards)
    states = total.next_global_states
    if total.episode_ends is not None or step.episode_ends is not None:
        (ends, returns), (new_ends, new_returns) = scores_of(total), scores_of(step)
        step = step._replace(
            episode_ends=ends | (live & new_ends),
            episode_returns=new_returns.where(live & ~ends, returns),
        )
    return step._replace(
        rewards=added(total.rewards, step.rewards),
        terminated=torch.where(live, step.terminated, total.terminated),
        truncated=torch.where(live, step.truncated, total.truncated),
        next_observations=where_rows(live, step.next_observations, total.next_observations),
        next_action_masks=None
        if masks is None
        else where_rows(live, step.next_action_masks, masks),
        next_global_states=None
        if states is None
        else where_rows(live, step.next_global_states, states),
        valid=None if valid is None or step.valid is None else valid | step.valid,
        raw_rewards=raw,
    )


class EpisodeStatistics(Transform):
    """Keeps the returns and lengths of episodes on the env's device, from the raw rewards.

    `returns` and `lengths` are [B] tensors for each row's latest whole episode, so after a step
    they belong to the rows that it ended. `episodes` is each row's count.
    """

    def __init__(self, env: Env) -> None:
        super().__init__(env)
        # The return, the length and a 1: under way, of the latest episode, and summed over all.
        self._table = torch.zeros(3, 3, self.num_envs, dtype=torch.float64, device=self.device)
        self._running, self._latest, self._totals = self._table
        self._return, self._length, ones = self._running
        self._so_far = self._running[:2]
        ones.fill_(1)

    @property
    def returns(self) -> torch.Tensor:
        return self._latest[0].clone()

    @property
    def lengths(self) -> torch.Tensor:
        return self._latest[1].long()

    @property
    def episodes(self) -> torch.Tensor:
        return self._totals[2].long()

    def summary(self) -> dict[str, Any]:
        """Return the count, mean return and mean length of all episodes. Waits for the device."""
        returns, lengths, count = self._totals.sum(1).tolist()
        return {
            "episodes": int(count),
            "mean_return": returns / count if count else None,
            "mean_length": lengths / count if count else None,
        }

    def step(self, actions: Nested) -> Step:
        step = self.env.step(actions)
        returns, ended = advance(self._return, step)
        self._return.copy_(returns)
        self._length += 1 if step.valid is None else step.valid
        torch.where(ended, self._running, self._latest, out=self._latest)
        self._totals.addcmul_(self._running, ended)
        self._so_far.masked_fill_(ended, 0)
        return step

    def begin(self, step: Step) -> Step:
        self._so_far.masked_fill_(step.starts, 0)
        return step

    def save(self) -> dict[str, Any]:
        return {"table": self._table.clone()}

    def load(self, state: Mapping[str, Any]) -> None:
        self._table.copy_(state["table"])

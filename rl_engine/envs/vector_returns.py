"""Finds the true returns of a Gymnasium vector env, under its wrappers and its copies' ones."""

import math
import re
from typing import Any

import gymnasium
import numpy as np
import torch
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv
from torch import Tensor

from rl_engine.envs.protocol import Step
from rl_engine.envs.space_layout import EnvError
from rl_engine.envs.wrappers import (
    GAME_OVER,
    RECORDERS,
    ScoreReader,
    copies_have,
    is_recorder,
    report_in,
    scoring_layer,
)

_TRAINING_WRAPPERS = ("NormalizeReward", "ClipRewardEnv", "EpisodicLifeEnv")


class _StepSpy:
    """Keeps the rewards and the info of one layer's latest step."""

    def __init__(self, layer: Any) -> None:
        self._step, layer.step = layer.step, self.step

    def step(self, actions: Any) -> Any:
        result = self._step(actions)
        rewards, self.info = result[1], result[4]
        # A wrapper further out may change them in place.
        self.rewards = rewards.clone() if isinstance(rewards, Tensor) else np.array(rewards)
        return result


class VectorScores:
    """Adds `episode_ends` and `episode_returns` to steps. It never waits for a device."""

    def __init__(self, env: Any, device: torch.device) -> None:
        self._copies = copies = env.unwrapped
        self._device = device
        self._unknown = torch.full((env.num_envs,), math.nan, dtype=torch.float64, device=device)
        self._running = torch.zeros_like(self._unknown)
        self._spy = None
        if (layer := scoring_layer(env)) is not None:
            # Beneath a vector recorder, the reports of the copies' own recorders still show.
            self._spy = _StepSpy(layer.env if is_recorder(layer) else layer)
        readers = [ScoreReader(x) for x in copies.envs] if isinstance(copies, SyncVectorEnv) else []
        self._readers = readers if any(reader.probe for reader in readers) else []
        self._unfinished = np.zeros(env.num_envs, bool)  # The latest end left the game going.
        self._has_lives = copies_have(copies, GAME_OVER)
        self._remote: RemoteRecorder | None = None
        if isinstance(copies, AsyncVectorEnv):
            self._remote = find_recorder(copies, device)

    def new_games(self, rows: Tensor) -> Tensor | None:
        """Prepare to abandon the games in `rows`, and return their returns if steps have not."""
        if self._has_lives:
            over = zip(rows.tolist(), self._copies.get_attr(GAME_OVER), strict=True)
            self._copies.set_attr(GAME_OVER, [bool(new or ended) for new, ended in over])
        self._running = self._running.masked_fill(rows, 0)
        return self._remote.returns() if self._remote else None

    def began(self, rows: Tensor) -> None:
        """Note that the reset which `new_games` announced has happened."""
        if self._remote:
            self._remote.began(rows)
        for row in rows.nonzero()[:, 0].tolist() if self._readers else ():
            self._unfinished[row] = False
            if probe := self._readers[row].probe:
                probe.final = None

    def scored(self, step: Step, info: Any) -> Step:
        """Return `step` with the ends and returns of its games, where they are known."""
        if self._readers:
            return self._from_readers(step)
        info = info if self._spy is None else self._spy.info
        reports = self._reports(info)
        if reports is None and self._spy is None and not self._remote:
            return step
        ends, returns = step.terminated | step.truncated, self._unknown
        if self._spy is not None:
            rewards = torch.as_tensor(self._spy.rewards).detach().to(self._device, torch.float64)
            rewards = rewards if step.valid is None else rewards.where(step.valid, 0)
            returns = self._running + rewards
        reported = torch.zeros_like(ends)
        if reports is not None:
            reported = ends & ~reports.isnan()
            returns = reports.where(reported, returns)
        if self._remote:
            ends, returns = self._remote.games(step, reported, returns)
        self._running = returns.masked_fill(ends, 0)
        return step._replace(episode_ends=ends, episode_returns=returns)

    def _from_readers(self, step: Step) -> Step:
        terminated, starts = step.terminated.tolist(), step.starts.tolist()
        ends, returns = (step.terminated | step.truncated).tolist(), []
        for row, reader in enumerate(self._readers):
            probe = reader.probe
            score = probe.total if probe else math.nan
            if ends[row]:
                ends[row], score = reader.end(terminated[row], None)
                self._unfinished[row] = not ends[row]
            elif starts[row] and probe and probe.final is not None:  # a step spent on a reset
                ends[row], score, probe.final = bool(self._unfinished[row]), probe.final, None
            returns.append(score)
        return step._replace(
            episode_ends=torch.tensor(ends, device=self._device),
            episode_returns=torch.tensor(returns, dtype=torch.float64, device=self._device),
        )

    def _reports(self, info: Any) -> Tensor | None:
        """Return the reported returns as [B] float64, with NaN in the rows that report none."""
        if not isinstance(info, dict):
            return None
        for holder in (info.get("final_info", {}), info):
            if (given := report_in(holder)) is not None:
                returns = torch.as_tensor(given).detach().to(self._device, torch.float64)
                if returns.numel() != len(self._unknown):
                    raise EnvError(f'an info["episode"]["r"] of shape {list(returns.shape)}')
                if (rows := holder.get("_episode")) is None:
                    return returns.flatten()
                return returns.flatten().where(torch.as_tensor(rows).to(self._device), math.nan)
        return None


class RemoteRecorder:
    """Reads the recorders of an `AsyncVectorEnv`'s copies, which no probe can reach.

    It uses the attributes of Gymnasium's `RecordEpisodeStatistics` or of SB3's `Monitor`.
    """

    def __init__(self, copies: AsyncVectorEnv, device: torch.device, watches_resets: bool) -> None:
        self._copies, self._device, self._watches_resets = copies, device, watches_resets
        self._is_monitor = not copies_have(copies, "return_queue")
        self._has_lives = copies_have(copies, GAME_OVER)
        self._undecided = torch.zeros(copies.num_envs, dtype=torch.bool, device=device)
        self._held = torch.full_like(self._undecided, math.nan, dtype=torch.float64)
        self._beginnings = self._read_beginnings()

    def returns(self) -> Tensor:
        """Return each copy's return so far."""
        sums = self._copies.get_attr("rewards" if self._is_monitor else "episode_returns")
        return self._held.new_tensor([float(np.sum(x)) for x in sums])

    def began(self, rows: Tensor) -> Tensor:
        """Note that `rows` were reset, and return those in which the reset reached the recorder."""
        before, self._beginnings = self._beginnings, self._read_beginnings()
        self._undecided = self._undecided & ~rows
        return rows & (before != self._beginnings)

    def games(self, step: Step, reported: Tensor, returns: Tensor) -> tuple[Tensor, Tensor]:
        """Return the step's `episode_ends` and `episode_returns`, given the `reported` rows."""
        if self._has_lives:
            return reported, returns
        ends = step.terminated | step.truncated
        if (cut := ends & ~reported & ~step.starts).any():
            returns = self.returns().where(cut, returns)
        if not self._watches_resets:
            return ends, returns
        # A termination with no report is a lost life if the next reset leaves the recorder alone.
        unreported = step.terminated & ~reported
        self._held = returns.where(unreported, self._held)
        self._undecided = undecided = self._undecided | unreported
        ends = ends & ~unreported
        if not step.starts.any():
            return ends, returns
        over = undecided & self.began(step.starts)
        return ends | over, self._held.where(over, returns)

    def _read_beginnings(self) -> Tensor:
        """Return a number for each copy that changes when its recorder is reset."""
        if not self._watches_resets:
            return torch.zeros_like(self._held)
        read = self._copies.get_attr
        if not self._is_monitor:
            return self._held.new_tensor(read("episode_start_time"))
        pairs = zip(read("total_steps"), read("rewards"), strict=True)
        return self._held.new_tensor([steps - len(rewards) for steps, rewards in pairs])


def find_recorder(copies: AsyncVectorEnv, device: torch.device) -> RemoteRecorder | None:
    """Return a reader of the copies' recorders, if their steps may not show the true returns.

    Raise `EnvError` if their wrappers hide the true returns, and no recorder is beneath those.
    """
    names = re.findall(r"<(\w+)", copies.call("__str__")[0])  # such as <Monitor<Maze instance>>
    recorded = copies_have(copies, "return_queue") or copies_have(copies, "episode_times")
    at = next((i for i, name in enumerate(names) if name in RECORDERS), len(names) - 1)
    hidden = any(name in _TRAINING_WRAPPERS for name in names) or any(
        copies_have(copies, mark) for mark in (GAME_OVER, "return_rms")
    )
    if hidden and (not recorded or any(name in _TRAINING_WRAPPERS for name in names[at:])):
        raise EnvError(
            "no true returns: its copies normalise or clip rewards, or end episodes at a lost "
            "life, in other processes. Put gymnasium.wrappers.RecordEpisodeStatistics beneath "
            "those wrappers, or return one env from the factory and use --workers"
        )
    # Each of Gymnasium's own wrappers passes a reset on.
    may_keep_resets = any(name not in gymnasium.wrappers.__all__ for name in names[:at])
    if not recorded or not (hidden or may_keep_resets):
        return None
    return RemoteRecorder(copies, device, may_keep_resets and not copies_have(copies, GAME_OVER))

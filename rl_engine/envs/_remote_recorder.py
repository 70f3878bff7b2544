"""The recorders of an `AsyncVectorEnv`'s copies, whose processes no probe can be put into."""

import math
import re

import gymnasium
import numpy as np
import torch
from gymnasium.vector import AsyncVectorEnv
from torch import Tensor

from rl_engine.envs._layout import Misfit
from rl_engine.envs._scores import GAME_OVER, RECORDERS
from rl_engine.envs._wrappers import copies_have
from rl_engine.envs.protocol import Step

_SERVE_LEARNING = ("NormalizeReward", "ClipRewardEnv", "EpisodicLifeEnv")


class RemoteRecorder:
    """Reads the attributes of Gymnasium's `RecordEpisodeStatistics` or of SB3's `Monitor`."""

    def __init__(self, copies: AsyncVectorEnv, device: torch.device, watches_resets: bool) -> None:
        self._copies, self._device, self._watches_resets = copies, device, watches_resets
        self._is_monitor = not copies_have(copies, "return_queue")
        self._has_lives = copies_have(copies, GAME_OVER)
        self._undecided = torch.zeros(copies.num_envs, dtype=torch.bool, device=device)
        self._held = torch.full_like(self._undecided, math.nan, dtype=torch.float64)
        self._beginnings = self._read_beginnings()

    def returns(self) -> Tensor:
        """The return of each copy's game so far."""
        sums = self._copies.get_attr("rewards" if self._is_monitor else "episode_returns")
        return self._held.new_tensor([float(np.sum(x)) for x in sums])

    def began(self, rows: Tensor) -> Tensor:
        """Call this after `rows` were reset. It says in which the reset reached the recorder."""
        before, self._beginnings = self._beginnings, self._read_beginnings()
        self._undecided = self._undecided & ~rows
        return rows & (before != self._beginnings)

    def games(self, step: Step, reported: Tensor, returns: Tensor) -> tuple[Tensor, Tensor]:
        """The step's `episode_ends` and `episode_returns`, given the rows that had a report."""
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
        """For each copy, a number that changes when its recorder is reset."""
        if not self._watches_resets:
            return torch.zeros_like(self._held)
        read = self._copies.get_attr
        if not self._is_monitor:
            return self._held.new_tensor(read("episode_start_time"))
        pairs = zip(read("total_steps"), read("rewards"), strict=True)
        return self._held.new_tensor([steps - len(rewards) for steps, rewards in pairs])


def find_recorder(copies: AsyncVectorEnv, device: torch.device) -> RemoteRecorder | None:
    """The copies' recorder, if their steps alone may not show what a game scored.

    Raises `Misfit` if their wrappers hide the true returns, and no recorder is beneath those.
    """
    names = re.findall(r"<(\w+)", copies.call("__str__")[0])  # such as <Monitor<Maze instance>>
    recorded = copies_have(copies, "return_queue") or copies_have(copies, "episode_times")
    at = next((i for i, name in enumerate(names) if name in RECORDERS), len(names) - 1)
    hidden = any(name in _SERVE_LEARNING for name in names) or any(
        copies_have(copies, mark) for mark in (GAME_OVER, "return_rms")
    )
    if hidden and (not recorded or any(name in _SERVE_LEARNING for name in names[at:])):
        raise Misfit(
            "no true returns: its copies normalise or clip rewards, or end episodes at a lost "
            "life, in other processes. Put gymnasium.wrappers.RecordEpisodeStatistics beneath "
            "those wrappers, or return one env from the factory and use --workers"
        )
    # Each of Gymnasium's own wrappers passes a reset on.
    may_keep_resets = any(name not in gymnasium.wrappers.__all__ for name in names[:at])
    if not recorded or not (hidden or may_keep_resets):
        return None
    return RemoteRecorder(copies, device, may_keep_resets and not copies_have(copies, GAME_OVER))

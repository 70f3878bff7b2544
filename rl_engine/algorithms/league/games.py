"""Turns a rollout of games into the learners' transitions for PPO, and into the games' results.

A transition runs from an agent's move to its next one, or to the end of its game, and has all the
rewards in between. A move that is still open when a rollout ends waits for the next rollout.

A critic learns only from positions in which its agent is to move. A time limit may end a turn-based
game on the other player's turn, where the critic would give that player's prospects. So in such a
game, a truncated move is bootstrapped from the position in which it was made.
"""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from rl_engine.collect.players import Sides
from rl_engine.nested import Nested, apply, leaves

LEARNER, OPPONENT, SEAT, PASSED = range(4)
"""The columns of a pairing. The last is the number of stages passed when the game began."""
VOID = -1
"""A value of the last column: the learner has since been reset, so the result does not count."""


class Timeline(NamedTuple):
    """What happened to C agents, as `[T, C]` arrays."""

    owners: np.ndarray
    """The number of the learner that moved, or -1."""
    rewards: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    begins: np.ndarray
    """A new game began before this step, so a move that was still open never closes."""


class Moves:
    """The transitions that a rollout completes, ordered by agent and then by time."""

    def __init__(
        self,
        line: Timeline,
        kept: dict[str, Nested],
        finals: Nested,
        waiting: Any = None,
        *,
        turn_based: bool = False,
    ) -> None:
        """Find the transitions in a rollout.

        `kept` is what PPO needs of each step, and `finals` has the observations after it. Both are
        `[T, C, ...]`. `waiting` is the attribute of the previous rollout's `Moves`.
        """
        if waiting is None:
            waiting = {
                "owners": np.full_like(line.owners[0], -1),
                "rewards": np.zeros(line.owners.shape[1]),
                "kept": apply(lambda x: x[0], kept),
            }
        never = np.zeros_like(line.begins[0])
        first = waiting["owners"], waiting["rewards"], never, never, never
        line = Timeline(*(np.concatenate([a[None], b]) for a, b in zip(first, line, strict=True)))
        kept = apply(lambda b, a: torch.cat([a[None].to(b.device), b]), kept, waiting["kept"])
        steps, width = line.owners.shape

        columns, times = np.nonzero(line.owners.T >= 0)
        following = _next(line.owners >= 0)[times + 1, columns]
        end = _next(line.terminated | line.truncated)[times, columns]
        limit = _next(line.begins)[times + 1, columns]
        ends = end < np.minimum(following, limit)
        closed = ends | (following < limit)
        totals = np.concatenate([np.zeros((1, width)), line.rewards.cumsum(0, np.float64)])
        rewards = totals[np.where(ends, end + 1, following), columns] - totals[times, columns]
        owners = line.owners[times, columns]

        still = ~closed & (limit == steps)
        last = np.zeros(width, np.int64)
        last[columns[still]] = times[still]
        self.waiting = {
            "owners": np.full_like(waiting["owners"], -1),
            "rewards": np.zeros(width),
            "kept": _rows(apply(_flat, kept), last * width + np.arange(width)),
        }
        """The moves that are still open, for the next rollout's `Moves`."""
        self.waiting["owners"][columns[still]] = owners[still]
        self.waiting["rewards"][columns[still]] = rewards[still]

        self._owners, self._rewards = np.where(closed, owners, -1), rewards.astype(np.float32)
        self._ends, self._kept, self._finals = ends, apply(_flat, kept), apply(_flat, finals)
        self._terminated = ends & line.terminated[np.where(ends, end, 0), columns]
        self._at = times * width + columns
        self._next_at = np.where(ends | ~closed, times, following) * width + columns
        self._takes_final = self._terminated if turn_based else ends
        self._final_at = np.where(ends, end - 1, 0) * width + columns

    def batch(
        self, learner: int, minibatch_size: int, sequence_length: int
    ) -> dict[str, Any] | None:
        """Return one learner's moves as a `[N, 1]` batch, or None if it has none.

        A move that the next row does not continue is marked as truncated, so that it is
        bootstrapped from its own next observation.
        """
        (own,) = np.nonzero(self._owners == learner)
        if not len(own):
            return None
        joined = np.append(self._next_at[own[:-1]] == self._at[own[1:]], False) & ~self._ends[own]
        if "states" in self._kept:
            starts = self._kept["starts"].numpy(force=True)[self._at[own]]
            places, size = _in_sequences(np.roll(joined, 1) | starts, sequence_length)
        else:
            # Pad to whole minibatches, since a last one of a few moves would be pure noise.
            places = np.arange(len(own))
            size = len(own) + (-len(own) % minibatch_size if len(own) > minibatch_size else 0)
        index, valid, cut = np.full(size, own[0]), np.zeros(size, bool), np.zeros(size, bool)
        index[places], valid[places], cut[places] = own, True, ~joined
        terminated = self._terminated[index] & valid

        batch = _rows(self._kept, self._at[index])
        device = batch["logprobs"].device
        ends = torch.from_numpy(self._takes_final[index]).to(device)
        batch["next_observations"] = apply(
            lambda final, later: torch.where(ends.view(-1, *[1] * (later.ndim - 1)), final, later),
            _rows(self._finals, self._final_at[index]),
            _rows(self._kept["observations"], self._next_at[index]),
        )
        flags = {"terminated": terminated, "truncated": cut & ~terminated, "valid": valid}
        for name, values in {"rewards": self._rewards[index], **flags}.items():
            batch[name] = torch.from_numpy(values).to(device)
        return apply(lambda x: x[:, None], batch)


class GameResult(NamedTuple):
    """A finished game, with the learner's score (1, 0.5 or 0) and return."""

    pairing: list[int]
    score: float
    episode_return: float


class GameScorer:
    """Adds up each agent's rewards across rollouts, and scores the games that end."""

    def __init__(self, sides: Sides) -> None:
        self._sides = sides
        self._returns, self._took_part = np.zeros((0, 0)), np.zeros((0, 0), bool)

    def results(
        self,
        rewards: np.ndarray,
        valid: np.ndarray,
        begins: np.ndarray,
        ended: np.ndarray,
        pairings: np.ndarray,
    ) -> Iterator[GameResult]:
        """Return the results of the games that ended in a rollout of `[T, B, ...]` arrays."""
        if self._returns.shape != rewards.shape[1:]:
            self._returns, self._took_part = np.zeros(valid[0].shape), np.zeros_like(valid[0])
        returns, took_part = np.empty(rewards.shape), np.empty_like(valid)
        for t, going_on in enumerate(~begins[..., None]):
            self._returns = returns[t] = np.where(going_on, self._returns, 0) + rewards[t]
            self._took_part = took_part[t] = self._took_part & going_on | valid[t]
        games = pairings[ended]
        scores, own = self._sides.outcome(returns[ended], took_part[ended], games[:, SEAT])
        return map(GameResult, games.tolist(), scores.tolist(), own.tolist())

    def state_dict(self) -> dict[str, Any]:
        return {"returns": self._returns, "took_part": self._took_part}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._returns, self._took_part = np.array(state["returns"]), np.array(state["took_part"])


def drop_moves(waiting: Mapping[str, Any], learner: int) -> dict[str, Any]:
    """Return the `waiting` moves without those of a learner that has been reset."""
    return {**waiting, "owners": np.where(waiting["owners"] == learner, -1, waiting["owners"])}


def _next(flags: np.ndarray) -> np.ndarray:
    """Return `[T + 1, C]`: for each time, the first from then on with its flag set, or else T."""
    steps = len(flags)
    times = np.full((steps + 1, flags.shape[1]), steps)
    times[:-1] = np.where(flags, np.arange(steps)[:, None], steps)
    return np.minimum.accumulate(times[::-1])[::-1]


def _in_sequences(follows: np.ndarray, length: int) -> tuple[np.ndarray, int]:
    """Lay rows out in sequences of `length`, and return their places and the number of places.

    PPO reads a stored memory only at the start of a sequence. So a row must start one unless its
    memory `follows` from the row before or is blank.
    """
    firsts = np.union1d(0, np.flatnonzero(~follows))
    counts = np.diff(firsts, append=len(follows))
    room = counts + -counts % length
    return np.arange(len(follows)) + np.repeat(room.cumsum() - room - firsts, counts), room.sum()


def _flat(x: torch.Tensor) -> torch.Tensor:
    return x.flatten(0, 1)


def _rows(tree: Nested, index: np.ndarray) -> Nested:
    at = torch.from_numpy(index).to(leaves(tree)[0].device)
    return apply(lambda x: x.index_select(0, at), tree)

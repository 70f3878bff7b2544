"""The trainer's end: samplers elsewhere, behind the face of a `Collector`."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from rl_engine.collect import Bonus, Explorer
from rl_engine.distributed.env_runner import acting_network
from rl_engine.distributed.messages import PolicyWeights, Trajectory
from rl_engine.distributed.statistics import SharedMoments
from rl_engine.envs import Env, EpisodeTally
from rl_engine.nested import Nested, apply

# Envs leave lanes that are this many steps ahead of idle ones, or part of the buffer would stay
# empty or old when there are fewer envs than lanes, or slower ones.
_LEAD = 1000


class Transport(Protocol):
    """What carries weights to the samplers, and their trajectories back."""

    def exchange(self, weights: PolicyWeights) -> Sequence[Trajectory]:
        """Offers `weights`, whose tensors are live, and waits for at least one trajectory. Those of
        one sampler come in their order."""
        ...

    def metrics(self) -> dict[str, float]: ...

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: Mapping[str, Any]) -> None: ...


class RemoteCollector:
    """An endless iterator of batches, each from one exchange with `feed`.

    `env` has the run's transforms and is never stepped: its normalisers hold the statistics of all
    samplers. Trajectories are joined side by side; or for replay, laid into so many `lanes`.
    """

    def __init__(
        self,
        feed: Transport,
        algorithm: Any,
        env: Env,
        *,
        replay_envs: int | None = None,
        lanes: int | None = None,
        bonus: Bonus | None = None,
    ) -> None:
        self.env, self.bonus = env, bonus
        self.env_steps = 0
        """The transitions in the batches so far."""
        self.episodes = EpisodeTally(0)
        """The episodes that have ended in them."""
        self.version = 0
        """The batches so far, which numbers the weights."""
        self._feed, self._algorithm, self._moments = feed, algorithm, SharedMoments(env)
        replay_envs = replay_envs or lanes
        self._packer = None if replay_envs is None else TrajectoryPacker(replay_envs)
        self._lags: list[int] = []

    def __iter__(self) -> "RemoteCollector":
        return self

    def __next__(self) -> dict[str, Nested]:
        trajectories = self._feed.exchange(self.weights())
        for trajectory in trajectories:
            self._moments.merge(trajectory.statistics)
            self._lags.append(self.version - trajectory.version)
            self.env_steps += trajectory.env_steps
        self._tally(trajectories)
        self.version += 1
        if isinstance(self._algorithm.act, Explorer):  # the learning rate follows its count too
            self._algorithm.act.steps = self.env_steps
        batch = self._join(trajectories)
        if self.bonus is None:
            return batch
        rewards, raw = batch["rewards"], batch.get("raw_rewards", batch["rewards"])
        with torch.no_grad():
            return batch | {"rewards": rewards + self.bonus(batch), "raw_rewards": raw}

    def weights(self) -> PolicyWeights:
        network = dict(acting_network(self._algorithm).state_dict())
        return PolicyWeights(self.version, self.env_steps, network, self._moments.state_dict())

    def metrics(self) -> dict[str, float]:
        """Since the last call. Staleness is how many versions old the acting weights were."""
        lags, self._lags = self._lags, []
        stale = {"staleness": sum(lags) / len(lags), "staleness_max": max(lags)} if lags else {}
        return stale | self._feed.metrics() | (self.bonus.metrics() if self.bonus else {})

    def state_dict(self) -> dict[str, Any]:
        state = {name: part.state_dict() for name, part in self._parts().items()}
        return {"env_steps": self.env_steps, "version": self.version, **state}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.env_steps, self.version = state["env_steps"], state["version"]
        for name, part in self._parts().items():
            part.load_state_dict(state[name])

    def _parts(self) -> dict[str, Any]:
        parts = {"feed": self._feed, "episodes": self.episodes, "statistics": self._moments}
        optional = {"lanes": self._packer, "bonus": self.bonus}
        return parts | {name: part for name, part in optional.items() if part is not None}

    def _join(self, trajectories: Sequence[Trajectory]) -> dict[str, Nested]:
        if self._packer:
            return self._packer.pack(trajectories)
        device = self._algorithm.device
        join: Callable[..., Tensor] = lambda *parts: torch.cat(parts, 1).to(device)  # noqa: E731
        return apply(join, *(trajectory.batch for trajectory in trajectories))

    def _tally(self, trajectories: Sequence[Trajectory]) -> None:
        # The samplers ran side by side, so the latest episodes are the last few of each.
        ended = sorted(
            ((i - len(t.returns) + 1) / t.episodes, order, gain, length)
            for order, t in enumerate(trajectories)
            for i, (gain, length) in enumerate(zip(t.returns, t.lengths, strict=True))
        )
        totals = [
            (t.episodes, *t.sums) if t.sums else (len(t.returns), sum(t.returns), sum(t.lengths))
            for t in trajectories
        ]
        self.episodes.episodes += sum(trajectory.episodes for trajectory in trajectories)
        returns, lengths = [x[2] for x in ended], [x[3] for x in ended]
        self.episodes._add(returns, lengths, [sum(x) for x in zip(*totals, strict=True)])


class TrajectoryPacker:
    def __init__(self, count: int) -> None:
        self.count = count
        self._filled = np.zeros(count, np.int64)
        self._held: dict[str, tuple[int, np.ndarray]] = {}  # the next sequence, and the lanes

    def pack(self, trajectories: Sequence[Trajectory]) -> dict[str, Nested]:
        """One `[T, count, ...]` batch, which is "valid" where it holds a step."""
        depth, count = np.zeros(self.count, np.int64), self.count
        present = {trajectory.sampler for trajectory in trajectories}
        pieces, places, breaks = [], [], []
        for trajectory in trajectories:
            name, sequence, width = trajectory.sampler, trajectory.sequence, trajectory.width
            batch = dict(trajectory.batch)
            batch.setdefault("valid", torch.ones_like(batch["starts"]))
            for first in range(0, width, count):  # more than once only if it is wider than all
                piece = batch if width <= count else apply(partial(_cut, first, count), batch)
                steps, envs = piece["starts"].shape
                follows = sequence if width <= count else None
                lanes, continues = self._place(name, follows, envs, depth, present)
                top = int(depth[lanes].max())
                depth[lanes] = top + steps
                self._filled[lanes] += steps
                pieces.append(piece)
                places.append((top, lanes))
                if not continues:
                    breaks.append((top, lanes))
        laid = apply(partial(_spread, places, int(depth.max()), count), *pieces)
        for top, lanes in breaks:
            laid["starts"][top, lanes] = True
        return laid

    def state_dict(self) -> dict[str, Any]:
        return {"filled": self._filled.copy(), "held": dict(self._held)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._filled[:] = state["filled"]
        self._held = {name: (int(n), np.array(lanes)) for name, (n, lanes) in state["held"].items()}

    def _place(
        self, name: str, sequence: int | None, width: int, depth: np.ndarray, present: set[str]
    ) -> tuple[np.ndarray, bool]:
        """The lanes of a trajectory, and whether they end with the one before it."""
        expected, lanes = self._held.pop(name, (-1, np.zeros(0, np.int64)))
        continues = expected == sequence and len(lanes) == width
        if not continues or self._filled[lanes].min() > self._filled.min() + _LEAD:
            # 0 for a free lane, 1 for one whose env may come back, 2 for one whose env is here.
            claimed = np.zeros(self.count, np.int64)
            for other, (_, theirs) in self._held.items():
                claimed[theirs] = 1 + (other in present)
            busy = (claimed == 2) | (depth > 0)
            best = np.sort(np.lexsort((claimed, self._filled, depth, busy))[:width])
            behind = continues and self._filled[best].max() + _LEAD < self._filled[lanes].min()
            if not continues or (behind and not busy[best].any()):
                lanes, continues = best, False
                held = self._held.items()
                self._held = {k: x for k, x in held if not np.isin(x[1], lanes).any()}
        if sequence is not None:
            self._held[name] = sequence + 1, lanes
        return lanes, continues


def _cut(first: int, count: int, x: Tensor) -> Tensor:
    return x[:, first : first + count]


def _spread(places: list[tuple[int, np.ndarray]], steps: int, count: int, *parts: Tensor) -> Tensor:
    laid = parts[0].new_zeros((steps, count, *parts[0].shape[2:]))
    through_numpy = laid.is_cpu and laid.dtype != torch.bfloat16  # at a tenth of the cost
    target: Any = laid.numpy() if through_numpy else laid
    for (top, lanes), part in zip(places, parts, strict=True):
        target[top : top + len(part), lanes] = part.numpy() if through_numpy else part
    return laid

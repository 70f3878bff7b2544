"""The trainer's stand-in for a `Collector`, when the envs are stepped in other processes."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from rl_engine.collect import Bonus, ExplorationConfig
from rl_engine.distributed import acting_state
from rl_engine.distributed.messages import PolicyWeights, Trajectory
from rl_engine.distributed.statistics import SharedMoments
from rl_engine.envs import Env, EpisodeTally
from rl_engine.nested import Nested, apply

# Envs move to idle columns once their own are this many steps ahead. Otherwise part of the buffer
# would stay empty or old when there are fewer envs than columns, or slower ones.
_MAX_LEAD = 1000


class Transport(Protocol):
    """Carries weights to the samplers, and their trajectories back."""

    def exchange(self, weights: PolicyWeights) -> Sequence[Trajectory]:
        """Offer `weights`, whose tensors are live, and wait for at least one trajectory.

        The trajectories of one sampler come in order.
        """
        ...

    def metrics(self) -> dict[str, float]: ...

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: Mapping[str, Any]) -> None: ...


class RemoteCollector:
    """An endless iterator of batches, each from one exchange with `transport`.

    `env` has the run's transforms and is never stepped. Its normalisers hold the statistics of all
    samplers. Trajectories are joined side by side, or packed for a replay buffer of `replay_envs`
    envs if that is given.
    """

    def __init__(
        self,
        transport: Transport,
        algorithm: Any,
        env: Env,
        *,
        replay_envs: int | None = None,
        bonus: Bonus | None = None,
    ) -> None:
        self.env, self.bonus = env, bonus
        self.env_steps = 0
        """The number of transitions in the batches so far."""
        self.episodes = EpisodeTally(0)
        """The episodes that have ended in them."""
        self.version = 0
        """The number of batches so far, which is the version of the weights."""
        self._transport, self._algorithm, self._moments = transport, algorithm, SharedMoments(env)
        self._packer = None if replay_envs is None else TrajectoryPacker(replay_envs)
        self._lags: list[int] = []
        if acting_state.is_user_class(algorithm):
            self._try_acting()

    def __iter__(self) -> "RemoteCollector":
        return self

    def __next__(self) -> dict[str, Nested]:
        trajectories = self._transport.exchange(self.weights())
        for trajectory in trajectories:
            self._moments.merge(trajectory.statistics)
            self._lags.append(self.version - trajectory.version)
            self.env_steps += trajectory.env_steps
        self._count_episodes(trajectories)
        self.version += 1
        acting_state.set_env_steps(self._algorithm, self.env_steps)
        batch = self._join(trajectories)
        if self.bonus is None:
            return batch
        rewards, raw = batch["rewards"], batch.get("raw_rewards", batch["rewards"])
        with torch.no_grad():
            return batch | {"rewards": rewards + self.bonus(batch), "raw_rewards": raw}

    def weights(self) -> PolicyWeights:
        """Return what the samplers need to act as the algorithm now would."""
        network = dict(acting_state.acting_network(self._algorithm).state_dict())
        statistics, state = self._moments.state_dict(), acting_state.export_state(self._algorithm)
        return PolicyWeights(self.version, self.env_steps, network, statistics, state)

    def metrics(self) -> dict[str, float]:
        """Return the metrics since the last call.

        Staleness is how many versions old the acting weights were.
        """
        lags, self._lags = self._lags, []
        stale = {"staleness": sum(lags) / len(lags), "staleness_max": max(lags)} if lags else {}
        return stale | self._transport.metrics() | (self.bonus.metrics() if self.bonus else {})

    def state_dict(self) -> dict[str, Any]:
        state = {name: part.state_dict() for name, part in self._parts().items()}
        return {"env_steps": self.env_steps, "version": self.version, **state}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.env_steps, self.version = state["env_steps"], state["version"]
        for name, part in self._parts().items():
            part.load_state_dict(state[name])

    def _try_acting(self) -> None:
        """Act once, to refuse a user's class that samplers cannot act for before the run starts."""
        config = self._algorithm.config
        if isinstance(config, ExplorationConfig) and len(config.exploration) > self.env.num_envs:
            return  # Each strategy needs an env, so this is left to the samplers' own check.
        statistics = self._moments.state_dict()
        with acting_state.trial_acting(self._algorithm), torch.no_grad():
            self._algorithm.act(self.env.reset(0))
        self._moments.load_state_dict(statistics)

    def _parts(self) -> dict[str, Any]:
        # "feed" and "lanes" are the keys that checkpoints have for the transport and the packer.
        parts = {"feed": self._transport, "episodes": self.episodes, "statistics": self._moments}
        optional = {"lanes": self._packer, "bonus": self.bonus}
        return parts | {name: part for name, part in optional.items() if part is not None}

    def _join(self, trajectories: Sequence[Trajectory]) -> dict[str, Nested]:
        if self._packer:
            return self._packer.pack(trajectories)
        device = self._algorithm.device
        batches = [trajectory.batch for trajectory in trajectories]
        return apply(lambda *parts: torch.cat(parts, 1).to(device), *batches)

    def _count_episodes(self, trajectories: Sequence[Trajectory]) -> None:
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
        self.episodes.add_ended(returns, lengths, [sum(x) for x in zip(*totals, strict=True)])


class TrajectoryPacker:
    """Packs the trajectories of many samplers into the `count` columns of a replay batch.

    Replay keeps one stream of steps for each column. An env stays in its column while its
    trajectories follow one another. Wherever a column changes hands or a trajectory is missing,
    `starts` is set. Replay then ends the old stream as a time limit would, and no window reaches
    across.
    """

    def __init__(self, count: int) -> None:
        self.count = count
        self._filled = np.zeros(count, np.int64)
        self._held: dict[str, tuple[int, np.ndarray]] = {}  # each sampler's next number and columns

    def pack(self, trajectories: Sequence[Trajectory]) -> dict[str, Nested]:
        """Return one `[T, count, ...]` batch, which is "valid" where it holds a step."""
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
                columns, continues = self._place(name, follows, envs, depth, present)
                top = int(depth[columns].max())
                depth[columns] = top + steps
                self._filled[columns] += steps
                pieces.append(piece)
                places.append((top, columns))
                if not continues:
                    breaks.append((top, columns))
        packed = apply(partial(_spread, places, int(depth.max()), count), *pieces)
        for top, columns in breaks:
            packed["starts"][top, columns] = True
        return packed

    def state_dict(self) -> dict[str, Any]:
        return {"filled": self._filled.copy(), "held": dict(self._held)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._filled[:] = state["filled"]
        self._held = {
            name: (int(n), np.array(columns)) for name, (n, columns) in state["held"].items()
        }

    def _place(
        self, name: str, sequence: int | None, width: int, depth: np.ndarray, present: set[str]
    ) -> tuple[np.ndarray, bool]:
        """Choose a trajectory's columns, and say whether it continues their last steps."""
        expected, columns = self._held.pop(name, (-1, np.zeros(0, np.int64)))
        continues = expected == sequence and len(columns) == width
        if not continues or self._filled[columns].min() > self._filled.min() + _MAX_LEAD:
            # 0 for a free column, 1 for one whose env may come back, 2 for one whose env is here.
            claimed = np.zeros(self.count, np.int64)
            for other, (_, theirs) in self._held.items():
                claimed[theirs] = 1 + (other in present)
            busy = (claimed == 2) | (depth > 0)
            best = np.sort(np.lexsort((claimed, self._filled, depth, busy))[:width])
            behind = (
                continues and self._filled[best].max() + _MAX_LEAD < self._filled[columns].min()
            )
            if not continues or (behind and not busy[best].any()):
                columns, continues = best, False
                held = self._held.items()
                self._held = {k: x for k, x in held if not np.isin(x[1], columns).any()}
        if sequence is not None:
            self._held[name] = sequence + 1, columns
        return columns, continues


def _cut(first: int, count: int, x: Tensor) -> Tensor:
    return x[:, first : first + count]


def _spread(places: list[tuple[int, np.ndarray]], steps: int, count: int, *parts: Tensor) -> Tensor:
    packed = parts[0].new_zeros((steps, count, *parts[0].shape[2:]))
    through_numpy = packed.is_cpu and packed.dtype != torch.bfloat16  # at a tenth of the cost
    target: Any = packed.numpy() if through_numpy else packed
    for (top, columns), part in zip(places, parts, strict=True):
        target[top : top + len(part), columns] = part.numpy() if through_numpy else part
    return packed

"""The trainer's end: samplers elsewhere, behind the face of a `Collector`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from rl_engine._nested import Nested, apply
from rl_engine.collect import Bonus, Explorer
from rl_engine.distributed._lanes import Lanes
from rl_engine.distributed._messages import Trajectory, Weights
from rl_engine.distributed._sampler import acting_network
from rl_engine.distributed._statistics import SharedMoments
from rl_engine.envs import Env, EpisodeTally


class Feed(Protocol):
    """What carries weights to the samplers, and their trajectories back."""

    def exchange(self, weights: Weights) -> Sequence[Trajectory]:
        """Offers `weights`, whose tensors are live, and waits for at least one trajectory. Those of
        one sampler come in their order."""
        ...

    def metrics(self) -> dict[str, float]: ...

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: Mapping[str, Any]) -> None: ...


class Receiver:
    """An endless iterator of batches, each from one exchange with `feed`.

    `env` has the run's transforms and is never stepped: its normalisers hold the statistics of all
    samplers. Trajectories are joined side by side; or for replay, laid into so many `lanes`.
    """

    def __init__(
        self,
        feed: Feed,
        algorithm: Any,
        env: Env,
        *,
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
        self._lanes = None if lanes is None else Lanes(lanes)
        self._lags: list[int] = []

    def __iter__(self) -> "Receiver":
        return self

    def __next__(self) -> dict[str, Nested]:
        trajectories = self._feed.exchange(self.weights())
        for trajectory in trajectories:
            self._moments.merge(trajectory.statistics)
            self._lags.append(self.version - trajectory.version)
            valid = trajectory.batch.get("valid")
            self.env_steps += int(
                trajectory.batch["starts"].numel() if valid is None else valid.sum()
            )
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

    def weights(self) -> Weights:
        network = dict(acting_network(self._algorithm).state_dict())
        return Weights(self.version, self.env_steps, network, self._moments.state_dict())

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
        optional = {"lanes": self._lanes, "bonus": self.bonus}
        return parts | {name: part for name, part in optional.items() if part is not None}

    def _join(self, trajectories: Sequence[Trajectory]) -> dict[str, Nested]:
        if self._lanes:
            return self._lanes.lay(trajectories)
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

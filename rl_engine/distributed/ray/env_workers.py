"""Ray workers that step envs, and the trainer's side of collecting and evaluating in them."""

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import ray
from torch import Tensor

from rl_engine.distributed.env_runner import EnvRunner
from rl_engine.distributed.messages import PolicyWeights, Trajectory, decode, encode
from rl_engine.distributed.ray.config import RayConfig
from rl_engine.distributed.ray.payload import WorkerPayload, unpack_spec
from rl_engine.distributed.ray.workers import (
    RayWorker,
    RestartingWorker,
    poll_or_raise,
    poll_workers,
)
from rl_engine.loops import Evaluation, RunConfig, evaluate, policy_file
from rl_engine.runs.seeds import derive_seed

_INLINE_BYTES = 100_000  # Ray copies a larger argument into its object store for each call.


class EnvWorker(RayWorker):
    """Runs an `EnvRunner` in a Ray actor, to collect or to evaluate."""

    def _prepare(self, payload: WorkerPayload) -> None:
        self._spec = unpack_spec(payload, self._stack)
        self._current = self._stack.enter_context(ExitStack())

    def _begin(self, first: int, count: int, name: str, seed: int, state: bytes | None) -> None:
        self._current.close()
        self._runner = EnvRunner(self._spec.share(first, count), name=name, seed=seed)
        self._current.callback(self._runner.close)
        if state is not None:
            self._runner.load_state_dict(decode(state)[0])

    def _collect(self, version: int, weights: bytes) -> bytes:
        if version != self._runner.version:
            self._runner.load(PolicyWeights.decode(weights))
        return self._runner.collect().encode()

    def _state(self) -> bytes:
        return encode(self._runner.state_dict())

    def _evaluate(self, tensors: bytes, episodes: int, max_steps: int) -> Evaluation:
        policy = self._runner.policy()
        policy_file.load_into(policy, decode(tensors)[0])
        return evaluate(policy, self._runner.task, episodes=episodes, max_steps=max_steps)


@dataclass
class _Request:
    version: int
    answer: Trajectory | None = None

    def receive(self, data: bytes) -> None:
        self.answer = Trajectory.decode(data)


class CollectorPool:
    """A `Transport` to `config.collectors` workers that share `num_envs` envs.

    A collector works only on request, and has at most two trajectories requested or waiting. None
    is dropped for its age: the trainer waits for any request that would otherwise grow too stale.
    """

    def __init__(
        self, payload: WorkerPayload, config: RayConfig, *, num_envs: int, staleness: int, seed: int
    ) -> None:
        count = config.collectors
        self._edges = [num_envs * i // count for i in range(count + 1)]
        self._staleness, self._seed = staleness, seed
        self._depth = 2 if staleness else 1  # one in progress, and one queued
        self._queues: list[list[_Request]] = [[] for _ in range(count)]
        self._numbers: list[int | None] = [None] * count
        self._numbered = 0  # No two workers of a run get the same number, and so the same seed.
        self._earlier_restarts = 0
        self._restarting: set[int] = set()
        self.workers = [
            RestartingWorker(
                f"collector {i}", payload, config, partial(self._on_restart, i), EnvWorker
            )
            for i in range(count)
        ]

    def exchange(self, weights: PolicyWeights) -> list[Trajectory]:
        data = weights.encode()
        sent = ray.put(data) if len(data) > _INLINE_BYTES else data
        wait = False
        while True:
            working = self._request(weights.version, sent)
            poll_or_raise(self.workers, wait=wait)
            if self._all_requested() and (taken := self._take(weights.version, working)):
                return taken
            wait = True

    def metrics(self) -> dict[str, float]:
        return {
            "restarts": self._earlier_restarts + sum(worker.restarts for worker in self.workers)
        }

    def state_dict(self) -> dict[str, Any]:
        """Wait for what was requested, and return it with each worker's state after it."""
        states: dict[int, Any] = {}
        for i, worker in enumerate(self.workers):
            if self._numbers[i] is not None and not (worker.error or self._is_restarting(i)):
                worker.submit("state", receive=partial(_keep, states, i))
        while any(
            worker.busy and not self._is_restarting(i) for i, worker in enumerate(self.workers)
        ):
            poll_workers(self.workers, wait=True)
        return {
            "seed": self._seed,
            "numbered": self._numbered,
            "restarts": self.metrics()["restarts"],
            "edges": self._edges,
            "workers": {i: [self._numbers[i], state] for i, state in states.items() if state},
            "waiting": [[r.answer._asdict() for r in queue if r.answer] for queue in self._queues],
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Load a state. With another number of collectors, the envs begin new episodes."""
        self._numbered = state["numbered"]
        self._earlier_restarts += state["restarts"] - int(self.metrics()["restarts"])
        self._queues = [[] for _ in self.workers]
        for i, waiting in enumerate(state["waiting"]):
            queue = self._queues[i % len(self.workers)]
            queue += [_Request(fields["version"], Trajectory(**fields)) for fields in waiting]
            queue.sort(key=lambda request: request.version)
        workers = state["workers"] if state["edges"] == self._edges else {}
        for i in range(len(self.workers)):
            self._begin(i, *workers.get(i, ()))

    def _begin(self, i: int, number: int | None = None, state: Any = None) -> None:
        if number is None:
            number, self._numbered = self._numbered, self._numbered + 1
        self._numbers[i] = number
        seed = derive_seed(self._seed, "collector", number) if number else self._seed
        first, count = self._edges[i], self._edges[i + 1] - self._edges[i]
        saved = None if state is None else encode(state)
        self.workers[i].submit("begin", first, count, f"collector-{number}", seed, saved)

    def _on_restart(self, i: int) -> None:
        self._queues[i] = [request for request in self._queues[i] if request.answer]
        self._restarting.add(i)
        self._begin(i)

    def _is_restarting(self, i: int) -> bool:
        """Whether collector `i` has crashed and its replacement is still starting."""
        if i in self._restarting and not self.workers[i].starting:
            self._restarting.remove(i)
        return i in self._restarting

    def _all_requested(self) -> bool:
        """Whether a batch can be taken. A synchronous one needs every collector."""
        return bool(self._staleness) or all(self._queues)

    def _request(self, version: int, weights: Any) -> int:
        """Fill the queues, and return how many collectors are at work."""
        working = 0
        for i, (worker, queue) in enumerate(zip(self.workers, self._queues, strict=True)):
            worker.raise_if_failed()
            if self._numbers[i] is None:
                self._begin(i)
            if self._staleness and self._is_restarting(i):  # the others go on meanwhile
                continue
            working += 1
            while len(queue) < self._depth:
                queue.append(request := _Request(version))
                worker.submit("collect", version, weights, receive=request.receive)
        return working

    def _take(self, version: int, wanted: int) -> list[Trajectory]:
        """Take the oldest answers from any collectors, or none if there is more to wait for."""
        due = version - self._staleness
        places = [(r, at, i) for i, queue in enumerate(self._queues) for at, r in enumerate(queue)]
        ready = sorted((r.version, at, i) for r, at, i in places if r.answer)
        if len(ready) < wanted or any(r.version <= due and not r.answer for r, _, _ in places):
            return []
        count = max(wanted, sum(made_with <= due for made_with, _, _ in ready))
        taken = [self._queues[i].pop(0).answer for i in sorted(i for _, _, i in ready[:count])]
        return [trajectory for trajectory in taken if trajectory]


def _keep(states: dict[int, Any], i: int, data: bytes) -> None:
    states[i] = decode(data)[0]


class RemoteEvaluator:
    """Scores one policy at a time in a worker. After a crash, it scores that policy again."""

    def __init__(
        self, payload: WorkerPayload, config: RayConfig, run: RunConfig, num_envs: int
    ) -> None:
        self._run, self._envs = run, min(num_envs, run.eval_episodes)
        self._tensors: bytes | None = None
        self._results: list[Evaluation] = []
        self.worker = RestartingWorker("the evaluator", payload, config, self._start, EnvWorker)
        self._start()

    def begin(self, tensors: Mapping[str, Tensor]) -> None:
        self._tensors = encode(dict(tensors))
        self._submit()

    def result(self, *, wait: bool) -> Evaluation | None:
        while True:
            poll_or_raise([self.worker], wait=wait)
            if self._results:
                self._tensors = None
                return self._results.pop()
            if not wait:
                return None

    def _start(self) -> None:
        self.worker.submit("begin", 0, self._envs, "evaluator", self._run.seed, None)
        if self._tensors is not None:
            self._submit()

    def _submit(self) -> None:
        limits = self._run.eval_episodes, self._run.eval_max_steps
        self.worker.submit("evaluate", self._tensors, *limits, receive=self._results.append)

"""Calls reward functions in Ray's workers: the worker, and the trainer's side."""

from collections.abc import Sequence
from functools import partial
from itertools import pairwise

import torch

from rl_engine.distributed.ray.payload import WorkerPayload, pack_payload, unpack_payload
from rl_engine.distributed.ray.workers import RayWorker, WorkerPool
from rl_engine.llm.config import RolloutConfig
from rl_engine.llm.rewards.functions import RewardBatch
from rl_engine.llm.rewards.overlap import Groups, RewardResult
from rl_engine.llm.rewards.scoring import Rewards
from rl_engine.runs import seed_everything
from rl_engine.runs.seeds import derive_seed


def pack_rewards(rewards: Rewards, config: RolloutConfig, threads: int) -> WorkerPayload:
    """Pack the rewards for a worker that uses `threads` threads."""
    remedy = "Name it as file.py:function, and each worker loads it for itself"
    settings = {"timeout": config.reward_timeout, "threads": config.reward_threads}
    return pack_payload((rewards.sources, settings, threads), "a reward", remedy)


class RewardWorker(RayWorker):
    """Loads all the rewards in a Ray actor, and scores shares of a batch."""

    def _prepare(self, payload: WorkerPayload) -> None:
        (sources, settings, threads), locate = unpack_payload(payload, self._stack, "the rewards")
        torch.set_num_threads(threads)
        self._rewards = Rewards(list(map(locate, sources)), **settings)
        self._rewards.load_models()

    def _score(self, batch: RewardBatch, seed: int) -> list[RewardResult]:
        seed_everything(seed)
        results = self._rewards.call(batch)
        return [results[name] for name in self._rewards.names]


class RayScoring:
    """A `Scoring` that shares the groups between the reward workers.

    A group is never split, since a function may compare the completions of a prompt. A worker gets
    its share in one call, as soon as all of that has ended.
    """

    def __init__(self, pool: WorkerPool, names: Sequence[str], seed: int, groups: Groups) -> None:
        self._pool, self._names, self._seed, self._groups = pool, names, seed, groups
        count = min(len(pool.workers), groups.total)
        bounds = (groups.total * i // count for i in range(count + 1))
        self._shares = [range(*pair) for pair in pairwise(bounds)]
        self._ended: set[int] = set()
        self._unsent = list(range(count))
        self._answers: dict[int, list[RewardResult]] = {}

    def advance(self, ended: Sequence[int]) -> None:
        self._ended.update(ended)
        ready = (
            [i for i in self._unsent if self._ended.issuperset(self._shares[i])] if ended else []
        )
        for i in ready:
            self._unsent.remove(i)
            self._pool.offer(i, "score", self._arguments(i), partial(self._answers.__setitem__, i))
        self._pool.poll()

    def finish(self) -> dict[str, RewardResult]:
        self.advance(range(self._groups.total))
        self._pool.wait()
        shares = range(len(self._shares))
        lost = {i: self._arguments(i) for i in shares if i not in self._answers}
        self._answers |= self._pool.run("score", lost, None)
        by_function = zip(*(self._answers[i] for i in shares), strict=True)
        return dict(zip(self._names, map(RewardResult.joined, by_function), strict=True))

    def close(self) -> None:
        if len(self._answers) < len(self._shares) - len(self._unsent):
            self._pool.replace_failed()

    def _arguments(self, share: int) -> tuple[RewardBatch, int]:
        batch = self._groups.batch(self._shares[share])
        seed = derive_seed(self._seed, "rewards", batch.trainer_state.global_step)
        return batch, derive_seed(seed, share)

"""Calls reward functions in Ray's workers: the worker, and the trainer's side."""

from collections.abc import Sequence

import torch

from rl_engine.distributed.ray.payload import WorkerPayload, pack_payload, unpack_payload
from rl_engine.distributed.ray.workers import RayWorker, WorkerPool
from rl_engine.llm.config import RolloutConfig
from rl_engine.llm.rewards.functions import RewardBatch, RewardLog
from rl_engine.llm.rewards.scoring import RewardResult, Rewards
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


class RayRewards:
    """Shares a batch between the reward workers.

    A group is never split, since a function may compare the completions of a prompt.
    """

    def __init__(self, pool: WorkerPool, names: Sequence[str], seed: int) -> None:
        self._pool, self._names, self._seed = pool, names, seed

    def __call__(self, batch: RewardBatch) -> dict[str, RewardResult]:
        size = batch.group_size
        groups = len(batch.texts) // size
        count = min(len(self._pool.workers), groups)
        seed = derive_seed(self._seed, "rewards", batch.trainer_state.global_step)
        rows = [
            slice(groups * i // count * size, groups * (i + 1) // count * size)
            for i in range(count)
        ]
        shares = {i: (batch.part(own), derive_seed(seed, i)) for i, own in enumerate(rows)}
        answers = self._pool.run("score", shares, None)
        by_function = zip(*(answers[i] for i in shares), strict=True)
        return dict(zip(self._names, map(_joined, by_function), strict=True))


def _joined(parts: Sequence[RewardResult]) -> RewardResult:
    notes = RewardLog()
    columns = dict.fromkeys(column for part in parts for column in part.notes.extras)
    for values, own in parts:
        for name, figures in own.metrics.items():
            notes.metrics.setdefault(name, []).extend(figures)
        for column in columns:
            notes.log_extra(column, own.extras.get(column, [None] * len(values)))
    return RewardResult([value for part in parts for value in part.values], notes)

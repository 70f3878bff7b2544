"""Each rank samples and scores its share of the prompts, and all get the whole result."""

import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from rl_engine.llm import samples
from rl_engine.llm.collection import Collector, Experience, merged_metrics, summary
from rl_engine.llm.config import RolloutConfig
from rl_engine.llm.data.prompts import Prompt
from rl_engine.llm.model.head import PROBE_FAILURES
from rl_engine.llm.parallel.ranks import partition
from rl_engine.llm.parallel.sharding import WeightKey
from rl_engine.llm.policy import Policy
from rl_engine.llm.rewards import TrainerState
from rl_engine.llm.rollout.cast_weights import matmul_weights
from rl_engine.runs import rng_state, seed_everything, set_rng_state
from rl_engine.runs.seeds import derive_seed

_IN_THE_SAMPLE = ("prompt_ids", "completion_ids", "logprobs")


class SharedCollector:
    """A sharded model samples from a whole copy: gathering each layer for each token would be far
    slower, and would hold every rank to the pace of the longest completion.

    vLLM's servers divide the work among themselves, so only the first rank talks to them.
    """

    def __init__(
        self, make: Callable[[], Collector], policy: Policy, config: RolloutConfig
    ) -> None:
        self._policy, self._world, self._config = policy, policy.world, config
        self._samplers = self._world.size if config.rollout == "builtin" else 1
        self._dtypes = _narrowed(policy) if config.rollout == "builtin" else {}
        device = policy.device if self._world.rank < self._samplers else None
        with self._world.together(), policy.whole(device, self._dtypes):
            self._collector: Any = make() if device else None
        self._for_training: Any = self._collector

    def wrap(self, stand_in: Callable[[Collector], Any]) -> None:
        """Let `stand_in(collector)` do this rank's collecting for training."""
        self._for_training = self._collector and stand_in(self._collector)

    def collect(
        self, prompts: Sequence[Prompt], state: TrainerState, attempt: int = 0
    ) -> Experience:
        """Rewards and environments draw from global generators that are this rank's own for the
        while. Afterwards all ranks have the same ones again, so a checkpoint needs only one set."""
        attempt = attempt * self._world.size + self._world.rank
        outer = rng_state()
        try:
            seed_everything(derive_seed(self._config.seed, "ranks", state.global_step, attempt))
            return self._share(prompts, lambda own: self._for_training.collect(own, state, attempt))
        finally:
            set_rng_state(outer)

    def evaluate(self, prompts: Sequence[Prompt], state: TrainerState) -> Experience:
        return self._share(prompts, lambda own: self._collector.evaluate(own, state))

    def _share(
        self, prompts: Sequence[Prompt], run: Callable[[list[Prompt]], Experience]
    ) -> Experience:
        began, world, config = time.perf_counter(), self._world, self._config
        room = config.group_size * config.max_new_tokens
        shares = partition([len(prompt.segment.ids) + room for prompt in prompts], self._samplers)
        own = [prompts[i] for i in shares[world.rank]] if self._collector else []
        with world.together():
            with self._policy.whole(self._policy.device if own else None, self._dtypes):
                part = run(own) if own else None
            parts = world.gather("samples", part and _to_state(part))
        scoring = part.seconds["reward"] if part else 0.0
        seconds = {"rollout": time.perf_counter() - began - scoring, "reward": scoring}
        return _merged([*filter(None, parts)], [i for share in shares for i in share], seconds)


def _narrowed(policy: Policy) -> dict[WeightKey, torch.dtype]:
    """The weights that can be gathered in the dtype of the products, at half the size."""
    if not policy.sharded or policy.dtype == torch.float32:
        return {}
    dtypes = {place: policy.dtype for place, _ in matmul_weights(policy.model)}
    with policy.whole(policy.device, dtypes), torch.no_grad():
        try:
            policy.logits(policy.probe_ids(1, 3))
        except PROBE_FAILURES:  # it multiplies by one of them with autocast turned off
            return {}
    return dtypes


def _to_state(experience: Experience) -> dict[str, Any]:
    return {
        "samples": samples.to_state(experience.samples),
        "rewards": experience.rewards.tolist(),
        "metrics": experience.metrics,
        "records": [record | dict.fromkeys(_IN_THE_SAMPLE) for record in experience.records],
        "token_rewards": experience.token_rewards,
    }


def _merged(
    parts: Sequence[Mapping[str, Any]], places: list[int], seconds: dict[str, float]
) -> Experience:
    """In the order of the prompts. `places` has that of each group of the parts, end to end."""
    groups = sorted(range(len(places)), key=places.__getitem__)
    rewards = torch.tensor([row for x in parts for row in x["rewards"]], dtype=torch.float64)[
        groups
    ]
    size = rewards.shape[1]

    def in_order(by_part: Sequence[Sequence[Any]]) -> list[Any]:
        joined = [item for part in by_part for item in part]
        return [joined[group * size + i] for group in groups for i in range(size)]

    chosen = in_order([samples.from_state(part["samples"]) for part in parts])
    records = [
        record | {name: getattr(sample, name) for name in _IN_THE_SAMPLE}
        for record, sample in zip(in_order([x["records"] for x in parts]), chosen, strict=True)
    ]
    token_rewards = None
    if any(part["token_rewards"] is not None for part in parts):
        given = in_order([x["token_rewards"] or [None] * len(x["records"]) for x in parts])
        pairs = zip(given, chosen, strict=True)
        # What no token is given of a sample's reward goes to its last.
        token_rewards = [own or [0.0] * len(sample.logprobs) for own, sample in pairs]
    metrics = merged_metrics(parts) | summary(chosen, rewards)
    return Experience(chosen, rewards, metrics, seconds, records, token_rewards)

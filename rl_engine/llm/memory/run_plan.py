"""Plans the memory of a run before its model loads, and applies that plan once it has."""

import importlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from rl_engine.llm.memory import report
from rl_engine.llm.memory.device import device_of, imagined_gpu
from rl_engine.llm.memory.estimate import Estimate
from rl_engine.llm.memory.job import Images, Job, Lengths
from rl_engine.llm.memory.planner import choose
from rl_engine.llm.memory.skeleton import Skeleton, reward_skeleton, skeleton_of
from rl_engine.llm.model import critic, loading, lora, packability, quantized, rope
from rl_engine.llm.model.policy import LanguagePolicy
from rl_engine.llm.objectives.objective import Objective
from rl_engine.llm.objectives.ppo import PPO


class RunPlan:
    """The plan of a run that fits. One that cannot raises a `UserError`.

    Args:
        model: a name, a folder or a loaded model, as each of `rewards` is.
        device: None for a GPU with `config.memory`, which this machine need not have.
        rows: encoded rows of the data, as many as are known.
        held_out: the encoded rows that the run is evaluated on.
        resumed: the folder of the run, if it has one already.
    """

    def __init__(
        self,
        objective: Objective,
        model: Any,
        device: torch.device | None,
        *,
        rows: Sequence[Any] = (),
        held_out: Sequence[Any] = (),
        rewards: Sequence[Any] = (),
        ranks: int = 1,
        resumed: Path | None = None,
    ) -> None:
        config = objective.config
        quantized.check(loading.load_config(model), config)
        if config.lora_rank is not None:
            lora.check_installed()
            importlib.import_module("peft")  # so that the memory in use includes it
        policy = skeleton_of(model)
        own_critic, judges = _critic(objective, policy, resumed), [*map(reward_skeleton, rewards)]
        if device is None:
            memory = imagined_gpu(config)
        else:
            models = {id(x): x for x in (policy, own_critic, *judges) if x is not None}
            memory = device_of(config, device, sum(x.bytes_on(device) for x in models.values()))
        pairs = objective.data == "preferences"
        self._choose(
            Job(
                config=config,
                device=memory,
                lengths=Lengths.of([*rows, *held_out], config, pairs=pairs),
                images=Images.of([*rows, *held_out], policy.model.config),
                policy=policy,
                critic=own_critic,
                rewards=judges,
                held_out=len(held_out),
                has_reference=getattr(objective, "needs_reference", False),
                whole_rows=pairs or getattr(objective, "average_over", None) == "rows",
                can_pack=config.packing and packability.may_pack(policy.model),
                rope_threshold=rope.threshold_of(policy.model),
                has_long_rope=rope.is_longrope(policy.model),
                ranks=ranks,
            )
        )

    def __str__(self) -> str:
        return report.describe(self._estimate, self.plan)

    def apply(self, objective: Objective, policy: LanguagePolicy) -> None:
        """Give the plan to the objective's models, after correcting it by what probing found."""
        job = self._estimate.job
        found = {
            "can_pack": policy.packs,
            "has_long_rope": policy.rotations.has_long,
            "holds_logits": policy.linear_head is None,
        }
        if any(getattr(job, name) != value for name, value in found.items()):
            self._choose(replace(job, **found))  # type: ignore[arg-type]
        policy.plan = self.plan
        if job.critic is not None and isinstance(objective, PPO):
            objective._critic.body.plan = self.plan

    def _choose(self, job: Job) -> None:
        report.check_cache(job)
        self._estimate = Estimate(job)
        self.plan = choose(self._estimate)
        if not report.fits(self._estimate, self.plan):
            raise report.refusal(self._estimate, self.plan)


def _critic(objective: Objective, policy: Skeleton, resumed: Path | None) -> Skeleton | None:
    if not isinstance(objective, PPO):
        return None
    source = objective._arguments.get("critic") or objective.config.critic
    if source in ("shared", "copy"):
        return policy if source == "copy" else None
    return skeleton_of(critic.kept_source(resumed) or source)

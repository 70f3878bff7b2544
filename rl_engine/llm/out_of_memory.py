"""Runs a part of a step again in smaller passes when memory runs out, or says what to change."""

import gc
import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import TypeVar

import torch

from rl_engine.errors import UserError
from rl_engine.llm.collector import Collector
from rl_engine.llm.config import RolloutConfig
from rl_engine.llm.memory.plan import MemoryPlan
from rl_engine.llm.model.batching import unique_tokens
from rl_engine.llm.model.policy import LanguagePolicy
from rl_engine.llm.objectives.objective import Objective
from rl_engine.llm.samples import Sample
from rl_engine.runs.memory import is_out_of_memory
from rl_engine.user_code import describe

_log = logging.getLogger(__name__)

T = TypeVar("T")


class OutOfMemoryError(UserError):
    """Memory ran out, and smaller passes cannot help. The weights were left as they were."""


def with_smaller_passes(
    attempt: Callable[[], T],
    what: str,
    objective: Objective,
    collector: Collector,
    samples: Sequence[Sample],
    row_sizes: Sequence[int],
    undo: Callable[[], bool] = lambda: True,
) -> T:
    """Return `attempt()`, with the models' plans made smaller until it fits. They stay so.

    `what` names it for the user. `undo` takes back a failed attempt, and returns whether it could.
    Every rank must call this, and if one runs out of memory, all try again.
    """
    policy = objective.policy
    while True:
        try:
            with policy.world.together():
                return attempt()
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            cause = describe(error)  # Its traceback holds the failed pass, so only text is kept.
        undone = undo()
        collector.release()
        gc.collect()
        if policy.device.type == "cuda":
            torch.cuda.empty_cache()

        longest = _longest_piece(objective, samples, row_sizes)
        if not policy.world.connected:
            why = "The other ranks are waiting inside a collective, so it cannot run again"
        elif not all(policy.world.gather("whether the attempt is undone", undone)):
            why = f"It cannot run again, since it changed weights of {type(objective).__name__}"
        elif _shrink(objective, samples, longest):
            if policy.world.leads:
                _log.warning("out of memory in %s; trying again with %s", what, _shown(policy.plan))
            continue
        else:
            why = "Its passes cannot be made smaller"
        raise OutOfMemoryError(
            f"out of memory in {what}, with {_shown(policy.plan)}; the longest piece that cannot "
            f"be divided has {longest:,} tokens{_usage(policy)}. {why}. {_advice(objective)}. "
            f"{cause}"
        )


def _longest_piece(
    objective: Objective, samples: Sequence[Sample], row_sizes: Sequence[int]
) -> int:
    """Return the tokens of the longest sample, or of the longest row if rows stay whole."""
    if row_sizes and (objective.average_over == "rows" or objective.data == "preferences"):
        bounds = pairwise([0, *accumulate(row_sizes)])
        return max(unique_tokens(samples[i:j]) for i, j in bounds)
    return max((len(sample.ids) for sample in samples), default=1)


def _shrink(objective: Objective, samples: Sequence[Sample], longest: int) -> bool:
    """Give each model its next smaller plan, and return whether any had one."""
    shrunk = False
    for model, _ in objective._losses():
        # Halving a budget that these samples do not fill would run the same passes again.
        filled = unique_tokens(samples) if model.packs else len(samples) * longest
        plan = replace(model.plan, budget=min(model.plan.budget, max(filled, longest)))
        if smaller := plan.smaller(longest, on_gpu=model.device.type == "cuda"):
            model.plan, shrunk = smaller, True
    return any(objective.policy.world.gather("whether there is a smaller plan", shrunk))


def _shown(plan: MemoryPlan) -> str:
    """Describe a plan by the flags that would give it."""
    flags = f"--micro-batch-tokens {plan.budget}"
    if plan.checkpointing:
        flags += " --gradient-checkpointing"
    return flags + " --offload-activations" if plan.offload else flags


def _usage(policy: LanguagePolicy) -> str:
    if policy.device.type != "cuda":
        return ""
    held = torch.cuda.memory_allocated(policy.device)
    total = torch.cuda.get_device_properties(policy.device).total_memory
    return f", and the run holds {held / 1e9:.1f} GB of the GPU's {total / 1e9:.1f} between passes"


def _advice(objective: Objective) -> str:
    """List the flags that would save this run memory, and that it does not have yet."""
    config, policy = objective.config, objective.policy
    on_resume = ["--memory with what is really free"]
    if policy.sharded:
        on_resume += ["a lower --micro-batch-tokens", "--gradient-checkpointing", "more ranks"]
    elif config.optimizer == "adamw":
        on_resume.append("--optimizer adamw-8bit")
    if isinstance(config, RolloutConfig):
        if config.rollout == "vllm":
            on_resume.append("a lower --vllm-memory")
        on_resume.append("a lower --max-prompt-tokens with --long-prompts skip")
        anew = ["a lower --max-new-tokens"]
    else:
        on_resume.append("a lower --max-tokens with --long-prompts skip")
        anew = []
    if config.train_vision:
        anew.append("no --train-vision")
    if config.quantize == "none":
        anew.append("--quantize nf4" if config.lora_rank else "--lora-rank with --quantize nf4")
    return (
        f"Free some memory, or give `rl-engine resume` {_one_of(on_resume)}. A new run can also "
        f"use {_one_of([*anew, 'a smaller model'])}"
    )


def _one_of(choices: list[str]) -> str:
    return " or ".join(filter(None, [", ".join(choices[:-1]), choices[-1]]))

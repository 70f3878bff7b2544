"""Chooses the fastest plan that fits a job."""

import math
from bisect import bisect_left
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from rl_engine.llm.config import TrainerConfig
from rl_engine.llm.memory.device import device_of
from rl_engine.llm.memory.estimate import Estimate
from rl_engine.llm.memory.job import Job, Lengths
from rl_engine.llm.memory.plan import MemoryPlan
from rl_engine.llm.memory.skeleton import skeleton_of

# The activations of a pass that is at full speed, so that more memory would buy nothing, and the
# least and the most tokens in it. A CPU's products get there by a few hundred rows. A GPU does once
# a layer's work takes longer than launching it.
_CPU_PASS, _GPU_PASS = (5.6e8, 512, 2048), (5.5e9, 8192, 20480)
# Quantising only slows a CPU, so whoever asks for it there wants a small run.
_BESIDE_QUANTIZED_BYTES = 3e9
# Passes smaller than this cost more time than recomputing the layers does.
_CPU_EFFICIENT, _GPU_EFFICIENT = 256, 2048
_LARGER_MLP_PIECES = 8192, 4096, 2048
_CPU_ROWS, _GPU_ROWS = 64, 256
# Rows are decoded together as long as each could reach this length. Few reach max_new_tokens.
_USUAL_COMPLETION = 512


def choose(estimate: Estimate) -> MemoryPlan:
    """Return the best plan. If none fits, return the smallest, whose `peak` is over the limit."""
    device = estimate.job.device
    rooms = [device.preferred, device.limit]
    if estimate.model.is_quantized and not device.on_gpu:
        rooms.insert(0, min(device.preferred, estimate.held + _BESIDE_QUANTIZED_BYTES))
    for room in dict.fromkeys(rooms):
        plan = _with_rollout(estimate, _for_update(estimate, room), room)
        if device.on_gpu:  # Each piece of an MLP costs launches.
            larger = (replace(plan, mlp_tokens=size) for size in _LARGER_MLP_PIECES)
            plan = next((x for x in larger if estimate.peak(x) <= room), plan)
        if (peak := estimate.peak(plan)) <= room:
            break
    share = round(estimate.vllm_share / device.total, 3) or None
    return replace(plan, vllm_memory=share, peak=math.ceil(peak))


def default_plan(
    model: Any, config: TrainerConfig, *, packs: bool, holds_logits: bool
) -> MemoryPlan:
    """Plan for a loaded model that only samples and scores, on rows that are not known."""
    skeleton = skeleton_of(model)
    job = Job(
        config=config,
        device=device_of(config, model.device, skeleton.bytes_on(model.device)),
        lengths=Lengths.of([], config),
        policy=skeleton,
        held_out=_GPU_ROWS,
        trains=False,
        can_pack=packs,
        holds_logits=holds_logits,
    )
    return choose(Estimate(job))


def _for_update(estimate: Estimate, room: float) -> MemoryPlan:
    """Choose checkpointing, offloading and the budget."""
    job = estimate.job

    def fits(mode: MemoryPlan, budget: int) -> bool:
        plan = replace(mode, budget=budget)
        on_host = estimate.offloaded(plan) <= job.device.host
        return on_host and estimate.held + estimate.update(plan) <= room

    modes = list(_modes(estimate))
    for mode in modes:
        if job.config.micro_batch_tokens:
            if fits(mode, mode.budget):
                return mode
            continue
        least = min(job.least_tokens, mode.budget)
        budget = _most(least, mode.budget, partial(fits, mode))
        counted, _ = job.tokens_in_a_pass(budget)
        if counted < job.step_tokens and (budget < mode.budget or job.device.on_gpu):
            budget = min(budget, counted)  # Or shorter samples would fill what was not counted.
        efficient = min(_GPU_EFFICIENT if job.device.on_gpu else _CPU_EFFICIENT, job.step_tokens)
        worth_it = max(budget, job.least_tokens) >= efficient
        if fits(mode, budget) and (worth_it or mode.checkpointing or not modes[-1].checkpointing):
            return replace(mode, budget=budget)
    return replace(modes[-1], budget=job.config.micro_batch_tokens or job.least_tokens)


def _modes(estimate: Estimate) -> Iterator[MemoryPlan]:
    """Yield the ways to run the update, fastest first, each with the most tokens worth running."""
    job, config = estimate.job, estimate.job.config
    recomputes = config.gradient_checkpointing or estimate.model.recomputes
    asked = 2 if config.offload_activations else int(recomputes)
    possible = (1 + job.device.on_gpu) * (estimate.model.can_recompute and job.trains)
    levels = range(asked, max(possible, asked) + 1)
    modes = [(level, True) for level in levels]
    if job.can_share_prompts:  # A long prompt's keys and their gradients may be what does not fit.
        modes += [(level, False) for level in levels if level or len(levels) == 1]
    for level, shares_prompts in modes:
        size, least, most = _GPU_PASS if job.device.on_gpu else _CPU_PASS
        most = min(max(int(size / estimate.kept_per_token(level > 0)), least), most)
        if job.device.on_gpu:  # Whole groups are not worth the host's memory.
            most = max(most, job.group_tokens if level < 2 else job.least_tokens)
        elif job.packs and job.group_size > 1:  # Or a long prompt would leave tiny parts.
            most = max(most, 2 * job.lengths.longest)
        yield MemoryPlan(
            budget=config.micro_batch_tokens or most,
            checkpointing=level > 0,
            offload=level > 1 and job.device.on_gpu,
            shares_prompts=shares_prompts,
            keeps_cache=False,
        )


def _with_rollout(estimate: Estimate, plan: MemoryPlan, room: float) -> MemoryPlan:
    """Choose how many rows decode together, the size of the cache, and whether it is kept."""
    job, config = estimate.job, estimate.job.config
    if job.rollout != "builtin":
        return plan

    def fits(plan: MemoryPlan) -> bool:
        return estimate.held + estimate.rollout(plan) <= room

    def with_rows(rows: int) -> MemoryPlan:
        """Give these rows the least cache that they run well with."""
        if not is_paged:
            return replace(plan, rollout_rows=rows, cache_tokens=given_cache)
        usual = rows * (job.lengths.mean / job.group_size + min(job.new_tokens, _USUAL_COMPLETION))
        least = estimate.least_slots if given_rows else max(int(usual), estimate.least_slots)
        return replace(plan, rollout_rows=rows, cache_tokens=least)

    given_rows, given_cache = (getattr(config, x) for x in ("rollout_batch_size", "cache_tokens"))
    # A model with no attention has only states, so tokens take none of its cache.
    is_paged = job.packs and estimate.model.keys > 0 and not given_cache
    most = given_rows or (_GPU_ROWS if job.device.on_gpu else _CPU_ROWS)
    rows = given_rows or _most(1, min(most, job.rollout_rows), lambda n: fits(with_rows(n)))
    plan = with_rows(rows)
    if is_paged:
        least, spare = plan.cache_tokens or 1, room - estimate.held - estimate.rollout(plan)
        slots, least_plan = least + max(int(spare / estimate.model.keys), 0), plan
        if not fits(replace(plan, cache_tokens=slots)):  # A larger cache recomputes more at once.
            slots = _most(least, slots, lambda n: fits(replace(least_plan, cache_tokens=n)))
        plan = replace(plan, cache_tokens=slots)
    kept = replace(plan, keeps_cache=True)
    return kept if job.device.on_gpu and estimate.peak(kept) <= room else plan


def _most(least: int, most: int, fits: Callable[[int], bool]) -> int:
    """Return the largest number from `least` to `most` that fits, or `least` if none does."""
    fitting = bisect_left(range(least, most + 1), True, key=lambda value: not fits(value))
    return least + max(fitting - 1, 0)

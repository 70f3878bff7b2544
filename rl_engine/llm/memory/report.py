"""Tells the user a plan in a few lines, or why there is none and which flags would fit."""

import logging
from collections.abc import Iterator
from typing import Any

from rl_engine.errors import UserError
from rl_engine.llm.memory.estimate import Estimate
from rl_engine.llm.memory.job import Images, Job
from rl_engine.llm.memory.plan import MemoryPlan
from rl_engine.llm.memory.planner import choose
from rl_engine.llm.memory.sizes import format_size
from rl_engine.llm.model import lora_targets, quantized, storage

_log = logging.getLogger(__name__)

_SUGGESTED_RANK, _SHORTEST = 16, 32

Flags = dict[str, Any]


def fits(estimate: Estimate, plan: MemoryPlan) -> bool:
    job = estimate.job
    if job.rollout == "vllm" and job.device.on_gpu:
        share = getattr(job.config, "vllm_memory", 0) * job.device.total
        if share < estimate.vllm_needs:
            return False
    return plan.peak <= job.device.limit and estimate.offloaded(plan) <= job.device.host


def check_cache(job: Job) -> None:
    """Refuse a `cache_tokens` that no prompt leaves room in, and warn of one that may run out."""
    given, prompt = getattr(job.config, "cache_tokens", None), job.lengths.longest
    if not (given and job.packs and job.rollout == "builtin") or given > job.sample_tokens:
        return
    needed = f"Raise it to {job.sample_tokens + 1:,} or more"
    if given <= prompt and not job.lengths.assumed:
        raise UserError(
            f"--cache-tokens is {given:,}, and a prompt has {prompt:,} tokens. {needed}"
        )
    _log.warning(
        "--cache-tokens is %d, so the run stops if a prompt and its completion grow past that. %s",
        given,
        needed,
    )


def describe(estimate: Estimate, plan: MemoryPlan) -> str:
    """Return the plan as the run prints it."""
    job, device, model = estimate.job, estimate.job.device, estimate.model
    each = " for each rank" if job.ranks > 1 else ""
    rough = ", roughly" if model.is_rough else ""
    held = ", ".join(f"{name} {format_size(x)}" for name, x in estimate.fixed.items() if x >= 5e4)
    lines = [
        f"memory plan{each}{rough}: a peak of {format_size(plan.peak)}, of "
        f"{format_size(device.capacity)} on {device.name} in {storage.PRECISIONS[device.dtype]}",
        f"  held     {held}",
        f"  update   {format_size(estimate.update(plan))} more: {_update(estimate, plan)}",
    ]
    if job.rollout is not None:
        lines.append(
            f"  rollout  {format_size(estimate.rollout(plan))} more: {_rollout(estimate, plan)}"
        )
    if job.images is not None:
        lines.append(f"  images   {_images(estimate, job.images)}")
    if job.lengths.assumed:
        what, flag = ("prompts", "max-prompt-tokens") if job.rollout else ("samples", "max-tokens")
        lines.append(
            f"  for {what} of {job.lengths.sample:,} tokens (--{flag}), as no data was read"
        )
    return "\n".join(lines)


def refusal(estimate: Estimate, plan: MemoryPlan) -> UserError:
    """Return the error for a job that does not fit even with `plan`, its smallest."""
    job, device = estimate.job, estimate.job.device
    parts = {**estimate.fixed, "the update": estimate.update(plan)}
    if (rollout := estimate.rollout(plan)) > parts["the update"]:
        parts = {**estimate.fixed, "vLLM" if estimate.vllm_share else "the rollout": rollout}
    listed = ", ".join(f"{name} {format_size(x)}" for name, x in parts.items() if x >= 5e4)
    problem = (
        f"this run needs at least {format_size(plan.peak)} of memory ({listed}), and "
        f"{device.name} with {format_size(device.capacity)} has room for "
        f"{format_size(device.limit)}"
    )
    if plan.peak <= device.limit and (offloaded := estimate.offloaded(plan)) > device.host:
        problem = (
            f"this run fits on {device.name} only with {format_size(offloaded)} of activations on "
            f"the host, which has room for {format_size(device.host)}"
        )
    elif plan.peak <= device.limit:
        problem = (
            f"vLLM needs {format_size(estimate.vllm_needs)} for its weights and one sample, which "
            f"is more than --vllm-memory gives it of {format_size(device.total)}"
        )
    ways = [_as_text(flags) for flags in _ways_to_fit(job)]
    advice = f"It would fit with {', or with '.join(ways)}" if ways else "Use a smaller model"
    return UserError(f"{problem}. {advice}")


def _update(estimate: Estimate, plan: MemoryPlan) -> str:
    job = estimate.job
    tokens, _ = job.tokens_in_a_pass(plan.budget)
    parts = [f"up to {max(plan.budget, job.least_tokens):,} tokens in a pass"]
    if job.group_size > 1 and job.packs:
        once = plan.shares_prompts and job.can_share_prompts
        split = f"groups are split and {'run their prompt once' if once else 'repeat their prompt'}"
        parts.append("groups stay whole" if tokens >= job.group_tokens else split)
    parts.append(f"checkpointing {'on' if plan.checkpointing else 'off'}")
    if job.lone_tokens:
        parts.append(f"samples over {job.rope_threshold:,} tokens may run padded")
    if plan.offload:
        parts.append(f"{format_size(estimate.offloaded(plan))} of activations on the host")
    return ", ".join(parts)


def _rollout(estimate: Estimate, plan: MemoryPlan) -> str:
    job = estimate.job
    if job.rollout != "builtin":
        return "vLLM samples" + (" on its servers" if job.rollout == "vllm-server" else "")
    kept = "kept during the update" if plan.keeps_cache else "freed for the update"
    model, rows = estimate.model, min(plan.rollout_rows, job.rollout_rows)
    parts = (
        (estimate.slots(plan), "tokens", model.keys),
        (estimate.states_for(rows), "recurrent states", model.states),
    )
    sizes = [f"{n:,} {what} ({format_size(n * each)})" for n, what, each in parts if each]
    size = " and ".join(sizes) or "nothing"
    return f"{rows:,} {'row' if rows == 1 else 'rows'} at once, a cache of {size} that is {kept}"


def _images(estimate: Estimate, images: Images) -> str:
    if (tower := estimate.model.tower) is None:
        return "their encoder is of an unknown kind, so its activations are not counted"
    return (
        f"up to {images.tokens:,} tokens in a prompt, from {images.pixels // tower.patch:,} "
        f"patches; the encoder is {'trained' if tower.learns else 'frozen'}"
    )


def _ways_to_fit(job: Job) -> Iterator[Flags]:
    """Yield each change that is enough by itself, or else the first few that are together."""
    changes = list(_changes(job))
    found: list[Flags] = []
    for flags in changes:
        if not any(earlier.items() <= flags.items() for earlier in found) and _fits_with(
            job, flags
        ):
            found.append(flags)
    yield from found
    yield from _shorter(job, {})
    if found:
        return
    together: Flags = {}
    for flags in changes:
        together |= flags
        if _fits_with(job, together):
            needed = (name for name in list(together) if not _fits_with(job, _less(together, name)))
            least = {name: together[name] for name in needed}
            yield least if _fits_with(job, least) else together
            return
    if together:
        yield from _shorter(job, together)


def _changes(job: Job) -> Iterator[Flags]:
    """Yield the changes that save memory, those that matter least to the result first."""
    config = job.config
    for name in ("micro_batch_tokens", "rollout_batch_size", "cache_tokens"):
        if getattr(config, name, None):
            yield {name: None}
    if not config.packing:
        yield {"packing": True}
    if job.rollout == "vllm":
        share = min(Estimate(job).vllm_needs / job.device.total + 0.05, 0.95)
        yield {"vllm_memory": round(share, 2)}
        yield {"rollout": "builtin", "vllm_options": "{}"}
    if job.device.on_gpu and config.precision == "fp32":
        yield {"precision": "bf16"}
    if job.ranks > 1 and not job.sharded:
        yield {"parallel": "fsdp"}
    if config.optimizer == "adamw":
        yield {"optimizer": "adamw-8bit"}
    if job.critic is not None:
        yield {"critic": "shared"}
    if config.train_vision:
        yield {"train_vision": False}
    adapter: Flags = (
        {} if config.lora_rank or job.policy.adapter else {"lora_rank": _SUGGESTED_RANK}
    )
    if adapter:
        yield dict(adapter)
    if job.policy.adapter is None and not config.lora_targets:
        targets = lora_targets.choose(job.policy.model, ())
        if targets.parameters:  # Each of the many experts has an adapter of its own.
            names = {lora_targets.leaf(name) for name in targets.modules}
            adapter |= {
                "lora_targets": tuple(sorted(names - {*lora_targets.FUSED_NAMES, "down_proj"}))
            }
            yield adapter
    if config.quantize == "none":
        yield adapter | {"quantize": "nf4"}


def _shorter(job: Job, flags: Flags) -> Iterator[Flags]:
    """Yield `flags` with the first halving of the samples' length that fits, if one does."""
    prompt, new = job.lengths.sample, job.new_tokens
    while max(prompt, new) >= 2 * _SHORTEST:
        if new >= prompt:
            new //= 2
            flags = flags | {"max_new_tokens": new}
        else:
            prompt //= 2
            limit = "max_prompt_tokens" if job.rollout else "max_tokens"
            flags = flags | {limit: prompt, "long_prompts": "skip"}
        if _fits_with(job, flags):
            yield flags
            return


def _fits_with(job: Job, flags: Flags) -> bool:
    try:
        changed = job.with_settings(flags)
        quantized.check(changed.policy.config, changed.config)
        estimate = Estimate(changed)
    except UserError:  # These settings do not go together.
        return False
    return fits(estimate, choose(estimate))


def _less(flags: Flags, name: str) -> Flags:
    return {key: value for key, value in flags.items() if key != name}


def _as_text(flags: Flags) -> str:
    named = {f"--{name.replace('_', '-')}": value for name, value in flags.items()}
    named.pop("--vllm-options", None)
    named |= {flag: " ".join(x) for flag, x in named.items() if isinstance(x, tuple)}
    given = [flag if x is True else f"{flag} {x}" for flag, x in named.items() if x]
    left_out = [f"no {flag}" for flag, value in named.items() if not value]
    return " and ".join(filter(None, [" ".join(given), *left_out]))

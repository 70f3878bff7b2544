"""What `config.json` says about a run, and whether a resumed run is still the same one."""

import hashlib
import json
import logging
import re
from collections.abc import Mapping
from typing import Any

from rl_engine import secrets
from rl_engine.errors import UserError
from rl_engine.runs import changes, dependencies

_log = logging.getLogger(__name__)

CHANGES = changes.Rules(
    free={
        *("steps", "schedule_steps", "checkpoint_every", "keep_checkpoints", "report_to"),
        *("reward_timeout", "reward_threads", "tool_timeout", "rank_timeout", "long_prompts"),
        *("vllm_url", "vllm_sync", "vllm_sync_dir", "vllm_timeout", "vllm_retries"),
        *("eval_every", "eval_prompts", "eval_samples", "eval_temperature", "max_logprob_gap"),
    },
    noted={
        *("lr", "critic_lr", "schedule", "final_lr_fraction", "max_prompt_tokens", "max_tokens"),
        *("micro_batch_tokens", "gradient_checkpointing", "rollout_batch_size"),
        *("device", "precision", "packing", "parallel", "tool_concurrency"),
        *("rollout", "vllm_memory", "vllm_options"),
    },
    movable={"critic"},
)
_NEW_RUN = "start a new run from this one's model folder"


def resumed(old: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, Any]:
    """The description of a run that began as `old` and goes on as `new`. Raises if it cannot."""
    if old.get("algorithm") != new["algorithm"]:
        raise UserError(f"cannot resume a run of {old.get('algorithm')} as {new['algorithm']}")
    if old["data_fingerprint"] != new["data_fingerprint"]:
        raise UserError(
            f"cannot resume: the data ({new['data'] or 'in memory'}) has changed since the run "
            f"began. Restore it, or {_NEW_RUN}"
        )
    CHANGES.compare(_settings(old), _settings(new), _NEW_RUN)
    for change in _other_changes(old, new):
        changes.note(change)
    dependencies.report_changes(old, new)
    report_held_out_change(old, new["eval_data"], new["eval_fingerprint"])
    if old.get("eval_data_given") and not new["eval_data_given"]:
        _log.warning(
            "the run began with eval_data (%s) and goes on without, so it is not scored on that",
            old["eval_data"] or "in memory",
        )
    # Handing over the same things in memory does not make their files unknown.
    sources = {name: new[name] or old[name] for name in ("model", "tokenizer", "data")}
    kept = {name: old[name] for name in ("backends", "versions")}
    horizon = new["config"]["schedule_steps"] or old["schedule_horizon"]
    return {**new, **sources, **kept, "schedule_horizon": horizon}


def report_held_out_change(old: Mapping[str, Any], source: str | None, now: str | None) -> None:
    """`now` is the fingerprint of the held-out data, which comes from `source`."""
    if (before := old.get("eval_fingerprint")) and now and before != now:
        _log.warning(
            "the held-out data (%s) has changed since the run was last started (hash %.8s, now "
            "%.8s), so its scores do not compare with the earlier ones",
            source or "in memory",
            before,
            now,
        )


def fingerprint_of(tokenizer: Any) -> str:
    """A hash of a tokenizer's vocabulary and chat template."""
    content = [tokenizer.get_vocab(), getattr(tokenizer, "chat_template", None)]
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def report_tokenizer_change(old: Mapping[str, Any], new: Mapping[str, Any]) -> None:
    if old.get("tokenizer_fingerprint") not in (None, new["tokenizer_fingerprint"]):
        source = new["tokenizer"] or new["model"] or "the tokenizer"
        changes.note(f"the vocabulary or the chat template of {source} has changed")


def evaluation_basis(description: Mapping[str, Any]) -> str:
    """A hash of what held-out scores depend on, other than the weights."""
    settings = [
        description["config"].get(f"eval_{x}") for x in ("prompts", "samples", "temperature")
    ]
    inputs = [description[key] for key in ("eval_fingerprint", "reward_names", "files")]
    return hashlib.sha256(
        json.dumps([settings, inputs, _arguments(description)]).encode()
    ).hexdigest()


def _settings(description: Mapping[str, Any]) -> dict[str, Any]:
    """The config, and which of the user's functions take part."""
    return {
        **description["config"],
        **{name: x and "a function" for name, x in description["custom"].items()},
        "the number of tools": len(description.get("tools", ())),
        "the number of environments": int(bool(description.get("environment"))),
    }


def _arguments(description: Mapping[str, Any]) -> list[str]:
    """Each reward's name and arguments, without its place on the disk or its secrets."""
    specs = [secrets.REFERENCE.sub("", secrets.conceal(x or "")) for x in description["rewards"]]
    return [re.sub(r'(^|(?<="))/[^"(]*/', "", spec) for spec in specs]


def _other_changes(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    notes = []
    if old["reward_names"] != new["reward_names"]:
        notes.append(f"the rewards were {old['reward_names']} and are now {new['reward_names']}")
    elif all([*old["rewards"], *new["rewards"]]) and _arguments(old) != _arguments(new):
        notes.append(f"the rewards were {_arguments(old)} and are now {_arguments(new)}")
    if new["model"] and old["model"] not in (None, new["model"]):
        notes.append(f"the model was {old['model']} and is now {new['model']}")
    if (ranks := old.get("world_size", 1)) != new["world_size"]:
        notes.append(f"the number of ranks was {ranks} and is now {new['world_size']}")
    before, now = (x.get("workers", {}).get("collectors", 0) for x in (old, new))
    if before != now:
        notes.append(f"the number of collectors was {before} and is now {now}")
    return notes

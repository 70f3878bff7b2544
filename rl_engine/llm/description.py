"""What `config.json` says about a run, and whether a resumed run is still the same one."""

import dataclasses
import hashlib
import importlib.metadata
import json
import logging
import re
from collections.abc import Mapping
from typing import Any

from rl_engine import secrets
from rl_engine.errors import UserError
from rl_engine.fingerprint import fingerprints
from rl_engine.llm.data.dataset import PromptSet
from rl_engine.llm.objectives.objective import Objective
from rl_engine.runs import dependencies, resume

_log = logging.getLogger(__name__)

_NEW_RUN = "start a new run from this one's model folder"


def method_of(objective: type[Objective]) -> dict[str, Any]:
    """Return the keys of `config.json` that name an objective."""
    if "_name" in vars(objective) and objective.__module__.startswith("rl_engine."):
        return {"algorithm": objective._name}
    spec, in_script = dependencies.class_location(objective)
    return {
        "algorithm": objective.__name__,
        "algorithm_class": spec,
        "algorithm_in_script": in_script,
    }


def method_in(description: Mapping[str, Any]) -> dict[str, Any]:
    """Return those keys of a run's `config.json`."""
    return {key: value for key, value in description.items() if key.startswith("algorithm")}


def describe(
    method: Mapping[str, Any],
    objective: Objective,
    locations: Mapping[str, str | None],
    data: PromptSet,
    held_out: PromptSet | None,
    more: Mapping[str, Any],
) -> dict[str, Any]:
    """Return the `config.json` of a new run. `locations` names its model and its tokenizer."""
    config, in_memory = objective.config, objective._arguments
    description = {
        **method,
        **locations,
        "data": data.source,
        "data_fingerprint": data.fingerprint,
        "eval_data": held_out.source if held_out else None,
        "eval_fingerprint": held_out.fingerprint if held_out else None,
        **more,
        "custom": {role: _name(value) for role, value in in_memory.items()},
        "config": json.loads(json.dumps(dataclasses.asdict(config))),
        "schedule_horizon": config.schedule_steps or config.steps,
        "draws": "keyed",
        "backends": {},
        "versions": {"transformers": importlib.metadata.version("transformers")},
    }
    if method.get("algorithm_class", "") is None:
        in_memory = {**in_memory, "algorithm": type(objective)}
    description["fingerprints"] = more.get("fingerprints", {}) | fingerprints(**in_memory)
    description["files"] = dependencies.hashes(description)
    return description


def resumed(old: Mapping[str, Any], new: Mapping[str, Any], config: type) -> dict[str, Any]:
    """Return the description of a run that began as `old` and goes on as `new`, if it can."""
    same_kind = ("algorithm_class" in old) == ("algorithm_class" in new)
    if old.get("algorithm") != new["algorithm"] or not same_kind:
        raise UserError(f"cannot resume a run of {old.get('algorithm')} as {new['algorithm']}")
    if old["data_fingerprint"] != new["data_fingerprint"]:
        images = ", or one of its images," if "image_processor" in old else ""
        raise UserError(
            f"cannot resume: the data ({new['data'] or 'in memory'}){images} has changed since the "
            f"run began. Restore it, or {_NEW_RUN}"
        )
    resume.compare([config], _settings(old), _settings(new), _NEW_RUN)
    for change in _other_changes(old, new):
        resume.note(change)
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
    kept["draws"] = old.get("draws", "in batch order")
    horizon = new["config"]["schedule_steps"] or old["schedule_horizon"]
    return {**new, **sources, **kept, "schedule_horizon": horizon}


def report_held_out_change(old: Mapping[str, Any], source: str | None, now: str | None) -> None:
    """Warn if `now`, the fingerprint of the held-out data in `source`, is not the run's."""
    if (before := old.get("eval_fingerprint")) and now and before != now:
        _log.warning(
            "the held-out data (%s) has changed since the run was last started (hash %.8s, now "
            "%.8s), so its scores do not compare with the earlier ones",
            source or "in memory",
            before,
            now,
        )


def fingerprint_of(tokenizer: Any) -> str:
    """Hash a tokenizer's vocabulary and chat template."""
    content = [tokenizer.get_vocab(), getattr(tokenizer, "chat_template", None)]
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def report_tokenizer_change(old: Mapping[str, Any], new: Mapping[str, Any]) -> None:
    if old.get("tokenizer_fingerprint") not in (None, new["tokenizer_fingerprint"]):
        source = new["tokenizer"] or new["model"] or "the tokenizer"
        resume.note(f"the vocabulary or the chat template of {source} has changed")
    if old.get("image_processor") not in (None, new.get("image_processor")):
        resume.note("the settings of the image processor have changed")


def evaluation_basis(description: Mapping[str, Any]) -> str:
    """Hash what held-out scores depend on, other than the weights."""
    settings = [
        description["config"].get(f"eval_{x}") for x in ("prompts", "samples", "temperature")
    ]
    inputs = [description[key] for key in ("eval_fingerprint", "reward_names", "files")]
    return hashlib.sha256(
        json.dumps([settings, inputs, _arguments(description)]).encode()
    ).hexdigest()


def _name(value: Any) -> str | None:
    return None if value is None else getattr(value, "__name__", type(value).__name__)


def _settings(description: Mapping[str, Any]) -> dict[str, Any]:
    """Return the config, and which of the user's functions take part."""
    return {
        **description["config"],
        **{name: x and "a function" for name, x in description["custom"].items()},
        "the number of tools": len(description.get("tools", ())),
        "the number of environments": int(bool(description.get("environment"))),
    }


def _arguments(description: Mapping[str, Any]) -> list[str]:
    """Return each reward's name and arguments, without its place on the disk or its secrets."""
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

"""Which runs are seeds of one setting, and what to call each setting."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

_INPUTS = (
    *("algorithm", "custom", "files", "fingerprints"),
    *("env", "env_name", "num_envs", "observation_space", "action_space", "agents"),
    *("model", "tokenizer", "data", "data_fingerprint", "eval_data", "eval_fingerprint"),
    *("rewards", "reward_names", "tools", "environment"),
)
# These say how long or how closely watched a run is, so its curve is that of the same setting.
_IGNORED = (
    *("steps", "stop_at_return", "checkpoint_every", "keep_checkpoints"),
    *("eval_every", "workers"),
)


class Group(NamedTuple):
    label: str
    runs: list[Path]


def group_seeds(configs: Mapping[Path, Mapping[str, Any]]) -> list[Group]:
    """The runs, given with their `config.json`, in groups that differ only in `seed`."""
    found: list[tuple[dict[str, Any], dict[Any, Path]]] = []
    for run, config in configs.items():
        setting = _setting(config)
        seed = setting.pop("seed", None)
        if _has_unknown_input(config):
            setting["run"] = run
        # A repeated seed is no further sample: whatever differs there is not in the settings.
        fitting = (seeds for other, seeds in found if other == setting and seed not in seeds)
        if (seeds := next(fitting, None)) is None:
            found.append((setting, seeds := {}))
        seeds[seed] = run
    root = Path(os.path.commonpath([run.parent for run in configs]))
    return [Group(_label([*seeds.values()], root), [*seeds.values()]) for _, seeds in found]


def _setting(config: Mapping[str, Any]) -> dict[str, Any]:
    settings = config.get("config")
    if not isinstance(settings, dict):  # a folder of the user's own loop
        return dict(config)
    kept = {name: value for name, value in settings.items() if name not in _IGNORED}
    if _follows_horizon(settings):
        kept["schedule_horizon"] = config.get("schedule_horizon")
    return kept | {f"input {name}": config.get(name) or None for name in _INPUTS}


def _follows_horizon(settings: Mapping[str, Any]) -> bool:
    """Whether a learning rate, exploration or a bonus is spread over the length of the run."""
    return (
        settings.get("schedule", "constant") != "constant"
        or "exploration_fraction" in settings
        or settings.get("bonus", "none") != "none"
    )


def _has_unknown_input(config: Mapping[str, Any]) -> bool:
    """Whether something lived only in memory, and the run has no more than its name for it."""
    if not isinstance(config.get("config"), dict):
        return False
    if config.get("model", "") is None:  # No fingerprint covers a loaded model's weights.
        return True
    environment = config.get("environment") or {}
    sources = [config.get("env", ""), environment.get("spec", "")]
    sources += [*config.get("rewards", ()), *config.get("tools", ())]
    in_memory = None in sources or any((config.get("custom") or {}).values())
    return in_memory and not config.get("fingerprints")


def _label(runs: list[Path], root: Path) -> str:
    names = [str(run.relative_to(root)) for run in runs]
    if len(names) == 1:
        return names[0]
    shared = os.path.commonprefix(names)  # noqa: RUF071  (by character is what a label needs)
    return f"{shared + '*' if shared else ', '.join(names)} ({len(names)} seeds)"

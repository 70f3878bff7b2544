"""The methods that can be trained: ours by name, and a user's class by where it is defined.

Importing this loads no torch, so the menu of `rl-engine train` appears at once.
"""

import inspect
import os
import pkgutil
import re
import sys
from collections.abc import Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from rl_engine.errors import UserError
from rl_engine.runs import trust
from rl_engine.runs.dependencies import class_location
from rl_engine.runs.folder import read_description
from rl_engine.settings import check_config_class, with_suggestion
from rl_engine.user_code import absolute_spec, is_spec, load_object


class Entry(NamedTuple):
    path: str
    """The class, under `rl_engine`."""
    summary: str

    @property
    def in_env(self) -> bool:
        """Whether it is an algorithm for envs. Asking imports nothing."""
        return self.path.startswith("algorithms:")


METHODS = {
    "ppo": Entry("algorithms:PPO", "Train in an env with proximal policy optimisation."),
    "a2c": Entry("algorithms:A2C", "Train in an env with advantage actor-critic."),
    "reinforce": Entry("algorithms:REINFORCE", "Train in an env with the plain policy gradient."),
    "impala": Entry("algorithms:IMPALA", "Train in an env with IMPALA's V-trace update."),
    "dqn": Entry(
        "algorithms:DQN",
        "Train in an env of discrete actions with deep Q-learning and its extensions.",
    ),
    "ddpg": Entry(
        "algorithms:DDPG",
        "Train in an env of real actions with the deep deterministic policy gradient.",
    ),
    "td3": Entry("algorithms:TD3", "Train in an env of real actions with twin delayed DDPG."),
    "sac": Entry("algorithms:SAC", "Train in an env with soft actor-critic."),
    "bc": Entry("algorithms:BC", "Clone the actions in a dataset, or distil a teacher's policy."),
    "iql": Entry("algorithms:IQL", "Learn from a dataset's rewards with implicit Q-learning."),
    "cql": Entry("algorithms:CQL", "Learn from a dataset's rewards with conservative Q-learning."),
    "td3-bc": Entry(
        "algorithms:TD3BC",
        "Learn real actions from a dataset's rewards with TD3 and a cloning term.",
    ),
    "gail": Entry(
        "algorithms:GAIL",
        "Imitate recorded episodes in an env, with PPO on the rewards of a discriminator.",
    ),
    "dreamer": Entry(
        "algorithms:Dreamer",
        "Train in an env by learning a world model and imagining in it (DreamerV3).",
    ),
    "ippo": Entry(
        "algorithms:IPPO",
        "Train several agents with PPO, each with a critic of its own observations.",
    ),
    "mappo": Entry(
        "algorithms:MAPPO", "Train several agents with PPO and a critic that sees the global state."
    ),
    "mat": Entry(
        "algorithms:MAT",
        "Train a team with the multi-agent transformer, which picks its actions one by one.",
    ),
    "vdn": Entry(
        "algorithms:VDN",
        "Train a team of discrete actions with Q-values that add up to the team's.",
    ),
    "qmix": Entry(
        "algorithms:QMIX",
        "Train a team of discrete actions with Q-values that the global state mixes.",
    ),
    "self-play": Entry(
        "algorithms:SelfPlay",
        "Train for a two-sided game with PPO, against past policies or in a league.",
    ),
    "grpo": Entry(
        "llm.objectives:GRPO", "Fine-tune a language model with group relative policy optimisation."
    ),
    "llm-ppo": Entry(
        "llm.objectives:PPO",
        "Fine-tune a language model with proximal policy optimisation and a critic.",
    ),
    "dpo": Entry(
        "llm.objectives:DPO",
        "Fine-tune a language model on pairs of a chosen and a rejected completion.",
    ),
    "sft": Entry("llm.objectives:SFT", "Fine-tune a language model on given completions or chats."),
}

_importing: ContextVar[str | None] = ContextVar("importing", default=None)
_given: dict[
    tuple[str, str | None], type
] = {}  # the classes given to this process, by name and spec


@dataclass(frozen=True)
class Method:
    """An algorithm for envs or an objective for language models."""

    name: str
    cls: Any
    summary: str
    builtin: bool = True
    spec: str | None = None
    """For a user's class, `file.py:Class` or `module:Class`. None if it exists only in memory."""
    in_script: bool = False
    """Whether that file is the script that is running, which may not be safe to import."""

    @property
    def for_language_models(self) -> bool:
        return _derives(self.cls, "rl_engine.llm.")

    @property
    def description(self) -> dict[str, Any]:
        """The keys of `config.json` that name the method."""
        own = {"algorithm_class": self.spec, "algorithm_in_script": self.in_script}
        return {"algorithm": self.name, **({} if self.builtin else own)}

    def check_is_that_of(self, saved: Mapping[str, Any], action: str) -> None:
        """Raise unless the run with this `config.json` was trained with this method."""
        if saved.get("algorithm") != self.name or self.builtin == ("algorithm_class" in saved):
            raise UserError(f"cannot {action} a run of {saved.get('algorithm')} as {self.name}")


def find(method: Any) -> Method:
    """Return the method for one of our names, `file.py:Class`, `module:Class` or a class."""
    if importing := _importing.get():
        raise UserError(
            f"{importing} starts or loads a run when it is imported. Put that code under "
            '`if __name__ == "__main__":`'
        )
    if isinstance(method, Method):
        return method
    if isinstance(method, type):
        found = _of_class(method, *class_location(method))
        _given[found.name, found.spec] = method
        return found
    if isinstance(method, str) and method in METHODS:
        entry = METHODS[method]
        return Method(method, pkgutil.resolve_name(f"rl_engine.{entry.path}"), entry.summary)
    if isinstance(method, str) and is_spec(method):
        return _of_class(_import(method), absolute_spec(method))
    if not isinstance(method, str):
        raise UserError(f"algorithm must be a name or a class, got {type(method).__name__} object")
    if method.endswith(".py"):
        raise UserError(f"name the class in that file, as in {method}:MyAlgorithm")
    raise UserError(
        f"unknown algorithm {with_suggestion(method, METHODS)}. Give one of {', '.join(METHODS)}, "
        "or your own class as file.py:Class"
    )


def of_run(run: Path, given: Any = None) -> Method:
    """Return the method of a saved run. `given` says where a user's class is now."""
    saved = read_description(run)
    name = str(saved.get("algorithm"))
    if given is not None:
        method = find(given)
        method.check_is_that_of(saved, "open")
        return method
    if "algorithm_class" not in saved:
        if name not in METHODS:
            raise UserError(
                f"{run} is a run of {name!r}; this rl-engine has only {', '.join(METHODS)}"
            )
        return find(name)
    spec, in_script = saved["algorithm_class"], bool(saved.get("algorithm_in_script"))
    if not isinstance(spec, str | None):
        raise UserError(f"{run / 'config.json'} lacks a valid algorithm_class")
    if cls := _in_memory(name, spec):
        return _of_class(cls, spec, in_script)
    if spec is None:
        raise UserError(
            f"this run's class {name} lived only in the memory of the program that started it. "
            f"Define it in a file and run `rl-engine resume {run} --algorithm file.py:{name}`, or "
            "give the class to rl_engine.train(..., resume=True) or rl_engine.load(algorithm=...)"
        )
    trust.check(saved, run, "algorithm")
    file = Path(spec.rpartition(":")[0])
    if file.suffix == ".py" and not file.is_file():
        raise UserError(
            f"this run's class {name} was in {file}, which is gone. If it has moved, run "
            f"`rl-engine resume {run} --algorithm file.py:{name}`"
        )
    if in_script and not re.search(rb"(?m)^if\b.*\b__name__\b", file.read_bytes()):
        raise UserError(
            f"this run's class {name} is in the script {file}, and importing that would run it "
            'again. Put the code that trains under `if __name__ == "__main__":`'
        )
    method = _of_class(_import(spec), spec, in_script)
    method.check_is_that_of(saved, "open")
    return method


def _import(spec: str) -> Any:
    token = _importing.set(spec.rpartition(":")[0])
    try:
        return load_object(spec, "algorithm")
    finally:
        _importing.reset(token)


def _of_class(cls: Any, spec: str | None, in_script: bool = False) -> Method:
    name = getattr(cls, "__name__", repr(cls))
    if not _derives(cls, "rl_engine.algorithms.", "rl_engine.llm."):
        raise UserError(f"{name} must be a subclass of rl_engine.Algorithm or rl_engine.Objective")
    if cls.__module__.startswith("rl_engine."):
        if cls.__module__.startswith("rl_engine.llm."):
            cls = getattr(cls, "objective", cls)  # A built-in trainer stands for its objective.
        for key, entry in METHODS.items():
            package, _, own = f"rl_engine.{entry.path}".partition(":")
            if own == cls.__name__ and cls.__module__.startswith(package):
                return Method(key, cls, entry.summary)
    if config := getattr(cls, "Config", None):
        check_config_class(config)
    summary = inspect.cleandoc(cls.__doc__ or f"Train with {name}.").partition("\n\n")[0]
    return Method(name, cls, summary, False, spec, in_script)


def _derives(cls: Any, *packages: str) -> bool:
    """Return whether `cls` can be trained and has a base in these packages. It imports neither."""
    return isinstance(cls, type) and any(
        base.__module__.startswith(packages)
        and base.__name__ in ("Algorithm", "Objective", "Trainer")
        for base in cls.__mro__
    )


def _in_memory(name: str, spec: str | None) -> type | None:
    """Return a run's class if this process has been given it, or is the script that defines it."""
    main = sys.modules["__main__"]
    own = os.path.abspath(getattr(main, "__file__", ""))
    defined = getattr(main, name, None) if spec in (None, f"{own}:{name}") else None
    return defined if isinstance(defined, type) else _given.get((name, spec))

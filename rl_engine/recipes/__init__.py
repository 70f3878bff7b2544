"""A recipe assembles a run from names and paths. Each is an object that fits `Recipe`."""

from collections.abc import Callable, Collection, Mapping
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from rl_engine.errors import UserError
from rl_engine.runs import read_config

ALGORITHMS = {
    "ppo": "Train in an env with proximal policy optimisation.",
    "a2c": "Train in an env with advantage actor-critic.",
    "reinforce": "Train in an env with the plain policy gradient.",
    "impala": "Train in an env with IMPALA's V-trace update.",
    "dqn": "Train in an env of discrete actions with deep Q-learning and its extensions.",
    "ddpg": "Train in an env of real actions with the deep deterministic policy gradient.",
    "td3": "Train in an env of real actions with twin delayed DDPG.",
    "sac": "Train in an env with soft actor-critic.",
    "bc": "Clone the actions in a dataset, or distil a teacher's policy.",
    "iql": "Learn from a dataset's rewards with implicit Q-learning.",
    "cql": "Learn from a dataset's rewards with conservative Q-learning.",
    "td3-bc": "Learn real actions from a dataset's rewards with TD3 and a cloning term.",
    "gail": "Imitate recorded episodes in an env, with PPO on the rewards of a discriminator.",
    "dreamer": "Train in an env by learning a world model and imagining in it (DreamerV3).",
    "ippo": "Train several agents with PPO, each with a critic of its own observations.",
    "mappo": "Train several agents with PPO and a critic that sees the global state.",
    "mat": "Train a team with the multi-agent transformer, which picks its actions one by one.",
    "vdn": "Train a team of discrete actions with Q-values that add up to the team's.",
    "qmix": "Train a team of discrete actions with Q-values that the global state mixes.",
    "self-play": "Train for a two-sided game with PPO, against past policies or in a league.",
    "grpo": "Fine-tune a language model with group relative policy optimisation.",
    "llm-ppo": "Fine-tune a language model with proximal policy optimisation and a critic.",
    "dpo": "Fine-tune a language model on pairs of a chosen and a rejected completion.",
    "sft": "Fine-tune a language model on given completions or chats.",
}
# The algorithms for envs, by the name of their class in `rl_engine.algorithms`. Those of a family
# have the same further settings in `_setup.py`, and one module in `_jobs`.
FAMILIES = {
    "on_policy": {"ppo": "PPO", "a2c": "A2C", "reinforce": "REINFORCE", "impala": "IMPALA"},
    "off_policy": {"dqn": "DQN", "ddpg": "DDPG", "td3": "TD3", "sac": "SAC"},
    "cloning": {"bc": "BC"},
    "offline": {"iql": "IQL", "cql": "CQL", "td3-bc": "TD3BC"},
    "adversarial": {"gail": "GAIL"},
    "dreamer": {"dreamer": "Dreamer"},
    "agents": {"ippo": "IPPO", "mappo": "MAPPO", "mat": "MAT"},
    "mixing": {"vdn": "VDN", "qmix": "QMIX"},
    "self_play": {"self-play": "SelfPlay"},
}
MULTI_AGENT = {"self_play", "agents", "mixing"}  # the families whose envs are PettingZoo's
FROM_DATA = {name for x in ("cloning", "offline", "adversarial") for name in FAMILIES[x]}
IN_ENVS = {name: kind for members in FAMILIES.values() for name, kind in members.items()}


class Report(NamedTuple):
    """An evaluation: of which weights, on what, and a few fields of each sample."""

    step: int
    data: str
    metrics: dict[str, float]
    samples: list[dict[str, Any]]
    details: Mapping[str, Any] | None = None
    """Whatever else there is to tell, as JSON values."""
    text: str = ""
    """The same, to read."""


class Recipe(Protocol):
    """Importing a recipe loads no torch. `train` and `resume` return the exit code."""

    Inputs: type
    """A dataclass of what the run reads and where it writes."""
    sections: Mapping[str, type]
    """Dataclasses of its settings, each with a default, by the title that `--help` gives them."""
    changeable: Collection[str]
    """The inputs and settings that `resume` takes."""
    evaluate: Callable[..., Report]
    """Takes the run's folder and, by keyword, the flags of `rl-engine eval` that apply to it."""

    def configure(self, inputs: Any, given: Mapping[str, Any]) -> Any:
        """The checked settings, from those that the user gave."""
        ...

    def train(self, inputs: Any, config: Any) -> int: ...

    def resume(self, run: Path, given: Mapping[str, Any]) -> int:
        """`given` holds the inputs and settings that the user names anew."""
        ...

    def export(self, run: Path, out: Path, *, best: bool, step: int | None) -> str:
        """Returns what to tell the user."""
        ...


def load(algorithm: str) -> Recipe:
    if algorithm in FROM_DATA:
        return import_module(f"{__name__}._data_recipe").DataRecipe(algorithm)
    if algorithm in IN_ENVS:
        return import_module(f"{__name__}._env_recipe").EnvRecipe(algorithm)
    return import_module(f"{__name__}._llm_recipe").LLMRecipe(algorithm)


def of_run(run: Path) -> Recipe:
    """The recipe that a run was made with."""
    algorithm = str(read_config(run).get("algorithm"))
    if algorithm not in ALGORITHMS:
        raise UserError(
            f"{run} is a run of {algorithm!r}; this rl-engine has only {', '.join(ALGORITHMS)}"
        )
    return load(algorithm)

"""Load the tools and the environment of a run."""

from collections.abc import Iterable, Mapping
from typing import Any

from rl_engine import user_code
from rl_engine.errors import UserError
from rl_engine.llm.turns.environment import Environment
from rl_engine.llm.turns.tools import Tool


class Interaction:
    """The tools and the environment that answer the model between its turns.

    Attributes:
        tools: by name; the user's functions, then the environment's methods.
        tool_specs: what loads each function from any working directory, or None for a callable.
    """

    def __init__(self, functions: list[Any], environment: Any) -> None:
        self.environment = None if environment is None else Environment(environment)
        self.tool_specs = [_spec(function) for function in functions]
        self._environment_spec = _spec(environment)
        tools = [
            Tool(user_code.load_object(item, "tool") if isinstance(item, str) else item)
            for item in functions
        ]
        self.tools: dict[str, Tool] = {}
        for tool in tools + (self.environment.tools if self.environment else []):
            if self.tools.setdefault(tool.name, tool) is not tool:
                raise UserError(f"two tools are named {tool.name!r}; the model could call only one")

    @property
    def schemas(self) -> list[dict[str, Any]] | None:
        """The tools as a chat template takes them."""
        return [tool.schema for tool in self.tools.values()] or None

    @property
    def environment_description(self) -> dict[str, str | None] | None:
        """The environment's name and spec, for `config.json`."""
        if self.environment is None:
            return None
        return {"name": self.environment.name, "spec": self._environment_spec}

    @property
    def gives_rewards(self) -> bool:
        """Whether the environment gives rewards of its own."""
        return self.environment is not None and (self.environment.steps or self.environment.scores)

    @property
    def reward_columns(self) -> list[str]:
        """What reward functions may ask for besides the data's columns."""
        return [] if self.environment is None else ["environments"]


def load(tools: Any, environment: Any) -> Interaction | None:
    """Load tools and an environment from callables or specs. Return None if there are none."""
    if tools is None or isinstance(tools, str) or callable(tools):
        tools = [] if tools is None else [tools]
    if isinstance(tools, Mapping) or not isinstance(tools, Iterable):
        raise UserError(f"tools must be a list of functions; got {tools!r:.80}")
    functions = list(tools)
    return Interaction(functions, environment) if functions or environment is not None else None


def _spec(given: Any) -> str | None:
    return user_code.absolute_spec(given) if isinstance(given, str) else None

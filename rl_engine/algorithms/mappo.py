"""PPO for several agents: with critics that see what their agent does (de Witt et al., 2020), or
the global state too (Yu et al., 2022)."""

import math
import statistics
from collections.abc import Mapping
from typing import Any, Generic, TypeVar

import torch

from rl_engine import nn
from rl_engine._nested import Nested
from rl_engine.algorithms._crew_learner import CrewLearner
from rl_engine.algorithms._crews import Crew, CrewActors, Inputs, by_team, crews_of
from rl_engine.algorithms._rollouts import Batch
from rl_engine.algorithms.multi_agent_config import IPPOConfig, MAPPOConfig
from rl_engine.envs import AgentSpaces, Step
from rl_engine.errors import UserError
from rl_engine.nn._custom import ModuleSource
from rl_engine.nn.devices import act_on, batch_on
from rl_engine.runs.seeds import derive_seed

Config = TypeVar("Config", IPPOConfig, MAPPOConfig)

_NEEDED = ("observations", "next_observations", "actions", "decisions", "rewards")
_FLAGS = ("terminated", "truncated", "starts", "valid", "acting")
_COUNTS = ("samples", "gradient_steps")


class _TeamPPO(Generic[Config]):
    """`horizon` is the number of env steps over which the learning rate's schedule runs."""

    _config_type: type[Config]
    uses_global_state: bool

    def __init__(
        self,
        spaces: AgentSpaces,
        config: Config | None = None,
        *,
        horizon: int | None = None,
        seed: int = 0,
        device: torch.device | str = "cpu",
        module: ModuleSource | None = None,
    ) -> None:
        config = self._config_type() if config is None else config
        self.config: Config = config
        if not isinstance(spaces, AgentSpaces):
            raise UserError(
                f"spaces must be the `spaces` of a multi-agent env; got {spaces!r:.200}"
            )
        if not isinstance(config, self._config_type):
            raise UserError(f"config must be a {self._config_type.__name__}; got {config!r}")
        if horizon is None and config.schedule != "constant":
            raise UserError(f"the {config.schedule} schedule needs a horizon, in env steps")
        if self.uses_global_state and spaces.state_space is None:
            raise UserError("MAPPO's critic needs a global state, and global_state is none")
        self.device: torch.device = torch.device(device)
        self._spaces: AgentSpaces = spaces
        crews, inputs, policies = _policies(spaces, config, seed, module)
        self._crews: list[Crew] = crews
        self.actor = CrewActors(self._crews, inputs, [policy.actor for policy in policies])
        state = spaces.state_space if self.uses_global_state else None
        self._learners = []
        for i, crew in enumerate(self._crews):
            observed = spaces.observation_space[crew.team]
            both = inputs[i], Inputs(observed, crew.size, ids=config.agent_ids, state=state)
            own = derive_seed(seed, f"crew {i}")
            learner = CrewLearner(crew, policies[i], both, config, seed=own, device=self.device)
            self._learners.append(learner)
        self._horizon, self._env_steps = horizon or 1, 0

    @classmethod
    def _blank_actor(
        cls, spaces: AgentSpaces, config: Config, module: ModuleSource | None = None
    ) -> CrewActors:
        """Networks that `actor.state_dict()` can be loaded into."""
        crews, inputs, policies = _policies(spaces, config, 0, module)
        return CrewActors(crews, inputs, [policy.actor for policy in policies])

    def act(self, step: Step) -> dict[str, Nested]:
        """For a `Collector`: the actions, and under "decisions" what `update` needs with them."""
        return act_on(self.device, self._decide, step)

    def _decide(self, step: Step) -> dict[str, Nested]:
        decisions = [learner.act(step) for learner in self._learners]
        actions = by_team(self._crews, [decision.pop("actions") for decision in decisions])
        named = {crew.name: x for crew, x in zip(self._crews, decisions, strict=True)}
        return {"actions": actions, "decisions": named}

    def update(self, batch: Batch) -> dict[str, float]:
        """Learns from a `Collector`'s batch. The metrics are means over the networks and their
        gradient steps, except the two counts. `samples` is of the actions in the loss."""
        self._check(batch)
        c, batch = self.config, batch_on(self.device, batch)
        decay = nn.Schedule(
            peak=1.0, horizon=self._horizon, decay=c.schedule, final_fraction=c.final_lr_fraction
        )
        share = decay(self._env_steps + 1)
        rates = c.lr * share, (c.lr if c.critic_lr is None else c.critic_lr) * share
        self._env_steps += batch["rewards"][..., 0].numel()
        found: dict[str, list[float]] = {}
        for crew, learner in zip(self._crews, self._learners, strict=True):
            for name, value in learner.update(batch, *rates).items():
                if not math.isfinite(value):
                    raise nn.NonFiniteGradientError(
                        f"the loss of {crew.name!r} or its gradient is not finite after "
                        f"{self._env_steps} env steps, and such a step is not applied. Lower the "
                        "learning rate, or normalise the observations and rewards"
                    )
                found.setdefault(name, []).append(value)
        return {k: sum(x) if k in _COUNTS else statistics.fmean(x) for k, x in found.items()}

    def state_dict(self) -> dict[str, Any]:
        crews = [learner.state_dict() for learner in self._learners]
        return {"crews": crews, "env_steps": self._env_steps}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if len(state["crews"]) != len(self._learners):
            raise UserError(
                f"the saved state has {len(state['crews'])} policies, not {len(self._learners)}"
            )
        for learner, saved in zip(self._learners, state["crews"], strict=True):
            learner.load_state_dict(saved)
        self._env_steps = state["env_steps"]

    def _check(self, batch: Batch) -> None:
        states: tuple[str, ...] = (
            ("global_states", "next_global_states") if self.uses_global_state else ()
        )
        if missing := [key for key in (*_NEEDED, *_FLAGS, *states) if key not in batch]:
            raise UserError(f"the batch lacks {', '.join(missing)}")
        for team, agents in self._spaces.teams.items():
            if team not in batch["observations"]:
                raise UserError(f"the batch has no observations for {', '.join(agents)}")
        shape, count = batch["rewards"].shape, len(self._spaces.agents)
        if len(shape) != 3 or shape[2] != count or 0 in shape:
            raise UserError(f"rewards must be [T, B, {count}]; got {list(shape)}")


class IPPO(_TeamPPO[IPPOConfig]):
    """Independent PPO: an agent's critic sees only what the agent observes."""

    _config_type = IPPOConfig
    uses_global_state = False


class MAPPO(_TeamPPO[MAPPOConfig]):
    """Multi-agent PPO: an agent's critic also sees the global state, which acting never needs."""

    _config_type = MAPPOConfig
    uses_global_state = True


def _policies(
    spaces: AgentSpaces, config: IPPOConfig | MAPPOConfig, seed: int, module: Any
) -> tuple[list[Crew], list[Inputs], list[nn.ActorCritic]]:
    crews = crews_of(spaces, shared=config.share_parameters)
    # A module of the user's is written for the env's own observations.
    ids = config.agent_ids and module is None and config.module is None
    inputs = [Inputs(spaces.observation_space[x.team], x.size, ids=ids) for x in crews]
    policies = []
    for i, (crew, seen) in enumerate(zip(crews, inputs, strict=True)):
        options: Any = {
            "seed": derive_seed(seed, f"weights {i}"),
            "module": module,
            "with_critic": False,
        }
        try:
            policies.append(
                nn.ActorCritic(seen.space, spaces.action_space[crew.team], config, **options)
            )
        except UserError as error:
            first = spaces.agents[crew.columns.start]
            raise UserError(f"for agent {first!r}: {error}") from error
    return crews, inputs, policies

"""PPO for several agents: with critics that see what their agent does (de Witt et al., 2020), or
the global state too (Yu et al., 2022)."""

import itertools
import math
import statistics
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Generic, Literal, TypeVar

import torch
from gymnasium.spaces import Discrete
from torch import Tensor

from rl_engine import nn, ops
from rl_engine.algorithms.actor_critic import ActorCriticConfig
from rl_engine.algorithms.agent_groups import (
    AgentGroup,
    GroupActors,
    GroupInputs,
    agent_groups,
    by_team,
)
from rl_engine.algorithms.gradient_step import GradientStep
from rl_engine.algorithms.rollouts import Batch, Rows, estimate_values, flat, minibatches, take
from rl_engine.envs import AgentSpaces, Step
from rl_engine.errors import UserError
from rl_engine.nested import Nested, apply
from rl_engine.nn.devices import ActInputs, act_on, batch_on
from rl_engine.nn.sampler import ActionSampler
from rl_engine.nn.user_module import ModuleSource
from rl_engine.nn.values import ValueNorm
from rl_engine.runs.seeds import derive_seed, restore_generator
from rl_engine.settings import ChangeIsReported, MayMove


@dataclass(frozen=True, kw_only=True)
class _TeamPPOConfig(ActorCriticConfig):
    critic: Literal["auto", "separate"] = "auto"
    """The critic always has a network and an optimiser of its own."""
    module: MayMove[str | None] = None
    """file.py:factory, which makes your own encoder for each actor."""
    lr: ChangeIsReported[float] = 7e-4
    """Adam's learning rate."""
    entropy_coef: float = 0.01
    """The weight of the entropy bonus."""
    normalize_advantages: bool = True
    """Standardise the advantages of each minibatch."""
    share_parameters: bool = True
    """The agents of a team have one actor and one critic, where otherwise each has its own."""
    agent_ids: bool = True
    """A shared network is told which agent it serves, so that they can take different roles."""
    normalize_values: bool = True
    """The critic learns returns that are standardised by their running mean and variance."""
    critic_lr: ChangeIsReported[float | None] = None
    """The critic's learning rate, if it is not lr."""
    minibatch_size: int = 256
    """Steps of single agents in each gradient step."""
    epochs: int = 5
    """Passes over each rollout."""
    gae_lambda: float = 0.95
    """GAE's lambda."""
    clip: float | None = 0.2
    """A policy gains nothing by moving a probability ratio further than this from 1."""
    dual_clip: float | None = None
    """The largest ratio that a negative advantage is multiplied by."""
    value_clip: float | None = None
    """The critic gains nothing by moving further than this, after any value normalisation."""
    target_kl: float | None = None
    """End a policy's update when a minibatch's divergence exceeds 1.5 times this."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._at_least(1, "minibatch_size", "epochs")
        self._at_least(0, "critic_lr")
        self._above(0, "clip", "value_clip", "target_kl")
        self._above(1, "dual_clip")
        self._fraction("gae_lambda")


@dataclass(frozen=True, kw_only=True)
class IPPOConfig(_TeamPPOConfig):
    """IPPO's settings."""


@dataclass(frozen=True, kw_only=True)
class MAPPOConfig(_TeamPPOConfig):
    """MAPPO's settings."""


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
        self._crews: list[AgentGroup] = crews
        self.actor = GroupActors(self._crews, inputs, [policy.actor for policy in policies])
        state = spaces.state_space if self.uses_global_state else None
        self._learners = []
        for i, crew in enumerate(self._crews):
            observed = spaces.observation_space[crew.team]
            both = inputs[i], GroupInputs(observed, crew.size, ids=config.agent_ids, state=state)
            own = derive_seed(seed, f"crew {i}")
            learner = CrewLearner(crew, policies[i], both, config, seed=own, device=self.device)
            self._learners.append(learner)
        self._horizon, self._env_steps = horizon or 1, 0

    @classmethod
    def blank_actor(
        cls, spaces: AgentSpaces, config: Config, module: ModuleSource | None = None
    ) -> GroupActors:
        """Networks that `actor.state_dict()` can be loaded into."""
        crews, inputs, policies = _policies(spaces, config, 0, module)
        return GroupActors(crews, inputs, [policy.actor for policy in policies])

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
) -> tuple[list[AgentGroup], list[GroupInputs], list[nn.ActorCritic]]:
    crews = agent_groups(spaces, shared=config.share_parameters)
    # A module of the user's is written for the env's own observations.
    ids = config.agent_ids and module is None and config.module is None
    inputs = [GroupInputs(spaces.observation_space[x.team], x.size, ids=ids) for x in crews]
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


_CRITIC_SETTINGS = (
    *("hidden_sizes", "activation", "recurrent", "memory_size", "orthogonal_init"),
    *("entities", "entity_masks", "entity_size", "entity_heads", "entity_layers"),
)


class CrewLearner:
    """`policy` has no critic. The two have an optimiser each, so neither's gradient clips the
    other's."""

    def __init__(
        self,
        crew: AgentGroup,
        policy: nn.ActorCritic,
        inputs: tuple[GroupInputs, GroupInputs],
        config: IPPOConfig | MAPPOConfig,
        *,
        seed: int,
        device: torch.device,
    ) -> None:
        self._crew, self._config, (self._seen, self._valued) = crew, config, inputs
        self._remembers = config.recurrent != "none"
        # An actor-critic with one action has no policy to learn, and runs on the same fused step.
        shape = nn.NetworkConfig(
            critic="shared", **{name: getattr(config, name) for name in _CRITIC_SETTINGS}
        )
        critic_seed = derive_seed(seed, "critic")
        self.critic = nn.ActorCritic(self._valued.space, Discrete(1), shape, seed=critic_seed)
        self.policy, self.value_norm = policy, ValueNorm()
        modules = {"policy": policy, "critic": self.critic, "value_norm": self.value_norm}
        self._modules = torch.nn.ModuleDict(modules).to(device)
        acting, self._shuffling = (
            torch.Generator(device).manual_seed(derive_seed(seed, use))
            for use in ("actions", "minibatches")
        )
        self._sampler = ActionSampler(policy, acting)
        self._critic_state: Tensor | None = None
        self._optimizers: list[nn.Optimizer] = []
        self._improve = self._descent(policy, config.normalize_advantages, config.entropy_coef)
        self._fit = self._descent(self.critic, False, 0.0)

    def act(self, step: Step) -> dict[str, Nested]:
        """What `ActionSampler` gives, as `[B, size, ...]`."""
        crew, masks = self._crew, step.action_masks
        starts = crew.rows(step.starts)
        seen = self._seen(crew.rows(step.observations), starts)
        decision = self._sampler(ActInputs(seen, starts, masks and crew.rows(masks)))
        if self._remembers:
            before, after = decision["states"]["actor"], self._sampler._states["actor"]
            after.copy_(after.where(crew.rows(step.acting)[:, None], before))
            decision = decision | {"states": before}
        return crew.agents(decision)

    def update(self, batch: Batch, lr: float, critic_lr: float) -> dict[str, float]:
        c, crew = self._config, self._crew
        names = ("rewards", "terminated", "truncated", "valid", "starts", "acting")
        own = {name: crew.rows(batch[name], 1) for name in names}
        if not (valid := own["valid"]).any():
            return {}
        observations = crew.rows(batch["observations"], 1)
        following = crew.rows(batch["next_observations"], 1)
        own["observations"] = self._valued(observations, valid, batch.get("global_states"))
        own["next_observations"] = self._valued(following, valid, batch.get("next_global_states"))
        if self._remembers:
            own["states"] = {"actor": self._critic_states(own["observations"], own["starts"])}
        values, next_values = map(self.value_norm.denormalize, estimate_values(self.critic, own))
        ends = {"terminated": own["terminated"], "truncated": own["truncated"], "mask": valid}
        advantages, returns = ops.gae(
            own["rewards"],
            values,
            dim=0,
            gamma=c.gamma,
            lam=c.gae_lambda,
            next_values=next_values,
            **ends,
        )
        acted = own["acting"] & valid
        metrics = self._learn_policy(batch, self._seen(observations, valid), advantages, acted, lr)
        metrics |= self._learn_values(own, values, returns, critic_lr)
        metrics["loss"] = metrics.get("loss", 0.0) + c.value_coef * metrics["value_loss"]
        if int(valid.sum()) > 1 and (spread := float(returns[valid].var())) > 0:
            metrics["explained_variance"] = 1 - float(advantages[valid].var()) / spread
        return metrics | {"samples": int(acted.sum())}

    def state_dict(self) -> dict[str, Any]:
        return {
            "modules": self._modules.state_dict(),
            "optimizers": [optimizer.state_dict() for optimizer in self._optimizers],
            "act": self._sampler.state_dict(),
            "shuffling": self._shuffling.get_state(),
            "critic_state": self._critic_state,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._modules.load_state_dict(state["modules"])
        for optimizer, saved in zip(self._optimizers, state["optimizers"], strict=True):
            # It takes tensors over, and these may be another algorithm's own.
            optimizer.load_state_dict({**saved, "moments": apply(torch.clone, saved["moments"])})
        self._sampler.load_state_dict(state["act"])
        restore_generator(self._shuffling, state["shuffling"])
        carried = state["critic_state"]
        self._critic_state = None if carried is None else carried.to(self._shuffling.device)

    def _learn_policy(
        self, batch: Batch, seen: Nested, advantages: Tensor, acted: Tensor, lr: float
    ) -> dict[str, float]:
        c, crew, head = self._config, self._crew, self.policy.actor.head
        if not acted.any():
            return {}
        kept = {k: x.flatten(1, 2) for k, x in batch["decisions"][crew.name].items()}
        rows = {"observations": seen, "advantages": advantages, "old_logprobs": kept["logprobs"]}
        if self._remembers:
            # A memory is 0 exactly when it has been cleared since the agent last acted.
            rows |= {"states": {"actor": kept["states"]}, "starts": (kept["states"] == 0).all(2)}
        rows = flat(rows)
        if "draws" in kept:
            rows["draws"] = flat(kept["draws"])
        else:
            rows["draws"] = head.draws(crew.rows(batch["actions"], 1))
        if (masks := crew.rows(batch.get("action_masks", {}), 1)) is not None:
            rows["allowed"] = head.allowed(flat(masks))
        self._improve.begin(lr)
        steps = 0
        for minibatch in self._epochs(rows, acted):
            stats = self._improve.evaluate(minibatch, clip=c.clip, dual_clip=c.dual_clip)
            if c.target_kl and stats["approx_kl"] > 1.5 * c.target_kl:
                break
            self._improve.step()
            steps += 1
        return self._improve.report() | {"gradient_steps": steps}

    def _learn_values(
        self, own: Batch, values: Tensor, returns: Tensor, lr: float
    ) -> dict[str, float]:
        c, norm = self._config, self.value_norm
        rows = {"observations": own["observations"]}
        if c.value_clip:  # The critic's own outputs, so by the statistics that they were read with.
            rows["old_values"] = norm.normalize(values)
        if c.normalize_values:
            norm.update(returns, own["valid"])
        rows["returns"] = norm.normalize(returns)
        if self._remembers:
            rows |= {"states": own["states"], "starts": own["starts"]}
        nothing = torch.zeros(returns.numel(), 1, dtype=torch.float32, device=returns.device)
        rows = flat(rows) | {"advantages": nothing[:, 0], "draws": nothing}
        self._fit.begin(lr)
        for minibatch in self._epochs(rows, own["valid"]):
            self._fit.evaluate(minibatch, value_clip=c.value_clip)
            self._fit.step()
        report = self._fit.report()
        return {"value_loss": report["value_loss"], "critic_grad_norm": report["grad_norm"]}

    def _epochs(self, rows: Rows, counted: Tensor) -> Iterator[Rows]:
        """Minibatches of the rows that the `[T, N]` bool marks."""
        c, shape, whole = self._config, counted.shape, bool(counted.all())
        if not whole and self._remembers:
            # Each agent's own steps move up to form an unbroken sequence, and the rest is masked.
            order = (~counted).byte().argsort(dim=0, stable=True)[: int(counted.sum(0).max())]
            index = order * shape[1] + torch.arange(shape[1], device=order.device)
            rows, shape = take(rows | {"mask": counted.flatten()}, index.flatten()), index.shape
        elif not whole:
            index = counted.flatten().nonzero()
            rows, shape = take(rows, index.flatten()), index.shape
        passes = (
            minibatches(rows, shape, c.minibatch_size, c.sequence_length, self._shuffling)
            for _ in range(c.epochs)
        )
        return itertools.chain.from_iterable(passes)

    @torch.no_grad()
    def _critic_states(self, seen: Nested, starts: Tensor) -> Tensor:
        """The critic's memory before each step, `[T, N, S]`. Acting never needs it."""
        tower, state, states = self.critic.actor.tower, self._critic_state, []
        if state is None or len(state) != starts.shape[1]:
            state = tower.initial_state(starts.shape[1])
        for t, fresh in enumerate(starts):
            states.append(state.masked_fill(fresh[:, None], 0.0))  # type: ignore[union-attr]
            state = tower(apply(lambda x: x[t], seen), states[-1])[1]  # noqa: B023 (used at once)
        self._critic_state = state
        return torch.stack(states)

    def _descent(
        self, network: nn.ActorCritic, normalize: bool, entropy_coef: float
    ) -> GradientStep:
        c = self._config
        optimizer = nn.Optimizer(
            network.named_parameters(),
            nn.Schedule(peak=c.lr, horizon=1),  # Each update gives its own rate.
            eps=c.adam_eps,
            max_grad_norm=c.max_grad_norm,
        )
        self._optimizers.append(optimizer)
        options = {
            "normalize_advantages": normalize,
            "value_coef": c.value_coef,
            "entropy_coef": entropy_coef,
        }
        return GradientStep(network, optimizer, options, compiled=c.compile)

"""PPO for several agents: IPPO (de Witt et al., 2020) and MAPPO (Yu et al., 2022).

They differ only in that MAPPO's critics also see the global state. Each holds a `GroupLearner` for
every group of agents that share a network.
"""

import statistics
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, Literal

import torch
from gymnasium import Space
from gymnasium.spaces import Discrete
from torch import Tensor

from rl_engine import nn
from rl_engine.algorithms.actor_critic import ActorCriticConfig, loss_options
from rl_engine.algorithms.agent_groups import (
    AgentGroup,
    GroupActors,
    GroupInputs,
    agent_groups,
    by_team,
    team_spaces,
)
from rl_engine.algorithms.algorithm import Algorithm, Batch, all_finite, diverged, require_keys
from rl_engine.algorithms.gradient_step import GradientStep
from rl_engine.algorithms.ppo import ppo_epochs
from rl_engine.algorithms.rollouts import (
    Rows,
    estimate_values,
    explained_variance,
    flat,
    gae,
    minibatches,
    take,
)
from rl_engine.algorithms.stored import Stored
from rl_engine.envs import AgentSpaces, Step
from rl_engine.errors import UserError
from rl_engine.loops import OnPolicy
from rl_engine.nested import Nested, apply
from rl_engine.nn.devices import ActInputs, act_on, batch_on
from rl_engine.nn.sampler import ActionSampler
from rl_engine.nn.user_module import ModuleSource
from rl_engine.nn.values import ValueNorm
from rl_engine.runs.seeds import derive_seed
from rl_engine.settings import ChangeIsReported, MayMove

_KEYS = ("observations", "next_observations", "actions", "decisions", "rewards")
_FLAGS = ("terminated", "truncated", "starts", "valid", "acting")
_TOTALS = ("samples", "gradient_steps")
_CRITIC_SETTINGS = (
    "hidden_sizes",
    "activation",
    "recurrent",
    "memory_size",
    "orthogonal_init",
    "entities",
    "entity_masks",
    "entity_size",
    "entity_heads",
    "entity_layers",
)


@dataclass(frozen=True, kw_only=True)
class MultiAgentPPOConfig(ActorCriticConfig):
    """The settings that IPPO and MAPPO share."""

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
    """Give the agents of a team one actor and one critic. Otherwise each agent has its own."""
    agent_ids: bool = True
    """Tell a shared network which agent it serves, so that agents can take different roles."""
    normalize_values: bool = True
    """The critic learns returns that are standardised by their running mean and variance."""
    critic_lr: ChangeIsReported[float | None] = None
    """The critic's learning rate, if it differs from --lr."""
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
class IPPOConfig(MultiAgentPPOConfig):
    """IPPO's settings."""


@dataclass(frozen=True, kw_only=True)
class MAPPOConfig(MultiAgentPPOConfig):
    """MAPPO's settings."""


class IPPO(Algorithm):
    """Independent PPO: each agent's critic sees only what the agent observes.

    `spaces` is a multi-agent env's. The learning rate's schedule runs over `horizon` env steps.
    """

    Config = IPPOConfig
    loop = OnPolicy
    multi_agent = True
    uses_global_state = False
    config: IPPOConfig
    not_saved = ("spaces", "actor")  # The learners save the actor's weights.
    _stored: ClassVar = {"crews": "_learners", "env_steps": "_env_steps"}

    def __init__(
        self,
        spaces: AgentSpaces,
        config: IPPOConfig | None = None,
        *,
        horizon: int | None = None,
        seed: int = 0,
        device: torch.device | str = "cpu",
        module: ModuleSource | None = None,
    ) -> None:
        self.spaces = spaces
        super().__init__(
            *team_spaces(spaces), config, horizon=horizon, seed=seed, device=device, module=module
        )

    def build(self) -> None:
        self._learners = _make_learners(self, state_space=None)
        self.actor = _actors(self._learners)
        self._env_steps = 0

    def act(self, step: Step) -> dict[str, Nested]:
        """Return the actions, and under "decisions" what `update` needs with them."""
        return act_on(self.device, partial(_act, self._learners), step)

    def update(self, batch: Batch) -> dict[str, float]:
        """Learn from a `Collector`'s batch.

        The metrics are means over the networks and their gradient steps, except `gradient_steps`
        and `samples`, the number of actions in the loss, which are totals.
        """
        _check_batch(batch, self.spaces)
        return _update(self, batch)


class MAPPO(Algorithm):
    """Multi-agent PPO: each agent's critic also sees the global state, which acting never needs.

    `spaces` is a multi-agent env's. The learning rate's schedule runs over `horizon` env steps.
    """

    Config = MAPPOConfig
    loop = OnPolicy
    multi_agent = True
    uses_global_state = True
    config: MAPPOConfig
    not_saved = ("spaces", "actor")  # The learners save the actor's weights.
    _stored: ClassVar = {"crews": "_learners", "env_steps": "_env_steps"}

    def __init__(
        self,
        spaces: AgentSpaces,
        config: MAPPOConfig | None = None,
        *,
        horizon: int | None = None,
        seed: int = 0,
        device: torch.device | str = "cpu",
        module: ModuleSource | None = None,
    ) -> None:
        self.spaces = spaces
        super().__init__(
            *team_spaces(spaces), config, horizon=horizon, seed=seed, device=device, module=module
        )

    def build(self) -> None:
        if self.spaces.state_space is None:
            raise UserError("MAPPO's critic needs a global state, but --global-state is none")
        self._learners = _make_learners(self, state_space=self.spaces.state_space)
        self.actor = _actors(self._learners)
        self._env_steps = 0

    def act(self, step: Step) -> dict[str, Nested]:
        """Return the actions, and under "decisions" what `update` needs with them."""
        return act_on(self.device, partial(_act, self._learners), step)

    def update(self, batch: Batch) -> dict[str, float]:
        """Learn from a `Collector`'s batch.

        The metrics are means over the networks and their gradient steps, except `gradient_steps`
        and `samples`, the number of actions in the loss, which are totals.
        """
        _check_batch(batch, self.spaces, "global_states", "next_global_states")
        return _update(self, batch)


class GroupLearner(Stored):
    """PPO for one group of agents that share an actor and a critic.

    The actor learns from the steps at which an agent acted, and the critic from all those at which
    it was present. Each has its own optimiser, so that neither's gradient clips the other's.
    """

    _stored: ClassVar = {
        "modules": "_modules",
        "optimizers": "_optimizers",
        "act": "_sampler",
        "shuffling": "_shuffling",
        "critic_state": "_critic_state",
    }

    def __init__(
        self, algorithm: IPPO | MAPPO, group: AgentGroup, index: int, state_space: Space[Any] | None
    ) -> None:
        """`index` numbers the group, for its seeds. The critic sees a state of `state_space`."""
        c, spaces = algorithm.config, algorithm.spaces
        self.group, self.device, self._recurrent = group, algorithm.device, c.recurrent != "none"
        observed = spaces.observation_space[group.team]
        seed = derive_seed(algorithm.seed, f"crew {index}")  # Another label would change the draws.

        # A user's module is written for the env's own observations, so it gets no agent id.
        ids = c.agent_ids and algorithm.module is None and c.module is None
        self.actor_inputs = GroupInputs(observed, group.size, ids=ids)
        try:
            self.policy = nn.ActorCritic(
                self.actor_inputs.space,
                spaces.action_space[group.team],
                c,
                seed=derive_seed(algorithm.seed, f"weights {index}"),
                module=algorithm.module,
                with_critic=False,
            )
        except UserError as error:
            raise UserError(f"for agent {spaces.agents[group.columns.start]!r}: {error}") from error

        # An actor-critic with one action has no policy to learn, and runs on the same fused step.
        self._critic_inputs = GroupInputs(observed, group.size, ids=c.agent_ids, state=state_space)
        layers = {name: getattr(c, name) for name in _CRITIC_SETTINGS}
        self.critic = nn.ActorCritic(
            self._critic_inputs.space,
            Discrete(1),
            nn.NetworkConfig(critic="shared", **layers),
            seed=derive_seed(seed, "critic"),
        )
        self.value_norm = ValueNorm()
        modules = {"policy": self.policy, "critic": self.critic, "value_norm": self.value_norm}
        self._modules = torch.nn.ModuleDict(modules).to(self.device)

        acting, self._shuffling = (
            torch.Generator(self.device).manual_seed(derive_seed(seed, use))
            for use in ("actions", "minibatches")
        )
        self._sampler = ActionSampler(self.policy, acting)
        self._critic_state: Tensor | None = None
        networks, schedule = (self.policy, self.critic), algorithm._make_schedule(c.lr)
        self._optimizers = [algorithm._make_optimizer(network, schedule) for network in networks]
        self._policy_step, self._critic_step = (
            GradientStep(network, optimizer, compiled=c.compile)
            for network, optimizer in zip(networks, self._optimizers, strict=True)
        )

    def act(self, step: Step) -> dict[str, Nested]:
        """Return the `ActionSampler`'s decision for the group's agents, as `[B, size, ...]`."""
        group, masks = self.group, step.action_masks
        starts = group.rows(step.starts)
        seen = self.actor_inputs(group.rows(step.observations), starts.shape, starts.device)
        decision = self._sampler(ActInputs(seen, starts, masks and group.rows(masks)))
        if self._recurrent:
            before, after = decision["states"]["actor"], self._sampler._states["actor"]
            after.copy_(after.where(group.rows(step.acting)[:, None], before))
            decision = decision | {"states": before}
        return group.by_agent(decision)

    def update(self, batch: Batch, c: MultiAgentPPOConfig, lr_fraction: float) -> dict[str, float]:
        """Learn from the group's part of a batch, at this fraction of the learning rates."""
        group = self.group
        rollout = {name: group.rows(batch[name], 1) for name in ("rewards", *_FLAGS)}
        if not (valid := rollout["valid"]).any():
            return {}
        observations = group.rows(batch["observations"], 1)
        following = group.rows(batch["next_observations"], 1)
        layout = valid.shape, valid.device
        rollout["observations"] = self._critic_inputs(
            observations, *layout, batch.get("global_states")
        )
        rollout["next_observations"] = self._critic_inputs(
            following, *layout, batch.get("next_global_states")
        )
        if self._recurrent:
            states = self._critic_states(rollout["observations"], rollout["starts"])
            rollout["states"] = {"actor": states}
        values, next_values = map(
            self.value_norm.denormalize, estimate_values(self.critic, rollout)
        )
        advantages, returns = gae(rollout, values, next_values, c.gamma, c.gae_lambda)

        metrics: dict[str, float] = {}
        if (acted := rollout["acting"] & valid).any():
            rows = self._policy_rows(batch, self.actor_inputs(observations, *layout), advantages)
            clips = {"clip": c.clip, "dual_clip": c.dual_clip}
            self._policy_step.begin(c.lr * lr_fraction, **loss_options(c), **clips)
            shuffled = self._shuffled(rows, acted, c)
            steps, _ = ppo_epochs(self._policy_step, shuffled, c.epochs, c.target_kl)
            metrics = self._policy_step.report() | {"gradient_steps": steps}

        rows = self._critic_rows(rollout, values, returns, c)
        self._critic_step.begin(
            (c.lr if c.critic_lr is None else c.critic_lr) * lr_fraction,
            normalize_advantages=False,
            value_coef=c.value_coef,
            entropy_coef=0.0,
            value_clip=c.value_clip,
        )
        ppo_epochs(self._critic_step, self._shuffled(rows, valid, c), c.epochs)
        report = self._critic_step.report()
        metrics |= {"value_loss": report["value_loss"], "critic_grad_norm": report["grad_norm"]}
        metrics["loss"] = metrics.get("loss", 0.0) + c.value_coef * metrics["value_loss"]
        metrics |= explained_variance(advantages, returns, valid)
        return metrics | {"samples": int(acted.sum())}

    def _policy_rows(self, batch: Batch, seen: Nested, advantages: Tensor) -> Rows:
        group, head = self.group, self.policy.actor.head
        kept = {key: x.flatten(1, 2) for key, x in batch["decisions"][group.name].items()}
        rows = {"observations": seen, "advantages": advantages, "old_logprobs": kept["logprobs"]}
        if self._recurrent:
            # A memory is 0 exactly when it has been cleared since the agent last acted.
            rows |= {"states": {"actor": kept["states"]}, "starts": (kept["states"] == 0).all(2)}
        rows = flat(rows)
        if "draws" in kept:
            rows["draws"] = flat(kept["draws"])
        else:
            rows["draws"] = head.draws(group.rows(batch["actions"], 1))
        if (masks := group.rows(batch.get("action_masks", {}), 1)) is not None:
            rows["allowed"] = head.allowed(flat(masks))
        return rows

    def _critic_rows(
        self, rollout: Batch, values: Tensor, returns: Tensor, c: MultiAgentPPOConfig
    ) -> Rows:
        """Update the statistics of the returns, and return the rows of the critic's loss."""
        norm, rows = self.value_norm, {"observations": rollout["observations"]}
        if c.value_clip:  # The statistics from before the update recover the critic's own outputs.
            rows["old_values"] = norm.normalize(values)
        if c.normalize_values:
            norm.update(returns, rollout["valid"])
        rows["returns"] = norm.normalize(returns)
        if self._recurrent:
            rows |= {"states": rollout["states"], "starts": rollout["starts"]}
        zeros = torch.zeros(returns.numel(), 1, dtype=torch.float32, device=returns.device)
        return flat(rows) | {"advantages": zeros[:, 0], "draws": zeros}

    def _shuffled(
        self, rows: Rows, counted: Tensor, c: MultiAgentPPOConfig
    ) -> Callable[[], Iterable[Rows]]:
        """Return a function that gives one pass over the rows that `counted [T, N]` marks."""
        shape, whole = counted.shape, bool(counted.all())
        if not whole and self._recurrent:
            # Each agent's own steps move up to form an unbroken sequence, and the rest is masked.
            order = (~counted).byte().argsort(dim=0, stable=True)[: int(counted.sum(0).max())]
            index = order * shape[1] + torch.arange(shape[1], device=order.device)
            rows, shape = take(rows | {"mask": counted.flatten()}, index.flatten()), index.shape
        elif not whole:
            index = counted.flatten().nonzero()
            rows, shape = take(rows, index.flatten()), index.shape
        return partial(
            minibatches, rows, shape, c.minibatch_size, c.sequence_length, self._shuffling
        )

    @torch.no_grad()
    def _critic_states(self, seen: Nested, starts: Tensor) -> Tensor:
        """Return the critic's memory `[T, N, S]` before each step. Acting does not compute it."""
        tower, state, states = self.critic.actor.tower, self._critic_state, []
        if state is None or len(state) != starts.shape[1]:
            state = tower.initial_state(starts.shape[1])
        for t, fresh in enumerate(starts):
            states.append(state.masked_fill(fresh[:, None], 0.0))  # type: ignore[union-attr]
            state = tower(apply(lambda x: x[t], seen), states[-1])[1]  # noqa: B023 (used at once)
        self._critic_state = state
        return torch.stack(states)


def _make_learners(algorithm: IPPO | MAPPO, state_space: Space[Any] | None) -> list[GroupLearner]:
    groups = agent_groups(algorithm.spaces, shared=algorithm.config.share_parameters)
    return [GroupLearner(algorithm, group, i, state_space) for i, group in enumerate(groups)]


def _actors(learners: Sequence[GroupLearner]) -> GroupActors:
    return GroupActors(
        [learner.group for learner in learners],
        [learner.policy.actor for learner in learners],
        [learner.actor_inputs for learner in learners],
    )


def _act(learners: Sequence[GroupLearner], step: Step) -> dict[str, Nested]:
    decisions = {learner.group.name: learner.act(step) for learner in learners}
    actions = [decision.pop("actions") for decision in decisions.values()]
    return {"actions": by_team([x.group for x in learners], actions), "decisions": decisions}


def _update(algorithm: IPPO | MAPPO, batch: Batch) -> dict[str, float]:
    """Update each group in turn, and combine their metrics."""
    lr_fraction = algorithm._make_schedule(1.0)(algorithm._env_steps + 1)
    algorithm._env_steps += batch["rewards"][..., 0].numel()
    batch = batch_on(algorithm.device, batch)
    found: dict[str, list[float]] = {}
    for learner in algorithm._learners:
        metrics = learner.update(batch, algorithm.config, lr_fraction)
        if not all_finite(metrics):
            raise diverged(
                f"for {learner.group.name!r} after {algorithm._env_steps} env steps",
                advice="Lower the learning rate, or normalise the observations and rewards",
            )
        for name, value in metrics.items():
            found.setdefault(name, []).append(value)
    return {name: sum(x) if name in _TOTALS else statistics.fmean(x) for name, x in found.items()}


def _check_batch(batch: Batch, spaces: AgentSpaces, *extra_keys: str) -> None:
    require_keys(batch, (*_KEYS, *_FLAGS, *extra_keys))
    for team, agents in spaces.teams.items():
        if team not in batch["observations"]:
            raise UserError(f"the batch has no observations for {', '.join(agents)}")
    shape, count = batch["rewards"].shape, len(spaces.agents)
    if len(shape) != 3 or shape[2] != count or 0 in shape:
        raise UserError(f"rewards must be [T, B, {count}]; got {list(shape)}")

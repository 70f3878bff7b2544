"""Q-learning of a team's value that is mixed from its agents' values.

VDN and QMIX each hold a `TeamLearner`, and differ only in the mixer that they give it.
"""

import copy
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor

from rl_engine import nn
from rl_engine.algorithms.algorithm import (
    GPU_CHECK_EVERY,
    AlgorithmConfig,
    Batch,
    all_finite,
    diverged,
    require_keys,
)
from rl_engine.algorithms.cooperative import CooperativeConfig, check_parallel, team_rewards
from rl_engine.algorithms.stored import Stored
from rl_engine.algorithms.team_losses import greedy_values, lambda_targets, sequence_loss
from rl_engine.envs import AgentSpaces, Step
from rl_engine.errors import UserError
from rl_engine.nested import Nested, apply
from rl_engine.nn.agent_values import AgentValues
from rl_engine.nn.devices import act_on, batch_on
from rl_engine.nn.user_module import ModuleSource

STORED: Mapping[str, str] = {
    "networks": "_learner.networks",
    "targets": "_learner.targets",
    "optimizer": "_learner.optimizer",
    "act": "behavior",
    "updates": "_learner.updates",
}
"""The `_stored` of an algorithm that holds a `TeamLearner`."""

_NEEDED = ("observations", "next_observations", "choices", "states", "rewards", "valid")
_WORST_SHARE = 0.9  # The worst error's share of a priority, as in R2D2. The rest is the mean error.


@dataclass(frozen=True, kw_only=True)
class MixingConfig(CooperativeConfig, AlgorithmConfig):
    """The settings that VDN and QMIX share."""

    hidden_sizes: tuple[int, ...] = (64,)
    """The widths of each agent's layers before its memory."""
    activation: Literal["tanh", "relu", "elu"] = "relu"
    """The function after each of those layers."""
    recurrent: Literal["none", "gru"] = "gru"
    """A memory that is carried from step to step, and cleared when an agent's episode begins."""
    memory_size: int = 64
    """The width of that memory."""
    last_action: bool = True
    """Show each agent its own last action."""
    sequence_length: int = 16
    """The steps of each sampled sequence that are learned from."""
    burn_in: int = 0
    """Earlier steps that only bring the memory that was stored with them up to date."""
    td_lambda: float = 0.0
    """Above 0 the target is the lambda-return within the sequence, which carries a reward back
    sooner, but values the exploring policy in part. 0 gives one-step Q-learning."""
    double: bool = True
    """The trained network picks the next actions, and the target values them."""
    huber: bool = False
    """Use Huber's loss in place of the squared error."""
    tau: float = 1.0
    """How far the target networks move towards the trained ones; 1 copies them."""
    target_update_every: int | None = None
    """Updates between those moves: by default 100 if tau is 1, and else 1."""
    rollout_steps: int = 8
    """Steps of each env between rounds of updates."""
    learning_starts: int = 1000
    """Env steps of uniformly random actions before the first update."""
    epsilon: float = 1.0
    """Each agent's chance of a random action at first."""
    final_epsilon: float | None = 0.05
    """That chance in the end; with None it stays."""
    exploration_fraction: float = 0.2
    """The share of the run over which that chance moves there, in a straight line."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require("hidden_sizes", all(n >= 1 for n in self.hidden_sizes), "positive")
        self._at_least(1, "memory_size", "sequence_length", "target_update_every", "rollout_steps")
        self._at_least(0, "burn_in", "learning_starts")
        self._above(0, "tau")
        self._fraction("td_lambda", "tau", "epsilon", "final_epsilon", "exploration_fraction")
        self._require("burn_in", self.recurrent != "none" or not self.burn_in, "0 with no memory")

    @property
    def _target_period(self) -> int:
        """`target_update_every`, or its default."""
        return self.target_update_every or (100 if self.tau == 1 else 1)


def agent_values(
    name: str, spaces: AgentSpaces, config: MixingConfig, module: ModuleSource | None
) -> AgentValues:
    """The agents' Q-networks. Refuses a turn-based env, in the algorithm's `name`."""
    check_parallel(spaces, name)
    return AgentValues(
        spaces.teams,
        spaces.observation_space,
        spaces.action_space,
        hidden_sizes=config.hidden_sizes,
        activation=config.activation,
        memory_size=0 if config.recurrent == "none" else config.memory_size,
        agent_ids=config.agent_ids,
        last_action=config.last_action,
        module=config.module if module is None else module,
    )


class TeamExplorer(Stored):
    """Chooses each agent's action epsilon-greedily, among those that are allowed.

    Beside "actions" it gives their indices as "choices" `[B, A]`, and the "states" before the step.
    """

    _stored: ClassVar[Mapping[str, str]] = {
        "steps": "steps",
        "generator": "_generator",
        "state": "_state",
    }

    def __init__(
        self,
        actor: AgentValues,
        config: MixingConfig,
        horizon: int | None,
        generator: torch.Generator,
    ) -> None:
        self.steps = 0
        """The steps so far, over all envs. The schedules follow it."""
        self._actor, self._config, self._generator = actor, config, generator
        self._span = math.inf if horizon is None else config.exploration_fraction * horizon
        self._state: Tensor | None = None
        self.device = generator.device

    @torch.no_grad()
    def __call__(self, step: Step) -> dict[str, Nested]:
        return act_on(self.device, self._decide, step)

    def _decide(self, step: Any) -> dict[str, Nested]:
        actor, starts = self._actor, step.starts
        state = actor.blank_state(len(starts)) if self._state is None else self._state
        state = state.masked_fill(starts[..., None], 0.0)
        values, memories = actor.step(step.observations, step.action_masks, state)

        chance = 1.0 if self.steps < self._config.learning_starts else self._epsilon()
        shape = *starts.shape, actor.choices + 1
        draws = torch.rand(shape, generator=self._generator, device=starts.device)
        keeps = (draws[..., :1] >= chance) | (values == -math.inf)
        choices = values.where(keeps, draws[..., 1:]).argmax(2)

        self._state = actor.state_after(memories, choices, step.acting)
        self.steps += len(starts)
        return {"actions": actor.actions(choices), "choices": choices, "states": state}

    def metrics(self) -> dict[str, float]:
        return {"epsilon": self._epsilon()}

    def _epsilon(self) -> float:
        first, final = self._config.epsilon, self._config.final_epsilon
        if final is None:
            return first
        return (
            first + (final - first) * self.steps / self._span if self.steps < self._span else final
        )


class TeamLearner:
    """Trains an algorithm's `actor` and `mixer`, and sets its `errors` for prioritised replay.

    The mixer maps the agents' values `[L, N, A]` and replay's observations to the team's `[L, N]`.
    A batch is `[burn_in + sequence_length, N, ...]`, as `TeamReplay.sample_sequences` gives it.
    """

    def __init__(self, algorithm: Any) -> None:
        self._algorithm = algorithm
        self.networks = torch.nn.ModuleDict({"actor": algorithm.actor, "mixer": algorithm.mixer})
        self.networks.to(algorithm.device).float().eval()
        self.targets: Any = copy.deepcopy(self.networks).requires_grad_(False)
        self._schedule = algorithm._make_schedule(algorithm.config.lr)
        self.optimizer = algorithm._make_optimizer(self.networks, self._schedule)
        self.updates = 0
        algorithm.errors = torch.zeros(0)

    def explorer(self) -> TeamExplorer:
        """The algorithm's `behavior`."""
        a = self._algorithm
        return TeamExplorer(a.actor, a.config, a.horizon, a.make_generator("exploration"))

    def update(self, batch: Batch) -> dict[str, Any]:
        """Take one gradient step. On a GPU the metrics are tensors."""
        algorithm = self._algorithm
        c, batch = algorithm.config, batch_on(algorithm.device, batch)
        with torch.enable_grad():
            values, targets = self.values_and_targets(batch)
            valid = batch["valid"][c.burn_in :]
            weights = batch.get("weights")
            loss = sequence_loss(values, targets, valid, huber=c.huber, weights=weights)
        lr = self._schedule(algorithm.behavior.steps + 1)
        norm = self.optimizer.minimize(loss, lr=lr)
        self.updates += 1
        if self.updates % c._target_period == 0:
            nn.soft_update(self.targets, self.networks, c.tau)

        values, counts = values.detach().where(valid, 0.0), valid.sum(0)
        errors = (values - targets).abs()
        means = errors.sum(0) / counts.clamp(min=1)
        algorithm.errors = torch.lerp(means, errors.amax(0), _WORST_SHARE)
        value = values.sum() / counts.sum().clamp(min=1)
        metrics: dict[str, Any] = {"loss": loss.detach(), "q_value": value, "grad_norm": norm}
        metrics["lr"] = lr
        if algorithm.device.type == "cpu" or self.updates % GPU_CHECK_EVERY == 0:
            metrics = {name: float(x) for name, x in metrics.items()}
            if not all_finite(metrics):
                raise diverged(f"in update {self.updates}", {key: batch[key] for key in _NEEDED})
        return metrics

    def values_and_targets(self, sample: Batch) -> tuple[Tensor, Tensor]:
        """The values of the team's actions and their targets, each `[L, N]`, after the burn-in."""
        c, online = self._algorithm.config, self._algorithm.actor
        require_keys(sample, _NEEDED)
        if len(sample["valid"]) <= c.burn_in:
            raise UserError(f"the sequences must be longer than burn_in ({c.burn_in})")
        steps = {key: x for key, x in sample.items() if key not in ("weights", "indices")}
        memories = [sample["states"][0, ..., :-1]] * 2
        if c.burn_in:
            early = apply(lambda x: x[: c.burn_in], steps)
            steps = apply(lambda x: x[c.burn_in :], steps)
            with torch.no_grad():
                actors = online, self.targets["actor"]
                memories = [_unroll(actor, early, memories[0])[1][-1] for actor in actors]

        values, after = _unroll(online, steps, memories[0])
        taken = values.gather(3, steps["choices"][..., None])[..., 0]
        with torch.no_grad():
            targets = self._lambda_targets(steps, (values, after), memories[1])
        return self._algorithm.mixer(taken, steps["observations"]), targets

    def _lambda_targets(
        self, steps: Batch, trained: tuple[Tensor, Tensor], memory: Tensor
    ) -> Tensor:
        c, target, valid = self._algorithm.config, self.targets["actor"], steps["valid"]
        # Most next observations are the following step's own, whose values are known.
        unknown = steps["truncated"].clone()
        unknown[-1] = True
        unknown[:-1] |= ~valid[1:]
        cuts = (unknown & valid & ~steps["terminated"]).nonzero(as_tuple=True)
        ranked = following = _next_values(target, steps, _unroll(target, steps, memory), cuts)
        if c.double:
            ranked = _next_values(self._algorithm.actor, steps, trained, cuts)
        allowed = target.allowed(steps.get("next_action_masks"), valid.shape)
        best = greedy_values(following, ranked, allowed)
        return lambda_targets(
            team_rewards(steps["rewards"], steps["observations"]["present"], c.team_reward),
            self.targets["mixer"](best, steps["next_observations"]),
            terminated=steps["terminated"],
            truncated=steps["truncated"],
            mask=valid,
            gamma=c.gamma,
            lam=c.td_lambda,
        )


def _unroll(actor: AgentValues, steps: Batch, memory: Tensor) -> tuple[Tensor, Tensor]:
    seen = steps["observations"]
    return actor(seen["agents"], steps["states"][..., -1], memory, seen["starts"])


def _next_values(
    actor: AgentValues, steps: Batch, unrolled: tuple[Tensor, Tensor], cuts: tuple[Tensor, ...]
) -> Tensor:
    """The next observations' values `[L, N, A, choices]`. `cuts` indexes the steps after which the
    sequence does not go on, so that theirs must be computed."""
    values, memories = unrolled[0].roll(-1, 0), unrolled[1]
    if len(cuts[0]):
        after = steps["next_observations"]
        seen, starts = (apply(lambda x: x[cuts][None], after[key]) for key in ("agents", "starts"))
        computed, _ = actor(seen, steps["choices"][cuts][None] + 1, memories[cuts], starts)
        values[cuts] = computed[0]
    return values

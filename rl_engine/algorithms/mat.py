"""The multi-agent transformer (Wen et al., 2022): PPO on actions that are chosen agent by agent."""

from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor

from rl_engine import nn, ops
from rl_engine.algorithms.agent_groups import team_spaces
from rl_engine.algorithms.algorithm import Algorithm, Batch, all_finite, diverged, require_keys
from rl_engine.algorithms.cooperative import CooperativeConfig, check_parallel, team_rewards
from rl_engine.algorithms.ppo import ppo_epochs
from rl_engine.algorithms.rollouts import Rows, chunks, explained_variance, flat, minibatches, take
from rl_engine.envs import AgentSpaces, Step
from rl_engine.loops import OnPolicy
from rl_engine.nested import Nested
from rl_engine.nn.agent_transformer import AgentTransformer, presence_mask
from rl_engine.nn.devices import act_on, batch_on
from rl_engine.nn.user_module import ModuleSource
from rl_engine.nn.values import ValueNorm
from rl_engine.ops.actor_critic.reference import standardized
from rl_engine.ops.actor_critic.terms import STATS
from rl_engine.replay.teams import team_ends

_FROM_ENV = ("observations", "next_observations", "rewards")
_KEYS = (*_FROM_ENV, "terminated", "truncated", "valid", "ended", "draws", "logprobs")
_METRICS = ("loss", *STATS, "grad_norm")


@dataclass(frozen=True, kw_only=True)
class MATConfig(CooperativeConfig):
    """MAT's settings."""

    embedding_size: int = 64
    """The width of the transformer."""
    attention_heads: int = 1
    """The number of heads in each attention layer."""
    blocks: int = 1
    """The number of blocks in the encoder, and in the decoder."""
    log_std_init: float = 0.0
    """The log of each Gaussian's std at first. Bounded actions are drawn on a scale of -1 to 1."""
    squash: bool = False
    """Bring Gaussian actions within their bounds by tanh. Otherwise they are clipped."""
    rollout_steps: int = 128
    """Steps of each env between updates."""
    minibatch_size: int = 256
    """Env steps in each gradient step, each with all of its agents."""
    epochs: int = 5
    """Passes over each rollout."""
    gae_lambda: float = 0.95
    """GAE's lambda."""
    clip: float | None = 0.2
    """An agent gains nothing by moving a probability ratio further than this from 1."""
    value_clip: float | None = None
    """The critic gains nothing by moving further than this from the rollout's values."""
    target_kl: float | None = None
    """End an update when a minibatch's divergence exceeds 1.5 times this."""
    value_coef: float = 0.5
    """The weight of the critic's squared error."""
    entropy_coef: float = 0.01
    """The weight of the entropy bonus."""
    normalize_advantages: bool = True
    """Standardise the advantages of each rollout."""
    normalize_values: bool = True
    """The critic learns returns that are standardised by their running mean and variance."""
    max_grad_norm: float | None = 0.5
    """The gradient is scaled down to this norm."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._at_least(1, "attention_heads", "blocks", "rollout_steps", "minibatch_size", "epochs")
        self._at_least(2, "embedding_size")
        self._at_least(0, "value_coef", "entropy_coef")
        self._above(0, "clip", "value_clip", "target_kl")
        self._fraction("gae_lambda")
        self._require("log_std_init", -20 <= self.log_std_init <= 2, "between -20 and 2")
        heads, rule = self.attention_heads, "a multiple of attention_heads"
        self._require("embedding_size", self.embedding_size % heads == 0, f"{rule} ({heads})")


class MAT(Algorithm):
    """The multi-agent transformer, which chooses a team's actions one agent after another.

    Every agent follows the team's advantage, and its value is fitted to the team's return.
    `spaces` is a multi-agent env's. The learning rate's schedule runs over `horizon` env steps.
    """

    Config = MATConfig
    loop = OnPolicy
    multi_agent = True
    uses_global_state = False
    config: MATConfig
    not_saved = ("spaces",)
    _stored: ClassVar = {
        "network": "actor",
        "optimizer": "_optimizer",
        "scale": "_value_norm",
        "acting": "_acting",
        "shuffling": "_shuffling",
        "env_steps": "_env_steps",
    }

    def __init__(
        self,
        spaces: AgentSpaces,
        config: MATConfig | None = None,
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
        c, spaces = self.config, self.spaces
        check_parallel(spaces, "MAT")
        transformer = AgentTransformer(
            spaces.teams,
            spaces.observation_space,
            spaces.action_space,
            size=c.embedding_size,
            heads=c.attention_heads,
            layers=c.blocks,
            agent_ids=c.agent_ids,
            module=c.module if self.module is None else self.module,
            log_std_init=c.log_std_init,
            squash=c.squash,
        )
        self.actor = transformer.float().eval().to(self.device)
        self._optimizer = self._make_optimizer(self.actor, self._make_schedule(c.lr))
        self._value_norm = ValueNorm().to(self.device)
        self._acting = self.make_generator("actions")
        self._shuffling = self.make_generator("minibatches")
        self._env_steps = 0

    @torch.no_grad()
    def act(self, step: Step) -> dict[str, Nested]:
        """Return the actions for an env's `Step`, with what `update` needs of them."""
        return act_on(self.device, self._decide, step)

    def update(self, batch: Batch) -> dict[str, float]:
        """Learn from a `Collector`'s batch. The metrics are means over the gradient steps."""
        require_keys(batch, _KEYS)
        c, batch = self.config, batch_on(self.device, batch)

        (advantages, returns), outputs = self.advantages(batch)
        played = batch["valid"].any(2)
        fit = explained_variance(advantages, returns, played)
        if c.normalize_values:
            self._value_norm.update(returns, played)
        advantages = flat(advantages)
        if c.normalize_advantages:
            advantages = standardized(advantages, flat(played))
        rows = {key: flat(batch[key]) for key in ("observations", "draws", "logprobs", "valid")}
        rows["advantages"] = advantages
        rows["returns"] = flat(self._value_norm.normalize(returns))
        rows["old_values"] = flat(outputs)
        if "action_masks" in batch:
            rows["masks"] = flat(batch["action_masks"])

        lr = self._make_schedule(c.lr)(self._env_steps + 1)
        gradient_step = _TransformerStep(self.actor, self._optimizer, c, lr)
        shuffled = partial(minibatches, rows, played.shape, c.minibatch_size, 1, self._shuffling)
        steps, _ = ppo_epochs(gradient_step, shuffled, c.epochs, c.target_kl)
        self._env_steps += played.numel()

        metrics = gradient_step.report()
        if not all_finite(metrics):
            inputs = {key: batch[key] for key in _FROM_ENV}
            raise diverged(f"after {self._env_steps} env steps", inputs)
        return metrics | fit | {"lr": lr, "gradient_steps": steps}

    @torch.no_grad()
    def advantages(self, batch: Batch) -> tuple[ops.AdvantagesReturns, Tensor]:
        """Return the team's advantages and returns `[T, B]`, and each agent's value `[T, B, A]`.

        The agents' values are the critic's outputs, before any value normalisation is undone.
        """
        c, valid = self.config, batch["valid"]
        outputs, values = self._values(flat(batch["observations"]), flat(valid))
        values = values.view(valid.shape[:2])
        terminated, truncated, staying = team_ends(batch)
        # Most next observations are the following step's own, whose value is known.
        played, unknown = valid.any(2), truncated.clone()
        unknown[-1] = True
        unknown[:-1] |= ~played[1:]
        index = unknown.view(-1).nonzero().view(-1)
        # If every agent has left and others are yet to join, the last agents give the value.
        present = staying.where(staying.any(2, keepdim=True), valid)
        next_values = values.roll(-1, 0)
        finals = take(flat(batch["next_observations"]), index)
        next_values.view(-1)[index] = self._values(finals, flat(present)[index])[1]
        ends = {"terminated": terminated, "truncated": truncated, "mask": played}
        rewards = team_rewards(batch["rewards"], valid, c.team_reward)
        scanned = ops.gae(
            rewards, values, dim=0, gamma=c.gamma, lam=c.gae_lambda, next_values=next_values, **ends
        )
        return scanned, outputs.view(valid.shape)

    def _decide(self, step: Step) -> dict[str, Nested]:
        masks, present = step.action_masks, presence_mask(step.acting)
        encoded = self.actor.encode(step.observations, present)
        return self.actor.sample(encoded, masks, present, generator=self._acting)._asdict()

    def _values(self, observations: Nested, present: Tensor) -> tuple[Tensor, Tensor]:
        """Return the critic's outputs `[N, A]`, and their means as the team's values `[N]`."""
        actor, rows = self.actor, {"observations": observations, "present": present}
        parts = [
            actor.values(actor.encode(part["observations"], presence_mask(part["present"])))
            for part in chunks(rows, self.config.minibatch_size)
        ]
        outputs = torch.cat(parts)
        return outputs, self._value_norm.denormalize(team_rewards(outputs, present, "mean"))


class _TransformerStep:
    """Takes the gradient steps of one update, as `GradientStep` does for an actor-critic."""

    def __init__(
        self, actor: AgentTransformer, optimizer: nn.Optimizer, config: MATConfig, lr: float
    ) -> None:
        self._actor, self._optimizer, self._config, self._lr = actor, optimizer, config, lr
        self._step_metrics: list[Tensor] = []

    def evaluate(self, rows: Rows) -> dict[str, Tensor]:
        """Compute the loss on these rows, and return its KL divergence."""
        with torch.enable_grad():
            self._result = self._loss(rows)
        return {"approx_kl": self._result[1][STATS.index("approx_kl")]}

    def step(self) -> None:
        """Take an optimiser step on the loss that was last evaluated."""
        loss, stats = self._result
        norm = self._optimizer.minimize(loss, lr=self._lr)
        self._step_metrics.append(torch.cat([loss.detach()[None], stats, norm[None]]))

    def report(self) -> dict[str, float]:
        """Return the metrics' means over the steps taken."""
        if not self._step_metrics:
            return {}
        return dict(zip(_METRICS, torch.stack(self._step_metrics).mean(0).tolist(), strict=True))

    def _loss(self, rows: Rows) -> tuple[Tensor, Tensor]:
        """Return the loss and its statistics, as means over the present agents of all teams."""
        c, actor, valid = self._config, self._actor, rows["valid"]
        present = presence_mask(valid)
        encoded = actor.encode(rows["observations"], present)
        outputs = actor.outputs(encoded, rows["draws"], present)
        by_agent = {
            "advantages": rows["advantages"][:, None].expand_as(valid),
            "returns": rows["returns"][:, None].expand_as(valid),
            "old_logprobs": rows["logprobs"],
            "old_values": rows["old_values"],
            "values": actor.values(encoded),
            "mask": valid,
        }
        total: Any = 0.0
        total_stats: Any = 0.0
        for team in actor.members:
            allowed = team.allowed(rows.get("masks"), 1)
            loss, stats = ops.actor_critic_loss(
                flat(outputs[team.name]),
                flat(rows["draws"][team.name]),
                layout=team.head.layout,
                log_std=team.head.log_std,
                allowed=None if allowed is None else flat(allowed),
                clip=c.clip,
                value_clip=c.value_clip,
                value_coef=c.value_coef,
                entropy_coef=c.entropy_coef,
                **{key: flat(x[:, team.columns]) for key, x in by_agent.items()},
            )
            share = valid[:, team.columns].sum() / valid.sum().clamp(min=1)
            total = total + share * loss
            total_stats = total_stats + share * torch.stack([*stats.values()])
        return total, total_stats

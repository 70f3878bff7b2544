"""The multi-agent transformer (Wen et al., 2022): PPO on actions that are picked one by one."""

import copy
import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from rl_engine import ops
from rl_engine.algorithms import cooperative
from rl_engine.algorithms._off_policy import _seeded
from rl_engine.algorithms.cooperative import CooperativeConfig
from rl_engine.algorithms.rollouts import Batch, Rows, flat, minibatches, pieces, take
from rl_engine.errors import UserError
from rl_engine.nested import Nested
from rl_engine.nn.agent_transformer import AgentTransformer, presence_mask
from rl_engine.nn.devices import act_on, batch_on
from rl_engine.nn.user_module import ModuleSource
from rl_engine.nn.values import ValueNorm
from rl_engine.ops.actor_critic.reference import standardized
from rl_engine.ops.actor_critic.terms import STATS
from rl_engine.replay.teams import team_ends
from rl_engine.runs.seeds import derive_seed, restore_generator


@dataclass(frozen=True, kw_only=True)
class MATConfig(CooperativeConfig):
    """MAT's settings."""

    embedding_size: int = 64
    """The width of the transformer."""
    attention_heads: int = 1
    """The heads of each attention."""
    blocks: int = 1
    """The blocks of the encoder, and those of the decoder."""
    log_std_init: float = 0.0
    """The log of each Gaussian's std at first. Bounded actions are drawn on a scale of -1 to 1."""
    squash: bool = False
    """Bring Gaussian actions within their bounds by tanh, where otherwise they are clipped."""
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


if TYPE_CHECKING:
    from rl_engine.envs import AgentSpaces, Step

_NEEDED = (
    *("observations", "next_observations", "rewards", "terminated", "truncated"),
    *("valid", "ended", "draws", "logprobs"),
)
_METRICS = ("loss", *STATS, "grad_norm")


class MAT:
    """Every agent follows the team's advantage, and its value is fitted to the team's return.

    `horizon` is the number of env steps over which the learning rate's schedule runs.
    """

    uses_global_state = False

    def __init__(
        self,
        spaces: "AgentSpaces",
        config: MATConfig | None = None,
        *,
        horizon: int | None = None,
        seed: int = 0,
        device: torch.device | str = "cpu",
        module: ModuleSource | None = None,
    ) -> None:
        self.config = config = cooperative.checked(config, MATConfig)
        self.device = torch.device(device)
        self.actor = self.blank_actor(spaces, config, module, seed=seed).to(self.device)
        self._optimizer, self._schedule = cooperative.optimizer_of(self.actor, config, horizon)
        self._acting, self._shuffling = (
            torch.Generator(self.device).manual_seed(derive_seed(seed, use))
            for use in ("actions", "minibatches")
        )
        self._scale = ValueNorm().to(self.device)
        self._env_steps = 0

    @staticmethod
    def blank_actor(
        spaces: "AgentSpaces",
        config: MATConfig,
        module: ModuleSource | None = None,
        *,
        seed: int = 0,
    ) -> AgentTransformer:
        """A network that `actor.state_dict()` can be loaded into."""
        cooperative.check_parallel(spaces, "MAT")
        with _seeded(derive_seed(seed, "weights")):
            actor = AgentTransformer(
                spaces.teams,
                spaces.observation_space,
                spaces.action_space,
                size=config.embedding_size,
                heads=config.attention_heads,
                layers=config.blocks,
                agent_ids=config.agent_ids,
                module=config.module if module is None else module,
                log_std_init=config.log_std_init,
                squash=config.squash,
            )
        return actor.float().eval()

    @torch.no_grad()
    def act(self, step: "Step") -> dict[str, Nested]:
        """For a `Collector`: an env's `Step` to its actions, and what `update` needs with them."""
        return act_on(self.device, self._decide, step)

    def update(self, batch: Batch) -> dict[str, float]:
        """Learns from a `Collector`'s batch. The metrics are means over the gradient steps."""
        if missing := [key for key in _NEEDED if key not in batch]:
            raise UserError(f"the batch lacks {', '.join(missing)}")
        c, batch = self.config, batch_on(self.device, batch)
        shape, lr = batch["ended"].shape, self._schedule(self._env_steps + 1)
        rows, metrics = self._rows(batch)
        epochs = (
            minibatches(rows, shape, c.minibatch_size, 1, self._shuffling) for _ in range(c.epochs)
        )
        taken = []
        for minibatch in itertools.chain.from_iterable(epochs):
            with torch.enable_grad():
                loss, stats = self._loss(minibatch)
            if c.target_kl and stats[STATS.index("approx_kl")] > 1.5 * c.target_kl:
                break
            norm = self._optimizer.minimize(loss, lr=lr)
            taken.append(torch.cat([loss.detach()[None], stats, norm[None]]))
        self._env_steps += shape.numel()

        means = torch.stack(taken).mean(0).tolist() if taken else []
        if not all(map(math.isfinite, means)):
            given = {key: batch[key] for key in ("observations", "next_observations", "rewards")}
            raise cooperative.diverged(given, f"after {self._env_steps} env steps")
        metrics |= {"lr": lr, "gradient_steps": len(taken)}
        return dict(zip(_METRICS, means, strict=False)) | metrics

    @torch.no_grad()
    def advantages(self, batch: Batch) -> tuple[ops.AdvantagesReturns, Tensor]:
        """The team's advantages and returns `[T, B]`, and the critic's outputs `[T, B, A]`."""
        c, valid = self.config, batch["valid"]
        outputs, values = self._values(flat(batch["observations"]), flat(valid))
        values = values.view(valid.shape[:2])
        terminated, truncated, staying = team_ends(batch)
        # Most next observations are the following step's own, whose value is known.
        played, unknown = valid.any(2), truncated.clone()
        unknown[-1] = True
        unknown[:-1] |= ~played[1:]
        index = unknown.view(-1).nonzero().view(-1)
        # If all have left for agents who are yet to be seen, the last of them speak for those.
        judges = staying.where(staying.any(2, keepdim=True), valid)
        next_values = values.roll(-1, 0)
        finals = take(flat(batch["next_observations"]), index)
        next_values.view(-1)[index] = self._values(finals, flat(judges)[index])[1]
        ends = {"terminated": terminated, "truncated": truncated, "mask": played}
        rewards = cooperative.team_rewards(batch["rewards"], valid, c.team_reward)
        scanned = ops.gae(
            rewards, values, dim=0, gamma=c.gamma, lam=c.gae_lambda, next_values=next_values, **ends
        )
        return scanned, outputs.view(valid.shape)

    def state_dict(self) -> dict[str, Any]:
        return {
            "network": self.actor.state_dict(),
            "optimizer": self._optimizer.state_dict(),
            "scale": self._scale.state_dict(),
            "acting": self._acting.get_state(),
            "shuffling": self._shuffling.get_state(),
            "env_steps": self._env_steps,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.actor.load_state_dict(state["network"])
        # The optimiser takes tensors over, and these may be another algorithm's own.
        self._optimizer.load_state_dict(copy.deepcopy(state["optimizer"]))
        self._scale.load_state_dict(state["scale"])
        restore_generator(self._acting, state["acting"])
        restore_generator(self._shuffling, state["shuffling"])
        self._env_steps = state["env_steps"]

    def _decide(self, step: "Step") -> dict[str, Nested]:
        masks, present = step.action_masks, presence_mask(step.acting)
        encoded = self.actor.encode(step.observations, present)
        return self.actor.sample(encoded, masks, present, generator=self._acting)._asdict()

    def _values(self, observations: Nested, present: Tensor) -> tuple[Tensor, Tensor]:
        """The critic's outputs `[N, A]`, and the team's values `[N]`, which are their means."""
        actor, rows = self.actor, {"observations": observations, "present": present}
        parts = [
            actor.values(actor.encode(part["observations"], presence_mask(part["present"])))
            for part in pieces(rows, self.config.minibatch_size)
        ]
        outputs = torch.cat(parts)
        return outputs, self._scale.denormalize(cooperative.team_rewards(outputs, present, "mean"))

    def _rows(self, batch: Batch) -> tuple[Rows, dict[str, float]]:
        """What the loss takes, with a row for each env step; and the rollout's own metrics."""
        c, metrics = self.config, {}
        (advantages, returns), outputs = self.advantages(batch)
        played = batch["valid"].any(2)
        if len(met := returns[played]) > 1 and (spread := float(met.var())) > 0:
            metrics["explained_variance"] = 1 - float(advantages[played].var()) / spread
        if c.normalize_values:
            self._scale.update(met)
        advantages = flat(advantages)
        if c.normalize_advantages:
            advantages = standardized(advantages, flat(played))
        rows = {key: flat(batch[key]) for key in ("observations", "draws", "logprobs", "valid")}
        rows |= {"advantages": advantages, "returns": flat(self._scale.normalize(returns))}
        if "action_masks" in batch:
            rows["masks"] = flat(batch["action_masks"])
        return rows | {"old_values": flat(outputs)}, metrics

    def _loss(self, rows: Rows) -> tuple[Tensor, Tensor]:
        """The loss and its stats, as means over the agents that are present, of whatever team."""
        c, actor, valid = self.config, self.actor, rows["valid"]
        present = presence_mask(valid)
        encoded = actor.encode(rows["observations"], present)
        outputs = actor.outputs(encoded, rows["draws"], present)
        by_agent = {
            **{key: rows[key][:, None].expand_as(valid) for key in ("advantages", "returns")},
            **{"old_logprobs": rows["logprobs"], "old_values": rows["old_values"]},
            **{"values": actor.values(encoded), "mask": valid},
        }
        total: Any = 0.0
        every: Any = 0.0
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
            total, every = total + share * loss, every + share * torch.stack([*stats.values()])
        return total, every

"""DreamerV3 (Hafner et al., 2025): an actor and a critic that learn inside a world model."""

import copy
import math
from collections.abc import Mapping
from typing import Any

import torch
from gymnasium import Space
from torch import Tensor

from rl_engine import nn
from rl_engine.algorithms._dreamer_actor import Acting, DreamerActor
from rl_engine.algorithms._off_policy import _seeded
from rl_engine.algorithms.dreamer_config import DreamerConfig
from rl_engine.errors import UserError
from rl_engine.nested import Nested, apply, named_leaves
from rl_engine.nn import world
from rl_engine.nn.devices import batch_on
from rl_engine.nn.optimizer import polyak_update
from rl_engine.nn.user_module import ModuleSource
from rl_engine.nn.values import RangeCheck
from rl_engine.runs.seeds import derive_seed, restore_generator

Metrics = dict[str, Tensor]


class Dreamer:
    """Learns from `Replay.sample_sequences`. The schedules run over `horizon` env steps."""

    def __init__(
        self,
        observation_space: Space[Any],
        action_space: Space[Any],
        config: DreamerConfig | None = None,
        *,
        horizon: int | None = None,
        seed: int = 0,
        device: torch.device | str = "cpu",
        module: ModuleSource | None = None,
    ) -> None:
        self.config = c = DreamerConfig() if config is None else config
        if not isinstance(c, DreamerConfig):
            raise UserError(f"config must be a DreamerConfig; got {c!r}")
        if horizon is None and c.schedule != "constant":
            raise UserError(f"the {c.schedule} schedule needs a horizon, in env steps")
        self.device, self.gamma = torch.device(device), c.gamma
        with _seeded(derive_seed(seed, "weights")):
            self.actor = DreamerActor(observation_space, action_space, c, module)
            self.model, self.policy = self.actor.model, self.actor.policy
            sizes = [self.model.rssm.state_size, *[c._sizes.hidden_size] * c._sizes.layers]
            self.critic = world.NormedMLP(sizes, c.bins, gain=0.0).float()
        self.slow_critic = copy.deepcopy(self.critic).requires_grad_(False)
        self.normalizer = world.ReturnNormalizer()
        reach, advice = math.expm1(c.bin_limit), "Raise bin_limit, or lower reward_scale"
        self._range_check = RangeCheck(-reach, reach, "the bins", advice)
        parts = ("actor", "critic", "slow_critic", "normalizer")
        self.networks = torch.nn.ModuleDict({x: getattr(self, x) for x in parts}).to(self.device)

        self._decay = nn.Schedule(
            peak=1.0, horizon=horizon or 1, decay=c.schedule, final_fraction=c.final_lr_fraction
        )
        rates = {"model": c.lr, "actor": c.actor_lr, "critic": c.critic_lr}
        self._rates: dict[str, Any] = {k: c.lr if lr is None else lr for k, lr in rates.items()}
        trained: dict[str, torch.nn.Module]
        trained = {"model": self.model, "actor": self.policy, "critic": self.critic}
        self._optimizers = {
            name: nn.Optimizer(
                part.named_parameters(),
                self._decay,
                eps=c.adam_eps,
                max_grad_norm=c.max_grad_norm,
            )
            for name, part in trained.items()
        }
        self._generator, acting = (
            torch.Generator(self.device).manual_seed(derive_seed(seed, use))
            for use in ("updates", "actions")
        )
        self.act = Acting(self.actor, acting)
        """For a `Collector`: an env's `Step` to its actions."""

    @staticmethod
    def _blank_actor(
        observation_space: Space[Any],
        action_space: Space[Any],
        config: DreamerConfig,
        module: ModuleSource | None = None,
    ) -> DreamerActor:
        """A network that `actor.state_dict()` can be loaded into."""
        with _seeded(0):
            return DreamerActor(observation_space, action_space, config, module)

    def update(self, batch: Mapping[str, Nested]) -> dict[str, float]:
        """One gradient step of the model, the actor and the critic, on `[T, B, ...]` sequences."""
        c, stream = self.config, world.as_stream(batch_on(self.device, batch))
        try:
            self.model.encoder.train()  # which matters to a user's own
            states, loss, metrics = self._model_loss(stream)
        finally:
            self.model.encoder.eval()
        chosen, weights = self._starts(stream)
        first = states.detach().flatten(0, 1)[chosen]
        returns, found = self._dream(first, weights, masked=stream.action_masks is not None)
        self._range_check.add(returns.where(weights, 0.0), stream.rewards)
        metrics |= found
        loss = loss + found["actor_loss"] + found["critic_loss"]
        if c.replay_critic_coef:
            metrics["replay_critic_loss"] = self._replay_loss(states, stream, chosen, returns)
            loss = loss + c.replay_critic_coef * metrics["replay_critic_loss"]
        metrics |= self._descend(loss)
        with torch.no_grad():
            polyak_update(
                list(self.slow_critic.parameters()), list(self.critic.parameters()), c.tau
            )
            numbers = torch.stack(list(metrics.values())).tolist()
        if not math.isfinite(sum(numbers)):
            raise nn.NonFiniteGradientError(_diagnosis(batch))
        lr = self._rates["model"] * self._decay(self.act.steps + 1)
        return dict(zip(metrics, numbers, strict=True), lr=lr)

    def state_dict(self) -> dict[str, Any]:
        return {
            "networks": self.networks.state_dict(),
            "optimizers": {name: x.state_dict() for name, x in self._optimizers.items()},
            "act": self.act.state_dict(),
            "generator": self._generator.get_state(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.networks.load_state_dict(state["networks"])
        for name, optimizer in self._optimizers.items():
            # An optimiser takes tensors over, and these may be another algorithm's own.
            optimizer.load_state_dict(copy.deepcopy(state["optimizers"][name]))
        self.act.load_state_dict(state["act"])
        restore_generator(self._generator, state["generator"])

    def _model_loss(self, stream: world.Stream) -> tuple[Tensor, Tensor, Metrics]:
        """The states `[T, B, S]` that the model infers, and its loss."""
        c, shape, allowed = self.config, stream.starts.shape, None
        actions = self.policy.encode(apply(_rows, stream.actions)).unflatten(0, shape)
        if stream.action_masks is not None:
            allowed = self.policy.head.allowed(apply(_rows, stream.action_masks))
        observed = self.model.observe(stream, actions, generator=self._generator)
        losses = self.model.losses(
            observed.states, stream, None if allowed is None else allowed.unflatten(0, shape)
        )
        balanced, kl = world.kl_loss(
            observed.posterior,
            observed.prior,
            free_nats=c.free_nats,
            dynamics_coef=c.dynamics_coef,
            representation_coef=c.representation_coef,
        )
        share = stream.valid / stream.valid.sum().clamp(min=1)
        means = {f"{name}_loss": (x * share).sum() for name, x in losses.items()}
        loss = (balanced * share).sum()
        for name, mean in means.items():
            loss = loss + (c.observation_coef * mean if name == "observation_loss" else mean)
        return observed.states, loss, {"model_loss": loss, **means, "kl": (kl * share).sum()}

    def _starts(self, stream: world.Stream) -> tuple[Tensor, Tensor]:
        """`[N]` each: the rows to imagine from, and whether anything can follow them."""
        live = (stream.valid & ~stream.terminated).flatten()
        count = self.config.imagination_starts
        if count >= len(live):
            return torch.arange(len(live), device=self.device), live
        keys = torch.rand(len(live), generator=self._generator, device=self.device)
        chosen = (keys + live).topk(count).indices
        return chosen, live[chosen]

    def _dream(self, first: Tensor, live: Tensor, *, masked: bool) -> tuple[Tensor, Metrics]:
        """The imagined returns of `first [N, S]`, and the actor's and critic's losses."""
        c, model, policy, two_hot = self.config, self.model, self.policy, self.model.two_hot
        draws: list[Tensor] = []
        masks: list[Any] = []

        def act(state: Tensor) -> Tensor:
            masks.append(model.allowed(state) if masked else None)
            draws.append(policy.sample(state, masks[-1], generator=self._generator).draws)
            return policy._encode_draws(draws[-1])

        # The score-function gradient needs no path through the dynamics, so this keeps no graph.
        with torch.no_grad():
            states = model.rssm.imagine(first, act, c.imagination_steps, generator=self._generator)
        logits = self.critic(states[:-1])
        with torch.no_grad():
            values = torch.cat([two_hot.mean(logits), two_hot.mean(self.critic(states[-1:]))])
            slow = two_hot.mean(self.slow_critic(states[:-1]))
            # A NaN is reported with its cause at the end of the update, not as a bad discount.
            discounts = c.gamma * model.continues(states[1:]).nan_to_num()
            rewards = model.rewards(states[1:])
            returns = world.lambda_returns(rewards, values, discounts, lam=c.td_lambda)
            weights = torch.cat([live[None].to(discounts.dtype), discounts[:-1]]).cumprod(0)
            scale = self.normalizer.update(returns.where(live, math.nan))
            advantages = (returns - values[:-1]) / scale
        logprobs, entropy = policy.logprob_entropy(
            _rows(states[:-1]), torch.cat(draws), torch.cat(masks) if masked else None
        )
        share = weights / weights.sum().clamp(min=1)
        return returns[0], {
            "actor_loss": world.actor_loss(
                logprobs, entropy, _rows(advantages), _rows(weights), entropy_coef=c.entropy_coef
            ),
            "critic_loss": world.critic_loss(
                logits, returns, slow, weights, two_hot, slow_coef=c.slow_critic_coef
            ),
            "entropy": entropy.detach() @ _rows(share),
            "value": (values[:-1] * share).sum(),
            "return_scale": scale,
        }

    def _replay_loss(
        self, states: Tensor, stream: world.Stream, chosen: Tensor, imagined: Tensor
    ) -> Tensor:
        """The critic's loss on the real rewards, bootstrapped by the `imagined` returns of the
        rows that were `chosen`, and by its own values elsewhere."""
        c, two_hot = self.config, self.model.two_hot
        logits = self.critic(states)
        with torch.no_grad():
            values = two_hot.mean(logits).put_(chosen, imagined)
            slow = two_hot.mean(self.slow_critic(states[:-1]))
            real = (stream.valid & ~stream.starts)[1:]  # A step leads from the row before to this.
            returns = world.lambda_returns(
                stream.rewards[1:],
                values,
                c.gamma * (~stream.terminated[1:]).to(values.dtype),
                lam=c.td_lambda,
                truncated=~real.roll(-1, 0),
            )
        return world.critic_loss(
            logits[:-1], returns, slow, real, two_hot, slow_coef=c.slow_critic_coef
        )

    def _descend(self, loss: Tensor) -> Metrics:
        """One backward pass, since the critic's loss on replay reaches two of the three parts."""
        decay = self._decay(self.act.steps + 1)
        groups = {name: list(x._parameters.values()) for name, x in self._optimizers.items()}
        everything = [p for group in groups.values() for p in group]
        gradients = iter(torch.autograd.grad(loss, everything, materialize_grads=True))
        return {
            f"{name}_grad_norm": self._optimizers[name]._descend(
                [next(gradients) for _ in groups[name]], decay * lr
            )
            for name, lr in self._rates.items()
        }


def _rows(x: Tensor) -> Tensor:
    return x.flatten(0, 1)


def _diagnosis(batch: Mapping[str, Nested]) -> str:
    bad = [name for name, x in named_leaves(batch, "").items() if not x.isfinite().all()]
    cause = f"The {bad[0]} of the sample hold NaN or infinity" if bad else "Lower the learning rate"
    return f"a loss or its gradient is not finite, and such a step is not applied. {cause}"

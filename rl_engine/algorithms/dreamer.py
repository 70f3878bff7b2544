"""DreamerV3 (Hafner et al., 2025): an actor and a critic that learn inside a world model."""

import copy
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, NamedTuple

import torch
from gymnasium import Space
from torch import Tensor

from rl_engine.algorithms.algorithm import Algorithm, AlgorithmConfig, Batch, diverged
from rl_engine.algorithms.dreamer_actor import DreamerActor, DreamerSampler
from rl_engine.errors import UserError
from rl_engine.loops.sequences import Sequences
from rl_engine.nested import apply
from rl_engine.nn import world
from rl_engine.nn.devices import batch_on
from rl_engine.nn.optimizer import polyak_update
from rl_engine.nn.user_module import ModuleSource, UserModule
from rl_engine.nn.values import RangeCheck
from rl_engine.settings import ChangeIsReported, MayMove

Metrics = dict[str, Tensor]


class Sizes(NamedTuple):
    hidden_size: int
    memory_size: int
    latents: int
    classes: int
    channels: int
    layers: int


# From 12m on, these are the paper's sizes, and each follows from the hidden size.
_SIZES = {
    "tiny": Sizes(64, 64, 8, 8, 4, 1),
    "small": Sizes(128, 256, 16, 16, 8, 2),
    **{
        name: Sizes(width, 8 * width, 32, width // 16, width // 16, 3)
        for name, width in {"12m": 256, "25m": 384, "50m": 512, "100m": 768}.items()
    },
    "200m": Sizes(1024, 8192, 32, 64, 64, 3),
    "400m": Sizes(1536, 12288, 32, 96, 96, 3),
}


@dataclass(frozen=True, kw_only=True)
class DreamerConfig(AlgorithmConfig):
    """Dreamer's settings."""

    size: Literal["tiny", "small", "12m", "25m", "50m", "100m", "200m", "400m"] = "small"
    """The networks' sizes. Tiny and small suit a CPU; the others are the paper's."""
    hidden_size: int | None = None
    """The width of every MLP. By default it follows from size, as do the next five."""
    layers: int | None = None
    """The hidden layers of the encoder, the decoder, the actor and the critic."""
    memory_size: int | None = None
    """The width of the GRU's state."""
    latents: int | None = None
    """The categorical variables that are drawn at each step."""
    classes: int | None = None
    """The values that each of them can take."""
    channels: int | None = None
    """The convolutions of an image have 2, 3, 4 and 4 times this many."""
    blocks: int = 8
    """The GRU's state is cut into this many blocks, with recurrent weights only within each."""
    bins: int = 101
    """The bins that a reward or a value is predicted over."""
    bin_limit: float = 20.0
    """The bins are even in symlog from minus this to this. A target beyond them stops the run."""
    unimix: float = 0.01
    """The share of the uniform distribution in every latent and every choice of action."""
    std_range: tuple[float, float] = (0.1, 1.0)
    """The least and the largest std of a real action, whose bounds count as -1 and 1."""
    module: MayMove[str | None] = None
    """file.py:factory, which makes your own encoder."""

    free_nats: float = 1.0
    """A step's KL between the posterior and the prior costs nothing below this."""
    dynamics_coef: float = 1.0
    """The weight of that KL as it trains the prior."""
    representation_coef: float = 0.1
    """The weight of that KL as it trains the posterior."""
    observation_coef: float = 1.0
    """The weight of the loss of predicting observations."""

    imagination_steps: int = 15
    """The length of an imagined rollout."""
    imagination_starts: int = 256
    """The most replayed states that an update imagines from. They are drawn at random."""
    gamma: float = 0.997
    """The discount."""
    td_lambda: float = 0.95
    """The lambda of the returns: 0 trusts the critic after one step, 1 only at the end."""
    entropy_coef: float = 3e-4
    """The weight of the actor's entropy, beside advantages over the returns' spread."""
    tau: float = 0.02
    """How far the slow critic moves towards the trained one at each update."""
    slow_critic_coef: float = 1.0
    """The weight of the pull towards the slow critic's values."""
    replay_critic_coef: float = 0.3
    """The weight of the critic's loss on the replayed steps, which also trains the model."""

    rollout_steps: int = 1
    """Steps of each env between rounds of updates."""
    learning_starts: int = 1000
    """Env steps before the first update. Until then the policy is nearly uniform."""
    lr: ChangeIsReported[float | None] = None
    """Adam's learning rate for the model; by default 1e-3, or 4e-5 at the paper's sizes."""
    actor_lr: ChangeIsReported[float | None] = None
    """Adam's learning rate for the actor; by default the model's."""
    critic_lr: ChangeIsReported[float | None] = None
    """Adam's learning rate for the critic; by default the model's."""
    schedule: ChangeIsReported[Literal["constant", "linear", "cosine"]] = "constant"
    """How those rates fall over the run."""
    final_lr_fraction: ChangeIsReported[float] = 0.0
    """The share of those rates that is left at the end."""
    adam_eps: float = 1e-8
    """Adam's epsilon."""
    max_grad_norm: float | None = 100.0
    """The gradients of the model, the actor and the critic are each scaled down to this norm."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.lr is None:
            object.__setattr__(self, "lr", 1e-3 if self.size in ("tiny", "small") else 4e-5)
        self._at_least(1, *Sizes._fields, "blocks", "rollout_steps")
        self._at_least(1, "imagination_steps", "imagination_starts")
        self._at_least(2, "classes", "bins")
        self._at_least(0, "free_nats", "dynamics_coef", "representation_coef", "observation_coef")
        self._at_least(0, "entropy_coef", "slow_critic_coef", "replay_critic_coef")
        self._at_least(0, "learning_starts", "lr", "actor_lr", "critic_lr")
        self._above(0, "adam_eps", "max_grad_norm", "tau")
        self._fraction("gamma", "td_lambda", "tau", "unimix", "final_lr_fraction")
        self._require("bin_limit", 0.001 <= self.bin_limit <= 80, "between 0.001 and 80")
        least, most = self.std_range
        self._require("std_range", 0 < least <= most <= 7, "in order, above 0 and at most 7")
        width = self._sizes.memory_size
        self._require("blocks", width % self.blocks == 0, f"a divisor of memory_size ({width})")

    @property
    def _sizes(self) -> Sizes:
        """The sizes that `size` stands for, with any that are given in their place."""
        defaults = _SIZES[self.size]._asdict()
        return Sizes(**{name: getattr(self, name) or n for name, n in defaults.items()})


class Dreamer(Algorithm):
    """Learns a world model from `Replay.sample_sequences`, and an actor and a critic from rollouts
    that the model imagines. The schedules run over `horizon` env steps."""

    Config = DreamerConfig
    loop = Sequences
    _from_config = ("gamma", "_rates", "_range_check")
    _stored: ClassVar[Mapping[str, str]] = {
        "networks": "networks",
        "optimizers": "_optimizers",
        "act": "behavior",
        "generator": "_generator",
    }

    config: DreamerConfig

    def build(self) -> None:
        c = self.config
        self.gamma, self._decay = c.gamma, self._make_schedule(1.0)
        self.actor = _make_actor(self.observation_space, self.action_space, c, self.module)
        self.model, self.policy = self.actor.model, self.actor.policy
        sizes = [self.model.rssm.state_size, *[c._sizes.hidden_size] * c._sizes.layers]
        self.critic = world.NormedMLP(sizes, c.bins, gain=0.0).float()
        self.slow_critic = copy.deepcopy(self.critic).requires_grad_(False)
        self.normalizer = world.ReturnNormalizer()
        reach, advice = math.expm1(c.bin_limit), "Raise bin_limit, or lower reward_scale"
        self._range_check = RangeCheck(-reach, reach, "the bins", advice)
        parts = ("actor", "critic", "slow_critic", "normalizer")
        self.networks = torch.nn.ModuleDict({x: getattr(self, x) for x in parts}).to(self.device)

        rates = {"model": c.lr, "actor": c.actor_lr, "critic": c.critic_lr}
        self._rates: dict[str, Any] = {k: c.lr if lr is None else lr for k, lr in rates.items()}
        trained = {"model": self.model, "actor": self.policy, "critic": self.critic}
        self._optimizers = {k: self._make_optimizer(x, self._decay) for k, x in trained.items()}
        self._generator = self.make_generator("updates")
        self.behavior = DreamerSampler(self.actor, self.make_generator("actions"))

    def update(self, batch: Batch) -> dict[str, float]:
        """Take a gradient step of the model, the actor and the critic, on sequences `[T, B]`."""
        c, stream = self.config, world.as_stream(batch_on(self.device, batch))
        try:
            self.model.encoder.train()  # The mode matters to a user's encoder.
            states, loss, metrics = self._model_loss(stream)
        finally:
            self.model.encoder.eval()
        chosen, weights = self._starts(stream)
        first = states.detach().flatten(0, 1)[chosen]
        returns, found = self._imagine(first, weights, masked=stream.action_masks is not None)
        self._range_check.add(returns.where(weights, 0.0), stream.rewards)
        metrics |= found
        loss = loss + found["actor_loss"] + found["critic_loss"]
        if c.replay_critic_coef:
            metrics["replay_critic_loss"] = self._replay_loss(states, stream, chosen, returns)
            loss = loss + c.replay_critic_coef * metrics["replay_critic_loss"]
        metrics |= self._step(loss)
        with torch.no_grad():
            polyak_update(
                list(self.slow_critic.parameters()), list(self.critic.parameters()), c.tau
            )
            numbers = torch.stack(list(metrics.values())).tolist()
        if not math.isfinite(sum(numbers)):
            raise diverged(
                f"after {self.behavior.steps} env steps", batch, "Lower the learning rate"
            )
        lr = self._rates["model"] * self._decay(self.behavior.steps + 1)
        return dict(zip(metrics, numbers, strict=True), lr=lr)

    def _model_loss(self, stream: world.Stream) -> tuple[Tensor, Tensor, Metrics]:
        """Return the states `[T, B, S]` that the model infers, its loss and metrics."""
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
        """Choose the rows `[N]` to imagine from, and tell whether anything can follow each."""
        live = (stream.valid & ~stream.terminated).flatten()
        count = self.config.imagination_starts
        if count >= len(live):
            return torch.arange(len(live), device=self.device), live
        keys = torch.rand(len(live), generator=self._generator, device=self.device)
        chosen = (keys + live).topk(count).indices
        return chosen, live[chosen]

    def _imagine(self, first: Tensor, live: Tensor, *, masked: bool) -> tuple[Tensor, Metrics]:
        """Imagine rollouts from `first [N, S]`, and give their returns, losses and metrics."""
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

    def _step(self, loss: Tensor) -> Metrics:
        """Step all three parts from one backward pass, since the replay loss reaches two."""
        decay = self._decay(self.behavior.steps + 1)
        groups = {name: list(x._parameters.values()) for name, x in self._optimizers.items()}
        everything = [p for group in groups.values() for p in group]
        gradients = iter(torch.autograd.grad(loss, everything, materialize_grads=True))
        return {
            f"{name}_grad_norm": self._optimizers[name]._descend(
                [next(gradients) for _ in groups[name]], decay * lr
            )
            for name, lr in self._rates.items()
        }


def _make_actor(
    observation_space: Space[Any],
    action_space: Space[Any],
    config: DreamerConfig,
    module: ModuleSource | None,
) -> DreamerActor:
    sizes, source = config._sizes, config.module if module is None else module
    hidden = sizes.hidden_size
    shape = {"hidden_size": hidden, "layers": sizes.layers, "channels": sizes.channels}
    encoder: UserModule | world.ObservationEncoder
    if source is None:
        encoder = world.ObservationEncoder(observation_space, **shape)
    elif (encoder := UserModule(source, observation_space, action_space)).whole:
        raise UserError("Dreamer needs a module that gives features, not a pair")
    state_size = sizes.memory_size + sizes.latents * sizes.classes
    policy = world.LatentPolicy(
        [state_size, *[hidden] * sizes.layers],
        action_space,
        unimix=config.unimix,
        std_range=config.std_range,
    )
    rssm = world.RSSM(
        encoder.features,
        policy.action_size,
        memory_size=sizes.memory_size,
        hidden_size=hidden,
        latents=sizes.latents,
        classes=sizes.classes,
        blocks=config.blocks,
        unimix=config.unimix,
    )
    decoder = world.ObservationDecoder(state_size, observation_space, **shape)
    two_hot = world.TwoHot(config.bins, config.bin_limit)
    model = world.WorldModel(
        encoder, rssm, decoder, two_hot, hidden_size=hidden, mask_size=policy.mask_size
    )
    return DreamerActor(model, policy)


def _rows(x: Tensor) -> Tensor:
    return x.flatten(0, 1)

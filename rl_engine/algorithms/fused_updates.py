"""The gradients of DQN and SAC for plain MLPs on the CPU, from native kernels and NumPy.

On a small network, autograd and torch's own calls cost several times what the arithmetic does, and
even at 256 x 256 about as much. NumPy's `mean` and `clip` are avoided too, since Python wraps them.
"""

import abc
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rl_engine import nn
from rl_engine.algorithms.algorithm import (
    Batch,
)
from rl_engine.algorithms.gradient_step import all_trainable, can_fuse
from rl_engine.algorithms.td_learning import (
    TDLearner,
)
from rl_engine.backends.selection import forced
from rl_engine.errors import UserError
from rl_engine.nn.fast_paths import Snapshot, is_unmodified
from rl_engine.nn.networks import Tower
from rl_engine.nn.q_networks import Critics
from rl_engine.nn.squashed import LOG_STD_RANGE, SquashedGaussian
from rl_engine.ops.perceptron import select_mlp
from rl_engine.ops.perceptron.native import PreparedPasses

_LOG_SCALE = 0.5 * math.log(2 * math.pi) + 2 * math.log(2)


class FusedUpdate(abc.ABC):
    """Decides when a fused update may replace autograd, and computes its TD loss."""

    def __init__(self, learner: TDLearner) -> None:
        self._algorithm, self._prepared_for = learner.algorithm, Snapshot()
        self._optimizers, self._generator = dict(learner.optimizers), learner.generator
        self._trained: list[Tensor] = [
            p for x in self._optimizers.values() for p in x._parameters.values()
        ]

    def applies_to(self, sample: Batch) -> bool:
        """Whether the kernels fit this sample, and nothing they skip is overridden or frozen."""
        algorithm = self._algorithm
        skipped = algorithm, algorithm.values, *self._optimizers.values()
        key = sample["rewards"].shape, forced(), algorithm.config, *skipped, *self._networks()
        if not self._prepared_for.matches(*key):
            self._huber = algorithm.config.huber
            plain = algorithm.values.width == 1 and is_unmodified(*skipped)
            self._applies = plain and self._prepare(sample)
            self._prepared_for = Snapshot(*key)
        return self._applies and all_trainable(self._trained)

    def _loss(self, errors: np.ndarray, sample: Batch) -> tuple[np.floating, np.ndarray]:
        """Return the sum of the critics' losses and its slopes, for errors `[N]` or `[C, N]`."""
        # Both losses are slope * (error - slope / 2), times 2 for the square.
        held = np.minimum(np.maximum(errors, -1), 1) if self._huber else errors
        slopes = held * ((1 if self._huber else 2) / errors.shape[-1])
        if "weights" in sample:
            slopes *= sample["weights"].numpy()
        return np.vdot(slopes, errors - held / 2), slopes

    @abc.abstractmethod
    def _networks(self) -> tuple[Any, ...]:
        """The algorithm's networks that the fused update replaces."""

    @abc.abstractmethod
    def _prepare(self, sample: Batch) -> bool:
        """Make the buffers for samples of this size, or return False if the kernels do not fit."""


class FusedDQNUpdate(FusedUpdate):
    """DQN's gradient for scalar values."""

    def _networks(self) -> tuple[nn.Actor, Tower]:
        return self._algorithm.actor, self._algorithm._target

    def gradients(
        self, sample: Batch, actions: Tensor
    ) -> tuple[list[Tensor], Tensor, dict[str, Any]]:
        """Return the gradients, the sizes of the TD errors, and the metrics."""
        online, target, encode = self._passes[0], self._passes[1], self._online.encode
        values, following = self._outputs

        x = encode(sample["next_observations"])
        target.forward(x)
        ranked = following
        if self._double:
            online.forward(x)
            ranked = values
        if (allowed := self._head.allowed(sample.get("next_action_masks"))) is not None:
            ranked = np.where(allowed.numpy(), ranked, -np.inf)
        best = following.take(self._firsts + ranked.argmax(1))
        wanted = sample["rewards"].numpy() + sample["discounts"].numpy() * best

        x = encode(sample["observations"])
        online.forward(x)
        picks = actions.numpy()
        if picks.view(np.uint64).max() >= values.shape[1]:  # A negative one reads as huge.
            raise UserError(f"the sample holds an action outside its {values.shape[1]} choices")
        places = self._firsts + picks
        taken = values.take(places)
        errors = taken - wanted
        loss, slopes = self._loss(errors, sample)
        self._slopes.fill(0)
        self._slopes.put(places, slopes)
        online.backward(x, self._upstream)
        metrics = {"loss": loss, "q_value": taken.sum() / len(errors)}
        return online.gradients, torch.from_numpy(np.abs(errors)), metrics

    def _prepare(self, sample: Batch) -> bool:
        actor, target = self._networks()
        if not (can_fuse(actor.tower, self._optimizers["critic"]) and can_fuse(target)):
            return False
        self._online, self._head = actor.tower, actor.head
        self._double = self._algorithm.config.double
        mlps: list[Any] = [actor.tower.mlp, target.mlp]
        x, activation = self._online.encode(sample["observations"]), mlps[0].activation
        if select_mlp(x, mlps[0].weights, mlps[0].biases, activation)[0] != "native":
            return False
        self._passes = [PreparedPasses(len(x), m.weights, m.biases, m.activation) for m in mlps]
        self._outputs = [passes.out.numpy() for passes in self._passes]
        self._upstream = torch.empty_like(self._passes[0].out)
        self._slopes = self._upstream.numpy()
        self._firsts = np.arange(len(x)) * self._upstream.shape[1]
        return True


class _Draw(NamedTuple):
    actions: np.ndarray
    logprobs: np.ndarray
    offsets: np.ndarray
    """The distance of each draw from its mean, before tanh."""
    free: np.ndarray
    """True where the log std was not clamped."""


class FusedSACUpdate(FusedUpdate):
    """SAC's gradients for real actions and scalar critics, with the draws of autograd's path."""

    def _networks(self) -> tuple[nn.Actor, Critics, Critics]:
        algorithm = self._algorithm
        return algorithm.actor, algorithm.critics, algorithm.target_critics

    @np.errstate(all="ignore")  # The update reports what is not finite.
    def critic_gradients(
        self, sample: Batch, alpha: float, subset: Sequence[int] | None
    ) -> tuple[list[Tensor], Tensor, dict[str, Any]]:
        """Return the gradients, the sizes of the TD errors, and the metrics.

        `subset` lists the target critics to use, and None means all of them.
        """
        encode, rows = self._actor.tower.encode, len(self._inputs)
        following = self._draw(encode(sample["next_observations"]))
        targets = self._targets if subset is None else [self._targets[i] for i in subset]
        soft = self._values(targets).min(0) - alpha * following.logprobs
        rewards, discounts = (sample[k].numpy().reshape(rows) for k in ("rewards", "discounts"))

        taken = self._actor.head._unit_actions(sample["actions"])
        torch.cat([encode(sample["observations"]), taken], 1, out=self._inputs)
        values = self._values(self._critics)
        errors = values - (rewards + discounts * soft)
        loss, slopes = self._loss(errors, sample)
        for critic, own in zip(self._critics, slopes, strict=True):
            critic.backward(self._inputs, _column(own))
        metrics = {"loss": loss, "q_value": values.sum() / values.size}
        gradients = [x for critic in self._critics for x in critic.gradients]
        return gradients, torch.from_numpy(np.abs(errors).sum(0) / len(errors)), metrics

    @np.errstate(all="ignore")
    def actor_gradients(self, sample: Batch, alpha: float) -> tuple[list[Tensor], dict[str, Any]]:
        """Return the gradients of `mean(alpha * logprobs - lowest value)`, and the metrics."""
        x, rows = self._actor.tower.encode(sample["observations"]), len(self._inputs)
        actions, logprobs, offsets, free = self._draw(x)
        values = self._values(self._critics)
        lowest = values.min(0)
        ties = (values == lowest).astype(np.float32)
        by_action = np.zeros_like(actions)
        for critic, own in zip(self._critics, ties / (ties.sum(0) * -rows), strict=True):
            critic.backward_to_input(self._inputs, _column(own), self._by_input)
            by_action += self._by_input.numpy()[:, x.shape[1] :]
        # Before tanh, a draw's log-prob has the slope 2 tanh, and tanh has 1 - tanh^2.
        share = alpha / rows
        by_mean = by_action * (1 - actions * actions) + 2 * share * actions
        upstream = np.concatenate([by_mean, (by_mean * offsets - share) * free], 1)
        self._policy.backward(x, torch.from_numpy(upstream))
        entropy = -logprobs.sum() / rows
        loss = -(lowest.sum() / rows + alpha * entropy)
        return self._policy.gradients, {"actor_loss": loss, "entropy": entropy, "alpha": alpha}

    def _draw(self, x: Tensor) -> _Draw:
        """Draw as `SquashedGaussian.draw` does, and make `x` and the actions the critics' input."""
        self._policy.forward(x)
        noise, outputs = self._noise.normal_(generator=self._generator).numpy(), self._policy.out
        means, given = outputs.numpy().reshape(len(x), 2, -1).swapaxes(0, 1)
        log_std = np.minimum(np.maximum(given, LOG_STD_RANGE[0]), LOG_STD_RANGE[1])
        offsets = np.exp(log_std) * noise
        drawn = means + offsets
        size, actions = np.abs(drawn), np.tanh(drawn)
        terms = 2 * (size + np.log1p(np.exp(-2 * size))) - log_std - noise * noise / 2 - _LOG_SCALE
        torch.cat([x, torch.from_numpy(actions)], 1, out=self._inputs)
        return _Draw(actions, terms.sum(1), offsets, log_std == given)

    def _values(self, critics: Sequence[PreparedPasses]) -> np.ndarray:
        for critic in critics:
            critic.forward(self._inputs)
        return np.array([critic.out.numpy()[:, 0] for critic in critics])

    def _prepare(self, sample: Batch) -> bool:
        (actor, critics, targets), optimizers = self._networks(), self._optimizers
        pairs = (actor, optimizers["actor"]), (critics, optimizers["critic"]), (targets, None)
        if type(actor) is not SquashedGaussian or not all(can_fuse(*pair) for pair in pairs):
            return False
        self._actor = actor
        mlps: list[Any] = [actor.tower.mlp, *critics.mlps, *targets.mlps]
        x, reals = actor.tower.encode(sample["observations"]), actor.head.layout.reals
        self._inputs = x.new_empty((len(x), x.shape[1] + reals))
        self._by_input, self._noise = torch.empty_like(self._inputs), x.new_empty((len(x), reals))
        passes: list[PreparedPasses] = []
        for mlp in mlps:
            layers = mlp.weights, mlp.biases, mlp.activation
            if select_mlp(self._inputs if passes else x, *layers)[0] != "native":
                return False
            passes.append(PreparedPasses(len(x), *layers))
        count = len(passes) // 2
        self._policy, self._critics, self._targets = passes[0], passes[1:-count], passes[-count:]
        return True


def _column(values: np.ndarray) -> Tensor:
    return torch.from_numpy(values.astype(np.float32, copy=False)[:, None])

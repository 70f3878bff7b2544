"""SAC's gradients for plain MLPs and real actions on the CPU, from their kernels and NumPy.

Even at 256 x 256, autograd and torch's small calls cost about as much as the products do.
NumPy's `mean` and `clip` are avoided too, for the Python that wraps them.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rl_engine import nn
from rl_engine.algorithms._off_policy import Sample
from rl_engine.algorithms._td_chain import TDChain
from rl_engine.algorithms.gradient_step import can_fuse
from rl_engine.nn.q_networks import Critics
from rl_engine.nn.squashed import LOG_STD_RANGE, SquashedGaussian
from rl_engine.ops.perceptron import select_mlp
from rl_engine.ops.perceptron.native import PreparedPasses

_LOG_SCALE = 0.5 * math.log(2 * math.pi) + 2 * math.log(2)


class _Draw(NamedTuple):
    actions: np.ndarray
    logprobs: np.ndarray
    offsets: np.ndarray
    """Of each draw from its mean, before tanh."""
    free: np.ndarray
    """Where the log std was not clamped."""


class SoftChain(TDChain):
    """SAC's update for scalar critics. It draws the same random numbers as autograd's path."""

    def _networks(self) -> tuple[nn.Actor, Critics, Critics]:
        algorithm = self._algorithm
        return algorithm.actor, algorithm.critics, algorithm.target_critics

    @np.errstate(all="ignore")  # The update names what is not finite.
    def critic_gradients(
        self, sample: Sample, alpha: float, judges: Sequence[int] | None
    ) -> tuple[list[Tensor], Tensor, dict[str, Any]]:
        """The gradients, the sizes of the TD errors, and the metrics. `judges` are the target
        critics to ask, or None for all."""
        encode, rows = self._actor.tower.encode, len(self._inputs)
        following = self._draw(encode(sample["next_observations"]))
        targets = self._targets if judges is None else [self._targets[i] for i in judges]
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
    def actor_gradients(self, sample: Sample, alpha: float) -> tuple[list[Tensor], dict[str, Any]]:
        """Those of `mean(alpha * logprobs - the lowest value)`, and the metrics."""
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
        """As `SquashedGaussian.draw` does. It also makes `x` and the actions the critics' input."""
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

    def _prepare(self, sample: Sample) -> bool:
        (actor, critics, targets), optimizers = self._networks(), self._optimizers
        pairs = (actor, optimizers["actor"]), (critics, optimizers["critic"]), (targets, None)
        if type(actor) is not SquashedGaussian or not all(can_fuse(*pair) for pair in pairs):
            return False
        self._actor, self._generator = actor, self._algorithm._generator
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

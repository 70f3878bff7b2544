"""DQN's gradient for a plain MLP on the CPU, from its kernels and a few NumPy calls.

On a small network, autograd and torch's own calls cost several times what the arithmetic does.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from rl_engine import nn
from rl_engine.algorithms._off_policy import Sample
from rl_engine.algorithms._td_chain import TDChain
from rl_engine.algorithms.gradient_step import can_fuse
from rl_engine.errors import UserError
from rl_engine.nn.networks import Tower
from rl_engine.ops.perceptron import select_mlp
from rl_engine.ops.perceptron.native import PreparedPasses


class QChain(TDChain):
    def _networks(self) -> tuple[nn.Actor, Tower]:
        return self._algorithm.actor, self._algorithm._target

    def __call__(
        self, sample: Sample, actions: Tensor
    ) -> tuple[list[Tensor], Tensor, dict[str, Any]]:
        """The gradients, the sizes of the TD errors, and the metrics."""
        online, target, encode = self._passes[0], self._passes[1], self._online.encode
        values, following = self._outputs

        x = encode(sample["next_observations"])
        target.forward(x)
        judged = following
        if self._double:
            online.forward(x)
            judged = values
        if (allowed := self._head.allowed(sample.get("next_action_masks"))) is not None:
            judged = np.where(allowed.numpy(), judged, -np.inf)
        best = following.take(self._firsts + judged.argmax(1))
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

    def _prepare(self, sample: Sample) -> bool:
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

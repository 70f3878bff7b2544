"""The kernels of a gradient step on plain MLPs, called in turn on buffers that stay.

They are the kernels that autograd would call, on the same numbers, so the result is the same bit
for bit. What is saved is the graph, the allocations and the repeated checks.
"""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from rl_engine import nn
from rl_engine.algorithms._rollouts import Rows
from rl_engine.nn._fast_paths import is_unmodified
from rl_engine.ops.actor_critic.native import PreparedLoss
from rl_engine.ops.actor_critic.terms import Targets, make_coefficients
from rl_engine.ops.perceptron.native import PreparedPasses


def can_chain(network: torch.nn.Module, optimizer: nn.Optimizer | None = None) -> bool:
    """Whether `network` is made of unmodified MLPs, whose weights are all that `optimizer` has."""
    modules = list(network.modules())
    if not is_unmodified(*modules) or any(getattr(x, "activate_last", False) for x in modules):
        return False
    if optimizer is None:
        return True
    weights = [p for x in modules if isinstance(x, nn.MLP) for p in (*x.weights, *x.biases)]
    weights += [p for name, p in network.named_parameters() if name.endswith("head.log_std")]
    trained = list(map(id, optimizer._parameters.values()))
    same = trained == list(map(id, network.parameters())) and {*trained} == {*map(id, weights)}
    return same and is_unmodified(optimizer)


def all_learn(parameters: Iterable[Tensor]) -> bool:
    """Whether none of them is frozen or has a hook on its gradient."""
    return all(p.requires_grad and not p._backward_hooks for p in parameters)


class Chain:
    """For minibatches of `size` rows, like one that the ops have already checked and run."""

    def __init__(self, network: nn.ActorCritic, size: int, options: Mapping[str, Any]) -> None:
        head, tower = network.actor.head, network.actor.tower
        mlps = [x.mlp for x in (tower, network.critic) if x is not None and x.mlp is not None]
        self._tower = tower
        self._critic = network.critic if network.actor._privileged else None
        self._passes = [PreparedPasses(size, m.weights, m.biases, m.activation) for m in mlps]
        self._upstreams = [torch.zeros_like(passes.out) for passes in self._passes]
        has_values = network.shared or network.critic is not None
        self._loss = PreparedLoss(
            self._passes[0].out[:, : head.width],
            head.log_std,
            self._passes[-1].out[:, -1] if has_values else None,
            head.layout,
            make_coefficients(**options),
            d_outputs=self._upstreams[0][:, : head.width],
        )
        self._value_column = self._upstreams[0][:, -1] if network.shared else None
        if network.critic is not None:
            self._upstreams[1] = self._loss.d_values[:, None]
        found = {p: g for x in self._passes for p, g in zip(x.parameters, x.gradients, strict=True)}
        self._gradients = [found.get(p, self._loss.d_log_std) for p in network.parameters()]

    def forward(self, rows: Rows) -> list[float]:
        """The loss, then its stats."""
        x = self._tower.encode(rows["observations"])
        self._inputs = x, x if self._critic is None else self._critic.encode(rows["observations"])
        for passes, x in zip(self._passes, self._inputs, strict=False):
            passes.forward(x)
        return self._loss(rows.get("allowed"), *map(rows.get, Targets._fields))

    def backward(self) -> list[Tensor]:
        """A gradient for each of the network's parameters."""
        if self._value_column is not None:
            self._value_column.copy_(self._loss.d_values)
        for passes, x, upstream in zip(self._passes, self._inputs, self._upstreams, strict=False):
            passes.backward(x, upstream)
        return self._gradients

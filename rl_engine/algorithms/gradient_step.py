"""The gradient step of an actor-critic: the networks, the loss, its gradient and the optimiser."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from rl_engine import backends, nn, ops
from rl_engine.algorithms.rollouts import Rows
from rl_engine.backends.selection import forced
from rl_engine.errors import UserError
from rl_engine.nn.fast_paths import Snapshot, fast_paths_skip, is_unmodified, overrides
from rl_engine.nn.spaces import nest
from rl_engine.nn.values import ReturnDistribution
from rl_engine.ops.actor_critic.native import PreparedLoss
from rl_engine.ops.actor_critic.reference import loss_from_logprobs, mean
from rl_engine.ops.actor_critic.terms import STATS, Targets, make_coefficients
from rl_engine.ops.perceptron.native import PreparedPasses

_METRICS = ("loss", *STATS, "grad_norm")


@fast_paths_skip("_through_autograd", "_plain_loss")
class GradientStep:
    """Takes an actor-critic's gradient steps on `ops.actor_critic_loss`.

    An update calls `begin`, then `evaluate` and `step` for each minibatch, and then `report`. It
    may skip `step` after seeing the statistics, as PPO does at its target KL.

    For plain MLPs on the CPU, `FusedPasses` calls the kernels directly, since autograd would cost
    several times as much as they do. Other networks go through autograd.
    """

    def __init__(
        self,
        network: nn.ActorCritic,
        optimizer: nn.Optimizer,
        options: Mapping[str, Any] | None = None,
        *,
        compiled: bool,
    ) -> None:
        """`options` are arguments of `ops.actor_critic_loss` that are the same in every update."""
        self._network, self._optimizer, self._compiled = network, optimizer, compiled
        self._fixed_options, self._options = dict(options or {}), dict[str, Any]()
        self._compiled_loss: Callable[..., ops.PolicyLoss] | None = None
        self._fused_by_kind: dict[object, FusedPasses | None] = {}
        """Has a key for each kind of minibatch that ran natively, and a value once it recurs."""
        self._step_metrics: list[Any] = []
        self._checked, self._plain, self._own_logprobs = Snapshot(), False, False
        self._lr, self._can_fuse = 0.0, False
        self._options_key: tuple[Any, ...] = ()
        self._fused: FusedPasses | None = None
        self._fused_metrics: list[float] = []
        self._result: Any = None

    def begin(self, lr: float, **options: Any) -> None:
        """Start an update at this learning rate, with further arguments of the loss."""
        self._lr, self._step_metrics, self._options = lr, [], self._fixed_options | options
        self._options_key = *options.items(), forced()
        network, optimizer = self._network, self._optimizer
        if not self._checked.matches(self, network, optimizer):
            self._checked, self._fused_by_kind = Snapshot(self, network, optimizer), {}
            self._own_logprobs = overrides(network.actor.head, "logprob_entropy")
            eager = not self._compiled and network.value_head is None
            self._plain = eager and is_unmodified(self) and can_fuse(network, optimizer)
        self._can_fuse = self._plain and all_trainable(optimizer._parameters.values())

    def evaluate(self, rows: Rows) -> Mapping[str, Tensor | float]:
        """Compute the loss on these rows, and return its statistics."""
        size = rows["advantages"].shape[0]
        kind = size, *rows, self._options_key
        self._fused = None
        if self._can_fuse and kind in self._fused_by_kind:
            fused = self._fused_by_kind[kind] or FusedPasses(self._network, size, self._options)
            self._fused = self._fused_by_kind[kind] = fused
            self._fused_metrics = fused.forward(rows)
            return dict(zip(_METRICS, self._fused_metrics, strict=False))
        with backends.record() as used:
            self._result = self._through_autograd(rows)
        if self._can_fuse and set().union(*used.values()) == {"native"}:
            if len(self._fused_by_kind) > 3:  # An update has few kinds, but they may change.
                self._fused_by_kind.clear()
            self._fused_by_kind[kind] = None
        return self._result.stats

    def step(self) -> None:
        """Take an optimiser step on the loss that was last evaluated."""
        if self._fused is not None:
            gradients = self._fused.backward()
            self._step_metrics.append(
                [*self._fused_metrics, self._optimizer._follow(gradients, self._lr)]
            )
            return
        loss, stats = self._result
        norm = self._optimizer.minimize(loss, lr=self._lr)
        # Copied now, since a CUDA graph's next run overwrites its outputs.
        numbers = torch.stack([loss.detach(), *stats.values(), norm])
        self._step_metrics.append(numbers.tolist() if numbers.is_cpu else numbers)
        self._result = None

    def report(self) -> dict[str, float]:
        """Return the metrics' means over the steps since `begin`. Only this waits for a GPU."""
        if not self._step_metrics:
            return {}
        taken = self._step_metrics
        if isinstance(taken[0], Tensor):
            taken = torch.stack(taken).tolist()
        means = [sum(column) / len(taken) for column in zip(*taken, strict=True)]
        return {**dict(zip(_METRICS, means, strict=True)), "lr": self._lr}

    def _through_autograd(self, rows: Rows) -> ops.PolicyLoss:
        if self._compiled and self._compiled_loss is None:
            mode = "reduce-overhead" if next(self._network.parameters()).is_cuda else None
            self._compiled_loss = torch.compile(self._plain_loss, mode=mode)
        if compiled := self._compiled_loss:
            torch.compiler.cudagraph_mark_step_begin()
        if self._network.custom:
            # Batch norm cannot train on one row, as when 65 rows are split into 64 and 1.
            self._network.train(len(rows["advantages"]) > 1)
        try:
            with torch.enable_grad():
                return (compiled or self._plain_loss)(**rows)
        except RuntimeError as error:
            if not (compiled and isinstance(error, torch._dynamo.exc.TorchDynamoException)):
                raise
            cause = str(error).strip().partition("\n\n")[0]
            raise UserError(
                f"torch.compile failed, so leave out --compile: {cause:.400}"
            ) from error
        finally:
            if self._network.custom:
                self._network.eval()

    def _plain_loss(
        self, observations: Any, states: Any = None, starts: Tensor | None = None, **rest: Any
    ) -> ops.PolicyLoss:
        outputs, values = self._network(observations, states, starts)
        head, value_head = self._network.actor.head, self._network.value_head
        returns = rest.pop("returns") if value_head else None
        fitted = values if "returns" in rest else None
        if self._own_logprobs:
            result = _loss_from_head(head, outputs, fitted, self._options | rest)
        else:
            result = ops.actor_critic_loss(
                head.condition(outputs, rest["draws"]),
                layout=head.layout,
                log_std=head.log_std,
                values=fitted,
                **self._options,
                **rest,
            )
        if value_head is None or returns is None:
            return result
        # A distribution is fitted to the lambda-return, as one sample of it.
        value_loss = mean(
            value_head.loss(values, ReturnDistribution(returns[..., None])), rest.get("mask")
        )
        loss = result.loss + self._options["value_coef"] * value_loss
        return ops.PolicyLoss(loss, result.stats | {"value_loss": value_loss.detach()})


def _loss_from_head(
    head: nn.ActionHead, outputs: Tensor, values: Tensor | None, arguments: dict[str, Any]
) -> ops.PolicyLoss:
    """Compute `ops.actor_critic_loss` for a head that has its own log-probs and entropy."""
    targets = Targets._make(arguments.pop(name, None) for name in Targets._fields)
    allowed, draws, masks = arguments.pop("allowed", None), targets.draws, None
    if targets.mask is not None:  # A row that does not count may hold anything.
        counts = targets.mask[:, None]
        outputs, draws = outputs.where(counts, 0.0), draws.where(counts, 0.0)
        allowed = None if allowed is None else allowed | ~counts
    if allowed is not None:
        sizes = {part.path: part.mask_size for part in head._parts if part.mask_size}
        masks = nest(zip(sizes, allowed.split([*sizes.values()], 1), strict=True))
    logprobs, entropy = head.logprob_entropy(outputs, draws, masks)
    coefficients = make_coefficients(**arguments)
    loss, stats = loss_from_logprobs(logprobs, entropy, values, targets, coefficients)
    return ops.PolicyLoss(loss, dict(zip(STATS, stats.unbind(), strict=True)))


def can_fuse(network: torch.nn.Module, optimizer: nn.Optimizer | None = None) -> bool:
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


def all_trainable(parameters: Iterable[Tensor]) -> bool:
    """Whether none of the parameters is frozen or has a hook on its gradient."""
    return all(p.requires_grad and not p._backward_hooks for p in parameters)


class FusedPasses:
    """Runs the forward and backward kernels of plain MLPs on buffers that are allocated once.

    Autograd would call the same kernels on the same numbers, so the result is the same bit for
    bit. This saves the graph, the allocations and the argument checks. Each minibatch must have
    `size` rows, and be like one that the ops have already checked and run.
    """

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
        """Return the loss, followed by its statistics."""
        x = self._tower.encode(rows["observations"])
        self._inputs = x, x if self._critic is None else self._critic.encode(rows["observations"])
        for passes, x in zip(self._passes, self._inputs, strict=False):
            passes.forward(x)
        return self._loss(rows.get("allowed"), *map(rows.get, Targets._fields))

    def backward(self) -> list[Tensor]:
        """Return a gradient for each of the network's parameters."""
        if self._value_column is not None:
            self._value_column.copy_(self._loss.d_values)
        for passes, x, upstream in zip(self._passes, self._inputs, self._upstreams, strict=False):
            passes.backward(x, upstream)
        return self._gradients

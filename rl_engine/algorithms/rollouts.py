"""Turns a `[T, B]` rollout into what a loss takes: values, advantages, rows and minibatches."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from rl_engine import ops
from rl_engine.algorithms.algorithm import Batch
from rl_engine.nested import Nested, apply, is_branch
from rl_engine.nn import ActionHead, ActorCritic

Rows = dict[str, Any]
"""Keyword arguments of the loss, and the networks' inputs, each with one row per step."""

_HEAVY_ROWS = 512  # How many images pass through a network at once when only values are needed.


def flat(x: Nested) -> Nested:
    """Reshape `[T, B, ...]` tensors to `[T * B, ...]`."""
    return apply(flat, x) if is_branch(x) else x.flatten(0, 1)


def take(x: Nested, index: Tensor) -> Nested:
    """Select the rows at `index` of each tensor."""
    if type(x) is dict:
        return {key: take(part, index) for key, part in x.items()}
    return x.index_select(0, index)


def count_steps(batch: Batch) -> int:
    """Count a rollout's env steps, leaving out those that are not "valid"."""
    valid = batch.get("valid", None)
    return batch["rewards"].numel() if valid is None else int(valid.sum())


@torch.no_grad()
def estimate_values(network: ActorCritic, batch: Batch) -> tuple[Tensor, Tensor]:
    """Return the values of the observations and of the next observations.

    Both are `[T, B]`, or `[T, B, G]` with a value head of G discounts.
    """
    shape = batch["rewards"].shape
    states = flat(batch["states"]) if "states" in batch else None
    values, states = _values(network, flat(batch["observations"]), states)
    values = values.contiguous().unflatten(0, shape)
    # Most next observations are the following step's own, whose value is known.
    unknown = batch["truncated"].to(torch.bool, copy=True, memory_format=torch.contiguous_format)
    unknown[-1] = True
    if "valid" in batch:
        unknown[:-1] |= ~batch["valid"][1:]
    index = unknown.view(-1).nonzero().view(-1)
    finals = take(flat(batch["next_observations"]), index)
    next_values = values.roll(-1, 0)
    next_values.flatten(0, 1)[index] = _values(network, finals, states and take(states, index))[0]
    return values, next_values


def _values(network: ActorCritic, observations: Nested, states: Any) -> tuple[Tensor, Any]:
    if not network.heavy:
        return network.values(observations, states)
    inputs = {"observations": observations} | ({"states": states} if states else {})
    parts = [network.values(**part) for part in chunks(inputs, _HEAVY_ROWS)]
    after = states and apply(lambda *x: torch.cat(x), *[state for _, state in parts])
    return torch.cat([values for values, _ in parts]), after


def gae(
    batch: Batch, values: Tensor, next_values: Tensor, gamma: float | Tensor, lam: float
) -> ops.AdvantagesReturns:
    """Run `ops.gae` on the rewards and episode ends of a rollout's "valid" steps."""
    return ops.gae(
        batch["rewards"],
        values,
        dim=0,
        gamma=gamma,
        lam=lam,
        next_values=next_values,
        terminated=batch["terminated"],
        truncated=batch["truncated"],
        mask=batch.get("valid", None),
    )


def explained_variance(
    advantages: Tensor, returns: Tensor, mask: Tensor | None
) -> dict[str, float]:
    """Return the metric of that name, or no metric if the returns do not vary."""
    if mask is not None:
        advantages, returns = advantages[mask], returns[mask]
    if returns.numel() > 1 and (variance := float(returns.var())) > 0:
        return {"explained_variance": 1 - float(advantages.var()) / variance}
    return {}


def loss_rows(head: ActionHead, batch: Batch, **targets: Tensor | None) -> Rows:
    """Flatten a rollout into rows. `targets` are `[T, B]` arguments of `ops.actor_critic_loss`."""
    rows = {
        name: x.detach().float().contiguous().flatten(0, 1)
        for name, x in targets.items()
        if x is not None
    }
    inputs = ("observations", "states", "starts") if "states" in batch else ("observations",)
    rows |= {name: flat(batch[name]) for name in inputs}
    if (valid := batch.get("valid", None)) is not None:
        rows["mask"] = valid.bool().contiguous().view(-1)
    rows["draws"] = flat(batch["draws"]) if "draws" in batch else head.draws(batch["actions"])
    masks = flat(batch["action_masks"]) if "action_masks" in batch else None
    if (allowed := head.allowed(masks)) is not None:
        rows["allowed"] = allowed
    return rows


def chunks(rows: Rows, size: int) -> Iterator[Rows]:
    """Split the rows into consecutive chunks of at most `size`."""
    first = rows["observations"]
    while is_branch(first):
        first = next(iter(first.values()))
    for begin in range(0, len(first), size):
        yield apply(lambda x: x[begin : begin + size], rows)  # noqa: B023 (used at once)


def minibatches(
    rows: Rows,
    shape: torch.Size,
    size: int | None,
    sequence_length: int,
    generator: torch.Generator,
) -> Iterator[Rows]:
    """Yield one shuffled pass over the rows of a `[T, B]` rollout, about `size` rows at a time.

    With no `size` there is one minibatch. For a recurrent network the rows stay in sequences, and
    each sequence starts from the state that it was sampled with.
    """
    steps, envs = shape
    total, device = steps * envs, generator.device
    size = size or total
    if "states" not in rows:
        if size >= total:
            yield rows
            return
        for index in torch.randperm(total, generator=generator, device=device).split(size):
            yield take(rows, index)
        return

    length = min(sequence_length, steps)
    count = -(-steps // length) * envs
    order = torch.randperm(count, generator=generator, device=device)
    firsts = order // envs * (length * envs) + order % envs
    within = torch.arange(length, device=device)[:, None] * envs
    others = {key: x for key, x in rows.items() if key != "states"}
    for first in firsts.split(count if size >= total else max(size // length, 1)):
        index = (first + within).view(-1)
        minibatch = take(others, index.clamp(max=total - 1))
        minibatch["states"] = take(rows["states"], first)
        if steps % length:  # The last sequences run past the end.
            minibatch["mask"] = (index < total) & minibatch.get("mask", True)
        yield minibatch

"""From a `[T, B]` batch to what a loss takes: values, flat rows and minibatches."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from rl_engine.nested import Nested, apply, is_branch
from rl_engine.nn import ActorCritic

Batch = Mapping[str, Nested]
Rows = dict[str, Any]
"""Keyword arguments of the loss, and the networks' inputs, each with one row per step."""

_HEAVY_ROWS = 512  # How many images pass through a network at once when only values are needed.


def flat(x: Nested) -> Nested:
    return apply(flat, x) if is_branch(x) else x.flatten(0, 1)


def take(x: Nested, index: Tensor) -> Nested:
    if type(x) is dict:
        return {key: take(part, index) for key, part in x.items()}
    return x.index_select(0, index)


@torch.no_grad()
def estimate_values(network: ActorCritic, batch: Batch) -> tuple[Tensor, Tensor]:
    """The values of the observations and of the next observations, both `[T, B]` or `[T, B, G]`."""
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
    parts = [network.values(**part) for part in pieces(inputs, _HEAVY_ROWS)]
    after = states and apply(lambda *x: torch.cat(x), *[state for _, state in parts])
    return torch.cat([values for values, _ in parts]), after


def pieces(rows: Rows, size: int) -> Iterator[Rows]:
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
    """One shuffled pass over the rows of a `[T, B]` batch, about `size` of them at a time.

    With a memory, rows stay in sequences, and each starts from the state that it was sampled in.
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

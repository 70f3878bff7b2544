"""Find the routers of a mixture of experts, and add up what they do in a pass."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from rl_engine.errors import UserError
from rl_engine.llm.model.forward import ProbedModel

_NAMES = ("gate", "router")


class Tally(NamedTuple):
    """Sums over some tokens and over the layers."""

    choices: Tensor
    """`[E]`, integers: how often each expert was chosen."""
    probabilities: Tensor
    """`[E]`, in fp32: the routers' probabilities of each expert, with their gradient."""
    rows: int
    """The number of tokens times the number of layers."""

    def plus(self, other: "Tally", times: int = 1) -> "Tally":
        return Tally(*(own + times * theirs for own, theirs in zip(self, other, strict=True)))  # type: ignore[arg-type, operator]


class _Call(NamedTuple):
    """What a router gave for N tokens."""

    scores: Tensor
    """`[N, E]`"""
    chosen: Tensor
    """`[N, K]`"""


Calls = dict[nn.Module, list[_Call]]


class Routers:
    """The learned routers of a model. It raises if a loss on them could have no effect."""

    def __init__(self, model: ProbedModel) -> None:
        self._model = model
        self._blocks = dict(_routers_in(model.model))
        sizes = {_size(block.experts) for block in self._blocks.values()}
        if not sizes or None in sizes:
            raise _refusal("this model has no router that chooses among experts")
        if len(sizes) > 1:
            raise _refusal("this model's layers have different numbers of experts")
        self.experts: int = sizes.pop()  # type: ignore[assignment]
        ids = model.probe_ids(1, 5)
        with model.probing(), torch.enable_grad(), self.recording() as calls:
            model.logits(ids)
        first = {router: own[0] for router, own in calls.items()}
        if not first or any(len(call.scores) != ids.numel() for call in first.values()):
            raise _refusal("this model's routers do not give each token a score for each expert")
        if all(call.chosen.shape[1] >= self.experts for call in first.values()):
            raise _refusal("this model sends each token to all of its experts")
        is_trained = any(p.requires_grad for p in model.model.parameters())
        if is_trained and not any(call.scores.requires_grad for call in first.values()):
            raise _refusal(
                "no trained weight changes this model's routing. Train the routers or a layer "
                "before them, as --lora-targets can"
            )
        self._normalised = {router for router, x in first.items() if _are_probabilities(x.scores)}

    @contextmanager
    def recording(self) -> Iterator[Calls]:
        """Yield the routers' results in the block.

        It only keeps them, so that a checkpointed layer saves the same tensors when it runs again.
        """
        calls: Calls = {}
        before = self._model.hooks
        self._model.hooks = dict.fromkeys(self._blocks, partial(self._record, calls))
        try:
            yield calls
        finally:
            self._model.hooks = before

    def tally(self, calls: Calls, holders: Tensor) -> Tally:
        """Add up one pass. `holders` `[B, T]`, on the host, says how often each token counts.

        The pass may have stopped short of T, as one does where the model's rotation changes.
        """
        seen = sum(len(call.scores) for call in next(iter(calls.values()), ()))
        if not seen:
            raise _refusal("this model's routers no longer run")
        holders = holders[:, : seen // len(holders)]
        device = self._model.device
        weights = holders.to(device, non_blocking=device.type == "cuda")
        choices = torch.zeros(self.experts, dtype=torch.long, device=device)
        probabilities = torch.zeros(self.experts, dtype=torch.float32, device=device)
        by_columns, layers = self._model.split_by_columns(), 0
        for router, own in calls.items():
            scores, chosen = (_joined(x, len(holders), router in by_columns) for x in zip(*own))  # noqa: B905
            repeats, rest = divmod(len(scores), holders.numel())
            if rest:
                raise _refusal("this model's routers do not see each token of a pass")
            each = weights.flatten().repeat(repeats)[:, None]
            shares = scores.float() if router in self._normalised else scores.float().softmax(-1)
            probabilities = probabilities + (shares * each).sum(0)
            choices.index_add_(0, chosen.flatten(), each.expand_as(chosen).flatten())
            layers += repeats
        return Tally(choices, probabilities, layers * int(holders.sum()))

    def _record(self, calls: Calls, router: nn.Module, _: Any, output: Any) -> None:
        tensors = [x.flatten(0, -2) for x in tree_leaves(output) if getattr(x, "ndim", 0) > 1]
        wide = [x for x in tensors if x.is_floating_point() and x.shape[1] == self.experts]
        if not wide:
            return
        scores = wide[-1]  # Llama 4 gives its weights, which are as wide, before its logits.
        chosen = next((x for x in tensors if not x.is_floating_point()), None)
        if chosen is None:
            count = getattr(router, "top_k", None) or getattr(self._blocks[router], "top_k", None)
            if not isinstance(count, int):
                return
            chosen = scores.detach().topk(count).indices
        calls.setdefault(router, []).append(_Call(scores, chosen))


def _routers_in(model: nn.Module) -> Iterator[tuple[nn.Module, Any]]:
    """Yield each router with the module that holds it and its experts.

    One that looks its experts up by the token's id has no choice to balance.
    """
    for block in model.modules():
        if "experts" in block._modules:
            for router in filter(None, map(block._modules.get, _NAMES)):
                if not any("Hash" in type(part).__name__ for part in router.modules()):
                    yield router, block


def _size(experts: nn.Module) -> int | None:
    if isinstance(experts, nn.ModuleList | nn.ModuleDict):
        return len(experts)
    return getattr(experts, "num_experts", None)


def _are_probabilities(scores: Tensor) -> bool:
    """Most routers give logits, and Gemma 4's give their softmax."""
    scores = scores.detach()
    return bool((scores >= 0).all() and ((scores.sum(-1) - 1).abs() < 1e-4).all())


def _joined(pieces: Collection[Tensor], rows: int, by_columns: bool) -> Tensor:
    """Put the pieces of a pass over `rows` rows in the order of its flattened tokens."""
    if len(pieces) == 1:
        return next(iter(pieces))
    if not by_columns:
        return torch.cat([*pieces])
    return torch.cat([x.unflatten(0, (rows, -1)) for x in pieces], 1).flatten(0, 1)


def _refusal(cause: str) -> UserError:
    return UserError(f"--router-aux-loss-coef must be 0, since {cause}")

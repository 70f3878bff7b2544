"""Run the prompt of a group once, when the group takes several micro-batches.

The prompt makes a pass of its own, which keeps its graph and each layer's keys and values or
final state. Each micro-batch then runs only its other tokens, from detached copies of those. Their
gradients add up in fp32, and after the last micro-batch one backward pass takes the sums through
the prompt.

A micro-batch still holds its prompt's tokens, so any pass that cannot use the kept keys simply runs
the whole of it.
"""

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from rl_engine import ops
from rl_engine.errors import UserError
from rl_engine.llm.model.attention_patch import LayerAttend
from rl_engine.llm.model.batching import ImageSequence, MicroBatch, Tree
from rl_engine.llm.model.forward import ProbedModel
from rl_engine.llm.model.head import Forward
from rl_engine.llm.model.patching import settings_of
from rl_engine.llm.model.recurrence_patch import Recurrence
from rl_engine.ops.tree_attention.prefix import attention_after

_Prefixes = dict[Hashable, tuple[Tensor, ...]]
"""The keys and values of each attention layer, and the state `[1, ...]` of each recurrence."""
_Place = tuple[Hashable, int]
_Sums = dict[_Place, Tensor]
"""The gradient so far of each of those tensors."""


class _IncompleteGradientError(UserError):
    def __init__(self) -> None:
        super().__init__(
            "a group is split over micro-batches that share one pass over its prompt, so a loss "
            "cannot keep a graph for later, or call torch.autograd.grad after a backward pass of "
            'its own. Raise --micro-batch-tokens until a group fits, or set average_over = "rows"'
        )


class SharedPrompt:
    """The first `length` tokens of some packed micro-batches, none of which predicts anything.

    Args:
        run: calls a `Forward` as cheaply as it can, and returns something from the end of the pass.
    """

    def __init__(self, policy: ProbedModel, length: int, run: Callable[[Forward], Tensor]) -> None:
        self._policy, self.length, self._run = policy, length, run
        self._differentiates = torch.is_grad_enabled()
        self._batch: MicroBatch | None = None
        self._has_added = self._needs_whole = False
        self._prefixes: _Prefixes = {}
        self._sums: _Sums = {}
        self._end: Tensor | None = None
        self._state: list[Any] | None = None

    def serve(self, batch: MicroBatch, work: Callable[[MicroBatch], None]) -> None:
        """Call `work`, and offer the prompt to its passes over `batch`.

        If it asks `autograd.grad` for a gradient through one of them, it is called again without.
        """
        if not self._needs_whole:
            self._batch, self._has_added = batch, False
            try:
                return work(batch)
            except _IncompleteGradientError:
                if self._has_added:
                    raise
                self._needs_whole = True
            finally:
                self._batch = None
        return work(batch)

    def rest_of(self, batch: MicroBatch) -> tuple[Forward, Tensor] | None:
        """Return a pass over the tokens after the prompt, and the places that are read from it.

        Return None if the kept keys are not those that a pass over the whole batch would compute.
        """
        if batch is not self._batch or torch.is_grad_enabled() != self._differentiates:
            return None
        assert batch.tree is not None
        length, ids, tree = self.length, batch.input_ids, batch.tree
        if any(len(own.prompt.ids) - 1 > length for own in batch.images):
            return None  # An image's tokens must all be in one pass.
        if self._state is None:
            images = [ImageSequence(own.prompt, range(length)) for own in batch.images[:1]]
            options = {"images": images, "long_rope": tree.long_rope}
            self._run_prompt(ids[:, :length], tree.positions[:, :length], **options)
        elif self._state != _state_of(self._policy.model):
            return None
        if not self._prefixes:
            return None
        rest = Tree(tree.positions[:, length:], (tree.offsets - length).clamp(min=0), tree.parents)
        attend = LayerAttend(_attend_after, self._prefixes, rest)
        recur = partial(_recur_after, self._prefixes, rest)
        images = [
            ImageSequence(own.prompt, [row - length for row in own.rows[length:]], length)
            for own in batch.images
        ]
        inputs = ids[:, length:], rest.positions, attend, recur
        forward = partial(self._policy.logits, *inputs, images=images, long_rope=tree.long_rope)
        return forward, batch.predictors - length

    def guard(self, hidden: Tensor) -> None:
        """Stop a backward pass from the result of `rest_of` that would miss the prompt."""

        def check(_: Tensor) -> None:
            # The second is false under `autograd.grad`, which would pass over the detached keys.
            if self._batch is None or not torch.autograd._is_checkpoint_valid():
                raise _IncompleteGradientError
            self._has_added = True

        if hidden.requires_grad:
            hidden.register_hook(check)

    def backward(self, loss: Tensor | None = None) -> None:
        """Add the prompt's share to the weights' gradients, and that of a `loss` on its pass."""
        self._prefixes.clear()
        roots = [] if loss is None else [(loss, torch.ones_like(loss))]
        if self._sums and self._end is not None and self._end.requires_grad:
            # The sums enter through hooks, so that this works however the layers are checkpointed.
            roots.append((self._end, torch.zeros_like(self._end)))
        if roots:
            torch.autograd.backward([x for x, _ in roots], [gradient for _, gradient in roots])

    def release(self) -> None:
        """Free the prompt's graph, keys, values, states and gradients."""
        self._prefixes.clear()
        self._sums.clear()
        self._end = None

    def _run_prompt(self, ids: Tensor, positions: Tensor, **options: Any) -> None:
        # The graph holds `attend` and `recur`, so those must not hold `self`.
        sums, differentiates = self._sums, self._differentiates
        offsets = torch.tensor([0, self.length])
        found: list[tuple[Hashable, tuple[Tensor, ...]]] | None = []

        def keep(key: Hashable, *tensors: Tensor) -> None:
            if found is not None:  # Otherwise the backward pass is running the layer again.
                leaves = (_leaf(x, sums, (key, i)) for i, x in enumerate(tensors))
                found.append((key, tuple(leaves) if differentiates else tensors))

        def attend(q: Tensor, k: Tensor, v: Tensor, *, layer: nn.Module, **scoring: Any) -> Tensor:
            k, v = k.contiguous(), v.contiguous()  # A view would keep a fused projection alive.
            for i, x in enumerate((k, v)):
                if x.requires_grad:
                    x.register_hook(partial(_add_sum, sums, (layer, i)))
            keep(layer, k, v)
            return ops.attention(q, k, v, offsets, **scoring)

        def recur(call: Recurrence) -> Tensor:
            out, state = call.over_tree(offsets, finals=[0])
            keep(call.key, state)
            return _WithState.apply(out, state, sums, (call.key, 0)) if state.requires_grad else out

        try:
            inputs = ids, positions, LayerAttend(attend), recur
            end = self._run(partial(self._policy.logits, *inputs, **options))
            assert found is not None
            # A layer that runs twice could not tell which keys a recomputation asks for.
            if len(dict(found)) == len(found):
                self._prefixes, self._end = dict(found), end[..., :1, :1].clone()
        finally:
            found = None
        self._state = _state_of(self._policy.model)


def _attend_after(
    prefixes: _Prefixes, tree: Tree, *heads: Tensor, layer: nn.Module, **scoring: Any
) -> Tensor:
    (q, k, v), (keys, values) = heads, prefixes[layer]
    return attention_after((keys, values), q, k, v, tree.offsets, tree.parents, **scoring)


def _recur_after(prefixes: _Prefixes, tree: Tree, call: Recurrence) -> Tensor:
    (state,) = prefixes[call.key]
    initial = state.expand(tree.parents.tolist().count(-1), *call.state_shape)
    return call.over_tree(tree.offsets, parents=tree.parents, initial=initial)[0]


class _WithState(torch.autograd.Function):
    """Passes on a recurrence's result, and gives its final state the sum of its gradients.

    Nothing else in the prompt's graph reads that state, so a hook on it would never run.
    """

    @staticmethod
    def forward(ctx: Any, out: Tensor, state: Tensor, sums: _Sums, place: _Place) -> Tensor:
        ctx.sums, ctx.place = sums, place
        return out.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return gradient, ctx.sums.pop(ctx.place, None), None, None


def _leaf(x: Tensor, sums: _Sums, place: _Place) -> Tensor:
    """Detach `x`, and have its gradients added to `sums[place]`."""

    def move(leaf: Tensor) -> None:
        gradient, leaf.grad = leaf.grad, None
        assert gradient is not None
        sums[place] = sums[place].add_(gradient) if place in sums else gradient.float()

    leaf = x.detach()
    # Reentrant checkpointing first runs a layer with no graph, so `x` cannot tell what it needs.
    if x.requires_grad or not torch.is_grad_enabled():
        leaf.requires_grad_().register_post_accumulate_grad_hook(move)
    return leaf


def _add_sum(sums: _Sums, place: _Place, gradient: Tensor) -> Tensor:
    return sums.pop(place).add_(gradient).to(gradient.dtype) if place in sums else gradient


def _state_of(model: nn.Module) -> list[Any]:
    """List what a loss might change between two passes, such as by turning an adapter off."""
    weights = [(p.data_ptr(), p._version, p.requires_grad) for p in model.parameters()]
    return [*settings_of(model.modules()), *weights]

"""The routers' load-balancing loss (Fedus et al., 2021), over all the samples of a step.

With E experts it is `E * sum_e f[e] * p[e]`, where `f[e]` is the share of tokens that go to expert
e and `p[e]` is the mean of its probability. Both are means over the layers and over every token of
every sample but its last, which the model never reads. So it is what transformers gives for the
whole step as one padded batch, however the step is packed or divided.

Only `p` has a gradient, so once `f` is known each micro-batch has a term of its own. A step of
several micro-batches first finds `f` in a pass with no gradients.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor

from rl_engine.llm.model.batching import MicroBatch
from rl_engine.llm.model.head import Forward
from rl_engine.llm.model.routers import Routers, Tally


class BalancingLoss:
    """Follows the policy's passes during one step, and gives each micro-batch's term.

    Args:
        run: makes the policy's passes over a micro-batch.
    """

    def __init__(self, routers: Routers, run: Callable[[MicroBatch], object]) -> None:
        self.experts = routers.experts
        self._routers, self._run = routers, run
        self._differentiates: bool | None = None  # None while no pass is followed
        self._tallies: dict[MicroBatch, Tally] = {}
        self._prompt: Tally | None = None
        self._prompt_graph: Tensor | None = None

    @contextmanager
    def following(self) -> Iterator[None]:
        """Tally the passes in the block that have its mode of gradients."""
        self._differentiates = torch.is_grad_enabled()
        try:
            yield
        finally:
            self._differentiates = self._prompt = self._prompt_graph = None
            self._tallies.clear()

    def tally(self, batch: MicroBatch) -> Tally:
        """Return the tally of the last pass over `batch`, and make that pass if there was none."""
        parts = batch.parts or [batch]
        if any(part not in self._tallies for part in parts):
            self._run(batch)
        total, *others = (self._tallies[part] for part in parts)
        self._tallies.clear()
        for other in others:
            total = total.plus(other)
        return total

    def term(self, batch: MicroBatch, step: tuple[Tensor, int] | None) -> Tensor:
        """Return the part of the loss that is `batch`'s.

        `step` is the `choices` and the `rows` of the whole step, or None if `batch` is all of it.
        """
        own = self.tally(batch)
        choices, rows = step or (own.choices, own.rows)
        return (choices.float() / rows * own.probabilities).sum() * (len(choices) / rows)

    # The policy calls these.

    def over(self, batch: MicroBatch, forward: Forward, shared: int = 0) -> Forward:
        """Wrap a pass over `batch`, short of its first `shared` tokens, which a prompt's ran."""
        return partial(self._pass, batch, forward, shared) if self._follows() else forward

    def over_prompt(self, forward: Forward, length: int) -> Forward:
        """Wrap the pass over a prompt that several micro-batches share."""
        return partial(self._prompt_pass, forward, length) if self._follows() else forward

    def prompt_term(self) -> Tensor | None:
        """Return a scalar whose gradient is the shared prompt's part of the loss's."""
        prompt, graph = self._prompt, self._prompt_graph
        self._prompt = self._prompt_graph = None
        if prompt is None or graph is None or prompt.probabilities.grad is None:
            return None
        return (graph * prompt.probabilities.grad).sum()

    def _follows(self) -> bool:
        return self._differentiates == torch.is_grad_enabled()

    def _pass(self, batch: MicroBatch, forward: Forward, shared: int) -> Tensor:
        with self._routers.recording() as calls:
            result = forward()
        tally = self._routers.tally(calls, _holders(batch)[:, shared:])
        if shared:
            assert self._prompt is not None
            tally = tally.plus(self._prompt, len(batch.samples))
        self._tallies[batch] = tally
        return result

    def _prompt_pass(self, forward: Forward, length: int) -> Tensor:
        with self._routers.recording() as calls:
            result = forward()
        tally = self._routers.tally(calls, torch.ones(1, length, dtype=torch.long))
        graph = self._prompt_graph = tally.probabilities
        leaf = graph.detach().requires_grad_(graph.requires_grad)
        self._prompt = tally._replace(probabilities=leaf)
        return result


def _holders(batch: MicroBatch) -> Tensor:
    """Count the samples that hold each of `input_ids`, on the host. Padding has none."""
    width = batch.input_ids.shape[1]
    if (tree := batch.tree) is None:
        lengths = torch.tensor([len(sample.ids) - 1 for sample in batch.samples])
        return (torch.arange(width) < lengths[:, None]).long()
    # A token is held by the samples that end in the rest of its segment, or below that segment.
    ended = torch.tensor([-1, *batch.last_tokens]).add(1).bincount(minlength=width + 1).cumsum(0)
    ends = ended[tree.offsets[1:]]
    within, below = (ends - ended[tree.offsets[:-1]]).tolist(), [0] * len(ends)
    for segment, parent in reversed([*enumerate(tree.parents.tolist())]):
        if parent >= 0:
            below[parent] += within[segment] + below[segment]
    return ((ends + torch.tensor(below)).repeat_interleave(tree.offsets.diff()) - ended[:-1])[None]

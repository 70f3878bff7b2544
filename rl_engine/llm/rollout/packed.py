"""The fast built-in engine: continuous batching over a KV cache that holds each prompt once."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import nn

from rl_engine.backends.selection import forced
from rl_engine.llm.model import fast_layers
from rl_engine.llm.model.policy import LanguagePolicy
from rl_engine.llm.rollout.cuda_graphs import CudaGraphs
from rl_engine.llm.rollout.kv_cache import KVCache
from rl_engine.llm.rollout.model_runner import ModelRunner
from rl_engine.llm.rollout.protocol import ReplyFunction
from rl_engine.llm.rollout.sampling import Completion, SamplingParams, TokenSampler
from rl_engine.llm.rollout.scheduler import Row, Scheduler
from rl_engine.llm.samples import Sample, Segment


class PackedRollout:
    """A `Rollout` that steps a `Scheduler`, a `ModelRunner` and a `TokenSampler`.

    It shares the policy's weights, and between rollouts holds memory only for its CUDA graphs.
    """

    def __init__(self, policy: LanguagePolicy, batch_size: int) -> None:
        self._policy, self._batch_size = policy, batch_size
        self._weight_version = 0
        self._graphs = CudaGraphs(policy.device)
        self._runner: ModelRunner | None = None
        self._captured_for: list[Any] = []

    def sync(self, weight_version: int) -> None:
        self._weight_version = weight_version

    def generate(
        self,
        prompts: Sequence[Segment],
        sampling: SamplingParams,
        seed: int,
        reply: ReplyFunction | None = None,
    ) -> list[Sample]:
        if not prompts:
            return []
        policy, version = self._policy, self._weight_version
        sampler = TokenSampler(sampling, seed, policy.device, version)
        groups = [Completion.group(prompt, sampling, reply is not None) for prompt in prompts]
        indices = {completion: i for i, completion in enumerate(chain(*groups))}
        answer = partial(_answer, reply, indices, version)
        scheduler = Scheduler(groups, self._batch_size, sampling.max_new_tokens)
        try:
            # Tensors kept for the graphs must stay writable outside a caller's inference mode.
            with torch.inference_mode(False), torch.no_grad():
                runner = self._runner_for(scheduler.allocator.slots)
                layers = fast_layers.for_decoding(policy.model, policy.device, policy.dtype)
                with policy.in_precision(), fast_layers.replacing(layers):
                    while self._step(scheduler, runner, sampler, answer):
                        pass
        finally:
            if not self._graphs.enabled or not policy.weights.keeps:
                self._release()
        return [completion.to_sample(version) for completion in indices]

    def _step(
        self,
        scheduler: Scheduler,
        runner: ModelRunner,
        sampler: TokenSampler,
        answer: Callable[[list[Row]], list[Row]],
    ) -> bool:
        """Prefill new groups, begin new turns, or decode. Return False when all rows are done."""
        if groups := scheduler.admit(self._policy.budget):
            logits = runner.prefill([group[0] for group in groups])
            sampler.draw(logits.repeat_interleave(len(groups[0]), 0))
            sampler.deliver([row.completion for group in groups for row in group])
            return True
        rows = scheduler.batch()
        paused = [row for row in rows if row.completion.finish_reason]
        # Tool calls that are made together overlap. So paused rows wait for the whole batch, or
        # for half of it if other rows are queuing.
        if paused and len(paused) * (2 if scheduler.has_backlog else 1) >= len(rows):
            if continuing := answer(paused):
                sampler.draw(runner.extend(continuing))
                sampler.deliver([row.completion for row in continuing])
        elif decoding := [row for row in rows if not row.completion.finish_reason]:
            completions = [row.completion for row in decoding]
            runner.load(decoding)
            for _ in range(sampler.burst(completions)):
                runner.append(sampler.draw(runner.next_logits()))
            sampler.deliver(completions)
        return bool(rows)

    def _runner_for(self, slots: int) -> ModelRunner:
        """Return a runner with this many slots: the last one, with its graphs, if it still fits."""
        if self._graphs.enabled:
            state = _graph_dependencies(self._policy.model)
            if state != self._captured_for or (self._runner and self._runner.cache.slots < slots):
                self._release()
            self._captured_for = state
            slots += slots // 4  # so that slightly longer prompts need no new capture
        if self._runner is None:
            cache = KVCache(self._policy, slots)
            self._runner = ModelRunner(self._policy, cache, self._batch_size, self._graphs)
        return self._runner

    def _release(self) -> None:
        self._graphs.clear()
        self._runner = None


def _answer(
    reply: ReplyFunction | None,
    indices: dict[Completion, int],
    weight_version: int,
    rows: list[Row],
) -> list[Row]:
    """Get the replies to these rows' turns, and return the rows that have another turn."""
    turns = {indices[row.completion]: row.completion.to_sample(weight_version) for row in rows}
    answers = reply(turns) if reply else [None] * len(rows)
    for row, turn, given in zip(rows, turns.values(), answers, strict=True):
        if given is None:
            row.completion.awaits_reply = False
        else:
            row.completion.next_turn(turn.leaf, given)
    return [row for row in rows if not row.completion.done]


def _graph_dependencies(model: nn.Module) -> list[Any]:
    """Return what a captured graph assumes: the back end, tensors' addresses, modules and hooks.

    The optimiser changes weights in place, so its steps do not invalidate a graph.
    """
    # peft switches an adapter on and off together with its requires_grad.
    tensors = [(t.data_ptr(), t.requires_grad) for t in (*model.parameters(), *model.buffers())]
    modules = [(id(m), *m._forward_pre_hooks, *m._forward_hooks) for m in model.modules()]
    return [forced(), tensors, modules]

"""The built-in engine: continuous batching over a cache that holds each prompt once."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import nn

from rl_engine.backends.selection import forced
from rl_engine.llm.model import fast_layers
from rl_engine.llm.policy import Policy
from rl_engine.llm.rollout.cast_weights import CastWeights
from rl_engine.llm.rollout.cuda_graphs import CudaGraphs
from rl_engine.llm.rollout.model_runner import ModelRunner
from rl_engine.llm.rollout.protocol import ReplyFunction
from rl_engine.llm.rollout.sampling import Completion, SamplingParams, TokenSampler
from rl_engine.llm.rollout.scheduler import Row, Scheduler
from rl_engine.llm.samples import Sample, Segment


class PackedRollout:
    """Shares the policy's weights. Between rollouts it holds memory only for its CUDA graphs."""

    def __init__(self, policy: Policy, batch_size: int) -> None:
        self._policy, self._batch_size = policy, batch_size
        self._weight_version = 0
        self._weights = CastWeights(policy)
        self._graphs = CudaGraphs(policy.device)
        self._decoder: ModelRunner | None = None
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
        sampler = TokenSampler(sampling, seed, self._policy.device, self._weight_version)
        groups = [sampler.group(prompt, reply is not None) for prompt in prompts]
        places = {completion: i for i, completion in enumerate(chain(*groups))}
        answer = partial(_answer, reply, places, sampler)
        schedule = Scheduler(groups, self._batch_size, sampling.max_new_tokens)
        try:
            # What is kept for the graphs must stay writable outside a caller's inference mode.
            with torch.inference_mode(False), torch.no_grad():
                decoder = self._decoder_with(schedule.slots)
                policy = self._policy
                layers = fast_layers.for_decoding(policy.model, policy.device, policy.dtype)
                with self._weights.installed(keep=True), fast_layers.replacing(layers):
                    while self._step(schedule, decoder, sampler, answer):
                        pass
        finally:
            if not self._graphs.enabled:
                self._release()
        return sampler.samples(groups)

    def _step(
        self,
        schedule: Scheduler,
        decoder: ModelRunner,
        sampler: TokenSampler,
        answer: Callable[[list[Row]], list[Row]],
    ) -> bool:
        """Prefill the groups that can join, begin new turns, or decode. False when all is done."""
        if groups := schedule.admit(self._policy.budget):
            logits = decoder.prefill([group[0] for group in groups])
            sampler.draw(logits.repeat_interleave(len(groups[0]), 0))
            sampler.deliver([row.completion for group in groups for row in group])
            return True
        rows = schedule.batch()
        paused = [row for row in rows if row.completion.finish_reason]
        # Calls made together overlap, so they wait for each other unless that keeps rows queuing.
        if paused and len(paused) * (2 if schedule.backlog else 1) >= len(rows):
            if going_on := answer(paused):
                sampler.draw(decoder.extend(going_on))
                sampler.deliver([row.completion for row in going_on])
        elif speaking := [row for row in rows if not row.completion.finish_reason]:
            completions = [row.completion for row in speaking]
            decoder.load(speaking)
            for _ in range(sampler.burst(completions)):
                decoder.append(sampler.draw(decoder.next_logits()))
            sampler.deliver(completions)
        return bool(rows)

    def _decoder_with(self, slots: int) -> ModelRunner:
        """The last rollout's decoder, and so its graphs, if they still fit."""
        if self._graphs.enabled:
            state = _what_graphs_fix(self._policy.model)
            if state != self._captured_for or (self._decoder and self._decoder.slots < slots):
                self._release()
            self._captured_for = state
            slots += slots // 4  # so that slightly longer prompts need no new capture
        if self._decoder is None:
            self._decoder = ModelRunner(self._policy, slots, self._batch_size, self._graphs)
        return self._decoder

    def _release(self) -> None:
        self._graphs.clear()
        self._weights.release()
        self._decoder = None


def _answer(
    reply: ReplyFunction | None,
    places: dict[Completion, int],
    sampler: TokenSampler,
    rows: list[Row],
) -> list[Row]:
    """End these rows, or begin their next turns. Returns those that go on."""
    turns = {places[row.completion]: sampler.sample(row.completion) for row in rows}
    answers = reply(turns) if reply else [None] * len(rows)
    for row, turn, given in zip(rows, turns.values(), answers, strict=True):
        if given is None:
            row.completion.answerable = False
        else:
            row.completion.next_turn(turn.leaf, given)
    return [row for row in rows if not row.completion.over]


def _what_graphs_fix(model: nn.Module) -> list[Any]:
    """The optimiser changes weights in place, which a graph follows. These it would not follow."""
    # peft switches an adapter on and off together with its requires_grad.
    tensors = [(t.data_ptr(), t.requires_grad) for t in (*model.parameters(), *model.buffers())]
    modules = [(id(m), *m._forward_pre_hooks, *m._forward_hooks) for m in model.modules()]
    return [forced(), tensors, modules]

"""The fast built-in engine: continuous batching over a paged KV cache."""

import logging
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import chain
from typing import Any, Literal, NamedTuple

import torch
from torch import nn

from rl_engine.backends.selection import forced
from rl_engine.llm.model.attention_patch import configs_of
from rl_engine.llm.model.batching import integers
from rl_engine.llm.model.patching import settings_of
from rl_engine.llm.model.policy import LanguagePolicy
from rl_engine.llm.rollout.cuda_graphs import CudaGraphs
from rl_engine.llm.rollout.decoding_batch import Drawn
from rl_engine.llm.rollout.kv_cache import KVCache, least_slots
from rl_engine.llm.rollout.model_runner import ModelRunner
from rl_engine.llm.rollout.padded import PaddedRollout
from rl_engine.llm.rollout.protocol import Progress, ReplyFunction, SteppedRollout
from rl_engine.llm.rollout.sampling import Completion, SamplingParams, TokenSampler
from rl_engine.llm.rollout.scheduler import Demand, Row, Scheduler
from rl_engine.llm.samples import Sample, Segment
from rl_engine.runs.memory import is_out_of_memory

_log = logging.getLogger(__name__)


class PackedRollout(SteppedRollout):
    """A `Rollout` that steps a `Scheduler`, a `ModelRunner` and a `TokenSampler`.

    It shares the policy's weights, and takes the sizes of its batch and its cache from the policy's
    plan. Between rollouts it holds memory only on a GPU, if the plan keeps the cache.

    Args:
        batch_size: a further limit on the rows that decode together.
    """

    def __init__(self, policy: LanguagePolicy, batch_size: int | None = None) -> None:
        self._policy, self._batch_size = policy, batch_size
        self._weight_version = 0
        self._graphs = CudaGraphs(policy.device)
        self._runner: ModelRunner | None = None
        self._captured_for: list[Any] = []
        self._phase: Literal["allocating", "prefilling", "decoding"] = "allocating"
        # What running out of memory has changed: a limit on a prefill's tokens, and the plan's
        # `cache_tokens` as it was at first and as it is now.
        self._prefill_tokens: int | None = None
        self._lowered: tuple[int | None, int] | None = None

    def sync(self, weight_version: int) -> None:
        self._weight_version = weight_version

    def release(self) -> None:
        """Give back the memory of the cache and the graphs. The next rollout makes them again."""
        held, self._runner = self._runner is not None, None
        self._graphs.clear()
        if held and self._policy.device.type == "cuda":
            # Or torch would carve small tensors out of it, and have no room for the next cache.
            torch.cuda.empty_cache()

    def generate(
        self,
        prompts: Sequence[Segment],
        sampling: SamplingParams,
        seed: int,
        reply: ReplyFunction | None = None,
        *,
        expected: Sequence[float] | None = None,
        progress: Progress | None = None,
    ) -> list[Sample]:
        if not prompts:
            return []
        policy, version = self._policy, self._weight_version
        groups = [Completion.group(prompt, sampling, reply is not None) for prompt in prompts]
        longest = max(len(group[0].context) + group[0].max_tokens - 1 for group in groups)
        if longest > (policy.rope_threshold or longest) and not policy.rotations.has_long:
            self._padded.sync(version)
            return self._padded.generate(prompts, sampling, seed, reply, progress=progress)
        indices = {completion: i for i, completion in enumerate(chain(*groups))}
        sampler = TokenSampler(indices, sampling, seed, policy.device, version)
        if expected is not None and sampling.keyed_draws:
            by_length = sorted(zip(expected, groups, strict=True), key=lambda pair: -pair[0])
            groups = [group for _, group in by_length]
        self._regrow(groups)
        try:
            # Tensors kept for the graphs must stay writable outside a caller's inference mode.
            with torch.inference_mode(False), torch.no_grad():
                state = _graph_dependencies(policy.model) if self._graphs.enabled else []
                if state != self._captured_for:
                    self.release()
                self._captured_for = state
                with policy.in_precision():
                    for paused in self._sample(groups, sampler):
                        if paused:
                            _answer(reply, indices, version, paused)
                        elif progress:
                            done = sampler.take_done()
                            progress({indices[x]: x.to_sample(version) for x in done})
        finally:
            if not (self._graphs.enabled and policy.weights.keeps and policy.plan.keeps_cache):
                self.release()
        return [completion.to_sample(version) for completion in indices]

    @cached_property
    def _padded(self) -> PaddedRollout:
        """The engine for sequences whose rotation changes as they grow."""
        return PaddedRollout(self._policy, self._batch_size)

    def _sample(self, groups: list[list[Completion]], sampler: TokenSampler) -> Iterator[list[Row]]:
        """Finish the completions, and yield the rows that need a reply before they can go on.

        Once a burst has been launched, yield no rows, so that the caller can work meanwhile.
        The completions hold all progress, so after running out of memory only the cache is lost.
        Likewise, rows that outgrow the model's short rotation begin again with its long one.
        """
        threshold = self._policy.rope_threshold or sys.maxsize
        while groups := _only(groups, lambda x: not x.done):
            short = _only(groups, lambda x: len(x.context) + x.length <= threshold)
            demand = Demand.of(short or groups, self._rows)
            try:
                yield from self._steps(
                    short or groups, demand, sampler, threshold if short else None
                )
                continue
            except (RuntimeError, MemoryError) as error:
                if not (is_out_of_memory(error) and self._shrink(short or groups, demand)):
                    raise
            self.release()  # Only now has the error let go of the tensors in its traceback.

    def _steps(
        self,
        groups: list[list[Completion]],
        demand: Demand,
        sampler: TokenSampler,
        threshold: int | None,
    ) -> Iterator[list[Row]]:
        """Prefill new groups, begin new turns, recompute preempted rows or decode, until done.

        Rows are left once they are past `threshold`. With None, they have the long rotation.
        """
        self._phase = "allocating"
        runner = self._runner_for(demand)
        runner.long_rope, budget = threshold is None, self._budget
        scheduler = Scheduler(
            groups,
            demand,
            runner.cache.slots,
            runner.move,
            has_states=self._has_states,
            longest=threshold or sys.maxsize,
        )
        while True:
            self._phase = "prefilling"
            if admitted := scheduler.admit(budget):
                _prefill(runner, sampler, admitted, budget)
                continue
            if not (rows := scheduler.batch()):
                return
            paused = [row for row in rows if row.completion.finish_reason]
            active = [row for row in rows if not row.completion.finish_reason]
            # Tool calls that are made together overlap. So paused rows wait for the whole batch, or
            # for half of it if other rows are queuing, or until their slots are needed.
            enough = len(paused) * (2 if scheduler.has_backlog else 1) >= len(rows)
            if paused and (enough or scheduler.is_short(active)):
                yield paused
                behind = [row for row in paused if not row.is_over]
            else:
                behind = [row for row in active if not row.is_ready]
                if not behind and (decoding := scheduler.reserve(active, sampler.burst - 1)):
                    self._phase = "decoding"
                    yield from _decode(runner, sampler, scheduler, decoding, self._graphs.enabled)
            if behind and (behind := scheduler.reserve(behind)):
                sampler.begin([row.completion for row in behind], 1)
                sampler.draw(runner.extend(behind, budget))
                sampler.deliver()
                _note_delivery(behind)

    @property
    def _rows(self) -> int:
        rows = self._policy.plan.rollout_rows
        return min(rows, self._batch_size or rows)

    @property
    def _has_states(self) -> bool:
        layout = self._policy.cache_layout
        return bool(layout and layout.states)

    @property
    def _budget(self) -> int:
        return min(self._policy.budget, self._prefill_tokens or self._policy.budget)

    def _runner_for(self, demand: Demand) -> ModelRunner:
        """Return a runner for this rollout: the last one, with its graphs, if it still suits."""
        plan = self._policy.plan
        slots = demand.slots
        if self._graphs.enabled and plan.keeps_cache:
            slots += demand.prompt_slots // 2  # so that longer prompts seldom need a new capture
        most, pool = plan.cache_tokens or sys.maxsize, demand.states if self._has_states else 0
        if self._runner and not (
            self._runner.batch_size == self._rows
            and min(demand.slots, most) <= self._runner.cache.slots <= most
            and pool <= self._runner.cache.pool
        ):
            self.release()
        if self._runner is None:
            cache = KVCache(self._policy, min(slots, most), pool)
            self._runner = ModelRunner(self._policy, cache, self._rows, self._graphs)
        return self._runner

    def _shrink(self, groups: list[list[Completion]], demand: Demand) -> bool:
        """Make the next attempt smaller than the one that ran out of memory, if it can be."""
        plan, rows, budget = self._policy.plan, demand.rows, self._budget
        slots = min(demand.slots, plan.cache_tokens or demand.slots)
        before, least = (slots, rows, budget), _least_slots(groups)
        if self._phase == "allocating":
            if slots <= least:  # The rows may well stop before their limit.
                least = max(least_slots(len(x.context), x.length + 1) for x in chain(*groups))
            slots = min(max(slots // 2, least), slots)
            if self._has_states:
                rows = max(rows // 2, 1)
        else:
            slots = min(max(slots * 3 // 4, least), slots)
            if self._phase == "decoding":
                rows = max(rows // 2, 1)
            else:
                tokens = sum(len(x.context) + x.length for x in chain(*groups))
                self._prefill_tokens = budget = max(min(budget, tokens) // 2, 1)
        if (slots, rows, budget) == before:
            return False
        self._lowered = self._lowered[0] if self._lowered else plan.cache_tokens, slots
        planned_rows = rows if rows < demand.rows else plan.rollout_rows
        self._policy.plan = replace(plan, cache_tokens=slots, rollout_rows=planned_rows)
        _log.warning(
            "sampling ran out of memory while %s. It goes on with --cache-tokens %d "
            "--rollout-batch-size %d, and prefills %d tokens at a time",
            self._phase,
            slots,
            planned_rows,
            budget,
        )
        return True

    def _regrow(self, groups: list[list[Completion]]) -> None:
        """Undo as much of `_shrink` as longer prompts need, so that none is refused untried."""
        plan = self._policy.plan
        if self._lowered and plan.cache_tokens == self._lowered[1]:
            first, now = self._lowered
            slots = min(max(_least_slots(groups), now), first or sys.maxsize)
            self._lowered, self._policy.plan = (first, slots), replace(plan, cache_tokens=slots)
        else:
            self._lowered = None


def _prefill(
    runner: ModelRunner, sampler: TokenSampler, groups: list[list[Row]], budget: int
) -> None:
    """Store the groups' prompts, and draw the first token of each row that has none yet."""
    logits = runner.prefill([group[0] for group in groups], budget)
    new = {row: i for i, group in enumerate(groups) for row in group if not row.completion.length}
    if new:
        sampler.begin([row.completion for row in new], 1)
        sampler.draw(logits.index_select(0, integers([*new.values()], logits.device)))
        sampler.deliver()


class _Burst(NamedTuple):
    """Decoding steps that have been launched."""

    rows: list[Row]
    steps: int
    drawn: Drawn


def _decode(
    runner: ModelRunner, sampler: TokenSampler, scheduler: Scheduler, rows: list[Row], graphs: bool
) -> Iterator[list[Row]]:
    """Draw bursts of tokens for these rows, until the scheduler has something to decide.

    Under graphs, and if no other row could join, each burst is launched before the host reads the
    one before, so the GPU never waits. Those are half as long, so a row still runs at most
    `sampler.burst` tokens past its end. Draws from a generator depend on every batch, so with them
    the scheduler sees each burst.
    """
    keyed = sampler.sampling.keyed_draws
    chained = graphs and keyed and not scheduler.has_backlog
    most = max(sampler.burst // 2, 1) if chained else sampler.burst
    burst: _Burst | None = _launch(runner, sampler, rows, most)
    while burst:
        following = None
        if chained:
            rows = [x for x in rows if x.cached < x.own.limit and not x.completion.finish_reason]
            if rows and scheduler.reserve_ahead(rows, most):
                following = _launch(runner, sampler, rows, most, unseen=burst.steps)
        yield []
        sampler.append([row.completion for row in burst.rows], *burst.drawn.lists())
        for row in (ended := [row for row in burst.rows if row.completion.finish_reason]):
            _rewind(row, sampler.sampling)
        if keyed and not (chained or ended) and runner.room >= most:
            following = _launch(runner, sampler, rows, most)
        burst = following


def _launch(
    runner: ModelRunner, sampler: TokenSampler, rows: list[Row], most: int, unseen: int = 0
) -> _Burst:
    # A row has no slot past its limit, so the room in its run also keeps it within that.
    steps = min(most, runner.load(rows))
    uniforms = sampler.uniforms([row.completion for row in rows], steps, unseen)
    return _Burst(rows, steps, runner.decode(steps, sampler.sampling, uniforms))


def _note_delivery(rows: list[Row]) -> None:
    for row in rows:
        row.cached = row.completion.length - 1  # The newest token has been drawn, but not run.


def _rewind(row: Row, sampling: SamplingParams) -> None:
    """Forget the tokens that a row has run past the end of its turn."""
    completion = row.completion
    if row.cached >= completion.length:
        # A step stops a recurrent state at a stop id, but cannot see a stop string.
        is_lost = row.own.state and completion.ids[-1] not in sampling.stop_ids
        row.cached = 0 if is_lost else completion.length - 1


def _only(
    groups: list[list[Completion]], keeps: Callable[[Completion], bool]
) -> list[list[Completion]]:
    return [own for group in groups if (own := [x for x in group if keeps(x)])]


def _least_slots(groups: list[list[Completion]]) -> int:
    return max(least_slots(len(group[0].context), group[0].max_tokens) for group in groups)


def _answer(
    reply: ReplyFunction | None,
    indices: dict[Completion, int],
    weight_version: int,
    rows: list[Row],
) -> None:
    """Get the replies to these rows' turns, which end them or begin their next turns."""
    turns = {indices[row.completion]: row.completion.to_sample(weight_version) for row in rows}
    answers = reply(turns) if reply else [None] * len(rows)
    for row, turn, given in zip(rows, turns.values(), answers, strict=True):
        if given is None:
            row.completion.awaits_reply = False
        else:
            row.completion.next_turn(turn.leaf, given)


def _graph_dependencies(model: nn.Module) -> list[Any]:
    """Return what a captured graph assumes: the back end, tensors' addresses and modules' settings.

    The optimiser changes weights in place, so its steps do not invalidate a graph.
    """
    # peft switches an adapter on and off together with its requires_grad.
    tensors = [(t.data_ptr(), t.requires_grad) for t in (*model.parameters(), *model.buffers())]
    return [forced(), tensors, settings_of([*model.modules(), *configs_of(model)])]

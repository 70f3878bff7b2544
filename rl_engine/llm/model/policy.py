"""A causal language model as a policy: log-probs and losses for the tokens that it is trained on.

`temperature` goes from the config to the kernels in `logprobs` and `loss`.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial, wraps
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from rl_engine import ops
from rl_engine.errors import UserError
from rl_engine.llm.config import RolloutConfig, TrainerConfig
from rl_engine.llm.model import head, recurrence_patch
from rl_engine.llm.model.balancing import BalancingLoss
from rl_engine.llm.model.batcher import Batcher
from rl_engine.llm.model.batching import (
    MicroBatch,
    Places,
    Row,
    assemble,
    token_places,
    unique_tokens,
)
from rl_engine.llm.model.forward import ProbedModel
from rl_engine.llm.model.routers import Routers
from rl_engine.llm.model.shared_prompt import SharedPrompt
from rl_engine.llm.model.working_weights import WorkingWeights
from rl_engine.llm.parallel import ranks
from rl_engine.llm.parallel.ranks import SINGLE_PROCESS, World
from rl_engine.llm.parallel.sharding import ShardedModel, WeightKey
from rl_engine.llm.samples import Sample, Segment, by_prompt

Method = TypeVar("Method", bound=Callable[..., Any])


class DivergedError(UserError):
    """Training has ruined the weights, so they must not be saved."""

    def __init__(self, step: int, what: str) -> None:
        super().__init__(
            f"training has diverged: the model's {what} are not finite after step {step}. "
            "These weights were not saved. Start again with a lower learning rate"
        )


def _one_pass(method: Method) -> Method:
    """Run a method inside one FSDP pass, since the fused head needs the gathered weights too."""

    @wraps(method)
    def run(self: "LanguagePolicy", *args: Any, **kwargs: Any) -> Any:
        compute = partial(method, self, *args, **kwargs)
        return self._shards.run(compute) if self._shards else compute()

    return cast(Method, run)


class LanguagePolicy(ProbedModel):
    """The model that is being trained, as an objective sees it.

    Attributes:
        temperature: that of its log-probs: the sampler's, or 1 if the run does not sample.
        world: the ranks that share the passes.
        sharded: whether `distribute` shards the weights. Until then they are on the host.
        in_loss: whether an objective's `loss` is running, on this rank's own micro-batch.
        balance: the balancing loss of its routers, if the run has one.
    """

    def __init__(
        self,
        model: Any,
        config: TrainerConfig,
        *,
        trains_head: bool = True,
        world: World = SINGLE_PROCESS,
    ) -> None:
        self.temperature = config.temperature if isinstance(config, RolloutConfig) else 1.0
        self.world = world
        self.in_loss = False
        self._config, self._trains_head = config, trains_head
        self._shards: ShardedModel | None = None
        self._prompt: SharedPrompt | None = None
        self._watched: tuple[MicroBatch, list[Tensor]] | None = None
        ranks.broadcast_weights(world, model)
        super().__init__(
            model,
            config,
            on_gpu=(world.device or model.device).type == "cuda",
            trains_head=trains_head,
            sharded=ranks.shards_weights(world, config),
        )
        self.balance: BalancingLoss | None = None
        if config.router_aux_loss_coef and trains_head:
            run = self.hidden_states if self._can_select else self.chosen_logits
            self.balance = BalancingLoss(Routers(self), run)

    @property
    def budget(self) -> int:
        """The tokens in one forward pass."""
        return self.plan.budget

    @property
    def _batcher(self) -> Batcher:
        builtin = isinstance(self._config, RolloutConfig) and self._config.rollout == "builtin"
        return Batcher(
            self.budget,
            self.device,
            packs=self.packs,
            sharded=self.sharded,
            rope_threshold=self.rope_threshold,
            packs_long=self.rotations.has_long,
            follows_rotation=builtin and not self.sharded,  # Ranks must make equally many calls.
        )

    # One micro-batch

    @_one_pass
    def logprobs(self, batch: MicroBatch) -> tuple[Tensor, Tensor]:
        """Return the differentiable log-probs and entropies `[N]` of the trained tokens."""
        if (linear := self.linear_head) is None:
            logits = self.chosen_logits(batch)
            result = ops.logprob_entropy(logits, batch.tokens, temperature=self.temperature)
        else:
            result = ops.linear_logprob_entropy(
                self.hidden_states(batch),
                self.weights.current(linear.layer, "weight"),
                batch.tokens,
                temperature=self.temperature,
                **linear.options,
            )
        batch.logprobs = result[0].detach().clone()  # A loss may change its own in place.
        return result

    @_one_pass
    def loss(
        self, batch: MicroBatch, old_logprobs: Tensor | None, advantages: Tensor, **options: Any
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """Compute `ops.policy_loss`, fused with the head. The stats also hold `entropy`."""
        if (linear := self.linear_head) is None:
            logprobs, entropy = self.logprobs(batch)
            loss, stats = ops.policy_loss(
                logprobs, old_logprobs, advantages, entropy=entropy, **options
            )
            return loss, {**stats, "entropy": entropy.detach()}
        loss, stats = ops.linear_policy_loss(
            self.hidden_states(batch),
            self.weights.current(linear.layer, "weight"),
            batch.tokens,
            old_logprobs,
            advantages,
            temperature=self.temperature,
            **linear.options,
            **options,
        )
        batch.logprobs = stats.pop("logprobs")
        return loss, stats

    @_one_pass
    def chosen_logits(self, batch: MicroBatch) -> Tensor:
        """Return the logits `[N, V]` that predict the trained tokens, before the temperature."""
        return _joined([self.logits_at(*one) for one in self._passes(batch)])

    @_one_pass
    def hidden_states(self, batch: MicroBatch) -> Tensor:
        """Return the head's input `[N, H]` at the places that predict the trained tokens."""
        # Places repeat, and on the CPU only index_select adds their gradients in a fixed order.
        parts = [
            head.hidden_states(self._output_layer, forward).flatten(0, 1).index_select(0, places)
            for forward, places in self._passes(batch)
        ]
        return _joined(parts).to(self.dtype)

    @contextmanager
    def watching_head(self, batch: MicroBatch) -> Iterator[list[Tensor]]:
        """Yield a list, to which a pass over `batch` in the block adds `hidden_states` in parts."""
        seen: list[Tensor] = []
        before, self._watched = self._watched, (batch, seen)
        try:
            yield seen
        finally:
            self._watched = before

    def _passes(self, batch: MicroBatch) -> list[tuple[head.Forward, Tensor]]:
        """List the calls of the model for a batch, each with the places that are read from it."""
        # A loss turns gradients off to run other weights, which it may swap in by any means.
        prompt = None if self.in_loss and not torch.is_grad_enabled() else self._prompt
        rest = prompt.rest_of(batch) if prompt else None
        passes = [rest] if rest else self._whole_passes(batch)
        if self.balance and prompt and rest:
            passes = [(self.balance.over(batch, rest[0], prompt.length), rest[1])]
        seen = self._watched[1] if self._watched and self._watched[0] is batch else None
        guarded = prompt if rest else None
        if self._output_layer is None or (seen is None and guarded is None):
            return passes

        def watched(forward: head.Forward, places: Tensor) -> Tensor:
            def look(_: Any, args: tuple[Tensor, ...]) -> None:
                if guarded is not None:
                    guarded.guard(args[0])
                if seen is not None:
                    seen.append(args[0].flatten(0, 1).index_select(0, places))

            with self._output_layer.register_forward_pre_hook(look, prepend=True):
                return forward()

        return [(partial(watched, *one), one[1]) for one in passes]

    def _whole_passes(self, batch: MicroBatch) -> list[tuple[head.Forward, Tensor]]:
        if batch.parts:
            return [one for part in batch.parts for one in self._whole_passes(part)]
        passes = self._plain_passes(batch)
        if balance := self.balance:
            return [(balance.over(batch, forward), places) for forward, places in passes]
        return passes

    def _plain_passes(self, batch: MicroBatch) -> list[tuple[head.Forward, Tensor]]:
        ids, places = batch.input_ids, batch.predictors
        whole = partial(self.logits, ids, images=batch.images)
        if (tree := batch.tree) is not None:
            attend = partial(ops.attention, offsets=tree.offsets, parents=tree.parents)
            recur = recurrence_patch.over_tree(tree.offsets, tree.parents)
            return [
                (partial(whole, tree.positions, attend, recur, long_rope=tree.long_rope), places)
            ]
        threshold = self.rope_threshold
        if threshold is None or ids.shape[1] <= threshold or not self._batcher.follows_rotation:
            return [(whole, places)]
        # This sample runs alone. Its early tokens were drawn before the rotation changed.
        images = [own._replace(rows=own.rows[:threshold]) for own in batch.images]
        early = partial(self.logits, ids[:, :threshold], images=images)
        parts = (early, places[places < threshold]), (whole, places[places >= threshold])
        return [(forward, own) for forward, own in parts if len(own)]

    # Many samples, in micro-batches and over the ranks

    @torch.no_grad()
    def score(self, samples: Sequence[Sample], rows: Sequence[Row] | None = None) -> Tensor:
        """Return the log-probs `[N]` of all the samples' trained tokens, with no gradient.

        With `rows`, they are laid out and so rounded as in a loss that averages over those rows.
        """
        if self.in_loss or isinstance(samples, MicroBatch):
            raise UserError(
                "score() works on a whole step's samples, so call it in prepare() and return the "
                "result as a target. In loss(), use policy.logprobs(batch)"
            )
        return self.for_each_token(
            token_places(samples), lambda batch: self.logprobs(batch)[0], rows=rows
        )

    def for_each_token(
        self,
        places: Places,
        compute: Callable[[MicroBatch], Tensor],
        total: int | None = None,
        rows: Sequence[Row] | None = None,
    ) -> Tensor:
        """Return `[total]`: what `compute` gives for the tokens in `places`, and 0 for others."""
        total = sum(map(len, places.values())) if total is None else total
        result = torch.zeros(total, device=self.device, dtype=torch.float32)

        def fill(batch: MicroBatch) -> None:
            result[batch.index] = compute(batch)

        if torch.is_grad_enabled():  # The graphs outlive this call, so each needs its own prompt.
            for batch in self.micro_batches(places, rows):
                fill(batch)
        else:
            self.for_each_batch(places, fill, rows)
        return self.world.sum_(result)

    def for_each_batch(
        self,
        places: Places,
        work: Callable[[MicroBatch], None],
        rows: Sequence[Row] | None = None,
        idle: Callable[[MicroBatch], None] | None = None,
    ) -> None:
        """Call `work` on each micro-batch, and run the prompt of a group that is split only once.

        `work` must make its own backward pass, if there is to be one. The weights' gradients are
        complete when this returns. The other arguments are those of `micro_batches`.
        """
        # Under FSDP, ranks with different groups would meet in different kinds of pass.
        if rows is not None or self.sharded or not (self.packs and self.plan.shares_prompts):
            for batch in self.micro_batches(places, rows, idle):
                work(batch)
            return
        for batches, shared in self._batcher.runs(self._own_share(places, None)[0]):
            if shared:
                self._after_one_prompt(batches, shared, work)
            else:
                for batch in batches:
                    work(batch)

    def _after_one_prompt(
        self, batches: Iterator[MicroBatch], length: int, work: Callable[[MicroBatch], None]
    ) -> None:
        def short_of_head(forward: head.Forward) -> Tensor:
            forward = self.balance.over_prompt(forward, length) if self.balance else forward
            return (
                head.hidden_states(self._output_layer, forward) if self._can_select else forward()
            )

        prompt = SharedPrompt(self, length, short_of_head)
        before, self._prompt = self._prompt, prompt
        try:
            for batch in batches:
                prompt.serve(batch, work)
            prompt.backward(self.balance.prompt_term() if self.balance else None)
        finally:
            self._prompt = before
            prompt.release()

    def micro_batches(
        self,
        places: Places,
        rows: Sequence[Row] | None = None,
        idle: Callable[[MicroBatch], None] | None = None,
    ) -> Iterator[MicroBatch]:
        """Yield this rank's share of `places`, which is all or part of `token_places`.

        `rows` are groups of those samples that must each stay in one micro-batch, in their order.
        Under FSDP every pass is a collective, so a rank with fewer micro-batches than another
        makes up for them. It calls `idle` on a small one, or by default runs one token.

        Each micro-batch stands alone, so the parts of a group each run its prompt. `for_each_batch`
        saves that work.
        """
        own, own_rows = self._own_share(places, rows)
        apart = self._batcher.must_run_apart(rows)
        if self._shards is None:
            return self._batcher.batches(own, own_rows, apart)

        def idle_pass() -> None:
            if idle is None:
                return self._run_one_token()
            smallest = min(rows or ([sample] for sample in places), key=unique_tokens)
            (batch,) = self._batcher.batches(
                {s: places[s] for s in smallest}, rows and [smallest], apart
            )
            return idle(batch)

        return self._shards.in_step(list(self._batcher.batches(own, own_rows, apart)), idle_pass)

    def _own_share(
        self, places: Places, rows: Sequence[Row] | None
    ) -> tuple[Places, Sequence[Row] | None]:
        if self.world.size == 1:
            return places, rows
        groups = by_prompt(places) if rows is None else rows
        own = {s: places[s] for s in ranks.own_samples(self.world, groups, packed=self.packs)}
        return own, rows and [row for row in rows if row[0] in own]

    def _apart_then_together(
        self, places: Places, parts: Sequence[Row], rows: Sequence[Row] | None
    ) -> Iterator[MicroBatch]:
        """Yield a micro-batch for each of `parts`, and then one of them all, on every rank.

        The last makes the same passes of the model as the others, so it is rounded as they are.
        """
        apart = self._batcher.must_run_apart(rows)
        batches: list[MicroBatch] = []
        for part in parts:
            batches += self._batcher.batches({s: places[s] for s in part}, rows and [part], apart)
        own = {s: places[s] for batch in batches for s in batch.samples}
        whole = assemble([[]], None, [], own, self.device)
        whole.parts = batches
        if self._shards is None:
            return iter([*batches, whole])
        return self._shards.in_step([*batches, whole], self._run_one_token)

    def _run_one_token(self) -> None:
        """Make a pass that meets the same weights as any other, and adds 0 to their gradients."""
        first, second = self.probe_ids(1, 2)[0].tolist()
        sample = Sample(Segment([second], Segment([first]), [0.0]), "stop", 0)
        (batch,) = self._batcher.batches(token_places([sample]), None)
        result = self.logprobs(batch)[0] if self._trains_head else self.hidden_states(batch)
        if result.requires_grad:
            result.backward(torch.zeros_like(result))

    # The weights

    def distribute(self) -> None:
        """Shard the weights, if the run does. Probe or copy the model before calling this."""
        if self.sharded:
            self._probe_hidden_size()
            self._shards = ShardedModel(
                self.model, self.world, self.weights.gathered_as(self.dtype)
            )
            self.weights = WorkingWeights(self.model, keeps=False)
            self.device = self.model.device
            with torch.no_grad():  # FSDP settles where the shards lie in its first pass.
                for _ in self._shards.in_step([None], self._run_one_token):
                    self._run_one_token()

    @contextmanager
    def whole(
        self, device: torch.device | None, dtypes: Mapping[WeightKey, torch.dtype] | None = None
    ) -> Iterator[None]:
        """Gather the sharded weights onto `device`, for this rank to use alone.

        Every rank must call this. One that gives no device only sends its shards.
        """
        shared = self.world, self.sharded, self._shards
        with self._shards.gathered(device, dtypes) if self._shards else nullcontext():
            self.world, self.sharded, self._shards = SINGLE_PROCESS, False, None
            try:
                yield
            finally:
                self.world, self.sharded, self._shards = shared

    @contextmanager
    def whole_on_first_rank(self) -> Iterator[bool]:
        """Gather any shards on the first rank's CPU, and yield whether this is that rank."""
        leads = self.world.leads
        with self.world.together(), self.whole(torch.device("cpu") if leads else None):
            yield leads

    def snapshot(self) -> dict[str, Tensor]:
        """Copy the trainable weights. An adapter's frozen base is not copied."""
        parameters = self.model.named_parameters()
        return {name: p.detach().clone() for name, p in parameters if p.requires_grad}

    @contextmanager
    def frozen_as(self, snapshot: Mapping[str, Tensor]) -> Iterator[None]:
        """Run with the weights of a snapshot, and no gradients. This takes no more memory."""
        if self._shards:
            with self._shards.swapped(snapshot), torch.no_grad():
                yield
            return
        own = [(p, p.data, snapshot[n]) for n, p in self.model.named_parameters() if n in snapshot]
        try:
            for parameter, _, other in own:
                parameter.data = other
            with torch.no_grad():
                yield
        finally:
            for parameter, data, _ in own:
                parameter.data = data
            self.weights.refresh()  # A backward pass may be yet to read the copies.


def _joined(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)

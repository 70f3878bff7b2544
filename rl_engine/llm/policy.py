"""A causal language model as a policy: log-probs and losses for the tokens that it chose."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial, wraps
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from rl_engine import backends, ops
from rl_engine.backends.selection import forced
from rl_engine.errors import UserError
from rl_engine.llm.batching import MicroBatch, padded_batches, token_places
from rl_engine.llm.config import LoopConfig, RolloutConfig
from rl_engine.llm.model import activation_memory, attention_patch, fast_layers, head
from rl_engine.llm.model.activation_memory import default_budget
from rl_engine.llm.model.packing import packed_batches
from rl_engine.llm.parallel import ranks
from rl_engine.llm.parallel.ranks import SINGLE_PROCESS, World
from rl_engine.llm.parallel.sharding import ShardedModel, WeightKey
from rl_engine.llm.samples import Sample, Segment, by_prompt

T = TypeVar("T")
Method = TypeVar("Method", bound=Callable[..., Any])

_log = logging.getLogger(__name__)


class DivergedError(UserError):
    """Training has ruined the weights, so they must not be saved."""

    def __init__(self, step: int, what: str) -> None:
        super().__init__(
            f"training has diverged: the model's {what} are not finite after step {step}. "
            "These weights were not saved. Start again with a lower learning rate"
        )


def _one_pass(method: Method) -> Method:
    """With sharded weights, the fused head must run inside the pass that has gathered them."""

    @wraps(method)
    def run(self: "Policy", *args: Any, **kwargs: Any) -> Any:
        compute = partial(method, self, *args, **kwargs)
        return self._shards.run(compute) if self._shards else compute()

    return cast(Method, run)


class Policy:
    """Holds the model in eval mode, so that no dropout sets the trainer apart from the sampler.

    Attributes:
        dtype: that of the matrix products and of attention.
        key_shapes: `[Hkv, D]` for each attention call of a pass; empty unless samples are packed.
        rope_threshold: a sequence longer than this changes the result of those batched with it.
        budget: the tokens in one forward pass.
        world: the ranks that share the passes.
        sharded: whether `distribute` shards the weights. Until then they are on the host.
    """

    def __init__(
        self,
        model: Any,
        config: LoopConfig,
        *,
        trains_head: bool = True,
        world: World = SINGLE_PROCESS,
    ) -> None:
        self.world, self.sharded = world, ranks.shards_weights(world, config)
        self._shards: ShardedModel | None = None
        self._trains_head = trains_head
        ranks.broadcast_weights(world, model)
        self.model = model.eval()
        self.device: torch.device = model.device
        self._config = config
        self._temperature = config.temperature if isinstance(config, RolloutConfig) else 1.0
        bf16 = config.precision == "bf16" or (
            config.precision == "auto"
            and (world.device or self.device).type == "cuda"
            and torch.cuda.is_bf16_supported(including_emulation=False)
        )
        self.dtype = torch.bfloat16 if bf16 else torch.float32
        self._model_configs = attention_patch.configs_of(model)
        self._recomputed = activation_memory.layers_to_recompute(
            model, config.gradient_checkpointing
        )

        self._lean: fast_layers.Forwards = {}
        self._output_layer = model.get_output_embeddings()
        with self.probing():
            ids = self.probe_ids(2, 5)
            forward = partial(self.logits, ids)
            logits = forward()
            _check_logits(logits, ids)
            self._linear_head = head.find_linear_head(self._output_layer, forward, logits)
            self._can_select = self.linear_head is not None or head.can_select(
                self._output_layer, forward, logits
            )
            self.key_shapes = self._probe_packing() if config.packing else []
            if not self.packs:  # tree attention is causal by itself
                self._check_causal(ids, logits)
            if not (self._recomputed or self.sharded):
                linear = self.linear_head if trains_head else None
                weight = linear.layer.weight if linear else None
                self._lean = fast_layers.for_updating(model, self.device, weight)
        self.rope_threshold = attention_patch.rope_threshold(model)
        self.budget = self._budget()

    def distribute(self) -> None:
        """Shard the weights, if the run does. Experiments on the model and copies come first."""
        if self.sharded:
            self._shards = ShardedModel(self.model, self.world)
            self.device, self.budget = self.model.device, self._budget()
            with torch.no_grad():  # FSDP settles where the shards lie in its first pass
                for _ in self.in_step([None]):
                    self._idle()

    @contextmanager
    def whole(
        self, device: torch.device | None, dtypes: Mapping[WeightKey, torch.dtype] | None = None
    ) -> Iterator[None]:
        """All ranks enter this, and one that gives a device can then use the policy by itself."""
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

    @property
    def linear_head(self) -> head.LinearHead | None:
        """None also while a hook that the user has added since may change the head's output."""
        found = self._linear_head
        return None if found is None or found.layer._forward_hooks else found

    @property
    def packs(self) -> bool:
        return bool(self.key_shapes)

    def run(self, attend: attention_patch.Attend | None = None, **inputs: Any) -> Any:
        """The one place that calls the model. With `attend`, that is its attention."""
        context = partial(self._running, attend is not None, forced())
        layers = self._recomputed if torch.is_grad_enabled() else []
        with (
            context(),
            activation_memory.recomputing(layers, context),
            fast_layers.replacing(self._lean if torch.is_grad_enabled() else {}),
            attention_patch.attention_function(attend, self.dtype) if attend else nullcontext(),
        ):
            return self.model(**inputs, return_dict=True)

    @contextmanager
    def _running(self, bridged: bool, backend: str | None) -> Iterator[None]:
        """Surrounds every call of the model, and each layer that the backward pass recomputes."""
        with ExitStack() as stack:
            if backend is not None:
                stack.enter_context(backends.use(backend))
            if bridged:
                stack.enter_context(
                    attention_patch.use_implementation(self._model_configs, attention_patch.NAME)
                )
            if self.dtype != torch.float32:
                # A cached cast would outlive a change of weights, or dangle in a CUDA graph.
                stack.enter_context(
                    torch.autocast(self.device.type, self.dtype, cache_enabled=False)
                )
            yield

    def logits(
        self,
        ids: Tensor,
        positions: Tensor | None = None,
        attend: attention_patch.Attend | None = None,
    ) -> Tensor:
        """`[B, T, V]` with no cache: of rows padded on the right, or of one packed row."""
        # A mask that hides nothing keeps the causal kernel, and spares transformers a search of
        # the positions for packed sequences, which would wait for the device.
        inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "use_cache": False}
        if positions is not None:
            inputs["position_ids"] = positions
        return getattr(self.run(attend, **inputs), "logits", None)  # type: ignore[return-value]

    def logits_at(self, forward: head.Forward, places: Tensor) -> Tensor:
        """`[N, V]`: the logits of `forward` at `places` of its flattened input."""
        if self._can_select:
            return head.logits_at(self._output_layer, forward, places)
        return forward().flatten(0, 1).index_select(0, places)

    def micro_batches(self, places: dict[Sample, range]) -> Iterator[MicroBatch]:
        """This rank's share of `places`, which is all or part of `batching.token_places`.

        Each is for one pass, and unless gradients are off, for one backward pass too.
        """
        if self.world.size == 1:
            return self.batches_of(places)
        own = {sample: places[sample] for sample in self.share_of(by_prompt(places))}
        return self.in_step(list(self.batches_of(own))) if self.sharded else self.batches_of(own)

    def share_of(self, groups: Sequence[Sequence[Sample]]) -> list[Sample]:
        return ranks.own_samples(self.world, groups, packed=self.packs)

    def in_step(self, passes: Sequence[T]) -> Iterator[T]:
        """Sharded weights take all the ranks to gather, so each must make as many passes."""
        return self._shards.in_step(passes, self._idle) if self._shards else iter(passes)

    def batches_of(self, places: dict[Sample, range], at_least: int = 0) -> Iterator[MicroBatch]:
        """`at_least` raises the budget, for samples that must be in memory together anyway."""
        budget = max(self.budget, at_least)
        if not self.packs:
            return padded_batches(places, budget, self.device, self.rope_threshold)
        if self._config.micro_batch_tokens is None and self.device.type == "cpu":
            # Or the parts of a group with a long prompt would be little but copies of it.
            budget = max([budget, *(2 * len(sample.prompt_ids) for sample in places)])
        return packed_batches(places, budget, self.device)

    def for_each_token(
        self,
        places: dict[Sample, range],
        compute: Callable[[MicroBatch], Tensor],
        total: int | None = None,
    ) -> Tensor:
        """`[total]`: what `compute` gives for the tokens in `places`, and 0 for any others."""
        total = sum(map(len, places.values())) if total is None else total
        result = torch.zeros(total, device=self.device, dtype=torch.float32)
        for batch in self.micro_batches(places):
            result[batch.index] = compute(batch)
        return self.world.sum_(result)

    @property
    def hidden_size(self) -> int:
        """The width of `hidden_states`, which some models project before their head."""
        if not self._can_select:
            raise UserError("a value head needs the input of this model's head, which it hides")
        with self.probing():
            forward = partial(self.logits, self.probe_ids(1, 2))
            return head.hidden_states(self._output_layer, forward).shape[-1]

    @contextmanager
    def watching_head(self, batch: MicroBatch) -> Iterator[list[Tensor]]:
        """Gives a list, to which a pass over `batch` in the block adds `hidden_states` in parts."""
        seen: list[Tensor] = []
        places = (own for _, own in self._passes(batch))

        def keep(_: Any, args: tuple[Tensor, ...]) -> None:
            seen.append(args[0].flatten(0, 1).index_select(0, next(places)))

        with self._output_layer.register_forward_pre_hook(keep):
            yield seen

    @_one_pass
    def hidden_states(self, batch: MicroBatch) -> Tensor:
        """`[N, H]`: the input of the head at the places that predict the trained tokens."""
        # Places repeat, and on the CPU only index_select adds their gradients in a fixed order.
        parts = [
            head.hidden_states(self._output_layer, forward).flatten(0, 1).index_select(0, places)
            for forward, places in self._passes(batch)
        ]
        return _joined(parts).to(self.dtype)

    def chosen_logits(self, batch: MicroBatch) -> Tensor:
        """`[N, V]`: the logits that predict the trained tokens."""
        return _joined([self.logits_at(*one) for one in self._passes(batch)])

    @_one_pass
    def logprobs(self, batch: MicroBatch) -> tuple[Tensor, Tensor]:
        """Differentiable log-probs and entropies `[N]` of the trained tokens."""
        if (linear := self.linear_head) is None:
            logits = self.chosen_logits(batch)
            return ops.logprob_entropy(logits, batch.tokens, temperature=self._temperature)
        return ops.linear_logprob_entropy(
            self.hidden_states(batch),
            linear.layer.weight,
            batch.tokens,
            temperature=self._temperature,
            **linear.options,
        )

    @_one_pass
    def loss(
        self, batch: MicroBatch, old_logprobs: Tensor | None, advantages: Tensor, **options: Any
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """`ops.policy_loss` with these options; its stats also hold `logprobs` and `entropy`."""
        if (linear := self.linear_head) is None:
            logprobs, entropy = self.logprobs(batch)
            loss, stats = ops.policy_loss(
                logprobs, old_logprobs, advantages, entropy=entropy, **options
            )
            return loss, {**stats, "logprobs": logprobs.detach(), "entropy": entropy.detach()}
        return ops.linear_policy_loss(
            self.hidden_states(batch),
            linear.layer.weight,
            batch.tokens,
            old_logprobs,
            advantages,
            temperature=self._temperature,
            **linear.options,
            **options,
        )

    def snapshot(self) -> dict[str, Tensor]:
        """A copy of the trainable weights: with an adapter, the frozen base is not copied."""
        parameters = self.model.named_parameters()
        return {name: p.detach().clone() for name, p in parameters if p.requires_grad}

    @contextmanager
    def frozen_as(self, snapshot: Mapping[str, Tensor]) -> Iterator[None]:
        """Run with the weights of a snapshot, and no gradients. No memory is added."""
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

    @contextmanager
    def probing(self) -> Iterator[None]:
        """For experiments on the model: fp32, no gradients, and no kernel whose error to hide."""
        dtype, self.dtype = self.dtype, torch.float32
        try:
            with torch.no_grad(), backends.use("torch"):
                yield
        finally:
            self.dtype = dtype

    def probe_ids(self, rows: int, length: int) -> Tensor:
        return head.probe_ids(self.model, rows, length, self.device)

    def _idle(self) -> None:
        """A pass that meets the same weights as any other, and adds 0 to their gradients."""
        first, second = self.probe_ids(1, 2)[0].tolist()
        sample = Sample(Segment([second], Segment([first]), [0.0]), "stop", 0)
        (batch,) = self.batches_of(token_places([sample]))
        result = self.logprobs(batch)[0] if self._trains_head else self.hidden_states(batch)
        if result.requires_grad:
            result.backward(torch.zeros_like(result))

    def _budget(self) -> int:
        return self._config.micro_batch_tokens or default_budget(
            self.model,
            recomputed=bool(self._recomputed),
            holds_logits=self.linear_head is None,
            shards=self.world.size if self.sharded else 1,
        )

    def _passes(self, batch: MicroBatch) -> list[tuple[head.Forward, Tensor]]:
        """The calls of the model for a batch, each with the predictors that are read from it."""
        ids, places = batch.input_ids, batch.predictors
        if (tree := batch.tree) is not None:
            attend = partial(ops.attention, offsets=tree.offsets, parents=tree.parents)
            return [(partial(self.logits, ids, tree.positions, attend), places)]
        threshold = self.rope_threshold
        # Sharded ranks must all make the same number of calls.
        sampled_here = getattr(self._config, "rollout", None) == "builtin" and not self.sharded
        if threshold is None or ids.shape[1] <= threshold or not sampled_here:
            return [(partial(self.logits, ids), places)]
        # This sample runs alone. Its early tokens were drawn before the rotation changed.
        parts = (ids[:, :threshold], places[places < threshold]), (ids, places[places >= threshold])
        return [(partial(self.logits, row), own) for row, own in parts if len(own)]

    def _check_causal(self, ids: Tensor, logits: Tensor) -> None:
        """transformers loads a BERT as a causal model, though it reads the token to predict."""
        other = torch.cat([ids[:, :-2], ids[:, -2:] + 1], 1)
        if not head.agree(self.logits(other)[:, :-2], logits[:, :-2]):
            raise UserError(
                "this model's logits depend on later tokens, as those of an encoder such as BERT "
                "do. It must be a causal language model"
            )

    def _probe_packing(self) -> list[torch.Size]:
        tokens = self.probe_ids(1, attention_patch.PROBE_TOKENS)[0]
        try:
            return attention_patch.key_shapes(self.model, self.logits, tokens)
        except attention_patch.UnpackableError as reason:
            _log.warning("this model cannot be packed, so it runs padded and slower: %s", reason)
            return []


def _joined(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)


def _check_logits(logits: Tensor | None, ids: Tensor) -> None:
    if logits is None or logits.shape[:-1] != ids.shape:
        raise UserError(
            "the model does not give one row of logits for each token. It must be a causal "
            "language model, as from AutoModelForCausalLM, with no virtual prompt tokens"
        )
    if logits.isnan().any():
        raise UserError("the model gives NaN logits before any training; its weights are damaged")

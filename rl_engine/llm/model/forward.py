"""Calls a transformers model, and finds out by experiment which fast paths it allows."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from rl_engine import backends, ops
from rl_engine.backends.selection import forced
from rl_engine.errors import UserError
from rl_engine.llm.config import RolloutConfig, TrainerConfig
from rl_engine.llm.memory.plan import MemoryPlan
from rl_engine.llm.memory.planner import default_plan
from rl_engine.llm.model import (
    activation_memory,
    attention_patch,
    encoder_attention,
    head,
    multimodal,
    packability,
    patching,
    pieces,
    recurrence_patch,
    rope,
    tokenwise,
)
from rl_engine.llm.model.batching import ImageSequence
from rl_engine.llm.model.experts import Experts
from rl_engine.llm.model.fused import FusedModel, discovery
from rl_engine.llm.model.head import PROBE_FAILURES
from rl_engine.llm.model.image_encoder import ImageEncoder
from rl_engine.llm.model.image_placement import inserting, place
from rl_engine.llm.model.offload import HostMemory
from rl_engine.llm.model.recurrence_patch import Recur
from rl_engine.llm.model.working_weights import Substitutes, WorkingWeights, product_dtype, using

_log = logging.getLogger(__name__)


class ProbedModel:
    """A causal language model, with the precision and the fast paths that it runs with.

    The model stays in eval mode, so that no dropout sets the trainer apart from the sampler.

    Attributes:
        dtype: the precision of the matrix products and of attention.
        weights: what stands in for the model's parameters in a pass of that precision.
        plan: how its work is divided to fit in memory. It may be replaced between passes.
        fused: which of its modules run on the fused ops.
        experts: which run on the grouped product.
        hooks: forward hooks that only its passes have, so that they turn no fast path off.
        cache_layout: what a rollout keeps of each layer, or None if samples are not packed.
        rope_threshold: a sequence longer than this changes the result of those batched with it.
        rotations: the fixed rotations that such a model has in packed passes.
        images: encodes the images of prompts, and keeps the results that stay valid.
    """

    _hidden_size = 0

    def __init__(
        self,
        model: Any,
        config: TrainerConfig,
        *,
        on_gpu: bool,
        trains_head: bool,
        sharded: bool,
    ) -> None:
        self.model = model.eval()
        self.device: torch.device = model.device
        self.dtype = product_dtype(config.precision, on_gpu=on_gpu)
        self.weights = WorkingWeights(model)
        self._model_configs = attention_patch.configs_of(model)
        if multimodal.is_multimodal(model.config):  # Its encoders keep their own attention.
            outer = model.config, model.config.get_text_config()
            self._model_configs = [*outer, *attention_patch.configs_of(model.get_decoder())]
        self._encoder_configs = encoder_attention.configs_to_switch(model)
        self._mixer_sources = recurrence_patch.sources_of(recurrence_patch.mixers_of(model))
        self.rope_threshold = rope.threshold_of(model)
        self.rotations = rope.FixedRotations(model)
        self.images = ImageEncoder(model, sharded=sharded)
        self.plan = MemoryPlan(budget=0)
        self._layers = activation_memory.checkpointable_layers(model, config)
        self._always_recomputed = [x for x in self._layers if x.gradient_checkpointing]
        self.sharded = sharded
        self.fused: FusedModel | None = None
        self.experts = Experts(model)
        self.hooks: Mapping[nn.Module, Callable[..., None]] = {}
        self._lookups: patching.Forwards = {}
        self._decoding: patching.Forwards | None = None
        self._tokenwise: dict[nn.Module, tokenwise.Tokenwise] = {}
        self._host_memory: HostMemory | None = None
        self._output_layer = model.get_output_embeddings()
        packs_mixers = config.packing and self._mixer_sources
        advice = recurrence_patch.without_advice if packs_mixers else nullcontext
        with self.probing(), advice():
            ids = self.probe_ids(2, 5)
            forward = partial(self.logits, ids)
            with tokenwise.watching(model) as calls:
                logits = forward()
            _check_logits(logits, ids)
            self._linear_head = head.find_linear_head(self._output_layer, forward, logits)
            self._can_select = self.linear_head is not None or head.can_select(
                self._output_layer, forward, logits
            )
            with discovery.watching(model) as packed_calls:
                self.cache_layout = self._probe_packing() if config.packing else None
            if not self.packs:  # The ops over a tree are causal by themselves.
                self._check_causal(ids, logits)
            self._tokenwise = tokenwise.find(model, calls, ids.shape)
            self._fuse(packed_calls if self.packs else {})
        if self.linear_head and trains_head and self.device.type == "cpu" and not sharded:
            self._lookups = patching.sparse_lookups(model, self.linear_head.layer.weight)
        self.plan = default_plan(
            model, config, packs=self.packs, holds_logits=self.linear_head is None
        )
        if self.dtype != torch.float32 and not sharded:
            try:
                with torch.no_grad(), advice():
                    self.logits(self.probe_ids(1, 3))
            except PROBE_FAILURES:  # The model multiplies by a weight with autocast turned off.
                self.weights = WorkingWeights(model, narrows=False)
        if self.fused and self.device.type == "cuda" and isinstance(config, RolloutConfig):
            # Move the weights next to each other now, before a graph holds their addresses.
            with torch.no_grad(), self.weights.installed(self.dtype):
                self.fused.for_decoding(self.device, self.dtype, may_move=True)

    @contextmanager
    def in_precision(self) -> Iterator[Substitutes]:
        """Prepare the weights and the fused layers once, for a rollout's many passes."""
        before = self._decoding
        try:
            with self.weights.installed(self.dtype) as weights:
                # Weights that are not kept are new for this rollout, and so are its graphs.
                is_new, self._decoding = not self.weights.keeps, {}
                if self.fused:
                    self._decoding = self.fused.for_decoding(
                        self.device, self.dtype, may_move=is_new
                    )
                # A graph's batch is padded to at least 8 rows, and at most to twice its size.
                rows = max(2 * self.plan.rollout_rows, 8) if self.packs else 0
                self._decoding = {**self._decoding, **self.experts.for_decoding(self.dtype, rows)}
                yield weights
        finally:
            self._decoding = before

    @property
    def can_checkpoint(self) -> bool:
        """Whether a plan's `checkpointing` has any effect on this model."""
        return bool(self._layers)

    @property
    def linear_head(self) -> head.LinearHead | None:
        """The output layer, if the fused ops can replace it and it has no hook of the user's."""
        found = self._linear_head
        return None if found is None or found.layer._forward_hooks else found

    @property
    def packs(self) -> bool:
        """Whether samples are packed as a tree. Otherwise they are padded."""
        return self.cache_layout is not None

    @property
    def hidden_size(self) -> int:
        """The width of the head's input, which some models project from their own width."""
        if not self._can_select:
            raise UserError("a value head needs the input of this model's head, which it hides")
        self._probe_hidden_size()
        return self._hidden_size

    def _probe_hidden_size(self) -> None:
        """Measure it once. That needs whole weights, so a policy does it before it is sharded."""
        if self._can_select and not self._hidden_size:
            with self.probing():
                forward = partial(self.logits, self.probe_ids(1, 2))
                self._hidden_size = head.hidden_states(self._output_layer, forward).shape[-1]

    def run(
        self,
        attend: attention_patch.Attend | None = None,
        recur: Recur | None = None,
        *,
        images: Sequence[ImageSequence] = (),
        long_rope: bool = False,
        **inputs: Any,
    ) -> Any:
        """Call the model. Nothing else calls it.

        Args:
            attend, recur: its attention and its recurrences, if the input is one packed row.
            images: where the sequences lie whose prompts have images.
            long_rope: whether a packed row gets the rotation for long sequences.
        """
        plan, ids, packed = self.plan, inputs["input_ids"], attend is not None
        recomputed = self._layers if plan.checkpointing else self._always_recomputed
        layers = recomputed if torch.is_grad_enabled() else []
        host = self._host() if layers and plan.offload else None
        with self.weights.installed(self.dtype) as weights, ExitStack() as stack:
            blocks: attention_patch.Blocks = {}
            if images:
                encoded = self.images.encode(images, partial(self.run, ops.attention), self.dtype)
                placed = place(images, encoded, ids, inputs.get("position_ids"), packed=packed)
                stack.enter_context(inserting(self.model, placed))
                inputs, blocks = inputs | placed.inputs, placed.blocks
            forwards = self._forwards(recomputed, ids.numel())
            for module, hook in self.hooks.items():
                stack.enter_context(module.register_forward_hook(hook))
            if attend is not None:
                stack.enter_context(attention_patch.attention_function(attend, self.dtype, blocks))
                if rotations := self.rotations.forwards(long=long_rope):
                    forwards = {**forwards, **rotations}
            context = partial(self._running, packed, recur, forced(), forwards)
            with (
                context({}),
                activation_memory.recomputing(layers, partial(context, weights), host),
            ):
                return self.model(**inputs, return_dict=True)

    def logits(
        self,
        ids: Tensor,
        positions: Tensor | None = None,
        attend: attention_patch.Attend | None = None,
        recur: Recur | None = None,
        **options: Any,
    ) -> Tensor:
        """Return the logits `[B, T, V]` of rows padded on the right, or of one packed row.

        The arguments after `positions` are those of `run`.
        """
        # A mask that hides nothing keeps the causal kernel, and spares transformers a search of
        # the positions for packed sequences, which would wait for the device.
        inputs: dict[str, Any] = {
            "input_ids": ids,
            "attention_mask": torch.ones_like(ids),
            "use_cache": False,
        }
        if positions is not None:
            inputs["position_ids"] = positions
        return getattr(self.run(attend, recur, **options, **inputs), "logits", None)  # type: ignore[return-value]

    def logits_at(self, forward: head.Forward, places: Tensor) -> Tensor:
        """Return the logits `[N, V]` of `forward` at `places` of its flattened input."""
        if self._can_select:
            return head.logits_at(self._output_layer, forward, places)
        return forward().flatten(0, 1).index_select(0, places)

    @contextmanager
    def probing(self) -> Iterator[None]:
        """Run experiments on the model: in fp32, with no gradients and none of our kernels."""
        dtype, self.dtype = self.dtype, torch.float32
        try:
            with torch.no_grad(), backends.use("torch"), self.weights.installed(self.dtype):
                yield
        finally:
            self.dtype = dtype

    def probe_ids(self, rows: int, length: int) -> Tensor:
        return head.probe_ids(self.model, rows, length, self.device)

    def split_by_columns(self) -> set[nn.Module]:
        """Return the modules that may see a pass in pieces, each with some columns of every row."""
        split = (module for module, own in self._tokenwise.items() if own.axis == 1)
        return {inner for module in split for inner in module.modules()}

    def _forwards(self, recomputed: list[nn.Module], tokens: int) -> patching.Forwards:
        """Choose the replacement `forward` methods for a pass over `tokens`."""
        modules, wanted = self._tokenwise, torch.is_grad_enabled()
        fused = None if wanted else self._decoding
        if fused is None:
            chained = not (recomputed or self.sharded)
            options = {"chained": chained, "sharded": self.sharded}
            fused = self.fused.for_pass(self.dtype, **options) if self.fused else {}
            fused = {**fused, **self.experts.for_pass(self.dtype)}
        if wanted:
            if not recomputed:
                return {**fused, **self._lookups}
            layers = {None, *recomputed}
            modules = {module: own for module, own in modules.items() if own.layer in layers}
        elif not (recomputed or self._decoding is not None or tokens > self.plan.budget):
            # An update runs this pass whole, and a reference must be rounded as it is there.
            return fused
        divided = pieces.forwards(modules, fused, self.weights, tokens, self.plan.mlp_tokens)
        return {**fused, **divided} if divided else fused

    def _host(self) -> HostMemory | None:
        """Return where offloaded activations wait. Those of the CPU are on the host already."""
        if self._host_memory is None and self.device.type == "cuda":
            self._host_memory = HostMemory(self.device)
        return self._host_memory

    @contextmanager
    def _running(
        self,
        patched: bool,
        recur: Recur | None,
        backend: str | None,
        forwards: patching.Forwards,
        weights: Substitutes,
    ) -> Iterator[None]:
        """Surround each call of the model, and each layer that the backward pass recomputes."""
        with ExitStack() as stack:
            if weights:
                stack.enter_context(using(weights))
            if forwards:
                stack.enter_context(patching.replacing(forwards))
            if backend is not None:
                stack.enter_context(backends.use(backend))
            if patched:
                stack.enter_context(
                    attention_patch.use_implementation(self._model_configs, attention_patch.NAME)
                )
            if self._encoder_configs:
                name = encoder_attention.NAME
                stack.enter_context(attention_patch.use_implementation(self._encoder_configs, name))
            if recur is not None and self._mixer_sources:
                stack.enter_context(
                    recurrence_patch.recurrence_function(recur, self.dtype, self._mixer_sources)
                )
            if self.dtype != torch.float32:
                # A cached cast would outlive a change of weights, or dangle in a CUDA graph.
                stack.enter_context(
                    torch.autocast(self.device.type, self.dtype, cache_enabled=False)
                )
            yield

    def _check_causal(self, ids: Tensor, logits: Tensor) -> None:
        """Refuse a model that reads later tokens. transformers loads even BERT as a causal one."""
        other = torch.cat([ids[:, :-2], ids[:, -2:] + 1], 1)
        changed, shorter = self.logits(other)[:, :-2], self.logits(ids[:, :-2])
        if not (head.agree(changed, logits[:, :-2]) and head.agree(shorter, logits[:, :-2])):
            raise UserError(
                "this model's logits depend on later tokens, as those of an encoder such as BERT "
                "do. It must be a causal language model"
            )

    def _fuse(self, calls: Mapping[nn.Module, discovery.Call]) -> None:
        """Find what can run fused, and check the whole model with it, in both of its forms."""
        fused = FusedModel(self.model, calls)
        if self.cache_layout is None or not (fused.layers or fused.norms):
            self.fused = fused
            return
        ids = self.probe_ids(1, 6)
        places = torch.arange(ids.shape[1], device=self.device)
        offsets, layout = torch.tensor([0, len(places)]), self.cache_layout
        attend = partial(ops.attention, offsets=offsets)
        forward = partial(self.logits, ids, places[None], recur=recurrence_patch.over_tree(offsets))
        expected, self.fused = forward(attend), fused
        caches = (
            [expected.new_empty(len(places), *x) for x in layout.heads[i]] for i in layout.calls
        )
        try:
            same = head.agree(forward(attend), expected)
            with self.in_precision():
                cached = forward(attention_patch.CachedAttend(caches, places, attend))
            same &= head.agree(cached, expected)
        except PROBE_FAILURES:  # Its own code may count on the layout of a norm's result.
            same = False
        fused.release()
        self.experts.release()
        if not same:
            _log.warning("fused layers change this model's logits, so it runs its own, and slower")
            self.fused = None

    def _probe_packing(self) -> packability.CacheLayout | None:
        tokens = self.probe_ids(1, packability.PROBE_TOKENS)[0]
        try:
            return packability.cache_layout(self.model, self.logits, tokens)
        except attention_patch.UnpackableError as reason:
            _log.warning("this model cannot be packed, so it runs padded and slower: %s", reason)
            return None


def _check_logits(logits: Tensor | None, ids: Tensor) -> None:
    if logits is None or logits.shape[:-1] != ids.shape:
        raise UserError(
            "the model does not give one row of logits for each token. It must be a causal "
            "language model, as from AutoModelForCausalLM, with no virtual prompt tokens"
        )
    if logits.isnan().any():
        raise UserError("the model gives NaN logits before any training; its weights are damaged")

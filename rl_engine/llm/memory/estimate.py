"""Counts the bytes that a job takes under a plan. docs/memory.md has the sums in words.

Weights and the optimiser's state stay for the whole run. Beside them, the rollout and the update
take turns, so the peak is that of the larger.
"""

import math
from collections import Counter
from typing import Any

from rl_engine.llm.config import TrainerConfig
from rl_engine.llm.memory.footprint import Footprint
from rl_engine.llm.memory.job import Job
from rl_engine.llm.memory.layers import Layer
from rl_engine.llm.memory.plan import MemoryPlan
from rl_engine.llm.model import pieces
from rl_engine.llm.rewards import classifier
from rl_engine.ops.delta_rule.reference import CHUNK
from rl_engine.ops.linear.head import chunk_rows

_LOGIT_BYTES = 12  # for each logit of a head that the fused ops cannot replace
_ROUTER_BYTES = 10  # for each token and expert: what the balancing loss keeps of a router
_PLAIN = TrainerConfig(packing=False)  # A run's settings do not apply to its reward models.
# With no checkpointing the CPU's heap is never trimmed, and has holes between the activations.
_HEAP_HOLES = 1.6
_VLLM_BYTES = 2e9  # its own activations and graphs, or on a CPU its cache and libraries
_LIBRARY_BYTES = 1e8  # what a process has yet to import and allocate for itself


class Estimate:
    """The parts of one job's memory.

    Attributes:
        fixed: what stays for the whole run, by its name in the report.
    """

    def __init__(self, job: Job) -> None:
        self.job, config, device = job, job.config, job.device
        options: dict[str, Any] = {"dtype": device.dtype, "on_gpu": device.on_gpu}
        options["packs"] = job.packs
        self.model = policy = job.policy.footprint(config, trains=job.trains, **options)
        self._models = models = [policy]
        if job.critic is not None:
            models.append(job.critic.footprint(config, **options))
        self._judges = [
            x.footprint(_PLAIN, x.model.dtype, on_gpu=device.on_gpu, trains=False)
            for x in job.rewards
        ]
        self._padded: list[Footprint] = []
        if job.lone_tokens:
            options["packs"] = False
            skeletons = filter(None, (job.policy, job.critic))
            self._padded = [x.footprint(config, **options) for x in skeletons]

        self._shards = shards = job.ranks if job.sharded else 1
        trained = sum(model.trained_count for model in models) / shards
        frozen = policy.frozen if job.critic is job.policy else sum(x.frozen for x in models)
        moments = 2.03 if config.optimizer == "adamw-8bit" else 8
        copies = 0 if job.sharded else sum(model.copies for model in models)
        copies += policy.merged_adapters * (job.rollout == "builtin")
        self.fixed = {
            "weights": frozen / shards + 4 * trained + copies,
            "optimiser": moments * trained * job.trains,
            "reference": 4 * policy.trained_count / shards * job.has_reference,
            "reward models": sum(judge.frozen for judge in self._judges),
            "images": self._kept_images,
            "vLLM": self.vllm_needs if job.rollout == "vllm" and not device.on_gpu else 0,
            "in use": device.in_use + (0 if device.on_gpu else _LIBRARY_BYTES),
        }

    @property
    def held(self) -> float:
        return sum(self.fixed.values())

    def peak(self, plan: MemoryPlan) -> float:
        return self.held + max(self.rollout(plan), self.update(plan))

    # The update

    def update(self, plan: MemoryPlan) -> float:
        """Return the gradients and the activations at their most, and a cache that is kept."""
        job = self.job
        kept_cache = self.cache(plan) if plan.keeps_cache and job.device.on_gpu else 0
        tokens, trained = job.tokens_in_a_pass(plan.budget)
        if not job.trains:
            return kept_cache + self._forward(self.model, tokens, plan) + self._head(trained)
        peak = self._passes(self._models, tokens, trained, plan) + self._shared_keys(plan)
        if self._padded:
            lone = math.ceil((job.new_tokens or job.lone_tokens) * job.lengths.trained_share)
            peak = max(peak, self._passes(self._padded, job.lone_tokens, lone, plan))
        return kept_cache + peak + self._gathered_for_update()

    def _passes(
        self, models: list[Footprint], tokens: int, trained: int, plan: MemoryPlan
    ) -> float:
        """Return the most that the policy and any critic hold in passes over these tokens."""
        job = self.job
        peak = finished = 0.0  # A critic's passes follow the policy's, whose gradients stay.
        for model in models:
            own = 4 * model.trained_count / self._shards
            head = self._head(trained) if model is models[0] else 0
            before, during = self._activations(model, tokens, plan)
            of_images, in_tower = self._images_in_pass(model, tokens, plan)
            if not (job.device.on_gpu or plan.checkpointing):
                before, during = before * _HEAP_HOLES, during + before * (_HEAP_HOLES - 1)
                of_images *= _HEAP_HOLES
            of_head = 4 * model.vocab * model.width * model.trains_head * (model is models[0])
            # A tied head's gradient waits for the embedding's, which a GPU makes as a whole table.
            waiting = of_head * model.ties_head
            last = waiting * job.device.on_gpu
            first_layer = during - before + before / model.layers.total()
            during = max(during, self._scanning(model, tokens, plan))
            if tokens < job.step_tokens:
                ends = max(last + 4 * model.largest_trained, in_tower)
                most = own + max(before + head, during + waiting, ends)
            else:  # In a step's only pass, the gradients appear as the activations go.
                most = max(before + head, during + of_head, own + max(first_layer, last))
                most = max(most, in_tower + own * bool(of_images))
            peak, finished = max(peak, finished + most + of_images), finished + own
        return peak

    def offloaded(self, plan: MemoryPlan) -> float:
        """Return the bytes that wait on the host."""
        model, (tokens, _) = self.model, self.job.tokens_in_a_pass(plan.budget)
        return plan.offload * tokens * model.layers.total() * model.width * model.residual

    def kept_per_token(self, checkpointing: bool) -> float:
        """Return what one more token in a pass costs."""
        plan = MemoryPlan(budget=1, checkpointing=checkpointing, mlp_tokens=0)
        one, two = (max(self._activations(self.model, n, plan)) for n in (1, 2))
        return two - one + self.job.holds_logits * self.model.vocab * _LOGIT_BYTES

    def _activations(self, model: Footprint, tokens: int, plan: MemoryPlan) -> tuple[float, float]:
        """Return what the forward pass leaves, and the most that the backward pass holds."""
        layers, stream = model.layers, model.width * model.residual
        ends = tokens * 2 * stream  # the input and the result of the last norm
        kept = tokens * self._kept(model, plan)
        whole = {x: tokens * (x.backward - stream) + x.merged for x in layers}
        if not plan.checkpointing:
            kept += sum(x.merged * n for x, n in layers.items())
            working = max(whole.values())
        elif tokens <= pieces.WHOLE_UP_TO * plan.mlp_tokens:
            working = max(tokens * x.kept + x.merged + whole[x] for x in layers)
        else:
            working = max(
                tokens * x.recomputed
                + max(2 * plan.mlp_tokens * x.mlp_scratch - tokens * stream, 0)
                + (x.mlp_gradient + 2 * x.merged)
                for x in layers
            )
        return kept + ends, kept + working + model.converting

    def _kept(self, model: Footprint, plan: MemoryPlan) -> float:
        """Return what the layers keep of each token, from the forward pass to the backward."""
        layers = sum(x.kept * n for x, n in model.layers.items())
        if plan.checkpointing:
            layers = model.width * model.residual * (2 if plan.offload else model.layers.total())
        balances = self.job.config.router_aux_loss_coef > 0
        return model.stem.kept + layers + balances * model.experts * _ROUTER_BYTES

    def _scanning(self, model: Footprint, tokens: int, plan: MemoryPlan) -> float:
        """Return the most that the backward pass holds while it is in a recurrence."""
        job, most = self.job, 0.0
        for layer in (x for x in model.layers if x.scan):
            freed = 0 if plan.checkpointing else model.after_scans + layer.kept
            alive = tokens * (self._kept(model, plan) - freed + layer.scanning)
            most = max(most, alive + self._workspace(layer, job.chunks(tokens, CHUNK), True))
        return most

    def _workspace(self, layer: Layer, chunks: float, backward: bool = False) -> float:
        job, device = self.job, self.job.device
        if layer.scan is None or not device.on_gpu:
            return 0
        longest = max(job.lengths.longest, job.new_tokens)
        return layer.scan.workspace(chunks, longest, backward=backward, fla=device.has_fla)

    def _head(self, tokens: int) -> float:
        job, model = self.job, self.model
        if job.holds_logits:
            return tokens * model.vocab * _LOGIT_BYTES
        device, weights = job.device, model.vocab * model.width
        chunks = math.ceil(
            tokens / chunk_rows(model.vocab, device.total if device.on_gpu else None)
        )
        narrow = device.on_gpu and device.dtype.itemsize == 2
        logits = math.ceil(tokens / chunks) * model.vocab * (4 + 2 * narrow * job.trains)
        hidden = tokens * model.width * (4 + device.dtype.itemsize)
        return logits + hidden + weights * (4 * model.trains_head + 2 * model.casts_head * narrow)

    def _shared_keys(self, plan: MemoryPlan) -> float:
        """A split group's prompt keeps its keys, values and states, and their fp32 gradients."""
        job = self.job
        is_split = job.tokens_in_a_pass(plan.budget)[0] < job.group_tokens
        if not (is_split and plan.shares_prompts and job.can_share_prompts):
            return 0
        copies = 4 / job.device.dtype.itemsize + plan.checkpointing
        return copies * job.lengths.longest * self.model.keys + 2 * self.model.states

    def _gathered_for_update(self) -> float:
        """FSDP holds the two ends and two layers whole, with their gradients."""
        if not self.job.sharded:
            return 0
        model = self.model
        whole = 2 * model.vocab * model.width + 2 * model.count / model.layers.total()
        return whole * (model.frozen + 10 * model.trained_count) / model.count

    # The rollout

    def rollout(self, plan: MemoryPlan) -> float:
        """Return the most that sampling and scoring hold."""
        job, model = self.job, self.model
        if job.rollout is None:
            return 0
        tokens = min(classifier.BATCH_TOKENS, job.rollout_rows * job.sample_tokens)
        whole = MemoryPlan(budget=1, mlp_tokens=tokens)
        scoring = max((self._forward(x, tokens, whole) for x in self._judges), default=0)
        gathered = self._gathered
        if job.rollout != "builtin":
            return gathered + max(self.vllm_share, scoring)
        rows = min(plan.rollout_rows, job.rollout_rows)
        prompts = min(math.ceil(rows / job.group_size), job.prompts)
        prefill = min(prompts * job.lengths.mean, plan.budget if job.packs else math.inf)
        if job.packs and (plan.cache_tokens or math.inf) < self.slots_for(rows):
            prefill = max(prefill, min(plan.budget, plan.cache_tokens or 0))  # recomputed rows
        prefill = math.ceil(max(prefill, job.lengths.longest if job.images else 0))
        logits = rows * model.vocab * 3 * job.device.dtype.itemsize
        # A new row's states are copied from its prompt's, one at a time.
        largest = max((4 * math.prod(x) for own in model.layers for x in own.states), default=0)
        prefilling = self._forward(model, prefill, plan) + prompts * largest
        others = rows * largest, self._encoding(model), scoring * plan.keeps_cache
        working = max(prefilling, *others) + logits
        return gathered + max(self.cache(plan) + working, scoring)

    @property
    def _gathered(self) -> float:
        """The whole copy of a sharded model that a rollout samples from."""
        job, model = self.job, self.model
        return job.sharded * (model.frozen + model.trained_count * job.device.dtype.itemsize)

    def cache(self, plan: MemoryPlan) -> float:
        if self.job.rollout != "builtin":
            return 0
        model = self.model
        return model.keys * self.slots(plan) + model.states * self.states_for(plan.rollout_rows)

    def slots(self, plan: MemoryPlan) -> int:
        """Return the tokens that the cache has room for."""
        most = self.slots_for(plan.rollout_rows, kept=plan.keeps_cache)
        return min(most, plan.cache_tokens or most)

    def states_for(self, rows: int) -> int:
        """Return the recurrent states that this many rows take, with their prompts' and zeros."""
        rows = min(rows, self.job.rollout_rows)
        return 1 + rows + self._cached_prompts(rows) if self.job.packs else rows

    def _cached_prompts(self, rows: int) -> int:
        return min(3 * math.ceil(rows / self.job.group_size), self.job.rollout_prompts, rows)

    def slots_for(self, rows: int, *, kept: bool = False) -> int:
        """Return the tokens that this many rows could fill. A `kept` cache has some to spare."""
        job, rows = self.job, min(rows, self.job.rollout_rows)
        if not job.packs:  # Each row has its own copy of the prompt, and a layer's is made anew.
            return math.ceil(rows * job.sample_tokens * (1 + 1 / self.model.layers.total()))
        prompts = math.ceil(self._cached_prompts(rows) * job.lengths.mean)
        slots = 1 + prompts + kept * (prompts // 2) + rows * (job.new_tokens - 1)
        return max(slots, self.least_slots)

    @property
    def least_slots(self) -> int:
        """The smallest cache that holds any one sample. Padding takes a slot."""
        job = self.job
        return job.sample_tokens + 1 if job.packs else self.slots_for(1)

    @property
    def vllm_needs(self) -> float:
        """vLLM's own weights, and a cache for one sample."""
        job, model = self.job, self.model
        own = min(_VLLM_BYTES, 0.1 * job.device.capacity)
        sample = job.sample_tokens * model.keys + model.states
        return model.count * job.device.dtype.itemsize + sample + own

    @property
    def vllm_share(self) -> float:
        """What vLLM holds of a GPU while it is awake. It takes less than its share if it must."""
        job, device = self.job, self.job.device
        if job.rollout != "vllm" or not device.on_gpu:
            return 0
        asked = getattr(job.config, "vllm_memory", 0) * device.total
        return max(min(asked, device.limit - self.held - self._gathered), self.vllm_needs)

    def _forward(self, model: Footprint, tokens: int, plan: MemoryPlan) -> float:
        """Return the most that a pass with no gradient holds."""
        mlp_tokens = plan.mlp_tokens if tokens > pieces.WHOLE_UP_TO * plan.mlp_tokens else tokens
        stream = tokens * model.width * model.residual
        layers = _without_gradient(model.layers, tokens, mlp_tokens, stream)
        chunks = math.ceil(tokens / min(self.job.lengths.longest, CHUNK))
        scans = max(tokens * x.forward + self._workspace(x, chunks) for x in model.layers)
        most = max(layers, scans) + tokens * model.stem.kept
        return model.converting + max(most, stream + tokens * model.stem.peak)

    # Images

    @property
    def _kept_images(self) -> float:
        """A frozen encoder's results for a step's prompts, and on the CPU their pixels too.

        The last step's samples are still alive while the next one samples.
        """
        job, model, images = self.job, self.model, self.job.images
        if images is None:
            return 0
        rows = job.config.prompts_per_step + max(job.config.prompts_per_step, job.held_out)
        pixels = 0 if job.device.on_gpu else rows * images.nbytes
        frozen = (x for x in self._models if x.tower and not x.tower.learns)
        each = sum(x.tower.features * x.width * model.residual for x in frozen if x.tower)
        return pixels + (job.prompts + job.rollout_prompts) * images.tokens * each

    def _encoding(self, model: Footprint) -> float:
        """Return the most that encoding one prompt's images holds, with no gradient."""
        job, tower, images = self.job, model.tower, self.job.images
        if tower is None or images is None:
            return 0
        patches = images.pixels // tower.patch
        stream = patches * tower.width * 4
        embeddings = job.lengths.longest * model.width * model.residual
        layers = _without_gradient(tower.layers, patches, patches, stream)
        return self._pixels(model) + embeddings + layers + model.converting

    def _pixels(self, model: Footprint) -> float:
        """Return the bytes of a prompt's pixels as they are uploaded, and as they are narrowed."""
        device, images = self.job.device, self.job.images
        assert images is not None
        return images.nbytes * device.on_gpu + 2 * images.pixels * (model.residual == 2)

    def _images_in_pass(
        self, model: Footprint, tokens: int, plan: MemoryPlan
    ) -> tuple[float, float]:
        """Return what the encoder keeps through a pass, and the most that it holds beside that."""
        job, tower, images = self.job, model.tower, self.job.images
        if tower is None or images is None or not tower.learns:
            return 0, self._encoding(model)
        patches, stream = images.pixels // tower.patch, tower.width * model.residual
        kept = sum((stream if plan.checkpointing else x.kept) * n for x, n in tower.layers.items())
        working = max(x.backward + x.kept * plan.checkpointing for x in tower.layers)
        each = patches * (kept + 2 * stream) + images.pixels * job.device.dtype.itemsize
        return job.prompts_in(tokens) * each, patches * working


def _without_gradient(layers: Counter[Layer], tokens: int, mlp_tokens: int, stream: float) -> float:
    """Return the most that any of these layers holds. `stream` is the bytes of its input."""
    return max(
        max(tokens * x.forward, 4 * stream + mlp_tokens * x.mlp_scratch) + x.merged for x in layers
    )

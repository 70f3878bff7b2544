"""All that decides a run's memory: its models, its settings, its device and its longest rows."""

import heapq
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from rl_engine.llm.config import RolloutConfig, TrainerConfig
from rl_engine.llm.memory.device import Device
from rl_engine.llm.memory.skeleton import Skeleton
from rl_engine.llm.model import packability
from rl_engine.llm.model.batching import unique_tokens
from rl_engine.llm.model.working_weights import product_dtype

_ASSUMED_PROMPT, _ASSUMED_ROW = 512, 2048


class Lengths(NamedTuple):
    """The tokens of the longest prompts, or of the longest rows if they hold their completions."""

    longest: int
    mean: float
    """The mean of as many of the longest as a step takes."""
    sample: int
    """The longest prompt or sample in them, which is what the config's limits apply to."""
    sides: int = 1
    """2 for pairs."""
    trained_share: float = 1.0
    """The share of such rows' tokens that are trained on."""
    assumed: bool = False

    @classmethod
    def of(cls, rows: Sequence[Any], config: TrainerConfig, *, pairs: bool = False) -> "Lengths":
        """Measure encoded rows. With none, take the config's limit or else a usual length."""
        samples, sides = isinstance(config, RolloutConfig), 1 + pairs
        if not rows:
            limit = config.max_prompt_tokens if samples else getattr(config, "max_tokens", None)
            length = limit or (_ASSUMED_PROMPT if samples else _ASSUMED_ROW)
            return cls(sides * length, sides * length, length, sides, assumed=True)
        size: Any = (lambda row: len(row.segment.ids)) if samples else unique_tokens
        longest = heapq.nlargest(config.prompts_per_step, rows, key=size)
        total, most = sum(map(size, longest)), size(longest[0])
        if samples:
            return cls(most, total / len(longest), most)
        trained = sum(len(sample.logprobs) for row in longest for sample in row)
        one = max(len(sample.ids) for row in longest for sample in row)
        return cls(most, total / len(longest), one, sides, trained / total)

    def at_most(self, limit: int) -> "Lengths":
        most = self.sides * limit
        return self._replace(
            longest=min(self.longest, most),
            mean=min(self.mean, most),
            sample=min(self.sample, limit),
        )


class Images(NamedTuple):
    """The most that the images of any one prompt have."""

    tokens: int
    pixels: int
    """The numbers that the encoder takes."""
    nbytes: int
    """Of all that the processor gave."""

    @classmethod
    def of(cls, rows: Sequence[Any], model_config: Any) -> "Images | None":
        """Measure encoded rows, whose pixels may be on the meta device."""
        roots = {row.segment if hasattr(row, "segment") else row[0].segments[0] for row in rows}
        placeholder = getattr(model_config, "image_token_id", None)
        each = [
            (
                root.ids.count(placeholder) or len(root.ids),
                sum(x.numel() for x in root.media.inputs.values() if x.is_floating_point()),
                sum(x.nbytes for x in root.media.inputs.values()),
            )
            for root in roots
            if root.media is not None
        ]
        return cls(*map(max, zip(*each, strict=True))) if each else None


@dataclass(frozen=True, kw_only=True)
class Job:
    """A run as one rank sees it. Its counts of tokens have every completion at its full length."""

    config: TrainerConfig
    device: Device
    lengths: Lengths
    images: Images | None = None
    policy: Skeleton
    critic: Skeleton | None = None
    """A critic's own model. If it is `policy` itself, the two share their frozen weights."""
    rewards: Sequence[Skeleton] = ()
    held_out: int = 0
    """The number of rows that an evaluation samples for."""
    trains: bool = True
    has_reference: bool = False
    whole_rows: bool = False
    """Whether the samples of a row must be in one pass."""
    can_pack: bool = True
    rope_threshold: int | None = None
    """The length past which the model's rotary embedding changes, if it does."""
    has_long_rope: bool = False
    """Whether sequences past it have one fixed rotation, so that they can be packed too."""
    holds_logits: bool = False
    ranks: int = 1

    def with_settings(self, settings: Mapping[str, Any]) -> "Job":
        """Return the job that would run with these settings changed."""
        job = replace(self, config=replace(self.config, **settings))
        if limit := settings.get("max_prompt_tokens") or settings.get("max_tokens"):
            job = replace(job, lengths=job.lengths.at_most(limit))
        if "precision" in settings:
            dtype = product_dtype(settings["precision"], on_gpu=job.device.on_gpu)
            job = replace(job, device=replace(job.device, dtype=dtype))
        if "packing" in settings:
            job = replace(job, can_pack=packability.may_pack(job.policy.model))
        return replace(job, critic=None) if "critic" in settings else job

    @property
    def packs(self) -> bool:
        """Whether the longest samples are packed."""
        return self.can_pack and (self.has_long_rope or not self._passes_threshold)

    @property
    def lone_tokens(self) -> int:
        """The tokens of a padded pass, if some samples of a packed run need one, and else 0.

        Those are completions that cross the rotary threshold, which run once up to it and once
        whole, and rows with a sample on each side of it.
        """
        if not (self.packs and self._passes_threshold):
            return 0
        if self.rollout == "builtin" and not self.sharded:
            return self.sample_tokens + (self.rope_threshold or 0)
        return self.lengths.sides * (self.lengths.sample + self.new_tokens) * self.whole_rows

    @property
    def _passes_threshold(self) -> bool:
        return self.lengths.sample + self.new_tokens > (self.rope_threshold or math.inf)

    @property
    def sharded(self) -> bool:
        return self.ranks > 1 and self.config.parallel == "fsdp"

    @property
    def can_share_prompts(self) -> bool:
        """Whether a group that is split into several passes can still run its prompt once."""
        return self.packs and self.group_size > 1 and not self.sharded

    @property
    def rollout(self) -> str | None:
        """The engine that samples, if the run does."""
        return getattr(self.config, "rollout", None)

    @property
    def group_size(self) -> int:
        return getattr(self.config, "group_size", 1)

    @property
    def new_tokens(self) -> int:
        return getattr(self.config, "max_new_tokens", 0)

    @property
    def prompts(self) -> int:
        """The rows of a step that this rank takes."""
        return math.ceil(self.config.prompts_per_step / self.ranks)

    @property
    def rollout_prompts(self) -> int:
        """The most prompts in one of this rank's rollouts."""
        return max(self.prompts, math.ceil(self.held_out / self.ranks))

    @property
    def rollout_rows(self) -> int:
        """The most completions in one of them."""
        held_out = math.ceil(self.held_out / self.ranks) * getattr(self.config, "eval_samples", 1)
        return max(self.prompts * self.group_size, held_out)

    @property
    def sample_tokens(self) -> int:
        """The tokens that the longest sample runs. Its last one predicts nothing."""
        return max(self.lengths.longest + self.new_tokens - 1, 1)

    @property
    def group_tokens(self) -> int:
        return self._group(self.lengths.longest)

    @property
    def least_tokens(self) -> int:
        """The largest piece of a step that cannot be divided."""
        return self.group_tokens if self.whole_rows else self.sample_tokens

    @property
    def step_tokens(self) -> int:
        parts = getattr(self.config, "minibatches", 1)
        mean = self.lengths.mean if self.packs else self.lengths.longest
        return max(math.ceil(self.prompts * self._group(mean) / parts), self.least_tokens)

    def tokens_in_a_pass(self, budget: int) -> tuple[int, int]:
        """Return the tokens that the largest pass holds, and how many of them are trained on."""
        group, prompt, new = self.group_tokens, self.lengths.longest, self.new_tokens
        tokens = min(max(budget, self.least_tokens), self.step_tokens)
        if not new:
            if self.lengths.mean == prompt:  # Otherwise shorter rows fill the pass.
                tokens -= tokens % group
            return tokens, math.ceil(tokens * self.lengths.trained_share)
        if tokens >= group:
            groups = tokens // group if tokens < self.step_tokens else math.ceil(tokens / group)
            tokens = min(groups * group, tokens) if self.lengths.mean == prompt else tokens
            return tokens, min(groups * self.group_size * new, tokens)
        own = max(new - 1, 1) if self.packs else self.sample_tokens
        shared = prompt if self.packs else 0
        parts = math.ceil(self.group_size / max((tokens - shared) // own, 1))
        samples = math.ceil(self.group_size / parts)
        return shared + samples * own, samples * new

    def prompts_in(self, tokens: int) -> int:
        """Return how many prompts a pass of so many tokens holds."""
        return min(math.ceil(tokens / self._group(self.lengths.mean)), self.prompts)

    def chunks(self, tokens: int, size: int) -> float:
        """Return the chunks of a packed pass, if each prompt and completion begins a new one."""
        own = self.group_size * math.ceil((self.new_tokens - 1) / size) if self.new_tokens else 0
        return tokens / self.group_tokens * (math.ceil(self.lengths.longest / size) + own)

    def _group(self, prompt: float) -> int:
        copies = 1 if self.packs else self.group_size
        return max(math.ceil(copies * prompt + self.group_size * (self.new_tokens - 1)), 1)

"""The settings that language-model runs share. Each objective derives its config from these."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from rl_engine.errors import UserError
from rl_engine.llm.memory.sizes import parse_size
from rl_engine.llm.vllm.settings import check_settings, normalise_settings
from rl_engine.runs.trackers import TRACKERS
from rl_engine.settings import ChangeIsReported, MayChange, Settings

_JSON_EXAMPLES = {
    "chat_template_kwargs": '{"enable_thinking": false}',
    "processor_kwargs": '{"do_image_splitting": false}',
}


@dataclass(frozen=True, kw_only=True)
class TrainerConfig(Settings):
    """The settings of any language-model run: its data, optimiser, device and checkpoints."""

    steps: MayChange[int] = 100
    """Optimiser steps in the whole run."""
    schedule_steps: MayChange[int | None] = None
    """Steps that the learning rate's decay runs over; by default those that a run starts with."""
    seed: int = 0
    """Seeds the order of the prompts, the sampler and the global generators."""

    prompts_per_step: int = 8
    """Rows of the data in each step, or in each rollout."""
    shuffle: bool = True
    """Take the prompts in a new random order on each pass."""
    prompt_column: str | None = None
    """The column that holds the prompts, if it is not named prompt."""
    chat: bool = False
    """Give a prompt that is plain text to the chat template, as a user's message."""
    system_prompt: str | None = None
    """Opens each chat that has no system message. It makes plain text a chat, too."""
    chat_template_kwargs: str = "{}"
    """Variables for the chat template, as a JSON object. A column of this name adds a row's own."""
    processor_kwargs: str = "{}"
    """Settings of the image processor, as a JSON object, such as {"max_pixels": 200704}."""
    max_prompt_tokens: ChangeIsReported[int | None] = None
    """Longest prompt allowed; the model's context less max_new_tokens is always a limit."""
    long_prompts: MayChange[Literal["refuse", "skip"]] = "refuse"
    """What to do with a prompt over the limit. It is never cut."""

    lr: ChangeIsReported[float] = 1e-6
    """Peak learning rate of AdamW."""
    schedule: ChangeIsReported[Literal["constant", "linear", "cosine"]] = "constant"
    """Decay after the warm-up, over schedule_steps."""
    warmup_steps: int = 0
    """Steps over which the learning rate rises to its peak."""
    final_lr_fraction: ChangeIsReported[float] = 0.0
    """Share of the peak at which a decay ends."""
    optimizer: ChangeIsReported[Literal["adamw", "adamw-8bit"]] = "adamw"
    """adamw-8bit keeps AdamW's moments in one byte each, through bitsandbytes."""
    betas: tuple[float, float] = (0.9, 0.999)
    """Decay rates of AdamW's moments."""
    adam_eps: float = 1e-8
    """Added to AdamW's denominator."""
    weight_decay: float = 0.0
    """Decoupled weight decay; biases and norm scales get none."""
    max_grad_norm: float | None = 1.0
    """Clip the gradient to this norm."""
    router_aux_loss_coef: float = 0.0
    """For a mixture of experts, the weight of the routers' load-balancing loss."""
    train_vision: bool = False
    """Also train the image encoder and its projector, which are otherwise frozen."""

    lora_rank: int | None = None
    """Train a LoRA adapter of this rank, and leave the model's own weights frozen."""
    lora_alpha: float | None = None
    """The adapter's output is scaled by lora_alpha / lora_rank; by default, by 1."""
    lora_targets: tuple[str, ...] = ()
    """Names of the modules to adapt; by default every linear layer but the head."""
    quantize: Literal["none", "nf4"] = "none"
    """Hold an adapter's frozen base in 4 bits, through bitsandbytes (QLoRA)."""

    memory: ChangeIsReported[str | None] = None
    """The memory that the run may use on its device, such as 24GB; by default what is free."""
    micro_batch_tokens: ChangeIsReported[int | None] = None
    """Most tokens in one forward pass, which only bounds memory; by default from the plan."""
    packing: ChangeIsReported[bool] = True
    """Compute each prompt once for its group, with no padding, if the model allows it."""
    gradient_checkpointing: ChangeIsReported[bool] = False
    """Recompute each layer in the backward pass, even if the memory plan does not need to."""
    offload_activations: ChangeIsReported[bool] = False
    """Also keep those layers' inputs on the host, even if the memory plan does not need to."""
    device: ChangeIsReported[str] = "auto"
    """A torch device such as cpu or cuda:1; auto takes a GPU if there is one."""
    precision: ChangeIsReported[Literal["auto", "fp32", "bf16", "fp16"]] = "auto"
    """Precision of the matrix products; auto is bf16 on a GPU, or fp16 on one that lacks it."""
    parallel: ChangeIsReported[Literal["data", "fsdp"]] = "data"
    """Under torchrun: each rank has the whole model, or a shard of it and of its optimiser."""
    rank_timeout: MayChange[float] = 1800.0
    """Under torchrun, the seconds that a rank waits for the others before the job fails."""

    eval_every: MayChange[int] = 0
    """Steps between held-out evaluations; with 0, only eval data is scored, at the end."""
    eval_prompts: MayChange[int | None] = None
    """Evaluate on this many of the first held-out prompts; all by default."""
    report_to: MayChange[tuple[str, ...]] = ()
    """Also send the metrics to wandb or mlflow, as their own environment variables direct."""

    checkpoint_every: MayChange[int] = 50
    """Steps between checkpoints; with 0, only at the end and on SIGINT or SIGTERM."""
    keep_checkpoints: MayChange[int] = 2
    """How many of the newest checkpoints stay."""

    def __post_init__(self) -> None:
        for name in _JSON_EXAMPLES:
            if isinstance(given := getattr(self, name), Mapping):
                try:
                    object.__setattr__(self, name, json.dumps(dict(given)))
                except (TypeError, ValueError) as error:
                    raise UserError(f"{name} must hold JSON values: {error}") from None
        for name in ("lora_targets", "report_to"):
            if isinstance(one := getattr(self, name), str):
                object.__setattr__(self, name, (one,))
        super().__post_init__()
        self._at_least(1, "steps", "prompts_per_step", "max_prompt_tokens", "lora_rank")
        self._at_least(
            1, "micro_batch_tokens", "eval_prompts", "keep_checkpoints", "schedule_steps"
        )
        self._at_least(0, "seed", "lr", "warmup_steps", "weight_decay", "router_aux_loss_coef")
        self._at_least(0, "eval_every", "checkpoint_every")
        self._above(0, "adam_eps", "max_grad_norm", "lora_alpha", "rank_timeout")
        self._require("seed", self.seed < 2**63, "below 2**63")
        self._fraction("final_lr_fraction")
        if self.memory is not None:
            parse_size(self.memory)
        self._require("betas", all(0 <= b < 1 for b in self.betas), "at least 0 and below 1")
        for name in ("lora_alpha", "lora_targets"):
            alone = getattr(self, name) and self.lora_rank is None
            self._require(name, not alone, "unset without lora_rank")
        self._require("report_to", {*self.report_to} <= {*TRACKERS}, " or ".join(TRACKERS))
        for name, example in _JSON_EXAMPLES.items():
            try:
                is_object = isinstance(json.loads(getattr(self, name)), dict)
            except (ValueError, RecursionError):
                is_object = False
            self._require(name, is_object, f"a JSON object, such as {example}")

    @property
    def _template_variables(self) -> dict[str, Any]:
        return json.loads(self.chat_template_kwargs)

    @property
    def _processor_settings(self) -> dict[str, Any]:
        return json.loads(self.processor_kwargs)


@dataclass(frozen=True, kw_only=True)
class SupervisedConfig(TrainerConfig):
    """The settings of an objective that learns from completions that the data holds."""

    max_tokens: ChangeIsReported[int | None] = None
    """Longest row allowed; the model's context is always a limit. long_prompts applies to it."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._at_least(2, "max_tokens")


@dataclass(frozen=True, kw_only=True)
class RolloutConfig(TrainerConfig):
    """The settings of an objective that samples its own completions, and may score them."""

    group_size: int = 8
    """Completions sampled for each prompt."""
    updates_per_rollout: int = 1
    """Optimiser steps on each rollout."""
    minibatches: int = 1
    """Split each rollout into this many parts, which those steps take in turn."""

    rollout: ChangeIsReported[Literal["builtin", "vllm", "vllm-server"]] = "builtin"
    """The engine that samples completions: ours, vLLM in this process, or vLLM servers."""
    rollout_batch_size: ChangeIsReported[int | None] = None
    """Most completions that the builtin engine decodes at once; by default from the plan."""
    cache_tokens: ChangeIsReported[int | None] = None
    """Most tokens in the builtin engine's KV cache; by default what the memory leaves."""
    max_new_tokens: int = 256
    """Longest completion, with all of its turns and what tools or an environment add."""
    stop_strings: tuple[str, ...] = ()
    """A completion also ends with the token that completes one of these."""
    temperature: float = 1.0
    """Temperature of the policy, in sampling and in the loss."""
    top_k: int | None = None
    """Sample among this many likeliest tokens."""
    top_p: float = 1.0
    """Sample among the likeliest tokens that hold this much probability."""
    min_p: float = 0.0
    """Drop tokens less likely than this share of the likeliest."""

    vllm_url: MayChange[tuple[str, ...]] = ()
    """With rollout vllm-server, the address of each server, such as http://127.0.0.1:8000."""
    vllm_sync: MayChange[Literal["files", "nccl"]] = "files"
    """How weights reach the servers: as safetensors in vllm_sync_dir, or from GPU to GPU."""
    vllm_sync_dir: MayChange[str | None] = None
    """A folder that the servers see at the same path; by default, the temporary one."""
    vllm_timeout: MayChange[float] = 1200.0
    """Seconds that one request to vLLM may take."""
    vllm_retries: MayChange[int] = 5
    """Further tries when no server is left, after waits of 1, 2, 4 and up to 30 seconds."""
    vllm_memory: ChangeIsReported[float] = 0.3
    """With rollout vllm, the share of the GPU's memory that vLLM has while it samples."""
    vllm_options: ChangeIsReported[str] = "{}"
    """With rollout vllm, further keywords of vllm.LLM, as a JSON object."""
    max_logprob_gap: MayChange[float | None] = None
    """Stop if the sampler's log-probs are further from the trainer's; by default, by dtype."""
    max_staleness: int = 0
    """Let servers sample during updates, with weights up to this many optimiser steps old."""

    max_turns: int = 8
    """With tools or an environment, the most times that the model speaks in one completion."""
    tool_timeout: MayChange[float | None] = 30.0
    """Seconds that one call of a tool or an environment may take."""
    tool_concurrency: ChangeIsReported[int | None] = None
    """Run this many such calls at once, on threads; by default only async ones overlap."""
    max_tool_output: int = 2000
    """Characters of one call's output that the model is shown."""

    reward_weights: tuple[float, ...] | None = None
    """One weight for each reward function; 1 each by default."""
    reward_timeout: MayChange[float | None] = 600.0
    """Seconds that one call of a reward function may take."""
    reward_threads: MayChange[int] = 0
    """Run plain reward functions on this many threads; with 0, in order on the trainer's own."""
    overlong_tokens: int = 0
    """Over this many tokens before max_new_tokens, a penalty on length grows from 0."""
    overlong_penalty: float = 1.0
    """That penalty at max_new_tokens."""

    eval_samples: MayChange[int] = 1
    """Completions for each held-out prompt, when rewards score them."""
    eval_temperature: MayChange[float] = 0.0
    """Temperature of evaluation by rewards; 0 is greedy."""

    def __post_init__(self) -> None:
        normalise_settings(self)
        super().__post_init__()
        self._at_least(1, "group_size", "updates_per_rollout", "rollout_batch_size", "top_k")
        self._at_least(1, "max_new_tokens", "max_turns", "max_tool_output", "eval_samples")
        self._at_least(1, "tool_concurrency", "minibatches", "cache_tokens")
        self._at_least(0, "eval_temperature", "overlong_tokens", "overlong_penalty")
        self._at_least(0, "reward_threads")
        self._above(0, "temperature", "reward_timeout", "tool_timeout")
        self._fraction("min_p")
        for limit, most in (
            ("updates_per_rollout", self.updates_per_rollout),
            ("prompts_per_step times group_size", self.prompts_per_step * self.group_size),
        ):
            self._require("minibatches", self.minibatches <= most, f"at most {limit} ({most})")
        self._require("stop_strings", all(self.stop_strings), "free of empty strings")
        self._require("top_p", 0 < self.top_p <= 1, "above 0 and at most 1")
        fits = self.overlong_tokens <= self.max_new_tokens
        self._require("overlong_tokens", fits, "at most max_new_tokens")
        check_settings(self)

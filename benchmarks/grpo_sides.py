"""The same GRPO steps on our trainer and on TRL's, timed from outside. Run one side a process."""

import json
import os
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from benchmarks import measure

GROUP = 8
LR = 1e-8  # Too small to change what the model says, so the lengths stay comparable.
TRL_FEATURES: dict[str, dict[str, Any]] = {
    "continuous-batching": {
        "use_transformers_continuous_batching": True,
        # By default it fills half of the machine's memory. These pages hold every sample, and are
        # small enough for a group to share those of its prompt.
        "transformers_continuous_batching_config": {
            "page_size": 32,
            "num_blocks": 512,
            "max_batch_tokens": 512,
        },
    },
    "compile": {"torch_compile": True},
}


@dataclass(frozen=True)
class Job:
    model: str
    rows: list[dict[str, Any]]
    """`prompts` for each step, in order. The first step is the warm-up."""
    prompts: int
    max_new_tokens: int
    trl_micro_batch: int
    trl_features: tuple[str, ...]
    """Any of `TRL_FEATURES`."""
    threads: int
    settings: dict[str, Any]
    """Further fields of our own config."""
    processor: dict[str, Any] | None = None
    """Settings of the image processor, if the rows have images. Both sides freeze the encoder."""

    @property
    def steps(self) -> int:
        return len(self.rows) // self.prompts


@dataclass(frozen=True)
class Step:
    seconds: float
    prompt_tokens: int
    """The tokens of the step's prompts, each counted once."""
    completion_lengths: list[int]
    phases: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Measurement:
    steps: list[Step]
    """The time of each step but the warm-up."""
    peak_megabytes: float
    """The process's peak memory, from the first step to the end of the last."""
    saving_peak_megabytes: float | None = None
    """The same while the final checkpoint and model are written, which is not timed."""


def rank_in_group(completions: Sequence[Any], **_: Any) -> list[float | None]:
    """Differs within a group even if its completions are equal, so no work can be skipped."""
    return [i % GROUP / GROUP for i in range(len(completions))]


def rl_engine(job: Job, folder: Path) -> Measurement:
    from rl_engine.llm import GRPOConfig, GRPOTrainer

    config = GRPOConfig(
        steps=job.steps + 1,  # The last step would save the run, so it is never taken.
        prompts_per_step=job.prompts,
        group_size=GROUP,
        max_new_tokens=job.max_new_tokens,
        lr=LR,
        shuffle=False,
        device="cpu",
        checkpoint_every=0,
        **job.settings | ({} if job.processor is None else {"processor_kwargs": job.processor}),
    )
    rows = job.rows + job.rows[: job.prompts]
    trainer = GRPOTrainer(job.model, rows, [rank_in_group], config, out=folder / "run")
    running, timed = trainer.steps(), []
    measure.reset_peak_memory()
    for _ in range(job.steps):
        began = time.perf_counter()
        metrics = next(running)
        timed.append((time.perf_counter() - began, metrics))
    peak = measure.resident_megabytes("VmHWM")
    measure.reset_peak_memory()
    running.close()
    saving_peak = measure.resident_megabytes("VmHWM")

    with (folder / "run" / "samples.jsonl").open() as lines:
        samples = [json.loads(line) for line in lines]
    steps = []
    for seconds, metrics in timed[1:]:
        own = [sample for sample in samples if sample["step"] == metrics["step"]]
        groups = [own[i : i + GROUP] for i in range(0, len(own), GROUP)]
        assert all(len({sample["reward"] for sample in group}) > 1 for group in groups)
        assert metrics["grad_norm"] > 0
        phases = {
            name.removesuffix("_seconds"): value
            for name, value in metrics.items()
            if name.endswith("_seconds") and name != "step_seconds"
        }
        phases["logging"] = seconds - metrics["step_seconds"]
        prompt_tokens = sum(len(group[0]["prompt_ids"]) for group in groups)
        steps.append(Step(seconds, prompt_tokens, [len(s["completion_ids"]) for s in own], phases))
    return Measurement(steps, peak, saving_peak)


def trl(job: Job, folder: Path) -> Measurement:
    from datasets import Dataset
    from transformers import PrinterCallback, TrainerCallback, TrainerState
    from trl import GRPOConfig, GRPOTrainer

    lengths: list[int] = []
    steps: list[Step] = []

    def reward(completion_ids: list[list[int]], **_: Any) -> list[float | None]:
        lengths[:] = map(len, completion_ids)
        return rank_in_group(completion_ids)

    class Clock(TrainerCallback):
        def on_train_begin(self, *_: Any, **__: Any) -> None:
            measure.reset_peak_memory()
            self.began, self.seen = time.perf_counter(), 0

        def on_step_end(self, args: Any, state: TrainerState, control: Any, **_: Any) -> None:
            now, seen = time.perf_counter(), state.num_input_tokens_seen
            prompt_tokens = (seen - self.seen - sum(lengths)) // GROUP
            steps.append(Step(now - self.began, prompt_tokens, list(lengths)))
            self.began, self.seen = now, seen

    # With one rollout to an optimiser step and no KL, TRL makes no extra pass for old or reference
    # log-probs. Its loss, clipping and AdamW settings are by default the same as ours.
    config = GRPOConfig(
        output_dir=str(folder),
        max_steps=job.steps,
        num_generations=GROUP,
        per_device_train_batch_size=job.trl_micro_batch,
        gradient_accumulation_steps=job.prompts * GROUP // job.trl_micro_batch,
        max_completion_length=job.max_new_tokens,
        generation_kwargs={"use_cache": True},
        learning_rate=LR,
        lr_scheduler_type="constant",
        optim="adamw_torch_fused",
        beta=0.0,
        shuffle_dataset=False,
        use_cpu=True,
        bf16=False,
        model_init_kwargs={"dtype": torch.float32} if job.processor is None else None,
        activation_checkpointing=False,
        save_strategy="no",
        logging_strategy="no",
        report_to="none",
        disable_tqdm=True,
        **{key: x for name in job.trl_features for key, x in TRL_FEATURES[name].items()},
    )
    data = Dataset.from_list(job.rows)
    model, processor = (job.model, None) if job.processor is None else _multimodal(job)
    trainer: Any = GRPOTrainer(
        model, reward, config, train_dataset=data, processing_class=processor, callbacks=[Clock()]
    )
    trainer.remove_callback(PrinterCallback)
    trainer.train()
    assert trainer.model.dtype == torch.float32
    assert not trainer.model.is_activation_checkpointing
    assert trainer.state.log_history[-1]["frac_reward_zero_std"] == 0
    return Measurement(steps[1:], measure.resident_megabytes("VmHWM"))


def _multimodal(job: Job) -> tuple[Any, Any]:
    """Return the model with its encoder frozen, and the same processor as our side has."""
    from transformers import AutoModelForImageTextToText, AutoTokenizer

    from rl_engine.llm.model import multimodal, processor

    model = AutoModelForImageTextToText.from_pretrained(job.model, dtype=torch.float32)
    multimodal.freeze_encoders(model)
    tokenizer = AutoTokenizer.from_pretrained(job.model, padding_side="left")
    stored = processor.read(job.model, tokenizer, model.config.model_type)
    return model, processor.with_settings(stored, job.processor or {})


SIDES = {"rl_engine": rl_engine, "trl": trl}


def run(side: str, job: Job) -> Measurement:
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    torch.set_num_threads(job.threads)
    with tempfile.TemporaryDirectory() as folder:
        measurement = SIDES[side](job, Path(folder))
    assert torch.get_num_threads() == job.threads
    return measurement

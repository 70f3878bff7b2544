"""What a run with images needs before its model loads, and what it cannot be combined with."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

from rl_engine.errors import UserError
from rl_engine.llm.config import TrainerConfig
from rl_engine.llm.data.dataset import PromptSet
from rl_engine.llm.model import loading, multimodal, tokenizer_loading
from rl_engine.llm.model import processor as processors
from rl_engine.llm.objectives.objective import Objective
from rl_engine.llm.objectives.ppo import PPO

_log = logging.getLogger(__name__)


def check(
    objective: Objective,
    model: Any,
    sets: Sequence[PromptSet],
    workers: Any = None,
    *,
    trains: bool = True,
) -> None:
    """Settle whether the data has images, and refuse a run that could not use them.

    The first of `sets` is trained on if the run `trains`.
    """
    config = objective.config
    if any(data.doubtful_columns for data in sets):
        for data in sets if multimodal.takes_images(loading.load_config(model)) else ():
            data.look_for_images()
            if columns := data.doubtful_columns:
                _log.warning(
                    "the column %r names no image, so the model is shown none", min(columns)
                )
    unshown = sorted({column for data in sets for column in data.unshown_columns()})
    if unshown and multimodal.takes_images(loading.load_config(model)):
        _log.warning(
            "the data has images in %s, but the model is shown only those in a column named "
            "'image' or 'images'. Rename the column to show them",
            " and ".join(map(repr, unshown)),
        )
    if trains and config.train_vision and sets[0].images is None:
        raise UserError("--train-vision has no effect, since the training data has no images")
    if not (with_images := [data for data in sets if data.images]):
        if trains and config._processor_settings:
            raise UserError("--processor-kwargs has no effect, since the data has no images")
        return
    found = _first_image(data := with_images[0])
    if not multimodal.takes_images(model_config := loading.load_config(model)):
        raise UserError(
            f"{found}, but this {model_config.model_type} model takes only text. Use a "
            "vision-language model, or take the images out of the data"
        )
    refuse_other_samplers(data, config, has_workers=workers is not None)
    if trains and config.parallel == "fsdp":
        raise UserError(f"{found}, and --parallel fsdp cannot run images. Use --parallel data")
    if trains and isinstance(objective, PPO):
        critic = objective._arguments.get("critic") or objective.config.critic
        if critic not in ("shared", "copy"):
            raise UserError(
                f"{found}, which another model as the critic could not read. Use --critic shared "
                "or --critic copy"
            )


def refuse_other_samplers(data: PromptSet, config: TrainerConfig, *, has_workers: bool) -> None:
    """Refuse to sample or score data with images anywhere but in the trainer's own engine."""
    found = _first_image(data)
    if (engine := getattr(config, "rollout", "builtin")) != "builtin":
        raise UserError(
            f"{found}, and images are not sent to vLLM (--rollout {engine}). Use --rollout builtin"
        )
    if has_workers:
        raise UserError(
            f"{found}, and images are not sent to Ray's collectors or reward workers. Run "
            "without them"
        )


def load(
    tokenizer: Any,
    model: Any,
    config: TrainerConfig,
    sets: Sequence[PromptSet],
    saved: Mapping[str, Any] | None = None,
) -> tuple[Any, Any]:
    """Return the run's tokenizer, and its processor if the data has images, or else None.

    `saved` is the `config.json` of a run that has begun, which records its image processor.
    """
    if all(data.images is None for data in sets):
        return tokenizer_loading.load_tokenizer(tokenizer, model), None
    recorded = saved.get("image_processor") if saved else None
    processor = tokenizer_loading.load_processor(
        tokenizer, model, config._processor_settings, recorded
    )
    return processor.tokenizer, processor


def keep_processor(model: Any, processor: Any, given: Any) -> None:
    """Have the model saved with the run's processor, or with one `given` as its tokenizer."""
    if processor is not None or processors.is_processor(given):
        processors.attach(model, processor or given)


def _first_image(data: PromptSet) -> str:
    assert data.images is not None
    return f"{data.where(next(iter(data.images.facts)))} has an image"

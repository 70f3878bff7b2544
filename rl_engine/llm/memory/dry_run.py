"""The plan of a run that is not started, from the model's config and any data that is given."""

import logging
import os
from collections.abc import Sequence
from typing import Any, cast

from rl_engine.llm import image_runs, learner, turns
from rl_engine.llm.config import RolloutConfig, TrainerConfig
from rl_engine.llm.data.dataset import load_eval_prompts, load_prompts
from rl_engine.llm.data.demonstrations import Demonstrations
from rl_engine.llm.data.prompts import Codec, PromptStream, context_of
from rl_engine.llm.data.rows import Kind
from rl_engine.llm.evaluation import encode_held_out, load_held_out
from rl_engine.llm.memory.job import Lengths
from rl_engine.llm.memory.run_plan import RunPlan
from rl_engine.llm.model import loading, tokenizer_loading
from rl_engine.llm.objectives.objective import Objective
from rl_engine.llm.parallel.ranks import SINGLE_PROCESS
from rl_engine.llm.rewards.scoring import Rewards

_log = logging.getLogger(__name__)


def plan_only(
    objective: type[Objective],
    config: TrainerConfig,
    *,
    model: Any,
    data: Any = None,
    eval_data: Any = None,
    tokenizer: Any = None,
    rewards: Any = None,
    tools: Any = None,
    environment: Any = None,
    workers: Any = None,
    **arguments: Any,
) -> RunPlan:
    """Plan as `Trainer` would with these arguments. It reads no weights and writes nothing."""
    made, kind = objective(config, **arguments), cast(Kind, objective.data)
    made._locate_files(None)
    learner.check_optimizer(config, SINGLE_PROCESS)
    model_config = loading.load_config(model)
    rows: Sequence[Any] = ()
    held_out: Sequence[Any] = ()
    if data is not None:
        data = load_prompts(data, config, kind)
        if eval_data is not None:
            eval_data = load_held_out(eval_data, config, kind)
        else:
            eval_data = load_eval_prompts(data, config, kind)
        sets = [*filter(None, (data, eval_data))]
        image_runs.check(made, model, sets, workers)
    if data is not None and (tokenizer is not None or tokenizer_loading.has_tokenizer(model)):
        interaction = turns.load(tools, environment)
        schemas = interaction.schemas if interaction else None
        tokenizer, processor = image_runs.load(tokenizer, model, config, sets)
        encoder: Any = Codec(tokenizer, model_config, config, schemas, processor)
        if kind != "prompts":
            encoder = Demonstrations(encoder, config, pairs=kind == "preferences")
        rows = PromptStream(data, encoder, config).first_rows
        if eval_data:
            held_out = encode_held_out(eval_data, encoder, config)
    else:
        if data is not None:
            _log.warning("%s has no tokenizer, so the data's lengths are not known", model)
        new = config.max_new_tokens if isinstance(config, RolloutConfig) else 0
        context = context_of(model_config.get_text_config())
        if context and new >= context:
            _log.warning(
                "this model's context is %d tokens, so a run would refuse samples of %d",
                context,
                Lengths.of([], config).sample + new,
            )
    imagined = config.memory is not None and config.device.partition(":")[0] in ("auto", "cuda")
    return RunPlan(
        made,
        model,
        None if imagined else loading.pick_device(config.device, model),
        rows=rows,
        held_out=held_out,
        rewards=Rewards(rewards, optional=True).models,
        ranks=int(os.environ.get("WORLD_SIZE", 1)),
    )

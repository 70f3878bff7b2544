"""Score a model on held-out data."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from rl_engine.errors import UserError
from rl_engine.llm.config import LoopConfig, RolloutConfig
from rl_engine.llm.method_configs import DPOConfig, GRPOConfig, SFTConfig
from rl_engine.llm.model import loading
from rl_engine.llm.model.restore import restored_after
from rl_engine.llm.objectives.dpo import DPOObjective
from rl_engine.llm.policy import Policy
from rl_engine.llm.regimes import (
    Evaluation,
    FromExamples,
    FromRewards,
    Regime,
    held_out_rows,
    load_held_out,
)
from rl_engine.llm.rewards import TrainerState


def evaluate(
    model: Any,
    data: Any,
    rewards: Any = None,
    config: LoopConfig | None = None,
    tokenizer: Any = None,
    state: Mapping[str, Tensor] | None = None,
    step: int = 0,
    *,
    tools: Any = None,
    environment: Any = None,
) -> Evaluation:
    """Sample and score `data` as the `eval_` settings of `config` say.

    With an `SFTConfig` or a `DPOConfig` it measures the data's own completions, and takes no
    rewards. `state` holds weights to load first, such as a checkpoint's `state["model"]`, and
    `step` is what rewards see as `trainer_state.global_step`. The rest is as for `GRPOTrainer`,
    but a loaded model is left as it was, with its own weights.
    """
    given = {"rewards": rewards, "tools": tools, "environment": environment}
    return evaluate_saved(model, data, config or GRPOConfig(), tokenizer, state, step, **given)


def evaluate_saved(
    model: Any,
    data: Any,
    config: LoopConfig,
    tokenizer: Any,
    state: Mapping[str, Tensor] | None,
    step: int,
    *,
    rewards: Any = None,
    tools: Any = None,
    environment: Any = None,
    dpo_state: Mapping[str, Any] | None = None,
) -> Evaluation:
    """`evaluate`, which can also take what a checkpoint holds of DPO's objective: the reference."""
    regime: Regime
    if isinstance(config, RolloutConfig):
        regime = FromRewards(config, rewards, tools, environment)
    elif isinstance(config, SFTConfig | DPOConfig) and not (rewards or tools or environment):
        regime = FromExamples(config)
    else:
        raise UserError(
            "config must be a GRPOConfig or a PPOConfig, or with no rewards, tools or environment "
            f"an SFTConfig or a DPOConfig; got {type(config).__name__}"
        )
    data = load_held_out(data, config, regime.kind)
    regime.check(data)
    model_config = loading.load_config(model)
    encoder = regime.encoder(loading.load_tokenizer(tokenizer, model), model_config)
    rows = held_out_rows(data, encoder, config)

    # An adapter is added only to take the weights of one.
    adapted = None if state is None else config
    with restored_after(model, copy_weights=state is not None):
        device = loading.pick_device(config.device, model)
        model = loading.load_model(model, device, adapted, state)
        if state is not None:
            loading.load_weights(model, state)
        policy, objective = Policy(model, config), None
        regime.attach(policy)
        names = dict(model.named_parameters()).keys()
        # An adapter that had a name of its own has lost it, so its reference would match no weight.
        if isinstance(config, DPOConfig) and dpo_state and dpo_state["reference"].keys() <= names:
            objective = DPOObjective(policy, config)
            objective.load_state_dict(dpo_state)
        return regime.evaluate(rows, TrainerState(step, config.steps), objective)

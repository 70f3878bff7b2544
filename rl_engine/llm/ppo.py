"""Proximal policy optimisation of a Hugging Face causal language model, with a critic."""

import dataclasses
import os
from typing import Any

from rl_engine.errors import as_path
from rl_engine.llm.custom import make_hooks
from rl_engine.llm.learner import MakeOptimizer
from rl_engine.llm.method_configs import PPOConfig
from rl_engine.llm.objectives.critic import Critic, check_source, kept_source, located
from rl_engine.llm.objectives.ppo import PPOObjective
from rl_engine.llm.policy import Policy
from rl_engine.llm.regimes import FromRewards
from rl_engine.llm.trainer import Trainer, checked_config
from rl_engine.llm.workers import Workers


class PPOTrainer(Trainer):
    """Learns a value for each token's place, so rewards may be per token or per turn.

    The arguments are those of `GRPOTrainer`, but for these:

    Args:
        critic: replaces `config.critic`. It may also be a loaded causal language model, which is
            then trained in place, or a reward model with one output, which is copied.
        advantage_fn: maps the rewards `[prompts, group_size]` to advantages that replace GAE's.
            The critic still learns the returns.
        loss_fn: replaces the policy's loss; the critic's is added to it.
    """

    def __init__(
        self,
        model: Any,
        data: Any,
        rewards: Any = None,
        config: PPOConfig | None = None,
        *,
        out: str | os.PathLike[str],
        tokenizer: Any = None,
        eval_data: Any = None,
        tools: Any = None,
        environment: Any = None,
        critic: Any = None,
        advantage_fn: Any = None,
        loss_fn: Any = None,
        workers: Workers | None = None,
        resume: bool = False,
    ) -> None:
        settings = checked_config(config, PPOConfig)
        run = as_path(out, "out").expanduser()
        kept = kept_source(run) if resume else None
        if critic is None or isinstance(critic, str | os.PathLike):
            named, critic = located(critic or settings.critic, may_be_gone=bool(kept)), None
            settings = dataclasses.replace(settings, critic=named)
        hooks = make_hooks(advantage_fn, loss_fn, sequence_mean=False)

        def add_critic(policy: Policy) -> None:
            self._critic = Critic(policy, settings, critic, resumed=run if resume else None)

        def make_objective(policy: Policy, make_optimizer: MakeOptimizer) -> PPOObjective:
            return PPOObjective(policy, settings, self._critic, make_optimizer, *hooks)

        super().__init__(
            model,
            data,
            lambda: FromRewards(settings, rewards, tools, environment, workers),
            out=out,
            tokenizer=tokenizer,
            eval_data=eval_data,
            resume=resume,
            algorithm="llm-ppo",
            make_objective=make_objective,
            before_sharding=add_critic,
            custom={"advantage_fn": advantage_fn, "loss_fn": loss_fn, "critic": critic},
            check_tokenizer=lambda own: check_source(critic or kept or settings.critic, own),
            keep_critic_base=lambda folder: self._critic.keep_base(self.tokenizer, folder),
        )

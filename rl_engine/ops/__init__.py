"""The hot paths of reinforcement learning, each on the fastest back end that can run the call."""

from rl_engine.ops import trials  # noqa: F401 (gives the self-check its inputs)
from rl_engine.ops.actions import SampledActions, action_logprob_entropy, sample_actions
from rl_engine.ops.actions.layout import ActionLayout
from rl_engine.ops.actor_critic import actor_critic_loss, value_loss
from rl_engine.ops.adam import adam_step
from rl_engine.ops.adam.reference import AdamState
from rl_engine.ops.advantages import group_advantages
from rl_engine.ops.causal_conv import causal_conv, causal_conv_step
from rl_engine.ops.delta_rule import gated_delta_rule, gated_linear_attention
from rl_engine.ops.delta_step import gated_delta_step, gated_linear_attention_step
from rl_engine.ops.gated import gated_activation
from rl_engine.ops.grouped import grouped_linear
from rl_engine.ops.linear import linear_logprob_entropy, linear_policy_loss
from rl_engine.ops.logprob import LogprobEntropy, logprob_entropy
from rl_engine.ops.losses import PolicyLoss, policy_loss
from rl_engine.ops.norm import NormedSum, add_rms_norm, rms_norm
from rl_engine.ops.perceptron import mlp
from rl_engine.ops.recurrent import OutputStates
from rl_engine.ops.rotary import QueriesKeys, rotary_embedding, rotary_embedding_to_cache
from rl_engine.ops.sampling import Sampled, sample
from rl_engine.ops.scans import AdvantagesReturns, gae, vtrace
from rl_engine.ops.tree_attention import attention, decode_attention

__all__ = [
    "ActionLayout",
    "AdamState",
    "AdvantagesReturns",
    "LogprobEntropy",
    "NormedSum",
    "OutputStates",
    "PolicyLoss",
    "QueriesKeys",
    "Sampled",
    "SampledActions",
    "action_logprob_entropy",
    "actor_critic_loss",
    "adam_step",
    "add_rms_norm",
    "attention",
    "causal_conv",
    "causal_conv_step",
    "decode_attention",
    "gae",
    "gated_activation",
    "gated_delta_rule",
    "gated_delta_step",
    "gated_linear_attention",
    "gated_linear_attention_step",
    "group_advantages",
    "grouped_linear",
    "linear_logprob_entropy",
    "linear_policy_loss",
    "logprob_entropy",
    "mlp",
    "policy_loss",
    "rms_norm",
    "rotary_embedding",
    "rotary_embedding_to_cache",
    "sample",
    "sample_actions",
    "value_loss",
    "vtrace",
]

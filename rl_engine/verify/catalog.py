"""The table of every op, by the op's name."""

from rl_engine.verify import (
    actions,
    actor_critic,
    adam,
    advantages,
    attention,
    causal_conv,
    decoding,
    delta_rule,
    delta_step,
    gated,
    grouped,
    linear,
    logprobs,
    losses,
    norm,
    perceptron,
    rotary,
    sampling,
    scans,
)
from rl_engine.verify.table import Case

TABLES = {
    table.op: table
    for table in (
        logprobs.LOGPROB_ENTROPY,
        linear.LINEAR_LOGPROB_ENTROPY,
        sampling.SAMPLE,
        scans.GAE,
        scans.VTRACE,
        advantages.GROUP_ADVANTAGES,
        losses.POLICY_LOSS,
        linear.LINEAR_POLICY_LOSS,
        attention.ATTENTION,
        decoding.DECODE_ATTENTION,
        norm.RMS_NORM,
        norm.ADD_RMS_NORM,
        rotary.ROTARY_EMBEDDING,
        rotary.ROTARY_EMBEDDING_TO_CACHE,
        gated.GATED_ACTIVATION,
        delta_rule.GATED_DELTA_RULE,
        delta_rule.GATED_LINEAR_ATTENTION,
        causal_conv.CAUSAL_CONV,
        delta_step.GATED_DELTA_STEP,
        delta_step.GATED_LINEAR_ATTENTION_STEP,
        causal_conv.CAUSAL_CONV_STEP,
        grouped.GROUPED_LINEAR,
        perceptron.MLP,
        actions.SAMPLE_ACTIONS,
        actions.ACTION_LOGPROB_ENTROPY,
        actor_critic.ACTOR_CRITIC_LOSS,
        actor_critic.VALUE_LOSS,
        adam.ADAM_STEP,
    )
}


def cases(op: str | None = None) -> list[Case]:
    """The cases of one op, or of all. Only the "torch" back end takes those marked `torch_only`."""
    if op is None:
        return [case for table in TABLES.values() for case in table.cases]
    if op not in TABLES:
        raise ValueError(f"op must be one of {', '.join(TABLES)}; got {op!r}")
    return list(TABLES[op].cases)


def kernel_cases(device_type: str) -> list[Case]:
    """The cases that a kernel takes on "cpu" or on "cuda"."""
    return [c for c in cases() if device_type in TABLES[c.op].kernels_on and not c.torch_only]

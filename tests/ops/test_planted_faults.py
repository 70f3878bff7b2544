"""`verify.check` can fail: each op is swapped for one with a fault, and the fault is named."""

import math

import pytest
import torch

from rl_engine import ops, verify

CASES = {str(case): case for case in verify.cases()}


def changing(**changes):
    """A fault that alters arguments, each by a function of its value."""
    return lambda op, inputs: op(**inputs | {k: f(inputs.get(k)) for k, f in changes.items()})


def editing(name, edit):
    """A fault that alters one output."""

    def fault(op, inputs):
        result = op(**inputs)
        return result._replace(**{name: edit(getattr(result, name))})

    return fault


def with_gradient(edit):
    """The same values, with an altered gradient."""

    def wrap(tensor):
        tensor = tensor.clone()
        tensor.register_hook(edit)
        return tensor

    return wrap


def overwriting(op, inputs):
    result = op(**inputs | {"rewards": inputs["rewards"].clone()})
    inputs["rewards"][0, 0] += 1
    return result


def writing_between_rows(op, inputs):
    inputs["rewards"].as_strided([1], [1], inputs["rewards"].shape[1]).zero_()
    return op(**inputs)


def writing_a_bias(op, inputs):
    result = op(**inputs | {"biases": [b.clone() for b in inputs["biases"]]})
    inputs["biases"][1].detach().zero_()
    return result


def truncate_to_bf16(grad):
    return (grad.view(torch.int32) & ~0xFFFF).view(torch.float32)


FAULTS = [
    ("logprob_entropy-temperature-bfloat16", changing(temperature=lambda t: t * 1.001), "logprobs"),
    ("logprob_entropy-real_vocab-float32", editing("entropy", lambda h: h + 1e-3), "entropy"),
    ("logprob_entropy-defaults-float64", editing("entropy", lambda h: h + 1e-8), "entropy"),
    (
        "logprob_entropy-defaults-float16",
        editing("logprobs", torch.Tensor.half),
        "is torch.float16",
    ),
    ("logprob_entropy-defaults-float32", editing("entropy", torch.Tensor.detach), "requires_grad"),
    ("logprob_entropy-defaults-float32", editing("entropy", lambda h: h[:1]), "entropy"),
    ("logprob_entropy-defaults-float32", editing("entropy", lambda h: h * math.nan), "entropy"),
    ("logprob_entropy-every_option-float32", editing("logprobs", lambda x: x + 1e-9), "logprobs"),
    (
        "logprob_entropy-defaults-float32",
        editing("logprobs", with_gradient(lambda g: g.mean().expand_as(g))),
        "logits.grad",
    ),
    (
        "logprob_entropy-temperature-bfloat16",
        changing(logits=lambda x: with_gradient(truncate_to_bf16)(x.float())),
        "logits.grad",
    ),
    (
        "linear_logprob_entropy-fp32_head-bfloat16",
        changing(weight=lambda w: w.bfloat16()),
        "logprobs",
    ),
    (
        "linear_policy_loss-many_rows-float32",
        changing(bias=with_gradient(lambda g: g * 1.001)),
        "bias.grad",
    ),
    ("policy_loss-k3_importance-float32", changing(kl_importance=lambda _: False), "stats.kl"),
    ("policy_loss-dual_clip-bfloat16", changing(dual_clip=lambda _: None), "logprobs.grad"),
    ("policy_loss-lopsided_clip-float16", changing(clip_high=lambda _: 0.2), "clip_fraction"),
    ("policy_loss-token_mask-float32", changing(correction=lambda _: "token_truncate"), "loss"),
    ("policy_loss-defaults-float32", editing("stats", lambda _: {}), "stats.kl is missing"),
    ("gae-truncated_bt-float32", changing(truncated=lambda _: None), "advantages"),
    ("gae-plain_bt-float32", overwriting, "rewards was overwritten"),
    ("gae-sliced_bt-float32", writing_between_rows, "rewards was overwritten"),
    ("vtrace-rho_above_c-bfloat16", changing(c_clip=lambda _: 1.0), "returns"),
    ("group_advantages-mean_batch-float32", changing(eps=lambda _: 0.101), "out"),
    ("sample-top_k_frequencies-float32", changing(top_k=lambda k: k + 1), "support"),
    ("sample-top_k_frequencies-float32", changing(top_k=lambda k: k - 1), "frequencies"),
    ("sample-cold_frequencies-float32", changing(temperature=lambda t: t * t), "frequencies"),
    ("sample-top_p_wide-float32", changing(top_p=lambda p: p + 0.01), "inverse CDF"),
    ("sample-cold-float32", editing("logprobs", lambda x: x * 0.999), "logprobs"),
    ("sample-cold-float32", editing("tokens", lambda x: x + 67), "out of range"),
    ("attention-defaults-bfloat16", changing(parents=lambda p: p.clamp(max=0)), "out"),
    ("attention-long_window_193-float32", changing(window=lambda w: w + 1), "out"),
    ("attention-every_option-float16", changing(softcap=lambda c: c * 1.002), "out"),
    ("attention-large_scores-float32", changing(scale=lambda _: 1.0001 * 19**-0.5), "out"),
    ("attention-defaults-bfloat16", lambda op, inputs: op(**inputs).float(), "is torch.float32"),
    ("attention-long-float32", changing(k=with_gradient(lambda g: g * 1.0002)), "k.grad"),
    ("attention-long-bfloat16", changing(q=with_gradient(lambda g: g * 1.02)), "q.grad"),
    ("decode_attention-long_window_200-float32", changing(window=lambda w: w - 1), "out"),
    ("decode_attention-defaults-float32", changing(spans=lambda s: s + 1), "out"),
    ("decode_attention-all_blind-float32", lambda op, inputs: op(**inputs) + 1e-9, "out"),
    ("rms_norm-near_eps-float32", changing(eps=lambda _: 1.01e-6), "out"),
    ("rms_norm-to_float32-bfloat16", changing(dtype=lambda _: None), "is torch.bfloat16"),
    ("add_rms_norm-autocast-bfloat16", changing(residual=lambda x: x.bfloat16().float()), "sum"),
    (
        "add_rms_norm-autocast-bfloat16",
        changing(residual=with_gradient(lambda g: g.bfloat16().float())),
        "residual.grad",
    ),
    ("rotary_embedding-defaults-float32", changing(sin=lambda x: x[:, :32].repeat(1, 2)), "k"),
    ("rotary_embedding-fp32_tables-bfloat16", changing(cos=lambda x: x.bfloat16().float()), "q"),
    (
        "rotary_embedding_to_cache-slots_out_of_range-float32",
        changing(slots=lambda slots: slots % 19),
        "has wrong bits",
    ),
    ("rotary_embedding_to_cache-padding-float32", changing(k=lambda k: k + 1e-3), "keys"),
    ("rotary_embedding_to_cache-padding-float32", changing(values=torch.clone), "values"),
    ("gated_activation-gelu-float32", changing(activation=lambda _: "gelu_tanh"), "out"),
    ("mlp-elu-float32", changing(activation=lambda _: "relu"), "out"),
    ("mlp-defaults-bfloat16", changing(x=lambda x: x * 1.1), "out"),
    (
        "mlp-defaults-float32",
        changing(biases=lambda b: [*b[:2], with_gradient(lambda g: g * 1.001)(b[2])]),
        "biases[2].grad",
    ),
    ("mlp-defaults-float32", writing_a_bias, "biases[1] was overwritten"),
    ("sample_actions-rows_259-float32", changing(outputs=lambda x: x * 1.1), "choices"),
    ("sample_actions-bits_allowed-float32", changing(allowed=lambda _: None), "forbidden"),
    ("sample_actions-bits_deterministic-float32", changing(deterministic=lambda _: 0), "choices"),
    ("sample_actions-reals-float32", changing(log_std=lambda x: x + 0.001), "draws"),
    ("sample_actions-squashed-float32", editing("controls", lambda x: x + 0.001), "controls"),
    ("sample_actions-choice-float32", editing("logprobs", lambda x: x * 1.001), "logprobs"),
    ("action_logprob_entropy-bits-float32", editing("entropy", lambda h: h + 1e-3), "entropy"),
    ("actor_critic_loss-dual_clip-float32", changing(dual_clip=lambda _: None), "clip_fraction"),
    ("actor_critic_loss-value_clip-float32", changing(value_clip=lambda _: None), "values.grad"),
    ("actor_critic_loss-kl_coef-float32", changing(kl_coef=lambda c: c * 1.01), "log_std.grad"),
    ("value_loss-every_option-float16", changing(clip=lambda c: c * 1.01), "out"),
    ("adam_step-every_option-float32", changing(weight_decay=lambda x: x * 1.01), "parameters[0]"),
    ("adam_step-max_norm-float32", changing(max_norm=lambda x: x * 1.01), "states[1].exp_avg"),
    ("adam_step-defaults-bfloat16", changing(lr=lambda x: x * 1.2), "parameters"),
    ("adam_step-defaults-float32", lambda op, inputs: op(**inputs) * 1.001, "norm"),
    (
        "adam_step-gradient_of_nan-float32",
        changing(gradients=lambda gradients: [g.nan_to_num() for g in gradients]),
        "states[0].step",
    ),
]


@pytest.mark.parametrize(("name", "fault", "symptom"), FAULTS, ids=[row[0] for row in FAULTS])
def test_a_planted_fault_is_caught(name, fault, symptom, monkeypatch):
    case = CASES[name]
    op = getattr(ops, case.op)
    monkeypatch.setattr(ops, case.op, lambda **inputs: fault(op, inputs))
    result = verify.check(case, "torch")
    assert not result.passed
    assert any(symptom in what for what, error in result.errors.items() if error > 1), str(result)


def test_check_reports_the_back_end_that_ran_rather_than_the_one_asked_for():
    assert verify.check(CASES["group_advantages-defaults-float32"], "native").ran == {"torch"}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_check_covers_gradients_whatever_the_callers_mode(mode):
    with mode():
        result = verify.check(CASES["logprob_entropy-temperature-float32"], "torch")
    assert result.passed
    assert "logits.grad" in result.errors


def test_check_leaves_the_global_generator_alone():
    state = torch.get_rng_state()
    verify.check(CASES["sample-cold-float32"], "torch")
    assert torch.equal(torch.get_rng_state(), state)


def test_an_unknown_op_is_refused():
    with pytest.raises(ValueError, match=r"gae.*'gea'"):
        verify.cases("gea")

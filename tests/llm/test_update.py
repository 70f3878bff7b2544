"""The trainer's losses and gradients against GRPO written out in plain transformers."""

import copy

import peft
import pytest
import torch

from rl_engine import ops
from rl_engine.nn import Optimizer
from rl_engine.runs import curves
from tests.llm import naive, tiny

# Many stop ids give completions of uneven lengths.
STOPS = {"eos_token_id": list(range(2, 10))}


@pytest.fixture
def updates(monkeypatch):
    """The weights and the gradients that each optimiser step was given."""
    seen, step = [], Optimizer.step

    def spy(self):
        parameters = self._parameters.items()
        weights = {name: p.detach().clone() for name, p in parameters}
        seen.append((weights, {name: p.grad.clone() for name, p in parameters}))
        return step(self)

    monkeypatch.setattr(Optimizer, "step", spy)
    return seen


def with_weights(model, weights):
    model = copy.deepcopy(model)
    model.load_state_dict(weights, strict=False)
    return model


def naive_loss(model, old_model, reference, rows, config, part=slice(None)):
    rewards = torch.tensor([row["reward"] for row in rows]).double().view(-1, config.group_size)
    advantages = (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-6)
    terms = []
    for row, advantage in zip(rows[part], advantages.flatten()[part], strict=True):
        sequence = row["prompt_ids"], row["completion_ids"], config.temperature
        logprobs, entropy = naive.logprobs(model, *sequence)
        with torch.no_grad():
            old, ref = (naive.logprobs(m, *sequence)[0] for m in (old_model, reference))
        ratio = (logprobs - old).exp()
        if config.objective == "gspo":
            ratio = (logprobs - old).mean().exp().expand_as(old)
        clipped = ratio.clamp(1 - config.clip_low, 1 + config.clip_high)
        term = -torch.minimum(ratio * advantage, clipped * advantage)
        if config.objective == "cispo":
            term = -clipped.detach() * advantage * logprobs
        if config.correction == "token_truncate":
            gap = old - torch.tensor(row["logprobs"])
            term = term * gap.exp().clamp(*config.correction_bounds)
        kl = (ref - logprobs).exp() + (logprobs - ref) - 1
        terms.append(term + config.kl_coef * kl - config.entropy_coef * entropy)
    if config.reduction == "sequence_mean":
        return torch.stack([term.mean() for term in terms]).mean()
    if config.reduction == "constant":
        return torch.cat(terms).sum() / (len(terms) * config.max_new_tokens)
    return torch.cat(terms).mean()


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {}),
        ("llama", {"micro_batch_tokens": 1, "kl_coef": 0.3, "entropy_coef": 0.05}),
        ("qwen2", {"micro_batch_tokens": 60, "kl_coef": 0.3, "reduction": "sequence_mean"}),
        ("gemma2", {"micro_batch_tokens": 60, "objective": "gspo", "clip_low": 0.02}),
        ("gpt2", {"reduction": "constant", "objective": "cispo", "gradient_checkpointing": True}),
        ("cohere", {"correction": "token_truncate", "correction_bounds": (0.0, 0.6)}),
        ("mistral", {"micro_batch_tokens": 30, "gradient_checkpointing": True, "kl_coef": 0.3}),
        ("llama", {"micro_batch_tokens": 60, "kl_coef": 0.3, "packing": False}),
        ("lora", {"micro_batch_tokens": 60, "kl_coef": 0.3}),
    ],
)
def test_every_update_matches_a_naive_implementation(family, settings, updates, tmp_path):
    if family == "lora":  # an adapter that is already trained, so the reference must include it
        torch.manual_seed(0)
        lora = peft.LoraConfig(r=2, target_modules=["v_proj", "lm_head"], init_lora_weights=False)
        model = peft.get_peft_model(tiny.model(**STOPS), lora)
    else:
        model = tiny.model(family, **STOPS)
    start = copy.deepcopy(model).eval()
    trainer = tiny.trainer(tmp_path, model, steps=4, updates_per_rollout=2, **settings)
    metrics = list(trainer.steps())
    samples = naive.read_lines(tmp_path / "samples.jsonl")
    assert len({len(row["completion_ids"]) for row in samples}) > 1

    for i, (weights, gradients) in enumerate(updates):
        first = i - i % 2
        rows = [row for row in samples if row["step"] == first + 1]
        current, old = with_weights(start, weights), with_weights(start, updates[first][0])
        loss = naive_loss(current, old, start, rows, trainer.config)
        loss.backward()
        expected = naive.gradients(current)
        naive.assert_same_gradients(gradients, expected)
        norm = torch.cat([g.flatten() for g in expected.values()]).norm()
        assert metrics[i]["loss"] == pytest.approx(loss.item(), abs=1e-5)
        assert metrics[i]["grad_norm"] == pytest.approx(norm.item(), rel=1e-4)
        assert metrics[i]["logprob_gap"] < 1e-5
    assert [line["approx_kl"] > 0 for line in metrics] == [False, True, False, True]


def flat_first_group(completion_ids):
    return [0.35] * 3 + tiny.spread(completion_ids)[3:]


def flat_second_group(completion_ids):
    rewards = tiny.spread(completion_ids)
    return rewards[:3] + [0.35] * 3 + rewards[6:]


@pytest.mark.parametrize(
    ("bounds", "turns", "settings"),
    [
        ([0, 3, 6], [0, 1, 0, 1], {"kl_coef": 0.3, "micro_batch_tokens": 30}),
        (
            [0, 1, 3, 4, 6],
            [0, 1, 2, 3],
            {"objective": "gspo", "reduction": "sequence_mean", "kl_coef": 0.3},
        ),
        ([0, 2, 4, 6], [0, 1, 2, 0], {"reduction": "constant", "packing": False, "seed": 1}),
        ([0, 3, 6], [0, 1], {"correction": "token_truncate", "correction_bounds": (0.0, 0.6)}),
        ([0, 4, 9], [0, 1], {"prompts_per_step": 3, "rewards": [flat_second_group]}),
    ],
)
def test_minibatches_take_turns_against_the_weights_that_sampled(
    bounds, turns, settings, updates, tmp_path
):
    model, each = tiny.model(**STOPS), len(turns)
    start = copy.deepcopy(model).eval()
    sizes = {"steps": 2 * each, "updates_per_rollout": each, "minibatches": len(bounds) - 1}
    trainer = tiny.trainer(tmp_path, model, **sizes, **settings)
    metrics = list(trainer.steps())
    samples = naive.read_lines(tmp_path / "samples.jsonl")

    for i, (weights, gradients) in enumerate(updates):
        first, turn = i - i % each, turns[i % each]
        rows = [row for row in samples if row["step"] == first + 1]
        current, old = with_weights(start, weights), with_weights(start, updates[first][0])
        part = slice(bounds[turn], bounds[turn + 1])
        loss = naive_loss(current, old, start, rows, trainer.config, part)
        loss.backward()
        naive.assert_same_gradients(gradients, naive.gradients(current))
        assert metrics[i]["loss"] == pytest.approx(loss.item(), abs=1e-5)
        assert metrics[i]["logprob_gap"] < 1e-5
        assert (metrics[i]["approx_kl"] > 0) == (i != first)


def test_in_bf16_rounding_does_not_move_a_later_minibatchs_ratio(tmp_path):
    settings = {"precision": "bf16", "lr": 0.0, "objective": "gspo", "micro_batch_tokens": 40}
    settings |= {"steps": 3, "updates_per_rollout": 3, "minibatches": 3, "prompts_per_step": 4}
    trainer = tiny.trainer(tmp_path, tiny.model(**STOPS), clip_low=3e-4, clip_high=4e-4, **settings)
    for metrics in trainer.steps():
        assert metrics["logprob_gap"] > 1e-5
        assert metrics["clip_fraction"] == 0
        assert metrics["approx_kl"] < 1e-10


@pytest.mark.parametrize(
    ("settings", "skips"),
    [
        ({}, True),
        ({"reduction": "sequence_mean", "packing": False}, True),
        ({"kl_coef": 0.3}, False),
        ({"entropy_coef": 0.05}, False),
        (
            {
                "loss_fn": lambda logprobs, advantages: (
                    -(logprobs - logprobs.detach()).exp() * advantages
                )
            },
            False,
        ),
    ],
)
def test_a_group_of_equal_rewards_is_skipped_but_counted(settings, skips, updates, tmp_path):
    model = tiny.model(**STOPS)
    start = copy.deepcopy(model)
    trainer = tiny.trainer(tmp_path, model, rewards=[flat_first_group], steps=1, **settings)
    shapes = tiny.watch_shapes(model)
    (metrics,) = trainer.steps()
    rows = naive.read_lines(tmp_path / "samples.jsonl")
    naive_loss(start, start, start, rows, trainer.config).backward()
    naive.assert_same_gradients(updates[0][1], naive.gradients(start))
    assert metrics["logprob_gap"] < 1e-5

    run = rows[3:] if skips else rows
    sequences = [(*s["prompt_ids"], *s["completion_ids"]) for s in run]
    tokens = len({ids[:n] for ids in sequences for n in range(1, len(ids))})
    assert shapes[-1] == (1, tokens) if trainer.config.packing else shapes[-1][0] == len(run)


def test_a_step_with_nothing_to_learn_is_an_adamw_step_with_zero_gradients(tmp_path, capsys):
    def only_once(completion_ids, trainer_state):
        return [r * (trainer_state.global_step == 1) for r in tiny.spread(completion_ids)]

    settings = {"rewards": [only_once], "steps": 3, "weight_decay": 0.1, "adam_eps": 1e-3}
    skipping = tiny.trainer(tmp_path / "a", **settings)
    skipping.train()
    running = tiny.trainer(tmp_path / "b", loss_fn=per_token, **settings)
    running.train()
    torch.testing.assert_close(skipping.model.state_dict(), running.model.state_dict())

    lines = naive.read_lines(tmp_path / "a/metrics.jsonl")
    assert all(line["logprob_gap"] < 1e-5 < line["entropy"] for line in lines)
    assert (lines[2]["loss"], lines[2]["grad_norm"]) == (0, 0)
    assert "step 3/3" in capsys.readouterr().out
    assert curves.plot(tmp_path / "a", metrics=["logprob_gap"]).exists()


def per_token(logprobs, old_logprobs, advantages):
    return -(logprobs - old_logprobs).exp() * advantages


def with_entropy(logprobs, old_logprobs, advantages, entropy, **_):
    terms = per_token(logprobs, old_logprobs, advantages) - 0.1 * entropy
    return terms, {"spread": advantages.abs().mean()}


def mean(logprobs, old_logprobs, advantages):
    return per_token(logprobs, old_logprobs, advantages).mean()


def normalised(logprobs, old_logprobs, advantages, ref_logprobs, normalizer):
    options = {"ref_logprobs": ref_logprobs, "kl_coef": 0.3, "normalizer": normalizer}
    return ops.policy_loss(logprobs, old_logprobs, advantages, clip_low=1, clip_high=99, **options)


@pytest.mark.parametrize(
    ("loss_fn", "settings"),
    [
        (per_token, {"reduction": "sequence_mean"}),
        (with_entropy, {"entropy_coef": 0.1}),
        (mean, {"reduction": "constant"}),
        (normalised, {"kl_coef": 0.3}),
    ],
)
def test_a_custom_loss_in_micro_batches_equals_the_built_in_one(
    loss_fn, settings, updates, tmp_path
):
    settings = {"updates_per_rollout": 2, "clip_low": 1.0, "clip_high": 99.0, **settings}
    settings["adam_eps"] = 1e-3  # or Adam would magnify the rounding in near-zero gradients
    whole = list(tiny.trainer(tmp_path / "a", tiny.model(**STOPS), **settings).steps())
    split = tiny.trainer(
        tmp_path / "b", tiny.model(**STOPS), loss_fn=loss_fn, micro_batch_tokens=45, **settings
    )
    for i, metrics in enumerate(split.steps()):
        assert metrics["loss"] == pytest.approx(whole[i]["loss"], abs=1e-5)
        assert ("spread" in metrics) == (loss_fn is with_entropy)
        naive.assert_same_gradients(updates[2 + i][1], updates[i][1])


def test_a_custom_advantage_gets_the_rewards_by_group(tmp_path):
    seen = []

    def constant(rewards):
        seen.append(rewards)
        return torch.full_like(rewards, 0.35)

    (metrics,) = tiny.trainer(tmp_path, steps=1, advantage_fn=constant).steps()
    rewards = [row["reward"] for row in naive.read_lines(tmp_path / "samples.jsonl")]
    torch.testing.assert_close(seen, [torch.tensor(rewards).view(2, 3)])
    assert metrics["loss"] == pytest.approx(-0.35)


def test_sampler_and_trainer_agree_under_filters_and_dropout(tmp_path):
    model = tiny.model("gpt2", resid_pdrop=0.5, attn_pdrop=0.5)
    model.gradient_checkpointing_enable()
    settings = {"temperature": 0.5, "top_p": 0.75, "lr": 0.0, "kl_coef": 0.1}
    for metrics in tiny.trainer(
        tmp_path, model, steps=3, updates_per_rollout=2, **settings
    ).steps():
        assert metrics["logprob_gap"] < 1e-5
        assert metrics["clip_fraction"] == 0
        assert metrics["kl"] == pytest.approx(0, abs=1e-6)
        assert metrics["approx_kl"] == pytest.approx(0, abs=1e-6)
        assert metrics["grad_norm"] > 0
        model.train()


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_small_updates_to_a_bf16_model_survive(precision, tmp_path):
    folder = tiny.save(tmp_path / "start")
    start = tiny.model().bfloat16()
    start.save_pretrained(folder)
    trainer = tiny.trainer(tmp_path / "run", folder, steps=1, lr=1e-6, precision=precision)
    (metrics,) = trainer.steps()
    moved = trainer.model.lm_head.weight.detach() - start.lm_head.weight.detach().float()
    assert float(moved.abs().median()) == pytest.approx(1e-6, rel=0.05)
    assert (
        1e-4 < metrics["logprob_gap"] < 0.1
        if precision == "bf16"
        else metrics["logprob_gap"] < 1e-5
    )

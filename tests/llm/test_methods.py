"""Every method learns and resumes exactly; and the settings that set GRPO's presets apart."""

import math
import statistics

import pytest
import torch

from rl_engine import llm
from rl_engine.errors import UserError
from rl_engine.llm.objectives.dpo import pair_losses
from rl_engine.llm.objectives.grpo import PRESETS
from tests.llm import methods, naive, tiny

DIGITS = set(tiny.tokenizer().convert_tokens_to_ids(list("0123456789")))


def digits(completion_ids):
    return [sum(token in DIGITS for token in ids) / 4 for ids in completion_ids]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "options"),
    [*[(name, {}) for name in PRESETS], ("ppo", {}), ("ppo", {"critic": "copy", "kl_target": 3.0})],
)
def test_learning_from_rewards(method, options, tmp_path):
    options = {"steps": 60, "prompts_per_step": 3, "group_size": 6, "max_new_tokens": 4, **options}
    rewards = []
    for metrics in methods.trainer(method, tmp_path, rewards=[digits], lr=1e-2, **options).steps():
        if (rewards := [*rewards, metrics["reward"]])[-1] > 0.8:
            break
    assert rewards[0] < 0.4
    assert rewards[-1] > 0.8


@pytest.mark.slow
def test_sft_learns_what_to_say_and_when_to_stop(tmp_path):
    options = {"steps": 40, "lr": 1e-2, "prompts_per_step": 5, "eval_data": methods.COMPLETIONS}
    trainer = methods.trainer("sft", tmp_path, **options)
    assert trainer.evaluate().metrics["loss"] > 3
    assert trainer.train()["eval/loss"] < 0.1
    said = llm.evaluate(
        tmp_path / "model", methods.COMPLETIONS[:1], tiny.spread, llm.GRPOConfig(max_new_tokens=9)
    )
    assert (said.samples[0]["completion"], said.samples[0]["finish_reason"]) == ("=0.", "stop")


@pytest.mark.slow
@pytest.mark.parametrize("loss", ["sigmoid", "hinge", "ipo"])
def test_dpo_learns_a_preference_that_holds_on_new_prompts(loss, tmp_path):
    unseen = [{**row, "prompt": f"so {row['prompt']}"} for row in methods.PAIRS]
    trainer = methods.trainer("dpo", tmp_path, steps=15, loss=loss, eval_data=unseen)
    before, after = trainer.evaluate().metrics, trainer.train()
    assert (before["margin"], before["chosen_likelier"]) == (0, 0)
    assert after["eval/accuracy"] == after["eval/chosen_likelier"] == 1
    alone = llm.evaluate(tmp_path / "model", unseen, config=trainer.config).metrics
    assert alone["logprob_chosen"] == pytest.approx(after["eval/logprob_chosen"], abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "options"),
    [
        *[(name, {}) for name in PRESETS if name != "grpo"],
        ("grpo", {"ref_sync_every": 2, "ref_sync_mix": 0.6}),
        ("ppo", {"kl_target": 0.01, "kl_horizon": 10, "schedule": "cosine"}),
        ("ppo", {"critic": "copy"}),
        ("ppo", {"critic": "copy", "lora_rank": 2}),
        ("dpo", {"ref_sync_every": 2}),
        ("dpo", {"lora_rank": 2}),
    ],
)
def test_resuming_is_exact(method, options, tmp_path):
    whole = methods.trainer(method, tmp_path / "whole", steps=5, **options)
    expected = list(whole.steps())
    for metrics in methods.trainer(method, tmp_path / "parts", steps=5, **options).steps():
        if metrics["step"] == 3:
            break
    resumed = methods.trainer(method, tmp_path / "parts", steps=5, resume=True, **options)
    for ours, theirs in zip(resumed.steps(), expected[3:], strict=True):
        assert {"reward", "loss", "grad_norm", "step_seconds", "logprob_gap"} <= ours.keys()
        untimed = [name for name in theirs if "second" not in name and name != "elapsed"]
        assert [ours[name] for name in untimed] == [theirs[name] for name in untimed]
    torch.testing.assert_close(resumed.model.state_dict(), whole.model.state_dict(), rtol=0, atol=0)


def test_reinforce_plus_plus_is_its_paper_written_out(tmp_path):
    metrics, seen, samples = methods.run(
        "reinforce++", tmp_path, kl_coef=0.3, lr=1e-2, group_size=2
    )
    model, samples = seen[1].model(methods.model()), samples[2]
    own, reference = (methods.logprobs(x, samples) for x in (model, methods.model()))
    kls = [(a - b).detach() for a, b in zip(own, reference, strict=True)]
    pairs = zip(samples, kls, strict=True)
    returns = torch.tensor(
        [s["reward"] - 0.3 * kl[t:].sum() for s, kl in pairs for t in range(len(kl))]
    )
    (-(returns - returns.mean()) / returns.std() * torch.cat(own)).mean().backward()
    naive.assert_same_gradients(seen[1].gradients, naive.gradients(model))
    assert metrics[1]["kl"] == pytest.approx(torch.cat(kls).mean().item(), abs=1e-5)


def rewards_seen(folder, **options):
    given = []
    advantage_fn = lambda rewards: given.append(rewards) or torch.zeros_like(rewards)  # noqa: E731
    metrics, _, samples = methods.run("dapo", folder, advantage_fn=advantage_fn, steps=1, **options)
    return given[0], metrics[0], samples[1]


def only_for(*answers):
    def reward(answer):
        return [float(i % 3) if own in answers else 0.35 for i, own in enumerate(answer)]

    return {"rewards": [reward], "shuffle": False, "overlong_tokens": 0}


def test_dynamic_sampling_replaces_groups_with_equal_rewards(tmp_path):
    rewards, metrics, samples = rewards_seen(tmp_path, **only_for("1", "4", "5"))
    assert rewards.tolist() == [[0, 1, 2]] * 2
    assert [s["prompt"][-2] for s in samples if s["trained"]] == list("111444")
    assert (metrics["sampling_rounds"], metrics["epoch"], len(samples)) == (3, 6 / 8, 18)
    assert metrics["reward"] == pytest.approx(statistics.fmean(s["reward"] for s in samples))


def test_dynamic_samplings_metrics_are_over_the_scored_samples_of_all_rounds(tmp_path):
    def some(answer):
        return [None if own == "0" else float(own) for own in answer]

    _, metrics, _ = rewards_seen(tmp_path, rewards=[some], shuffle=False, resample_rounds=1)
    expected = {"reward": 2, "reward/some": 2, "reward_std": (2 / 3) ** 0.5, "unscored": 3}
    assert {name: metrics[name] for name in expected} == pytest.approx(expected)


@pytest.mark.parametrize(("answers", "groups"), [(("3",), 1), ((), 0)])
def test_dynamic_sampling_gives_up(answers, groups, tmp_path):
    rewards, metrics, _ = rewards_seen(tmp_path, resample_rounds=2, **only_for(*answers))
    assert (metrics["sampling_rounds"], metrics["informative_groups"]) == (3, groups)
    assert len(rewards) == (groups or 2)


def test_the_overlong_penalty_grows_over_the_last_tokens(tmp_path):
    options = {
        "overlong_tokens": 4,
        "overlong_penalty": 2.0,
        "group_size": 16,
        "resample_rounds": 0,
    }
    rewards, _, samples = rewards_seen(tmp_path, **options)
    by_length = {1: 0, 2: 0, 3: 0, 4: 0.5, 5: 1, 6: 1.5, 7: 2}
    expected = [s["reward"] - by_length[len(s["completion_ids"])] for s in samples]
    assert len({len(s["completion_ids"]) for s in samples}) > 3
    assert rewards.flatten().tolist() == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("method", ["grpo", "ppo"])
def test_a_rollout_that_is_all_masked_changes_nothing(method, tmp_path, caplog):
    options = {"mask_truncated": True, "max_new_tokens": 1, "top_k": 1}
    metrics, seen, _ = methods.run(method, tmp_path, tiny.model(), **options)
    assert [line["truncated_fraction"] for line in metrics] == [1, 1]
    assert not any(x.any() for step in seen for x in step.gradients.values())
    assert "step 1: every completion reached max_new_tokens" in caplog.text


def test_the_reference_moves_part_of_the_way(tmp_path):
    options = {"steps": 3, "ref_sync_every": 2, "ref_sync_mix": 0.6, "kl": "k1", "lr": 1e-2}
    metrics, seen, samples = methods.run("grpo", tmp_path, **options)
    mixed = {name: 0.4 * x + 0.6 * seen[2].weights[name] for name, x in seen[0].weights.items()}
    for step, weights in ((2, seen[0].weights), (3, mixed)):
        reference = methods.Seen(weights, {}).model(methods.model())
        theirs = torch.cat(methods.logprobs(reference, samples[step]))
        own = torch.tensor([x for sample in samples[step] for x in sample["logprobs"]])
        assert metrics[step - 1]["kl"] == pytest.approx((own - theirs).mean().item(), abs=1e-5)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, math.log(1 + math.exp(-2))),
        ({"label_smoothing": 0.25}, math.log(1 + math.exp(-2)) + 0.25 * 2),
        ({"loss": "hinge", "beta": 0.1}, 0.6),
        ({"loss": "ipo"}, (3 / 6 + 1 / 4 - 1) ** 2),
    ],
)
def test_worked_preference_losses(settings, expected):
    config = llm.DPOConfig(**{"beta": 0.5} | settings)
    loss = pair_losses(torch.tensor([[3.0, -1.0]]), torch.tensor([[6, 4]]), config)
    assert loss.item() == pytest.approx(expected)


def test_a_pair_runs_its_prompt_once(tmp_path):
    model, rows = methods.model(), [{"prompt": "x" * 50, "chosen": "yes", "rejected": "no"}]
    trainer = methods.trainer(
        "dpo", tmp_path, model, rows, prompts_per_step=1, micro_batch_tokens=8
    )
    shapes = tiny.watch_shapes(model)
    next(trainer.steps())
    assert shapes[-1] == (1, 50 + 3 + 2)


def test_settings_that_cannot_work_are_named(tmp_path):
    with pytest.raises(UserError, match="preset must be one of grpo, dr-grpo"):
        llm.GRPOConfig.from_preset("ppo")
    with pytest.raises(UserError, match="advantage_scale must be tokens or none"):
        llm.GRPOConfig(baseline="none")
    with pytest.raises(UserError, match="must be a DPOConfig"):
        llm.DPOTrainer("m", methods.PAIRS, llm.SFTConfig(), out=tmp_path)
    assert llm.GRPOConfig.from_preset("dapo", max_new_tokens=20_480).overlong_tokens == 4096
    assert llm.GRPOConfig.from_preset("reinforce++", group_size=1).group_size == 1
    with pytest.raises(UserError, match=r"minibatches must be at most updates_per_rollout \(1\)"):
        llm.GRPOConfig(minibatches=2)
    with pytest.raises(UserError, match=r"at most prompts_per_step times group_size \(1\)"):
        llm.PPOConfig(minibatches=2, prompts_per_step=1)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, 4),
        ({"updates_per_rollout": 16}, 16),
        ({"prompts_per_step": 1, "group_size": 2}, 2),
        ({"minibatches": 1}, 1),
    ],
)
def test_gspo_gives_each_update_its_own_minibatch(settings, expected):
    assert llm.GRPOConfig.from_preset("gspo", **settings).minibatches == expected


def test_dynamic_sampling_may_leave_fewer_completions_than_minibatches(tmp_path):
    def one_useful_group(completion_ids):
        calls.append(None)
        return [float(i == 0 and len(calls) == 1) for i in range(len(completion_ids))]

    calls, sizes = [], {"steps": 6, "updates_per_rollout": 6, "minibatches": 6}
    options = {"resample_rounds": 1, "overlong_tokens": 0, "lr": 0.0, **sizes}
    metrics, *_ = methods.run("dapo", tmp_path, rewards=[one_useful_group], **options)
    high, low = 2 / 3**0.5, -1 / 3**0.5  # the advantages of rewards 1, 0 and 0
    assert [-line["loss"] for line in metrics] == pytest.approx([high, low, low] * 2, abs=1e-4)


def test_ppo_minibatches_add_up_to_the_whole_rollout(tmp_path):
    frozen = {"lr": 0.0, "critic_lr": 0.0, "critic": "copy", "max_grad_norm": None}
    _, whole, samples = methods.run("ppo", tmp_path / "whole", **frozen)
    _, halves, _ = methods.run("ppo", tmp_path / "halves", minibatches=2, **frozen)
    tokens = [len(sample["completion_ids"]) for sample in samples[1]]
    share = sum(tokens[:3]) / sum(tokens)
    assert share != 0.5
    for network in (0, 1):  # the policy, then the critic
        first, second = halves[network].gradients, halves[2 + network].gradients
        joined = {name: share * first[name] + (1 - share) * second[name] for name in first}
        naive.assert_same_gradients(joined, whole[network].gradients)

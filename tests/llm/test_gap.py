"""The check of the sampler's log-probs against the trainer's, with the built-in engines."""

import pytest
import torch

from rl_engine.errors import UserError
from rl_engine.llm import PPOConfig, PPOTrainer
from rl_engine.llm.gap import GapCheck, SampleSource
from rl_engine.runs import read_checkpoint, read_metrics
from tests.llm import tiny

FP32, BF16 = SampleSource("it", torch.float32), SampleSource("it", torch.bfloat16)


def disagree(model):
    """Make sampling differ from the update. Returns the hook's handle."""

    def shift(module, args, output):
        return output if torch.is_grad_enabled() else output * 1.1

    return model.model.norm.register_forward_hook(shift)


def ppo(out, model, **options):
    small = {"prompts_per_step": 2, "group_size": 3, "max_new_tokens": 6, "lr": 3e-3}
    small |= {"updates_per_rollout": 1, "minibatches": 1, "kl_target": 0.01, "kl_horizon": 6}
    config = PPOConfig(**small, kl_coef=0.1, device="cpu", **options)
    return PPOTrainer(
        model, tiny.PROMPTS, [tiny.spread], config, out=out, tokenizer=tiny.tokenizer()
    )


@pytest.mark.parametrize(
    ("make", "options"),
    [
        (tiny.trainer, {}),
        (tiny.trainer, {"packing": False, "updates_per_rollout": 2, "minibatches": 2}),
        (ppo, {}),
    ],
    ids=["packed", "padded-minibatches", "ppo"],
)
def test_a_gap_stops_the_run_and_leaves_no_trace_in_it(tmp_path, make, options):
    whole = make(tmp_path / "whole", tiny.model(), steps=4, **options)
    whole.train()
    run = make(out := tmp_path / "stopped", tiny.model(), steps=4, **options)
    steps = run.steps()
    next(steps), next(steps)
    with disagree(run.model), pytest.raises(UserError, match="built-in rollout does not match"):
        next(steps)
    assert read_checkpoint(out)[0] == len(read_metrics(out)) == 2
    run.train()
    torch.testing.assert_close(run.model.state_dict(), whole.model.state_dict(), rtol=0, atol=0)
    assert [x["loss"] for x in read_metrics(out)] == [
        x["loss"] for x in read_metrics(tmp_path / "whole")
    ]


def test_groups_that_the_update_skips_do_not_dilute_the_gap(tmp_path):
    def train(out, limit):
        model = tiny.model()
        run = tiny.trainer(
            tmp_path / out,
            model,
            rewards=[lambda completions: [0.0] * len(completions)],
            steps=1,
            prompts_per_step=8,
            max_logprob_gap=limit,
        )
        disagree(model)
        return run.train()["logprob_gap"]

    gap = train("a", 5.0)
    with pytest.raises(UserError, match=f"logprob_gap is {gap:.3g} over"):
        train("b", gap / 2)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {"top_k": 3, "top_p": 0.8, "min_p": 0.05, "temperature": 1.6}),
        ("llama", {"updates_per_rollout": 4, "minibatches": 2, "lr": 0.05}),
        ("llama", {"precision": "bf16", "temperature": 0.02, "max_new_tokens": 2}),
        ("qwen3_moe", {"precision": "bf16"}),
        ("phimoe", {"precision": "bf16", "packing": False}),
    ],
    ids=str,
)
def test_rounding_filters_and_later_updates_are_no_gap(tmp_path, family, options):
    run = tiny.trainer(tmp_path, tiny.model(family), steps=5, **options)
    assert run.train()["step"] == 5


def test_the_default_limit_suits_the_dtype_and_lets_off_one_token():
    def check(sampler, gaps, family="llama"):
        watch = GapCheck(tiny.policy(tiny.model(family)), None, "Causes")
        watch.check(sampler, torch.tensor(gaps), 0, 1.0)

    check(BF16, [0.03] * 200)
    check(BF16, [0.2] * 200, "qwen3_moe")
    check(BF16, [0.2] * 8)
    check(FP32, [1e-5] * 8 + [0.3])
    for sampler, gaps in [
        (BF16, [0.2] * 200),
        (FP32, [0.03] * 9),
        (FP32, [1e-5] * 7 + [0.3] * 2),
        (FP32, [0.3]),
        (FP32, [0.0, float("nan")]),
    ]:
        with pytest.raises(UserError, match="does not match"):
            check(sampler, gaps)
    with pytest.raises(UserError, match="does not match"):
        check(FP32, [0.047] * 36, "qwen3_moe")


def test_a_sampler_that_once_agreed_is_called_stale():
    watch = GapCheck(tiny.policy(tiny.model()), 0.01, "Causes", "Old weights")
    watch.check(FP32, torch.full([4], 0.005), 3, 0.1)
    with pytest.raises(UserError, match=r"is stale: .* it was 0.005 after step 3. Old weights"):
        watch.check(FP32, torch.full([4], 0.02), 4, 0.1)

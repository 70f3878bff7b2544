"""Many ranks take the step that one process takes on the same samples."""

import pytest
import torch

from rl_engine.llm import minibatches
from rl_engine.llm.parallel import sharding
from rl_engine.llm.samples import Sample, Segment
from tests.distributed import runs
from tests.distributed.launching import rank
from tests.llm import methods, naive, outside, tiny


def only_prompt_0(completion_ids, answer):
    """Every other group has equal rewards, and is left out of the update."""
    return [
        x if own == "0" else 0.35
        for x, own in zip(tiny.spread(completion_ids), answer, strict=True)
    ]


def constant(completion_ids):
    return [0.35] * len(completion_ids)


def noisy_advantages(rewards):
    return rewards - rewards.mean() + torch.rand(()) * rank()


def squared(logprobs, advantages):
    return (logprobs - advantages).square().mean(), {"mean_logprob": logprobs.mean()}


UNEVEN = {"prompts_per_step": 3, "micro_batch_tokens": 30}
EMPTY = {"prompts_per_step": 1}
REFERENCE = {"kl_coef": 0.3, "ref_sync_every": 1, "ref_sync_mix": 0.25}
CASES = {
    "uneven": ("grpo", UNEVEN | REFERENCE | {"entropy_coef": 0.05, "max_grad_norm": 0.05}),
    "empty": ("grpo", EMPTY | REFERENCE | {"family": "qwen2", "weight_decay": 0.1}),
    "one group left": ("dr-grpo", {"rewards": [only_prompt_0], "shuffle": False}),
    "two updates": ("cispo", UNEVEN | {"updates_per_rollout": 2, "family": "gemma2"}),
    "minibatches": ("gspo", UNEVEN | {"steps": 4, "prompts_per_step": 5}),
    "resampled": ("dapo", UNEVEN | {"overlong_tokens": 3, "gradient_checkpointing": True}),
    "whitened": ("reinforce++", UNEVEN | {"family": "qwen3_moe"}),
    "balanced": ("grpo", UNEVEN | {"family": "qwen3_moe", "router_aux_loss_coef": 0.5}),
    "padded": ("rloo", UNEVEN | {"family": "bloom"}),
    "own loss": ("grpo", UNEVEN | {"loss_fn": squared, "advantage_fn": noisy_advantages}),
    "lora": ("grpo", UNEVEN | REFERENCE | {"lora_rank": 1}),
    "lora on the head": ("grpo", EMPTY | {"lora_rank": 2, "lora_targets": ("lm_head",)}),
    "ppo": ("ppo", UNEVEN | {"steps": 3}),
    "ppo, minibatches": ("ppo", UNEVEN | {"minibatches": 2, "critic": "copy"}),
    "ppo, empty": ("ppo", EMPTY),
    "ppo, own critic": ("ppo", UNEVEN | {"critic": "copy", "steps": 3}),
    "ppo, own critic, lora, empty": ("ppo", EMPTY | {"critic": "copy", "lora_rank": 2}),
    "dpo": ("dpo", UNEVEN | {"sft_coef": 0.2}),
    "dpo, empty": ("dpo", EMPTY | {"lora_rank": 2}),
    "dpo, padded": ("dpo", UNEVEN | {"packing": False, "loss": "ipo"}),
    "own, with weights": (outside.Squared, UNEVEN | {"steps": 3}),
    "own, pairs": (outside.Odds, UNEVEN),
    "own, pairs, empty": (outside.Odds, EMPTY | {"packing": False}),
    "own, pairs, long rotary": (outside.Odds, UNEVEN | {"family": "long rotary"}),
    "own, logits": (outside.Focal, UNEVEN),
    "own, groups": (outside.Sharpen, UNEVEN | {"updates_per_rollout": 2, "minibatches": 2}),
    "sft": ("sft", UNEVEN | {"family": "phi"}),
    "sft, recurrent": ("sft", UNEVEN | {"family": "mamba"}),
    "sft, projected": ("sft", UNEVEN | {"family": "opt"}),
    "sft, empty": ("sft", EMPTY | {"family": "gpt2"}),
}


def joined(parts, like):
    """A gradient from what each rank holds of it: all of it, or some rows."""
    if all(part.shape == like.shape for part in parts):
        assert all(torch.equal(part, parts[0]) for part in parts)
        return parts[0]
    return torch.cat(parts)


def assert_as_alone(ranks, method, out, **options):
    many = ranks.run(runs.record, method, out / "many", **options)
    alone = runs.record(method, out / "alone", replay=many[0].experiences, **options)

    assert len(alone.gradients) == len(many[0].gradients)
    largest = max(float(g.abs().max()) for step in alone.gradients for g in step.values())
    assert largest > 1e-3
    for step, expected in enumerate(alone.gradients):
        actual = {n: joined([x.gradients[step][n] for x in many], g) for n, g in expected.items()}
        torch.testing.assert_close(actual, expected, rtol=1e-3, atol=2e-5 * largest)
    torch.testing.assert_close(many[0].weights, alone.weights, rtol=0, atol=2e-5)
    for ours, theirs in zip(
        runs.untimed(many[0].metrics), runs.untimed(alone.metrics), strict=True
    ):
        ours["epoch"] = theirs["epoch"]  # a replay takes no prompts
        assert ours == pytest.approx(theirs, rel=2e-3, abs=2e-5)
    for other in many[1:]:
        assert runs.untimed(other.metrics) == runs.untimed(many[0].metrics)
        torch.testing.assert_close(other.weights, many[0].weights, rtol=0, atol=0)
    return many, alone


@pytest.mark.parametrize("case", CASES)
def test_two_ranks_give_the_gradients_of_one_process(case, parallel, two, tmp_path):
    method, options = CASES[case]
    many, alone = assert_as_alone(two, method, tmp_path, parallel=parallel, **options)

    # The work was divided, not repeated.
    worked = [own.tokens for own in many]
    if options.get("prompts_per_step") == 1:
        assert worked == [alone.tokens, []]
    elif case != "one group left":
        assert all(0 < sum(own) < sum(alone.tokens) for own in worked)
    held = sum(g.numel() for own in many for g in own.gradients[0].values())
    assert held == sum(g.numel() for g in alone.gradients[0].values()) * (1 + (parallel == "data"))


@pytest.mark.parametrize("case", ["uneven", "lora", "dpo, empty"])
def test_three_ranks_do_too(case, parallel, three, tmp_path):
    method, options = CASES[case]
    assert_as_alone(three, method, tmp_path, parallel=parallel, **options | {"prompts_per_step": 2})


def test_a_step_with_nothing_to_learn_still_decays_the_weights(parallel, two, tmp_path):
    options = {"rewards": [constant], "weight_decay": 0.5, "steps": 1, "parallel": parallel}
    first, _ = two.run(runs.record, "grpo", tmp_path, **options)
    for name, start in methods.model().named_parameters():
        torch.testing.assert_close(first.weights[name], start * (1 - 3e-3 * 0.5 * (start.ndim > 1)))


LEAVES = [([5, 6], [7]), ([8], [9, 10, 11])]


def _token_losses(out, leaves, **options):
    """The first sample's one token has the loss 4, and the second's three have 0."""
    options |= {"kl_coef": 0.0, "reduction": "token_mean"}
    objective = runs.trainer("grpo", out, **options)._objective
    policy = objective.policy
    samples = [Sample(Segment(ids, Segment(p), [0.0] * len(ids)), "stop", 0) for p, ids in leaves]
    count = sum(len(ids) for _, ids in leaves)
    targets = {"sampler_logprobs": torch.zeros(count), "advantages": torch.zeros(count)}
    targets["advantages"][0] = -4
    targets["kept"] = torch.ones(count, dtype=torch.bool)
    metrics = minibatches.backward(objective, minibatches.Minibatch(samples, targets))
    gradients = {}
    for name, p in policy.model.named_parameters():
        own = torch.zeros_like(p) if p.grad is None else p.grad.to_dense()
        gradients[name] = sharding.full_tensor(own) if policy.sharded else policy.world.sum_(own)
    return metrics["loss"], gradients


@pytest.mark.parametrize(("leaves", "mean"), [(LEAVES, 1.0), (LEAVES[:1], 4.0)])
def test_token_losses_are_averaged_over_all_ranks(leaves, mean, parallel, two, tmp_path):
    model = methods.model()
    (mean * naive.logprobs(model, *LEAVES[0], 0.7)[0].sum()).backward()
    expected = naive.gradients(model)
    as_one_batch = _token_losses(tmp_path, leaves)
    as_two = _token_losses(tmp_path, leaves, micro_batch_tokens=1)
    on_ranks = two.run(_token_losses, tmp_path, leaves, parallel=parallel)
    for loss, gradients in (as_one_batch, as_two, *on_ranks):
        assert loss == pytest.approx(mean, abs=1e-5)
        naive.assert_same_gradients(gradients, expected)


def _from_unlike_weights(out, parallel):
    return runs.record("sft", out, seed=rank(), parallel=parallel, steps=1).weights


def test_all_start_from_the_weights_of_the_first_rank(parallel, two, tmp_path):
    expected = runs.record("sft", tmp_path / "alone", steps=1).weights
    for weights in two.run(_from_unlike_weights, tmp_path / "many", parallel):
        torch.testing.assert_close(weights, expected, rtol=0, atol=2e-5)

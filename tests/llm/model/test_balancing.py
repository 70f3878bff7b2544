"""The routers' balancing loss against transformers' own, on the step as one padded batch."""

import dataclasses

import pytest
import torch
from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

from rl_engine import llm
from rl_engine.errors import UserError
from rl_engine.llm import learner, minibatches
from rl_engine.llm.samples import by_prompt
from tests.llm import methods, mixtures, naive, tiny
from tests.llm.model.test_shared_prompt import forest, group

COEF, slow = 0.5, pytest.mark.slow


class Nothing(llm.Objective):
    """Its own loss is 0, so the balancing loss is all that is left."""

    average_over = "samples"

    def loss(self, policy, batch, targets):
        return 0 * policy.logprobs(batch)[0].sum()


class ManyPasses(Nothing):
    def loss(self, policy, batch, targets):
        policy.logprobs(batch)
        loss = super().loss(policy, batch, targets)
        with torch.no_grad():
            policy.logprobs(batch)
        return loss


class NoPass(Nothing):
    def loss(self, policy, batch, targets):
        return torch.zeros((), device=policy.device, requires_grad=True)


def by_transformers(model, samples):
    """Each sample runs alone, and transformers' function gets the logits of them all."""
    logits, hooks = [], []

    def keep(router, _, output):
        *_, scores = (x for x in output if x.is_floating_point() and x.shape[-1] > 2)
        logits.append(scores.log() if "Gemma4" in type(router).__name__ else scores)

    for module in model.modules():
        if type(module).__name__.endswith("Router"):
            hooks.append(module.register_forward_hook(keep))
    for sample in samples:
        model(input_ids=torch.tensor([sample.ids[:-1]]).to(model.device), use_cache=False)
    for hook in hooks:
        hook.remove()
    top_k = model.config.get_text_config().to_dict().get("num_experts_per_tok", 2)
    return load_balancing_loss_func(tuple(logits), logits[0].shape[-1], top_k)


def assert_matches_transformers(policy, samples=None, kind=Nothing, row_sizes=()):
    samples = samples or forest(0)
    expected = by_transformers(policy.model, samples)
    (COEF * expected).backward()
    gradients = naive.gradients(policy.model)
    objective = kind(llm.SupervisedConfig(router_aux_loss_coef=COEF))
    learner.attach(objective, policy, 1)
    shapes = tiny.watch_shapes(policy.model)
    metrics = minibatches.backward(objective, minibatches.Minibatch(samples, {}, row_sizes))
    assert metrics["router_aux_loss"] == pytest.approx(expected.item(), rel=1e-5)
    assert metrics["loss"] == pytest.approx(COEF * expected.item(), rel=1e-5)
    naive.assert_same_gradients(naive.gradients(policy.model), gradients)
    return shapes


def policy_of(family="qwen3_moe", **settings):
    return mixtures.policy(family, router_aux_loss_coef=COEF, **settings)


def test_one_micro_batch_gives_the_models_own_aux_loss_in_one_pass():
    policy, samples = policy_of(), forest(1)
    rows = [torch.tensor(sample.ids[:-1]) for sample in samples]
    ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
    twin = mixtures.policy("qwen3_moe").model
    own = twin(input_ids=ids, attention_mask=(ids > 0).long(), output_router_logits=True).aux_loss
    assert by_transformers(policy.model, samples).item() == pytest.approx(own.item(), rel=1e-5)
    assert len(assert_matches_transformers(policy, samples)) == 1


@pytest.mark.parametrize("packing", [True, False])
@pytest.mark.parametrize(("budget", "lean"), [(18, False), (70, True)])
def test_it_does_not_depend_on_the_layout(packing, budget, lean):
    policy = policy_of(packing=packing, micro_batch_tokens=budget)
    policy.plan = dataclasses.replace(policy.plan, checkpointing=lean, mlp_tokens=5)
    assert_matches_transformers(policy, forest(budget))


@pytest.mark.parametrize(
    "settings",
    [
        {"gradient_checkpointing": True},
        {"lora_rank": 2},
        # The prompt's keys and values then have no gradient, but its routing has.
        {"lora_rank": 2, "lora_targets": ("gate",), "sizes": {"num_hidden_layers": 1}},
    ],
    ids=str,
)
def test_a_prompt_that_is_shared_counts_once_for_each_sample(settings):
    policy = policy_of(micro_batch_tokens=30, **settings)
    shapes = assert_matches_transformers(policy, group(20, 5, 6))
    # The prompt runs once to count and once to train, and no other pass holds it.
    assert [width for _, width in shapes if width >= 19] == [19, 19]


@pytest.mark.parametrize("kind", [ManyPasses, NoPass])
def test_each_micro_batch_counts_once_whatever_passes_its_loss_makes(kind):
    assert_matches_transformers(policy_of(micro_batch_tokens=30), group(20, 5, 6), kind)


def test_a_row_that_takes_a_pass_for_each_sample():
    groups = by_prompt(forest(2))
    samples, sizes = [s for own in groups for s in own], [*map(len, groups)]
    policy = policy_of(packing=False, micro_batch_tokens=20)
    assert_matches_transformers(policy, samples, row_sizes=sizes)


# Probabilities in place of logits, a router that is a linear layer, and one that gives no choices.
# transformers' function knows nothing of DeepSeek's groups of experts.
ROUTERS = {
    "gemma4_text": {},
    "phimoe": {},
    "llama4": {"num_experts_per_tok": 2},
    "deepseek_v3": {"n_group": 1},
}


@pytest.mark.parametrize(
    "family", [x if x == "gemma4_text" else pytest.param(x, marks=slow) for x in ROUTERS]
)
def test_a_family(family):
    policy = policy_of(family, sizes=ROUTERS[family], micro_batch_tokens=30)
    policy.plan = dataclasses.replace(policy.plan, checkpointing=True, mlp_tokens=4)
    assert_matches_transformers(policy, group(14, 4, 8))


@pytest.mark.parametrize("method", ["grpo", "ppo", "sft", "dpo"])
def test_every_objective_logs_it_and_is_moved_by_it(method, tmp_path):
    def first_line(coef):
        options = {"steps": 1, "router_aux_loss_coef": coef, "micro_batch_tokens": 30}
        options |= {"critic": "copy"} if method == "ppo" else {}
        model, out = methods.model("qwen3_moe"), tmp_path / str(coef)
        return next(iter(methods.trainer(method, out, model, **options).steps()))

    plain, balanced = first_line(0.0), first_line(3.0)
    assert "router_aux_loss" not in plain
    assert balanced["loss"] == pytest.approx(plain["loss"] + 3 * balanced["router_aux_loss"])
    assert balanced["grad_norm"] != pytest.approx(plain["grad_norm"])


def test_groups_with_equal_rewards_are_balanced_too(tmp_path):
    def constant(completion_ids):
        return [1.0] * len(completion_ids)

    def balance(rewards):
        options = {"steps": 1, "router_aux_loss_coef": COEF, "rewards": [rewards]}
        model, out = methods.model("qwen3_moe"), tmp_path / rewards.__name__
        return next(iter(methods.trainer("grpo", out, model, **options).steps()))["router_aux_loss"]

    assert balance(constant) == pytest.approx(balance(tiny.spread))


@pytest.mark.parametrize(
    ("family", "settings", "cause"),
    [
        ("llama", {}, "has no router"),
        ("qwen3_moe", {"sizes": {"num_experts_per_tok": 4}}, "to all of its experts"),
        ("qwen3_moe", {"lora_rank": 2, "lora_targets": ("lm_head",)}, "no trained weight"),
    ],
)
def test_it_is_refused_where_it_could_have_no_effect(family, settings, cause):
    with pytest.raises(UserError, match=f"--router-aux-loss-coef must be 0, since .*{cause}"):
        policy_of(family, **settings)


def test_a_negative_coefficient_is_refused():
    with pytest.raises(UserError, match=r"router.aux.loss.coef"):
        llm.SFTConfig(router_aux_loss_coef=-1.0)

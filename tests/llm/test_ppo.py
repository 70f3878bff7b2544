import copy
import json

import pytest
import torch
import transformers

from rl_engine.errors import UserError
from rl_engine.llm import PPOConfig, learner, minibatches
from rl_engine.llm.model import loading
from rl_engine.llm.model.critic import Critic
from rl_engine.llm.model.policy import LanguagePolicy
from rl_engine.llm.objectives.ppo import PPO
from rl_engine.llm.rewards import Classifier
from rl_engine.llm.samples import Experience, Sample, Segment
from tests.llm import methods, naive, tiny

SETTINGS = {"gamma": 0.9, "gae_lambda": 0.8, "kl_coef": 0.3, "value_coef": 0.7, "value_clip": 0.05}


def values(body, head, samples):
    found = []
    for sample in samples:
        ids = torch.tensor([sample["prompt_ids"] + sample["completion_ids"]])
        hidden = body.model(ids).last_hidden_state[0, len(sample["prompt_ids"]) - 1 : -1]
        found.append((hidden @ head["head.weight"][0] + head["head.bias"]).double())
    return found


def written_out(rewards, values):
    advantages, following, trace = [], 0.0, 0.0
    for reward, value in zip(rewards.tolist()[::-1], values.tolist()[::-1], strict=True):
        trace = reward + 0.9 * following - value + 0.9 * 0.8 * trace
        advantages, following = [trace, *advantages], value
    return torch.tensor(advantages, dtype=torch.float64)


@pytest.mark.parametrize(
    ("critic", "options"),
    [
        ("shared", {"micro_batch_tokens": 30}),
        ("shared", {"packing": False, "gradient_checkpointing": True}),
        ("copy", {"micro_batch_tokens": 30}),
    ],
)
@pytest.mark.parametrize("family", ["llama", "qwen2"])
def test_the_loss_and_gradients_are_those_written_out(family, critic, options, tmp_path):
    start = methods.model(family)
    options = {"steps": 4, "critic": critic, "critic_lr": 5e-3, **SETTINGS, **options}
    metrics, seen, samples = methods.run("ppo", tmp_path, copy.deepcopy(start), **options)
    samples = samples[3]

    def networks(step):
        policy, own = seen[2 * step - 2].model(start), seen[2 * step - 1].weights
        body = policy
        if critic == "copy":
            body = copy.deepcopy(start)
            body.load_state_dict({k[6:]: x for k, x in own.items() if k[:6] == "model."}, False)
        return policy, body, {k: x.requires_grad_() for k, x in own.items() if k[:5] == "head."}

    with torch.no_grad():
        policy, body, head = networks(3)
        old, old_values = methods.logprobs(policy, samples), values(body, head, samples)
        kls = [a - b for a, b in zip(old, methods.logprobs(start, samples), strict=True)]
        rewards = [-0.3 * kl for kl in kls]
        for reward, sample in zip(rewards, samples, strict=True):
            reward[-1] += sample["reward"]
        advantages = torch.cat(list(map(written_out, rewards, old_values)))
        old, old_values = torch.cat(old), torch.cat(old_values)
        returns = advantages + old_values
        advantages = (advantages - advantages.mean()) / advantages.std()

    policy, body, head = networks(4)
    ratio = (torch.cat(methods.logprobs(policy, samples)) - old).exp()
    loss = -torch.min(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages).mean()
    new = torch.cat(values(body, head, samples))
    held = old_values + (new - old_values).clamp(-0.05, 0.05)
    value_loss = torch.max((new - returns) ** 2, (held - returns) ** 2).mean() / 2
    (loss + 0.7 * value_loss).backward()

    assert 0 < metrics[3]["clip_fraction"] < 1
    assert ((held - returns).abs() > (new - returns).abs() + 1e-4).any()
    expected = {
        "loss": loss + 0.7 * value_loss,
        "value_loss": value_loss,
        "kl": torch.cat(kls).mean(),
    }
    for name, value in expected.items():
        assert metrics[3][name] == pytest.approx(value.item(), rel=1e-4, abs=1e-6), name
    naive.assert_same_gradients(seen[6].gradients, naive.gradients(policy))
    own = {name: x.grad for name, x in head.items()}
    if critic == "copy":
        own |= {f"model.{name}": x for name, x in naive.gradients(body).items()}
    naive.assert_same_gradients(seen[7].gradients, own)


def prepared(samples, rewards, token_rewards=None, value=0.0, **settings):
    plain = {"kl_coef": 0.0, "gamma": 0.5, "gae_lambda": 1.0, "normalize_advantages": False}
    config = PPOConfig(**plain | settings)
    policy = LanguagePolicy(tiny.model(), config)
    objective = PPO(config)
    objective._before_sharding(policy)
    learner.attach(objective, policy, 1)
    objective._critic.head.bias.data.fill_(value)
    rewards = torch.tensor(rewards, dtype=torch.float64)[:, None]
    return objective, objective.prepare(Experience(samples, rewards, {}, {}, [], token_rewards))


def turns(*lengths, reason="stop"):
    """The model's turns, each after three tokens that it was given."""
    leaf = None
    for n in lengths:
        leaf = Segment([7] * n, Segment([4, 5, 6], leaf), [-1.0] * n)
    return Sample(leaf, reason, 0)


def test_returns_cross_a_tools_output_but_not_into_the_next_sample():
    # The second sample has 1 for its first turn, and 8 for its second less a penalty of 4.
    _, (targets, _) = prepared([turns(1), turns(2, 1)], [100, 5], [[100], [0, 1, 8]], value=3.0)
    assert targets["returns"].tolist() == [100, 1.5, 3, 4]
    assert targets["advantages"].tolist() == [97, -1.5, 0, 1]


def test_unscored_and_masked_samples_move_nothing():
    samples = [turns(2), turns(3), turns(2, reason="length")]
    settings = {"mask_truncated": True, "normalize_advantages": True}
    objective, (targets, _) = prepared(samples, [2, float("nan"), 50], **settings)
    assert targets["advantages"].tolist() == pytest.approx([-(0.5**0.5), 0.5**0.5, 0, 0, 0, 0, 0])
    metrics = minibatches.backward(objective, minibatches.Minibatch(samples, targets))
    assert metrics["value_loss"] == pytest.approx((1 + 4) / 2 / 2)


@pytest.mark.parametrize(("target", "factor"), [(1e-3, 1.1), (1e3, 0.9)])
def test_the_kl_coefficient_adapts(target, factor):
    samples = [turns(2), turns(3)]
    objective, (_, metrics) = prepared(samples, [0, 1], kl_coef=0.2, kl_target=target, kl_horizon=4)
    assert metrics["kl_coef"] == 0.2
    objective.after_step(1)
    assert objective.state_dict()["kl_coef"] == pytest.approx(0.2 * factor)


def test_a_critic_starts_from_a_reward_models_score(tmp_path):
    config = tiny.model(hidden_size=16, num_labels=1).config
    scorer = transformers.AutoModelForSequenceClassification.from_config(config)
    scorer.save_pretrained(tmp_path / "scorer")
    tiny.tokenizer().save_pretrained(tmp_path / "scorer")
    _, seen, _ = methods.run("ppo", tmp_path / "run", critic=str(tmp_path / "scorer"), steps=1)
    assert seen[1].weights["head.weight"].equal(scorer.score.weight)
    assert seen[1].weights["model.model.norm.weight"].shape == (16,)
    assert seen[1].gradients["model.model.embed_tokens.weight"].any()


@pytest.mark.parametrize(("family", "options"), [("qwen2", {}), ("gpt2", {"lora_rank": 2})])
def test_a_loaded_reward_model_is_the_same_critic_as_its_folder(family, options, tmp_path):
    config = tiny.model(family, hidden_size=16, num_labels=1).config
    scorer = transformers.AutoModelForSequenceClassification.from_config(config)
    scorer.save_pretrained(tmp_path / "scorer")
    tiny.tokenizer().save_pretrained(tmp_path / "scorer")
    named, loaded = (
        methods.run("ppo", tmp_path / name, critic_model=critic, steps=1, **options)[0][0]
        for name, critic in (("named", tmp_path / "scorer"), ("loaded", scorer))
    )
    assert named["explained_variance"] != 0
    for name in ("value_loss", "explained_variance", "grad_norm"):
        assert loaded[name] == pytest.approx(named[name], rel=1e-5)


@pytest.mark.parametrize("options", [{}, {"lora_rank": 2}])
def test_a_reward_model_that_also_starts_the_critic_keeps_its_scores(options, tmp_path):
    config = tiny.model(num_labels=1).config
    scorer = transformers.AutoModelForSequenceClassification.from_config(config)
    reward = Classifier(scorer, tokenizer=tiny.tokenizer())
    before = reward(["say "], ["this"])
    methods.run("ppo", tmp_path, rewards=[reward], critic_model=scorer, **options)
    assert reward(["say "], ["this"]) == before


@pytest.mark.parametrize("keyword", ["critic", "critic_model"])
def test_a_critics_folder_is_saved_for_any_working_directory(keyword, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tiny.save("values")
    methods.run("ppo", tmp_path / "run", steps=1, **{keyword: "values"})
    saved = json.loads((tmp_path / "run/config.json").read_text())
    assert saved["config"]["critic"] == str(tmp_path.resolve() / "values")
    assert saved["custom"]["critic"] is None


@pytest.mark.parametrize("options", [{}, {"lora_rank": 2}])
def test_the_policy_is_refused_as_its_own_critic(options, tmp_path):
    model = methods.model()
    with pytest.raises(UserError, match="weights of the policy itself"):
        methods.trainer("ppo", tmp_path, model, critic_model=model, **options)


def test_a_sample_beyond_the_critics_context_is_named(tmp_path):
    critic, rows = tiny.model("gpt2", max_position_embeddings=40), [{"prompt": "x" * 50}]
    with pytest.raises(UserError, match="the critic's context is 40"):
        methods.run("ppo", tmp_path, None, rows, critic_model=critic)


def test_a_copied_critic_shares_an_adapters_base():
    config = PPOConfig(critic="copy", lora_rank=2)
    policy = LanguagePolicy(loading.load_model(tiny.model(), torch.device("cpu"), config), config)
    own = set(Critic(policy, config, "copy").body.model.parameters()) - set(
        policy.model.parameters()
    )
    assert len(own) == len(policy.snapshot())
    assert all(p.requires_grad for p in own)


def test_a_value_head_works_behind_an_adapter_on_the_head(tmp_path):
    options = {"lora_rank": 2, "lora_targets": ("lm_head", "q_proj"), "steps": 3}
    metrics, seen, _ = methods.run("ppo", tmp_path, **options)
    assert metrics[2]["logprob_gap"] < 1e-5
    assert seen[5].gradients["head.weight"].any()


def test_a_critic_with_other_tokens_is_refused(tmp_path):
    small = tiny.model(vocab_size=20)
    with pytest.raises(UserError, match=r"critic.* has 20 embeddings"):
        methods.trainer("ppo", tmp_path / "a", critic_model=small)
    folder = tiny.save(tmp_path / "other")
    path = tmp_path / "other" / "tokenizer.json"
    path.write_text(path.read_text().replace('"x"', '"@"').replace('"y"', '"x"'))
    with pytest.raises(UserError, match="another tokenizer"):
        methods.trainer("ppo", tmp_path / "b", critic=folder)


def test_a_custom_loss_and_advantages_replace_the_policys(tmp_path):
    def loss_fn(logprobs, advantages):
        return -advantages * logprobs

    options = {"advantage_fn": lambda rewards: rewards * 2, "loss_fn": loss_fn, "steps": 1}
    metrics, _, samples = methods.run("ppo", tmp_path, **options)
    terms = [-2 * s["reward"] * logprob for s in samples[1] for logprob in s["logprobs"]]
    expected = sum(terms) / len(terms) + 0.1 * metrics[0]["value_loss"]
    assert metrics[0]["loss"] == pytest.approx(expected, rel=1e-4)

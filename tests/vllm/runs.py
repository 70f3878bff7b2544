"""Small runs on a tied-embedding model, and transformers as the judge of their samples."""

import copy
import json

import torch

from rl_engine.llm import GRPOConfig, GRPOTrainer, PPOConfig, PPOTrainer
from tests.llm import tiny

# vLLM runs this family through transformers' own classes, and so touches the trainer's.
FAMILY = "smollm3"
# vLLM's CPU attention needs heads of 32. The embedding has more rows than the tokenizer has ids.
SHAPE = {
    "hidden_size": 64,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 32,
    "max_position_embeddings": 1024,
    "vocab_size": 67,
    "tie_word_embeddings": True,
}
# The first 256 tokens are two whole blocks of the CPU's prefix cache, and come back at every step.
DATA = [{"prompt": "what is " * 32 + f"{i}?"} for i in range(2)]
SMALL = {"steps": 4, "prompts_per_step": 2, "group_size": 3, "max_new_tokens": 8, "lr": 1e-3}


def model(family=FAMILY, **overrides):
    return tiny.model(family, **SHAPE | overrides)


def trainer(out, engine, policy=None, data=DATA, rewards=(tiny.spread,), ppo=False, **options):
    """`engine` and `options` are settings, or arguments of the trainer."""
    names = ("environment", "eval_data", "loss_fn", "resume")
    arguments = {name: options.pop(name) for name in names if name in options}
    kind, config = (PPOTrainer, PPOConfig) if ppo else (GRPOTrainer, GRPOConfig)
    config = config(**SMALL | {"temperature": 0.7, "device": "cpu"} | engine | options)
    policy = model() if policy is None else policy
    return kind(
        policy, data, list(rewards), config, out=out, tokenizer=tiny.tokenizer(), **arguments
    )


def train(out, engine, **options):
    trainer(out, engine, **options).train()


def on(*servers):
    return {"rollout": "vllm-server", "vllm_url": [s.url for s in servers], "vllm_retries": 0}


def samples(out):
    return [json.loads(line) for line in (out / "samples.jsonl").read_text().splitlines()]


def logits_for(policy, sample):
    ids = torch.tensor([sample["prompt_ids"] + sample["completion_ids"]])
    with torch.no_grad():
        return policy(input_ids=ids).logits[0, len(sample["prompt_ids"]) - 1 : -1].double()


def error(policy, sample, temperature):
    """The largest distance of a sample's log-probs from those of the model."""
    ids = sample["completion_ids"]
    table = (logits_for(policy, sample) / temperature).log_softmax(-1)
    turns = sample.get("turns", [(0, len(ids))])
    expected = [float(table[i, ids[i]]) for turn in turns for i in range(*turn)]
    return max(abs(a - b) for a, b in zip(expected, sample["logprobs"], strict=True))


def train_and_judge(run, out, after_step=lambda step: None):
    """Every sample must have the log-probs of the weights that it names, and of no earlier ones."""
    first, temperature = run.step, run.config.temperature
    versions, metrics = {first: copy.deepcopy(run.model)}, []
    for line in run.steps():
        versions[run.step] = copy.deepcopy(run.model)
        metrics.append(line)
        after_step(run.step)
    new = [sample for sample in samples(out) if sample["step"] > first]
    for sample in new:
        assert error(versions[sample["weight_version"]], sample, temperature) < 1e-4, sample["step"]
    latest = [s for s in new if s["weight_version"] == new[-1]["weight_version"]]
    assert max(error(versions[first], sample, temperature) for sample in latest) > 1e-2
    assert all(line["logprob_gap"] < 1e-4 for line in metrics)
    return metrics


class Echo:
    """An environment of three turns, which keeps what it has heard."""

    def reset(self, seed):
        self.heard = []

    def step(self, action):
        self.heard.append(action)
        return "go on", 0.35 * len(action), len(self.heard) == 3


CHAT = [{"prompt": [{"role": "user", "content": row["prompt"]}]} for row in DATA]
TURNS = {"data": CHAT, "environment": Echo, "max_new_tokens": 64, "stop_strings": tuple("aeiou123")}

"""Small runs of every method, and a record of what each optimiser step was given."""

import copy
from contextlib import contextmanager
from typing import NamedTuple
from unittest import mock

import torch

from rl_engine import llm
from rl_engine.nn import Optimizer
from tests.llm import naive, tiny

ROLLOUTS = {"prompts_per_step": 2, "group_size": 3, "max_new_tokens": 7, "temperature": 0.7}
PAIRS = [
    {
        "prompt": "what is " * (1 + i % 3) + f"{i}?",
        "chosen": f"={i}." * (1 + i % 2),
        "rejected": "no",
    }
    for i in range(5)
]
COMPLETIONS = [
    {"prompt": row["prompt"], "completion": row["chosen"], "goal": i / 2}
    for i, row in enumerate(PAIRS)
]


def model(family="llama", seed=0):
    """It often stops early, so that lengths are uneven."""
    if family == "long rotary":  # Its rotation changes past 16 tokens.
        rope = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": 16}
        rope |= {"short_factor": [1.0] * 4, "long_factor": [3.0] * 4, "factor": 8.0}
        made = tiny.model(seed=seed, rope_parameters=rope)
    else:
        made = tiny.model(family, seed=seed)
    made.generation_config.eos_token_id = list(range(tiny.EOS, tiny.EOS + 6))
    return made


def trainer(method, out, policy=None, data=None, rewards=(tiny.spread,), **options):
    """`method` is ppo, sft, dpo, a preset or a class. `options` are settings or arguments."""
    names = ("eval_data", "resume", "critic_model", "advantage_fn", "loss_fn")
    arguments = {n.removesuffix("_model"): options.pop(n) for n in names if n in options}
    arguments |= {"out": out, "tokenizer": options.pop("tokenizer", None) or tiny.tokenizer()}
    settings = {"steps": 2, "lr": 3e-3, "device": "cpu", "prompts_per_step": 2, **options}
    policy = model() if policy is None else policy
    if isinstance(method, type):
        rows = {"prompts": tiny.PROMPTS, "completions": COMPLETIONS, "preferences": PAIRS}
        samples = method.data == "prompts"
        config = method.Config(**(ROLLOUTS if samples else {}) | settings)
        rewards = list(rewards) if samples and method.needs_rewards else None
        return llm.Trainer(method, policy, data or rows[method.data], rewards, config, **arguments)
    if method == "sft":
        return llm.SFTTrainer(policy, data or COMPLETIONS, llm.SFTConfig(**settings), **arguments)
    if method == "dpo":
        return llm.DPOTrainer(policy, data or PAIRS, llm.DPOConfig(**settings), **arguments)
    given = policy, data or tiny.PROMPTS, list(rewards)
    if method == "ppo":
        return llm.PPOTrainer(*given, llm.PPOConfig(**ROLLOUTS | settings), **arguments)
    config = llm.GRPOConfig.from_preset(method, **ROLLOUTS | settings)
    return llm.GRPOTrainer(*given, config, **arguments)


class Seen(NamedTuple):
    weights: dict
    gradients: dict

    def model(self, like):
        twin = copy.deepcopy(like)
        twin.load_state_dict(self.weights, strict=False)
        return twin


@contextmanager
def watching_steps():
    """A list of what each `Optimizer.step` saw, before it."""
    seen, step = [], Optimizer.step

    def watched(self):
        named = self._parameters.items()
        weights = {name: p.detach().clone() for name, p in named}
        gradients = {n: torch.zeros_like(p) if p.grad is None else p.grad.clone() for n, p in named}
        seen.append(Seen(weights, gradients))
        return step(self)

    with mock.patch.object(Optimizer, "step", watched):
        yield seen


def run(method, out, *args, **options):
    """Returns each step's metrics, what the optimisers saw, and the samples by their step."""
    with watching_steps() as seen:
        metrics = list(trainer(method, out, *args, **options).steps())
    samples = {}
    for line in naive.read_lines(out / "samples.jsonl") if (out / "samples.jsonl").exists() else ():
        samples.setdefault(line["step"], []).append(line)
    return metrics, seen, samples


def logprobs(model, samples):
    """For each sample alone, at the temperature of `ROLLOUTS`."""
    return [naive.logprobs(model, s["prompt_ids"], s["completion_ids"], 0.7)[0] for s in samples]

"""Whole runs of several turns."""

import random

import pytest
import torch
from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast

from rl_engine.llm import GRPOConfig, GRPOTrainer, PPOConfig, PPOTrainer
from tests.llm import naive, tiny
from tests.llm.turns.scripted import call


class Chatter:
    """It draws from the global generator, as many environments do."""

    def __init__(self):
        self.reset("")

    def reset(self, answer):
        self.hint = f"{answer}{random.randrange(3)}"
        return self.hint

    def step(self, action):
        return self.hint, len(action) / 7, "z" in action


def chatter(out, method, resume=False, **settings):
    trainer, config = (PPOTrainer, PPOConfig) if method == "ppo" else (GRPOTrainer, GRPOConfig)
    small = {"prompts_per_step": 2, "group_size": 3, "max_new_tokens": 40, "max_turns": 3}
    stops = {"stop_strings": tuple("aeiou123"), "temperature": 0.7, "lr": 3e-3, "device": "cpu"}
    return trainer(
        tiny.model(),
        tiny.PROMPTS,
        [],
        config(**small, **stops, **settings),
        out=out,
        tokenizer=tiny.tokenizer(),
        eval_data=tiny.PROMPTS,
        environment=Chatter,
        resume=resume,
    )


@pytest.mark.parametrize(
    ("method", "settings"), [("grpo", {"packing": False}), ("ppo", {"chat": True})]
)
def test_a_resumed_run_equals_one_that_was_evaluated_on_the_way(method, settings, tmp_path):
    whole = chatter(tmp_path / "a", method, steps=3, eval_every=1, **settings)
    for metrics in whole.steps():
        assert metrics["logprob_gap"] < 1e-4
        assert metrics["turns"] > 1
        assert metrics["eval/turns"] > 0
    chatter(tmp_path / "b", method, steps=1, **settings).train()
    resumed = chatter(tmp_path / "b", method, resume=True, steps=3, **settings)
    resumed.train()
    torch.testing.assert_close(resumed.model.state_dict(), whole.model.state_dict(), rtol=0, atol=0)

    lines = naive.read_lines(tmp_path / "a/samples.jsonl")
    assert lines == naive.read_lines(tmp_path / "b/samples.jsonl")
    for line in lines:
        written = [line["completion_ids"][start:end] for start, end in line["turns"]]
        said = [tiny.tokenizer().decode(ids, skip_special_tokens=True) for ids in written]
        assert said == [message["content"] for message in line["messages"][::2]]
        assert len(line["logprobs"]) == sum(map(len, written))
        assert line["reward"] == pytest.approx(sum(map(len, said)) / 7)


class Box:
    def reset(self, seed):
        self.secret = random.Random(seed).choice("xy")

    def peek(self):
        return self.secret


@pytest.mark.slow
def test_a_model_learns_to_call_a_tool_and_to_use_its_answer(tmp_path):
    """Guessing scores a half. The whole call is one token, so that chance can find it."""
    words = ["<unk>", "<s>", "</s>", "x", "y", call("peek")]
    vocabulary = {word: i for i, word in enumerate(words)}
    core = Tokenizer(models.BPE(vocabulary, [], unk_token="<unk>", fuse_unk=True))
    core.decoder = decoders.Fuse()
    template = "{% for m in messages %}{{ '</s>' * (m.role != 'system') + m.content }}{% endfor %}"
    tokens = PreTrainedTokenizerFast(
        tokenizer_object=core, unk_token="<unk>", eos_token="</s>", chat_template=template
    )

    def right(completions, environments):
        pairs = zip(completions, environments, strict=True)
        return [float(chat[-1]["content"] == box.secret) for chat, box in pairs]

    config = GRPOConfig(
        steps=40,
        prompts_per_step=8,
        group_size=8,
        system_prompt="peek",
        stop_strings=("x", "y", "</tool_call>"),
        max_new_tokens=8,
        max_turns=2,
        lr=2e-3,
        entropy_coef=0.05,
        device="cpu",
    )
    data = [{"prompt": "?"}] * 64
    model = tiny.model(vocab_size=len(tokens), initializer_range=0.05)
    trainer = GRPOTrainer(
        model,
        data,
        [right],
        config,
        out=tmp_path,
        tokenizer=tokens,
        eval_data=data,
        environment=Box,
    )
    assert trainer.evaluate().metrics["reward"] < 0.65
    assert max(metrics["logprob_gap"] for metrics in trainer.steps()) < 1e-4
    after = trainer.evaluate().metrics
    assert after["reward"] > 0.85
    assert after["tool_calls"] > 0.85

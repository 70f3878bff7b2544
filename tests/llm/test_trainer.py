import json
import random
import re

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from rl_engine.errors import UserError
from rl_engine.llm import evaluate
from rl_engine.llm.data.dataset import load_eval_prompts
from rl_engine.runs import read_checkpoint
from tests.llm import naive, tiny


def count_e(completions):
    return [text.count("e") / 6 for text in completions]


def test_a_tiny_model_learns(tmp_path):
    settings = {"steps": 25, "group_size": 8, "lr": 1e-2, "temperature": 1.0}
    trainer = tiny.trainer(tmp_path, rewards=[count_e], eval_data=tiny.PROMPTS, **settings)
    assert trainer.evaluate().metrics["reward"] < 0.2
    last = trainer.train()
    assert last["reward"] > 0.8
    assert last["eval/reward"] > 0.9


def test_the_run_folder(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    tiny.save("start")
    # Defaults that transformers reads but refuses to write.
    defaults = {"eos_token_id": [2, 9], "temperature": 0.1, "top_k": 1}
    (tmp_path / "start/generation_config.json").write_text(json.dumps(defaults))
    chat = [{"prompt": [{"role": "user", "content": f"say {i}"}]} for i in range(3)]
    (tmp_path / "data.jsonl").write_text("\n".join(map(json.dumps, chat)))
    (tmp_path / "mine.py").write_text("def one(completions): return [1] * len(completions)")
    rewards, settings = [tiny.spread, "mine.py:one"], {"reward_weights": (0.5, 2), "group_size": 16}
    trainer = tiny.trainer("run", "start", "data.jsonl", rewards, seed=1, **settings)
    trainer.train()
    assert "step 2/2" in capsys.readouterr().out

    run = tmp_path / "run"
    config = json.loads((run / "config.json").read_text())
    assert config["algorithm"] == "grpo"
    assert (config["model"], config["data"]) == (f"{tmp_path}/start", f"{tmp_path}/data.jsonl")
    assert config["rewards"] == [None, f"{tmp_path}/mine.py:one"]
    assert type(trainer.config)(**config["config"]) == trainer.config
    assert config["backends"].keys() >= {
        "sample",
        "attention",
        "decode_attention",
        "linear_policy_loss",
    }

    samples, metrics = (naive.read_lines(run / f"{n}.jsonl") for n in ("samples", "metrics"))
    assert [(row["step"], row["weight_version"]) for row in samples] == [(1, 0)] * 32 + [
        (2, 1)
    ] * 32
    start, tokenizer = tiny.model(), tiny.tokenizer()
    for row in samples[:32]:
        ids = row["completion_ids"]
        assert row["prompt"] == tokenizer.decode(row["prompt_ids"])
        assert row["completion"] == tokenizer.decode(ids, skip_special_tokens=True)
        assert row["reward"] == pytest.approx(0.5 * tiny.spread([ids])[0] + 2)
        expected = naive.logprobs(start, row["prompt_ids"], ids, 0.7)[0]
        assert row["logprobs"] == pytest.approx(expected.tolist(), abs=2e-5)
    assert {row["completion_ids"][-1] for row in samples if row["finish_reason"] == "stop"} == {
        2,
        9,
    }
    assert [line["step"] for line in metrics] == [1, 2]
    assert metrics[0]["reward"] == pytest.approx(sum(row["reward"] for row in samples[:32]) / 32)
    assert metrics[1]["elapsed"] == pytest.approx(sum(line["step_seconds"] for line in metrics))

    saved = AutoModelForCausalLM.from_pretrained(run / "model")
    torch.testing.assert_close(saved.state_dict(), trainer.model.state_dict(), rtol=0, atol=0)
    assert "rl_engine" not in (run / "model/config.json").read_text()
    assert (saved.generation_config.top_k, saved.generation_config.eos_token_id) == (1, [2, 9])
    assert AutoTokenizer.from_pretrained(run / "model").chat_template == tokenizer.chat_template


def test_sampled_ids_are_not_tokenised_again(tmp_path):
    model = tiny.model("phi")
    with torch.no_grad():
        model.lm_head.bias[3:5] = 20  # "a" and "b", which the tokenizer would merge
    (metrics,) = tiny.trainer(tmp_path, model, steps=1, temperature=2.0).steps()
    rows = [
        row for row in naive.read_lines(tmp_path / "samples.jsonl") if "ab" in row["completion"]
    ]
    assert rows
    assert all(len(row["completion_ids"]) == len(row["completion"]) == 6 for row in rows)
    assert metrics["logprob_gap"] < 1e-5


@pytest.mark.parametrize("packing", [True, False])
def test_stop_strings_end_completions_and_their_last_token_is_trained(packing, tmp_path):
    model = tiny.model("phi")
    with torch.no_grad():
        model.lm_head.bias[[3, 4, 5, tiny.VOCAB_SIZE - 1]] = 20  # "a", "b", "c" and "ab"
    settings = {"stop_strings": ["ca", "bbb"], "temperature": 2.0, "group_size": 16}
    (metrics,) = tiny.trainer(tmp_path, model, steps=1, packing=packing, **settings).steps()
    rows, decode = naive.read_lines(tmp_path / "samples.jsonl"), tiny.tokenizer().decode
    for row in rows:
        assert not re.search("ca|bbb", decode(row["completion_ids"][:-1]))
        assert bool(re.search("ca|bbb", row["completion"])) == (row["finish_reason"] == "stop")
    assert any(row["completion"].endswith("cab") for row in rows)
    assert 0 < metrics["truncated_fraction"] < 1
    assert metrics["logprob_gap"] < 1e-5


def test_spare_rows_of_the_embedding_can_be_sampled(tmp_path):
    metrics = tiny.trainer(tmp_path, tiny.model(vocab_size=131)).train()
    samples = naive.read_lines(tmp_path / "samples.jsonl")
    assert any(max(row["completion_ids"]) >= tiny.VOCAB_SIZE for row in samples)
    assert metrics["logprob_gap"] < 1e-5 < metrics["grad_norm"]


def test_unscored_samples_are_counted_and_teach_nothing(tmp_path, caplog):
    def abstains(completions, trainer_state, log_metric):
        log_metric("step", 99)
        return [0.35 if trainer_state.global_step == 0 else None] + [None] * (len(completions) - 1)

    tiny.trainer(tmp_path, rewards=[abstains]).train()
    lines = naive.read_lines(tmp_path / "metrics.jsonl")
    found = [(m["step"], m["reward"], m["unscored"], m["grad_norm"]) for m in lines]
    assert found == [(1, 0.35, 5, 0), (2, None, 6, 0)]
    assert "step 2: no reward function scored" in caplog.text


def test_evaluation_leaves_training_alone_and_can_be_repeated_from_a_checkpoint(tmp_path):
    def noisy(completions):
        return [random.random() + float(torch.rand(())) + len(text) for text in completions]

    plain = tiny.trainer(tmp_path / "a", rewards=[noisy], steps=3)
    plain.train()
    settings = {"eval_every": 2, "eval_temperature": 0.9, "eval_prompts": 3, "eval_samples": 2}
    watched = tiny.trainer(
        tmp_path / "b", rewards=[noisy], steps=3, eval_data=tiny.PROMPTS, **settings
    )
    metrics = list(watched.steps())
    assert ["eval/reward" in line for line in metrics] == [False, True, True]
    torch.testing.assert_close(watched.model.state_dict(), plain.model.state_dict(), rtol=0, atol=0)

    weights = read_checkpoint(tmp_path / "b")[1]["model"]
    again = evaluate(tiny.model(), tiny.PROMPTS, [noisy], watched.config, tiny.tokenizer(), weights)
    assert again.metrics["reward"] == metrics[-1]["eval/reward"]
    assert len(again.samples) == 6


def test_a_task_named_as_eval_data_is_its_held_out_split(tmp_path):
    trainer = tiny.trainer(tmp_path, eval_data="arithmetic")
    alone = evaluate(tiny.model(), "arithmetic", [tiny.spread], trainer.config, tiny.tokenizer())
    assert trainer.evaluate().samples == alone.samples
    asked = [row["prompt"][0]["content"] for row in load_eval_prompts("arithmetic")]
    assert all(text in row["prompt"] for text, row in zip(asked, alone.samples, strict=True))


def test_a_loaded_model_finds_its_tokenizer(tmp_path):
    model = AutoModelForCausalLM.from_pretrained(tiny.save(tmp_path / "start"))
    trainer = tiny.trainer(tmp_path / "run", model, tokenizer=None)
    assert trainer.model is model
    assert trainer.tokenizer.get_vocab() == tiny.tokenizer().get_vocab()


def test_a_hook_added_to_the_head_later_reaches_the_loss(tmp_path):
    trainer = tiny.trainer(tmp_path / "run", steps=1)
    trainer.model.lm_head.register_forward_hook(lambda _, __, logits: logits * 2)
    assert trainer.train()["logprob_gap"] < 1e-5


def test_prefix_tuning_refuses_gradient_checkpointing(tmp_path):
    import peft

    config = peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    model = peft.get_peft_model(tiny.model(), config)
    with pytest.raises(UserError, match="prefix or prompt tuning"):
        tiny.trainer(tmp_path / "run", model, gradient_checkpointing=True)

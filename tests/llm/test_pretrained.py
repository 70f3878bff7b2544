import pytest

from rl_engine.llm import GRPOConfig, GRPOTrainer
from tests.llm import naive, tiny

pytestmark = pytest.mark.slow


def test_a_step_on_a_real_chat_model(tmp_path, monkeypatch):
    monkeypatch.setattr(
        "rl_engine.runs.driver.Driver._save", lambda *_, **__: None
    )  # 2 GB of files
    config = GRPOConfig(
        steps=1,
        prompts_per_step=2,
        group_size=2,
        max_new_tokens=16,
        temperature=0.7,
        lr=0.0,
        device="cpu",
    )
    questions = ["Say hello.", "What is 7 + 5? Answer with just the number."]
    data = [{"prompt": [{"role": "user", "content": text}]} for text in questions]
    model = "HuggingFaceTB/SmolLM2-135M-Instruct"
    trainer = GRPOTrainer(model, data, [tiny.spread], config, out=tmp_path)
    (metrics,) = trainer.steps()
    assert metrics["logprob_gap"] < 1e-4
    assert metrics["grad_norm"] > 0

    rows = naive.read_lines(tmp_path / "samples.jsonl")
    row = min((r for r in rows if r["finish_reason"] == "stop"), key=lambda r: len(r["prompt_ids"]))
    assert row["prompt"].endswith("<|im_start|>assistant\n")
    assert row["completion_ids"][-1] == trainer.tokenizer.convert_tokens_to_ids("<|im_end|>")
    expected = naive.logprobs(trainer.model, row["prompt_ids"], row["completion_ids"], 0.7)[0]
    assert row["logprobs"] == pytest.approx(expected.tolist(), abs=2e-4)

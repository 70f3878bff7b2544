"""A multimodal model, whose towers never run, on sharded ranks."""

import pytest
import torch

from rl_engine.llm.model import loading
from tests.llm import tiny


def train(out, **options):
    trainer = tiny.trainer(out, tiny.model("gemma3"), parallel="fsdp", kl_coef=0.1, **options)
    return trainer.train()["logprob_gap"]


@pytest.mark.parametrize("options", [{}, {"lora_rank": 2}], ids=["whole", "lora"])
def test_only_the_language_model_changes(options, two, tmp_path):
    assert max(two.run(train, tmp_path, weight_decay=0.5, **options)) < 1e-4
    saved = loading.load_model(tmp_path / "model", torch.device("cpu"))
    saved = saved.merge_and_unload() if options else saved
    before, after = tiny.model("gemma3").state_dict(), saved.state_dict()
    changed = [name for name in before if not before[name].equal(after[name])]
    assert changed
    assert all("language_model" in name or "lm_head" in name for name in changed)

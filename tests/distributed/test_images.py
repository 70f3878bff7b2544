"""Images on several ranks, of which one may have none in a step."""

import pytest
import torch

from rl_engine.llm import GRPOConfig, GRPOTrainer
from tests.distributed import runs
from tests.llm import tiny_vision
from tests.llm.test_image_runs import ROWS, Asks


def train(out, replay=None):
    settings = {"steps": 2, "prompts_per_step": 2, "group_size": 3, "max_new_tokens": 24}
    settings |= {"lr": 3e-3, "shuffle": False, "train_vision": True, "device": "cpu"}
    config = GRPOConfig(**settings, **runs.SMOOTH, stop_strings=tuple("abcdefgh"))
    model, processor = tiny_vision.model("qwen3_vl"), tiny_vision.processor("qwen3_vl")
    trainer = GRPOTrainer(model, ROWS, None, config, out=out, tokenizer=processor, environment=Asks)
    with runs.watching_rollouts(replay) as experiences:
        gap = trainer.train()["logprob_gap"]
    return runs.weights(model), experiences, gap


@pytest.mark.slow
def test_two_ranks_take_the_steps_of_one_process(two, tmp_path):
    (first, experiences, gap), (second, _, _) = two.run(train, tmp_path / "two")
    assert gap < 1e-4
    assert [sample.media is not None for sample in experiences[0].samples[::3]] == [False, True]
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    alone, _, gap = train(tmp_path / "one", experiences)
    assert gap < 1e-4
    torch.testing.assert_close(first, alone, rtol=0, atol=2e-5)
    name = "model.visual.merger.linear_fc2.weight"
    assert not torch.equal(first[name], tiny_vision.model("qwen3_vl").get_parameter(name))

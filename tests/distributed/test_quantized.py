"""A 4-bit base on data-parallel ranks."""

import os

import torch

from rl_engine.llm.model import loading
from tests.llm import tiny

IDS = torch.tensor([[4, 9, 30, 7, 12]])


def logits(model):
    with torch.no_grad():
        return model(input_ids=IDS).logits.tolist()


def train(out):
    model = tiny.model(seed=int(os.environ["RANK"]))  # as if drawn with no seed
    trainer = tiny.trainer(out, model, lora_rank=2, quantize="nf4")
    trainer.train()
    return logits(trainer.model)


def test_every_rank_has_the_first_ones_weights_and_scales(two, tmp_path):
    first, second = two.run(train, tmp_path)
    saved = loading.load_model(tmp_path / "model", torch.device("cpu"))
    assert first == second
    torch.testing.assert_close(logits(saved.eval()), first, rtol=0, atol=1e-5)

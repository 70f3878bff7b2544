import errno

import pytest
import torch

from rl_engine.errors import UserError
from rl_engine.llm import GRPOTrainer
from rl_engine.llm.model import loading
from rl_engine.runs import read_checkpoint, serialization
from tests.llm import naive, tiny


def assert_last_checkpoint(out, step):
    found, state = read_checkpoint(out)
    assert found == step
    assert all(weight.isfinite().all() for weight in state["model"].values())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"data": [{"question": "hi"}]}, "prompt"),
        ({"data": [{"prompt": "c" * 200}]}, "row 0: the prompt is too long"),
        ({"rewards": [lambda solution: []]}, "solution"),
        ({"reward_weights": (1, 2)}, "reward_weights"),
        ({"eval_every": 1}, "no eval data"),
        ({"eval_data": [{"prompt": "c" * 200}]}, "too long"),
        ({"loss_fn": lambda ratio: ratio}, "loss_fn needs the argument 'ratio'"),
        ({"device": "abacus"}, "cannot use device 'abacus'"),
        ({"device": "meta"}, "cannot use device 'meta'"),
        ({"policy": "./nowhere"}, "no model folder ./nowhere"),
        ({"policy": torch.nn.Linear(1, 1)}, "got Linear"),
        ({"tokenizer": None}, "pass its tokenizer"),
        ({"tokenizer": 5}, "or a tokenizer, got int"),
        ({"policy": tiny.model(is_encoder_decoder=True)}, "has an encoder and a decoder"),
    ],
)
def test_mistakes_are_found_before_the_weights_load(options, message, tmp_path, monkeypatch):
    monkeypatch.delattr(loading, "load_model")
    with pytest.raises(UserError, match=message):
        tiny.trainer(tmp_path / "run", **options)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("missing", ["config.json", "model.safetensors", "tokenizer*"])
def test_an_incomplete_model_folder_is_named(missing, tmp_path):
    folder = tiny.save(tmp_path / "start", "gpt2")
    for file in (tmp_path / "start").glob(missing):
        file.unlink()
    with pytest.raises(UserError, match=folder):
        tiny.trainer(tmp_path / "run", folder)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"advantage_fn": lambda rewards: rewards.flatten()}, r"\[2, 3\]; got \[6\]"),
        ({"advantage_fn": lambda rewards: rewards / 0}, "not finite"),
        ({"loss_fn": lambda logprobs: 1.0}, "got float"),
        ({"loss_fn": lambda advantages: advantages}, "no gradient"),
        ({"loss_fn": lambda logprobs: (logprobs, 3)}, "dict of numbers or tensors; got 3"),
        ({"loss_fn": lambda logprobs: (logprobs, {"a": "b"})}, "dict of numbers"),
    ],
)
def test_a_custom_function_that_returns_nonsense_is_named(options, message, tmp_path):
    with pytest.raises(UserError, match=f"{next(iter(options))} .*{message}"):
        tiny.trainer(tmp_path, **options).train()


def test_a_non_finite_gradient_is_not_applied(tmp_path):
    def overflows(logprobs):
        return logprobs * (torch.inf if trainer.step == 3 else 1.0)

    trainer = tiny.trainer(tmp_path, steps=5, checkpoint_every=2, loss_fn=overflows)
    with pytest.raises(UserError, match="gradient of step 4 is not finite"):
        trainer.train()
    assert_last_checkpoint(tmp_path, 2)
    assert all(weight.isfinite().all() for weight in trainer.model.parameters())
    assert not (tmp_path / "model").exists()


@pytest.mark.parametrize("leave", [False, True])
def test_ruined_weights_are_never_saved(leave, tmp_path):
    trainer = tiny.trainer(tmp_path, steps=5, checkpoint_every=2, keep_checkpoints=1)
    steps = trainer.steps()
    assert [next(steps)["step"] for _ in range(3)] == [1, 2, 3]
    trainer.model.lm_head.weight.data[5, 0] = torch.nan
    with pytest.raises(UserError, match=r"diverged.* after step 3"):
        trainer.close() if leave else next(steps)
    assert_last_checkpoint(tmp_path, 2)
    assert trainer.train()["step"] == 5


def test_a_full_disk_leaves_the_last_checkpoint_whole(tmp_path, monkeypatch):
    def full(tensors, path):
        path.write_bytes(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    trainer = tiny.trainer(tmp_path, steps=4, checkpoint_every=1, keep_checkpoints=1)
    steps = trainer.steps()
    next(steps)
    with monkeypatch.context() as patch:
        patch.setattr(serialization, "save_file", full)
        with pytest.raises(UserError, match="disk is full"):
            next(steps)
    assert_last_checkpoint(tmp_path, 1)
    trainer.train()
    assert [line["step"] for line in naive.read_lines(tmp_path / "metrics.jsonl")] == [1, 2, 3, 4]


def test_a_reward_that_fails_in_evaluation_loses_no_step(tmp_path):
    def by_answer(answer):
        return [float(text) for text in answer]

    held_out = [{"prompt": "hi", "answer": "many"}]
    with pytest.raises(UserError, match="'by_answer' raised ValueError"):
        tiny.trainer(tmp_path, rewards=[by_answer], eval_data=held_out).train()
    assert_last_checkpoint(tmp_path, 2)
    assert len(naive.read_lines(tmp_path / "metrics.jsonl")) == 2


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"out": None}, "out must be a path; got None"),
        ({"out": ""}, "out is empty"),
        ({"rewards": 5}, "a reward must be a function or a callable object; got 5"),
    ],
)
def test_an_argument_of_the_wrong_kind_is_named(changes, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UserError, match=message):
        GRPOTrainer(tiny.model(), tiny.PROMPTS, **{"rewards": "length", "out": "run", **changes})
    assert not any(tmp_path.iterdir())

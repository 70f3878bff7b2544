"""When one rank overflows or runs out of memory, all take the step again or all stop."""

from unittest import mock

import pytest
import torch

from rl_engine.errors import UserError
from rl_engine.llm import loss_scaling
from rl_engine.runs import read_checkpoint
from tests.distributed import runs
from tests.distributed.launching import Ranks, rank
from tests.llm import methods, outside, tiny


def train(out, method=outside.Squared, fails=(), **options):
    """Rank 1 runs out of memory in each of its passes whose number in step 2 is in `fails`."""
    trainer, passes = runs.trainer(method, out, steps=3, prompts_per_step=4, **options), []

    def watch(*_):
        if rank() == 1 and trainer.step == 1:
            passes.append(len(passes) + 1)
            if passes[-1] in fails:
                raise torch.OutOfMemoryError("CUDA out of memory")

    trainer.model.model.layers[0].register_forward_hook(watch)
    lines = runs.untimed(trainer.steps())
    return lines, runs.weights(trainer.model), trainer._objective.policy.budget


def test_all_ranks_try_again_when_one_runs_out_of_memory(two, tmp_path):
    lines, weights, budget = two.run(train, tmp_path / "a")[0]
    first, second = two.run(train, tmp_path / "b", fails=(1, 4))  # in prepare, and in the update
    assert first[2] == second[2] < budget
    assert first[0] == second[0] == [pytest.approx(line, rel=1e-3) for line in lines]
    torch.testing.assert_close(first[1], weights, rtol=0, atol=2e-6)


def test_all_ranks_save_when_nothing_smaller_is_left(two, tmp_path):
    for error in two.outcomes(train, tmp_path, fails=range(2, 99)):
        assert isinstance(error, UserError)
        assert "out of memory in the update of step 2" in str(error)
    assert read_checkpoint(tmp_path)[0] == 1
    assert [line["seen"] for line in two.run(train, tmp_path, resume=True)[0][0]] == [8, 12]


def failing_differently(logprobs):
    raise (KeyError("no such thing") if rank() else torch.OutOfMemoryError("CUDA out of memory"))


def test_another_error_comes_before_a_lack_of_memory(two, tmp_path):
    for error in two.outcomes(train, tmp_path, "grpo", loss_fn=failing_differently):
        assert "no such thing" in str(error)


@pytest.mark.slow
def test_amid_sharded_passes_the_error_is_raised_without_waiting(tmp_path):
    ranks = Ranks(2)
    try:
        ranks.start(train, tmp_path, "sft", fails=(1,), parallel="fsdp")
        assert "cannot run again. Free some memory" in str(ranks.outcome(1))
    finally:
        ranks.close()


def steep_on_one_rank(logprobs):
    return -logprobs * (100 if rank() else 1)


def in_fp16(out, parallel):
    options = {"loss_fn": steep_on_one_rank, "parallel": parallel, "steps": 1}
    with mock.patch.object(loss_scaling, "INITIAL_SCALE", 2.0**14):
        exact = runs.record("grpo", out / "a", **options)
        half = runs.record("grpo", out / "b", exact.experiences, precision="fp16", **options)
    return (
        half.metrics[0]["loss_scale"],
        half.metrics[0]["grad_norm"],
        exact.metrics[0]["grad_norm"],
    )


def test_the_ranks_agree_on_the_loss_scale(parallel, two, tmp_path):
    first, second = two.run(in_fp16, tmp_path, parallel)
    assert first == second
    assert first[0] < 2**14
    assert first[1] == pytest.approx(first[2], rel=0.01)


def in_8_bits(out, steps, **options):
    model = tiny.model(intermediate_size=160, num_hidden_layers=1)
    options = {"optimizer": "adamw-8bit", "resume": True, **runs.SMOOTH, **options}
    trainer = methods.trainer("sft", out, model, steps=steps, **options)
    trainer.train()
    return runs.weights(trainer.model)


@pytest.mark.slow
def test_8_bit_moments_go_from_two_ranks_to_one(two, tmp_path):
    pytest.importorskip("bitsandbytes")
    first, second = two.run(in_8_bits, tmp_path / "a", 2)
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    saved = read_checkpoint(tmp_path / "a")[1]["optimizer"]["moments"]
    assert "exp_avg_codes" in saved["model.layers.0.mlp.up_proj.weight"]
    whole = in_8_bits(tmp_path / "b", 3)
    torch.testing.assert_close(in_8_bits(tmp_path / "a", 3), whole, rtol=0, atol=1e-4)
    for error in two.outcomes(in_8_bits, tmp_path / "c", 1, parallel="fsdp"):
        assert "cannot be combined with --parallel fsdp" in str(error)

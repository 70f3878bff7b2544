"""Sharded layers run fused, and work through their MLPs in pieces, as whole ones do."""

import dataclasses
from unittest import mock

import pytest
import torch

from rl_engine.llm.model import tokenwise
from tests.distributed import runs
from tests.distributed.test_gradients import joined
from tests.llm import methods, naive
from tests.llm.model.test_fused import counting


def _gradients(out, mlp_tokens, **options):
    """The first step's gradients, and the most pieces that anything ran in."""
    trainer = runs.trainer("sft", out, steps=1, gradient_checkpointing=True, **options)
    policy, counts = trainer._policy, [1]
    policy.plan = dataclasses.replace(policy.plan, mlp_tokens=mlp_tokens)
    join = tokenwise.join

    with pytest.MonkeyPatch.context() as patch, methods.watching_steps() as seen:
        patch.setattr(tokenwise, "join", lambda x, *args: counts.append(len(x)) or join(x, *args))
        list(trainer.steps())
    return seen[0].gradients, max(counts)


def _fused_calls(out, **options):
    trainer = runs.trainer("sft", out, steps=1, parallel="fsdp", **options)
    with counting() as counts, mock.patch.object(torch.nn.Linear, "forward", autospec=True) as own:
        own.side_effect = lambda layer, x: torch.nn.functional.linear(x, layer.weight, layer.bias)
        list(trainer.steps())
    return counts, {call.args[0] for call in own.call_args_list} - {trainer.model.lm_head}


@pytest.mark.parametrize("options", [{}, {"lora_rank": 2}], ids=str)
def test_sharded_layers_run_fused(options, two, tmp_path):
    for counts, called in two.run(_fused_calls, tmp_path, **options):
        assert counts["layers"] == counts["mlps"] > 0
        assert not called


@pytest.mark.parametrize("options", [{"family": "qwen3_moe"}, {"lora_rank": 2}], ids=str)
def test_sharded_pieces_give_the_gradients_of_one_process(options, two, tmp_path):
    expected, _ = _gradients(tmp_path / "alone", 1024, **options)
    ranks = two.run(_gradients, tmp_path / "many", 3, parallel="fsdp", **options)
    assert all(pieces > 2 for _, pieces in ranks)
    found = {name: joined([own[name] for own, _ in ranks], x) for name, x in expected.items()}
    naive.assert_same_gradients(found, expected)

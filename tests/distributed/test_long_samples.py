"""Sharded layers work through their MLPs in pieces as whole ones do."""

import dataclasses

import pytest

from rl_engine.llm.model import tokenwise
from tests.distributed import runs
from tests.distributed.test_gradients import joined
from tests.llm import methods, naive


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


@pytest.mark.parametrize("options", [{"family": "qwen3_moe"}, {"lora_rank": 2}], ids=str)
def test_sharded_pieces_give_the_gradients_of_one_process(options, two, tmp_path):
    expected, _ = _gradients(tmp_path / "alone", 1024, **options)
    ranks = two.run(_gradients, tmp_path / "many", 3, parallel="fsdp", **options)
    assert all(pieces > 2 for _, pieces in ranks)
    found = {name: joined([own[name] for own, _ in ranks], x) for name, x in expected.items()}
    naive.assert_same_gradients(found, expected)

"""The packed engine's schedule, cache and graphs."""

import random
from dataclasses import replace
from itertools import groupby
from types import SimpleNamespace

import pytest
import torch
from torch.utils._pytree import tree_leaves

from rl_engine import backends
from rl_engine.llm.rollout import model_runner
from rl_engine.llm.rollout.packed import PackedRollout
from rl_engine.llm.rollout.sampling import SamplingParams
from rl_engine.llm.samples import Segment
from tests.conftest import Spy
from tests.llm import naive, tiny

SAMPLING = SamplingParams(
    completions=3, max_new_tokens=9, stop_ids=frozenset(range(2, 12)), temperature=0.7
)


def prompts(count, longest=12):
    draw = random.Random(count)
    lengths = [longest, *(draw.randint(1, longest) for _ in range(count - 1))]
    return [Segment(draw.choices(range(3, tiny.VOCAB_SIZE), k=n)) for n in lengths]


@pytest.fixture
def runners(monkeypatch):
    """Each model runner that is made, its cache full of NaN, with the batches that it was given."""
    made = []

    class Watched(model_runner.ModelRunner):
        def __init__(self, *args):
            super().__init__(*args)
            self.batches = []
            made.append(self)
            for part in tree_leaves(self.cache.layers):
                part.fill_(torch.nan)

        def load(self, rows):
            self.batches.append([row.completion.prompt for row in rows])
            return super().load(rows)

    monkeypatch.setattr("rl_engine.llm.rollout.packed.ModelRunner", Watched)
    return made


def test_waiting_rows_join_and_every_token_is_computed_once(runners, target):
    model, asked = tiny.model("gemma2"), prompts(16)
    rollout = PackedRollout(tiny.policy(model, micro_batch_tokens=14), 7)
    shapes = tiny.watch_shapes(model)
    samples = rollout.generate(asked, SAMPLING, 0)
    tokens = sum(len(p.ids) for p in asked) + sum(len(s.logprobs) - 1 for s in samples)
    assert sum(width for _, width in shapes) == tokens
    assert max(width for _, width in shapes) <= 14
    naive.assert_sampler_matches(model, samples)

    batches = runners[0].batches
    assert all(len(batch) == 7 for batch in batches[: len(batches) // 2])
    assert all(len(list(groupby(batch))) == len(set(batch)) for batch in batches)


def test_the_cache_does_not_grow_with_the_prompts_and_is_given_back(runners):
    rollout = PackedRollout(tiny.policy(tiny.model()), 6)
    for count in (6, 60):
        samples = rollout.generate([Segment([5] * 10) for _ in range(count)], SAMPLING, 0)
        assert len(samples) == 3 * count
    assert [made.cache.slots for made in runners] == [1 + 6 * 8 + 6 * 10] * 2
    assert rollout._runner is None


def test_groups_wait_while_stragglers_fill_the_room_for_prompts(runners):
    model = tiny.model()
    rollout = PackedRollout(tiny.policy(model), 8)
    sampling = SamplingParams(
        completions=8, max_new_tokens=5, stop_ids=frozenset(range(36)), temperature=0.7
    )
    samples = rollout.generate([Segment([5 + i] * 6) for i in range(10)], sampling, 0)
    assert max(len(set(batch)) for batch in runners[0].batches) == 3
    naive.assert_sampler_matches(model, samples)


def capture_on_the_cpu(step, rewind):
    """Like a CUDA graph, it replays the operators on the same tensors and runs no Python."""
    rewind()
    with Spy() as spy:
        step()
    waits = {"aten::_local_scalar_dense", "aten::nonzero", "aten::equal", "aten::is_nonzero"}
    if waits & {operator._schema.name for operator, *_ in spy.calls}:
        raise RuntimeError("called a synchronizing operation\nand more")

    def replay():
        for operator, args, kwargs, outputs in spy.calls:
            again = operator(*args, **kwargs)
            for old, new in zip(tree_leaves(outputs), tree_leaves(again), strict=True):
                if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)

    return SimpleNamespace(replay=replay)


def with_graphs(policy, batch_size, monkeypatch):
    monkeypatch.setattr("rl_engine.llm.rollout.sampling._CPU_BURST", 4)
    policy.plan = replace(policy.plan, keeps_cache=True)
    rollout, captures = PackedRollout(policy, batch_size), []
    rollout._graphs.enabled = True
    rollout._graphs._capture = lambda *args: captures.append(args) or capture_on_the_cpu(*args)
    return rollout, captures


@pytest.mark.parametrize(
    ("family", "precision"), [("gemma2", "fp32"), ("gpt2", "fp32"), ("qwen2", "bf16")]
)
def test_graphs_serve_later_steps_and_follow_the_weights(family, precision, runners, monkeypatch):
    model = tiny.model(family)
    rollout, captures = with_graphs(tiny.policy(model, precision=precision), 11, monkeypatch)

    def check(asked):
        samples = rollout.generate(asked, replace(SAMPLING, stop_ids=frozenset()), 0)
        naive.assert_sampler_matches(model, samples, 0.2 if precision == "bf16" else 2e-5)
        return len(runners), len(captures)

    with torch.inference_mode():
        assert check(prompts(6)) == (1, 2)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.mul_(0.8)
    assert check(prompts(5)) == (1, 2)
    assert check(prompts(6, longest=50)) == (2, 4)
    for parameter in model.parameters():
        parameter.data = parameter.data * 1.2
    assert check(prompts(6)) == (3, 6)


def test_a_step_that_waits_for_the_device_runs_eagerly_with_one_line(monkeypatch, caplog):
    model = tiny.model()
    rollout, captures = with_graphs(tiny.policy(model), 11, monkeypatch)
    with backends.use("torch"):
        for _ in range(2):
            naive.assert_sampler_matches(model, rollout.generate(prompts(4), SAMPLING, 0))
    assert len(captures) == 1
    assert [line.endswith("synchronizing operation") for line in caplog.messages] == [True]
    assert rollout._runner is None

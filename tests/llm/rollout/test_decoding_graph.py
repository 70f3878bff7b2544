"""A decoding step's graph draws its own tokens, on the stand-in device."""

from dataclasses import replace
from itertools import groupby

import pytest
import torch

from rl_engine.llm.model.policy import DivergedError
from rl_engine.llm.rollout import decoding_batch
from rl_engine.llm.rollout.cuda_graphs import padded_size
from rl_engine.llm.rollout.packed import PackedRollout
from rl_engine.llm.rollout.padded import PaddedRollout
from rl_engine.llm.rollout.sampling import SamplingParams
from tests.conftest import Spy
from tests.gpu import standin
from tests.gpu.standin.graphs import Graph
from tests.llm import naive, tiny
from tests.llm.rollout.test_packed import prompts
from tests.llm.rollout.test_small_cache import on_the_gpu, planned, tokens

SAMPLING = SamplingParams(completions=3, max_new_tokens=14, stop_ids={2, 3, 4}, temperature=0.7)
SHALLOW = {"num_hidden_layers": 1}


def engine(**plan):
    return PackedRollout(planned(on_the_gpu(**SHALLOW), keeps_cache=True, **plan))


def noting(monkeypatch, owner, name, note):
    original = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args: (note(), original(*args))[1])


@pytest.mark.parametrize("rows", [4, 16], ids=["backlog", "one-batch"])
def test_each_setting_has_its_own_graphs_and_draws_as_with_none(rows, monkeypatch):
    model, asked, captures = tiny.model(**SHALLOW), prompts(3), []
    settings = [SAMPLING, replace(SAMPLING, temperature=0.0), replace(SAMPLING, top_k=3)]
    plain = PaddedRollout(tiny.policy(model))
    expected = [tokens(plain.generate(asked, sampling, 5)) for sampling in settings]
    noting(monkeypatch, Graph, "capturing", lambda: captures.append(1))
    with standin.cuda():
        rollout = engine(rollout_rows=rows)
        found = [rollout.generate(asked, sampling, 5) for sampling in settings]
        first = len(captures)
        again = [rollout.generate(asked, sampling, 5) for sampling in settings[:2]]
    assert [*map(tokens, found + again)] == expected + expected[:2]
    assert len(captures) == first >= len(settings)
    naive.assert_sampler_matches(model, found[0] + found[2])


def test_a_burst_is_only_replays_and_the_next_is_launched_before_it_is_read(monkeypatch):
    sampling, events = replace(SAMPLING, stop_ids=frozenset()), []
    with standin.cuda():
        rollout = engine()
        rollout.generate(prompts(2), sampling, 0)
        with Spy() as spy:
            noting(monkeypatch, Graph, "replay", lambda: events.append(len(spy.calls)))
            noting(monkeypatch, decoding_batch.Drawn, "lists", lambda: events.append("read"))
            rollout.generate(prompts(2), sampling, 0)
    # Replays that are equal events have no operator between them.
    runs = [x if x == "read" else len(list(alike)) for x, alike in groupby(events)]
    assert runs == [4, 4, "read", 4, "read", 1, "read"]


def test_a_step_has_three_launches_besides_the_model_and_the_sampling_kernel():
    with standin.cuda():
        rollout = engine()
        rollout.generate(prompts(1), replace(SAMPLING, max_new_tokens=2), 0)
        runner, logits = rollout._runner, torch.zeros(1, 8, tiny.VOCAB_SIZE, device="cuda")
        runner._run = lambda *_: logits
        with standin.launches() as names:
            runner._step(runner._batch, SAMPLING, None)
    assert [x for x in names if x != "sampling.sample"] == ["index_select", "index_copy", "add"]


def test_a_stored_run_draws_from_its_generator_one_step_at_a_time():
    sampling = replace(SAMPLING, stop_ids=frozenset(), keyed_draws=False)
    with standin.cuda():
        rollout = engine()
        rollout._policy.model.lm_head.weight.data.zero_()
        samples = rollout.generate(prompts(2), sampling, 9)
        options = {"generator": torch.Generator("cuda").manual_seed(9), "device": "cuda"}
        numbers = [torch.rand(6, dtype=torch.float64, **options) for _ in range(14)]
        expected = (torch.stack(numbers, 1) * tiny.VOCAB_SIZE).long().tolist()
    assert [sample.completion_ids for sample in samples] == expected


def test_logits_that_stop_being_finite_under_a_graph_are_reported():
    with standin.cuda():
        rollout = engine()
        # No prompt has this token, so only decoding meets it.
        rollout._policy.model.get_input_embeddings().weight.data[1] = torch.nan
        rollout._policy.model.lm_head.weight.data.zero_()
        with pytest.raises(DivergedError):
            rollout.generate(prompts(5), replace(SAMPLING, stop_ids=frozenset()), 0)


def test_few_sizes_get_a_graph_and_large_ones_have_little_padding():
    sizes = {rows: padded_size(rows) for rows in range(1, 1025)}
    assert sorted({*sizes.values()})[:10] == [8, 16, 32, 64, 96, 128, 160, 192, 224, 256]
    assert all(rows <= size < 1.25 * rows + 32 for rows, size in sizes.items())

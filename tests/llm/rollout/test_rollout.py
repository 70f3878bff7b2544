"""What both engines promise."""

import pytest
import torch

from rl_engine.llm.rollout import sampling
from rl_engine.llm.rollout.packed import PackedRollout
from rl_engine.llm.rollout.padded import PaddedRollout
from rl_engine.llm.rollout.sampling import SamplingParams
from rl_engine.llm.samples import Segment
from tests.llm import naive, tiny

PROMPTS = [
    Segment([4, 5, 6]),
    Segment([9, 2, 8, 7, 30, 31, 32, 5]),
    Segment([11]),
    Segment([7, 8, 9]),
]
STOP_IDS = frozenset(range(2, 10))  # many, so that rows finish at different times


@pytest.fixture(params=[PackedRollout, PaddedRollout])
def make_rollout(request):
    return lambda model, size=64, **settings: request.param(tiny.policy(model, **settings), size)


def generate(rollout, seed=1, **options):
    defaults = {"completions": 3, "max_new_tokens": 7, "stop_ids": STOP_IDS, "temperature": 0.7}
    return rollout.generate(PROMPTS, SamplingParams(**defaults | options), seed)


def assert_exact(model, samples):
    assert [s.leaf.parent for s in samples] == [prompt for prompt in PROMPTS for _ in range(3)]
    naive.assert_sampler_matches(model, samples)
    for sample in samples:
        ids = sample.completion_ids
        assert not STOP_IDS.intersection(ids[:-1])
        assert sample.finish_reason == ("stop" if ids[-1] in STOP_IDS else "length")
        assert sample.finish_reason == "stop" or len(ids) == 7


@pytest.mark.parametrize("family", tiny.PACKABLE)
def test_packed_logprobs_are_those_of_each_sequence_alone(family):
    model = tiny.model(family)
    samples = generate(PackedRollout(tiny.policy(model), 5))
    assert len({len(sample.logprobs) for sample in samples}) > 1
    assert_exact(model, samples)


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_padded_logprobs_are_those_of_each_sequence_alone(family):
    model = tiny.model(family)
    rollout = PaddedRollout(tiny.policy(model, packing=False), 64)
    shapes = tiny.watch_shapes(model)
    samples = generate(rollout)
    if family != "rwkv":  # whose state is a bare list, so that it runs with no cache
        assert shapes[-1][1] == 1
    assert len({len(sample.logprobs) for sample in samples}) > 1
    assert_exact(model, samples)


def test_each_prompt_is_prefilled_once_and_finished_rows_leave(make_rollout):
    model = tiny.model()
    rollout = make_rollout(model)
    shapes, head_rows = tiny.watch_shapes(model), []
    model.lm_head.register_forward_hook(lambda _, args, out: head_rows.append(out[..., 0].numel()))
    lengths = [len(sample.logprobs) for sample in generate(rollout)]
    running = [sum(n > t for n in lengths) for t in range(1, max(lengths))]
    if isinstance(rollout, PackedRollout):
        assert shapes == [(1, 3 + 8 + 1 + 3)] + [(1, rows) for rows in running]
    else:
        assert shapes == [(4, 8)] + [(rows, 1) for rows in running]
    assert head_rows == [4, *running]


@pytest.mark.parametrize("batch_size", [1, 2, 7])
def test_the_batch_is_bounded(batch_size, make_rollout):
    model = tiny.model("gpt2")
    rollout, rows = make_rollout(model, batch_size), []
    with model.lm_head.register_forward_hook(lambda _, args, out: rows.append(out[..., 0].numel())):
        samples = generate(rollout)
    assert max(rows) <= batch_size
    assert_exact(model, samples)


def test_rows_that_run_on_between_checks_are_cut_at_their_stop(make_rollout, monkeypatch):
    monkeypatch.setattr(sampling, "_CPU_BURST", 4)  # as on a GPU
    model = tiny.model("gpt2", max_position_embeddings=8 + 7)
    assert_exact(model, generate(make_rollout(model, 5)))


def test_one_new_token_needs_no_decoding(make_rollout):
    model = tiny.model()
    samples = generate(make_rollout(model, 2), max_new_tokens=1)
    assert [len(sample.logprobs) for sample in samples] == [1] * 12
    naive.assert_sampler_matches(model, samples)


def test_a_model_that_ignores_the_mask_gets_no_padding():
    model = tiny.model()
    model.register_forward_pre_hook(
        lambda _, args, kwargs: (args, kwargs | {"attention_mask": None}), with_kwargs=True
    )
    assert_exact(model, generate(PaddedRollout(tiny.policy(model), 64)))


@pytest.mark.parametrize("family", ["qwen2", "gpt2"])
def test_bf16_reads_fresh_copies_of_the_products_weights(family, make_rollout):
    model = tiny.model(family)
    rollout, own, seen = make_rollout(model, precision="bf16"), list(model.parameters()), set()
    generate(rollout)
    with torch.no_grad():
        model.lm_head.weight.mul_(1.5)
    embedding = model.get_input_embeddings()
    with model.lm_head.register_forward_pre_hook(
        lambda head, _: seen.add((head.weight.dtype, embedding.weight.dtype))
    ):
        samples = generate(rollout)
    assert seen == {(torch.bfloat16, torch.float32)}
    assert all(a is b for a, b in zip(model.parameters(), own, strict=True))
    naive.assert_sampler_matches(model, samples, tolerance=0.2)


def test_a_product_that_insists_on_fp32_keeps_its_weights(make_rollout):
    class InFp32(torch.nn.Linear):
        def forward(self, x):
            with torch.autocast("cpu", enabled=False):
                return x.float() @ self.weight.T

    model = tiny.model()
    model.model.layers[0].mlp.up_proj.__class__ = InFp32
    samples = generate(make_rollout(model, precision="bf16"))
    naive.assert_sampler_matches(model, samples, tolerance=0.2)


def test_greedy_decoding_matches_generate_and_ignores_the_models_defaults(make_rollout):
    model = tiny.model().eval()
    expected = [
        model.generate(torch.tensor([p.ids]), max_new_tokens=7, do_sample=False, eos_token_id=None)
        for p in PROMPTS
    ]
    model.generation_config.update(repetition_penalty=5.0, top_k=1, suppress_tokens=[*range(25)])
    rollout = make_rollout(model)
    greedy = generate(rollout, temperature=0.0, completions=1, stop_ids=frozenset())
    assert [s.ids for s in greedy] == [ids[0].tolist() for ids in expected]
    assert len({tuple(s.ids) for s in generate(rollout)}) > len(PROMPTS)


@pytest.mark.parametrize("narrow", [{"top_k": 1}, {"top_p": 1e-6}, {"min_p": 1.0}])
def test_filters_shape_the_draw_but_not_the_logprobs(narrow, make_rollout):
    model = tiny.model()
    rollout = make_rollout(model)
    samples = generate(rollout, **narrow)
    assert [s.ids for s in samples] == [s.ids for s in generate(rollout, temperature=0.0)]
    assert_exact(model, samples)


def test_draws_depend_on_the_seed_alone_and_follow_the_weights(make_rollout):
    model = tiny.model("qwen2")
    rollout = make_rollout(model)
    state = torch.get_rng_state()
    first, again, other = ([s.ids for s in generate(rollout, seed)] for seed in (1, 1, 2))
    assert first == again != other
    assert torch.equal(torch.get_rng_state(), state)

    with torch.no_grad():
        model.lm_head.weight.mul_(1.5)
    rollout.sync(4)
    samples = generate(rollout)
    assert {sample.weight_version for sample in samples} == {4}
    assert_exact(model, samples)

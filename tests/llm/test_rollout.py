import pytest
import torch

from rl_engine.llm import GRPOConfig, loading
from rl_engine.llm.policy import Policy
from rl_engine.llm.rollout import PaddedRollout, Sampling
from rl_engine.llm.samples import Segment
from tests.llm import naive, tiny

PROMPTS = [
    Segment([4, 5, 6]),
    Segment([9, 2, 8, 7, 30, 31, 32, 5]),
    Segment([11]),
    Segment([7, 8, 9]),
]
STOP_IDS = frozenset(range(2, 10))  # many, so that rows finish at different times


def make_rollout(model, batch_size=64):
    policy = Policy(loading.load_model(model, torch.device("cpu")), GRPOConfig())
    return PaddedRollout(policy, batch_size)


def generate(rollout, seed=1, **options):
    defaults = {"completions": 3, "max_new_tokens": 7, "stop_ids": STOP_IDS, "temperature": 0.7}
    return rollout.generate(PROMPTS, Sampling(**defaults | options), seed)


def watch_shapes(model):
    shapes = []
    model.get_input_embeddings().register_forward_pre_hook(
        lambda _, args: shapes.append(tuple(args[0].shape))
    )
    return shapes


def assert_exact(model, samples):
    assert [s.leaf.parent for s in samples] == [prompt for prompt in PROMPTS for _ in range(3)]
    for sample in samples:
        ids = sample.completion_ids
        expected = naive.logprobs(model, sample.prompt_ids, ids, 0.7)[0]
        assert sample.logprobs == pytest.approx(expected.tolist(), abs=2e-5)
        assert not STOP_IDS.intersection(ids[:-1])
        assert sample.finish_reason == ("stop" if ids[-1] in STOP_IDS else "length")
        assert sample.finish_reason == "stop" or len(ids) == 7


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_logprobs_are_those_of_each_sequence_alone(family):
    model = tiny.model(family)
    rollout = make_rollout(model)
    shapes = watch_shapes(model)
    samples = generate(rollout)
    if family != "rwkv":  # whose state is a bare list, so that it runs with no cache
        assert shapes[-1][1] == 1
    assert len({len(sample.logprobs) for sample in samples}) > 1
    assert_exact(model, samples)


def test_each_prompt_is_prefilled_once_and_finished_rows_leave():
    model = tiny.model()
    rollout = make_rollout(model)
    shapes = watch_shapes(model)
    lengths = [len(sample.logprobs) for sample in generate(rollout)]
    assert shapes == [(4, 8)] + [(sum(n > t for n in lengths), 1) for t in range(1, max(lengths))]


@pytest.mark.parametrize("batch_size", [2, 7])
def test_the_batch_is_bounded(batch_size):
    model = tiny.model("gpt2")
    rollout = make_rollout(model, batch_size)
    shapes = watch_shapes(model)
    samples = generate(rollout)
    assert max(rows for rows, _ in shapes) <= batch_size
    assert_exact(model, samples)


def test_rows_that_run_on_between_checks_are_cut_at_their_stop():
    model = tiny.model()
    rollout = make_rollout(model)
    rollout._check_every = 3  # as on a GPU
    assert_exact(model, generate(rollout))


def test_a_model_that_ignores_the_mask_gets_no_padding():
    model = tiny.model()
    model.register_forward_pre_hook(
        lambda _, args, kwargs: (args, kwargs | {"attention_mask": None}), with_kwargs=True
    )
    assert_exact(model, generate(make_rollout(model)))


def test_greedy_decoding_matches_generate_and_ignores_the_models_defaults():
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
def test_filters_shape_the_draw_but_not_the_logprobs(narrow):
    model = tiny.model()
    rollout = make_rollout(model)
    samples = generate(rollout, **narrow)
    assert [s.ids for s in samples] == [s.ids for s in generate(rollout, temperature=0.0)]
    assert_exact(model, samples)


def test_draws_depend_on_the_seed_alone_and_follow_the_weights():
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

"""A group that is split runs its prompt once, and gets the gradients of each sample alone."""

import dataclasses
import gc
import random
import weakref

import peft
import pytest
import torch

from rl_engine.errors import UserError
from rl_engine.llm.model.batching import token_places
from rl_engine.llm.samples import Sample, Segment
from tests.llm import methods, naive, tiny


def words(draw, count):
    return draw.choices(range(3, tiny.VOCAB_SIZE - 2), k=count)


def chosen(ids, parent):
    return Segment(ids, parent, [0.0] * len(ids))


def group(prompt, size, length):
    """No two completions begin alike."""
    draw = random.Random(0)
    root = Segment(words(draw, prompt))
    leaves = (chosen([3 + i, *words(draw, length - 1)], root) for i in range(size))
    return [Sample(leaf, "stop", 0) for leaf in leaves]


def forest(seed):
    """Groups with shared turns, given and empty segments, and prompts of one or two segments."""
    draw, samples = random.Random(seed), []
    for length in (draw.randint(8, 20), draw.randint(1, 9)):
        prompt = Segment(words(draw, length))
        segments = [Segment(words(draw, 3), prompt) if draw.random() < 0.5 else prompt]
        for i in range(7):
            ids, parent = (
                words(draw, draw.randint(i < 3, 5)),
                draw.choice(segments[: max(i - 1, 1)]),
            )
            segments.append(chosen(ids, parent) if i < 3 or i % 2 else Segment(ids, parent))
            if (sample := Sample(segments[-1], "stop", 0)).logprobs:
                samples.append(sample)
    draw.shuffle(samples)
    return samples


def alone(model, samples):
    """The log-probs of all the trained tokens, from each sample by itself."""
    rows = (naive.logprobs(model, s.ids[:1], s.ids[1:], 0.7)[0] for s in samples)
    masks = (torch.tensor(sample.loss_mask[1:]) for sample in samples)
    return torch.cat([row[mask] for row, mask in zip(rows, masks, strict=True)]).float()


def weighted(logprobs, index=None):
    index = torch.arange(len(logprobs)) if index is None else index
    return (logprobs * (index.cos() + 0.5)).sum()


def update(policy, samples, loss=None):
    """Return the gradients of `loss(batch)`, by default of the weighted log-probs."""

    def work(batch):
        (loss(batch) if loss else weighted(policy.logprobs(batch)[0], batch.index)).backward()

    policy.for_each_batch(token_places(samples), work)
    return naive.gradients(policy.model)


def expected_gradients(model, samples):
    weighted(alone(model, samples)).backward()
    return naive.gradients(model)


def tokens_in(shapes):
    return sum(rows * length for rows, length in shapes)


def assert_matches(policy, samples):
    expected = expected_gradients(policy.model, samples)
    with torch.no_grad():
        torch.testing.assert_close(
            policy.score(samples), alone(policy.model, samples), rtol=0, atol=2e-5
        )
    shapes = tiny.watch_shapes(policy.model)
    naive.assert_same_gradients(update(policy, samples), expected)
    repeated = sum(b.input_ids.numel() for b in policy.micro_batches(token_places(samples)))
    assert tokens_in(shapes) < repeated


def with_lora(targets, **options):
    config = peft.LoraConfig(r=2, target_modules=targets, init_lora_weights=False, **options)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return peft.get_peft_model(tiny.model(), config)


QUICK = ["llama", "qwen2", "qwen3_moe", "gemma2", "gpt2", "gemma4"]
OTHERS = [x for x in (*tiny.PACKABLE, "gemma3", "qwen3_vl") if x not in QUICK]
MEMORY = [{}, {"gradient_checkpointing": True}, {"offload_activations": True}]


@pytest.mark.parametrize(
    "family", QUICK + [pytest.param(x, marks=pytest.mark.slow) for x in OTHERS]
)
def test_random_trees_and_budgets(family):
    for seed, memory in enumerate(MEMORY, len(family)):
        budget = random.Random(seed).choice([1, 14, 19])
        policy = tiny.policy(tiny.model(family), micro_batch_tokens=budget, **memory)
        policy.plan = dataclasses.replace(policy.plan, mlp_tokens=2 if seed % 2 else 1024)
        assert_matches(policy, forest(seed))


@pytest.mark.parametrize("memory", MEMORY[:2], ids=str)
@pytest.mark.parametrize(
    ("targets", "options"),
    [(["q_proj"], {}), (["v_proj", "lm_head"], {}), (["up_proj"], {"layers_to_transform": [1]})],
    ids=["no gradient for the first keys", "on the head", "no gradient for any key"],
)
def test_adapters(targets, options, memory):
    policy = tiny.policy(with_lora(targets, **options), micro_batch_tokens=12, **memory)
    assert_matches(policy, forest(1))


@pytest.mark.parametrize("budget", [1, 1024, 1600, 3000, 3064])
def test_the_prompt_runs_once_at_any_budget(budget):
    model = tiny.model(max_position_embeddings=2048, num_hidden_layers=1)
    policy, samples = tiny.policy(model, micro_batch_tokens=budget), group(1024, 8, 256)
    shapes = tiny.watch_shapes(policy.model)
    for run in (update, type(policy).score):
        shapes.clear()
        run(policy, samples)
        # Each part but the first repeats the prompt's last token.
        assert tokens_in(shapes) == 3064 + max(len(shapes) - 2, 0)
        assert tokens_in(shapes[:1]) + max(n for _, n in [(0, 0), *shapes[1:]]) <= max(budget, 1279)


@pytest.mark.parametrize("family", ["gemma2", "gpt2"])
def test_a_long_prompt(family):
    policy = tiny.policy(tiny.model(family, max_position_embeddings=512), micro_batch_tokens=320)
    assert_matches(policy, group(300, 5, 9))


def test_a_short_prompt_is_repeated():
    policy = tiny.policy(tiny.model(), micro_batch_tokens=100)
    shapes = tiny.watch_shapes(policy.model)
    update(policy, group(4, 8, 21))
    assert shapes == [(1, 84)] * 2


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_in_16_bits_many_parts_are_as_accurate_as_one_pass(precision):
    samples = group(30, 40, 3)
    expected, errors = expected_gradients(tiny.model(), samples), []
    for budget in (1000, 1):
        policy = tiny.policy(tiny.model(), micro_batch_tokens=budget, precision=precision)
        found = update(policy, samples)
        errors.append(sum((found[name] - x).square().sum() for name, x in expected.items()).sqrt())
    assert errors[1] < 1.5 * errors[0]


def test_a_loss_may_make_several_passes_and_use_another_model():
    policy, other = (tiny.policy(tiny.model(seed=i), micro_batch_tokens=1) for i in range(2))
    samples = group(12, 3, 4)
    expected = [expected_gradients(x.model, samples) for x in (policy, other)]

    def loss(batch):
        through_logits = (policy.chosen_logits(batch) / 0.7).log_softmax(1)
        mine = policy.logprobs(batch)[0] + through_logits.gather(1, batch.tokens[:, None])[:, 0]
        return weighted(mine / 2 + other.logprobs(batch)[0], batch.index)

    shapes = tiny.watch_shapes(policy.model)
    naive.assert_same_gradients(update(policy, samples, loss), expected[0])
    naive.assert_same_gradients(naive.gradients(other.model), expected[1])
    assert tokens_in(shapes) == 11 + 2 * 3 * 4


@pytest.mark.parametrize("differentiates", [False, True])
def test_a_pass_with_other_weights_does_not_use_the_kept_keys(differentiates):
    policy = tiny.policy(with_lora(["k_proj", "v_proj"]), micro_batch_tokens=1)
    samples, zeros = group(12, 3, 4), {n: 0 * x for n, x in policy.snapshot().items()}
    adapted, base = alone(policy.model, samples), alone(tiny.model(), samples)

    def work(batch):
        torch.testing.assert_close(policy.logprobs(batch)[0], adapted[batch.index])
        for without in (policy.model.disable_adapter(), policy.frozen_as(zeros)):
            with without:
                torch.testing.assert_close(policy.logprobs(batch)[0], base[batch.index])

    with torch.set_grad_enabled(differentiates):
        policy.for_each_batch(token_places(samples), work)


def test_a_batch_that_is_kept_stands_alone():
    policy, samples = tiny.policy(tiny.model(), micro_batch_tokens=1), group(12, 3, 4)
    expected, batches = expected_gradients(policy.model, samples), []
    policy.for_each_batch(token_places(samples), batches.append)
    for batch in batches:
        weighted(policy.logprobs(batch)[0], batch.index).backward()
    naive.assert_same_gradients(naive.gradients(policy.model), expected)

    weighted(
        policy.for_each_token(token_places(samples), lambda b: policy.logprobs(b)[0])
    ).backward()
    naive.assert_same_gradients(naive.gradients(policy.model), expected)


def test_a_loss_may_ask_for_the_gradient_of_its_own_micro_batch():
    policy, samples = tiny.policy(tiny.model(), micro_batch_tokens=1), group(12, 3, 4)
    expected, found = expected_gradients(policy.model, samples), []
    name, weight = next(policy.model.named_parameters())

    def loss(batch):
        total = weighted(policy.logprobs(batch)[0], batch.index)
        found.extend(torch.autograd.grad(total, weight, retain_graph=True))
        return total

    naive.assert_same_gradients(update(policy, samples, loss), expected)
    naive.assert_same_gradients({name: sum(found)}, {name: expected[name]})


def test_a_gradient_that_would_miss_the_prompt_is_refused():
    policy, places = tiny.policy(tiny.model(), micro_batch_tokens=1), token_places(group(12, 3, 4))
    kept = []

    def both(batch):
        policy.logprobs(batch)[0].sum().backward()
        torch.autograd.grad(policy.logprobs(batch)[0].sum(), list(policy.model.parameters()))

    with pytest.raises(UserError, match="--micro-batch-tokens"):
        policy.for_each_batch(places, both)
    policy.for_each_batch(places, lambda batch: kept.append(policy.logprobs(batch)[0].sum()))
    with pytest.raises(UserError, match="keep a graph"):
        kept[0].backward()


def test_scoring_in_a_loss_sees_weights_that_were_changed_in_place():
    policy, samples = tiny.policy(tiny.model(), micro_batch_tokens=1), group(12, 3, 4)
    weight = policy.model.model.layers[0].self_attn.v_proj.weight.data
    expected = []
    for _ in range(2):
        weight.neg_()
        expected.append(alone(policy.model, samples))

    def work(batch):
        for logprobs in expected:
            weight.neg_()
            torch.testing.assert_close(policy.logprobs(batch)[0], logprobs[batch.index])

    policy.in_loss = True
    with torch.no_grad():
        policy.for_each_batch(token_places(samples), work)


def test_a_layer_that_attends_twice_repeats_the_prompt():
    model = tiny.model()
    model.model.layers[1] = model.model.layers[0]
    policy, samples = tiny.policy(model, micro_batch_tokens=1), group(12, 3, 4)
    expected = expected_gradients(policy.model, samples)
    naive.assert_same_gradients(update(policy, samples), expected)


@pytest.mark.parametrize("memory", MEMORY[:2], ids=str)
@pytest.mark.parametrize("failing_pass", [0, 2])
def test_an_exception_leaves_nothing_behind(failing_pass, memory):
    policy, samples = tiny.policy(tiny.model(), micro_batch_tokens=1, **memory), group(12, 3, 4)
    expected, inputs = expected_gradients(policy.model, samples), []

    def fail(_, args):
        inputs.append(weakref.ref(args[0].untyped_storage()))
        if len(inputs) > failing_pass:
            raise torch.OutOfMemoryError

    gc.disable()  # The retry cannot wait for a collection.
    try:
        with policy.model.model.norm.register_forward_pre_hook(fail):
            try:
                update(policy, samples)
            except torch.OutOfMemoryError:
                policy.model.zero_grad()
        assert [x() for x in inputs] == [None] * (failing_pass + 1)
    finally:
        gc.enable()
    policy.plan = dataclasses.replace(policy.plan, budget=20)
    naive.assert_same_gradients(update(policy, samples), expected)


@pytest.mark.parametrize("critic", ["shared", "copy"])
def test_ppo_with_split_groups_takes_the_steps_of_whole_ones(critic, tmp_path):
    settings = {"critic": critic, "group_size": 4, "steps": 3}
    whole, split = (
        methods.run("ppo", tmp_path / str(budget), micro_batch_tokens=budget, **settings)[1]
        for budget in (1000, 1)
    )
    for ours, theirs in zip(split, whole, strict=True):
        torch.testing.assert_close(ours.gradients, theirs.gradients, rtol=1e-2, atol=1e-4)

"""What must hold for vLLM in the trainer's process and behind a server alike."""

import copy

import peft
import pytest
import torch

from rl_engine.errors import UserError
from rl_engine.llm import GRPOConfig
from rl_engine.llm.model.policy import LanguagePolicy
from rl_engine.llm.rollout.sampling import SamplingParams, StopStrings
from rl_engine.llm.samples import Segment
from rl_engine.llm.vllm import connect, weights
from rl_engine.runs import read_checkpoint
from tests.llm import tiny
from tests.vllm import runs


def test_a_quantised_base_is_sent_dequantised(tmp_path, engine):
    pytest.importorskip("bitsandbytes")
    runs.train_and_judge(runs.trainer(tmp_path, engine, lora_rank=4, quantize="nf4"), tmp_path)


def test_a_withheld_sync_stops_the_run_before_it_trains_on_the_samples(
    tmp_path, engine, monkeypatch
):
    run = runs.trainer(tmp_path, engine)
    steps = run.steps()
    next(steps)
    old, send = copy.deepcopy(run.model), weights.named_weights
    next(steps)
    monkeypatch.setattr(weights, "named_weights", lambda _, *args, **kw: send(old, *args, **kw))
    with pytest.raises(UserError, match=r"is stale: logprob_gap is .* after step 2, above"):
        next(steps)
    assert read_checkpoint(tmp_path)[0] == run.step == 2
    monkeypatch.undo()
    assert run.train()["logprob_gap"] < 1e-4


def test_filters_shape_the_draws_and_not_the_log_probs(tmp_path, engine):
    options = {"temperature": 0.5, "top_p": 0.75, "lr": 0.0, "updates_per_rollout": 2, "kl": "k1"}
    policy = runs.model(attention_dropout=0.5)
    run = runs.trainer(tmp_path, engine, policy, ppo=True, correction="token_mask", **options)
    for line in run.steps():
        assert line["logprob_gap"] < 1e-4
        assert abs(line["kl"]) < 1e-4
        assert line["clip_fraction"] == 0
    for sample in runs.samples(tmp_path):
        assert runs.error(policy, sample, 0.5) < 1e-4
        probs = (runs.logits_for(policy, sample) / 0.5).softmax(-1)
        for row, token in zip(probs, sample["completion_ids"], strict=True):
            assert row[row > row[token]].sum() < 0.75


def test_it_learns(tmp_path, engine):
    def sevens(completions):
        return [text.count("7") / 4 for text in completions]

    options = {"steps": 20, "group_size": 8, "max_new_tokens": 4, "lr": 3e-3, "temperature": 1.0}
    data = [{"prompt": f"say {i}:"} for i in range(4)]
    run = runs.trainer(tmp_path, engine, data=data, rewards=[sevens], eval_data=data, **options)
    assert run.evaluate().metrics["reward"] < 0.2
    assert run.train()["eval/reward"] > 0.7


def test_the_rollout_protocol(engine):
    config, policy, tokenizer = GRPOConfig(**engine), runs.model(), tiny.tokenizer()
    rollout = connect.open_rollout(LanguagePolicy(policy, config), tokenizer, config)
    rollout.sync(7)
    prompts = [Segment([5, 6, 66]), Segment([5, 6, 66])]

    def draw(seed, completions=4, max_new_tokens=12, stop_ids=(), **options):
        sampling = SamplingParams(
            completions=completions,
            max_new_tokens=max_new_tokens,
            stop_ids=frozenset(stop_ids),
            **options,
        )
        samples = rollout.generate(prompts, sampling, seed)
        for i, sample in enumerate(samples):
            assert sample.leaf.parent is prompts[i // completions]
            assert sample.weight_version == 7
            record = {k: getattr(sample, k) for k in ("prompt_ids", "completion_ids", "logprobs")}
            assert runs.error(policy, record, sampling.temperature or 1.0) < 1e-4
        return samples

    def ids(samples):
        return [tuple(sample.completion_ids) for sample in samples]

    # The seed decides the draws, and no two of neighbouring seeds or equal prompts are shared.
    state = torch.get_rng_state()
    assert ids(draw(1)) == ids(draw(1))
    assert len({*ids(draw(1)), *ids(draw(2)), *ids(draw(2**63 - 1))}) == 24
    assert torch.equal(state, torch.get_rng_state())

    # With no stop id, not even the model's own EOS ends a completion.
    free = draw(3, completions=8, max_new_tokens=40)
    assert {(len(s.completion_ids), s.finish_reason) for s in free} == {(40, "length")}
    assert any(tiny.EOS in s.completion_ids[:-1] for s in free)

    strings = StopStrings(["a", "</s>", "x7"], tokenizer.decode)
    stopped = draw(3, completions=8, max_new_tokens=40, stop_ids={9, 11}, stop_strings=strings)
    for whole, sample in zip(ids(free), stopped, strict=True):
        ends = [
            n
            for n in range(1, 41)
            if whole[n - 1] in (9, 11)
            or any(string in tokenizer.decode(whole[:n]) for string in strings.strings)
        ]
        assert tuple(sample.completion_ids) == whole[: min(ends, default=40)]
        assert sample.finish_reason == ("stop" if ends else "length")

    assert len({*ids(draw(4, temperature=0.0, top_p=0.5))}) == 1
    assert ids(draw(5, top_k=1)) == ids(draw(4, temperature=0.0))
    draw(6, temperature=1.3, top_k=7, top_p=0.9)
    draw(7, top_k=1000, min_p=0.2)
    assert (
        rollout.generate([], SamplingParams(completions=1, max_new_tokens=1, stop_ids={2}), 0) == []
    )

    # Weights that change with no step, as when a checkpoint is loaded, are sent too.
    policy.load_state_dict(runs.model(seed=1).state_dict())
    rollout.sync(7)
    draw(8)

    # More prompt tokens than vLLM takes in one pass.
    prompts = [Segment([3 + i] * 701) for i in range(16)]
    draw(9, completions=1, max_new_tokens=2)

    prompts = [Segment([5] * 1030)]
    with pytest.raises(UserError, match="1024"):
        draw(9)


def test_an_adapter_that_vllm_cannot_apply_is_merged_into_a_copy(tmp_path, engine):
    settings = peft.LoraConfig(r=4, use_dora=True, target_modules=["q_proj", "down_proj"])
    policy = peft.get_peft_model(runs.model(), settings)
    base = {n: p.clone() for n, p in policy.named_parameters() if not p.requires_grad}
    runs.train_and_judge(runs.trainer(tmp_path, engine, policy, lr=1e-2), tmp_path)
    assert all(torch.equal(p, base[n]) for n, p in policy.named_parameters() if n in base)

"""Oracles in plain transformers: each sequence alone, with no cache, padding or fused op."""

import json

import pytest
import torch

from rl_engine.llm.model.batching import token_places


def logprobs(model, prompt_ids, completion_ids, temperature=1.0):
    """Log-probs and entropies of the completion's tokens."""
    ids = torch.tensor([prompt_ids + completion_ids])
    logits = model(input_ids=ids, use_cache=False).logits[0, len(prompt_ids) - 1 : -1]
    everything = (logits.double() / temperature).log_softmax(-1)
    chosen = everything[range(len(completion_ids)), completion_ids]
    return chosen, -(everything.exp() * everything).sum(-1)


def gradients(model):
    """Takes the gradients out of the model. One that was never touched counts as zero."""
    found = {
        name: torch.zeros_like(p) if p.grad is None else p.grad.clone()
        for name, p in model.named_parameters()
        if p.requires_grad
    }
    model.zero_grad()
    return found


def assert_same_gradients(actual, expected, rounding=2e-5):
    largest = max(float(gradient.abs().max()) for gradient in expected.values())
    assert largest > 1e-4
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=rounding * largest)


def assert_trainer_matches(policy, samples):
    """Log-probs, entropies, the fused loss and every gradient, at a temperature of 0.7."""
    columns = []
    for sample in samples:
        chosen = torch.tensor(sample.loss_mask[1:])
        whole = logprobs(policy.model, sample.ids[:1], sample.ids[1:], 0.7)
        columns.append([column[chosen].float() for column in whole])
    alone, entropy = map(torch.cat, zip(*columns, strict=True))
    upstream = torch.linspace(-1.0, 2.0, len(alone))
    (-upstream * alone - 0.3 * entropy).sum().backward()
    expected = gradients(policy.model)

    batches = list(policy.micro_batches(token_places(samples)))
    for batch in batches:
        ours = policy.logprobs(batch)
        torch.testing.assert_close(ours[0], alone[batch.index], rtol=0, atol=2e-5)
        torch.testing.assert_close(ours[1], entropy[batch.index], rtol=0, atol=2e-5)
        (-upstream[batch.index] * ours[0] - 0.3 * ours[1]).sum().backward()
    assert_same_gradients(gradients(policy.model), expected)

    for batch in batches:
        loss, _ = policy.loss(batch, None, upstream[batch.index], entropy_coef=0.3, normalizer=1)
        loss.backward()
    assert_same_gradients(gradients(policy.model), expected)
    return expected


def assert_sampler_matches(model, samples, tolerance=2e-5):
    for sample in samples:
        expected = logprobs(model, sample.prompt_ids, sample.completion_ids, 0.7)[0]
        assert sample.logprobs == pytest.approx(expected.tolist(), abs=tolerance)


def read_lines(path):
    def refuse(constant):
        raise AssertionError(f"{constant} is not strict JSON")

    return [json.loads(line, parse_constant=refuse) for line in path.read_text().splitlines()]

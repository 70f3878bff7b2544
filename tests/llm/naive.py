"""Oracles in plain transformers: each sequence alone, with no cache, padding or fused op."""

import json

import torch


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


def assert_same_gradients(actual, expected):
    largest = max(float(gradient.abs().max()) for gradient in expected.values())
    assert largest > 1e-4
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=2e-5 * largest)


def read_lines(path):
    def refuse(constant):
        raise AssertionError(f"{constant} is not strict JSON")

    return [json.loads(line, parse_constant=refuse) for line in path.read_text().splitlines()]

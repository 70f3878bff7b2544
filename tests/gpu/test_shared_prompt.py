"""A split group on a GPU: its gradients, its memory, and that the host never waits."""

import gc

import pytest
import torch

from rl_engine.llm import GRPOConfig
from rl_engine.llm.model.batching import token_places
from rl_engine.llm.model.policy import LanguagePolicy
from tests.gpu.checks import refusing_to_wait
from tests.llm import tiny
from tests.llm.model.test_shared_prompt import expected_gradients, group, weighted


def on_the_gpu(model, **settings):
    return LanguagePolicy(model.to("cuda"), GRPOConfig(temperature=0.7, **settings))


def update(policy, samples):
    def work(batch):
        weighted(policy.logprobs(batch)[0], batch.index).backward()

    policy.for_each_batch(token_places(samples), work)


@pytest.mark.parametrize(
    ("family", "settings", "tolerance"),
    [
        ("gemma2", {"precision": "fp32"}, 1e-3),
        ("llama", {"precision": "bf16", "offload_activations": True}, 0.1),
        ("gpt2", {"precision": "fp16", "gradient_checkpointing": True}, 0.02),
    ],
)
def test_gradients_come_without_waiting(family, settings, tolerance, gpu):
    samples, size = group(140, 3, 5), {"max_position_embeddings": 256}
    expected = expected_gradients(tiny.model(family, **size).eval(), samples)
    with gpu():
        policy = on_the_gpu(tiny.model(family, **size), micro_batch_tokens=145, **settings)
        shapes = tiny.watch_shapes(policy.model)
        with refusing_to_wait():
            update(policy, samples)
        found = [p.grad.flatten().cpu() for p in policy.model.parameters()]
    assert shapes == [(1, 139)] + [(1, 5)] * 3
    want = torch.cat([x.flatten() for x in expected.values()])
    assert (torch.cat(found) - want).norm() < tolerance * want.norm()


def test_the_peak_is_that_of_the_prompt_and_one_part(gpu):
    def peak(samples):
        gc.collect()  # Otherwise earlier garbage may be freed during the update.
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        update(policy, samples)
        assert torch.cuda.memory_allocated() == before
        return torch.cuda.max_memory_allocated() - before

    with gpu():
        model = tiny.model(num_hidden_layers=4, max_position_embeddings=512)
        policy = on_the_gpu(model, micro_batch_tokens=400, precision="bf16")
        update(policy, group(2, 1, 2))  # The gradients and the working weights now exist.
        one_part, three_parts = peak(group(300, 1, 100)), peak(group(300, 3, 100))
    sums = 300 * 4 * (2 * 2 * 8) * 4  # tokens, layers, keys and values, bytes
    assert one_part < three_parts < 1.06 * one_part + sums

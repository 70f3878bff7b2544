"""What one long sample takes on the device, and the offloading of what checkpointing keeps."""

import dataclasses
import gc
from contextlib import contextmanager

import pytest
import torch
from torch.overrides import TorchFunctionMode

from rl_engine import llm
from rl_engine.llm.model import loading, offload
from rl_engine.llm.model.batching import token_places
from rl_engine.llm.model.policy import LanguagePolicy
from rl_engine.llm.samples import Sample, Segment
from tests.gpu.checks import refusing_to_wait
from tests.llm import naive, tiny

H, KV, HEAD, LAYERS = 128, 32, 32, 3
stand_in_only = pytest.mark.skipif(torch.cuda.is_available(), reason="it needs the stand-in")


@pytest.fixture(autouse=True)
def _with_a_gpu(gpu):
    with gpu():
        yield


def policy_of(lora_rank, family="qwen3", **sizes):
    """A model in bf16 with the proportions of Qwen3-8B, but an MLP that is wider still."""
    shape = {"hidden_size": H, "intermediate_size": 8 * H, "num_hidden_layers": LAYERS}
    heads = {"head_dim": HEAD, "num_key_value_heads": 1, "layer_types": ["full_attention"] * LAYERS}
    model = tiny.model(family, **(sizes or {**shape, **heads})).to(torch.bfloat16)
    config = llm.GRPOConfig(lora_rank=lora_rank)
    return LanguagePolicy(loading.load_model(model, torch.device("cuda", 0), config), config)


def replan(policy, **changes):
    policy.plan = dataclasses.replace(policy.plan, **changes)
    return policy


def batch_of(policy, length):
    ids = [5 + i * i % 31 for i in range(length)]
    sample = Sample(Segment(ids, Segment([4]), [0.0] * length), "stop", 0)
    (batch,) = policy.micro_batches(token_places([sample]))
    return batch


def bytes_for_each_token(policy):
    """What a forward pass keeps, and the peak of both passes. Nothing may wait for a collection."""

    def measure(length):
        batch = batch_of(policy, length)
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        hidden = policy.hidden_states(batch)
        kept = torch.cuda.memory_allocated() - before
        if hidden.requires_grad:
            loss, hidden = hidden.sum(), None
            loss.backward()
        return kept, torch.cuda.max_memory_allocated() - before

    gc.disable()
    try:
        measure(4)  # The gradients exist from here on.
        return [(b - a) / 512 for a, b in zip(measure(1024), measure(1536), strict=True)]
    finally:
        gc.enable()


@stand_in_only
@pytest.mark.parametrize(
    ("lora_rank", "offloads"),
    [(2, False), (2, True), pytest.param(None, False, marks=pytest.mark.slow)],
)
def test_memory_grows_by_the_layers_inputs_and_one_layer_without_its_mlp(lora_rank, offloads):
    policy = replan(policy_of(lora_rank), checkpointing=True, mlp_tokens=128, offload=offloads)
    kept, peak = bytes_for_each_token(policy)
    stream, layer = (2, 8 * H + 6 * (H + KV)) if lora_rank else (4, 14 * H + 6 * (H + KV))
    rotary, head = 2 * stream * HEAD, stream * H + 2 * H
    assert kept == pytest.approx((0 if offloads else LAYERS) * stream * H + rotary + head, abs=8)
    # At these lengths the peak may be inside a piece, before the pieces' gradients are joined.
    assert -3 * H < peak - ((2 if offloads else LAYERS) * stream * H + rotary + layer) < H


@stand_in_only
def test_a_long_pass_with_no_gradient_never_holds_the_whole_mlp():
    policy = replan(policy_of(2), budget=512, mlp_tokens=128)
    with torch.no_grad():
        assert 12 * H < bytes_for_each_token(policy)[1] <= 14 * H + 4 * KV + 4 * HEAD


@stand_in_only
@pytest.mark.slow
def test_lora_without_checkpointing_keeps_two_wide_activations():
    kept = [
        bytes_for_each_token(policy_of(2, "llama", intermediate_size=width))[0]
        for width in (64, 128)
    ]
    assert (kept[1] - kept[0]) / 64 == 2 * 2 * 2  # layers, activations and bytes


def gradients(policy, *lengths):
    losses = [policy.logprobs(batch_of(policy, length))[0].sum() for length in lengths]
    for loss in losses:
        loss.backward()
    return naive.gradients(policy.model)


@pytest.mark.parametrize("family", ["llama", pytest.param("gpt2", marks=pytest.mark.slow)])
def test_offloading_changes_no_gradient_and_reuses_its_blocks(family, monkeypatch):
    monkeypatch.setattr(offload, "BLOCK_BYTES", 1000)
    policy = replan(policy_of(None, family, hidden_size=32), checkpointing=True, mlp_tokens=8)
    expected = gradients(policy, 20, 9)
    for _ in range(2):
        found = gradients(replan(policy, offload=True), 20, 9)
        torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-6)
        assert len(policy._host_memory.free) == 2 * (3 + 2)  # 2560 and 1152 bytes in each layer


def chain(host, x):
    for _ in range(3):
        with host.offloading(x):
            x = x.sin()
    return x.sum()


def test_offloading_never_waits_for_the_device():
    x = torch.randn(50, device="cuda", requires_grad=True)
    host = offload.HostMemory(x.device)
    (expected,) = torch.autograd.grad(x.sin().sin().sin().sum(), x)
    with refusing_to_wait():
        loss = chain(host, x)
        found = [torch.autograd.grad(loss, x, retain_graph=True)[0] for _ in range(2)]
    torch.testing.assert_close(found, [expected] * 2)


class LateStream(TorchFunctionMode):
    """A stream whose copies happen as late as they may: when another stream waits for it."""

    def __init__(self):
        super().__init__()
        self.queue, self.has_waited = [], False

    def wait_stream(self, other):
        self.has_waited = True
        while other.queue:
            target, source = other.queue.pop(0)
            target.copy_(source)

    @contextmanager
    def current(self):
        assert self.has_waited, "a copy could overtake the kernel that writes or reads its memory"
        with self:
            yield
        self.has_waited = False

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.Tensor.copy_:
            args[0].zero_()
            return self.queue.append(args)
        return function(*args, **(kwargs or {}))


@stand_in_only
def test_offloading_is_right_however_late_the_copies_run():
    main, side = LateStream(), LateStream()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.cuda, "Stream", lambda _: side)
        patch.setattr(torch.cuda, "current_stream", lambda _: main)
        patch.setattr(torch.cuda, "stream", LateStream.current)
        x = torch.randn(50, device="cuda", requires_grad=True)
        loss = chain(offload.HostMemory(x.device), x)
        assert not side.queue  # The inputs' memory is free by now.
        (found,) = torch.autograd.grad(loss, x, retain_graph=True)
        torch.testing.assert_close(found, torch.autograd.grad(x.sin().sin().sin().sum(), x)[0])

        loss.grad_fn.next_functions[0][0]._saved_self  # noqa: B018
        assert side.queue  # The next input is on its way.
        del loss
        assert not side.queue

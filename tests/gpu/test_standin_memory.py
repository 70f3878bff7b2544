"""The stand-in device's count of bytes, against cases that are worked out by hand."""

import copy
import itertools
import random

import pytest
import torch
import transformers
from torch.utils.checkpoint import checkpoint

from rl_engine import ops
from tests.gpu import standin

KB = 1024

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="the stand-in is not in use")


@pytest.fixture
def card():
    with standin.cuda():
        yield


def kilobytes(count, **options):
    return torch.ones(count * KB // 4, device="cuda", **options)


def peak_of(call):
    """The most that `call` adds to what is allocated."""
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    call()
    return torch.cuda.max_memory_allocated() - before


@pytest.mark.parametrize(("size", "taken"), [(0, 0), (1, 512), (512, 512), (513, 1024)])
def test_a_storage_is_rounded_up(card, size, taken):
    assert peak_of(lambda: torch.empty(size, dtype=torch.uint8, device="cuda")) == taken
    assert torch.cuda.memory_allocated() == 0


def test_a_storage_counts_once_and_until_its_last_view_goes(card):
    x = kilobytes(8)
    view = x.add_(1)[:1].detach()
    on_host = x.cpu()
    del x
    assert torch.cuda.memory_allocated() == 8 * KB
    del view
    assert torch.cuda.memory_allocated() == 0
    assert peak_of(lambda: copy.deepcopy(on_host.cuda())) == 16 * KB


def test_a_resized_storage_is_counted_again(card):
    x, out = kilobytes(8), kilobytes(0)
    torch.add(x, 1, out=out)
    assert torch.cuda.memory_allocated() == 16 * KB
    x.untyped_storage().resize_(0)
    assert torch.cuda.memory_allocated() == 8 * KB


@pytest.mark.parametrize("seed", range(3))
def test_the_count_follows_any_order_of_allocation_and_release(card, seed):
    draw, held, peak = random.Random(seed), [], 0
    for _ in range(200):
        if held and draw.random() < 0.45:
            del held[draw.randrange(len(held))]
        else:
            size = draw.randrange(1, 9)
            held.append((size * KB, kilobytes(size)[1:]))
        total = sum(size for size, _ in held)
        peak = max(peak, total)
        assert (torch.cuda.memory_allocated(), torch.cuda.max_memory_allocated()) == (total, peak)


def test_what_autograd_saves_counts_until_the_backward_pass(card):
    def chain(x):
        return x.sin().sin().sin().sum()

    x = kilobytes(8, requires_grad=True)
    loss = chain(x)
    assert torch.cuda.memory_allocated() == 3 * 8 * KB + 512  # The input of each sine.
    loss.backward()
    assert torch.cuda.memory_allocated() == 2 * 8 * KB + 512  # x and its gradient.
    loss = checkpoint(chain, x, use_reentrant=False)
    assert torch.cuda.memory_allocated() == 2 * 8 * KB + 512


def test_gradients_are_summed_in_place_unless_they_are_held(card):
    x, upstream = kilobytes(8, requires_grad=True), [kilobytes(8)] * 3
    products, views = [x * 2, x * 3, x * 4], [x * 2, x.view(-1)]
    # The sum so far, and the next term.
    assert peak_of(lambda: torch.autograd.backward(products, upstream)) == 2 * 8 * KB
    # The view's gradient is `upstream` itself, so the other term and the sum are both new.
    assert peak_of(lambda: torch.autograd.grad(views, x, upstream[:2])) == 2 * 8 * KB
    assert torch.cuda.memory_allocated() == (3 + 3 + 1) * 8 * KB  # with x.grad and the products


def peak_on_the_host(call):
    """The same as `peak_of`, from what the CPU's allocator tells torch's profiler."""
    with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profile:
        call()
    events = [x for x in profile.kineto_results.events() if x.name() == "[memory]"]
    return max(itertools.accumulate(x.nbytes() for x in sorted(events, key=lambda x: x.start_ns())))


@pytest.mark.parametrize(("vocab", "tokens"), [(16_000, 8), (64, 256)], ids=["weights", "tokens"])
def test_a_models_peak_is_that_of_the_cpus_allocator(vocab, tokens):
    sizes = {"hidden_size": 128, "intermediate_size": 512, "num_attention_heads": 4}
    config = transformers.LlamaConfig(
        **sizes, vocab_size=vocab, num_hidden_layers=2, tie_word_embeddings=True, use_cache=False
    )
    model, ids = transformers.LlamaForCausalLM(config), torch.arange(tokens)[None] % vocab

    def step():
        model(ids, labels=ids).loss.backward()
        model.zero_grad()

    expected = peak_on_the_host(step)
    with standin.cuda():
        model, ids = model.cuda(), ids.cuda()
        assert peak_of(step) == pytest.approx(expected, rel=0.01)


def test_attention_takes_only_its_results(card):
    q, k, v = (torch.randn(256, 2, 8, device="cuda", requires_grad=True) for _ in range(3))
    upstream, outputs, offsets = torch.ones_like(q), [], torch.tensor([0, 256])
    # The scores would take 512 KB. The output takes 16, and the softmax's denominators 2.
    assert peak_of(lambda: outputs.append(ops.attention(q, k, v, offsets))) == 18 * KB
    assert peak_of(lambda: torch.autograd.grad(outputs, (q, k, v), upstream)) == 3 * 16 * KB


def test_row_kernels_take_nothing_as_wide_as_the_vocabulary(card):
    logits = torch.randn(4, 16 * KB, device="cuda", requires_grad=True)  # 64 KB a row
    tokens = torch.zeros(4, dtype=torch.int64, device="cuda")
    assert peak_of(lambda: ops.sample(logits, top_p=0.9)) < 8 * KB
    scored = peak_of(lambda: ops.logprob_entropy(logits, tokens)[0].sum().backward())
    assert 256 * KB <= scored < 264 * KB  # The gradient.


def test_a_widening_product_copies_no_operand(card):
    x = torch.ones(16, 1024, dtype=torch.bfloat16, device="cuda")
    assert peak_of(lambda: torch.mm(x, x.T, out_dtype=torch.float32)) == 16 * 16 * 4


def test_a_4_bit_product_of_many_rows_dequantises_its_weight(card):
    bnb = pytest.importorskip("bitsandbytes")
    x = torch.ones(8, 256, dtype=torch.bfloat16, device="cuda")
    weight = bnb.functional.quantize_4bit(x.new_ones(128, 256), quant_type="nf4")
    assert peak_of(lambda: bnb.matmul_4bit(x[:4], *weight)) == KB
    # The result, the weight, and two copies of its 512 scales.
    assert peak_of(lambda: bnb.matmul_4bit(x, *weight)) == (2 + 64 + 2 * 2) * KB


def test_adam_takes_nothing_as_large_as_a_weight(card):
    weight, gradient = kilobytes(64), kilobytes(64)
    state = ops.AdamState.zeros(weight)
    assert peak_of(lambda: ops.adam_step([weight], [gradient], [state], lr=1, max_norm=1)) < 8 * KB


def test_graphs_that_share_a_pool_reserve_the_peak_of_one_step(card):
    def step():
        y = x
        for _ in range(10):
            y = y + 1
        return y[:1].clone()

    x, first, second = kilobytes(8), torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(first):
        step()
    with torch.cuda.graph(second, first.pool()):
        result = step()
    x += 1
    assert peak_of(second.replay) == 0
    assert result.item() == 12
    assert torch.cuda.memory_allocated() == 8 * KB + 512
    assert torch.cuda.memory_reserved() == 3 * 8 * KB
    del first, second, result
    assert torch.cuda.memory_reserved() == 8 * KB


def test_a_graph_keeps_no_input_alive(card):
    x, graph = kilobytes(8), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        x.add_(1)
    del x
    assert torch.cuda.memory_allocated() == 0
    with pytest.raises(RuntimeError, match="freed since its capture"):
        graph.replay()


def test_a_small_card_runs_out_and_recovers():
    with standin.cuda(memory=20 * KB):
        x = kilobytes(8, requires_grad=True)
        assert torch.cuda.mem_get_info() == (12 * KB, 20 * KB)
        assert torch.cuda.get_device_properties(0).total_memory == 20 * KB
        with pytest.raises(torch.OutOfMemoryError, match="CUDA out of memory"):
            kilobytes(13)
        assert peak_of(lambda: kilobytes(12)) == 12 * KB
        loss = x.sin().sum()
        with pytest.raises(torch.OutOfMemoryError):
            loss.backward()  # It needs the cosines and their product with the gradient.
        torch.cuda.set_per_process_memory_fraction(0.5)
        with pytest.raises(torch.OutOfMemoryError):
            kilobytes(4)


def test_a_card_without_bf16_only_emulates_it():
    with standin.cuda(bf16=False):
        assert torch.cuda.get_device_capability() < (8, 0)
        assert torch.cuda.is_bf16_supported()
        assert not torch.cuda.is_bf16_supported(including_emulation=False)

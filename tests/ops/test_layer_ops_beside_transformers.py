"""The ops of a decoder layer give the values and gradients of transformers' own modules."""

import pytest
import torch
import transformers
from transformers.activations import ACT2FN
from transformers.models.gemma3.modeling_gemma3 import Gemma3RMSNorm
from transformers.models.gpt_neox import modeling_gpt_neox as neox
from transformers.models.llama import modeling_llama as llama

from rl_engine import ops
from rl_engine.verify import Maker

NORMS = pytest.mark.parametrize(
    ("module", "offset"), [(llama.LlamaRMSNorm, 0.0), (Gemma3RMSNorm, 1.0)], ids=["llama", "gemma"]
)


@pytest.fixture
def make(target):
    return Maker(target.device)


def leaf(make, *shape):
    return make.floats(make.normal(shape)).requires_grad_()


def norm_of(module, make, width):
    norm = module(width, eps=0.01)
    norm.weight = torch.nn.Parameter(leaf(make, width))
    return norm


def assert_alike(make, ours, theirs, leaves):
    upstream = [make.floats(make.normal(x.shape)) for x in theirs]
    got, want = (
        [*ys, *torch.autograd.grad(list(ys), leaves, upstream, retain_graph=True)]
        for ys in (ours, theirs)
    )
    torch.testing.assert_close(got, want, rtol=1e-5, atol=2e-5)


@NORMS
def test_the_norms(make, module, offset):
    x, residual, norm = leaf(make, 2, 5, 72), leaf(make, 2, 5, 72), norm_of(module, make, 72)
    options = {"eps": 0.01, "offset": offset}
    assert_alike(make, [ops.rms_norm(x, norm.weight, **options)], [norm(x)], [x, norm.weight])
    ours = ops.add_rms_norm(x, residual, norm.weight, **options)
    assert_alike(make, ours, [norm(x + residual), x + residual], [x, residual, norm.weight])


def tables(make, width):
    config = transformers.LlamaConfig(head_dim=width)
    positions = make.integers((1, 7), 4000).to(make.device)
    return llama.LlamaRotaryEmbedding(config).to(make.device)(leaf(make, 1), positions)


@NORMS
def test_normed_heads_of_a_merged_projection(make, module, offset):
    merged, (cos, sin) = leaf(make, 7, 6 * 32), tables(make, 32)
    q, k = merged.view(7, 6, 32).split([4, 2], 1)
    q_norm, k_norm = norm_of(module, make, 32), norm_of(module, make, 32)
    weights = {"q_weight": q_norm.weight, "k_weight": k_norm.weight}
    ours = ops.rotary_embedding(q, k, cos[0], sin[0], eps=0.01, offset=offset, **weights)
    theirs = llama.apply_rotary_pos_emb(q_norm(q), k_norm(k), cos[0], sin[0])
    assert_alike(make, ours, theirs, [merged, *weights.values()])


def test_partial_rotation(make):
    q, k, (cos, sin) = leaf(make, 7, 4, 32), leaf(make, 7, 2, 32), tables(make, 8)
    ours = ops.rotary_embedding(q, k, cos[0], sin[0])
    assert_alike(make, ours, neox.apply_rotary_pos_emb(q, k, cos[0], sin[0]), [q, k])


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ("silu", "silu"),
        ("silu", "swish"),
        ("gelu", "gelu"),
        ("gelu_tanh", "gelu_pytorch_tanh"),
        ("gelu_tanh", "gelu_new"),
    ],
)
def test_the_activations(make, ours, theirs):
    gate, up = leaf(make, 2, 5, 72), leaf(make, 2, 5, 72)
    out = ops.gated_activation(gate, up, ours)
    assert_alike(make, [out], [ACT2FN[theirs](gate) * up], [gate, up])

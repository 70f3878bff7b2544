"""One small call of each op, which the self-check runs on a GPU kernel and on the PyTorch path.

Sizes are odd and span more than one tile, and no option is one that a back end may refuse.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rl_engine.backends import self_check
from rl_engine.backends.selection import unchecked, use
from rl_engine.ops.causal_conv import causal_conv, causal_conv_step
from rl_engine.ops.delta_rule import gated_delta_rule, gated_linear_attention
from rl_engine.ops.delta_step import gated_delta_step, gated_linear_attention_step
from rl_engine.ops.gated import gated_activation
from rl_engine.ops.grouped import grouped_linear
from rl_engine.ops.linear import linear_logprob_entropy, linear_policy_loss
from rl_engine.ops.logprob import logprob_entropy
from rl_engine.ops.losses import policy_loss
from rl_engine.ops.norm import add_rms_norm, rms_norm
from rl_engine.ops.rotary import rotary_embedding, rotary_embedding_to_cache
from rl_engine.ops.sampling import sample
from rl_engine.ops.scans import gae, vtrace
from rl_engine.ops.tree_attention import attention, decode_attention

Inputs = dict[str, Any]


class _SeededTensors:
    """Makes the same random tensors every time, from a generator of its own."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device, self.dtype = device, dtype
        self._generator = torch.Generator().manual_seed(0)

    def floats(self, *shape: int, std: float = 1.0) -> Tensor:
        x = std * torch.randn(shape, dtype=torch.float32, generator=self._generator)
        return x.bfloat16().to(self.device, self.dtype)  # bf16 values are exact in TF32 too

    def leaf(self, *shape: int, std: float = 1.0) -> Tensor:
        return self.floats(*shape, std=std).requires_grad_()

    def integers(self, high: int, *shape: int) -> Tensor:
        return torch.randint(high, shape, generator=self._generator).to(self.device)


def _targets(draw: _SeededTensors) -> Inputs:
    mask = draw.integers(5, 3, 7) > 0
    return {"tokens": draw.integers(4099, 3, 7), "mask": mask, "temperature": 0.7}


def _head(draw: _SeededTensors) -> Inputs:
    head = {"hidden": draw.leaf(3, 7, 32), "weight": draw.leaf(4099, 32, std=0.1)}
    return head | _targets(draw)


def _loss(draw: _SeededTensors, *shape: int, around: float) -> Inputs:
    old, reference = (draw.floats(*shape, std=0.3) + around for _ in range(2))
    given = {"old_logprobs": old, "ref_logprobs": reference, "advantages": draw.floats(*shape)}
    return given | {"kl_coef": 0.1}


def _sample(draw: _SeededTensors) -> Inputs:
    generator = torch.Generator(draw.device).manual_seed(0)
    filters = {"temperature": 0.7, "top_k": 50, "top_p": 0.9}
    return {"logits": draw.floats(7, 4099, std=2.0), "generator": generator, **filters}


def _scan(draw: _SeededTensors, *names: str) -> Inputs:
    steps = {name: draw.floats(5, 301) for name in ("rewards", "values", *names)}
    ends = draw.integers(40, 5, 301) == 0
    return steps | {"terminated": ends, "dim": 1, "gamma": 0.97, "lam": 0.9}


def _attention(draw: _SeededTensors) -> Inputs:
    heads = {"q": draw.leaf(250, 4, 64), "k": draw.leaf(250, 2, 64), "v": draw.leaf(250, 2, 32)}
    heads["sinks"] = (draw.floats(4).float() + 2).requires_grad_()
    offsets = torch.tensor([0, 133, 170, 171, 200, 241, 250])
    return heads | {"offsets": offsets, "parents": torch.tensor([-1, 0, 0, -1, 3, 4])}


def _decode(draw: _SeededTensors) -> Inputs:
    spans = torch.tensor([[(0, 133), (133, 170)], [(0, 133), (170, 171)], [(171, 200), (241, 250)]])
    cache = {"k": draw.floats(250, 2, 64), "v": draw.floats(250, 2, 32)}
    queries = {"q": draw.floats(3, 4, 64), "sinks": draw.floats(4) + 4}
    return queries | cache | {"spans": spans.to(draw.device)}


def _logits(draw: _SeededTensors) -> Inputs:
    return {"logits": draw.leaf(3, 7, 4099, std=2.0)} | _targets(draw)


def _policy_loss(draw: _SeededTensors) -> Inputs:
    return {"logprobs": draw.leaf(5, 301, std=0.1)} | _loss(draw, 5, 301, around=0.0)


def _linear_policy_loss(draw: _SeededTensors) -> Inputs:
    return _head(draw) | _loss(draw, 3, 7, around=-8.5)


def _norm(draw: _SeededTensors) -> Inputs:
    weight = draw.floats(1096).float().requires_grad_()  # fp32, as under autocast
    return {"x": draw.leaf(67, 1096), "weight": weight, "offset": 1.0}


def _add_norm(draw: _SeededTensors) -> Inputs:
    return _norm(draw) | {"residual": draw.floats(67, 1096).float().requires_grad_()}


def _rotary(draw: _SeededTensors) -> Inputs:
    heads = {"q": draw.leaf(67, 6, 64), "k": draw.leaf(67, 2, 64)}
    tables = {"cos": draw.floats(67, 48), "sin": draw.floats(67, 48)}
    return heads | tables | {"q_weight": draw.leaf(64), "k_weight": draw.leaf(64)}


def _rotary_to_cache(draw: _SeededTensors) -> Inputs:
    cache = {"keys": draw.floats(101, 2, 64), "values": draw.floats(101, 2, 64)}
    slots = (torch.arange(67) * 37 % 103 - 1).to(draw.device)  # distinct, and some out of range
    return _rotary(draw) | cache | {"v": draw.floats(67, 2, 64), "slots": slots}


def _gated(draw: _SeededTensors) -> Inputs:
    return {"gate": draw.leaf(7, 4104, std=2.0), "up": draw.leaf(7, 4104)}


def _grouped(draw: _SeededTensors) -> Inputs:
    layers = {"weight": draw.leaf(5, 136, 264, std=0.1), "bias": draw.leaf(5, 136)}
    offsets = torch.tensor([0, 3, 3, 70, 71, 90]).to(draw.device)
    return {"x": draw.leaf(90, 264), "offsets": offsets, **layers}


def _conv(draw: _SeededTensors) -> Inputs:
    trained = {"x": draw.leaf(100, 520), "weight": draw.leaf(520, 4), "bias": draw.leaf(520)}
    offsets, parents = torch.tensor([0, 67, 68, 68, 91, 100]), torch.tensor([-1, 0, 1, 2, 0])
    states = {"initial": draw.floats(1, 3, 520).float().requires_grad_(), "finals": (1, 3)}
    return trained | states | {"offsets": offsets, "parents": parents, "activation": "silu"}


def _pool(draw: _SeededTensors, *shape: int) -> Inputs:
    slots = torch.tensor([3, -1, 0, 4, 2]).to(draw.device)  # Two rows are padding.
    return {"states": draw.floats(4, *shape).float(), "slots": slots}


def _conv_step(draw: _SeededTensors) -> Inputs:
    given = {"x": draw.floats(5, 520), "weight": draw.floats(520, 4), "bias": draw.floats(520)}
    return given | _pool(draw, 3, 520) | {"activation": "silu"}


def _linear_attention_step(draw: _SeededTensors) -> Inputs:
    heads = {"q": draw.floats(5, 2, 72), "k": draw.floats(5, 2, 72), "v": draw.floats(5, 4, 80)}
    return heads | _pool(draw, 4, 72, 80) | {"g": -draw.floats(5, 4).abs()}


def _delta_step(draw: _SeededTensors) -> Inputs:
    return _linear_attention_step(draw) | {"beta": draw.floats(5, 4).abs(), "normalize": True}


def _linear_attention(draw: _SeededTensors) -> Inputs:
    heads = {"q": draw.leaf(250, 2, 64), "k": draw.leaf(250, 2, 64), "v": draw.leaf(250, 4, 128)}
    tree = {name: x for name, x in _attention(draw).items() if name in ("offsets", "parents")}
    g = -draw.floats(250, 4, std=0.1).float().abs()
    states = {"initial": draw.floats(2, 4, 64, 128).float().requires_grad_(), "finals": (0, 2, 5)}
    return heads | tree | states | {"g": g.requires_grad_()}


def _delta_rule(draw: _SeededTensors) -> Inputs:
    beta = draw.floats(250, 4).sigmoid().requires_grad_()
    return _linear_attention(draw) | {"beta": beta, "normalize": True}


# By name, each op that has a GPU kernel, and the function that makes its arguments.
CALLS: dict[str, tuple[Callable[..., Any], Callable[[_SeededTensors], Inputs]]] = {
    "logprob_entropy": (logprob_entropy, _logits),
    "linear_logprob_entropy": (linear_logprob_entropy, _head),
    "sample": (sample, _sample),
    "gae": (gae, _scan),
    "vtrace": (vtrace, lambda draw: _scan(draw, "log_ratios")),
    "policy_loss": (policy_loss, _policy_loss),
    "linear_policy_loss": (linear_policy_loss, _linear_policy_loss),
    "attention": (attention, _attention),
    "decode_attention": (decode_attention, _decode),
    "rms_norm": (rms_norm, _norm),
    "add_rms_norm": (add_rms_norm, _add_norm),
    "rotary_embedding": (rotary_embedding, _rotary),
    "rotary_embedding_to_cache": (rotary_embedding_to_cache, _rotary_to_cache),
    "gated_activation": (gated_activation, _gated),
    "causal_conv": (causal_conv, _conv),
    "causal_conv_step": (causal_conv_step, _conv_step),
    "gated_delta_step": (gated_delta_step, _delta_step),
    "gated_linear_attention_step": (gated_linear_attention_step, _linear_attention_step),
    "gated_delta_rule": (gated_delta_rule, _delta_rule),
    "gated_linear_attention": (gated_linear_attention, _linear_attention),
    "grouped_linear": (grouped_linear, _grouped),
}
_WRITES = ("keys", "values", "states")  # the arguments that an op changes in place


def run(op: str, backend: str, device: torch.device, dtype: torch.dtype) -> dict[str, Tensor]:
    """The outputs and the gradients of the op's small call, on the host."""
    draw = _SeededTensors(device, dtype)
    function, make_inputs = CALLS[op]
    inputs = make_inputs(draw)
    with use(backend), unchecked():
        result = function(**inputs)
    named = {"out": result} if isinstance(result, Tensor) else result._asdict()
    results = {name: x for name, x in named.items() if isinstance(x, Tensor)}
    results |= {name: inputs[name] for name in _WRITES if name in inputs}
    if outputs := [x for x in results.values() if x.requires_grad]:
        leaves = {name: x for name, x in inputs.items() if getattr(x, "requires_grad", False)}
        upstream = [draw.floats(*x.shape).to(x.dtype) for x in outputs]
        gradients = torch.autograd.grad(outputs, list(leaves.values()), upstream)
        results |= {f"{name}.grad": x for name, x in zip(leaves, gradients, strict=True)}
    return {name: x.detach().cpu() for name, x in results.items()}


self_check.trials.update(dict.fromkeys(CALLS, run))

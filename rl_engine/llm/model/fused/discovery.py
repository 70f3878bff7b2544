"""Find the modules that `layers` can compute, and prove it of each one by experiment.

No code here is specific to one model. A layout is guessed from a module's parts and the order in
which it calls them. The fused code then runs beside the module's own, and must give the same
queries, keys, values, result and gradient.

Real weights would hide differences: a new adapter adds 0, a norm may scale by 1, and a clamp may
never be reached. So in the experiment, cheap random maps stand in for the products and for
attention, and norms have random weights. Its tokens span many magnitudes and positions. It runs
on the host and reads no matrix, so it takes milliseconds for a layer of any size.

No experiment reaches every threshold. So the module's own code may also use only operators that
have none: it may not compare, clamp, round or count.
"""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map
from transformers.modeling_layers import GradientCheckpointingLayer

from rl_engine import backends, ops
from rl_engine.llm.model import attention_patch
from rl_engine.llm.model.attention_patch import Mask
from rl_engine.llm.model.fused.layers import (
    Attention,
    Branch,
    DecoderLayer,
    Form,
    FusedLayer,
    FusedMlp,
    GatedMlp,
    GatedNorm,
    Norm,
    inputs_of,
)
from rl_engine.llm.model.fused.projection import Projection
from rl_engine.llm.model.head import PROBE_FAILURES
from rl_engine.llm.model.patching import is_untouched, replacing
from rl_engine.llm.model.working_weights import using

_FAILURES = (*PROBE_FAILURES, KeyError, AssertionError)
_FORM = Form(torch.float32, partial(Projection, dtype=torch.float32))
_MLP_PARTS = (
    ("gate_proj", "up_proj", "down_proj"),
    ("gate_up_proj", "down_proj"),
    ("w1", "w3", "w2"),
    ("input_linear", "output_linear"),
)
_ATTENTION_INPUTS = ("q_proj", "k_proj", "v_proj"), ("qkv_proj",)
# The order in which a layer calls its norms (n), its attention (a) and its MLP (m), with the places
# in that order of the norms before and after attention, and before and after the MLP.
_ORDERS = {"nanm": (0, None, 2, None), "nannmn": (0, 2, 3, 5), "anmn": (None, 1, None, 3)}
# What the stand-ins multiply each token by, and where it is. The lengths have no common factor.
_GAINS, _POSITIONS = (1.0, 1.0, 30.0, 1e4), (0, 1 << 22, 9000)
# With views, these are all the operators that a module may use. They are smooth everywhere.
_OPERATORS = {"add", "sub", "mul", "div", "neg", "pow", "mean", "sqrt", "rsqrt", "_fused_rms_norm"}
_OPERATORS |= {"silu", "gelu", "tanh", "sigmoid", "erf"}
_OPERATORS |= {"cat", "clone", "repeat", "_to_copy", "_unsafe_view"}


class Call(NamedTuple):
    """A call of a module in a packed pass."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    after: nn.Module | None
    """The layer whose output it took, unchanged."""


@contextmanager
def watching(model: nn.Module) -> Iterator[dict[nn.Module, Call]]:
    """Yield the block's first call of each layer, and of each norm that is not inside a layer."""
    calls: dict[nn.Module, Call] = {}
    last: Any = None, None, None

    def begin(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        layer, out, copy = last
        x: Any = args[0] if args else kwargs.get("hidden_states")
        follows = copy is not None and x is out and torch.equal(out, copy)
        calls.setdefault(module, Call(args, dict(kwargs), layer if follows else None))

    def end(layer: nn.Module, _: Any, out: Any) -> None:
        nonlocal last
        last = layer, out, out.clone() if isinstance(out, Tensor) else None

    def watch(module: nn.Module) -> None:
        is_layer = isinstance(module, GradientCheckpointingLayer)
        if is_layer or is_like_norm(module):
            stack.enter_context(module.register_forward_pre_hook(begin, with_kwargs=True))
        if is_layer:
            stack.enter_context(module.register_forward_hook(end))
        else:
            for child in module.children():
                watch(child)

    with ExitStack() as stack:
        watch(model)
        yield calls


@contextmanager
def proving(model: nn.Module) -> Iterator[None]:
    """Surround the experiments of the `as_` functions, whatever mode the caller is in."""
    configs = attention_patch.configs_of(model)
    with (
        torch.inference_mode(False),
        torch.autocast("cpu", enabled=False),
        backends.use("torch"),
        attention_patch.use_implementation(configs, attention_patch.NAME),
    ):
        yield


def is_like_norm(module: nn.Module) -> bool:
    return _eps_of(module) is not None


def is_like_mlp(module: nn.Module) -> bool:
    return bool(_named(module, _MLP_PARTS))


def as_norm(module: nn.Module) -> Norm | None:
    """Describe a module that is an RMSNorm."""
    if (eps := _eps_of(module)) is None or _takes_gate(module):
        return None
    return _first_alike(module, [Norm(module, eps, offset) for offset in (0.0, 1.0)], 1)


def as_gated_norm(module: nn.Module) -> GatedNorm | None:
    """Describe a module that is an RMSNorm with a gate."""
    if (eps := _eps_of(module)) is None or not _takes_gate(module):
        return None
    norm = Norm(module, eps, 0.0)
    return _first_alike(module, [GatedNorm(norm, first) for first in (False, True)], 2)


def _takes_gate(module: nn.Module) -> bool:
    return "gate" in inspect.signature(type(module).forward).parameters


def _first_alike(module: Any, norms: Sequence[Any], inputs: int) -> Any:
    """Return the first of `norms` that computes what the module does from this many inputs."""
    if not is_untouched(module):
        return None
    weight = _random(len(module.weight), seed=1) + 1
    x = (_random(1, 8, len(weight)) + 0.5) * torch.logspace(-4, 3, 8, device="cpu")[:, None]
    x = torch.cat([x, 4 * _random(*x.shape, seed=3)][:inputs], 2)

    def traced(norm: Callable[..., Tensor]) -> list[Tensor]:
        return _traced(lambda x: norm(*x.chunk(inputs, 2)), x)

    try:
        with using({(module, "weight"): weight}):
            expected = traced(_restricted(module))
            return next((norm for norm in norms if _same(traced(norm), expected)), None)
    except _FAILURES:
        return None


def as_gated_mlp(module: Any) -> GatedMlp | None:
    """Describe a module that is a gated MLP."""
    if not (parts := _named(module, _MLP_PARTS)):
        return None
    (*inputs, output), others = parts, _other_parts(module, parts)
    if others is None or len(others) > 1 or any(map(_holds_tensors, others)):
        return None
    if not all(map(is_untouched, module.modules())):
        return None
    try:
        ramp = torch.linspace(-30, 30, 241, device="cpu")
        response = (others or [nn.SiLU()])[0](ramp.clone())  # Its operators are checked below.
        activation = next(
            name
            for name in ("silu", "gelu_tanh", "gelu")
            if torch.allclose(ops.gated_activation(ramp, ramp**0, name), response, 1e-5, 1e-5)
        )
        mlp = GatedMlp(module, inputs, output, activation)
        x = _random(1, len(_GAINS), output.out_features)
        with _standing_in({layer: layer.out_features for layer in parts}):
            expected = _traced(_restricted(module), x)
            return mlp if _same(_traced(FusedMlp(mlp, _FORM), x), expected) else None
    except (*_FAILURES, StopIteration):
        return None


def as_decoder_layer(module: nn.Module, call: Call) -> DecoderLayer | None:
    """Describe a decoder layer. Hooks on the layer itself, such as FSDP's, are not called."""
    parts = _other_parts(module, [])
    if parts is None or inputs_of(call.args, call.kwargs) is None:
        return None
    if not all(is_untouched(inner) for inner in module.modules() if inner is not module):
        return None
    norms = {part: norm for part in parts if (norm := as_norm(part))}
    attentions = [part for part in parts if "o_proj" in part._modules]
    mlps = [part for part in parts if part not in (*norms, *attentions)]
    if len(attentions) != 1 or len(mlps) != 1:
        return None
    try:
        return _prove(module, call, attentions[0], mlps[0], norms)
    except _FAILURES:
        return None


def usual_call(model: Any, layer: Any) -> Call:
    """Make up the call that most models make of a layer, for a model that cannot be run."""
    width = model.get_input_embeddings().weight.shape[-1]
    size = next((part.head_dim for part in layer.children() if hasattr(part, "head_dim")), 0)
    inputs = {
        "attention_mask": Mask(ops.attention, torch.float32, window=None, plain=True),
        "position_embeddings": (_random(1, 12, size), _random(1, 12, size)),
        "position_ids": _cycled(_POSITIONS, 12)[None],
    }
    return Call((_random(1, 12, width),), inputs, None)


def _prove(
    module: nn.Module, call: Call, attention: Any, mlp: nn.Module, norms: Mapping[nn.Module, Norm]
) -> DecoderLayer | None:
    inputs = _named(attention, _ATTENTION_INPUTS)
    linears = [*inputs, attention.o_proj]
    head_norms = [as_norm(part) for part in _named(attention, [("q_norm", "k_norm")])]
    if not inputs or None in head_norms:
        return None
    inner: Any = tuple(head_norms)
    if _other_parts(attention, [*linears, *(norm.module for norm in inner)]) != []:
        return None

    widths = {layer: layer.out_features for layer in linears} | {mlp: attention.o_proj.out_features}
    weights = {
        (norm.module, "weight"): _random(len(norm.weight), seed=i) / 2 + 1
        for i, norm in enumerate((*norms.values(), *inner))
    }
    order: list[nn.Module] = []
    with _standing_in(widths), using(weights):
        with ExitStack() as stack:
            for part in (*norms, attention, mlp):
                stack.enter_context(part.register_forward_pre_hook(lambda x, _: order.append(x)))
            expected, scoring = _run(_restricted(module.forward), call)
        places = _ORDERS["".join("n" if x in norms else "m" if x is mlp else "a" for x in order)]
        around = [None if i is None else norms[order[i]] for i in places]
        branches = Branch(*around[:2]), Branch(*around[2:])
        heads = expected[0].shape[1], expected[1].shape[1]
        gain = getattr(module, "residual_multiplier", 1.0)
        for rotates in (True, False):
            options = inner or None, rotates, scoring["scale"], scoring["softcap"]
            own = Attention(attention, inputs, attention.o_proj, heads, *options)
            layer = DecoderLayer(module, own, mlp, branches, gain)
            try:
                if _same(_run(FusedLayer(layer, _FORM), call)[0], expected):
                    return layer
            except _FAILURES:
                continue
    return None


def _run(forward: Callable[..., Any], call: Call) -> tuple[list[Tensor], dict[str, Any]]:
    """Call a layer on inputs like those of `call`, and record what it does.

    Return its queries, keys, values, result and gradient, and its settings for attention.
    """
    hidden, mask, tables = inputs_of(call.args, call.kwargs)  # type: ignore[misc]
    tokens, seen, settings = hidden.shape[1], list[Tensor](), dict[str, Any]()
    if not mask.plain or any(x.shape[:-1] != (1, tokens) for x in (hidden, *(tables or ()))):
        raise ValueError("its inputs are not those of one packed row")

    def attend(q: Tensor, k: Tensor, v: Tensor, **scoring: Any) -> Tensor:
        seen.extend((q, k, v))
        settings.update(scoring)
        return q + (0.7 * k - 0.4 * v).repeat_interleave(q.shape[1] // k.shape[1], 1)

    def run(x: Tensor) -> Tensor:
        def substitute(value: Any) -> Any:
            if value is hidden:
                return x
            if isinstance(value, Mask):
                return replace(value, attend=attend)
            if not isinstance(value, Tensor):
                return value
            if value.is_floating_point():
                return _random(*value.shape, seed=int(value is (tables or [None])[0]))
            return _cycled(_POSITIONS, value.numel()).view(value.shape)

        args, kwargs = tree_map(substitute, (call.args, call.kwargs))
        return forward(*args, **kwargs)

    results = _traced(run, _random(*hidden.shape))
    return [*(x.detach() for x in seen), *results], settings


def _traced(forward: Callable[[Tensor], Tensor], x: Tensor) -> list[Tensor]:
    """Return the result for `x` `[1, T, H]` and a gradient, each with the tokens first."""
    with torch.enable_grad():
        x = x.clone().requires_grad_()
        out = forward(x)
        (gradient,) = torch.autograd.grad(out, x, _random(*out.shape, seed=2))
    return [out.detach()[0], gradient[0]]


def _restricted(forward: Callable[..., Any]) -> Callable[..., Any]:
    def run(*args: Any, **kwargs: Any) -> Any:
        with _OnlySmoothOperators():
            return forward(*args, **kwargs)

    return run


class _OnlySmoothOperators(TorchDispatchMode):
    def __torch_dispatch__(self, operator: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = operator.overloadpacket.__name__.removesuffix("_")
        if not (operator.is_view or name in _OPERATORS):
            raise ValueError(f"it uses {name}")
        return operator(*args, **(kwargs or {}))


def _same(actual: Sequence[Tensor], expected: Sequence[Tensor]) -> bool:
    """Compare tensors on the scale of each token."""

    def close(a: Tensor, b: Tensor) -> bool:
        scale = b.flatten(1).abs().amax(1, keepdim=True)
        return a.shape == b.shape and bool(((a - b).flatten(1).abs() <= 1e-4 * scale).all())

    return len(actual) == len(expected) and all(map(close, actual, expected))


@contextmanager
def _standing_in(widths: Mapping[nn.Module, int]) -> Iterator[None]:
    """Replace each module with a random map of one input to this width."""

    def stand_in(width: int, seed: int) -> Callable[[Tensor], Tensor]:
        factors = _random(width, seed=seed)

        def forward(x: Tensor) -> Tensor:
            shifted = x.repeat(1, 1, (seed + width) // x.shape[2] + 1)[..., seed : seed + width]
            return shifted * factors * _cycled(_GAINS, x.shape[1])[:, None]

        return forward

    with replacing({m: stand_in(width, 3 + i) for i, (m, width) in enumerate(widths.items())}):
        yield


def _random(*shape: int, seed: int = 0) -> Tensor:
    """Return numbers from -1 to 1 that depend only on the arguments."""
    generator = torch.Generator().manual_seed(seed)
    return torch.rand(shape, generator=generator, dtype=torch.float32, device="cpu") * 2 - 1


def _cycled(values: Sequence[float], count: int) -> Tensor:
    return torch.tensor([values[i % len(values)] for i in range(count)], device="cpu")


def _eps_of(module: nn.Module) -> float | None:
    """Return the epsilon of a module that is built like a norm with a weight and no bias."""
    weights = {name: p.ndim for name, p in module._parameters.items() if p is not None}
    if weights != {"weight": 1} or module._modules or module._buffers:
        return None
    eps = getattr(module, "variance_epsilon", getattr(module, "eps", None))
    return eps if isinstance(eps, float) else None


def _named(module: nn.Module, choices: Sequence[Sequence[str]]) -> list[Any]:
    """Return the first of these sets of parts that the module has."""
    names = next((own for own in choices if all(map(module._modules.get, own))), ())
    return [module._modules[name] for name in names]


def _holds_tensors(module: nn.Module) -> bool:
    return bool([*module.parameters(), *module.buffers()])


def _other_parts(module: nn.Module, known: Sequence[nn.Module]) -> list[nn.Module] | None:
    """Return the parts beside `known` and dropout, or None if it has a tensor of its own.

    Such a tensor may do nothing now, as a gate that starts at 1, and matter once it has changed.
    """
    own = (*module._parameters.values(), *module._buffers.values(), *vars(module).values())
    if any(isinstance(x, Tensor) for x in own):
        return None
    idle = nn.Dropout, nn.Identity
    return [part for part in module.children() if part not in known and type(part) not in idle]

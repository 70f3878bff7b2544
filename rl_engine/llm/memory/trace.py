"""Measures layers of any kind, by running a twin of the model that has no weights.

The twin is on the meta device, where tensors have only shapes. It runs the model's own code with
the replacements of a packed pass, and one layer stands for all that are built alike. What is
measured therefore follows any change of that code. Attention and the recurrences are stood in for
by nodes that keep what those ops keep.
"""

import logging
import math
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import count
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

from rl_engine import backends
from rl_engine.llm.memory.scan import Scan
from rl_engine.llm.model import attention_patch, patching, recurrence_patch, tokenwise
from rl_engine.llm.model.experts import Experts
from rl_engine.llm.model.fused import FusedModel, discovery
from rl_engine.llm.model.head import PROBE_FAILURES
from rl_engine.llm.model.working_weights import matmul_weights

_log = logging.getLogger(__name__)

_PRODUCTS = {nn.functional.linear, torch.addmm, torch.matmul, Tensor.matmul, Tensor.__matmul__}
_FEWEST_TOKENS = 11

Learns = Callable[[nn.Module, Tensor], bool]
"""Whether a module's parameter is trained, by itself or through an adapter."""


class Cached(NamedTuple):
    """What a rollout keeps of one layer."""

    keys: int
    """The elements of a token's keys and values. It is 0 if they are those of an earlier layer."""
    states: tuple[tuple[int, ...], ...]
    """The shape of each of a sequence's states."""


class Activations(NamedTuple):
    """The bytes of one layer for each token, as in `layers.Layer`."""

    kept: float
    backward: float
    mlp_scratch: float
    recomputed: float
    forward: float
    scan: Scan | None
    scanning: float


class Stem(NamedTuple):
    """The bytes for each token of what comes before the layers, beside the embedding."""

    kept: float = 0
    """What stays for the whole pass, such as an input of its own for each layer."""
    peak: float = 0
    """The most that is held as that is computed."""


class Trace(NamedTuple):
    cached: list[Cached]
    activations: list[Activations]
    """Both have an entry for each layer."""
    stem: Stem


_traces: dict[Hashable, Trace] = {}  # Each takes a few tenths of a second.


def trace(
    model: Any,
    layers: Sequence[nn.Module],
    learns: Learns,
    dtype: torch.dtype,
    residual: torch.dtype,
) -> Trace | None:
    """Measure a packed pass with products in `dtype`, or return None if the twin cannot run."""
    decoder, settings = model.get_decoder(), vars(model.config.get_text_config())
    key = _kind(decoder, learns), repr(settings | {"_name_or_path": ""}), dtype, residual
    if key not in _traces:
        try:
            with torch.inference_mode(False), backends.use("torch"):
                _traces[key] = _Twin(decoder, layers, learns, dtype, residual).trace()
        except (*PROBE_FAILURES, KeyError, AssertionError) as error:
            _log.debug("the layers of %s cannot be traced: %r", type(model).__name__, error)
            return None
    return _traces[key]


def _kind(module: nn.Module, learns: Learns) -> Hashable:
    """Describe how a module is built, and what learns in it."""
    learning = (learns(m, p) for m in module.modules() for p in m.parameters(recurse=False))
    return patching.kind_of(module), *learning


class _Call(NamedTuple):
    """A call of a layer."""

    forward: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @property
    def hidden(self) -> Tensor:
        return self.args[0] if self.args else self.kwargs["hidden_states"]

    def run(self, hidden: Tensor) -> Any:
        if self.args:
            return self.forward(hidden, *self.args[1:], **self.kwargs)
        return self.forward(**{**self.kwargs, "hidden_states": hidden})


class _Twin:
    """A copy of a decoder's modules on the meta device, with the dtypes that a pass gives it."""

    def __init__(
        self,
        decoder: nn.Module,
        layers: Sequence[nn.Module],
        learns: Learns,
        dtype: torch.dtype,
        residual: torch.dtype,
    ) -> None:
        self._learns, self._dtype, self._residual = learns, dtype, residual
        self._copies: dict[nn.Module, nn.Module] = {}
        kinds: dict[Hashable, nn.Module] = {}
        for layer in layers:
            self._copies[layer] = self._copy(kinds.setdefault(_kind(layer, learns), layer))
        self._layers = [self._copies[layer] for layer in layers]
        self._decoder = self._copy(decoder)
        for _, weight in matmul_weights(self._decoder):
            weight.data = torch.empty_like(weight, dtype=dtype)
        # No weight's size is a multiple of this prime, so such a size is that of an activation.
        sizes = {p.numel() for p in self._decoder.parameters()} - {0}
        primes = (n for n in count(_FEWEST_TOKENS) if all(n % i for i in range(2, n)))
        self._meter = _Meter(next(n for n in primes if all(size % n for size in sizes)))
        self._experts = Experts(self._decoder).for_pass(dtype)
        self._scanned: tuple[Scan | None, int] = None, 0  # the last, and what was alive in it

    def trace(self) -> Trace:
        with (
            discovery.watching(self._decoder) as calls,
            tokenwise.watching(self._decoder) as candidates,
        ):
            cached, stem = self._find_cache()
        fused = FusedModel(self._decoder, calls).for_pass(self._dtype, chained=False)
        fused = {**fused, **self._experts}
        tokens = self._meter.tokens
        pieces = [
            module
            for module, ((args, kwargs), *_) in candidates.items()
            if all(tokens in x.shape[:-1] for x in _tensors((args, kwargs)))
            if _has_matrices(module) or module not in fused
        ]
        measured: dict[nn.Module, Activations] = {}

        def measure(layer: nn.Module, call: _Call) -> Any:
            result, measured[layer] = self._measure(call, pieces)
            return result

        with torch.no_grad():
            self._run(measure, fused, _attend, self._recur, self._dtype)
        return Trace([cached[x] for x in self._layers], [measured[x] for x in self._layers], stem)

    def _copy(self, module: Any) -> nn.Module:
        """Copy a module with no hook or patch. A quantised linear layer becomes a plain one."""
        if module in self._copies:
            return self._copies[module]
        if hasattr(module, "out_features") and not _is_dense(module):
            copy = nn.Linear(module.in_features, module.out_features, False, device="meta")
            learns = any(self._learns(module, p) for p in module.parameters())
            return self._copies.setdefault(module, copy.requires_grad_(learns).eval())
        self._copies[module] = copy = object.__new__(type(module))
        nn.Module.__init__(copy)
        for name in vars(module).keys() - vars(copy).keys() - {"forward"}:
            own = vars(module)[name]
            vars(copy)[name] = _on_meta(own) if isinstance(own, Tensor) else own
        copy.training = False
        for name, p in module._parameters.items():
            copy._parameters[name] = None if p is None else self._weight(module, p)
        copy._buffers = {k: x if x is None else _on_meta(x) for k, x in module._buffers.items()}
        copy._modules = {k: x if x is None else self._copy(x) for k, x in module._modules.items()}
        return copy

    def _weight(self, module: nn.Module, weight: Tensor) -> nn.Parameter:
        empty = torch.empty(weight.shape, dtype=self._residual, device="meta")
        return nn.Parameter(empty, self._learns(module, weight))

    def _run(
        self,
        around: Callable[[nn.Module, _Call], Any],
        forwards: patching.Forwards,
        attend: attention_patch.Attend,
        recur: recurrence_patch.Recur,
        attention_dtype: Any,
    ) -> None:
        """Run the decoder. `around(layer, call)` takes the first call of each kind of layer."""
        decoder, results = self._decoder, dict[nn.Module, Any]()

        def run_layer(layer: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if layer not in results:
                forward = forwards.get(layer) or partial(type(layer).forward, layer)
                results[layer] = around(layer, _Call(forward, args, kwargs))
            return results[layer]

        sources = recurrence_patch.sources_of(recurrence_patch.mixers_of(decoder))
        ids = torch.zeros(1, self._meter.tokens, dtype=torch.long, device="meta")
        with (
            patching.replacing({**forwards, **{x: partial(run_layer, x) for x in self._layers}}),
            attention_patch.use_implementation(
                attention_patch.configs_of(decoder), attention_patch.NAME
            ),
            attention_patch.attention_function(attend, attention_dtype, {}),
            recurrence_patch.recurrence_function(recur, self._dtype, sources),
            _Autocast(self._dtype),
            self._meter,
        ):
            decoder(input_ids=ids, attention_mask=ids, position_ids=ids, use_cache=False)

    def _find_cache(self) -> tuple[dict[nn.Module, Cached], Stem]:
        meter, cached, stems = self._meter, dict[nn.Module, Cached](), list[Stem]()
        keys: list[int] = []
        states: list[tuple[int, ...]] = []
        seen: list[tuple[Any, Any]] = []

        def attend(q: Tensor, k: Tensor, v: Tensor, **_: Any) -> Tensor:
            if (storages := (k.untyped_storage(), v.untyped_storage())) not in seen:
                seen.append(storages)
                keys.append(k.shape[1:].numel() + v.shape[1:].numel())
            return _attend(q, k, v)

        def recur(call: recurrence_patch.Recurrence) -> Tensor:
            states.append(call.state_shape)
            return self._recur(call)

        def note(layer: nn.Module, call: _Call) -> Any:
            if not stems:
                hidden = call.hidden
                others = [x for x in _tensors(call) if x is not hidden]
                # An input that is sliced for each layer gets a whole gradient from each, and a sum.
                gradients = sum(2 * x.untyped_storage().nbytes() for x in others if x.requires_grad)
                kept, peak = (x - hidden.nbytes for x in (meter.live + gradients, meter.peak))
                stems.append(Stem(kept / meter.tokens, peak / meter.tokens))
            del keys[:], states[:]
            with torch.no_grad():
                result = call.run(call.hidden)
            cached[layer] = Cached(sum(keys), tuple(states))
            return result

        # Keys are given no dtype, since a cast would hide that two layers have the same.
        with torch.enable_grad():
            self._run(note, self._experts, attend, recur, None)
        if not any(own.keys or own.states for own in cached.values()):
            raise ValueError("no layer attends or recurs through the functions that we replace")
        return cached, stems[0]

    def _recur(self, call: recurrence_patch.Recurrence) -> Tensor:
        (out,) = _Keeping.apply([(call.inputs[0].shape, call.inputs[0].dtype)], *call.inputs)
        if out.requires_grad and len(call.state_shape) == 3:
            heads, keys, values = call.state_shape
            scan = Scan(heads, keys, values, is_delta_rule=len(call.inputs) == 5)

            def note(*_: Any) -> None:
                self._scanned = scan, self._meter.live

            out.grad_fn.register_hook(note)
        return out

    def _measure(self, call: _Call, pieces: Sequence[nn.Module]) -> tuple[Any, Activations]:
        """Run a layer whole, as checkpointing runs it in pieces, and with no gradient."""
        meter, scratch = self._meter, [0]
        source, stream = call.hidden.detach().requires_grad_(), call.hidden.nbytes

        def both_ways() -> tuple[int, int]:
            """Return what is kept, with the layer's input and not its result, and the peak."""
            with torch.enable_grad(), meter.section() as section:
                out = _tensors(call.run(source.clone()))[0]
                kept = meter.live - section.start - stream
                out.backward(torch.empty_like(out))
            source.grad = None
            return kept, section.peak

        def in_pieces(module: nn.Module, own: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            with torch.no_grad(), meter.section(hidden=True) as section:
                results, structure = tree_flatten(own(*args, **kwargs))
            scratch.append(section.peak * _has_matrices(module))
            specs = [(x.shape, x.dtype) for x in results if x is not None]
            nothing = [x is None for x in results]
            del results
            made = iter(_Keeping.apply(specs, *_tensors((args, kwargs))))
            return tree_unflatten([None if x else next(made) for x in nothing], structure)

        self._scanned = None, (start := meter.live)
        kept, peak = both_ways()
        # A real pass has let go of the layer's result by then.
        scan, scanning = self._scanned[0], self._scanned[1] - start - stream
        with _wrapping(pieces, in_pieces):
            _, recomputed = both_ways()
            with meter.section() as section:
                result = call.run(source.clone())
        # The decoder holds its embeddings too. A checkpoint has counted the input of a layer, and
        # does not compute its result again.
        tokens = meter.tokens
        return result, Activations(
            kept=kept / tokens,
            backward=(peak - kept) / tokens,
            mlp_scratch=max(scratch) / tokens,
            recomputed=(recomputed - 2 * stream) / tokens,
            forward=(section.peak + stream) / tokens,
            scan=scan,
            scanning=scanning / tokens if scan else 0,
        )


@contextmanager
def _wrapping(modules: Sequence[nn.Module], wrapper: Callable[..., Any]) -> Iterator[None]:
    """Call `wrapper(module, forward, ...)` in place of each module's current `forward`."""
    before = [vars(module).get("forward") for module in modules]
    for module in modules:
        vars(module)["forward"] = partial(wrapper, module, module.forward)
    try:
        yield
    finally:
        for module, own in zip(modules, before, strict=True):
            del vars(module)["forward"]
            if own is not None:
                vars(module)["forward"] = own


def _attend(q: Tensor, k: Tensor, v: Tensor, **_: Any) -> Tensor:
    results = [((*q.shape[:2], v.shape[2]), q.dtype), (q.shape[:2], torch.float32)]
    return _KeepingResults.apply(results, q, k, v)[0]


class _Keeping(torch.autograd.Function):
    """Stands for an op that keeps its inputs. `results` has the shape and dtype of each result."""

    @staticmethod
    def forward(ctx: Any, results: Any, *inputs: Tensor) -> tuple[Tensor, ...]:
        ctx.save_for_backward(*inputs)
        return tuple(torch.empty(shape, dtype=dtype, device="meta") for shape, dtype in results)

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> tuple[Tensor | None, ...]:
        pairs = zip(ctx.saved_tensors, ctx.needs_input_grad[1:], strict=False)
        return None, *(x.new_empty(x.shape) if wanted else None for x, wanted in pairs)


class _KeepingResults(_Keeping):
    """Stands for one that keeps its results too."""

    @staticmethod
    def forward(ctx: Any, results: Any, *inputs: Tensor) -> tuple[Tensor, ...]:
        made = _Keeping.forward(ctx, results, *inputs)
        ctx.save_for_backward(*inputs, *made)
        return made


class _Autocast(TorchFunctionMode):
    """Narrows the operands of products, as autocast does on devices that have it."""

    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype = dtype

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in _PRODUCTS:
            args = tree_map_only(Tensor, lambda x: x.to(self._dtype), args)
        return function(*args, **(kwargs or {}))


class _Section:
    def __init__(self, start: int) -> None:
        self.start, self.peak = start, 0


class _Meter(TorchDispatchMode):
    """Counts the bytes that are alive in tensors whose size is a multiple of `tokens`."""

    def __init__(self, tokens: int) -> None:
        super().__init__()
        self.tokens, self.live, self.peak = tokens, 0, 0
        self._counted: weakref.WeakSet[Any] = weakref.WeakSet()

    @contextmanager
    def section(self, *, hidden: bool = False) -> Iterator[_Section]:
        """Find the most that a block adds. If it is `hidden`, outer blocks do not see that."""
        outer, self.peak, section = self.peak, self.live, _Section(self.live)
        yield section
        section.peak = self.peak - section.start
        self.peak = outer if hidden else max(outer, self.peak)

    def __torch_dispatch__(self, operator: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.Tag.data_dependent_output in operator.tags and args[0].is_meta:
            return True  # It asks for a value, which is most often that of a check.
        result = operator(*args, **(kwargs or {}))
        for storage in (x.untyped_storage() for x in _tensors(result) if x.is_meta):
            if storage.nbytes() % self.tokens == 0 and storage not in self._counted:
                self._counted.add(storage)
                self._add(storage.nbytes())
                weakref.finalize(storage, self._add, -storage.nbytes())
        return result

    def _add(self, size: int) -> None:
        self.live += size
        self.peak = max(self.peak, self.live)


def _tensors(tree: Any) -> list[Tensor]:
    return [x for x in tree_leaves(tree) if isinstance(x, Tensor)]


def _on_meta(x: Tensor) -> Tensor:
    return torch.empty(x.shape, dtype=x.dtype, device="meta")


def _is_dense(linear: Any) -> bool:
    weight = linear._parameters.get("weight")
    floating = weight is not None and weight.is_floating_point() and weight.itemsize > 1
    return floating and math.prod(weight.shape) == linear.in_features * linear.out_features


def _has_matrices(module: nn.Module) -> bool:
    return any(p.ndim > 1 for p in module.parameters())

"""Faster and leaner `forward` methods for the layers that Llama and its kin share.

- `discovery` finds those layers in a model, and proves that `layers` computes the same.
- `projection` applies linear layers that share an input, and `merged` does that in decoding.
"""

from collections.abc import Callable, Hashable, Iterable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from rl_engine import backends, ops
from rl_engine.llm.model import attention_patch
from rl_engine.llm.model.fused import discovery
from rl_engine.llm.model.fused.layers import Form, FusedLayer, FusedMlp, FusedNorm, fused_linear
from rl_engine.llm.model.fused.merged import Buffers, MergedProjection
from rl_engine.llm.model.fused.projection import Part, Projection
from rl_engine.llm.model.patching import Forwards, has_hooks, is_untouched, kind_of
from rl_engine.llm.model.restore import eval_mode
from rl_engine.ops.unchecked import decoding_ops


def would_fuse(model: Any, layers: Iterable[nn.Module], *, packing: bool) -> set[nn.Module]:
    """Return which of these layers, and which MLPs, would run fused. This reads no weight."""
    verdicts: dict[Hashable, set[str]] = {}
    found: set[nn.Module] = set()
    packs = packing and attention_patch.may_pack(model)
    with (
        eval_mode(model),
        backends.use("torch"),
        attention_patch.use_implementation(attention_patch.configs_of(model), attention_patch.NAME),
    ):
        for layer in layers:
            if (kind := kind_of(layer)) not in verdicts:
                verdicts[kind] = {n for n, m in layer.named_modules() if discovery.as_gated_mlp(m)}
                if packs and discovery.as_decoder_layer(layer, discovery.usual_call(model, layer)):
                    verdicts[kind].add("")
            found.update(map(layer.get_submodule, verdicts[kind]))
    return found


class FusedModel:
    """The modules of a model that can run fused.

    Args:
        calls: what `discovery.watching` saw in a packed pass. It is empty if the model is padded.

    Attributes:
        layers, mlps, norms: the descriptions of those modules. An MLP may be inside any layer.
    """

    def __init__(self, model: nn.Module, calls: Mapping[nn.Module, discovery.Call]) -> None:
        self._model = model
        self.mlps = {m: mlp for m in model.modules() if (mlp := discovery.as_gated_mlp(m))}
        layers = ((m, discovery.as_decoder_layer(m, call)) for m, call in calls.items())
        self.layers = {m: layer for m, layer in layers if layer}
        self._after = {m: call.after for m, call in calls.items() if call.after in self.layers}
        self.norms = {m: norm for m in self._after if (norm := discovery.as_norm(m))}
        self._parts = {
            m: [(inner, dict(inner._modules)) for inner in m.modules()]
            for m in (*self.mlps, *self.layers, *self.norms)
        }
        self._buffers: Buffers = {}

    def for_decoding(self, device: torch.device, dtype: torch.dtype, *, may_move: bool) -> Forwards:
        """Return the replacements for one rollout. Its weights must be installed.

        With `may_move`, a GPU's weights are moved next to each other, if they are not yet.
        """
        project = partial(MergedProjection, dtype=dtype, buffers=self._buffers, may_move=may_move)
        form = Form(dtype, project, decoding_ops(device, dtype) if self.layers else ops)
        with torch.no_grad():
            return self._forwards(form, chained=True, decoding=True)

    def release(self) -> None:
        """Free the merged adapters, which no CUDA graph may be using."""
        self._buffers.clear()

    def for_pass(self, dtype: torch.dtype, *, chained: bool, sharded: bool = False) -> Forwards:
        """Return the replacements for one pass. They round alike with and without gradients.

        Args:
            chained: whether a layer may compute the next one's norm. One that is recomputed or
                gathered by itself may not.
            sharded: whether the hooks on the layers themselves are FSDP's, which suit fused layers.
        """
        form = Form(dtype, partial(Projection, dtype=dtype))
        return self._forwards(form, chained=chained, sharded=sharded)

    def _forwards(
        self, form: Form, *, chained: bool, decoding: bool = False, sharded: bool = False
    ) -> Forwards:
        forwards: dict[nn.Module, Callable[..., Tensor]] = {}
        done: set[nn.Module] = set()
        for module, mlp in self.mlps.items():
            if self._is_as_found(module):
                forwards[module] = FusedMlp(mlp, form)
                done.add(module)
        for module, layer in self.layers.items():
            if self._is_as_found(module, sharded):
                forwards[module] = FusedLayer(layer, form)
                done.add(layer.attention.module)
        forwards |= {m: FusedNorm(x, form) for m, x in self.norms.items() if self._is_as_found(m)}
        for module, before in self._after.items() if chained else ():
            first: Any = forwards.get(before)  # type: ignore[arg-type]
            second = forwards.get(module)
            if first and second:
                first.following = second.first_norm if isinstance(second, FusedLayer) else second

        def search(module: nn.Module) -> None:
            """Find the linear layers that are left. A plain one gains only in decoding."""
            part = Part.of(module)
            if part.lora or (part.is_plain and decoding and module.weight.is_cpu):
                forwards[module] = partial(fused_linear, module, form.project([module]))
            elif module not in done:
                for child in module.children():
                    search(child)

        search(self._model)
        return forwards

    def _is_as_found(self, module: nn.Module, sharded: bool = False) -> bool:
        """Return whether it has the same parts as it had, and nothing watches or changes them."""
        (_, parts), *inner = self._parts[module]
        if module.training or "forward" in vars(module) or (has_hooks(module) and not sharded):
            return False
        return module._modules == parts and all(
            part._modules == own and is_untouched(part) for part, own in inner
        )

"""Faster and leaner `forward` methods for the layers that Llama and its kin share.

- `discovery` finds those layers in a model, and proves that `layers` computes the same.
- `projection` applies linear layers that share an input, and `merged` does that in decoding.
"""

from collections.abc import Hashable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import nn
from transformers.modeling_layers import GradientCheckpointingLayer

from rl_engine import ops
from rl_engine.llm.model import attention_patch, packability
from rl_engine.llm.model.fused import discovery
from rl_engine.llm.model.fused.layers import (
    DecoderLayer,
    Form,
    FusedLayer,
    FusedMlp,
    FusedNorm,
    GatedMlp,
    GatedNorm,
    Norm,
    fused_linear,
    fused_norm,
)
from rl_engine.llm.model.fused.merged import Buffers, MergedProjection
from rl_engine.llm.model.fused.projection import Part, Projection
from rl_engine.llm.model.patching import Forwards, is_untouched, kind_of, settings_of
from rl_engine.llm.model.restore import eval_mode
from rl_engine.ops.cpu_products import has_faster_product
from rl_engine.ops.unchecked import decoding_ops


def would_fuse(model: Any, layers: Iterable[nn.Module], *, packing: bool) -> set[nn.Module]:
    """Return which of these layers, and which MLPs, would run fused. This reads no weight."""
    verdicts: dict[Hashable, set[str]] = {}
    found: set[nn.Module] = set()
    packs = packing and packability.may_pack(model)
    with eval_mode(model), discovery.proving(model):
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
        layers, mlps, norms: the descriptions of those modules as of the last pass. An MLP or a norm
            may be inside any layer. A module is proved again whenever its settings or parts change.
    """

    def __init__(self, model: nn.Module, calls: Mapping[nn.Module, discovery.Call]) -> None:
        self._model, self._calls = model, calls
        self._configs = attention_patch.configs_of(model)
        self.layers: dict[nn.Module, DecoderLayer] = {}
        self.mlps: dict[nn.Module, GatedMlp] = {}
        self.norms: dict[nn.Module, Norm | GatedNorm] = {}
        self._candidates = [m for m in model.modules() if discovery.is_like_mlp(m) or m in calls]
        self._proved_with: dict[nn.Module, list[Any]] = {}
        self._inside: dict[nn.Module, list[nn.Module]] = {}
        self._buffers: Buffers = {}
        self._update(sharded=False)
        own_code = (m for m in calls if m not in self.layers)
        inside = (x for m in own_code for x in m.modules() if x is not m)
        self._candidates += filter(discovery.is_like_norm, inside)
        self._update(sharded=False)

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
        usable = self._update(sharded)
        forwards: dict[nn.Module, Any] = {}
        done: set[nn.Module] = set()
        for module in usable:
            if mlp := self.mlps.get(module):
                forwards[module] = FusedMlp(mlp, form)
                done.add(module)
            elif layer := self.layers.get(module):
                forwards[module] = FusedLayer(layer, form)
                done.add(layer.attention.module)
            elif norm := self.norms.get(module):
                forwards[module] = partial(fused_norm, module, norm)
        for module in usable:
            call = self._calls.get(module)
            before = call and call.after and forwards.get(call.after)
            if not isinstance(before, FusedLayer):
                continue
            if isinstance(norm := self.norms.get(module), Norm):
                forwards[module] = FusedNorm(norm, form)
            own = forwards.get(module)
            if chained and isinstance(own, FusedLayer | FusedNorm):
                before.following = own.first_norm if isinstance(own, FusedLayer) else own

        # Then the linear layers that are left. A plain one may gain, but only on a CPU.
        is_faster, left = has_faster_product(form.dtype), [(self._model, decoding)]
        while left:
            module, gains = left.pop()
            part = Part.of(module)
            if part.lora or (part.is_plain and gains and module.weight.is_cpu):
                forwards[module] = partial(fused_linear, module, form.project([module]))
            elif module not in done:
                gains = gains or (is_faster and isinstance(module, GradientCheckpointingLayer))
                left += [(child, gains) for child in module.children()]
        return forwards

    def _update(self, sharded: bool) -> list[nn.Module]:
        """Prove the modules that have changed, and return those that nothing watches or patches."""
        shared, usable = settings_of(self._configs), []
        for module in self._candidates:
            parts, first = (
                [*_own_code(module)],
                int(sharded and isinstance(module, GradientCheckpointingLayer)),
            )
            settings = shared + settings_of(parts, hooks=False)  # Those of FSDP come and go.
            settings += [child for part in parts for child in part._modules.values()]
            if settings != self._proved_with.get(module):
                if not all(map(is_untouched, [*module.modules()][first:])):
                    continue
                self._prove(module)
                self._proved_with[module], self._inside[module] = settings, [*module.modules()]
            if all(map(is_untouched, self._inside[module][first:])):
                usable.append(module)
        return usable

    def _prove(self, module: nn.Module) -> None:
        def note(descriptions: dict[nn.Module, Any], found: Any) -> None:
            descriptions.pop(module, None)
            if found:
                descriptions[module] = found

        with discovery.proving(self._model):
            note(self.mlps, discovery.as_gated_mlp(module))
            if call := self._calls.get(module):
                note(self.layers, discovery.as_decoder_layer(module, call))
            note(self.norms, discovery.as_norm(module) or discovery.as_gated_norm(module))


def _own_code(module: nn.Module) -> Iterator[nn.Module]:
    """Yield the module and its parts, down to the linear layers. Those are read at every pass."""
    yield module
    for child in module.children():
        if not hasattr(child, "out_features"):
            yield from _own_code(child)

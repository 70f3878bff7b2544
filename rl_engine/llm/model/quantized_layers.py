"""bitsandbytes' linear layers, with a forward pass that is the same in sampling and in training.

Their weights and files are bitsandbytes' own. Its forward passes are not used, for three reasons.
On some CPUs its 4-bit layer repacks the weight in eval mode, with loss, and then gives no gradient.
Its 8-bit layer rounds the inputs too, in a way that depends on the batch. Both cast their bias in
place. These layers multiply by the dequantised weight, in the dtype of the pass.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from rl_engine.backends import bnb as _bnb
from rl_engine.errors import UserError
from rl_engine.llm.model import storage
from rl_engine.ops.product import product

_bnb.preload()

import bitsandbytes as bnb  # noqa: E402

# On a CPU a slab stays in the cache between its dequantisation and its product.
_CPU_SLAB_ELEMENTS, _GPU_SLAB_ELEMENTS = 1 << 20, 1 << 24
_ROWS_OF_SOURCE = "source_row_sums"


class _Dequantizing(nn.Linear):
    """What the 4-bit and 8-bit layers share. Each says how to dequantise slabs of its rows."""

    weight: Any

    def slabs(self, dtype: torch.dtype, rows: int) -> Iterator[tuple[slice, Tensor]]:
        """Yield about `rows` rows of the weight at a time, each with its place."""
        raise NotImplementedError

    def dequantized(self, dtype: torch.dtype) -> Tensor:
        """Return the weight, laid out as in the layer that this one replaced."""
        ((_, weight),) = self.slabs(dtype, self.out_features)
        return weight.T.contiguous() if self.transposed else weight

    @property
    def transposed(self) -> bool:
        """Whether it replaced a `Conv1D`, whose weight is `[I, O]`."""
        return issubclass(getattr(self, "source_cls", nn.Linear), Conv1D)

    def forward(self, input: Tensor) -> Tensor:
        if not input.is_floating_point():
            raise UserError(
                "this model casts its activations to the dtype of a layer's weight, so it cannot "
                "run with quantised layers"
            )
        kind = input.device.type
        dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else input.dtype
        rows = input.reshape(-1, input.shape[-1]).to(dtype)
        wanted = rows.requires_grad and torch.is_grad_enabled()
        out = _Product.apply(rows, self) if wanted else self.product(rows)
        if self.bias is not None:
            out += self.bias.to(dtype)
        return out.view(*input.shape[:-1], self.out_features)

    def product(self, rows: Tensor) -> Tensor:
        """Return `rows @ weight.T`, with no gradient."""
        out = rows.new_empty(len(rows), self.out_features)
        for place, slab in self.slabs(rows.dtype, self._rows_at_once(rows)):
            product(rows, slab.T, out[:, place])
        return out

    def input_gradient(self, gradient: Tensor) -> Tensor:
        """Return `gradient @ weight`."""
        # In 16 bits, a sum over slabs would be rounded once for each.
        whole = gradient.dtype in storage.HALF
        size = self.out_features if whole else self._rows_at_once(gradient)
        out = gradient.new_empty(len(gradient), self.in_features)
        for place, slab in self.slabs(gradient.dtype, size):
            product(gradient[:, place], slab, out, add=place.start > 0)
        return out

    def _apply(self, fn: Any, recurse: bool = True) -> Any:
        """Move or cast the layer. The scales follow the weight, and are never cast."""
        self.weight.data = fn(self.weight.data)
        self._move_scales()
        if self.bias is not None:
            self.bias.data = fn(self.bias.data)
        return self

    def _move_scales(self) -> None:
        raise NotImplementedError

    def _rows_at_once(self, x: Tensor) -> int:
        return max(_CPU_SLAB_ELEMENTS // self.in_features, 1) if x.is_cpu else self.out_features


class _Product(torch.autograd.Function):
    """Keeps nothing for the backward pass, which dequantises the weight again."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, layer: _Dequantizing) -> Tensor:
        ctx.layer = layer
        return layer.product(rows)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return ctx.layer.input_gradient(gradient), None


class Linear4bit(_Dequantizing, bnb.nn.Linear4bit):
    """A frozen linear layer in NF4 or FP4.

    Its scales are also buffers, so that whatever counts, shares or broadcasts a model's tensors
    finds them.
    """

    def slabs(self, dtype: torch.dtype, rows: int) -> Iterator[tuple[slice, Tensor]]:
        state, packed = self.weight.quant_state, self.weight.data.view(-1)
        scales, block, width = state.absmax, state.blocksize, self.in_features
        if state.nested:
            scales = bnb.functional.dequantize_blockwise(scales, state.state2).add_(state.offset)
        rows = -(-rows // block) * block  # so that each slab begins at a block
        for first in range(0, self.out_features, rows):
            place = slice(first, min(first + rows, self.out_features))
            start, stop = place.start * width, place.stop * width
            own = packed[start // 2 : (stop + 1) // 2]
            # The CPU's kernel is right only for rows of whole blocks, and its threads take rows.
            if partial := -len(own) % (block // 2):
                own = nn.functional.pad(own, (0, partial))
            shape = (2 * len(own) // block, block)
            own_scales = scales[start // block :][: shape[0]].float()
            values = torch.ops.bitsandbytes.dequantize_4bit.default(
                own, own_scales, block, state.quant_type, shape, dtype
            )
            yield place, values.view(-1)[: stop - start].view(-1, width)

    def product(self, rows: Tensor) -> Tensor:
        if rows.is_cuda and rows.dtype in storage.HALF and len(rows):  # fused, for few rows
            with torch.no_grad():
                return bnb.matmul_4bit(rows.contiguous(), self.weight.data, self.weight.quant_state)
        return super().product(rows)

    def fingerprint(self) -> bytes:
        """Identify the weight by what it was quantised from, if that is known.

        Devices may round a few of its elements differently, and a run must resume on any of them.
        """
        if (sums := self.source_sums) is not None:
            return sums.cpu().numpy().tobytes()
        state = self.weight.quant_state
        scales = [state.absmax, state.state2.absmax] if state.nested else [state.absmax]
        return b"".join(map(storage.byte_sums, [self.weight.data, *scales]))

    @property
    def source_sums(self) -> Tensor | None:
        """The `storage.row_sums` of the weight that this one was quantised from, if known."""
        return self._buffers.get(_ROWS_OF_SOURCE)

    def set_source_sums(self, sums: Tensor) -> None:
        self.register_buffer(_ROWS_OF_SOURCE, sums.to(self.weight.device), persistent=False)

    def packed(self) -> dict[str, Tensor]:
        """Return the tensors that `unpack` takes."""
        return {"weight": self.weight.data, **self.weight.quant_state.as_dict(packed=True)}

    def _move_scales(self) -> None:
        (state := self.weight.quant_state).to(self.weight.device)
        nested = {"offset": state.offset, "absmax2": state.state2.absmax} if state.nested else {}
        for name, tensor in {"absmax": state.absmax, **nested}.items():
            self.register_buffer(name, tensor, persistent=False)
        if self.source_sums is not None:
            self.set_source_sums(self.source_sums)


class Linear8bit(_Dequantizing, bnb.nn.Linear8bitLt):
    """A frozen linear layer in int8, with a scale for each row."""

    def slabs(self, dtype: torch.dtype, rows: int) -> Iterator[tuple[slice, Tensor]]:
        for first in range(0, self.out_features, rows):
            place = slice(first, first + rows)
            values = bnb.functional.int8_vectorwise_dequant(
                self.weight.data[place], self.weight.SCB[place]
            )
            yield place, values.to(dtype)

    def fingerprint(self) -> bytes:
        return storage.byte_sums(self.weight.data) + storage.byte_sums(self.weight.SCB)

    def packed(self) -> dict[str, Tensor]:
        """Return the tensors that `unpack` takes."""
        return {"weight": self.weight.data, "SCB": self.weight.SCB}

    def _move_scales(self) -> None:
        self.weight.CB, self.weight.SCB = self.weight.data, self.weight.SCB.to(self.weight.device)


def quantize(layer: Any, device: torch.device) -> None:
    """Turn an `nn.Linear` or a `Conv1D` into an NF4 layer on `device`, a slab at a time.

    The result is that of bitsandbytes' `quantize_4bit` with `compress_statistics`.
    """
    source, block = layer.weight.detach(), storage.NF4_BLOCK
    weight = source.T if isinstance(layer, Conv1D) else source
    count, width = weight.numel(), weight.shape[1]
    packed = torch.empty((count + 1) // 2, 1, dtype=torch.uint8, device=device)
    scales = torch.empty(-(-count // block), dtype=torch.float32, device=device)
    size = _CPU_SLAB_ELEMENTS if device.type == "cpu" else _GPU_SLAB_ELEMENTS
    rows = max(size // (width * block), 1) * block
    for first in range(0, len(weight), rows):
        slab = weight[first : first + rows].to(device).contiguous()
        codes, state = bnb.functional.quantize_4bit(
            slab if slab.dtype in storage.HALF else slab.float(), blocksize=block, quant_type="nf4"
        )
        packed[first * width // 2 :][: len(codes)] = codes
        scales[first * width // block :][: len(state.absmax)] = state.absmax
    # The scales are quantised on the CPU, since a GPU's kernel rounds them in its own way.
    scales = scales.cpu()
    if not (offset := scales.mean()).isfinite():
        raise UserError("the model has weights that are not finite, so it cannot be quantised")
    codes, inner = bnb.functional.quantize_blockwise(scales - offset, blocksize=storage.SCALE_BLOCK)
    state.absmax, state.shape, state.offset = codes, weight.shape, offset
    state.state2, state.nested = inner, True
    state.to(device)
    _become_4bit(layer, packed, state)
    layer.set_source_sums(storage.row_sums(source))


def adopt(layer: Any) -> None:
    """Give one of bitsandbytes' own layers our forward pass. Leave any other layer alone."""
    kind = type(layer)
    if kind is bnb.nn.Linear8bitLt:
        scales = layer.state.SCB if layer.weight.SCB is None else layer.weight.SCB
        if layer.weight.dtype != torch.int8:
            raise UserError("its 8-bit layers keep 16-bit weights (llm_int8_has_fp16_weight)")
        _become_8bit(layer, layer.weight.data, scales)
    elif issubclass(kind, bnb.nn.Linear4bit) and kind is not Linear4bit:
        layer.state_dict()  # This undoes the CPU's repacking, if the layer has run in eval mode.
        _become_4bit(layer, layer.weight.data, layer.weight.quant_state)


def unpack(layer: Any, tensors: Mapping[str, Tensor], device: torch.device) -> None:
    """Turn a linear layer into a copy of the quantised one whose `packed` tensors these are."""
    own = {name: x.to(device, copy=True) for name, x in tensors.items()}
    weight = own.pop("weight")
    if "SCB" in own:
        _become_8bit(layer, weight, own["SCB"])
    else:
        _become_4bit(layer, weight, bnb.functional.QuantState.from_dict(own, device))


def _become_4bit(layer: Any, packed: Tensor, state: Any) -> None:
    _become(layer, Linear4bit, state.shape)
    state.dtype = torch.float32  # So peft, as for DoRA's norms, dequantises to what we multiply by.
    layer.weight = bnb.nn.Params4bit(
        packed.reshape(-1, 1).view(torch.uint8).view(-1, 1),  # Files for FSDP call them bf16.
        quant_state=state,
        blocksize=state.blocksize,
        compress_statistics=state.nested,
        quant_type=state.quant_type,
        bnb_quantized=True,
    )
    layer.compute_dtype, layer.quant_state, layer.quant_storage = None, None, torch.uint8
    layer._move_scales()


def _become_8bit(layer: Any, codes: Tensor, scales: Tensor) -> None:
    _become(layer, Linear8bit, codes.shape)
    layer.weight = bnb.nn.Int8Params(codes, requires_grad=False, CB=codes, SCB=scales.float())
    layer.state, layer.index = bnb.MatmulLtState(), None
    layer.state.has_fp16_weights = False


def _become(layer: Any, kind: type, shape: torch.Size) -> None:
    """Change the layer's class in place, so that its hooks and all references to it remain."""
    if type(layer) is Conv1D:
        vars(layer)["source_cls"] = Conv1D  # as transformers records it
    layer.__class__ = kind
    layer.out_features, layer.in_features = shape

"""Put encoded images into a pass, whether it is packed or padded, and whole or partial.

The model runs as if on text, with the positions that its images give it. Their features are put in
as it calls its decoder. So a placeholder that the model samples is a token like any other.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rl_engine.llm.model.attention_patch import Block, Blocks
from rl_engine.llm.model.batching import ImageSequence
from rl_engine.llm.model.image_encoder import DEEP_FEATURES, DEEP_MASK, Encoding
from rl_engine.llm.samples import Segment, is_per_token
from rl_engine.ops.upload import upload


class Placement(NamedTuple):
    """The images of one pass."""

    inputs: dict[str, Tensor]
    """Further arguments of the model."""
    blocks: Blocks
    rows: Tensor | None
    """The places of the flattened input that stand for images, in ascending order."""
    features: list[Tensor]


def place(
    sequences: Sequence[ImageSequence],
    encodings: Mapping[Segment, Encoding],
    ids: Tensor,
    positions: Tensor | None,
    *,
    packed: bool,
) -> Placement:
    """Lay out the images of a pass over `ids` `[B, T]`, which would have `positions` as text."""
    device, size = ids.device, ids.numel()
    inputs: dict[str, Tensor] = {}
    blocks: dict[int | None, list[Block]] = {}
    offsets, taken = None, torch.zeros(size, dtype=torch.bool)
    rows, parts = [], []
    for sequence in sequences:
        prompt, start = sequence.prompt, sequence.start
        own, at = encodings[prompt], torch.tensor(sequence.rows)
        if own.offsets is not None:
            if offsets is None:
                offsets = torch.zeros(len(own.offsets), size, dtype=torch.long)
            indices = torch.arange(start, start + len(at)).clamp(max=len(prompt.ids) - 1)
            offsets[:, at] = own.offsets[:, indices]
        if not sequence.holds_images:
            continue
        if own.blocks and packed:
            for window, block in _placed_blocks(own.blocks, at, taken, device):
                blocks.setdefault(window, []).append(block)
        elif own.blocks:  # The model makes its own masks, from the processor's token types.
            for name, types in _token_types(prompt).items():
                inputs.setdefault(name, types.new_zeros(size))[at[: len(types)]] = types
        # Sequences of one tree may share rows, and then they have the same images.
        held = own.places[own.places < len(at)]
        if len(chosen := (~taken[at[held]]).nonzero()[:, 0]):
            rows.append(at[held[chosen]])
            taken[rows[-1]] = True
            parts.append(_selected(own.features, chosen))
    inputs = {name: upload(x.view(ids.shape), device) for name, x in inputs.items()}
    if offsets is not None:
        plain = torch.arange(ids.shape[1], device=device) if positions is None else positions
        inputs["position_ids"] = plain + upload(offsets.view(-1, *ids.shape), device)
    if not rows:
        return Placement(inputs, blocks, None, [])
    ascending, order = torch.cat(rows).sort()
    features = _selected([torch.cat(x) for x in zip(*parts, strict=True)], order)
    return Placement(inputs, blocks, upload(ascending, device), features)


@contextmanager
def inserting(model: Any, placement: Placement) -> Iterator[None]:
    """Give the decoder the images' features, in a call of the model during the block."""

    def insert(_: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        rows, (embeddings, *deep) = placement.rows, placement.features
        text = kwargs["inputs_embeds"]
        merged = text.flatten(0, 1).index_copy(0, rows, embeddings.to(text.dtype))
        kwargs = {**kwargs, "inputs_embeds": merged.view_as(text)}
        if deep:
            mask = text.new_zeros(len(merged), dtype=torch.bool).index_fill_(0, rows, True)
            kwargs |= {DEEP_MASK: mask.view(text.shape[:2]), DEEP_FEATURES: deep}
        return args, kwargs

    if placement.rows is None:
        yield
        return
    with model.get_decoder().register_forward_pre_hook(insert, with_kwargs=True):
        yield


def _placed_blocks(
    blocks: Blocks, at: Tensor, taken: Tensor, device: torch.device
) -> Iterator[tuple[int | None, Block]]:
    """Move a prompt's blocks to its rows `at` of a pass, but for those that are there already."""
    for window, own in blocks.items():
        for queries, keys, sees in own:
            if not taken[at[queries[0]]]:
                yield window, Block(*(upload(x, device) for x in (at[queries], at[keys], sees)))


def _token_types(prompt: Segment) -> dict[str, Tensor]:
    """Return the processor's results that have a number for each token."""
    assert prompt.media is not None
    return {name: x[0] for name, x in prompt.media.inputs.items() if is_per_token(name)}


def _selected(features: Sequence[Tensor], rows: Tensor) -> list[Tensor]:
    if torch.equal(rows, torch.arange(len(features[0]))):
        return list(features)
    rows = upload(rows, features[0].device)
    return [x.index_select(0, rows) for x in features]

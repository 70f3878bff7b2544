"""Encode each prompt's images once, in a form that any later pass over its tokens can use.

No code here is specific to one model. The model runs on one prompt, with and without its images,
and is stopped as it calls its decoder. Whatever differs between those two calls is what the images
contribute: embeddings, positions, features for later layers, and a wider view for their tokens. If
anything else differs, the model is refused.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from rl_engine.errors import UserError
from rl_engine.llm.model import multimodal
from rl_engine.llm.model.attention_patch import Block, Blocks, Mask
from rl_engine.llm.model.batching import ImageSequence
from rl_engine.llm.model.patching import settings_of
from rl_engine.llm.samples import Media, Segment
from rl_engine.ops.upload import upload
from rl_engine.runs.memory import is_out_of_memory

# The arguments by which Qwen3-VL and its kin add image features to their first few layers.
DEEP_MASK, DEEP_FEATURES = "visual_pos_masks", "deepstack_visual_embeds"
_UNDERSTOOD = {"inputs_embeds", "position_ids", "attention_mask", DEEP_MASK, DEEP_FEATURES}
_MASK_ROWS = 1024  # of a mask, that are made at one time


@dataclass
class Encoding:
    """What the images of a prompt of L tokens contribute. All but `features` are on the host."""

    places: Tensor
    """`[n]`: the tokens that stand for images."""
    features: list[Tensor]
    """Their embeddings `[n, H]`, and then what is added to them after each of the first layers."""
    offsets: Tensor | None
    """`[axes, L]`: each token's position less its index, if the model has positions of its own."""
    blocks: Blocks
    """The image tokens that see later ones, by their indices in the prompt."""
    state: list[Any] | None = None
    """What the features were computed with, or None if they must be computed for every pass."""

    @property
    def shift(self) -> int:
        """The position less the index of every token after the prompt."""
        return 0 if self.offsets is None else int(self.offsets[-1, -1])


class ImageEncoder:
    """Encodes prompts' images. A frozen encoder's results are kept while their `Media` lives."""

    def __init__(self, model: Any, *, sharded: bool) -> None:
        self._model, self._sharded = model, sharded
        names = set() if sharded else multimodal.encoder_weights(model)
        self._weights = [p for name, p in model.named_parameters() if name in names]
        own = set(self._weights)
        inside = ((m, {*m.parameters()}) for m in model.modules() if own)
        self._modules = [m for m, weights in inside if weights and weights <= own]
        # peft marks an adapter as frozen while it is switched off.
        self._is_trained = any(p.requires_grad for p in self._weights)
        # Equal prompts have one encoding, which each of their `Media` keeps alive.
        self._encodings: WeakValueDictionary[Hashable, Encoding] = WeakValueDictionary()
        self._holders: WeakKeyDictionary[Media, dict[Hashable, Encoding]] = WeakKeyDictionary()

    def shift(self, prompt: Segment) -> int:
        """Return the position less the index of the tokens after a prompt that has been run."""
        return 0 if prompt.media is None else self._holders[prompt.media][_key(prompt)].shift

    def encode(
        self, sequences: Sequence[ImageSequence], run: Callable[..., Any], dtype: torch.dtype
    ) -> dict[Segment, Encoding]:
        """Return each prompt's encoding. It has features if the sequences hold its images.

        `run` calls the model in `dtype`, and gives its decoder `Mask`s.
        """
        if self._sharded:
            raise UserError("images cannot be combined with --parallel fsdp")
        found: dict[Segment, Encoding] = {}
        state = self._state(dtype) if any(x.holds_images for x in sequences) else None
        for sequence in sequences:
            prompt, media = sequence.prompt, sequence.prompt.media
            assert media is not None
            if prompt in found:
                continue
            key, held = _key(prompt), self._holders.setdefault(media, {})
            kept = self._encodings.get(key) or held.get(key)
            if kept and (not sequence.holds_images or (state and kept.state == state)):
                found[prompt] = kept
            else:
                found[prompt] = self._encoding(prompt.ids, media, run, is_trained=state is None)
                state = self._state(dtype)  # A module's first call may set attributes.
                features = found[prompt].features if state else []
                kept = self._encodings[key] = replace(found[prompt], features=features, state=state)
            held[key] = kept
        return found

    def _state(self, dtype: torch.dtype) -> list[Any] | None:
        """List what the features depend on, or return None if the encoder is being trained."""
        if self._is_trained or any(p.requires_grad for p in self._weights):
            return None
        weights = [(p.data_ptr(), p._version) for p in self._weights]
        return [dtype, *weights, *settings_of(self._modules, hooks=False)]

    def _encoding(
        self, prompt: list[int], media: Media, run: Callable[..., Any], *, is_trained: bool
    ) -> Encoding:
        device, wanted = self._model.device, is_trained and torch.is_grad_enabled()
        with torch.inference_mode(False), torch.set_grad_enabled(wanted):
            ids = upload(torch.tensor([prompt]), device)
            given = {name: upload(x, device) for name, x in media.inputs.items()}
            # Llama 4's processor gives bf16, whatever the model computes in.
            given |= {name: x.float() for name, x in given.items() if x.is_floating_point()}
            try:
                seen = self._decoder_inputs(run, ids, given)
            except (RuntimeError, ValueError) as error:
                if is_out_of_memory(error):
                    raise
                raise UserError(
                    "the model cannot encode what its processor made of a prompt's images. Check "
                    f"--processor-kwargs, and that the processor is this model's: {error!s:.300}"
                ) from error
            with torch.no_grad():
                text = self._decoder_inputs(run, ids, {})
            return _difference(seen, text, type(self._model).__name__)

    def _decoder_inputs(
        self, run: Callable[..., Any], ids: Tensor, given: Mapping[str, Tensor]
    ) -> dict[str, Any]:
        """Run the model as far as its decoder, and return the arguments that it passes to that."""
        seen: dict[str, Any] = {}

        def stop(_: Any, args: Any, kwargs: dict[str, Any]) -> None:
            seen.update(kwargs)
            raise _Reached

        # Some models remember the last prompt's shift, and would apply it to other prompts.
        shifts = {m: m.rope_deltas for m in self._model.modules() if "rope_deltas" in vars(m)}
        try:
            with (
                self._model.get_decoder().register_forward_pre_hook(stop, with_kwargs=True),
                suppress(_Reached),
            ):
                mask = torch.ones_like(ids)
                run(input_ids=ids, attention_mask=mask, use_cache=False, **given)
        finally:
            for module, shift in shifts.items():
                module.rope_deltas = shift
        return seen


class _Reached(Exception):
    """Ends a call of the model at its decoder."""


def _key(prompt: Segment) -> Hashable:
    return prompt.media and prompt.media.key, *prompt.ids


def _difference(seen: Mapping[str, Any], text: Mapping[str, Any], name: str) -> Encoding:
    """Compare the decoder's arguments for a prompt with its images, and for its ids alone."""

    def refusal(reason: str) -> UserError:
        return UserError(f"{name} can be trained on text, but not on images: {reason}")

    if seen.get("inputs_embeds") is None or text.get("inputs_embeds") is None:
        raise refusal("it does not give its images to its decoder as embeddings")
    if others := [key for key in seen.keys() - _UNDERSTOOD if not _same(seen[key], text.get(key))]:
        raise refusal(f"its decoder also takes them as {', '.join(sorted(others))}")
    (embeddings,) = seen["inputs_embeds"]
    length = len(embeddings)
    differs = (embeddings != text["inputs_embeds"][0]).any(1)
    places = differs.nonzero()[:, 0]
    if not len(places) or differs[-1]:
        raise UserError("a prompt with images must hold their placeholders, and end in text")
    deep = seen.get(DEEP_FEATURES) or []
    if deep and not torch.equal(seen[DEEP_MASK][0], differs):
        raise refusal("it adds their features to other tokens than their own")

    offsets, positions = None, seen.get("position_ids")
    if not _same(positions, text.get("position_ids")):
        if positions is not None and positions.ndim == 3:
            offsets = positions[:, 0].cpu() - torch.arange(length)
        if offsets is None or offsets.is_floating_point() or len(offsets[-3:, -1].unique()) > 1:
            raise refusal("the text that follows them has positions of a kind of its own")

    blocks: dict[int | None, list[Block]] = {}
    masks = (tree_leaves(x.get("attention_mask")) for x in (seen, text))
    if isinstance(kinds := seen.get("attention_mask"), dict):
        used = kinds.keys() & text["attention_mask"].keys()  # Gemma 3 may make one for no layer.
        masks = ([x["attention_mask"][kind] for kind in sorted(used)] for x in (seen, text))
    for mask, plain in zip(*masks, strict=True):
        if not isinstance(mask, Mask):
            if not _same(mask, plain):
                raise refusal("they change its attention mask in a way of its own")
        elif not mask.plain:
            texts = (~differs).nonzero()[:, 0].split(_MASK_ROWS)
            if any(_block(mask, plain, rows, length) for rows in texts):
                raise refusal("they change what the text beside them attends to")
            runs = places.tensor_split(((places.diff() > 1).nonzero()[:, 0] + 1).tolist())
            if own := [block for rows in runs if (block := _block(mask, plain, rows, length))]:
                blocks[plain.window] = own
    return Encoding(places.cpu(), [embeddings.index_select(0, places), *deep], offsets, blocks)


def _block(mask: Mask, plain: Mask, queries: Tensor, length: int) -> Block | None:
    """Return what these queries see under `mask`, unless they see the same under `plain`."""
    everything, zero = torch.arange(length, device=queries.device), queries.new_zeros(())
    sees, as_text = (x.sees(zero, zero, queries[:, None], everything) for x in (mask, plain))
    if torch.equal(sees, as_text):
        return None
    keys = sees.any(0).nonzero()[:, 0]
    return Block(queries.cpu(), keys.cpu(), sees[:, keys].cpu())


def _same(a: Any, b: Any) -> bool:
    if isinstance(a, Tensor) or isinstance(b, Tensor):
        return isinstance(a, Tensor) and isinstance(b, Tensor) and torch.equal(a, b)
    if isinstance(a, list | tuple) and isinstance(b, list | tuple):
        return len(a) == len(b) and all(map(_same, a, b))
    return bool(a == b)

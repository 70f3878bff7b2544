"""Tokenise rows that hold their own completions into samples, for methods such as SFT and DPO."""

import itertools
import math
from collections.abc import Iterable
from typing import Any, NamedTuple

from rl_engine.errors import UserError
from rl_engine.llm.config import TrainerConfig
from rl_engine.llm.data.dataset import PromptSet
from rl_engine.llm.data.prompts import Codec, located
from rl_engine.llm.samples import Sample, Segment

# The keys with which OpenAI's, Axolotl's and ms-swift's data keep a message from being trained on.
_WEIGHT_KEYS = ("weight", "train", "training", "loss")


class _Sequence(NamedTuple):
    """Token ids, and for each whether it is trained on."""

    ids: list[int]
    trained: list[bool]


class Example(list[Sample]):
    """The samples that one row of the data gives. `row` is that row."""

    def __init__(self, samples: Iterable[Sample], row: dict[str, Any]) -> None:
        super().__init__(samples)
        self.row = row


class Demonstrations:
    """Encodes rows as `Example`s, in place of a `Codec`. A pair's chosen side comes first.

    Text is tokenised whole, as it would be in pre-training, so a token that spans the end of the
    prompt is trained on. No sampler made these tokens, and their log-probs are NaN.
    """

    def __init__(self, codec: Codec, config: TrainerConfig, *, pairs: bool) -> None:
        self._codec, self._pairs, self._max_prompt_tokens = codec, pairs, config.max_prompt_tokens
        max_tokens = getattr(config, "max_tokens", None)
        limits = [(max_tokens, "--max-tokens"), (codec.context, "the model's context")]
        self._limit = min(((n, cause) for n, cause in limits if n), default=None)
        self._template = codec.template
        self._stops = frozenset(self._template.stop_ids())

    def encode(self, data: PromptSet, index: int) -> Example | None:
        """Encode a row. Return None if it is too long and the user chose to skip such rows."""
        row, where = data[index], data.where(index)
        with located(where):
            sequences = self._sequences(row)
        for ids, trained in sequences:
            trained[0] = False  # Nothing predicts it.
            if not any(trained):
                raise UserError(f"{where}: there is no token to train on")
            self._codec.check_ids(ids, where)
            if problem := self._length_problem(len(ids), trained.index(True)):
                self._codec.too_long(where, problem)
                return None
        return Example(_samples(sequences), row)

    def encode_all(self, data: PromptSet, indices: Iterable[int]) -> list[Example]:
        """Encode these rows, leaving out any that are skipped."""
        return [example for index in indices if (example := self.encode(data, index))]

    def _length_problem(self, tokens: int, prompt: int) -> str | None:
        if self._limit and tokens > self._limit[0]:
            limit, cause = self._limit
            return f"the row is too long, {tokens} tokens where {cause} allows {limit}"
        if (limit := self._max_prompt_tokens or prompt) < prompt:
            cause = f"--max-prompt-tokens allows {limit}"
            return f"the prompt is too long, {prompt} tokens where {cause}"
        return None

    def _sequences(self, row: dict[str, Any]) -> list[_Sequence]:
        if self._pairs:
            sides = [self._mark(row, row["prompt"], row[side]) for side in ("chosen", "rejected")]
            if any(len(side) != 1 for side in sides):
                raise UserError(
                    "the chat template rewrites earlier turns, so chosen and rejected must each "
                    "be one assistant's message"
                )
            sequences = [side[0] for side in sides]
            if isinstance(row["prompt"], str):
                _start_together(sequences)
            return sequences
        if row.get("completion") is not None:
            return self._mark(row, row["prompt"], row["completion"])
        whole = row.get("messages") or row["text"]
        return self._mark(row, whole[:0], whole)

    def _mark(self, row: dict[str, Any], prompt: Any, completion: Any) -> list[_Sequence]:
        """Tokenise a prompt with its completion, and mark the tokens to train on."""
        if isinstance(completion, str):
            return [self._mark_text(prompt, completion)]
        messages = [*prompt, *completion]
        sequences: list[_Sequence] = []
        # A turn is trained in the context that it would be sampled in. With most templates that is
        # a prefix of the whole chat; one that rewrites earlier turns needs a sequence for each.
        for i in reversed(range(len(prompt), len(messages))):
            if not _is_trained(messages[i]):
                continue
            if i == 0:
                raise UserError("the chat begins with the assistant, so nothing prompts it")
            ids, begin = self._template.answer(messages[: i + 1], row)
            ended = not self._stops.isdisjoint(ids[begin:])
            sequence = next((s for s in sequences if s.ids[: len(ids)] == ids), None)
            if sequence is None:
                ids = ids if ended else self._with_eos(ids)
                sequences.append(sequence := _Sequence(ids, [False] * len(ids)))
            # GLM's template ends a turn only with the marker that opens the next.
            end = len(ids) + (0 if ended else self._template.end_length(sequence.ids, len(ids)))
            sequence.trained[begin:end] = [True] * (end - begin)
        if not sequences:
            raise UserError("there is no assistant's message to train on")
        return sequences

    def _mark_text(self, prompt: str, completion: str) -> _Sequence:
        template, text = self._template, prompt + completion
        if prompt:
            self._codec.note_plain_text(prompt)
        before, ids = template.encode_text(prompt), template.encode_text(text)
        # A template may follow the end of a turn with a line break.
        last = (template.encode(text.rstrip()) if text[-1:].isspace() else ids)[-1:]
        if self._stops.isdisjoint(last):
            ids = self._with_eos(ids)
        begin = min(_common_length(before, ids), len(ids) - 1)
        return _Sequence(ids, [i >= begin for i in range(len(ids))])

    def _with_eos(self, ids: list[int]) -> list[int]:
        """Append the EOS token, without which the model would never learn to stop."""
        eos = self._codec.tokenizer.eos_token_id
        return ids if eos is None else [*ids, eos]


def _is_trained(message: dict[str, Any]) -> bool:
    if message["role"] != "assistant":
        return False
    marks = {key: message[key] for key in _WEIGHT_KEYS if message.get(key) is not None}
    for key, value in marks.items():
        if value not in (0, 1):
            raise UserError(f"a message's {key!r} must be 0 or 1; got {value!r:.60}")
    return all(marks.values())


def _start_together(sides: list[_Sequence]) -> None:
    """Start training both sides of a pair at the same token.

    A token may span the end of the prompt on one side only, and two log-probs are comparable only
    if they follow the same tokens.
    """
    begins = [trained.index(True) if any(trained) else 0 for _, trained in sides]
    for (_, trained), begin in zip(sides, begins, strict=True):
        trained[min(begins) : begin] = [True] * (begin - min(begins))


def _samples(sequences: list[_Sequence]) -> list[Sample]:
    """Turn sequences into samples that share their common opening as one segment."""
    first = sequences[0].ids
    shared = min(min(_common_length(first, ids), trained.index(True)) for ids, trained in sequences)
    root, samples = Segment(first[:shared]) if shared else None, []
    for ids, trained in sequences:
        leaf: Any = root
        pairs = zip(ids[shared:], trained[shared:], strict=True)
        for chosen, run in itertools.groupby(pairs, lambda pair: pair[1]):
            tokens = [token for token, _ in run]
            leaf = Segment(tokens, leaf, [math.nan] * len(tokens) if chosen else None)
        samples.append(Sample(leaf, "stop", 0))
    return samples


def _common_length(a: list[int], b: list[int]) -> int:
    pairs = enumerate(zip(a, b, strict=False))
    return next((i for i, (x, y) in pairs if x != y), min(len(a), len(b)))

"""A Hugging Face sequence-classification model as a reward."""

import os
from collections.abc import Callable, Sequence
from typing import Any, Literal, get_args

import torch

from rl_engine.backends import bnb
from rl_engine.errors import UserError, require
from rl_engine.llm.data.chat_template.rendering import REASONING_KEYS
from rl_engine.llm.data.chat_template.template import ChatTemplate
from rl_engine.llm.data.messages import text_of
from rl_engine.llm.model.restore import eval_mode
from rl_engine.llm.rewards.answers import own_messages, reply

_Output = Literal["logit", "probability", "log_probability"]
_Text = Literal["conversation", "completion"]
BATCH_TOKENS = 8192


class Classifier:
    """Scores each completion with one output of a reward model or a classifier.

    The policy's reasoning is left out, and so are the prompt's images.

    Args:
        model: a name on the hub, a folder or a loaded model.
        label: the name or index of the output; needed if there are several.
        output: that label's logit, or its probability or log-probability. Those come from a
            softmax, or from a sigmoid if there is one output or the labels are independent.
        text: "conversation" gives the model the prompt too, in its own chat template if it has
            one. That is the default for a model with one output, and "completion" for the rest.
        max_tokens: a longer text loses its beginning. By default, what the model can take.
        tokenizer: needed if `model` was made in memory.
        device: by default the run's, or wherever a loaded model is.
        name: what the run logs it as; by default the last part of the model's name.
    """

    main_thread = True  # torch's modes, such as no_grad, belong to a thread

    def __init__(
        self,
        model: Any,
        *,
        label: str | int | None = None,
        output: _Output = "logit",
        text: _Text | None = None,
        max_tokens: int | None = None,
        tokenizer: Any = None,
        device: str | None = None,
        name: str | None = None,
    ) -> None:
        if output not in get_args(_Output):
            raise UserError(f"output must be one of {', '.join(get_args(_Output))}; got {output!r}")
        if text is not None and text not in get_args(_Text):
            raise UserError(f"text must be one of {', '.join(get_args(_Text))}; got {text!r}")
        if max_tokens is not None and (type(max_tokens) is not int or max_tokens < 1):
            raise UserError(f"max_tokens must be a whole number above 0; got {max_tokens!r}")
        self._named = isinstance(model, (str, os.PathLike))
        known_as = os.fspath(model) if self._named else getattr(model, "name_or_path", "")
        self.__name__ = name or os.path.basename(known_as.rstrip("/")) or "classifier"
        self._model, self._tokenizer, self._device = model, tokenizer, device
        self._label, self._output, self._text, self._max_tokens = label, output, text, max_tokens
        self._loaded = False

    def load(self, device: Any = "auto") -> None:
        """Read the model now rather than on first use. No random generator is disturbed."""
        if self._loaded:
            return
        require("transformers", "llm")
        from rl_engine.llm.model import loading, tokenizer_loading

        config = loading.load_config(self._model)
        self._index = _label_index(self._label, config)
        self._tokenizer = tokenizer_loading.load_tokenizer(self._tokenizer, self._model)
        self._template = ChatTemplate(self._tokenizer) if self._tokenizer.chat_template else None
        if self._named:
            place = loading.pick_device(self._device or str(device), self._model)
            with torch.random.fork_rng([]):
                self._model = _read(str(loading.location(self._model)), config, place)
        elif not is_classifier(self._model):
            raise UserError(f"a {type(self._model).__name__} is no sequence-classification model")
        elif self._device:
            self._model.to(loading.pick_device(self._device, self._model))
        self._text = self._text or ("conversation" if config.num_labels == 1 else "completion")
        self._max_tokens = self._max_tokens or _context_length(config, self._tokenizer)
        self._loaded = True

    def __call__(
        self,
        prompts: list[Any],
        completions: list[Any],
        log_metric: Callable[..., None] | None = None,
    ) -> list[float | None]:
        self.load()
        encoded = [self._encode(*pair) for pair in zip(prompts, completions, strict=True)]
        if log_metric:
            log_metric(f"{self.__name__}/truncated", sum(cut for _, cut in encoded) / len(encoded))
        ids = [one for one, _ in encoded]
        scores: list[float | None] = [None] * len(ids)
        # A decoder finds each row's end by its pad token. With none, rows must go one at a time.
        pad = getattr(self._model.config.get_text_config(), "pad_token_id", None)
        left = sorted((i for i in range(len(ids)) if ids[i]), key=lambda i: -len(ids[i]))
        while left:
            count = 1 if pad is None else max(BATCH_TOKENS // len(ids[left[0]]), 1)
            batch, left = left[:count], left[count:]
            for i, score in zip(batch, self._score([ids[i] for i in batch], pad), strict=True):
                scores[i] = score
        return scores

    def _encode(self, prompt: Any, completion: Any) -> tuple[list[int], bool]:
        """Return the ids to score, and whether some were cut to fit."""
        tokenizer, template, whole = self._tokenizer, self._template, self._text == "conversation"
        if isinstance(completion, str):
            answer = _answer(completion, prompt)
            text = (prompt if whole else "") + answer
        else:
            prompt = [{**m, "content": text_of(m.get("content"))} for m in prompt] if whole else []
            completion = list(map(_without_reasoning, completion))
            if whole and prompt and prompt[-1]["role"] == "assistant":  # the model went on with it
                begun = reply(prompt[-1:]) + completion[0]["content"]
                prompt, completion[0] = prompt[:-1], completion[0] | {"content": begun}
            text = _joined([*prompt, *completion] if whole else own_messages(completion))
        added: list[int] = []
        if template and whole and not isinstance(completion, str):
            ids = template.encode_chat([*prompt, *completion])
        elif template and whole and template.is_formatted(prompt):
            ids = template.encode_answered(prompt, answer)
        else:
            encoded = tokenizer(text, return_special_tokens_mask=True, verbose=False)
            ids, added = encoded["input_ids"], encoded["special_tokens_mask"]
            if added[:2] == [1, 0] and ids[0] == ids[1]:  # the text had its own BOS
                ids, added = ids[1:], [1, *added[2:]]
        excess = max(len(ids) - (self._max_tokens or len(ids)), 0)
        opening = added.index(0) if excess and 0 in added else 0  # such as [CLS], which must stay
        return ids[:opening] + ids[opening + excess :], excess > 0

    def _score(self, rows: list[list[int]], pad: int | None) -> list[float]:
        model, width = self._model, len(rows[0])
        ids = torch.tensor([row + [pad] * (width - len(row)) for row in rows], device=model.device)
        lengths = torch.tensor([len(row) for row in rows], device=model.device)
        mask = torch.arange(width, device=model.device) < lengths[:, None]
        with eval_mode(model), torch.no_grad():
            logits = model(input_ids=ids, attention_mask=mask.long()).logits.float()
        if self._output != "logit":
            multi_label = model.config.problem_type == "multi_label_classification"
            independent = multi_label or logits.shape[-1] == 1
            logits = (
                torch.nn.functional.logsigmoid(logits) if independent else logits.log_softmax(-1)
            )
        return (logits.exp() if self._output == "probability" else logits)[:, self._index].tolist()


def is_classifier(model: Any) -> bool:
    """Return whether `model` is a sequence classifier, even under an adapter or `torch.compile`."""
    parts = model.modules() if hasattr(model, "modules") and hasattr(model, "config") else ()
    kinds = (kind for part in parts for kind in type(part).__mro__)
    return any("ForSequenceClassification" in kind.__name__ for kind in kinds)


def _read(name: str, config: Any, device: torch.device) -> Any:
    """Read the model in the dtype that it is stored in, from its mapped files to `device`."""
    import transformers

    from rl_engine.llm.model import loading, quantized, storage

    options: dict[str, Any] = {}
    if quantized.method_of(config):
        bnb.preload()
        options["device_map"] = device
    with loading.reading(f"the reward model {name}"), storage.stacking_on(device):
        model, report = transformers.AutoModelForSequenceClassification.from_pretrained(
            name, trust_remote_code=False, output_loading_info=True, **options
        )
        quantized.adopt(model)
    if missing := sorted(report["missing_keys"]):
        raise UserError(
            f"{name} is not a trained sequence-classification model: it has no {missing[0]}, so "
            "its scores would be random"
        )
    return model if options else model.to(device)


def _label_index(label: str | int | None, config: Any) -> int:
    names = [str(config.id2label[index]) for index in range(config.num_labels)]
    if label is None and len(names) == 1:
        return 0
    for candidates in (names, [name.casefold() for name in names]):
        for spelling in (label, str(label).casefold()) if isinstance(label, str) else ():
            if spelling in candidates:
                return candidates.index(spelling)
    if str(label).isdecimal() and int(str(label)) < len(names):
        return int(str(label))
    problem = "has several outputs" if label is None else f"has no label {label!r}"
    raise UserError(
        f"the model {problem}. Choose among {', '.join(names):.300}, as in "
        f"classifier(MODEL, label={names[-1]})"
    )


def _context_length(config: Any, tokenizer: Any) -> int | None:
    """Return the most tokens that the model takes, or None if nothing says.

    The tokenizer is asked too, since RoBERTa's knows that two of its positions are not for tokens.
    """
    positions = getattr(config.get_text_config(), "max_position_embeddings", None)
    limits = [n for n in (positions, tokenizer.model_max_length) if n and 0 < n < 10**9]
    return min(limits, default=None)


def _without_reasoning(message: dict[str, Any]) -> dict[str, Any]:
    if message["role"] != "assistant":
        return message
    kept = {key: item for key, item in message.items() if key not in REASONING_KEYS}
    return kept | {"content": _answer(message.get("content") or "")}


def _answer(text: str, prompt: str | None = None) -> str:
    """Return the text without its reasoning and the white space around that."""
    answer = reply(text, prompt)
    return answer if answer == text else answer.strip()


def _joined(messages: Sequence[Any]) -> str:
    return "\n".join(message.get("content") or "" for message in messages)

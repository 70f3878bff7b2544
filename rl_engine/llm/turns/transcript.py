"""The tokens around the model's turns: the prompt, and what lies between one turn and the next."""

from collections.abc import Mapping, Sequence
from typing import Any

from rl_engine.errors import UserError
from rl_engine.llm.chat_template import Exchange, Message
from rl_engine.llm.config import RolloutConfig
from rl_engine.llm.prompts import Codec, Prompt
from rl_engine.llm.samples import Segment


class Transcript:
    def __init__(self, codec: Codec, config: RolloutConfig) -> None:
        self._codec, self._exchange = codec, Exchange(codec.template)
        limits = [config.max_prompt_tokens, codec.context and codec.context - config.max_new_tokens]
        self._longest = min(filter(None, limits), default=None)

    def opening(self, prompt: Prompt, observation: str) -> Prompt:
        """With `reset`'s observation at its end, and the tools if nothing else has named them."""
        template, given = self._codec.template, prompt.row["prompt"]
        is_text = isinstance(given, str)
        described = given if is_text else self._exchange.with_tools(given, prompt.row)
        if not observation and described is given:
            return prompt
        escaped = _appended(described, template.escaper.escape(observation))
        text = escaped if is_text else template.prompt(escaped, prompt.row)
        ids = template.escaper.encode(text, template.encode_text if is_text else template.encode)
        self._codec.check_ids(ids, "the first observation")
        if self._longest is not None and len(ids) > self._longest:
            extra = "the environment's first observation" if observation else "the list of tools"
            raise UserError(
                f"with {extra}, a prompt has {len(ids)} tokens, where max_prompt_tokens or the "
                f"model's context less max_new_tokens allows {self._longest}"
            )
        row = {**prompt.row, "prompt": _appended(given, observation)}
        return Prompt(row, template.escaper.shown(text), Segment(ids))

    def between(
        self, row: Mapping[str, Any], turn: Segment, replies: Sequence[Message]
    ) -> list[int]:
        """The tokens that show `replies` after the model's `turn`, and open its next."""
        ids = self._exchange.between(row, self._codec.decode(turn.ids, special=True), replies)
        self._codec.check_ids(ids, "between turns")
        return ids


def _appended(prompt: Any, text: str) -> Any:
    """At the end of the text, or of the last message that is not the start of an answer."""
    if isinstance(prompt, str):
        return prompt + text
    if not text:
        return prompt
    at = max((i for i, message in enumerate(prompt) if message["role"] != "assistant"), default=0)
    return [
        *prompt[:at],
        {**prompt[at], "content": prompt[at]["content"] + text},
        *prompt[at + 1 :],
    ]

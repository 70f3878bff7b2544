"""What a vLLM is asked for, wherever it runs."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

from rl_engine.llm.gap import Sampler
from rl_engine.llm.rollout.sampling import SamplingParams


class Request(NamedTuple):
    prompt: list[int]
    options: dict[str, Any]
    """Keywords of `vllm.SamplingParams`, which are also fields of /v1/completions."""


class Generation(NamedTuple):
    ids: list[int]
    logprobs: list[float]
    """vLLM's processed ones: at the temperature, and renormalised over what the filters kept."""
    finish_reason: str
    sampler: Sampler


class Engine(Protocol):
    def load(self) -> None:
        """Sample from the policy's current weights from now on, with nothing cached from others."""

    def awake(self) -> AbstractContextManager[None]:
        """Surrounds the calls of `complete` that make up a rollout."""

    def complete(self, requests: Sequence[Request]) -> list[list[Generation]]:
        """The `n` draws of each request."""


def request(
    prompt: list[int], sampling: SamplingParams, count: int, room: int, seed: int
) -> Request:
    """Names everything that shapes a draw, since a server fills the gaps with its own defaults."""
    strings = sampling.stop_strings
    options = {
        "n": count if sampling.temperature else 1,  # vLLM refuses to repeat a greedy draw
        "max_tokens": room,
        "seed": seed >> 1,  # vLLM adds each draw's index, and the sum must fit in 63 bits
        "temperature": sampling.temperature,
        "top_k": sampling.top_k or 0,
        "top_p": sampling.top_p,
        "min_p": sampling.min_p,
        "repetition_penalty": 1.0,
        "presence_penalty": 0.0,
        "frequency_penalty": 0.0,
        "ignore_eos": True,  # the stop ids are ours alone
        "stop_token_ids": sorted(sampling.stop_ids),
        # These only save time, since the caller cuts each draw itself. A server takes four.
        "stop": list(strings.strings[:4]) if strings else [],
        "skip_special_tokens": False,
        "spaces_between_special_tokens": False,
        "logprobs": 0,
    }
    return Request(prompt, options)

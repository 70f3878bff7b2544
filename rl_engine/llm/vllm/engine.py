"""The interface to vLLM, whether it runs in this process or on servers."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

from rl_engine.llm.gap import SampleSource
from rl_engine.llm.rollout.sampling import SamplingParams


class Request(NamedTuple):
    """One prompt to complete."""

    prompt: list[int]
    options: dict[str, Any]
    """Keywords of `vllm.SamplingParams`, which are also fields of /v1/completions."""


class Generation(NamedTuple):
    """One completion as vLLM returned it, and which vLLM that was."""

    ids: list[int]
    logprobs: list[float]
    """vLLM's processed log-probs: at the temperature, and renormalised after the filters."""
    finish_reason: str
    sampler: SampleSource


class Engine(Protocol):
    """A vLLM in this process, or a pool of servers."""

    def load(self) -> None:
        """Sample from the policy's current weights from now on, and drop what older ones cached."""

    def awake(self) -> AbstractContextManager[None]:
        """Return a context for the calls of `complete` that make up one rollout."""

    def complete(self, requests: Sequence[Request]) -> list[list[Generation]]:
        """Return the `n` completions of each request."""


def request(
    prompt: list[int], sampling: SamplingParams, count: int, max_tokens: int, seed: int
) -> Request:
    """Build a request for `count` completions of at most `max_tokens` tokens.

    It sets every sampling option, since a server would fill any gap with its own default.
    """
    strings = sampling.stop_strings
    options = {
        "n": count if sampling.temperature else 1,  # vLLM refuses to repeat a greedy draw
        "max_tokens": max_tokens,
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

"""Check the settings of a run that concern vLLM.

`config` is always a `RolloutConfig`, which calls these functions and so cannot be imported here.
"""

import json
import os
from collections.abc import Mapping
from typing import Any
from urllib.parse import urlsplit

from rl_engine.errors import UserError
from rl_engine.llm.vllm.launch import KEY_VARIABLE, is_loopback

BUILTIN: dict[str, Any] = {
    "rollout": "builtin",
    "vllm_url": (),
    "vllm_sync": "files",
    "vllm_options": "{}",
    "max_staleness": 0,
}
"""The settings that make any run use the built-in engine, and so need no vLLM."""

# Users cannot set these, since the sync and the meaning of the log-probs depend on them.
_FIXED_OPTIONS = {
    "model",
    "dtype",
    "logprobs_mode",
    "generation_config",
    "distributed_executor_backend",
    "tensor_parallel_size",
    "pipeline_parallel_size",
    "data_parallel_size",
    "device_ids",
}
# vLLM rounds a lower temperature up to the first, and refuses one above the second.
_MIN_TEMPERATURE, _MAX_TEMPERATURE = 0.01, 2.0


def normalise_settings(config: Any) -> None:
    """Convert a single URL, a path and a dict of options to the forms that the config stores."""
    given: dict[str, Any] = vars(config)
    if isinstance(given["vllm_url"], str):
        given["vllm_url"] = (given["vllm_url"],)
    if isinstance(given["vllm_sync_dir"], os.PathLike):
        given["vllm_sync_dir"] = os.fspath(given["vllm_sync_dir"])
    if isinstance(given["vllm_options"], Mapping):
        try:
            given["vllm_options"] = json.dumps(dict(given["vllm_options"]))
        except (TypeError, ValueError) as error:
            raise UserError(f"vllm_options must hold JSON values: {error}") from None


def check_settings(config: Any) -> None:
    """Raise if the settings for vLLM are invalid or conflict."""
    require = config._require
    if any(
        "@" in url or "?" in url for url in config.vllm_url
    ):  # first, since other errors quote it
        raise UserError(
            f"vllm_url must hold no query and no password; give the key as {KEY_VARIABLE}"
        )
    config._above(0, "vllm_timeout", "max_logprob_gap")
    config._at_least(0, "vllm_retries", "max_staleness")
    require("vllm_timeout", config.vllm_timeout <= 1e6, "at most a million seconds")
    require("vllm_memory", 0 < config.vllm_memory < 1, "above 0 and below 1")
    for name in ("vllm_url", "vllm_sync", "max_staleness"):
        unset = getattr(config, name) == BUILTIN[name]
        require(name, unset or config.rollout == "vllm-server", "unset without rollout vllm-server")
    _check_options(config)
    if config.rollout == "builtin":
        return
    within = f"from {_MIN_TEMPERATURE} to {_MAX_TEMPERATURE:g} with vLLM"
    require("temperature", _MIN_TEMPERATURE <= config.temperature <= _MAX_TEMPERATURE, within)
    greedy = config.eval_temperature == 0
    held_out = greedy or _MIN_TEMPERATURE <= config.eval_temperature <= _MAX_TEMPERATURE
    require("eval_temperature", held_out, f"0, or {within}")
    order = "0 with top_p and vLLM, which applies the two in the other order"
    require("min_p", config.top_p == 1 or not config.min_p, order)
    if config.rollout == "vllm-server":
        _check_urls(config)
    if config.max_staleness:
        reaches = config.max_staleness >= config.updates_per_rollout
        require("max_staleness", reaches, "0 or at least updates_per_rollout")


def _check_options(config: Any) -> None:
    try:
        options = json.loads(config.vllm_options)
    except (ValueError, RecursionError):
        options = None
    example = 'a JSON object, such as {"enforce_eager": true}'
    config._require("vllm_options", isinstance(options, dict), example)
    alone = "unset without rollout vllm (a server takes its own, after `--`)"
    config._require("vllm_options", config.rollout == "vllm" or not options, alone)
    if fixed := _FIXED_OPTIONS & options.keys():
        raise UserError(f"vllm_options cannot set {min(fixed)}, which the trainer decides")


def _check_urls(config: Any) -> None:
    config._require("vllm_url", bool(config.vllm_url), "given with rollout vllm-server")
    seen = set()
    for url in config.vllm_url:
        try:
            parts = urlsplit(url)
            host, port = parts.hostname or "", parts.port
            plain = url.isascii() and url.isprintable() and set(url).isdisjoint(" ,#")
            valid = plain and parts.scheme in ("http", "https") and bool(host.encode("idna"))
        except ValueError:
            valid = False
        if not valid:
            raise UserError(f"vllm_url must be like http://127.0.0.1:8000, got {url!r}")
        root = parts.path.rstrip("/").removesuffix("/v1")
        if (server := (host.replace("localhost", "127.0.0.1"), port, root)) in seen:
            raise UserError(f"vllm_url names the server {url} twice")
        seen.add(server)
        # A path that a server cannot read ends its engine.
        if not is_loopback(host) and config.vllm_sync == "files" and not config.vllm_sync_dir:
            raise UserError(
                f"vllm_url {url} may be another machine, so set vllm_sync_dir to a folder that "
                "both see at the same path, or use vllm_sync nccl"
            )

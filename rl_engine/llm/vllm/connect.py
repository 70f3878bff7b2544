"""Check that the vLLM which a run's settings name is available, and connect to it."""

import os
from typing import TYPE_CHECKING, Any

from rl_engine.errors import UserError
from rl_engine.llm.config import RolloutConfig
from rl_engine.llm.vllm import launch
from rl_engine.llm.vllm.client import PING_SECONDS, Client, ServerError

if TYPE_CHECKING:
    from rl_engine.llm.model.policy import LanguagePolicy
    from rl_engine.llm.vllm.rollout import VLLMRollout


def check_available(config: RolloutConfig) -> None:
    """Raise if vLLM is not installed or no server answers. Call it before the model loads."""
    if config.rollout == "vllm":
        launch.check_installed("--rollout vllm")
    # Under torchrun only the first rank talks to the servers, and the others may not reach them.
    if config.rollout != "vllm-server" or os.environ.get("RANK", "0") != "0":
        return
    if config.vllm_sync == "nccl":
        launch.check_installed("--vllm-sync nccl")
    causes = ""
    for url in config.vllm_url:
        try:
            Client(url, config.vllm_timeout).get("/weight_info", PING_SECONDS)
        except ServerError as error:
            causes += f"\n  {url}: {error}"
        else:
            return
    raise UserError(
        f"no vLLM server answers:{causes}\nStart one with `rl-engine serve MODEL`, and wait for "
        "its line 'Application startup complete'"
    )


def open_rollout(policy: "LanguagePolicy", tokenizer: Any, config: RolloutConfig) -> "VLLMRollout":
    """Start vLLM in this process, or connect to its servers."""
    # These import transformers, which `check_available` does not need.
    from rl_engine.llm.vllm import colocated, pool, rollout, weights

    weights.check_servable(policy.model)
    if config.rollout == "vllm":
        engine: Any = colocated.ColocatedEngine(policy, tokenizer, config)
    elif config.vllm_sync == "nccl" and policy.device.type != "cuda":
        raise UserError(
            f"--vllm-sync nccl needs the trainer on a GPU, and it is on {policy.device}"
        )
    else:
        engine = pool.ServerPool(policy.model, config)
    return rollout.VLLMRollout(engine, policy, config.max_logprob_gap)

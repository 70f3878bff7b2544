"""Real processes that start quickly, forked from a server that has imported the slow libraries."""

import multiprocessing

CONTEXT = multiprocessing.get_context("forkserver")
# A process has one fork server, so this is the only list. What is not installed is passed over.
CONTEXT.set_forkserver_preload(
    [
        "peft",
        "pymongo",
        "redis",
        "rl_engine.cli.train",
        "rl_engine.llm.trainer",
        "rl_engine.recipes.llm",
        "rl_engine.recipes.sampler",
        "rl_engine.recipes.training",
        "torch._dynamo",
        "torch.distributed.checkpoint",
        "torch.distributed.fsdp",
        "transformers.models.auto.modeling_auto",
        "transformers.models.auto.tokenization_auto",
        "transformers.models.llama.modeling_llama",
    ]
)

"""The choices that decide how much memory a run takes."""

from dataclasses import dataclass, replace

MLP_TOKENS = 1024
"""The size of the pieces that a checkpointed layer's MLP works through."""


@dataclass(frozen=True, kw_only=True)
class MemoryPlan:
    """How a run divides its work so that it fits. None of this changes what is computed."""

    budget: int
    """The most tokens in one pass. A sample that is longer runs alone."""
    checkpointing: bool = False
    """Whether the backward pass runs each layer again, with its MLP in pieces of `mlp_tokens`."""
    mlp_tokens: int = MLP_TOKENS
    offload: bool = False
    """Whether the inputs that checkpointing keeps wait on the host."""
    shares_prompts: bool = True
    """Whether a split group keeps its prompt's keys and values. Otherwise each part repeats it."""
    rollout_rows: int = 64
    """The most completions that the built-in engine decodes together."""
    cache_tokens: int | None = None
    """The most tokens that its KV cache may hold. With None, as many as those rows could fill."""
    keeps_cache: bool = True
    """Whether a GPU keeps the cache, and the graphs that were captured on it, during the update."""
    vllm_memory: float | None = None
    """The share of the GPU for vLLM in this process, if the plan has settled it."""
    peak: int = 0
    """The bytes that the planner expects: of tensors on a GPU, and of the process on the CPU."""

    def smaller(self, longest: int, *, on_gpu: bool) -> "MemoryPlan | None":
        """Return the next plan to try after an update ran out of memory, or None if there is none.

        `longest` is the number of tokens in the largest piece of the step that cannot be divided.
        """
        lean = replace(self, keeps_cache=False, mlp_tokens=min(self.mlp_tokens, MLP_TOKENS))
        if self.budget > longest:
            return replace(lean, budget=max(self.budget // 2, longest))
        if not self.checkpointing:
            return replace(lean, checkpointing=True)
        if on_gpu and not self.offload:
            return replace(lean, offload=True)
        if self.shares_prompts or (on_gpu and lean != self):
            return replace(lean, shares_prompts=False)
        return None

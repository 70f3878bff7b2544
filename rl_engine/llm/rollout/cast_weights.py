"""Cast the weights to bf16 once for a rollout, where autocast would do so for every token."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from rl_engine.llm.model.head import PROBE_FAILURES
from rl_engine.llm.model.policy import LanguagePolicy


class CastWeights:
    """Low-precision copies of the weights that go into matrix products.

    Other weights are not copied, so those parts of the model run as they do in the update. A copy
    replaces its weight in one module only, which leaves a tied embedding in fp32.
    """

    def __init__(self, policy: LanguagePolicy) -> None:
        self._policy = policy
        self._copies: dict[tuple[nn.Module, str], nn.Parameter] = {}
        self._enabled = policy.dtype != torch.float32
        if self._enabled:
            try:
                with torch.no_grad(), self.installed(keep=False):
                    policy.logits(policy.probe_ids(1, 3))
            except PROBE_FAILURES:  # The model uses one of them with autocast turned off.
                self._enabled = False

    @contextmanager
    def installed(self, *, keep: bool) -> Iterator[None]:
        """Use copies of the current weights in the block. `keep` holds their memory for reuse."""
        found = matmul_weights(self._policy.model) if self._enabled else ()
        masters = {place: p for place, p in found if p.dtype != self._policy.dtype}
        try:
            for (module, name), master in masters.items():
                if (module, name) not in self._copies:
                    empty = torch.empty_like(master, dtype=self._policy.dtype)
                    self._copies[module, name] = nn.Parameter(empty, requires_grad=False)
                module._parameters[name] = copy = self._copies[module, name]
                copy.copy_(master.detach())
            yield
        finally:
            for (module, name), master in masters.items():
                module._parameters[name] = master
            if not keep:
                self.release()

    def release(self) -> None:
        """Free the copies."""
        self._copies.clear()


def matmul_weights(model: nn.Module) -> Iterator[tuple[tuple[nn.Module, str], nn.Parameter]]:
    """Yield the weights of matrix products, each with its module and its name there."""
    for module in model.modules():
        for name, parameter in module.named_parameters(recurse=False):
            dense = isinstance(module, nn.Linear | Conv1D) and name in ("weight", "bias")
            if dense or (parameter.ndim == 3 and hasattr(module, "num_experts")):
                yield (module, name), parameter

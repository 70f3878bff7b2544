"""Value-decomposition networks (Sunehag et al., 2018)."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from rl_engine.algorithms.algorithm import Algorithm, Batch
from rl_engine.algorithms.value_decomposition import STORED, MixingConfig, TeamLearner, agent_values
from rl_engine.envs import AgentSpaces
from rl_engine.loops.sequences import TeamSequences
from rl_engine.nested import Nested
from rl_engine.nn.user_module import ModuleSource


@dataclass(frozen=True, kw_only=True)
class VDNConfig(MixingConfig):
    """VDN's settings."""


class VDN(Algorithm):
    """Q-learning for a team, whose value is the sum of the values of the agents in the game."""

    Config = VDNConfig
    loop = TeamSequences
    multi_agent = True
    uses_global_state = False
    not_saved = ("spaces", "errors")
    _stored = STORED

    config: VDNConfig
    errors: Tensor
    """The size `[N]` of each sequence's TD errors in the last update, for prioritised replay."""

    def __init__(
        self,
        spaces: AgentSpaces,
        config: VDNConfig | None = None,
        *,
        horizon: int | None = None,
        seed: int = 0,
        device: torch.device | str = "cpu",
        module: ModuleSource | None = None,
    ) -> None:
        self.spaces = spaces
        both = spaces.observation_space, spaces.action_space
        super().__init__(*both, config, horizon=horizon, seed=seed, device=device, module=module)

    def build(self) -> None:
        self.actor = agent_values("VDN", self.spaces, self.config, self.module)
        self.mixer = _SumMixer()
        self._learner = TeamLearner(self)
        self.behavior = self._learner.explorer()

    def update(self, batch: Batch) -> dict[str, Any]:
        """Take one gradient step on sequences of `TeamReplay`. On a GPU the metrics are tensors."""
        return self._learner.update(batch)


class _SumMixer(torch.nn.Module):
    def forward(self, values: Tensor, seen: Mapping[str, Nested]) -> Tensor:
        return values.where(seen["present"], 0.0).sum(2)

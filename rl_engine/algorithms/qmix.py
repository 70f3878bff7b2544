"""QMIX (Rashid et al., 2018)."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from rl_engine import nn
from rl_engine.algorithms.algorithm import Algorithm, Batch
from rl_engine.algorithms.value_decomposition import STORED, MixingConfig, TeamLearner, agent_values
from rl_engine.envs import AgentSpaces
from rl_engine.errors import UserError
from rl_engine.loops.sequences import TeamSequences
from rl_engine.nested import Nested
from rl_engine.nn.agent_values import MonotonicMixer
from rl_engine.nn.user_module import ModuleSource


@dataclass(frozen=True, kw_only=True)
class QMIXConfig(MixingConfig):
    """QMIX's settings."""

    mixer_size: int = 32
    """The width of the mixer's hidden layer."""
    hypernet_size: int = 64
    """The width of the networks that make the mixer's weights from the global state."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._at_least(1, "mixer_size", "hypernet_size")


class QMIX(Algorithm):
    """Q-learning for a team, whose value is a monotonic function of the agents' values.

    A network of the global state gives that function's weights.
    """

    Config = QMIXConfig
    loop = TeamSequences
    multi_agent = True
    uses_global_state = True
    not_saved = ("spaces", "errors")
    _stored = STORED

    config: QMIXConfig
    errors: Tensor
    """The size `[N]` of each sequence's TD errors in the last update, for prioritised replay."""

    def __init__(
        self,
        spaces: AgentSpaces,
        config: QMIXConfig | None = None,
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
        self.actor = agent_values("QMIX", self.spaces, self.config, self.module)
        if self.spaces.state_space is None:
            raise UserError(
                "QMIX mixes by the global state, so global_state must be env or observations. VDN "
                "needs none"
            )
        encoder = nn.Encoder(self.spaces.state_space)
        self.mixer = _StateMixer(encoder, self.actor.agents, self.config)
        self._learner = TeamLearner(self)
        self.behavior = self._learner.explorer()

    def update(self, batch: Batch) -> dict[str, Any]:
        """Take one gradient step on sequences of `TeamReplay`. On a GPU the metrics are tensors."""
        return self._learner.update(batch)


class _StateMixer(torch.nn.Module):
    def __init__(self, encoder: nn.Encoder, agents: int, config: QMIXConfig) -> None:
        super().__init__()
        self.encoder = encoder
        self.mix = MonotonicMixer(
            agents, encoder.features + agents, size=config.mixer_size, hidden=config.hypernet_size
        )

    def forward(self, values: Tensor, seen: Mapping[str, Nested]) -> Tensor:
        # The state may not tell an absent agent from one whose value is 0.
        present = seen["present"]
        state = self.encoder(seen["state"].flatten(0, 1)).unflatten(0, present.shape[:2])
        return self.mix(values.where(present, 0.0), torch.cat([state, ~present], 2))

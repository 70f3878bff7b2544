"""Value decomposition: VDN (Sunehag et al., 2018) and QMIX (Rashid et al., 2018)."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from rl_engine import nn
from rl_engine.algorithms._decomposition import Decomposition
from rl_engine.algorithms.cooperative_config import QMIXConfig, VDNConfig
from rl_engine.errors import UserError
from rl_engine.nested import Nested
from rl_engine.nn.agent_values import MonotonicMixer

if TYPE_CHECKING:
    from rl_engine.envs import AgentSpaces


class VDN(Decomposition[VDNConfig]):
    """The team's value is the sum of those of the agents in the game."""

    _config_type = VDNConfig
    uses_global_state = False

    def _make_mixer(self, spaces: "AgentSpaces") -> torch.nn.Module:
        return _Sum()


class QMIX(Decomposition[QMIXConfig]):
    """The team's value is any rising function of the agents', which the global state shapes."""

    _config_type = QMIXConfig
    uses_global_state = True

    def _make_mixer(self, spaces: "AgentSpaces") -> torch.nn.Module:
        if spaces.state_space is None:
            raise UserError(
                "QMIX mixes by the global state, so global_state must be env or observations. VDN "
                "needs none"
            )
        return _Mix(nn.Encoder(spaces.state_space), self.actor.agents, self.config)


class _Sum(torch.nn.Module):
    def forward(self, values: Tensor, seen: Mapping[str, Nested]) -> Tensor:
        return values.where(seen["present"], 0.0).sum(2)


class _Mix(torch.nn.Module):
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

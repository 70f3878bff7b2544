"""Networks that value actions, for the off-policy algorithms."""

from collections.abc import Sequence
from typing import Any

import torch
from gymnasium import Space
from torch import Tensor, nn

from rl_engine.errors import UserError
from rl_engine.nested import Nested
from rl_engine.nn.config import LayersConfig
from rl_engine.nn.encoder import Encoder, is_vector
from rl_engine.nn.fast_paths import fast_paths_skip
from rl_engine.nn.layers import MLP
from rl_engine.nn.networks import Tower
from rl_engine.nn.user_module import ModuleSource, UserModule
from rl_engine.nn.values import ValueHead


class NetworkFactory:
    """Makes the encoders and MLPs of one algorithm. No two of its networks share an encoder."""

    def __init__(
        self,
        observed: Space[Any],
        actions: Space[Any],
        config: LayersConfig,
        module: ModuleSource | None,
    ) -> None:
        self._spaces, self._config = (observed, actions), config
        self._source = config.module if module is None else module

    def encoder(self) -> tuple[nn.Module | None, int]:
        """Return a new encoder and its number of features. Vectors need none, and get None."""
        if self._source is None:
            built = Encoder(self._spaces[0]).float()
            return None if is_vector(self._spaces[0]) else built, built.features
        custom = UserModule(self._source, *self._spaces)
        custom.checked_copy(self._spaces[0])  # A target network will be one.
        if custom.whole:
            name = type(custom.module).__name__
            raise UserError(f"this algorithm needs a module that gives features, not {name}'s pair")
        return custom, custom.features

    def mlp(self, inputs: int, outputs: int, hidden: Sequence[int] | None = None) -> MLP:
        sizes = [inputs, *(self._config.hidden_sizes if hidden is None else hidden), outputs]
        return MLP(sizes, activation=self._config.activation).float()

    def tower(self, outputs: int) -> Tower:
        encoder, features = self.encoder()
        return Tower(encoder, None, self.mlp(features, outputs))


class QTower(Tower):
    """A Q-network that gives the value `[N, A]` of each action, with any kind of value head."""

    mlp: MLP

    def __init__(
        self, factory: NetworkFactory, actions: int, values: ValueHead, *, dueling: bool
    ) -> None:
        encoder, features = factory.encoder()
        super().__init__(encoder, None, factory.mlp(features, (actions + dueling) * values.width))
        self.values, self._actions, self._dueling = values, actions, dueling

    def forward(
        self, x: Nested, state: Tensor | None = None, starts: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None]:
        return self.values.combine(self.values.means(self.heads(x))), None

    def heads(self, observations: Nested) -> Tensor:
        """Return the outputs `[N, A, G, K]`. With dueling, a value plus centred advantages."""
        outputs = self.mlp(self.encode(observations))
        outputs = outputs.view(-1, self._actions + self._dueling, *self.values.shape)
        if not self._dueling:
            return outputs
        value, advantages = outputs.split([1, self._actions], 1)
        return advantages + (value - advantages.mean(1, keepdim=True))


@fast_paths_skip("encode", "forward")
class Critics(nn.Module):
    """An ensemble of Q-networks: several MLPs on one encoder.

    They take `reals` real actions as inputs, or else give a value for each of `choices`.
    """

    def __init__(
        self,
        factory: NetworkFactory,
        count: int,
        values: ValueHead,
        *,
        reals: int = 0,
        choices: int = 0,
    ) -> None:
        super().__init__()
        self.encoder, features = factory.encoder()
        self._shape = (choices, *values.shape) if choices else values.shape
        outputs = max(choices, 1) * values.width
        self.mlps = nn.ModuleList(factory.mlp(features + reals, outputs) for _ in range(count))

    def encode(self, observations: Nested) -> Tensor:
        return observations.float() if self.encoder is None else self.encoder(observations)

    def forward(
        self, features: Tensor, actions: Tensor | None = None, among: Sequence[int] | None = None
    ) -> Tensor:
        """Return `[C, N, G, K]` for `actions` from -1 to 1, or without them `[C, N, A, G, K]`.

        `among` selects the C critics to run, and by default all do.
        """
        x = features if actions is None else torch.cat([features, actions], 1)
        mlps = self.mlps if among is None else [self.mlps[i] for i in among]
        return torch.stack([mlp(x) for mlp in mlps]).unflatten(2, self._shape)

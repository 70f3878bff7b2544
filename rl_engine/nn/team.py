"""The part of a multi-agent network that belongs to one team of agents."""

from collections.abc import Mapping, Sequence
from typing import Any

from gymnasium import Space
from torch import Tensor, nn

from rl_engine.errors import UserError
from rl_engine.nested import Nested, apply, leaves
from rl_engine.nn.encoder import Encoder
from rl_engine.nn.head import ActionHead
from rl_engine.nn.user_module import ModuleSource, UserModule

Teams = Mapping[str, Sequence[str]]


class TeamNetwork(nn.Module):
    """The encoder and action head of one team, whose agents are at `columns` of the agent axis."""

    def __init__(
        self,
        name: str,
        teams: Teams,
        observations: Any,
        actions: Any,
        module: ModuleSource | None,
        **head: Any,
    ) -> None:
        """`observations` and `actions` have a space for each team. `head` is for `ActionHead`."""
        super().__init__()
        names = list(teams)
        first = sum(len(teams[other]) for other in names[: names.index(name)])
        self.name, self.count = name, len(teams[name])
        self.columns = slice(first, first + self.count)
        self.action_space: Space[Any] = actions[name]
        try:
            self.encoder = _encoder(observations[name], self.action_space, module)
            self.head = ActionHead(self.action_space, **head)
        except UserError as error:
            raise UserError(f"agent {teams[name][0]!r}: {error}") from None

    def features(self, observations: Mapping[str, Nested], axes: int) -> Tensor:
        """Return the features `[..., count, F]`. There are `axes` axes before the agents'."""
        rows = apply(lambda x: x.flatten(0, axes), observations[self.name])
        lead = leaves(observations[self.name])[0].shape[: axes + 1]
        return self.encoder(rows).unflatten(0, lead)

    def allowed(self, masks: Mapping[str, Nested] | None, axes: int) -> Tensor | None:
        """Return the team's masks as `[..., count, choices]`, or None if it has none."""
        if masks is None or (own := masks.get(self.name)) is None:
            return None
        allowed = self.head.allowed(apply(lambda x: x.flatten(0, axes), own))
        return None if allowed is None else allowed.unflatten(0, leaves(own)[0].shape[: axes + 1])

    def by_agent(self, actions: Nested) -> Nested:
        """Reshape `[B * count, ...]` to `[B, count, ...]`."""
        return apply(lambda x: x.unflatten(0, (-1, self.count)), actions)


def _encoder(
    observed: Space[Any], actions: Space[Any], module: ModuleSource | None
) -> UserModule | Encoder:
    if module is None:
        return Encoder(observed)
    if (custom := UserModule(module, observed, actions)).whole:
        raise UserError(f"{type(custom.module).__name__} must return features, and not a pair")
    return custom

"""Acting through a world model: as a trained policy, and for a collector."""

from collections.abc import Mapping
from typing import Any

import torch
from gymnasium import Space
from torch import Tensor

from rl_engine.algorithms.dreamer_config import DreamerConfig
from rl_engine.errors import UserError
from rl_engine.nested import Nested
from rl_engine.nn import world
from rl_engine.nn.devices import act_on
from rl_engine.nn.sampler import StepLike
from rl_engine.nn.user_module import ModuleSource, UserModule
from rl_engine.runs.seeds import restore_generator


class DreamerActor(torch.nn.Module):
    """A world `model`, and a `policy` over its states.

    Its own state is `[N, S]`: the model's, and then the last action as the model takes it.
    """

    def __init__(
        self,
        observation_space: Space[Any],
        action_space: Space[Any],
        config: DreamerConfig,
        module: ModuleSource | None,
    ) -> None:
        super().__init__()
        sizes, source = config._sizes, config.module if module is None else module
        hidden = sizes.hidden_size
        shape = {"hidden_size": hidden, "layers": sizes.layers, "channels": sizes.channels}
        encoder: UserModule | world.ObservationEncoder
        if source is None:
            encoder = world.ObservationEncoder(observation_space, **shape)
        elif (encoder := UserModule(source, observation_space, action_space)).whole:
            raise UserError("Dreamer needs a module that gives features, not a pair")
        state_size = sizes.memory_size + sizes.latents * sizes.classes
        self.policy = policy = world.LatentPolicy(
            [state_size, *[hidden] * sizes.layers],
            action_space,
            unimix=config.unimix,
            std_range=config.std_range,
        )
        rssm = world.RSSM(
            encoder.features,
            policy.action_size,
            memory_size=sizes.memory_size,
            hidden_size=hidden,
            latents=sizes.latents,
            classes=sizes.classes,
            blocks=config.blocks,
            unimix=config.unimix,
        )
        decoder = world.ObservationDecoder(state_size, observation_space, **shape)
        two_hot = world.TwoHot(config.bins, config.bin_limit)
        self.model = world.WorldModel(
            encoder, rssm, decoder, two_hot, hidden_size=hidden, mask_size=policy.mask_size
        )
        self._sizes = [state_size, policy.action_size]
        self.float().eval()  # whatever torch's default dtype is, since envs give float32

    @property
    def head(self) -> Any:
        return self.policy.head

    def initial_state(self, rows: int) -> Tensor:
        return self.model.two_hot.bins.new_zeros(rows, sum(self._sizes))

    def decide(
        self,
        observations: Nested,
        masks: Nested | None,
        state: Tensor,
        *,
        deterministic: bool,
        generator: torch.Generator | None = None,
    ) -> tuple[Nested, Tensor]:
        """Actions for an env, and the next state."""
        model, policy = self.model, self.policy
        how: dict[str, Any] = {"deterministic": deterministic, "generator": generator}
        state, last = state.split(self._sizes, 1)
        state = model.rssm.step(state, last, model.encoder(observations), **how)
        actions = policy.head.actions(policy.sample(state, policy.head.allowed(masks), **how))
        return actions, torch.cat([state, policy.encode(actions)], 1)


class Acting:
    """Called with an env's `Step`, it draws {"actions": ...} and remembers each env's episode."""

    def __init__(self, actor: DreamerActor, generator: torch.Generator) -> None:
        self.steps = 0
        """The actions so far, over all envs. The schedules follow it."""
        self._actor, self._generator, self._state = actor, generator, actor.initial_state(0)

    @torch.no_grad()
    def __call__(self, step: StepLike) -> dict[str, Nested]:
        return act_on(self._state.device, self._decide, step)

    def _decide(self, step: StepLike) -> dict[str, Nested]:
        rows = len(step.starts)
        state = self._state if len(self._state) == rows else self._actor.initial_state(rows)
        actions, self._state = self._actor.decide(
            step.observations,
            step.action_masks,
            state.masked_fill(step.starts[:, None], 0.0),
            deterministic=False,
            generator=self._generator,
        )
        self.steps += rows
        return {"actions": actions}

    def state_dict(self) -> dict[str, Any]:
        return {"steps": self.steps, "state": self._state, "generator": self._generator.get_state()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.steps, self._state = state["steps"], state["state"].to(self._state.device)
        restore_generator(self._generator, state["generator"])

"""A trained actor with all that stood between it and the env."""

import copy
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from gymnasium import Space
from gymnasium.spaces import Box
from torch import Tensor

from rl_engine.envs import EnvConfig, ObservationPipeline, masking, space_layout, spaces
from rl_engine.envs.space_layout import bounds
from rl_engine.errors import UserError
from rl_engine.loops import _fit
from rl_engine.nested import Nested, apply, leaves, named_leaves


class Policy:
    """Maps raw observations to actions, through a frozen normaliser and any frame stack.

    The spaces are the env's own, before `envs.wrap`. `statistics` is what `envs.pipeline_state`
    gives for the wrapped env, and `masked` names the parts of the actions that it masks, such as
    "masks" or "masks.move". The actor is shared, not copied.
    """

    _rows: int
    _memory: dict[str, Nested]

    def __init__(
        self,
        actor: Any,
        observation_space: Space[Any],
        action_space: Space[Any],
        env_config: EnvConfig | None = None,
        statistics: Mapping[str, Tensor] | None = None,
        *,
        masked: tuple[str, ...] = (),
    ) -> None:
        self.actor, self.masked = actor, masked
        statistics = statistics and _fit.visible_statistics(actor, observation_space, statistics)
        observation_space = _fit.visible(actor, observation_space)
        self.observation_space, self.action_space = observation_space, action_space
        self.env_config = env_config or EnvConfig()
        self.pipeline = ObservationPipeline(observation_space, self.env_config)
        if statistics is not None:
            self.pipeline.load_state_dict(statistics)
        self.to(next(actor.parameters()).device)

    def act(
        self,
        observations: Any,
        deterministic: bool = True,
        masks: Any = None,
        episode_starts: Any = None,
    ) -> Any:
        """NumPy actions [B, ...] for raw observations [B, ...], nested as their spaces are.

        `masks` is true where a choice is allowed, and a policy that was trained with masks needs
        them. A recurrent or frame-stacking policy remembers each row from call to call, and forgets
        those that the [B] bool `episode_starts` marks.
        """
        if masks is None and self.masked and (key := masking.key_in(observations)):
            masks = observations[key]
        observed, chosen = _fit.spaces_for(self, observations)
        given = _fit.unpadded(self.actor, spaces.to_tensors(observed, observations, self.device))
        rows = len(leaves(given)[0])
        check_values(observed, given, "observations")
        masks, starts = self._masks(chosen, masks, rows), self._starts(episode_starts, rows)
        return spaces.to_numpy(chosen, self.decide(given, deterministic, masks, starts))

    def decide(
        self,
        observations: Nested,
        deterministic: bool = True,
        masks: Nested | None = None,
        episode_starts: Tensor | None = None,
    ) -> Nested:
        """`act` from tensors to tensors, in the form of an env's `Step`. No value is checked."""
        self._require_masks(masks)
        observations, masks, starts = (
            None if tree is None else apply(lambda x: x.to(self.device), tree)
            for tree in (observations, masks, episode_starts)
        )
        if (rows := len(leaves(observations)[0])) != self._rows:
            self._rows, self._memory = rows, self._blank_memory(observations)
            starts = torch.ones(rows, dtype=torch.bool, device=self.device)
        # Training may go on with this actor, so each of its layers gets its own mode back.
        training = [layer for layer in self._layers if layer.training]
        try:
            for layer in training:
                layer.training = False
            with torch.no_grad():
                actions, self._memory = self._advance(
                    observations, masks, starts, self._memory, deterministic
                )
        finally:
            for layer in training:
                layer.training = True
        return actions

    def _advance(
        self,
        observations: Nested,
        masks: Nested | None,
        starts: Tensor | None,
        memory: Mapping[str, Nested],
        deterministic: bool = True,
    ) -> tuple[Nested, dict[str, Nested]]:
        """The actions and the next memory, changing nothing. Traceable when deterministic."""
        seen, state = self.pipeline.normalize(observations), memory.get("state")
        if "frames" in memory:
            seen = self.pipeline.stack(seen, memory["frames"], starts)
        if state is not None and starts is not None:
            state = torch.where(starts[:, None], 0, state)
        generator = None if deterministic else self._generator
        actions, state = self.actor.decide(
            seen, masks, state, deterministic=deterministic, generator=generator
        )
        following = {"state": state, "frames": seen}
        return actions, {name: following[name] for name in memory}

    def _blank_memory(self, observations: Nested) -> dict[str, Nested]:
        """Zeros for whichever of the network's `state` and the stacked `frames` it keeps."""
        memory = {}
        if (state := self.actor.initial_state(len(leaves(observations)[0]))) is not None:
            memory["state"] = state
        if self.pipeline.frame_stack > 1:
            memory["frames"] = apply(torch.zeros_like, self.pipeline.stack(observations))
        return memory

    def reset(self, seed: int | None = None) -> None:
        """Forget every row, as a new batch size also does. `seed` seeds the drawn actions."""
        self._rows, self._memory = -1, {}
        if seed is not None:
            self._generator.manual_seed(seed)

    def to(self, device: torch.device | str) -> "Policy":
        """Move to `device`, in place, and forget every row."""
        self._layers = list(self.actor.to(device).modules())
        self.pipeline.to(device)
        self.device = next(self.actor.parameters()).device
        self._generator = torch.Generator(self.device)
        self._generator.seed()
        self.reset()
        return self

    def _fork(self, seed: int) -> "Policy":
        """The same weights, with a memory and a generator of its own."""
        other = copy.copy(self)
        other._generator = torch.Generator(self.device)
        other.reset(seed)
        return other

    def _require_masks(self, masks: Nested | None, env_name: str | None = None) -> None:
        """Without them it would choose actions whose outputs were never trained."""
        if not self.masked:
            return
        given = {} if masks is None else named_leaves(masks, "masks")
        if missing := [path for path in self.masked if path not in given]:
            lack = f"env {env_name} gives no" if env_name else "it is given no"
            cure = "Play it in an env that gives them, with action_masks on"
            cure = cure if env_name else "Pass masks=, all true to allow every action"
            raise UserError(
                f"this policy was trained with action masks, and {lack} {missing[0]}. {cure}"
            )

    def _masks(self, chosen: Space[Any], given: Any, rows: int) -> Nested | None:
        masks = None if given is None else spaces.masks_to_tensors(chosen, given)
        if masks is not None:
            for name, space, mask in masking.masked_leaves(chosen, masks, "masks"):
                if len(mask) != rows:
                    raise UserError(f"got {name} for {len(mask)} rows, and {rows} observations")
                if (stuck := masking.dead_ends(space, mask.numpy(force=True))).any():
                    raise UserError(f"row {stuck.argmax()} of {name} allows no action")
        return masks

    def _starts(self, given: Any, rows: int) -> Tensor | None:
        if given is None:
            return None
        flags = np.asarray(given.cpu() if isinstance(given, Tensor) else given)
        if flags.shape != (rows,) or flags.dtype.kind not in "biuf":
            raise UserError(
                f"episode_starts must be {rows} bools, one for each observation; got {flags.dtype} "
                f"of shape {list(flags.shape)}"
            )
        return torch.from_numpy(flags != 0)


def check_values(space: Space[Any], observations: Nested, name: str) -> None:
    """Raise for NaN, infinity, or a choice that its space does not have."""
    parts = dict(space_layout.leaf_spaces(space, name))
    for path, x in named_leaves(observations, name).items():
        if x.is_floating_point() and not x.isfinite().all():
            raise UserError(f"got {path} that hold NaN or infinity")
        if not isinstance(leaf := parts[path], Box):
            (low, high), choices = bounds(leaf), x.numpy(force=True)
            if ((choices < low) | (choices > high)).any():
                raise UserError(f"got {path} outside {leaf}")

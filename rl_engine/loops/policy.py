"""A trained actor with its observation preprocessing, for one agent or several."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from gymnasium import Space
from torch import Tensor

from rl_engine.envs import AgentSpaces, EnvConfig, ObservationPipeline, masking, spaces
from rl_engine.envs.transforms.transform import where_rows
from rl_engine.errors import UserError
from rl_engine.loops import policy_inputs
from rl_engine.nested import Nested, apply, leaves, named_leaves
from rl_engine.nn.plain_actor import as_actor


class Policy:
    """Maps raw observations to actions, through a frozen normaliser and any frame stack.

    `actor` is one of the actors of `rl_engine.nn`, or a torch module from observations to actions.
    Its weights are shared, not copied.

    The spaces are the env's own, before `envs.wrap`. `statistics` is what `envs.pipeline_state`
    gives for the wrapped env. `masked` names the parts of the actions that the env masks, such as
    "masks" or "masks.move".
    """

    _rows: int
    _memory: dict[str, Nested]
    _agent_axis: tuple[int, ...] = ()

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
        actor = as_actor(actor, action_space)
        if not self._agent_axis:  # The actor of several agents takes their whole observations.
            if statistics:
                statistics = policy_inputs.visible_statistics(actor, observation_space, statistics)
            observation_space = policy_inputs.visible_space(actor, observation_space)
        self.actor, self.masked = actor, masked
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
        """Return NumPy actions `[B, ...]` for raw observations `[B, ...]`, nested as their spaces.

        `masks` is true where a choice is allowed, and a policy that was trained with masks needs
        them. A recurrent or frame-stacking policy remembers each row from call to call, and forgets
        the rows that the `[B]` bool `episode_starts` marks.
        """
        if masks is None and self.masked and (key := masking.key_in(observations)):
            masks = observations[key]
        observation_space, action_space = policy_inputs.spaces_for(self, observations)
        observations = spaces.to_tensors(observation_space, observations, self.device)
        observations = policy_inputs.zero_empty_slots(self.actor, observations)
        policy_inputs.check_values(observation_space, observations, "observations")
        rows = len(leaves(observations)[0])
        masks = policy_inputs.read_masks(action_space, masks, rows)
        starts = None if episode_starts is None else policy_inputs.read_starts(episode_starts, rows)
        actions = self.decide(observations, deterministic, masks, starts)
        return spaces.to_numpy(action_space, actions)

    def decide(
        self,
        observations: Nested,
        deterministic: bool = True,
        masks: Nested | None = None,
        episode_starts: Tensor | None = None,
    ) -> Nested:
        """Like `act`, but on tensors laid out as in an env's `Step`. No value is checked."""
        return self._decide(observations, deterministic, masks, episode_starts)

    def reset(self, seed: int | None = None) -> None:
        """Forget every row, as a new batch size also does. `seed` seeds the sampled actions."""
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

    def _decide(
        self,
        observations: Nested,
        deterministic: bool,
        masks: Nested | None,
        starts: Tensor | None,
        acting: Tensor | None = None,
    ) -> Nested:
        if self.masked:
            require_masks(self, masks)
        observations, masks, starts = (
            None if tree is None else apply(lambda x: x.to(self.device), tree)
            for tree in (observations, masks, starts)
        )
        if (rows := len(leaves(observations)[0])) != self._rows:
            self._rows, self._memory = rows, self._initial_memory(observations)
            starts = torch.ones(rows, *self._agent_axis, dtype=torch.bool, device=self.device)
        # Training may go on with this actor, so each of its layers gets its own mode back.
        training = [layer for layer in self._layers if layer.training]
        try:
            for layer in training:
                layer.training = False
            with torch.no_grad():
                actions, self._memory = self._forward(
                    observations, masks, starts, self._memory, deterministic, acting
                )
        finally:
            for layer in training:
                layer.training = True
        return actions

    def _forward(
        self,
        observations: Nested,
        masks: Nested | None,
        starts: Tensor | None,
        memory: Mapping[str, Nested],
        deterministic: bool = True,
        acting: Tensor | None = None,
    ) -> tuple[Nested, dict[str, Nested]]:
        """Return the actions and the next memory. It can be traced when it is deterministic."""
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

    def _initial_memory(self, observations: Nested) -> dict[str, Nested]:
        """Return zeros for the network's `state` and the stacked `frames`, if it has them."""
        memory, rows = {}, len(leaves(observations)[0])
        if (state := self.actor.initial_state(rows)) is not None:
            memory["state"] = state
        if self.pipeline.frame_stack > 1:
            memory["frames"] = apply(torch.zeros_like, self.pipeline.stack(observations))
        return memory


class AgentPolicy(Policy):
    """A `Policy` for several agents, whose `act` takes and gives dicts by agent name.

    `actor` has `initial_state(rows)` and `decide(observations, masks, state, *, acting,
    deterministic, generator)`, on tensors laid out as in a multi-agent env's `Step`. Or it is a
    torch module from such observations to such actions.
    """

    def __init__(
        self,
        actor: Any,
        agents: AgentSpaces,
        env_config: EnvConfig | None = None,
        statistics: Mapping[str, Tensor] | None = None,
        *,
        masked: tuple[str, ...] = (),
    ) -> None:
        self.spaces, self._agent_axis = agents, (len(agents.agents),)
        sides = agents.observation_space, agents.action_space
        super().__init__(actor, *sides, env_config, statistics, masked=masked)

    def act(
        self,
        observations: Any,
        deterministic: bool = True,
        masks: Any = None,
        episode_starts: Any = None,
    ) -> Any:
        """Return an action for each agent in `observations`.

        Give the agents that are in the game, or whose turn it is. Each has one raw observation, as
        PettingZoo gives it, or each has a batch `[B, ...]`.

        `masks` is by agent too. By default they are read from the observations, which need not
        repeat them or hold what is privileged. `episode_starts` clears the memory: one bool, `[B]`
        bools, or either by agent. With one team, a bare batch of observations and its masks are
        taken as its first agent's, and bare actions come back.
        """
        privileged = {path for layer in self._layers for path in getattr(layer, "_privileged", ())}
        reader = policy_inputs.AgentReader(self.spaces, self.masked, privileged)
        if reader.is_bare(observations):
            first = self.spaces.agents[0]
            masks = None if masks is None else {first: masks}
            return self.act({first: observations}, deterministic, masks, episode_starts)[first]
        if (read := reader.read(observations, masks, episode_starts)) is None:
            return {}
        chosen = self.decide(read.observations, deterministic, read.masks, read.starts, read.acting)
        return {key: reader.action_of(str(key), chosen, single=read.single) for key in observations}

    def decide(
        self,
        observations: Nested,
        deterministic: bool = True,
        masks: Nested | None = None,
        episode_starts: Tensor | None = None,
        acting: Tensor | None = None,
    ) -> Nested:
        """Like `act`, but on tensors laid out as in an env's `Step`. No value is checked."""
        return self._decide(observations, deterministic, masks, episode_starts, acting)

    def _forward(
        self,
        observations: Nested,
        masks: Nested | None,
        starts: Tensor | None,
        memory: Mapping[str, Nested],
        deterministic: bool = True,
        acting: Tensor | None = None,
    ) -> tuple[Nested, dict[str, Nested]]:
        everyone = torch.ones(self._rows, *self._agent_axis, dtype=torch.bool, device=self.device)
        acting = everyone if acting is None else acting.to(self.device)
        starts = ~everyone if starts is None else starts
        seen, following = self.pipeline.normalize(observations), dict(memory)
        if self.pipeline.frame_stack > 1:
            seen = self._stack(seen, starts, acting, following)
        if (state := memory["state"]) is not None:
            state = state.masked_fill(starts[..., None], 0)
        generator = None if deterministic else self._generator
        actions, following["state"] = self.actor.decide(
            seen, masks, state, acting=acting, deterministic=deterministic, generator=generator
        )
        return actions, following

    def _initial_memory(self, observations: Nested) -> dict[str, Nested]:
        return {"state": self.actor.initial_state(len(leaves(observations)[0]))}

    def _stack(
        self, observations: Nested, starts: Tensor, acting: Tensor, memory: dict[str, Nested]
    ) -> Nested:
        """Add a frame for each acting agent to the stacks in `memory`, and return them."""
        # An agent's stack begins with the first observation that it acts on.
        waiting = starts | memory.get("waiting", starts)
        memory["waiting"] = waiting & ~acting
        rows = apply(lambda x: x.flatten(0, 1), observations)
        frames = self.pipeline.stack(rows)
        if (before := memory.get("frames")) is not None:
            pushed = self.pipeline.stack(rows, before)
            for team, columns in self.spaces.columns.items():
                moved = where_rows(acting[:, columns].flatten(), pushed[team], before[team])
                frames[team] = where_rows(waiting[:, columns].flatten(), frames[team], moved)
        memory["frames"] = frames
        return apply(lambda x: x.unflatten(0, (len(starts), -1)), frames)


def fork(policy: Policy, seed: int) -> Any:
    """Return a policy that shares these weights, with a memory and a generator of its own."""
    other = copy.copy(policy)
    other._generator = torch.Generator(policy.device)
    other.reset(seed)
    return other


def require_masks(policy: Policy, masks: Nested | None, env_name: str | None = None) -> None:
    """Raise `UserError` if a mask is missing that the policy was trained with.

    Without it, the policy would choose actions whose outputs were never trained.
    """
    given = {} if masks is None else named_leaves(masks, "masks")
    if not (missing := [path for path in policy.masked if path not in given]):
        return
    if env_name:
        raise UserError(
            f"this policy was trained with action masks, and env {env_name} gives no {missing[0]}. "
            "Play it in an env that gives them, with action_masks on"
        )
    raise UserError(
        f"this policy was trained with action masks, and it is given no {missing[0]}. Pass masks=, "
        "all true to allow every action"
    )

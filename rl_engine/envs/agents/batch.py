"""Steps a list of PettingZoo envs into arrays, here or in a worker. It imports no torch."""

import dataclasses
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box, MultiBinary

from rl_engine.envs import masking, space_layout
from rl_engine.envs.agents.adapters import (
    AgentResults,
    ParallelAdapter,
    TurnBasedAdapter,
    is_pettingzoo,
    spaces_of,
)
from rl_engine.envs.agents.teams import AgentSpaces, describe_mismatch, list_agents
from rl_engine.envs.batch import BufferPlan, EnvCopies
from rl_engine.envs.buffers import action_splitter, agent_buffers, row_writer
from rl_engine.envs.config import AgentEnvConfig
from rl_engine.envs.space_layout import EnvError, number
from rl_engine.errors import UserError
from rl_engine.nested import Nested, apply, leaves


def buffer_plan(spaces: AgentSpaces) -> BufferPlan:
    """Return the layout of the buffers for envs with these spaces."""
    sides = spaces.observation_space, spaces.action_space
    shapes = [(name, x.shape) for side in sides for name, x in space_layout.leaf_spaces(side, "")]
    signature = f"{spaces.teams}, {shapes}, state {getattr(spaces.state_space, 'shape', None)}"
    return BufferPlan(signature, partial(agent_buffers, spaces))


class _AgentViews(NamedTuple):
    """One agent's views of the arrays."""

    name: str
    column: int
    action_space: Space[Any]
    actions: Nested
    split: Callable[[Nested], Any]
    write: dict[str, Callable[[int, Any], None]]
    """The writers of its observations, by `when`."""
    masks: dict[str, dict[str, np.ndarray]]
    """Its masks, by `when` and then by the dotted path of each part of the action."""


class AgentEnvBatch(EnvCopies):
    """Copies of a PettingZoo env. A row is reset once its last agent has left.

    Its methods take `when` as a prefix of an array's name: "" for what is acted on next, and
    "next_" for what a step led to.
    """

    library = "PettingZoo"

    def __init__(
        self,
        name: str,
        envs: list[Any],
        first: int,
        arrays: dict[str, Nested],
        config: AgentEnvConfig,
    ) -> None:
        super().__init__(name, envs, first, arrays, config)
        spaces, self._own_state = spaces_of(name, envs[0], config)
        self._spaces, self._limit = spaces, config.max_episode_steps
        self._games = [
            (TurnBasedAdapter if spaces.turn_based else ParallelAdapter)(env) for env in envs
        ]
        self._views = {agent: self._views_of(str(agent)) for agent in envs[0].possible_agents}
        self._playing: list[list[Any]] = [[] for _ in envs]
        self._ages = [0] * len(envs)
        self._masked: bool | None = None if config.action_masks else False
        """Whether the env has masks. It is None until the first reset settles that."""
        self._wants_masks = config.action_masks
        self._states = {
            when: row_writer(spaces.state_space, arrays[f"{when}global_states"], "a state")
            for when in ("", "next_")
            if self._own_state and spaces.state_space is not None
        }
        self.final_frame: Any = None
        """With `renders`, the first copy's frame at the end of its latest episode."""
        self.renders = False

    @staticmethod
    def accepts(env: Any) -> bool:
        return is_pettingzoo(env)

    @staticmethod
    def check_alike(name: str, first: Any, other: Any, config: AgentEnvConfig) -> None:
        stateless = dataclasses.replace(config, global_state="none")
        ours, theirs = (spaces_of(name, env, stateless)[0] for env in (first, other))
        if mismatch := describe_mismatch(ours, theirs):
            raise UserError(f"the copies of env {name} differ: a later one {mismatch}")

    @staticmethod
    def plan(name: str, env: Any, config: AgentEnvConfig) -> BufferPlan:
        return buffer_plan(spaces_of(name, env, config)[0])

    def reset(self, seed: int | None) -> list[str]:
        """Reset every row, and return the dotted paths of the parts of the actions with masks."""
        self._arrays["ended"][:] = True
        return self.restart(seed)

    def restart(self, seed: int | None = None) -> list[str]:
        """Like `reset`, for the rows that the array `ended` marks."""
        self._arrays["starts"][:] = False
        for row in np.flatnonzero(self._arrays["ended"]).tolist():
            self._begin(row, None if seed is None else seed + self._first + row)
        self._join_state("")
        parts = space_layout.leaf_spaces(self._spaces.action_space, "actions")
        return [path for path, leaf in parts if self._masked and masking.choices(leaf)]

    def step(self, actions: Nested) -> None:
        """Step every env. `actions` must be the batch's own array of that name."""
        arrays = self._arrays
        arrays["valid"][:] = arrays["present"]
        for name in ("rewards", "terminated", "truncated", "starts", "acting", "ended"):
            arrays[name][:] = 0
        for x in leaves(arrays["next_observations"]):
            x[...] = 0
        for x in leaves(arrays["next_action_masks"]) if self._masked else ():
            x[...] = True
        chosen = {agent: list(views.split(views.actions)) for agent, views in self._views.items()}
        for row, game in enumerate(self._games):
            try:
                moves = {x: chosen[x][row] for x in self._playing[row] if game.acts(x)}
                self._write_step(row, game.step(moves))
            except (Exception, SystemExit) as error:
                raise self._error(row, "step", error) from error
        self._join_state("next_")
        for name in ("observations", "action_masks", "global_states"):
            if name in arrays:
                apply(np.copyto, arrays[name], arrays[f"next_{name}"])
        left = arrays["valid"] & ~arrays["present"]
        if left.any():
            self._clear(left)
            for row in np.flatnonzero(arrays["ended"]).tolist():
                self._begin(row, None)
            self._join_state("")

    def _write_step(self, row: int, report: AgentResults) -> None:
        """Write what one env's step gave, and note which agents left or joined."""
        arrays, game, before = self._arrays, self._games[row], self._playing[row]
        self._ages[row] += 1
        timed_out = self._limit is not None and self._ages[row] >= self._limit
        listed, staying = set(game.env.agents), []
        for agent in before:
            views = self._views[agent]
            terminated = bool(_entry(report.terminations, agent, "termination flag"))
            terminated |= timed_out and game.has_terminated(agent)
            truncated = bool(_entry(report.truncations, agent, "truncation flag"))
            if not (terminated or truncated or agent in listed):
                raise EnvError(
                    f"agents without {views.name!r}, which had not terminated or truncated"
                )
            reward = _entry(report.rewards, agent, "reward")
            try:
                arrays["rewards"][row, views.column] = number(reward)
            except EnvError as error:
                raise EnvError(f"agent {views.name!r} {error}") from None
            if terminated or truncated or timed_out:
                arrays["terminated"][row, views.column] = terminated
                arrays["truncated"][row, views.column] = truncated or (timed_out and not terminated)
                arrays["present"][row, views.column] = False
                if not terminated or report.observations.get(agent) is not None:
                    self._observe(row, "next_", agent, report, acts=False, masked=not terminated)
            else:
                staying.append(agent)
                self._observe(row, "next_", agent, report, acts=game.acts(agent))
        if not timed_out and len(listed) > len(staying):
            newcomers = [x for x in game.env.agents if x not in before]
            staying += self._add_agents(row, "next_", newcomers, report)
        self._playing[row], arrays["ended"][row] = staying, not staying
        if self._own_state:
            self._read_state(row, "next_", needed=bool(staying) or arrays["truncated"][row].any())
        if not staying and self.renders and row == 0:
            with suppress(Exception):  # An env need not draw a game that is over.
                self.final_frame = game.env.render()

    def _begin(self, row: int, seed: int | None) -> None:
        game, arrays = self._games[row], self._arrays
        try:
            report = game.reset(seed)
            if self._masked is None:
                self._masked = self._has_masks(report)
            arrays["present"][row] = arrays["acting"][row] = self._ages[row] = 0
            self._clear(row)
            self._playing[row] = self._add_agents(row, "", list(game.env.agents), report)
            if not self._playing[row]:
                raise EnvError("no agents")
            if self._own_state:
                self._read_state(row, "", needed=True)
        except (Exception, SystemExit) as error:
            raise self._error(row, "reset", error) from error

    def _add_agents(
        self, row: int, when: str, agents: list[Any], report: AgentResults
    ) -> list[Any]:
        """Write the first observations of those `agents` that enter the game, and return them."""
        added = []
        for agent in agents:
            if agent not in self._views:
                known = list_agents(self._spaces.agents)
                raise EnvError(f"an agent {agent!r}, and its possible_agents are {known}")
            if report.terminations.get(agent) or report.truncations.get(agent):
                continue  # The env still lists one that has left.
            self._observe(row, when, agent, report, acts=self._games[row].acts(agent))
            column = self._views[agent].column
            self._arrays["present"][row, column] = self._arrays["starts"][row, column] = True
            added.append(agent)
        return added

    def _observe(
        self,
        row: int,
        when: str,
        agent: Any,
        report: AgentResults,
        *,
        acts: bool,
        masked: bool = True,
    ) -> None:
        """Write an agent's observation and mask, and whether it acts next."""
        views, observation = self._views[agent], _entry(report.observations, agent, "observation")
        if observation is None and self._spaces.turn_based and not acts:
            return  # Some games show nothing to those who wait.
        views.write[when](row, observation)
        self._arrays["acting"][row, views.column] = acts
        if not (masked and self._wants_masks):
            return
        if (given := _mask_in(observation, report.infos.get(agent))) is None:
            return
        name = f"agent {views.name!r} an action mask"
        if not self._masked:
            raise EnvError(
                f"{name}, and its first reset() gave none. Give some agent one there, or put "
                "action_mask in this agent's observation space"
            )
        masks = masking.flatten(views.action_space, given, (), name)
        found = [] if masks is None else masking.masked_leaves(views.action_space, masks, "")
        for path, leaf, mask in found:
            if not masking.dead_ends(leaf, mask[None])[0]:
                views.masks[when][path][row] = mask
            elif acts:
                raise EnvError(f"{name} that forbids every choice")

    def _has_masks(self, report: AgentResults) -> bool:
        declared = [space_layout.parts(x) for x in self._spaces.observation_space.values()]
        given = [_mask_in(x, report.infos.get(agent)) for agent, x in report.observations.items()]
        return any(map(masking.key_in, declared)) or any(x is not None for x in given)

    def _clear(self, where: Any) -> None:
        """Give absent agents zeros and open masks. `where` is a row, or a `[B, A]` bool."""
        for team, columns in self._spaces.columns.items():
            index = where if isinstance(where, int) else where[:, columns]
            for x in leaves(self._arrays["observations"][team]):
                x[index] = 0
            for x in leaves(self._arrays["action_masks"][team]):
                x[index] = True

    def _read_state(self, row: int, when: str, *, needed: bool) -> None:
        try:
            self._states[when](row, self._envs[row].state())
        except Exception as error:
            if needed and isinstance(error, NotImplementedError):
                raise EnvError(
                    "a state_space but no state(); use --global-state observations"
                ) from None
            if needed:
                raise
            self._arrays[f"{when}global_states"][row] = 0  # No value is read after a termination.

    def _join_state(self, when: str) -> None:
        """Join the observations into a global state, if the env has no state of its own."""
        if self._own_state or self._spaces.state_space is None:
            return
        observed, sides = self._arrays[f"{when}observations"], self._spaces.observation_space
        parts = zip(space_layout.leaf_spaces(sides, ""), leaves(observed), strict=True)
        columns = [_features(leaf, x).reshape(len(x), -1) for (_, leaf), x in parts]
        np.concatenate(columns, 1, out=self._arrays[f"{when}global_states"], casting="unsafe")

    def _views_of(self, name: str) -> _AgentViews:
        spaces, (team, index) = self._spaces, self._spaces.places[name]
        observed, actions = spaces.observation_space[team], spaces.action_space[team]

        def own(field: str) -> Nested:
            return apply(lambda x: x[:, index], self._arrays[field][team])

        write, masks = {}, {}
        for when in ("", "next_"):
            what = f"agent {name!r} an observation"
            write[when] = row_writer(observed, own(f"{when}observations"), what)
            parts = masking.masked_leaves(actions, own(f"{when}action_masks"), "")
            masks[when] = {path: x for path, _, x in parts}
        column = spaces.columns[team].start + index
        return _AgentViews(
            name, column, actions, own("actions"), action_splitter(actions), write, masks
        )


def _entry(values: Any, agent: Any, what: str) -> Any:
    try:
        return values[agent]
    except KeyError:
        raise EnvError(f"no {what} for agent {str(agent)!r}, which is in the game") from None


def _mask_in(observation: Any, info: Any) -> Any:
    for holder in (observation, info):
        if type(holder) is np.ndarray or (type(holder) is dict and not holder):
            continue
        if key := masking.key_in(holder):
            return holder[key]
    return None


def _features(leaf: Any, x: np.ndarray) -> np.ndarray:
    """Encode `[B, A, ...]` values for a network: choices one-hot, and bytes from 0 to 1."""
    if isinstance(leaf, Box | MultiBinary):
        return x / np.float32(max(leaf.high.max(), 1)) if x.dtype == np.uint8 else x  # type: ignore[union-attr]
    chosen = (x - leaf.start).reshape(*x.shape[:2], -1)
    sizes = enumerate(masking.choices(leaf))
    return np.concatenate([chosen[..., i, None] == np.arange(n) for i, n in sizes], -1)

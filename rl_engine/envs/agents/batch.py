"""Steps a list of PettingZoo envs into arrays, here or in a worker. Needs no torch."""

import dataclasses
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box, MultiBinary

from rl_engine.envs import masking, space_layout
from rl_engine.envs.agents.adapters import Parallel, Report, TurnBased, is_game, spaces_of
from rl_engine.envs.agents.teams import AgentSpaces, describe_mismatch, list_agents
from rl_engine.envs.batch import _splitter, _writer, close_all
from rl_engine.envs.buffers import Buffers, Slot
from rl_engine.envs.config import AgentEnvConfig
from rl_engine.envs.source import Source
from rl_engine.envs.space_layout import EnvError, number
from rl_engine.errors import UserError
from rl_engine.nested import Nested, apply, leaves
from rl_engine.user_code import describe

_FLAGS = ("terminated", "truncated", "starts", "valid", "acting")


def agent_buffers(spaces: AgentSpaces, rows: int, allocate: Callable[[int], Any]) -> Buffers:
    """With "present" beside the fields of `Step`: who is in the game for the next step."""

    def per_team(sides: Any, slot: Callable[[tuple[int, int], Any], Slot]) -> Nested:
        return {
            team: space_layout.per_leaf(lambda x, a=agents: slot((rows, len(a)), x), sides[team])  # type: ignore[misc]
            for team, agents in spaces.teams.items()
        }

    def observed(lead: tuple[int, ...], leaf: Any) -> Slot:
        return Slot((*lead, *leaf.shape), space_layout.dtype_name(leaf))

    def mask(lead: tuple[int, ...], leaf: Any) -> Slot:
        return Slot((*lead, sum(masking.choices(leaf))), "bool")

    def action(lead: tuple[int, ...], leaf: Any) -> Slot:
        return Slot((*lead, *leaf.shape), space_layout.dtype_name(leaf, action=True))

    each = rows, len(spaces.agents)
    results = {"rewards": Slot(each, "float32"), "ended": Slot((rows,), "bool")}
    results |= {flag: Slot(each, "bool") for flag in (*_FLAGS, "present")}
    for when in ("", "next_"):
        results[f"{when}observations"] = per_team(spaces.observation_space, observed)
        results[f"{when}action_masks"] = per_team(spaces.action_space, mask)
        if spaces.state_space is not None:
            results[f"{when}global_states"] = observed((rows,), spaces.state_space)
    return Buffers.of(results, per_team(spaces.action_space, action), allocate)


def build_games(
    source: Source, config: AgentEnvConfig, count: int, made: Sequence[Any] = ()
) -> list[Any]:
    """`count` envs with equal agents, beginning with those `made`. On an error all are closed."""
    envs, stateless = list(made), dataclasses.replace(config, global_state="none")
    try:
        first = spaces_of(source.name, envs[0], stateless)[0] if envs else None
        while len(envs) < count:
            env = source.build(config)
            if not is_game(env):
                raise UserError(f"env {source.name} made a PettingZoo env, and then {env!r:.200}")
            if any(getattr(env, "unwrapped", env) is getattr(x, "unwrapped", x) for x in envs):
                raise UserError(
                    f"env {source.name} must make a new env each time that it is called"
                )
            envs.append(env)
            spaces = spaces_of(source.name, env, stateless)[0]
            first = first or spaces
            if differs := describe_mismatch(first, spaces):
                raise UserError(f"the copies of env {source.name} differ: a later one {differs}")
    except BaseException:
        close_all(envs)
        raise
    return envs


def agent_signature(spaces: AgentSpaces) -> str:
    """What the memory's layout depends on, for a worker to compare."""
    sides = spaces.observation_space, spaces.action_space
    shapes = [(name, x.shape) for side in sides for name, x in space_layout.leaf_spaces(side, "")]
    return f"{spaces.teams}, {shapes}, state {getattr(spaces.state_space, 'shape', None)}"


class _Seat(NamedTuple):
    """An agent's place in the arrays."""

    name: str
    column: int
    action_space: Space[Any]
    actions: Nested
    split: Callable[[Nested], Any]
    write: dict[str, Callable[[int, Any], None]]
    """By "" for the observation to act on, and "next_" for the one that a step led to."""
    masks: dict[str, dict[str, np.ndarray]]
    """Alike, and then by the dotted path of each part of the action."""


class AgentEnvBatch:
    """Rows `first` onwards of a batch. `arrays` are those rows of its `agent_buffers`."""

    def __init__(
        self,
        name: str,
        envs: list[Any],
        first: int,
        arrays: dict[str, Nested],
        config: AgentEnvConfig,
    ) -> None:
        self._name, self._envs, self._first, self._arrays = name, envs, first, arrays
        spaces, self._own_state = spaces_of(name, envs[0], config)
        self._spaces, self._limit = spaces, config.max_episode_steps
        self._games = [(TurnBased if spaces.turn_based else Parallel)(env) for env in envs]
        self._seats = {agent: self._seat(str(agent)) for agent in envs[0].possible_agents}
        self._playing: list[list[Any]] = [[] for _ in envs]
        self._ages = [0] * len(envs)
        self._masked: bool | None = None if config.action_masks else False
        """The first reset settles whether the env has masks."""
        self._wants_masks = config.action_masks
        self._states = {
            when: _writer(spaces.state_space, arrays[f"{when}global_states"], "a state")
            for when in ("", "next_")
            if self._own_state and spaces.state_space is not None
        }
        self.final_frame: Any = None
        """With a render mode, the first copy's latest episode as it ended."""
        self.renders = False

    def reset(self, seed: int | None) -> list[str]:
        """Returns the dotted paths of the parts of the action space that have masks."""
        self._arrays["ended"][:] = True
        return self.restart(seed)

    def restart(self, seed: int | None = None) -> list[str]:
        """Resets the rows that `ended` marks."""
        self._arrays["starts"][:] = False
        for row in np.flatnonzero(self._arrays["ended"]).tolist():
            self._begin(row, None if seed is None else seed + self._first + row)
        self._join_state("")
        parts = space_layout.leaf_spaces(self._spaces.action_space, "actions")
        return [path for path, leaf in parts if self._masked and masking.choices(leaf)]

    def step(self, actions: Nested) -> None:
        """`actions` are the arrays' own."""
        arrays = self._arrays
        arrays["valid"][:] = arrays["present"]
        for name in ("rewards", "terminated", "truncated", "starts", "acting", "ended"):
            arrays[name][:] = 0
        for x in leaves(arrays["next_observations"]):
            x[...] = 0
        for x in leaves(arrays["next_action_masks"]) if self._masked else ():
            x[...] = True
        chosen = {agent: list(seat.split(seat.actions)) for agent, seat in self._seats.items()}
        for row, game in enumerate(self._games):
            try:
                moves = {x: chosen[x][row] for x in self._playing[row] if game.acts(x)}
                self._take(row, game.step(moves))
            except (Exception, SystemExit) as error:
                raise self._blame(row, "step", error) from error
        self._join_state("next_")
        for name in ("observations", "action_masks", "global_states"):
            if name in arrays:
                apply(np.copyto, arrays[name], arrays[f"next_{name}"])
        left = arrays["valid"] & ~arrays["present"]
        if left.any():
            self._blank(left)
            for row in np.flatnonzero(arrays["ended"]).tolist():
                self._begin(row, None)
            self._join_state("")

    def render(self) -> Any:
        try:
            return self._envs[0].render()
        except Exception as error:
            raise self._blame(0, "render", error) from error

    def close(self) -> None:
        close_all(self._envs)

    def _take(self, row: int, report: Report) -> None:
        arrays, game, before = self._arrays, self._games[row], self._playing[row]
        self._ages[row] += 1
        late = self._limit is not None and self._ages[row] >= self._limit
        listed_now, staying = set(game.env.agents), []
        for agent in before:
            seat = self._seats[agent]
            terminated = bool(_entry(report.terminations, agent, "termination flag"))
            terminated |= late and game.lingers(agent)
            truncated = bool(_entry(report.truncations, agent, "truncation flag"))
            if not (terminated or truncated or agent in listed_now):
                raise EnvError(
                    f"agents without {seat.name!r}, which had not terminated or truncated"
                )
            reward = _entry(report.rewards, agent, "reward")
            try:
                arrays["rewards"][row, seat.column] = number(reward)
            except EnvError as error:
                raise EnvError(f"agent {seat.name!r} {error}") from None
            if terminated or truncated or late:
                arrays["terminated"][row, seat.column] = terminated
                arrays["truncated"][row, seat.column] = truncated or (late and not terminated)
                arrays["present"][row, seat.column] = False
                if not terminated or report.observations.get(agent) is not None:
                    self._observe(row, "next_", agent, report, acts=False, masked=not terminated)
            else:
                staying.append(agent)
                self._observe(row, "next_", agent, report, acts=game.acts(agent))
        if not late and len(listed_now) > len(staying):
            newcomers = [x for x in game.env.agents if x not in before]
            staying += self._admit(row, "next_", newcomers, report)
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
            self._blank(row)
            self._playing[row] = self._admit(row, "", list(game.env.agents), report)
            if not self._playing[row]:
                raise EnvError("no agents")
            if self._own_state:
                self._read_state(row, "", needed=True)
        except (Exception, SystemExit) as error:
            raise self._blame(row, "reset", error) from error

    def _admit(self, row: int, when: str, agents: list[Any], report: Report) -> list[Any]:
        """Those of `agents` that enter the game."""
        admitted = []
        for agent in agents:
            if agent not in self._seats:
                known = list_agents(self._spaces.agents)
                raise EnvError(f"an agent {agent!r}, and its possible_agents are {known}")
            if report.terminations.get(agent) or report.truncations.get(agent):
                continue  # The env still lists one that has left.
            self._observe(row, when, agent, report, acts=self._games[row].acts(agent))
            column = self._seats[agent].column
            self._arrays["present"][row, column] = self._arrays["starts"][row, column] = True
            admitted.append(agent)
        return admitted

    def _observe(
        self, row: int, when: str, agent: Any, report: Report, *, acts: bool, masked: bool = True
    ) -> None:
        seat, observation = self._seats[agent], _entry(report.observations, agent, "observation")
        if observation is None and self._spaces.turn_based and not acts:
            return  # Some games show nothing to those who wait.
        seat.write[when](row, observation)
        self._arrays["acting"][row, seat.column] = acts
        if not (masked and self._wants_masks):
            return
        if (given := _mask_in(observation, report.infos.get(agent))) is None:
            return
        name = f"agent {seat.name!r} an action mask"
        if not self._masked:
            raise EnvError(
                f"{name}, and its first reset() gave none. Give some agent one there, or put "
                "action_mask in this agent's observation space"
            )
        masks = masking.flatten(seat.action_space, given, (), name)
        found = [] if masks is None else masking.masked_leaves(seat.action_space, masks, "")
        for path, leaf, mask in found:
            if not masking.dead_ends(leaf, mask[None])[0]:
                seat.masks[when][path][row] = mask
            elif acts:
                raise EnvError(f"{name} that forbids every choice")

    def _has_masks(self, report: Report) -> bool:
        declared = [space_layout.parts(x) for x in self._spaces.observation_space.values()]
        given = [_mask_in(x, report.infos.get(agent)) for agent, x in report.observations.items()]
        return any(map(masking.key_in, declared)) or any(x is not None for x in given)

    def _blank(self, where: Any) -> None:
        """For a row, or a [B, A] bool: the observation and mask of an agent that is not there."""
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
                    "a state_space but no state(); set global_state to observations"
                ) from None
            if needed:
                raise
            self._arrays[f"{when}global_states"][row] = 0  # No value is read after a termination.

    def _join_state(self, when: str) -> None:
        """The observations side by side, where the env has no state of its own."""
        if self._own_state or self._spaces.state_space is None:
            return
        observed, sides = self._arrays[f"{when}observations"], self._spaces.observation_space
        parts = zip(space_layout.leaf_spaces(sides, ""), leaves(observed), strict=True)
        columns = [_features(leaf, x).reshape(len(x), -1) for (_, leaf), x in parts]
        np.concatenate(columns, 1, out=self._arrays[f"{when}global_states"], casting="unsafe")

    def _seat(self, name: str) -> _Seat:
        spaces, (team, index) = self._spaces, self._spaces.places[name]
        observed, actions = spaces.observation_space[team], spaces.action_space[team]

        def own(field: str) -> Nested:
            return apply(lambda x: x[:, index], self._arrays[field][team])

        write, masks = {}, {}
        for when in ("", "next_"):
            what = f"agent {name!r} an observation"
            write[when] = _writer(observed, own(f"{when}observations"), what)
            parts = masking.masked_leaves(actions, own(f"{when}action_masks"), "")
            masks[when] = {path: x for path, _, x in parts}
        column = spaces.columns[team].start + index
        return _Seat(name, column, actions, own("actions"), _splitter(actions), write, masks)

    def _blame(self, row: int, method: str, error: BaseException) -> UserError:
        what = f"gave {error}" if isinstance(error, EnvError) else f"raised {describe(error)}"
        return UserError(f"env {self._name} (copy {self._first + row}): {method}() {what}")


def _entry(values: Any, agent: Any, what: str) -> Any:
    try:
        return values[agent]
    except KeyError:
        raise EnvError(f"no {what} for agent {str(agent)!r}, which is in the game") from None


def _mask_in(observation: Any, info: Any) -> Any:
    for holder in (observation, info):
        if type(holder) is np.ndarray or (type(holder) is dict and not holder):  # the usual two
            continue
        if key := masking.key_in(holder):
            return holder[key]
    return None


def _features(leaf: Any, x: np.ndarray) -> np.ndarray:
    """[B, A, ...] values as a network takes them: choices one-hot, and bytes within 0 to 1."""
    if isinstance(leaf, Box | MultiBinary):
        return x / np.float32(max(leaf.high.max(), 1)) if x.dtype == np.uint8 else x  # type: ignore[union-attr]
    chosen = (x - leaf.start).reshape(*x.shape[:2], -1)
    sizes = enumerate(masking.choices(leaf))
    return np.concatenate([chosen[..., i, None] == np.arange(n) for i, n in sizes], -1)

"""Chooses the actions in self-play, for the learners and for their opponents."""

import copy
import itertools
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rl_engine.algorithms.agent_groups import GroupActors
from rl_engine.algorithms.league.games import LEARNER, OPPONENT, SEAT
from rl_engine.algorithms.league.matchmaking import PairingSampler
from rl_engine.algorithms.league.pool import RANDOM, PlayerPool
from rl_engine.algorithms.ppo import PPO
from rl_engine.collect.players import RandomPlayer, ScriptedPlayer, Sides
from rl_engine.envs import AgentSpaces, Step
from rl_engine.nested import Nested, apply
from rl_engine.nn.devices import ActInputs, to_device
from rl_engine.nn.fast_paths import is_unmodified
from rl_engine.runs.seeds import derive_seed, restore_generator

_Moves = tuple[Tensor, Nested, Tensor | None]
"""The indices of some rows, their actions, and their next memory."""


class SelfPlayActor:
    """Self-play's `act`. It pairs the players of each new game, and asks whoever is to move.

    Besides "actions", a call returns what `update` needs:

    - "pairings" `[B, 4]`, and "begins" `[B]`, which marks a game's first step;
    - "owners" `[B, A]`, the number of the learner that moved, or -1;
    - "moves", for each team, what PPO needs of the learners' moves, as `[B, agents, ...]`.
    """

    def __init__(
        self,
        env_spec: AgentSpaces,
        pool: PlayerPool,
        sides: Sides,
        ppos: Mapping[str, Mapping[str, PPO]],
        learners: Mapping[str, GroupActors],
        seed: int,
        device: torch.device,
    ) -> None:
        """`ppos` has each learner's PPO for each team, and `learners` has their actors."""
        self.opponents = Opponents(env_spec, pool.fixed, seed, device)
        self.pairings = np.zeros((0, 4), np.int64)
        self._pool, self._sides, self._ppos, self._learners = pool, sides, ppos, learners
        self._columns, self._device = env_spec.columns, device
        self._random = np.random.default_rng(derive_seed(seed, "pairings"))
        self._pairing_sampler: PairingSampler | None = None
        self._blanks: dict[str, dict[str, Nested]] = {}
        self._memories: dict[str, dict[str, Tensor]] = {}
        self._unmoved = np.zeros((0, 0), bool)  # the agents whose first move is still to come

    @torch.no_grad()
    def __call__(self, step: Step) -> dict[str, Any]:
        given: Any = step.starts, step.acting, step.valid, step.ended
        starts, acting, valid, ended = (x.numpy(force=True) for x in given)
        # After a reset, a game is new if all who move are starting. Others may be joining late.
        begins = ended | (~valid.any(1) & starts.any(1) & (starts | ~acting).all(1))
        if len(self.pairings) != len(begins):
            self.pairings, begins = np.zeros((len(begins), 4), np.int64), np.ones_like(begins)
            self._unmoved, self._memories, self._blanks = np.ones_like(starts), {}, {}
        self._pair(np.flatnonzero(begins))
        self._unmoved |= starts
        learning = self._sides.seats == self.pairings[:, SEAT, None]
        owners = np.where(acting & learning, self.pairings[:, LEARNER, None], -1)
        opposing = np.where(acting & ~learning, self.pairings[:, OPPONENT, None], -1)
        moves = {
            team: self._move(team, step, owners[:, columns], opposing[:, columns])
            for team, columns in self._columns.items()
        }
        self._unmoved &= ~acting
        device = step.starts.device
        actions = {t: to_device(own.pop("actions"), device) for t, own in moves.items()}
        records = {"pairings": self.pairings.copy(), "begins": begins, "owners": owners}
        return {"actions": actions, "moves": moves, **apply(torch.from_numpy, records)}

    def refresh(self) -> None:
        """Make new games use the weights, pool and results of the latest update."""
        self.opponents.keep_only(self._pool.past, self.pairings[:, OPPONENT].tolist())
        self._pairing_sampler = None

    def state_dict(self) -> dict[str, Any]:
        return {
            "opponents": self.opponents.state_dict(),
            "pairings": self.pairings.copy(),
            "random": self._random.bit_generator.state,
            "memories": apply(torch.clone, self._memories),
            "unmoved": self._unmoved.copy(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.opponents.load_state_dict(state["opponents"], next(iter(self._learners.values())))
        self.pairings, self._unmoved = np.array(state["pairings"]), np.array(state["unmoved"])
        self._random.bit_generator.state = state["random"]
        self._memories = apply(lambda x: x.to(self._device, copy=True), state["memories"])
        self._pairing_sampler, self._blanks = None, {}

    def _pair(self, rows: np.ndarray) -> None:
        if not len(rows):
            return
        pool, opponents = self._pool, self.opponents
        if self._pairing_sampler is None:
            self._pairing_sampler = PairingSampler(pool)
            for name in pool.past.keys() - opponents.keys.keys():  # the untrained policy
                opponents.freeze(name, self._learners[pool.past[name]])
        for row, (learner, name, seat) in zip(
            rows, self._pairing_sampler(len(rows), self._random), strict=True
        ):
            if name not in opponents.keys:
                opponents.freeze(name, self._learners[name])
            self.pairings[row] = learner, opponents.keys[name], seat, pool.curriculum.passed

    def _move(self, team: str, step: Step, owners: np.ndarray, keys: np.ndarray) -> dict[str, Any]:
        shape, device = owners.shape, self._device
        masks = step.action_masks.get(team) if step.action_masks else None
        observations, masks = (
            None if tree is None else to_device(_agent_rows(tree), device)
            for tree in (step.observations[team], masks)
        )
        first = torch.from_numpy(self._unmoved[:, self._columns[team]].flatten()).to(device)
        turn = ActInputs(observations, first, masks)
        if team not in self._blanks:
            self._blanks[team] = self._blank(team, turn)
        moves = apply(torch.clone, self._blanks[team])
        memory = self._memories.setdefault(team, apply(torch.clone, moves.get("states", {})))
        for kept in memory.values():
            kept.masked_fill_(first[:, None], 0.0)

        for number, ppos in enumerate(self._ppos.values()):
            if not len(rows := np.flatnonzero(owners == number)):
                continue
            index, act = torch.from_numpy(rows).to(device), ppos[team].behavior
            if memory:
                act.load_state_dict(act.state_dict() | {"states": _rows_of(memory, index)})
            _put(moves, index, act(ActInputs._make(_rows_of(x, index) for x in turn)))
            if memory:
                _put(memory, index, act.state_dict()["states"])
        rows = np.flatnonzero(keys >= 0)
        inputs = observations, masks, memory.get("actor")
        for index, actions, state in self.opponents.moves(team, rows, keys.ravel()[rows], *inputs):
            _put(moves["actions"], index, actions)
            if state is not None:
                _put(memory["actor"], index, state)
        moves |= {"starts": first} if memory else {}
        return apply(lambda x: x.unflatten(0, shape), moves)

    def _blank(self, team: str, turn: ActInputs) -> dict[str, Nested]:
        """Return zeros shaped like a decision for every row, leaving the generator as it was."""
        act = next(iter(self._ppos.values()))[team].behavior
        before = act.state_dict()
        blank = apply(torch.zeros_like, act(turn._replace(action_masks=None)))
        act.load_state_dict(before)
        return blank


class Opponents:
    """The opponents in the games under way: frozen networks, a random player and scripts.

    A game refers to its opponent by a key, whose weights never change. So neither an update nor a
    change to the pool alters an opponent in the middle of a game.
    """

    def __init__(
        self, env_spec: AgentSpaces, fixed: list[str], seed: int, device: torch.device
    ) -> None:
        self.names = dict(enumerate(fixed))
        self.keys = {name: key for key, name in self.names.items()}
        """The key that a new game gets for each opponent's name."""
        self._spec, self._fixed, self._made = env_spec, len(fixed), len(fixed)
        self._players: dict[int, GroupActors] = {}
        self._raw: tuple[AgentSpaces, Callable[[], Nested]] | None = None
        self._scripts = {name: ScriptedPlayer(name) for name in fixed if name != RANDOM}
        self._generator = torch.Generator(device).manual_seed(derive_seed(seed, "opponents"))
        self._random = np.random.default_rng(derive_seed(seed, "random player"))
        self._random_players = {
            team: RandomPlayer(env_spec.action_space[team], self._random) for team in env_spec.teams
        }

    def freeze(self, name: str, player: GroupActors) -> None:
        """Make a frozen copy of `player`, which new games against `name` will meet."""
        key, self._made = self._made, self._made + 1
        self.names[key], self.keys[name] = name, key
        self._players[key] = _frozen(player)

    def frozen(self, name: str) -> GroupActors | None:
        """Return the frozen copy that new games against `name` meet, if there is one."""
        return self._players.get(self.keys.get(name, -1))

    def show_scripts(self, env_spec: AgentSpaces, observations: Callable[[], Nested]) -> None:
        """Give scripts the env's own latest `observations()`, before any preprocessing."""
        self._raw = env_spec, observations

    def keep_only(self, pool: Collection[str], playing: Collection[int]) -> None:
        """Drop the frozen networks that are neither in the `pool` nor `playing` a game.

        That includes the copies of the learners, so that new games meet their new weights.
        """
        self.keys = {n: key for n, key in self.keys.items() if n in pool or key < self._fixed}
        for key in self._players.keys() - {*self.keys.values(), *playing}:
            del self._players[key], self.names[key]

    def moves(
        self,
        team: str,
        rows: np.ndarray,
        keys: np.ndarray,
        observations: Nested,
        masks: Nested | None,
        memory: Tensor | None,
    ) -> Iterator[_Moves]:
        """Yield the moves for `rows` of the team's tensors, each by its opponent in `keys`."""
        order = np.argsort(keys, kind="stable")
        rows, keys, device = rows[order], keys[order], self._generator.device
        first = int(np.searchsorted(keys, self._fixed))
        for key, span in _equal_runs(keys[:first]):
            index = torch.from_numpy(rows[span]).to(device)
            allowed = _rows_of(masks, index)
            if (name := self.names[key]) == RANDOM:
                actions = self._random_players[team](len(index), allowed)
            else:
                actions = self._run_script(name, team, index, observations, allowed)
            yield index, apply(lambda x: x.to(device), actions), None
        if first < len(rows):
            index = torch.from_numpy(rows[first:]).to(device)
            inputs = (_rows_of(x, index) for x in (observations, masks, memory))
            groups = [(self._players[key][team], span) for key, span in _equal_runs(keys[first:])]
            yield index, *self._decide(groups, *inputs)

    def state_dict(self) -> dict[str, Any]:
        return {
            "players": [[key, self.names[key], x.state_dict()] for key, x in self._players.items()],
            "keys": dict(self.keys),
            "made": self._made,
            "generator": self._generator.get_state(),
            "random": self._random.bit_generator.state,
        }

    def load_state_dict(self, state: Mapping[str, Any], like: GroupActors) -> None:
        self.keep_only((), ())
        for key, name, weights in state["players"]:
            self.names[key], self._players[key] = name, _frozen(like)
            self._players[key].load_state_dict(weights)
        self.keys, self._made = dict(state["keys"]), state["made"]
        restore_generator(self._generator, state["generator"])
        self._random.bit_generator.state = state["random"]

    def _decide(
        self, groups: list[tuple[Any, slice]], observations: Nested, masks: Any, memory: Any
    ) -> tuple[Nested, Tensor | None]:
        """Run each network once, on all of its rows.

        An encoder and a head that have no weights run only once, for all of the networks.
        """
        tower, head, draw = groups[0][0].tower, groups[0][0].head, self._generator
        own_heads = next(head.parameters(), None) is not None
        if not own_heads and is_unmodified(*(x for actor, _ in groups for x in actor.modules())):
            features = tower.encode(observations)
            outputs = torch.cat([actor.tower.mlp(features[span]) for actor, span in groups])
            return head.actions(head.sample(outputs[:, : head.width], masks, generator=draw)), None
        parts = [
            actor.decide(
                *(_part(x, span) for x in (observations, masks, memory)),
                deterministic=False,
                generator=draw,
            )
            for actor, span in groups
        ]
        actions = apply(lambda *x: torch.cat(x), *(actions for actions, _ in parts))
        return actions, None if memory is None else torch.cat([state for _, state in parts])

    def _run_script(
        self, name: str, team: str, rows: Tensor, observations: Nested, masks: Any
    ) -> Nested:
        spec = self._spec
        if self._raw is not None:
            spec, observations, rows = self._raw[0], _agent_rows(self._raw[1]()[team]), rows.cpu()
        space, rules = spec.observation_space[team], self._random_players[team]
        return self._scripts[name](_rows_of(observations, rows), masks, space, rules)


def _rows_of(tree: Nested | None, rows: Tensor) -> Nested | None:
    return None if tree is None else apply(lambda x: x.index_select(0, rows), tree)


def _agent_rows(tree: Nested | None) -> Nested | None:
    """Reshape `[B, agents, ...]` to `[B * agents, ...]`."""
    return None if tree is None else apply(lambda x: x.flatten(0, 1), tree)


def _frozen(player: GroupActors) -> GroupActors:
    return copy.deepcopy(player).requires_grad_(False)


def _equal_runs(keys: np.ndarray) -> Iterator[tuple[int, slice]]:
    begin = 0
    for key, same in itertools.groupby(keys.tolist()):
        yield key, slice(begin, begin := begin + len(list(same)))


def _part(tree: Nested | None, span: slice) -> Nested | None:
    return None if tree is None else apply(lambda x: x[span], tree)


def _put(whole: Nested, rows: Tensor, part: Nested) -> None:
    apply(lambda target, x: target.index_copy_(0, rows, x.to(target.dtype)), whole, part)

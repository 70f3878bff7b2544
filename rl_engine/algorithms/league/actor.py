"""Self-play's `act`: it pairs players for each new game, and asks whoever is to move."""

import copy
import itertools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from rl_engine.algorithms.league.games import LEARNER, OPPONENT, SEAT
from rl_engine.algorithms.league.matchmaking import PairingSampler
from rl_engine.algorithms.league.pool import RANDOM, PlayerPool
from rl_engine.algorithms.ppo import PPO
from rl_engine.collect.players import RandomPlayer, ScriptedPlayer, Sides
from rl_engine.envs import AgentSpaces, Step
from rl_engine.nested import Nested, apply, leaves
from rl_engine.nn.devices import ActInputs, to_device
from rl_engine.nn.fast_paths import is_unmodified
from rl_engine.runs.seeds import derive_seed, restore_generator


def rows_of(tree: Nested | None, rows: Tensor) -> Nested | None:
    return None if tree is None else apply(lambda x: x.index_select(0, rows), tree)


def merged(tree: Nested | None) -> Nested | None:
    """`[B, agents, ...]` as `[B * agents, ...]`."""
    return None if tree is None else apply(lambda x: x.flatten(0, 1), tree)


class Player(nn.Module):
    """An agent's memory moves on only at its own turns, so it need not be shown the others'."""

    def __init__(self, env_spec: AgentSpaces, actors: Sequence[Any]) -> None:
        super().__init__()
        self.columns = dict(env_spec.columns)
        self.actors = nn.ModuleList(actors)

    def __getitem__(self, team: str) -> Any:
        return self.actors[list(self.columns).index(team)]

    def initial_state(self, rows: int) -> Tensor | None:
        """Zeros `[rows, A, S]`, or None if there is no memory."""
        agents = max(columns.stop for columns in self.columns.values())
        state = self[next(iter(self.columns))].initial_state(rows * agents)
        return None if state is None else state.unflatten(0, (rows, agents))

    def decide(
        self,
        observations: Mapping[str, Nested],
        masks: Mapping[str, Nested] | None = None,
        state: Tensor | None = None,
        *,
        acting: Tensor | None = None,
        deterministic: bool,
        generator: torch.Generator | None = None,
    ) -> tuple[dict[str, Nested], Tensor | None]:
        """`{team: [B, agents, ...]}` actions for every agent, and the next state."""
        actions, states = {}, []
        for team, columns in self.columns.items():
            shape = leaves(observations[team])[0].shape[:2]
            chosen, after = self[team].decide(
                merged(observations[team]),
                merged(masks.get(team)) if masks else None,
                None if state is None else merged(state[:, columns]),
                deterministic=deterministic,
                generator=generator,
            )
            actions[team] = apply(lambda x: x.unflatten(0, shape), chosen)  # noqa: B023 (at once)
            states += [] if after is None else [after.unflatten(0, shape)]
        if not states:
            return actions, None
        following = torch.cat(states, 1)
        if acting is not None:
            following = following.where(acting[..., None], 0.0 if state is None else state)
        return actions, following


Answer = tuple[Tensor, Nested, Tensor | None]
"""Some rows, their actions, and their next memory."""


class Opponents:
    """A game knows its opponent by a key, whose weights never change. So neither an update nor the
    pool's turnover alters an opponent in the middle of a game."""

    def __init__(
        self, env_spec: AgentSpaces, fixed: list[str], seed: int, device: torch.device
    ) -> None:
        self.names = dict(enumerate(fixed))
        self.keys = {name: key for key, name in self.names.items()}
        """Whom a new game meets under each name."""
        self._spec, self._fixed, self._made = env_spec, len(fixed), len(fixed)
        self._players: dict[int, Player] = {}
        self._raw: tuple[AgentSpaces, Callable[[], Nested]] | None = None
        self._scripts = {name: ScriptedPlayer(name) for name in fixed if name != RANDOM}
        self._generator = torch.Generator(device).manual_seed(derive_seed(seed, "opponents"))
        self._random = np.random.default_rng(derive_seed(seed, "random player"))
        self._random_players = {
            team: RandomPlayer(env_spec.action_space[team], self._random) for team in env_spec.teams
        }

    def freeze(self, name: str, player: Player) -> None:
        key, self._made = self._made, self._made + 1
        self.names[key], self.keys[name] = name, key
        self._players[key] = _frozen(player)

    def frozen(self, name: str) -> Player | None:
        return self._players.get(self.keys.get(name, -1))

    def show_scripts(self, env_spec: AgentSpaces, observations: Callable[[], Nested]) -> None:
        """Give scripts the env's own latest `observations()`, not those that networks get."""
        self._raw = env_spec, observations

    def keep_only(self, pool: Collection[str], playing: Collection[int]) -> None:
        """The learners' copies go too, so their next games meet their new weights."""
        self.keys = {n: key for n, key in self.keys.items() if n in pool or key < self._fixed}
        for key in self._players.keys() - {*self.keys.values(), *playing}:
            del self._players[key], self.names[key]

    def answer(
        self,
        team: str,
        rows: np.ndarray,
        keys: np.ndarray,
        observations: Nested,
        masks: Nested | None,
        memory: Tensor | None,
    ) -> Iterator[Answer]:
        """The moves of `rows` of the team's tensors, each by the opponent in `keys`."""
        order = np.argsort(keys, kind="stable")
        rows, keys, device = rows[order], keys[order], self._generator.device
        first = int(np.searchsorted(keys, self._fixed))
        for key, span in _runs(keys[:first]):
            index = torch.from_numpy(rows[span]).to(device)
            allowed = rows_of(masks, index)
            if (name := self.names[key]) == RANDOM:
                actions = self._random_players[team](len(index), allowed)
            else:
                actions = self._ask(name, team, index, observations, allowed)
            yield index, apply(lambda x: x.to(device), actions), None
        if first < len(rows):
            index = torch.from_numpy(rows[first:]).to(device)
            inputs = (rows_of(x, index) for x in (observations, masks, memory))
            groups = [(self._players[key][team], span) for key, span in _runs(keys[first:])]
            yield index, *self._decide(groups, *inputs)

    def state_dict(self) -> dict[str, Any]:
        return {
            "players": [[key, self.names[key], x.state_dict()] for key, x in self._players.items()],
            "keys": dict(self.keys),
            "made": self._made,
            "generator": self._generator.get_state(),
            "random": self._random.bit_generator.state,
        }

    def load_state_dict(self, state: Mapping[str, Any], like: Player) -> None:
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
        """One forward pass for each network, on all of its rows. What has no weights, as an
        encoder or a head often has none, runs once for all of them."""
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

    def _ask(self, name: str, team: str, rows: Tensor, observations: Nested, masks: Any) -> Nested:
        spec = self._spec
        if self._raw is not None:
            spec, observations, rows = self._raw[0], merged(self._raw[1]()[team]), rows.cpu()
        space, rules = spec.observation_space[team], self._random_players[team]
        return self._scripts[name](rows_of(observations, rows), masks, space, rules)


def _frozen(player: Player) -> Player:
    return copy.deepcopy(player).requires_grad_(False)


def _runs(keys: np.ndarray) -> Iterator[tuple[int, slice]]:
    begin = 0
    for key, same in itertools.groupby(keys.tolist()):
        yield key, slice(begin, begin := begin + len(list(same)))


def _part(tree: Nested | None, span: slice) -> Nested | None:
    return None if tree is None else apply(lambda x: x[span], tree)


class Contestant(NamedTuple):
    """A learner: the PPO of each team, and their actors."""

    ppos: dict[str, PPO]
    player: Player


class SelfPlayActor:
    """Besides "actions", a call gives what `update` needs:

    - "pairings" `[B, 4]`, and "begins" `[B]`, which marks a game's first step;
    - "owners" `[B, A]`, the number of the learner that moved, or -1;
    - "moves", each team's `[B, agents, ...]` of what PPO keeps of such a move.
    """

    def __init__(
        self,
        env_spec: AgentSpaces,
        roster: PlayerPool,
        sides: Sides,
        learners: Mapping[str, Contestant],
        seed: int,
        device: torch.device,
    ) -> None:
        self.opponents = Opponents(env_spec, roster.fixed, seed, device)
        self.pairings = np.zeros((0, 4), np.int64)
        self._roster, self._sides, self._learners = roster, sides, learners
        self._columns, self._device = env_spec.columns, device
        self._random = np.random.default_rng(derive_seed(seed, "pairings"))
        self._draw: PairingSampler | None = None
        self._blanks: dict[str, dict[str, Nested]] = {}
        self._memories: dict[str, dict[str, Tensor]] = {}
        self._unmoved = np.zeros((0, 0), bool)  # the agents whose first move is still to come

    @torch.no_grad()
    def __call__(self, step: Step) -> dict[str, Any]:
        given: Any = step.starts, step.acting, step.valid, step.ended
        starts, acting, valid, ended = (x.numpy(force=True) for x in given)
        # After a reset, a game is new if it is so to all who move. Others may be late joiners.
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
        noted = {"pairings": self.pairings.copy(), "begins": begins, "owners": owners}
        return {"actions": actions, "moves": moves, **apply(torch.from_numpy, noted)}

    def refresh(self) -> None:
        """After an update, new games go by the new weights, pool and results."""
        self.opponents.keep_only(self._roster.pool, self.pairings[:, OPPONENT].tolist())
        self._draw = None

    def state_dict(self) -> dict[str, Any]:
        return {
            "opponents": self.opponents.state_dict(),
            "pairings": self.pairings.copy(),
            "random": self._random.bit_generator.state,
            "memories": apply(torch.clone, self._memories),
            "unmoved": self._unmoved.copy(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.opponents.load_state_dict(
            state["opponents"], next(iter(self._learners.values())).player
        )
        self.pairings, self._unmoved = np.array(state["pairings"]), np.array(state["unmoved"])
        self._random.bit_generator.state = state["random"]
        self._memories = apply(lambda x: x.to(self._device, copy=True), state["memories"])
        self._draw, self._blanks = None, {}

    def _pair(self, rows: np.ndarray) -> None:
        if not len(rows):
            return
        roster, opponents = self._roster, self.opponents
        if self._draw is None:
            self._draw = PairingSampler(roster)
            for name in roster.pool.keys() - opponents.keys.keys():  # the untrained policy
                opponents.freeze(name, self._learners[roster.pool[name]].player)
        for row, (learner, name, seat) in zip(
            rows, self._draw(len(rows), self._random), strict=True
        ):
            if name not in opponents.keys:
                opponents.freeze(name, self._learners[name].player)
            self.pairings[row] = learner, opponents.keys[name], seat, roster.curriculum.passed

    def _move(self, team: str, step: Step, owners: np.ndarray, keys: np.ndarray) -> dict[str, Any]:
        shape, device = owners.shape, self._device
        masks = step.action_masks.get(team) if step.action_masks else None
        observations, masks = (
            None if tree is None else to_device(merged(tree), device)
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

        for number, learner in enumerate(self._learners.values()):
            if not len(rows := np.flatnonzero(owners == number)):
                continue
            index, act = torch.from_numpy(rows).to(device), learner.ppos[team].act
            if memory:
                act.load_state_dict(act.state_dict() | {"states": rows_of(memory, index)})
            _put(moves, index, act(ActInputs._make(rows_of(x, index) for x in turn)))
            if memory:
                _put(memory, index, act.state_dict()["states"])
        rows = np.flatnonzero(keys >= 0)
        inputs = observations, masks, memory.get("actor")
        for index, actions, state in self.opponents.answer(team, rows, keys.ravel()[rows], *inputs):
            _put(moves["actions"], index, actions)
            if state is not None:
                _put(memory["actor"], index, state)
        moves |= {"starts": first} if memory else {}
        return apply(lambda x: x.unflatten(0, shape), moves)

    def _blank(self, team: str, turn: ActInputs) -> dict[str, Nested]:
        """Zeros in the form of a decision for every row. Finding that form draws nothing."""
        act = next(iter(self._learners.values())).ppos[team].act
        before = act.state_dict()
        blank = apply(torch.zeros_like, act(turn._replace(action_masks=None)))
        act.load_state_dict(before)
        return blank


def _put(whole: Nested, rows: Tensor, part: Nested) -> None:
    apply(lambda target, x: target.index_copy_(0, rows, x.to(target.dtype)), whole, part)

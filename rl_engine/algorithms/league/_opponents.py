"""The opponents of the games under way: frozen networks, a random player and scripts."""

import copy
import itertools
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rl_engine._nested import Nested, apply
from rl_engine.algorithms.league._actors import Player, merged, rows_of
from rl_engine.algorithms.league._roster import RANDOM
from rl_engine.collect.players import RandomPlayer, ScriptedPlayer
from rl_engine.envs import AgentSpaces
from rl_engine.nn._fast_paths import is_unmodified
from rl_engine.runs.seeds import derive_seed, restore_generator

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

"""Self-play's `act`: it pairs players for each new game, and asks whoever is to move."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rl_engine._nested import Nested, apply
from rl_engine.algorithms.league._actors import Player, merged, rows_of
from rl_engine.algorithms.league._games import LEARNER, OPPONENT, SEAT, Draw
from rl_engine.algorithms.league._opponents import Opponents
from rl_engine.algorithms.league._roster import Roster
from rl_engine.algorithms.ppo import PPO
from rl_engine.collect.players import Sides
from rl_engine.envs import AgentSpaces, Step
from rl_engine.nn.devices import ActInputs, to_device
from rl_engine.runs.seeds import derive_seed


class Contestant(NamedTuple):
    """A learner: the PPO of each team, and their actors."""

    ppos: dict[str, PPO]
    player: Player


class Referee:
    """Besides "actions", a call gives what `update` needs:

    - "pairings" `[B, 4]`, and "begins" `[B]`, which marks a game's first step;
    - "owners" `[B, A]`, the number of the learner that moved, or -1;
    - "moves", each team's `[B, agents, ...]` of what PPO keeps of such a move.
    """

    def __init__(
        self,
        env_spec: AgentSpaces,
        roster: Roster,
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
        self._draw: Draw | None = None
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
            self._draw = Draw(roster)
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

"""Self-play with PPO: against a pool, by prioritised fictitious self-play, or in a league."""

import dataclasses
from typing import Any, ClassVar

import numpy as np
import torch

from rl_engine.algorithms.agent_groups import GroupActors, agent_groups, team_spaces
from rl_engine.algorithms.algorithm import Algorithm, Batch
from rl_engine.algorithms.league.actor import SelfPlayActor
from rl_engine.algorithms.league.games import (
    LEARNER,
    PASSED,
    VOID,
    GameScorer,
    Moves,
    Timeline,
    drop_moves,
)
from rl_engine.algorithms.league.loop import SelfPlayLoop
from rl_engine.algorithms.league.pool import MAIN, RANDOM, LeagueConfig, PlayerPool
from rl_engine.algorithms.ppo import PPO, PPOConfig
from rl_engine.collect.players import Sides
from rl_engine.envs import AgentSpaces
from rl_engine.envs.episode_stats import WINDOW
from rl_engine.errors import UserError
from rl_engine.nested import Nested, apply
from rl_engine.nn.user_module import ModuleSource
from rl_engine.runs.seeds import derive_seed

_RECENT_GAMES = 100


@dataclasses.dataclass(frozen=True, kw_only=True)
class SelfPlayConfig(LeagueConfig, PPOConfig):
    """The settings of the matchmaking, and of each learner's PPO."""

    entropy_coef: float = 0.01
    """The weight of the entropy bonus."""
    epochs: int = 4
    """Passes over each rollout."""


class SelfPlay(Algorithm):
    """Trains PPO for a two-sided game, against past policies or in a league.

    Each game has a learner on one side and a frozen opponent on the other. `env_spec` is a
    multi-agent env's `spaces`, and `actor` is the first main agent. Every learner's schedule runs
    over `horizon` env steps.
    """

    Config = SelfPlayConfig
    loop = SelfPlayLoop
    multi_agent = True
    uses_global_state = False
    config: SelfPlayConfig
    not_saved = ("spaces", "actor", "_learners")  # The PPOs save the actors' weights.
    _stored: ClassVar = {
        "learners": "_ppos",
        "roster": "_pool",
        "scores": "_scorer",
        "act": "behavior",
        "random": "_random",
        "waiting": "_waiting",
        "recent": "_recent",
        "env_steps": "_env_steps",
    }

    def __init__(
        self,
        env_spec: AgentSpaces,
        config: SelfPlayConfig | None = None,
        *,
        horizon: int | None = None,
        seed: int = 0,
        device: torch.device | str = "cpu",
        module: ModuleSource | None = None,
    ) -> None:
        self.spaces = env_spec
        super().__init__(
            *team_spaces(env_spec), config, horizon=horizon, seed=seed, device=device, module=module
        )

    def build(self) -> None:
        c, spaces = self.config, self.spaces
        sides = Sides(spaces.teams, c.side, c.draw_margin)
        self._pool, self._scorer = PlayerPool(c), GameScorer(sides)
        self._ppos = {name: self._make_ppos(name) for name in self._pool.learners}
        teams = agent_groups(spaces, shared=True)
        self._learners = {
            name: GroupActors(teams, [ppo.actor for ppo in ppos.values()])
            for name, ppos in self._ppos.items()
        }
        self.actor = self._learners[MAIN]
        self.behavior = SelfPlayActor(
            spaces, self._pool, sides, self._ppos, self._learners, self.seed, self.device
        )
        self._random = np.random.default_rng(derive_seed(self.seed, "resets"))
        self._waiting: dict[str, Any] = {}  # each team's open moves
        self._recent: list[tuple[float, float]] = []  # the first main agent's scores and returns
        self._env_steps = 0

    @classmethod
    def blank_actor(
        cls, env_spec: AgentSpaces, config: SelfPlayConfig | None = None, **options: Any
    ) -> Any:
        """Return an untrained actor, without making exploiters or loading the stages' scripts."""
        alone = dataclasses.replace(config or cls.Config(), scheme="pfsp", stages="[]")
        return super().blank_actor(env_spec, alone, **options)

    @property
    def env_kwargs(self) -> dict[str, Any]:
        """The current stage's keyword arguments for the env, which override the env's own."""
        return self._pool.curriculum.stage.kwargs

    def update(self, batch: Batch) -> dict[str, float]:
        """Learn from a `Collector`'s batch, then update the results, the stage and the pool."""
        if missing := [key for key in ("pairings", "ended") if key not in batch]:
            raise UserError(f"the batch lacks {missing[0]}; collect it with this algorithm's act")
        metrics = self._learn(batch)
        self._env_steps += batch["ended"].numel()
        returns = self._record(batch)
        self._pool.advance()
        self._take_snapshots()
        self.behavior.refresh()
        return metrics | self._report(returns)

    def _standings(self) -> dict[str, Any]:
        """Return every player's rating and results, as JSON values."""
        return {"env_steps": self._env_steps, **self._pool.standings()}

    def _players(self) -> dict[str, GroupActors]:
        """Return the networks of the pool and of the learners by name, each laid out as `actor`."""
        frozen, learners = self.behavior.opponents.frozen, self._learners
        past = {name: frozen(name) or learners[parent] for name, parent in self._pool.past.items()}
        return past | learners

    def _make_ppos(self, learner: str) -> dict[str, PPO]:
        """Make an untrained PPO for each team, so that the learner can take either side."""
        ppos = {}
        for team, agents in self.spaces.teams.items():
            try:
                ppos[team] = PPO(
                    self.spaces.observation_space[team],
                    self.spaces.action_space[team],
                    self.config,
                    horizon=self.horizon,
                    seed=derive_seed(self.seed, learner, team, self._pool.learners[learner].resets),
                    device=self.device,
                    module=self.module,
                )
            except UserError as error:
                raise UserError(f"agent {agents[0]!r}: {error}") from error
        return ppos

    def _learn(self, batch: Batch) -> dict[str, float]:
        """Update every learner, and return the first main agent's metrics as means over teams."""
        c, reports = self.config, []
        for team in self.spaces.teams:
            moves = self._moves_of(team, batch)
            self._waiting[team] = moves.waiting
            for number, (name, ppos) in enumerate(self._ppos.items()):
                if own := moves.batch(number, c.minibatch_size, c.sequence_length):
                    # A PPO counts its own moves, but the schedule runs over the envs' steps.
                    ppos[team].config, ppos[team]._env_steps = c, self._env_steps
                    report = ppos[team].update(own)
                    if name == MAIN:
                        reports.append(report)
        names = dict.fromkeys(name for report in reports for name in report)
        return {name: float(np.mean([r[name] for r in reports if name in r])) for name in names}

    def _moves_of(self, team: str, batch: Batch) -> Moves:
        columns = self.spaces.columns[team]
        steps, rows, _ = shape = batch["owners"][..., columns].shape
        begins = batch["begins"][..., None].expand(shape)
        of_team = [batch[key][..., columns] for key in ("owners", "rewards", "terminated")]
        cut = batch["truncated"][..., columns] | batch["ended"][..., None]
        line = (x.numpy(force=True).reshape(steps, -1) for x in (*of_team, cut, begins))
        kept = {**batch["moves"][team], **{k: batch[k][team] for k in ("observations", "actions")}}
        if team in batch.get("action_masks", {}):
            kept["action_masks"] = batch["action_masks"][team]

        def by_agent(tree: Nested) -> Nested:
            return apply(lambda x: x.flatten(1, 2).to(self.device), tree)

        finals = by_agent(batch["next_observations"][team])
        waiting = self._waiting.get(team)
        if waiting and len(waiting["owners"]) != rows * shape[2]:  # another number of envs
            waiting = None
        timeline, turns = Timeline(*line), self.spaces.turn_based
        return Moves(timeline, by_agent(kept), finals, waiting, turn_based=turns)

    def _record(self, batch: Batch) -> list[float]:
        """Record the games that ended, and return the first main agent's returns in them.

        Earlier games are added to make up at least `WINDOW` returns.
        """
        earlier = len(self._recent)
        rewards = "raw_rewards" if "raw_rewards" in batch else "rewards"
        keys = rewards, "valid", "begins", "ended", "pairings"
        learners, opponents = list(self._learners), self.behavior.opponents.names
        for game in self._scorer.results(*(batch[key].numpy(force=True) for key in keys)):
            learner, opponent, _, passed = game.pairing
            if passed != VOID:
                self._pool.record(learners[learner], opponents[opponent], game.score, passed)
            if learners[learner] == MAIN:
                self._recent.append((game.score, game.episode_return))
        latest = self._recent[-max(len(self._recent) - earlier, WINDOW) :]
        del self._recent[:-_RECENT_GAMES]
        return [episode_return for _, episode_return in latest]

    def _take_snapshots(self) -> None:
        for name, parent, reset in self._pool.take_snapshots(self._env_steps, self._random):
            self.behavior.opponents.freeze(name, self._learners[parent])
            if reset:
                number, pairings = list(self._learners).index(parent), self.behavior.pairings
                # In place, since a trained PPO is in a reference cycle and would be freed late.
                for team, fresh in self._make_ppos(parent).items():
                    self._ppos[parent][team].load_state_dict(fresh.state_dict())
                pairings[pairings[:, LEARNER] == number, PASSED] = VOID
                self._waiting = {t: drop_moves(x, number) for t, x in self._waiting.items()}

    def _report(self, returns: list[float]) -> dict[str, float]:
        pool, ratings = self._pool, self._pool.ratings()
        metrics = {"rating": ratings[MAIN], "pool_size": len(pool.past), "games": len(returns)}
        if self._recent:
            scores = [score for score, _ in self._recent]
            # The collector's return is a mean over both sides, which is 0 in a zero-sum game.
            metrics["episode_return"] = float(np.mean(returns))
            metrics["win_rate"] = float(np.mean(scores))
            metrics["draw_rate"] = scores.count(0.5) / len(scores)
        rates = {
            name: pool.table.win_rate(MAIN, name)
            for name in ratings
            if any(pool.table.results(MAIN, name))
        }
        past = [rate for name, rate in rates.items() if name in pool.past]
        metrics["win_rate/pool_min"] = min(past, default=None)
        for name in (RANDOM, *list(self._learners)[1:]):
            metrics[f"win_rate/{name}"] = rates.get(name)
        metrics |= {f"rating/{name}": ratings[name] for name in list(self._learners)[1:]}
        if pool.curriculum.stages:
            metrics["stage"] = pool.curriculum.passed + 1
            metrics["stage_win_rate"] = pool.curriculum.win_rate
        return {name: value for name, value in metrics.items() if value is not None}

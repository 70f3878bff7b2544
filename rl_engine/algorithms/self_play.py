"""PPO against its own past: a pool, prioritised fictitious self-play, or a league."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from rl_engine.algorithms.league import games
from rl_engine.algorithms.league.actor import Contestant, Player, SelfPlayActor
from rl_engine.algorithms.league.games import LEARNER, PASSED, VOID, Scores
from rl_engine.algorithms.league.pool import MAIN, RANDOM, LeagueConfig, PlayerPool
from rl_engine.algorithms.ppo import PPO, PPOConfig
from rl_engine.algorithms.rollouts import Batch
from rl_engine.collect.players import Sides
from rl_engine.envs import AgentSpaces
from rl_engine.envs.episode_stats import WINDOW
from rl_engine.errors import UserError
from rl_engine.nested import Nested, apply
from rl_engine.nn.user_module import ModuleSource
from rl_engine.runs.seeds import derive_seed

_RECENT_GAMES = 100


@dataclass(frozen=True, kw_only=True)
class SelfPlayConfig(LeagueConfig, PPOConfig):
    """Who plays whom, and the settings of each learner's PPO."""

    entropy_coef: float = 0.01
    """The weight of the entropy bonus."""
    epochs: int = 4
    """Passes over each rollout."""


class SelfPlay:
    """Each game has one learner on one side, and a frozen opponent on the other.

    `env_spec` is a multi-agent env's `spaces`. `actor` is the first main agent. `horizon` is the
    number of env steps over which every learner's schedule runs.
    """

    uses_global_state = False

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
        self.config = config = SelfPlayConfig() if config is None else config
        if not isinstance(config, SelfPlayConfig):
            raise UserError(f"config must be a SelfPlayConfig; got {config!r}")
        self.device = torch.device(device)
        self._spec, self._horizon, self._seed, self._module = env_spec, horizon, seed, module
        sides = Sides(env_spec.teams, config.side, config.draw_margin)
        self._roster, self._scores = PlayerPool(config), Scores(sides)
        self._learners = {name: self._make_learner(name) for name in self._roster.learners}
        self.actor = self._learners[MAIN].player
        self.act = SelfPlayActor(env_spec, self._roster, sides, self._learners, seed, self.device)
        """For a `Collector`: an env's `Step` to its actions, and what `update` needs with them."""
        self._random = np.random.default_rng(derive_seed(seed, "resets"))
        self._waiting: dict[str, Any] = {}  # each team's open moves
        self._recent: list[tuple[float, float]] = []  # the first main agent's scores and returns
        self._env_steps = 0

    @staticmethod
    def blank_actor(
        env_spec: AgentSpaces, config: SelfPlayConfig, module: ModuleSource | None = None
    ) -> Player:
        """A network that `actor.state_dict()` can be loaded into."""
        seen, actions = env_spec.observation_space, env_spec.action_space
        actors = [
            PPO.blank_actor(seen[team], actions[team], config, module) for team in env_spec.teams
        ]
        return Player(env_spec, actors)

    @property
    def env_kwargs(self) -> dict[str, Any]:
        """What the present stage asks of the env, over its own keywords."""
        return self._roster.curriculum.stage.kwargs

    def _standings(self) -> dict[str, Any]:
        """Every player's rating and results, as JSON values."""
        return {"env_steps": self._env_steps, **self._roster.standings()}

    def _players(self) -> dict[str, Player]:
        """The networks of the pool and of the learners, by name. Each is laid out as `actor`."""
        learners = {name: learner.player for name, learner in self._learners.items()}
        past = {
            n: self.act.opponents.frozen(n) or learners[x] for n, x in self._roster.pool.items()
        }
        return past | learners

    def update(self, batch: Batch) -> dict[str, float]:
        """Learns from a `Collector`'s batch, then brings the table, stage and pool up to date."""
        if missing := [key for key in ("pairings", "ended") if key not in batch]:
            raise UserError(f"the batch lacks {missing[0]}; collect it with this algorithm's act")
        metrics = self._learn(batch)
        self._env_steps += batch["ended"].numel()
        returns = self._record(batch)
        self._roster.advance()
        self._take_snapshots()
        self.act.refresh()
        return metrics | self._report(returns)

    def state_dict(self) -> dict[str, Any]:
        return {
            "learners": {
                name: {team: ppo.state_dict() for team, ppo in learner.ppos.items()}
                for name, learner in self._learners.items()
            },
            "roster": self._roster.state_dict(),
            "scores": self._scores.state_dict(),
            "act": self.act.state_dict(),
            "random": self._random.bit_generator.state,
            "waiting": dict(self._waiting),
            "recent": list(self._recent),
            "env_steps": self._env_steps,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for name, learner in self._learners.items():
            for team, ppo in learner.ppos.items():
                ppo.load_state_dict(state["learners"][name][team])
        self._roster.load_state_dict(state["roster"])
        self._scores.load_state_dict(state["scores"])
        self.act.load_state_dict(state["act"])
        self._random.bit_generator.state = state["random"]
        self._waiting, self._recent = dict(state["waiting"]), list(state["recent"])
        self._env_steps = state["env_steps"]

    def _make_learner(self, name: str) -> Contestant:
        spec, ppos = self._spec, {}
        for team, agents in spec.teams.items():
            seed = derive_seed(self._seed, name, team, self._roster.learners[name].resets)
            spaces = spec.observation_space[team], spec.action_space[team]
            where: Any = {"device": self.device, "module": self._module}
            try:
                ppos[team] = PPO(*spaces, self.config, horizon=self._horizon, seed=seed, **where)
            except UserError as error:
                raise UserError(f"agent {agents[0]!r}: {error}") from error
        return Contestant(ppos, Player(spec, [ppo.actor for ppo in ppos.values()]))

    def _learn(self, batch: Batch) -> dict[str, float]:
        """The metrics are the first main agent's, and with several teams their means."""
        c, reports = self.config, []
        for team in self._spec.teams:
            moves = self._moves_of(team, batch)
            self._waiting[team] = moves.waiting
            for number, (name, learner) in enumerate(self._learners.items()):
                if own := moves.batch(number, c.minibatch_size, c.sequence_length):
                    # Its own count is of its moves, and the schedule runs over the envs' steps.
                    learner.ppos[team]._env_steps = self._env_steps
                    report = learner.ppos[team].update(own)
                    reports += [report] * (name == MAIN)
        names = dict.fromkeys(name for report in reports for name in report)
        return {name: float(np.mean([r[name] for r in reports if name in r])) for name in names}

    def _moves_of(self, team: str, batch: Batch) -> games.Moves:
        columns = self.actor.columns[team]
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
        timeline, turns = games.Timeline(*line), self._spec.turn_based
        return games.Moves(timeline, by_agent(kept), finals, waiting, turn_based=turns)

    def _record(self, batch: Batch) -> list[float]:
        """Returns the first main agent's return in each of its new games, and at least 20."""
        earlier = len(self._recent)
        rewards = "raw_rewards" if "raw_rewards" in batch else "rewards"
        keys = rewards, "valid", "begins", "ended", "pairings"
        learners, opponents = list(self._learners), self.act.opponents.names
        for game in self._scores.results(*(batch[key].numpy(force=True) for key in keys)):
            learner, opponent, _, passed = game.pairing
            if passed != VOID:
                self._roster.record(learners[learner], opponents[opponent], game.score, passed)
            if learners[learner] == MAIN:
                self._recent.append((game.score, game.episode_return))
        latest = self._recent[-max(len(self._recent) - earlier, WINDOW) :]
        del self._recent[:-_RECENT_GAMES]
        return [episode_return for _, episode_return in latest]

    def _take_snapshots(self) -> None:
        for name, parent, reset in self._roster.take_snapshots(self._env_steps, self._random):
            self.act.opponents.freeze(name, self._learners[parent].player)
            if reset:
                number, pairings = list(self._learners).index(parent), self.act.pairings
                # In place: one that has trained is a cycle, whose memory would be freed only late.
                for team, fresh in self._make_learner(parent).ppos.items():
                    self._learners[parent].ppos[team].load_state_dict(fresh.state_dict())
                pairings[pairings[:, LEARNER] == number, PASSED] = VOID
                self._waiting = {t: games.without(x, number) for t, x in self._waiting.items()}

    def _report(self, returns: list[float]) -> dict[str, float]:
        roster, ratings = self._roster, self._roster.ratings()
        metrics = {"rating": ratings[MAIN], "pool_size": len(roster.pool), "games": len(returns)}
        if self._recent:
            scores = [score for score, _ in self._recent]
            # The collector's own is a mean over both sides, and so 0 in a zero-sum game.
            metrics["episode_return"] = float(np.mean(returns))
            metrics["win_rate"] = float(np.mean(scores))
            metrics["draw_rate"] = scores.count(0.5) / len(scores)
        rates = {
            name: roster.table.win_rate(MAIN, name)
            for name in ratings
            if any(roster.table.results(MAIN, name))
        }
        past = [rate for name, rate in rates.items() if name in roster.pool]
        metrics["win_rate/pool_min"] = min(past, default=None)
        for name in (RANDOM, *list(self._learners)[1:]):
            metrics[f"win_rate/{name}"] = rates.get(name)
        metrics |= {f"rating/{name}": ratings[name] for name in list(self._learners)[1:]}
        if roster.curriculum.stages:
            metrics["stage"] = roster.curriculum.passed + 1
            metrics["stage_win_rate"] = roster.curriculum.win_rate
        return {name: value for name, value in metrics.items() if value is not None}

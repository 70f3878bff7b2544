"""Q-learning of a team's value that is mixed from its agents' own: all but the mix itself."""

import abc
import copy
import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import torch
from torch import Tensor

from rl_engine import nn
from rl_engine.algorithms import cooperative
from rl_engine.algorithms._off_policy import _GPU_CHECK_EVERY, _seeded
from rl_engine.algorithms._team_explorer import TeamExplorer
from rl_engine.algorithms.cooperative_config import MixingConfig
from rl_engine.algorithms.team_losses import greedy_values, lambda_targets, sequence_loss
from rl_engine.errors import UserError
from rl_engine.nested import Nested, apply
from rl_engine.nn.agent_values import AgentValues
from rl_engine.nn.devices import batch_on
from rl_engine.nn.user_module import ModuleSource
from rl_engine.runs.seeds import derive_seed

if TYPE_CHECKING:
    from rl_engine.envs import AgentSpaces

Config = TypeVar("Config", bound=MixingConfig)
Sample = Mapping[str, Nested]
"""`[burn_in + sequence_length, N, ...]`, as `TeamReplay.sample_sequences` gives it."""

_NEEDED = ("observations", "next_observations", "choices", "states", "rewards", "valid")
_WORST_SHARE = 0.9  # of a sequence's priority, as in R2D2; the rest is its mean error


class Decomposition(abc.ABC, Generic[Config]):
    """`horizon` is the number of env steps over which the schedules run."""

    _config_type: type[Config]

    def __init__(
        self,
        spaces: "AgentSpaces",
        config: Config | None = None,
        *,
        horizon: int | None = None,
        seed: int = 0,
        device: torch.device | str = "cpu",
        module: ModuleSource | None = None,
    ) -> None:
        self.config = config = cooperative.checked(config, self._config_type)
        self.device = torch.device(device)
        with _seeded(derive_seed(seed, "weights")):
            self.actor = self._make_actor(spaces, config, module)
            self.mixer = self._make_mixer(spaces)
        self._trained = torch.nn.ModuleDict({"actor": self.actor, "mixer": self.mixer})
        self._trained.to(self.device).float().eval()
        self._target: Any = copy.deepcopy(self._trained).requires_grad_(False)
        self._optimizer, self._schedule = cooperative.optimizer_of(self._trained, config, horizon)
        generator = torch.Generator(self.device).manual_seed(derive_seed(seed, "exploration"))
        self.act = TeamExplorer(self.actor, config, horizon, generator)
        """For a `Collector`: an env's `Step` to its actions, and what replay keeps with them."""
        self.errors = torch.zeros(0)
        """`[N]`: the size of each sequence's TD errors in the last update, for its priority."""
        self._updates = 0

    @classmethod
    def _blank_actor(
        cls, spaces: "AgentSpaces", config: Config, module: ModuleSource | None = None
    ) -> AgentValues:
        """A network that `actor.state_dict()` can be loaded into."""
        with _seeded(0):
            return cls._make_actor(spaces, config, module).float().eval()

    def update(self, batch: Sample) -> dict[str, Any]:
        """One gradient step. On a GPU the metrics are tensors."""
        c, batch = self.config, batch_on(self.device, batch)
        with torch.enable_grad():
            values, targets = self._values_and_targets(batch)
            valid = batch["valid"][c.burn_in :]
            weights = batch.get("weights")
            loss = sequence_loss(values, targets, valid, huber=c.huber, weights=weights)
        lr = self._schedule(self.act.steps + 1)
        norm = self._optimizer.minimize(loss, lr=lr)
        self._updates += 1
        if self._updates % c._target_period == 0:
            nn.soft_update(self._target, self._trained, c.tau)

        values, counts = values.detach().where(valid, 0.0), valid.sum(0)
        errors = (values - targets).abs()
        self.errors = torch.lerp(errors.sum(0) / counts.clamp(min=1), errors.amax(0), _WORST_SHARE)
        value = values.sum() / counts.sum().clamp(min=1)
        metrics: dict[str, Any] = {"loss": loss.detach(), "q_value": value, "grad_norm": norm}
        metrics["lr"] = lr
        if self.device.type == "cpu" or self._updates % _GPU_CHECK_EVERY == 0:
            metrics = {name: float(x) for name, x in metrics.items()}
            if not math.isfinite(sum(metrics.values())):
                given = {key: batch[key] for key in _NEEDED}
                raise cooperative.diverged(given, f"in update {self._updates}")
        return metrics

    def _values_and_targets(self, sample: Sample) -> tuple[Tensor, Tensor]:
        """The team's values of what it did and their targets, `[L, N]` each, after the burn-in."""
        c = self.config
        if missing := [key for key in _NEEDED if key not in sample]:
            raise UserError(f"the batch lacks {', '.join(missing)}")
        if len(sample["valid"]) <= c.burn_in:
            raise UserError(f"the sequences must be longer than burn_in ({c.burn_in})")
        steps = {key: x for key, x in sample.items() if key not in ("weights", "indices")}
        memories = [sample["states"][0, ..., :-1]] * 2
        if c.burn_in:
            early = apply(lambda x: x[: c.burn_in], steps)
            steps = apply(lambda x: x[c.burn_in :], steps)
            with torch.no_grad():
                actors = self.actor, self._target["actor"]
                memories = [_unroll(actor, early, memories[0])[1][-1] for actor in actors]

        values, after = _unroll(self.actor, steps, memories[0])
        taken = values.gather(3, steps["choices"][..., None])[..., 0]
        with torch.no_grad():
            targets = self._targets(steps, (values, after), memories[1])
        return self.mixer(taken, steps["observations"]), targets

    def state_dict(self) -> dict[str, Any]:
        return {
            "networks": self._trained.state_dict(),
            "targets": self._target.state_dict(),
            "optimizer": self._optimizer.state_dict(),
            "act": self.act.state_dict(),
            "updates": self._updates,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._trained.load_state_dict(state["networks"])
        self._target.load_state_dict(state["targets"])
        # The optimiser takes tensors over, and these may be another algorithm's own.
        self._optimizer.load_state_dict(copy.deepcopy(state["optimizer"]))
        self.act.load_state_dict(state["act"])
        self._updates = state["updates"]

    @abc.abstractmethod
    def _make_mixer(self, spaces: "AgentSpaces") -> torch.nn.Module:
        """It takes the agents' values `[L, N, A]` and replay's observations, and gives `[L, N]`."""

    @classmethod
    def _make_actor(
        cls, spaces: "AgentSpaces", c: Config, module: ModuleSource | None
    ) -> AgentValues:
        cooperative.check_parallel(spaces, cls.__name__)
        return AgentValues(
            spaces.teams,
            spaces.observation_space,
            spaces.action_space,
            hidden_sizes=c.hidden_sizes,
            activation=c.activation,
            memory_size=0 if c.recurrent == "none" else c.memory_size,
            agent_ids=c.agent_ids,
            last_action=c.last_action,
            module=c.module if module is None else module,
        )

    def _targets(self, steps: Sample, trained: tuple[Tensor, Tensor], memory: Tensor) -> Tensor:
        c, target, valid = self.config, self._target["actor"], steps["valid"]
        # Most next observations are the following step's own, whose values are known.
        unknown = steps["truncated"].clone()
        unknown[-1] = True
        unknown[:-1] |= ~valid[1:]
        loose = (unknown & valid & ~steps["terminated"]).nonzero(as_tuple=True)
        judged = following = _next_values(target, steps, _unroll(target, steps, memory), loose)
        if c.double:
            judged = _next_values(self.actor, steps, trained, loose)
        allowed = target.allowed(steps.get("next_action_masks"), valid.shape)
        best = greedy_values(following, judged, allowed)
        return lambda_targets(
            cooperative.team_rewards(
                steps["rewards"], steps["observations"]["present"], c.team_reward
            ),
            self._target["mixer"](best, steps["next_observations"]),
            terminated=steps["terminated"],
            truncated=steps["truncated"],
            mask=valid,
            gamma=c.gamma,
            lam=c.td_lambda,
        )


def _unroll(actor: AgentValues, steps: Sample, memory: Tensor) -> tuple[Tensor, Tensor]:
    seen = steps["observations"]
    return actor(seen["agents"], steps["states"][..., -1], memory, seen["starts"])


def _next_values(
    actor: AgentValues, steps: Sample, unrolled: tuple[Tensor, Tensor], loose: tuple[Tensor, ...]
) -> Tensor:
    """`[L, N, A, choices]`. The sequence does not go on from the steps at `loose`."""
    values, memories = unrolled[0].roll(-1, 0), unrolled[1]
    if len(loose[0]):
        after = steps["next_observations"]
        seen, starts = (apply(lambda x: x[loose][None], after[key]) for key in ("agents", "starts"))
        values[loose] = actor(seen, steps["choices"][loose][None] + 1, memories[loose], starts)[0][
            0
        ]
    return values

"""PPO for one crew. The actor learns where an agent acted, and the critic wherever it was."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from gymnasium.spaces import Discrete
from torch import Tensor

from rl_engine import nn, ops
from rl_engine._nested import Nested, apply
from rl_engine.algorithms._crews import Crew, Inputs
from rl_engine.algorithms._descent import Descent
from rl_engine.algorithms._rollouts import Batch, Rows, estimate_values, flat, minibatches, take
from rl_engine.algorithms._value_norm import ValueNorm
from rl_engine.algorithms.multi_agent_config import IPPOConfig, MAPPOConfig
from rl_engine.envs import Step
from rl_engine.nn.devices import ActInputs
from rl_engine.nn.sampler import Sampler
from rl_engine.runs.seeds import derive_seed, restore_generator

_CRITIC_SETTINGS = (
    *("hidden_sizes", "activation", "recurrent", "memory_size", "orthogonal_init"),
    *("entities", "entity_masks", "entity_size", "entity_heads", "entity_layers"),
)


class CrewLearner:
    """`policy` has no critic. The two have an optimiser each, so neither's gradient clips the
    other's."""

    def __init__(
        self,
        crew: Crew,
        policy: nn.ActorCritic,
        inputs: tuple[Inputs, Inputs],
        config: IPPOConfig | MAPPOConfig,
        *,
        seed: int,
        device: torch.device,
    ) -> None:
        self._crew, self._config, (self._seen, self._valued) = crew, config, inputs
        self._remembers = config.recurrent != "none"
        # An actor-critic with one action has no policy to learn, and runs on the same fused step.
        shape = nn.NetworkConfig(
            critic="shared", **{name: getattr(config, name) for name in _CRITIC_SETTINGS}
        )
        critic_seed = derive_seed(seed, "critic")
        self.critic = nn.ActorCritic(self._valued.space, Discrete(1), shape, seed=critic_seed)
        self.policy, self.value_norm = policy, ValueNorm()
        modules = {"policy": policy, "critic": self.critic, "value_norm": self.value_norm}
        self._modules = torch.nn.ModuleDict(modules).to(device)
        acting, self._shuffling = (
            torch.Generator(device).manual_seed(derive_seed(seed, use))
            for use in ("actions", "minibatches")
        )
        self._sampler = Sampler(policy, acting)
        self._critic_state: Tensor | None = None
        self._optimizers: list[nn.Optimizer] = []
        self._improve = self._descent(policy, config.normalize_advantages, config.entropy_coef)
        self._fit = self._descent(self.critic, False, 0.0)

    def act(self, step: Step) -> dict[str, Nested]:
        """What `Sampler` gives, as `[B, size, ...]`."""
        crew, masks = self._crew, step.action_masks
        starts = crew.rows(step.starts)
        seen = self._seen(crew.rows(step.observations), starts)
        decision = self._sampler(ActInputs(seen, starts, masks and crew.rows(masks)))
        if self._remembers:
            before, after = decision["states"]["actor"], self._sampler._states["actor"]
            after.copy_(after.where(crew.rows(step.acting)[:, None], before))
            decision = decision | {"states": before}
        return crew.agents(decision)

    def update(self, batch: Batch, lr: float, critic_lr: float) -> dict[str, float]:
        c, crew = self._config, self._crew
        names = ("rewards", "terminated", "truncated", "valid", "starts", "acting")
        own = {name: crew.rows(batch[name], 1) for name in names}
        if not (valid := own["valid"]).any():
            return {}
        observations = crew.rows(batch["observations"], 1)
        following = crew.rows(batch["next_observations"], 1)
        own["observations"] = self._valued(observations, valid, batch.get("global_states"))
        own["next_observations"] = self._valued(following, valid, batch.get("next_global_states"))
        if self._remembers:
            own["states"] = {"actor": self._critic_states(own["observations"], own["starts"])}
        values, next_values = map(self.value_norm.denormalize, estimate_values(self.critic, own))
        ends = {"terminated": own["terminated"], "truncated": own["truncated"], "mask": valid}
        advantages, returns = ops.gae(
            own["rewards"],
            values,
            dim=0,
            gamma=c.gamma,
            lam=c.gae_lambda,
            next_values=next_values,
            **ends,
        )
        acted = own["acting"] & valid
        metrics = self._learn_policy(batch, self._seen(observations, valid), advantages, acted, lr)
        metrics |= self._learn_values(own, values, returns, critic_lr)
        metrics["loss"] = metrics.get("loss", 0.0) + c.value_coef * metrics["value_loss"]
        if int(valid.sum()) > 1 and (spread := float(returns[valid].var())) > 0:
            metrics["explained_variance"] = 1 - float(advantages[valid].var()) / spread
        return metrics | {"samples": int(acted.sum())}

    def state_dict(self) -> dict[str, Any]:
        return {
            "modules": self._modules.state_dict(),
            "optimizers": [optimizer.state_dict() for optimizer in self._optimizers],
            "act": self._sampler.state_dict(),
            "shuffling": self._shuffling.get_state(),
            "critic_state": self._critic_state,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._modules.load_state_dict(state["modules"])
        for optimizer, saved in zip(self._optimizers, state["optimizers"], strict=True):
            # It takes tensors over, and these may be another algorithm's own.
            optimizer.load_state_dict({**saved, "moments": apply(torch.clone, saved["moments"])})
        self._sampler.load_state_dict(state["act"])
        restore_generator(self._shuffling, state["shuffling"])
        carried = state["critic_state"]
        self._critic_state = None if carried is None else carried.to(self._shuffling.device)

    def _learn_policy(
        self, batch: Batch, seen: Nested, advantages: Tensor, acted: Tensor, lr: float
    ) -> dict[str, float]:
        c, crew, head = self._config, self._crew, self.policy.actor.head
        if not acted.any():
            return {}
        kept = {k: x.flatten(1, 2) for k, x in batch["decisions"][crew.name].items()}
        rows = {"observations": seen, "advantages": advantages, "old_logprobs": kept["logprobs"]}
        if self._remembers:
            # A memory is 0 exactly when it has been cleared since the agent last acted.
            rows |= {"states": {"actor": kept["states"]}, "starts": (kept["states"] == 0).all(2)}
        rows = flat(rows)
        if "draws" in kept:
            rows["draws"] = flat(kept["draws"])
        else:
            rows["draws"] = head.draws(crew.rows(batch["actions"], 1))
        if (masks := crew.rows(batch.get("action_masks", {}), 1)) is not None:
            rows["allowed"] = head.allowed(flat(masks))
        self._improve.begin(lr)
        steps = 0
        for minibatch in self._epochs(rows, acted):
            stats = self._improve.evaluate(minibatch, clip=c.clip, dual_clip=c.dual_clip)
            if c.target_kl and stats["approx_kl"] > 1.5 * c.target_kl:
                break
            self._improve.step()
            steps += 1
        return self._improve.report() | {"gradient_steps": steps}

    def _learn_values(
        self, own: Batch, values: Tensor, returns: Tensor, lr: float
    ) -> dict[str, float]:
        c, norm = self._config, self.value_norm
        rows = {"observations": own["observations"]}
        if c.value_clip:  # The critic's own outputs, so by the statistics that they were read with.
            rows["old_values"] = norm.normalize(values)
        if c.normalize_values:
            norm.update(returns, own["valid"])
        rows["returns"] = norm.normalize(returns)
        if self._remembers:
            rows |= {"states": own["states"], "starts": own["starts"]}
        nothing = torch.zeros(returns.numel(), 1, dtype=torch.float32, device=returns.device)
        rows = flat(rows) | {"advantages": nothing[:, 0], "draws": nothing}
        self._fit.begin(lr)
        for minibatch in self._epochs(rows, own["valid"]):
            self._fit.evaluate(minibatch, value_clip=c.value_clip)
            self._fit.step()
        report = self._fit.report()
        return {"value_loss": report["value_loss"], "critic_grad_norm": report["grad_norm"]}

    def _epochs(self, rows: Rows, counted: Tensor) -> Iterator[Rows]:
        """Minibatches of the rows that the `[T, N]` bool marks."""
        c, shape, whole = self._config, counted.shape, bool(counted.all())
        if not whole and self._remembers:
            # Each agent's own steps move up to form an unbroken sequence, and the rest is masked.
            order = (~counted).byte().argsort(dim=0, stable=True)[: int(counted.sum(0).max())]
            index = order * shape[1] + torch.arange(shape[1], device=order.device)
            rows, shape = take(rows | {"mask": counted.flatten()}, index.flatten()), index.shape
        elif not whole:
            index = counted.flatten().nonzero()
            rows, shape = take(rows, index.flatten()), index.shape
        passes = (
            minibatches(rows, shape, c.minibatch_size, c.sequence_length, self._shuffling)
            for _ in range(c.epochs)
        )
        return itertools.chain.from_iterable(passes)

    @torch.no_grad()
    def _critic_states(self, seen: Nested, starts: Tensor) -> Tensor:
        """The critic's memory before each step, `[T, N, S]`. Acting never needs it."""
        tower, state, states = self.critic.actor.tower, self._critic_state, []
        if state is None or len(state) != starts.shape[1]:
            state = tower.initial_state(starts.shape[1])
        for t, fresh in enumerate(starts):
            states.append(state.masked_fill(fresh[:, None], 0.0))  # type: ignore[union-attr]
            state = tower(apply(lambda x: x[t], seen), states[-1])[1]  # noqa: B023 (used at once)
        self._critic_state = state
        return torch.stack(states)

    def _descent(self, network: nn.ActorCritic, normalize: bool, entropy_coef: float) -> Descent:
        c = self._config
        optimizer = nn.Optimizer(
            network.named_parameters(),
            nn.Schedule(peak=c.lr, horizon=1),  # Each update gives its own rate.
            eps=c.adam_eps,
            max_grad_norm=c.max_grad_norm,
        )
        self._optimizers.append(optimizer)
        options = {
            "normalize_advantages": normalize,
            "value_coef": c.value_coef,
            "entropy_coef": entropy_coef,
        }
        return Descent(network, optimizer, options, compiled=c.compile)

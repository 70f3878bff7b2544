"""The `act` of an off-policy algorithm: its actor's choices, with exploration."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
import torch

from rl_engine.collect import strategies
from rl_engine.collect.selection import ActionBuffer, ActionSelector
from rl_engine.collect.strategies import Schedule, Strategy, StrategyContext
from rl_engine.errors import UserError
from rl_engine.nested import Nested, apply
from rl_engine.nn import Actor
from rl_engine.nn.fast_paths import overrides
from rl_engine.nn.sampler import PreparedAct, StepLike
from rl_engine.ops import SampledActions
from rl_engine.runs.seeds import derive_seed, restore_generator
from rl_engine.settings import Needs, Settings

_KINDS: dict[str, Callable[[StrategyContext], Strategy]] = {
    "policy": strategies.OwnPolicy,
    "greedy": strategies.Greedy,
    "epsilon-greedy": strategies.EpsilonGreedy,
    "boltzmann": strategies.Boltzmann,
    "gaussian": strategies.Gaussian,
    "ornstein-uhlenbeck": strategies.OrnsteinUhlenbeck,
    "parameter-noise": strategies.ParameterNoise,
}


STRATEGIES = tuple(_KINDS)


@dataclass(frozen=True, kw_only=True)
class ExplorationConfig(Settings):
    """Each `x` moves in a straight line to `final_x`; with no `final_x` it stays."""

    exploration: tuple[str, ...] = ("policy",)
    """policy, greedy, epsilon-greedy, boltzmann, gaussian, ornstein-uhlenbeck or parameter-noise.
    Several are dealt out across the envs in turn."""
    learning_starts: int = 1000
    """Env steps of uniformly random actions before the first update."""
    random_warmup: bool = True
    """Whether those actions are random. If not, they are chosen as all later ones are."""
    exploration_fraction: float = 0.1
    """The share of the run over which epsilon, temperature and noise reach their final values."""
    epsilon: Annotated[float, Needs("exploration", "epsilon-greedy", "parameter-noise")] = 1.0
    """The chance of a random action at first. Parameter noise changes choices as often."""
    final_epsilon: Annotated[
        float | None, Needs("exploration", "epsilon-greedy", "parameter-noise")
    ] = 0.05
    """That chance in the end."""
    boltzmann_temperature: Annotated[float, Needs("exploration", "boltzmann")] = 1.0
    """Boltzmann exploration draws from the softmax of the Q-values over this."""
    final_boltzmann_temperature: Annotated[float | None, Needs("exploration", "boltzmann")] = None
    """That temperature in the end."""
    noise_std: Annotated[
        float, Needs("exploration", "gaussian", "ornstein-uhlenbeck", "parameter-noise")
    ] = 0.1
    """The std of the noise on real actions, whose bounds count as -1 and 1."""
    final_noise_std: Annotated[
        float | None, Needs("exploration", "gaussian", "ornstein-uhlenbeck", "parameter-noise")
    ] = None
    """That std in the end."""
    noise_reversion: Annotated[float, Needs("exploration", "ornstein-uhlenbeck")] = 0.15
    """The share of Ornstein-Uhlenbeck noise that fades at each step."""
    parameter_noise_std: Annotated[float, Needs("exploration", "parameter-noise")] = 0.05
    """The std of the noise on the weights at first; it adapts to epsilon or noise_std."""

    def __post_init__(self) -> None:
        if isinstance(self.exploration, str):
            object.__setattr__(self, "exploration", (self.exploration,))
        super().__post_init__()
        known = bool(self.exploration) and set(self.exploration) <= set(STRATEGIES)
        self._require("exploration", known, f"one or more of {', '.join(STRATEGIES)}")
        self._at_least(0, "learning_starts", "noise_std", "final_noise_std")
        self._above(0, "boltzmann_temperature", "final_boltzmann_temperature")
        self._above(0, "noise_reversion", "parameter_noise_std")
        self._fraction("exploration_fraction", "epsilon", "final_epsilon", "noise_reversion")


class Explorer(PreparedAct):
    """Called with an env's `Step`, it gives {"actions": ...}, which its next call may overwrite.

    Of k strategies, env i follows number i % k. `horizon` is the length of the run in env steps,
    and `device` is the actor's. The actions are on the env's.
    """

    def __init__(
        self,
        actor: Actor,
        config: ExplorationConfig,
        *,
        horizon: int | None = None,
        seed: int = 0,
        device: torch.device | str = "cpu",
    ) -> None:
        _check_fit(actor, config)
        self._actor = actor
        self._warm_up = config.learning_starts if config.random_warmup else 0
        self.steps = 0
        """The actions so far, over all envs. The schedules follow it."""
        self._span = np.inf if horizon is None else config.exploration_fraction * horizon
        self._means = StrategyContext(
            actor,
            config.noise_reversion,
            config.parameter_noise_std,
            np.random.default_rng(derive_seed(seed, "exploration")),
            torch.Generator(device).manual_seed(derive_seed(seed, "exploration", "draws")),
            self._schedule(config.epsilon, config.final_epsilon),
            self._schedule(config.boltzmann_temperature, config.final_boltzmann_temperature),
            self._schedule(config.noise_std, config.final_noise_std),
        )
        self._strategies = [_KINDS[name](self._means) for name in config.exploration]

    def metrics(self) -> dict[str, float]:
        """Where the schedules in use now stand."""
        return {k: x for strategy in self._strategies for k, x in strategy.metrics().items()}

    def state_dict(self) -> dict[str, Any]:
        return {
            "steps": self.steps,
            "random": self._means.random.bit_generator.state,
            "generator": self._means.generator.get_state(),
            "strategies": [strategy.state_dict() for strategy in self._strategies],
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.steps = state["steps"]
        self._means.random.bit_generator.state = state["random"]
        restore_generator(self._means.generator, state["generator"])
        for strategy, saved in zip(self._strategies, state["strategies"], strict=True):
            strategy.load_state_dict(saved)

    def _schedule(self, first: float, final: float | None) -> Schedule:
        if final is None:
            return lambda: first
        span = self._span
        return lambda: first + (final - first) * n / span if (n := self.steps) < span else final

    def _prepare(self, example: StepLike) -> Callable[[StepLike], dict[str, Nested]]:
        means, count, ways = self._means, len(example.starts), len(self._strategies)
        if count < ways:
            raise UserError(
                f"exploration names {ways} strategies, one for each env in turn, but num_envs is "
                f"{count}"
            )
        head, warm_up = means.actor.head, self._warm_up
        draft, groups = ActionBuffer.blank(head.layout, count), []
        for first, strategy in enumerate(self._strategies):
            rows = slice(first, None, ways)
            observations = _rows(example.observations, rows)
            chooser = ActionSelector(means.actor, observations, draft.part(rows), means.generator)
            groups.append((strategy.act, chooser, rows))
        act, chooser, _ = groups[0]
        deliver = _delivery(means, draft, example.starts.device)

        def decide(step: StepLike) -> dict[str, Nested]:
            observations, masks = step.observations, step.action_masks
            if self.steps < warm_up:
                draft.randomize(means.random, head.allowed(masks))
            elif ways == 1:
                act(chooser, observations, masks, step.starts)
            else:
                for its_act, its_chooser, rows in groups:
                    parts = (_rows(x, rows) for x in (observations, masks, step.starts))
                    its_act(its_chooser, *parts)
            self.steps += count
            return deliver()

        return decide


def _rows(x: Nested | None, rows: slice) -> Nested:
    return None if x is None else apply(lambda leaf: leaf[rows].contiguous(), x)


def _delivery(
    means: StrategyContext, draft: ActionBuffer, target: torch.device
) -> Callable[[], dict[str, Nested]]:
    """Gives the draft as it then stands, in the form that an env on `target` takes."""
    head, device = means.actor.head, means.generator.device
    choices, controls = torch.from_numpy(draft.choices), torch.from_numpy(draft.controls)

    def deliver() -> dict[str, Nested]:
        home = target if head.gives_views else device  # where the head's offsets are, if it has any
        unused = controls
        actions = head.actions(SampledActions(choices.to(home), controls.to(home), unused, unused))
        return {"actions": apply(lambda leaf: leaf.to(target), actions)}

    if head.gives_views and target.type == "cpu" and not overrides(head, "actions"):
        views = deliver()
        return lambda: views
    return deliver


def _check_fit(actor: Actor, config: ExplorationConfig) -> None:
    layout = actor.head.layout
    if actor.tower.memory is not None:
        raise UserError("an Explorer cannot carry an actor's memory; stack frames instead")
    for name in config.exploration:
        if name == "boltzmann" and layout.reals:
            raise UserError(
                "exploration 'boltzmann' needs discrete actions, and this env's are real numbers; "
                "try gaussian, ornstein-uhlenbeck or parameter-noise"
            )
        if name in ("gaussian", "ornstein-uhlenbeck") and not layout.reals:
            raise UserError(
                f"exploration {name!r} needs real actions, and this env's are discrete; try "
                "epsilon-greedy, boltzmann or parameter-noise"
            )

"""The `act` of an off-policy algorithm, which adds exploration to its actor's choices."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
import torch

from rl_engine.collect import strategies
from rl_engine.collect.selection import ActionBuffer, ActionSelector
from rl_engine.collect.strategies import Strategy, StrategyContext, ValueSchedule
from rl_engine.errors import UserError
from rl_engine.nested import Nested, apply
from rl_engine.nn import Actor
from rl_engine.nn.fast_paths import overrides
from rl_engine.nn.sampler import PreparedAct, StepLike
from rl_engine.ops import SampledActions
from rl_engine.runs.seeds import derive_seed, restore_generator
from rl_engine.settings import Needs, Settings

_STRATEGY_CLASSES: dict[str, Callable[[StrategyContext], Strategy]] = {
    "policy": strategies.OwnPolicy,
    "greedy": strategies.Greedy,
    "epsilon-greedy": strategies.EpsilonGreedy,
    "boltzmann": strategies.Boltzmann,
    "gaussian": strategies.Gaussian,
    "ornstein-uhlenbeck": strategies.OrnsteinUhlenbeck,
    "parameter-noise": strategies.ParameterNoise,
}


STRATEGIES = tuple(_STRATEGY_CLASSES)


@dataclass(frozen=True, kw_only=True)
class ExplorationConfig(Settings):
    """How an off-policy algorithm explores.

    Each setting `x` moves in a straight line to `final_x`. With no `final_x` it stays as it is.
    """

    exploration: tuple[str, ...] = ("policy",)
    """policy, greedy, epsilon-greedy, boltzmann, gaussian, ornstein-uhlenbeck or parameter-noise.
    With several, the envs take them in turn."""
    learning_starts: int = 1000
    """Env steps of uniformly random actions before the first update."""
    random_warmup: bool = True
    """Whether the actions before learning_starts are random. If not, they explore as usual."""
    exploration_fraction: float = 0.1
    """The share of the run over which epsilon, temperature and noise reach their final values."""
    epsilon: Annotated[float, Needs("exploration", "epsilon-greedy", "parameter-noise")] = 1.0
    """The chance of a random action at first. Parameter noise changes choices as often."""
    final_epsilon: Annotated[
        float | None, Needs("exploration", "epsilon-greedy", "parameter-noise")
    ] = 0.05
    """The final chance of a random action."""
    boltzmann_temperature: Annotated[float, Needs("exploration", "boltzmann")] = 1.0
    """Boltzmann exploration draws from the softmax of the Q-values divided by this."""
    final_boltzmann_temperature: Annotated[float | None, Needs("exploration", "boltzmann")] = None
    """The final Boltzmann temperature."""
    noise_std: Annotated[
        float, Needs("exploration", "gaussian", "ornstein-uhlenbeck", "parameter-noise")
    ] = 0.1
    """The std of the noise on real actions, whose bounds count as -1 and 1."""
    final_noise_std: Annotated[
        float | None, Needs("exploration", "gaussian", "ornstein-uhlenbeck", "parameter-noise")
    ] = None
    """The final std of the noise on real actions."""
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
    """Chooses an actor's actions with exploration, as the `act` of a `Collector`.

    Called with an env's `Step`, it returns {"actions": ...}, which its next call may overwrite.
    With k strategies, env i follows number i % k. `horizon` is the length of the run in env steps,
    and `device` is the actor's. The actions are on the env's device.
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
        _check_strategies(actor, config)
        self._actor = actor
        self._warm_up = config.learning_starts if config.random_warmup else 0
        self.steps = 0
        """The actions so far, over all envs. The schedules follow it."""
        self._span = np.inf if horizon is None else config.exploration_fraction * horizon
        self._context = StrategyContext(
            actor,
            config.noise_reversion,
            config.parameter_noise_std,
            np.random.default_rng(derive_seed(seed, "exploration")),
            torch.Generator(device).manual_seed(derive_seed(seed, "exploration", "draws")),
            self._schedule(config.epsilon, config.final_epsilon),
            self._schedule(config.boltzmann_temperature, config.final_boltzmann_temperature),
            self._schedule(config.noise_std, config.final_noise_std),
        )
        self._strategies = [_STRATEGY_CLASSES[name](self._context) for name in config.exploration]

    def metrics(self) -> dict[str, float]:
        """Return the current values of the schedules in use."""
        return {k: x for strategy in self._strategies for k, x in strategy.metrics().items()}

    def state_dict(self) -> dict[str, Any]:
        return {
            "steps": self.steps,
            "random": self._context.random.bit_generator.state,
            "generator": self._context.generator.get_state(),
            "strategies": [strategy.state_dict() for strategy in self._strategies],
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.steps = state["steps"]
        self._context.random.bit_generator.state = state["random"]
        restore_generator(self._context.generator, state["generator"])
        for strategy, saved in zip(self._strategies, state["strategies"], strict=True):
            strategy.load_state_dict(saved)

    def _schedule(self, first: float, final: float | None) -> ValueSchedule:
        if final is None:
            return lambda: first
        span = self._span
        return lambda: first + (final - first) * n / span if (n := self.steps) < span else final

    def _prepare(self, example: StepLike) -> Callable[[StepLike], dict[str, Nested]]:
        context, count, ways = self._context, len(example.starts), len(self._strategies)
        if count < ways:
            raise UserError(
                f"exploration names {ways} strategies, one for each env in turn, but num_envs is "
                f"{count}"
            )
        head, warm_up = context.actor.head, self._warm_up
        buffer, groups = ActionBuffer.zeros(head.layout, count), []
        for first, strategy in enumerate(self._strategies):
            rows = slice(first, None, ways)
            observations = _rows(example.observations, rows)
            selector = ActionSelector(
                context.actor, observations, buffer.part(rows), context.generator
            )
            groups.append((strategy.act, selector, rows))
        act, selector, _ = groups[0]
        get_actions = _action_getter(context, buffer, example.starts.device)

        def decide(step: StepLike) -> dict[str, Nested]:
            observations, masks = step.observations, step.action_masks
            if self.steps < warm_up:
                buffer.randomize(context.random, head.allowed(masks))
            elif ways == 1:
                act(selector, observations, masks, step.starts)
            else:
                for its_act, its_selector, rows in groups:
                    parts = (_rows(x, rows) for x in (observations, masks, step.starts))
                    its_act(its_selector, *parts)
            self.steps += count
            return get_actions()

        return decide


def _rows(x: Nested | None, rows: slice) -> Nested:
    return None if x is None else apply(lambda leaf: leaf[rows].contiguous(), x)


def _action_getter(
    context: StrategyContext, buffer: ActionBuffer, target: torch.device
) -> Callable[[], dict[str, Nested]]:
    """Return a function that gives the buffer's current actions, for an env on `target`."""
    head, device = context.actor.head, context.generator.device
    choices, controls = torch.from_numpy(buffer.choices), torch.from_numpy(buffer.controls)

    def get_actions() -> dict[str, Nested]:
        home = target if head.gives_views else device  # where the head's offsets are, if it has any
        unused = controls
        actions = head.actions(SampledActions(choices.to(home), controls.to(home), unused, unused))
        return {"actions": apply(lambda leaf: leaf.to(target), actions)}

    if head.gives_views and target.type == "cpu" and not overrides(head, "actions"):
        views = get_actions()
        return lambda: views
    return get_actions


def _check_strategies(actor: Actor, config: ExplorationConfig) -> None:
    layout = actor.head.layout
    if actor.tower.memory is not None:
        raise UserError("an Explorer cannot carry an actor's memory; stack frames instead")
    for name in config.exploration:
        if name == "boltzmann" and layout.reals:
            raise UserError(
                "--exploration 'boltzmann' needs discrete actions, and this env's are real "
                "numbers; try gaussian, ornstein-uhlenbeck or parameter-noise"
            )
        if name in ("gaussian", "ornstein-uhlenbeck") and not layout.reals:
            raise UserError(
                f"--exploration {name!r} needs real actions, and this env's are discrete; try "
                "epsilon-greedy, boltzmann or parameter-noise"
            )

"""The base class of every algorithm for envs, ours or a user's, and the base of its settings."""

import copy
import dataclasses
import inspect
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import torch
from gymnasium import Space

from rl_engine import nn
from rl_engine.algorithms.stored import Stored, stored_networks, stored_objects
from rl_engine.errors import UserError
from rl_engine.nested import Nested, named_leaves
from rl_engine.nn.user_module import ModuleSource
from rl_engine.runs import attributes, derived
from rl_engine.runs.seeds import derive_seed
from rl_engine.settings import OnResume, Settings, marks

GPU_CHECK_EVERY = 500
"""Updates between checks for non-finite metrics on a GPU, where each check waits for the device."""

Batch = Mapping[str, Nested]


@dataclass(frozen=True, kw_only=True)
class AlgorithmConfig(Settings):
    """The base of an algorithm's settings.

    Subclass it as a frozen dataclass. Each field becomes a flag of `rl-engine train` and a keyword
    of `rl_engine.train`, and the string under a field is its help.
    """


class _PreferBehavior:
    """Makes `algorithm.act` the algorithm's `behavior` itself, which saves a call at each step.

    As with a method, a subclass can override it and reach it through `super()`.
    """

    def __init__(self, method: Callable[..., Any]) -> None:
        self._method = method

    def __get__(self, algorithm: Any, owner: type | None = None) -> Any:
        if algorithm is None or algorithm.behavior is None:
            return self._method.__get__(algorithm, owner)
        return algorithm.behavior


class Algorithm(Stored):
    """An algorithm for envs. A subclass names its `Config` and `loop`, and writes `build`, `act`
    and `update`.

    The arguments become attributes, and then `build` is called. `horizon` is the length of the run
    for schedules: env steps, or updates for an algorithm that learns from recorded data. `module`
    is a user's encoder, which is refused unless `build` reads `self.module`.

    Whatever a subclass keeps on `self` is saved with each checkpoint and restored on resuming:
    networks, optimisers, tensors, arrays, generators, numbers, and containers or plain objects of
    them. An attribute that cannot be saved or restored is refused by name.
    """

    Config: ClassVar[type[Any]] = AlgorithmConfig
    """The class of its settings."""
    loop: ClassVar[Any] = None
    """The loop that trains it, such as `rl_engine.loops.OffPolicy`."""
    multi_agent: ClassVar[bool] = False
    """Whether it is for multi-agent envs. If so, its constructor takes the env's `spaces` in place
    of the two spaces."""
    corrects_staleness: ClassVar[bool] = False
    """Whether it can learn from rollouts that an older policy collected."""
    not_saved: ClassVar[tuple[str, ...]] = ()
    """Attributes that resuming does not need, such as an open file. Its bases' lists count too."""

    config: Any
    actor: Any
    """What is evaluated, loaded and exported: one of the actors of `rl_engine.nn`, or a torch
    module from a batch of observations to their actions."""
    behavior: Any = None
    """An object that chooses the actions while training, such as a `collect.Explorer`. An algorithm
    that sets it need not write `act`."""

    _horizon_unit: ClassVar[str] = "env steps"
    _from_config: ClassVar[tuple[str, ...]] = ()
    """Attributes that `build` derives from the config. They are saved only once replaced."""

    def __init__(
        self,
        observation_space: Space[Any],
        action_space: Space[Any],
        config: Any = None,
        *,
        horizon: int | None = None,
        seed: int = 0,
        device: torch.device | str = "cpu",
        module: ModuleSource | None = None,
    ) -> None:
        self.config = self.Config() if config is None else config
        if not isinstance(self.config, self.Config):
            raise UserError(f"config must be a {self.Config.__name__}; got {config!r}")
        self.observation_space, self.action_space = observation_space, action_space
        self.horizon, self.seed, self._unread_module = horizon, seed, module
        self.device = torch.device(device)
        self._action_space_at_build = None
        if isinstance(action_space, Space):  # So that `self.action_space.sample()` is repeatable.
            self.action_space = copy.deepcopy(action_space)
            self.action_space.seed(derive_seed(seed, "action space") % 2**32)
            self._action_space_at_build = attributes.space_states(self.action_space)
        given = ("observation_space", "horizon", "seed", "device")
        self._fixed_attributes = {name: getattr(self, name) for name in given}
        # Ours train a copy of a module, but a user's algorithm may train the module itself.
        if type(self)._stored or not isinstance(module, torch.nn.Module):
            self._fixed_attributes["module"] = module
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(derive_seed(seed, "weights"))
            self.build()
        self._check_module_was_read()
        self._fixed_attributes |= {name: getattr(self, name) for name in self._from_config}
        self._config_at_build = self.config
        self._attributes_at_build = self._other_attributes()
        for network in attributes.networks_in(self._attributes_at_build.values()):
            network.to(self.device)
        built = self._attributes_at_build
        self._code_at_build = {name: attributes.code_digest(x) for name, x in built.items()}
        may_differ = not type(self).__module__.startswith("rl_engine.") and self._changeable()
        self._numbers_at_build = derived.numbers_in(self, built) if may_differ else {}

    @cached_property
    def module(self) -> ModuleSource | None:
        """The `module` argument, as it was given."""
        return vars(self).pop("_unread_module", None)

    def build(self) -> None:
        """Make `self.actor`, and any other networks, optimisers and counters.

        torch's global generator is seeded from `seed` meanwhile. Networks that are kept on `self`
        are moved to `self.device` afterwards.
        """

    @_PreferBehavior
    def act(self, step: Any) -> Nested:
        """Choose actions `[B, ...]` for an env's `Step`. A collector calls it with gradients off.

        It may instead return a dict with "actions" and whatever else the batch should keep.
        """
        raise UserError(f"{type(self).__name__} must define act(self, step)")

    def update(self, batch: Batch) -> dict[str, Any]:
        """Learn from one batch of its `loop`, and return metrics by name."""
        raise UserError(f"{type(self).__name__} must define update(self, batch)")

    @classmethod
    def blank_actor(cls, *arguments: Any, **options: Any) -> Any:
        """An untrained actor that a trained one's `state_dict()` can be loaded into.

        It takes the constructor's arguments.
        """
        options.setdefault("horizon", 1_000_000)  # A decaying learning rate needs one.
        algorithm = cls(*arguments, **options)
        if not isinstance(getattr(algorithm, "actor", None), torch.nn.Module):
            raise UserError(f"{cls.__name__}.build must set self.actor to a torch.nn.Module")
        return algorithm.actor.eval()

    def make_generator(self, use: str) -> torch.Generator:
        """A generator on `self.device`, seeded from `self.seed` and the name of its `use`."""
        return torch.Generator(self.device).manual_seed(derive_seed(self.seed, use))

    def state_dict(self) -> dict[str, Any]:
        """Everything that resuming needs. Its tensors are the algorithm's own, not copies."""
        state, own = super().state_dict(), self._other_attributes()
        nodes = attributes.save_attributes(self, own, self.device, stored_objects(self))
        if nodes := {k: x for k, x in nodes.items() if not self._is_as_built(k, own[k], x)}:
            state["attributes"] = nodes
        if changed := self._changed_settings():
            state["changed_settings"] = changed
        present = attributes.attributes_of(self)
        if deleted := [name for name in self._attributes_at_build if name not in present]:
            state["deleted"] = deleted
        if self._numbers_at_build:
            state["built"] = {"settings": self._changeable(), "numbers": self._numbers_at_build}
        if "module" not in attributes.not_saved_by(type(self)):
            networks = stored_networks(self).items()
            layers = {path: attributes.save_layers(x, self.device) for path, x in networks}
            if layers := {path: x for path, x in layers.items() if x}:
                state["module"] = layers
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue from a `state_dict()` of the same class."""
        super().load_state_dict(state)
        saved, skipped = state.get("attributes", {}), self._skipped_attributes()
        nodes = {name: node for name, node in saved.items() if name not in skipped}
        attributes.restore_attributes(self, nodes, self.device, stored_objects(self))
        if layers := state.get("module"):
            for path, network in stored_networks(self).items():
                attributes.restore_layers(network, layers.get(path, {}), self.device)
        if (built := state.get("built")) and built["settings"] != self._changeable():
            names = self._attributes_at_build
            derived.keep_changes(self, names, built["numbers"], self._numbers_at_build)
        if changed := state.get("changed_settings"):
            self.config = dataclasses.replace(self.config, **changed)
        for name in state.get("deleted", ()):
            vars(self).pop(name, None)

    def _check_module_was_read(self) -> None:
        if "_unread_module" not in vars(self):
            return
        module, cls = vars(self).pop("_unread_module"), type(self)
        vars(self).setdefault("module", module)
        takes_it = "module" in inspect.signature(cls.__init__).parameters
        if module is not None and (cls.__init__ is Algorithm.__init__ or not takes_it):
            raise UserError(
                f"{cls.__name__} is given a module, which it would ignore: its build never reads "
                "self.module"
            )

    def _changeable(self) -> dict[str, Any]:
        """The settings that may change on resuming, as they were when it was built."""
        config = self._config_at_build
        return {name: getattr(config, name) for name in marks(type(config), OnResume)}

    def _skipped_attributes(self) -> set[str]:
        own = (
            "config",
            "_fixed_attributes",
            "_attributes_at_build",
            "_config_at_build",
            "_action_space_at_build",
            "_code_at_build",
            "_numbers_at_build",
        )
        return {*own, *type(self)._stored.values(), *attributes.not_saved_by(type(self))}

    def _other_attributes(self) -> dict[str, Any]:
        """The attributes that are saved beside those of `_stored`."""
        now, skipped = attributes.attributes_of(self), self._skipped_attributes()
        skipped |= {
            name for name, value in self._fixed_attributes.items() if now.get(name) is value
        }
        return {name: value for name, value in now.items() if name not in skipped}

    def _is_as_built(self, name: str, value: Any, node: Any) -> bool:
        """Whether a new algorithm has this attribute as it is, so that it need not be saved."""
        if self._attributes_at_build.get(name) is not value or not isinstance(node, dict):
            return False
        if name == "action_space":
            return node.get("states") == self._action_space_at_build
        if node["kind"] == "reference":
            stored = map(attributes.attribute_of, type(self)._stored.values())
            return attributes.attribute_of(node["path"]) in stored
        return bool(node["kind"] == "constant" and node["code"] == self._code_at_build[name])

    def _changed_settings(self) -> dict[str, Any]:
        """The settings that the algorithm has itself replaced since it was built."""
        now, built = vars(self.config), vars(self._config_at_build)
        names = [field.name for field in dataclasses.fields(self.config)]
        return {name: now[name] for name in names if now[name] != built.get(name)}

    def _make_schedule(self, peak: float, decay: Any = None) -> nn.Schedule:
        """A learning rate that decays over the horizon, by default as `config.schedule` says."""
        decay = decay or self.config.schedule
        if self.horizon is None and decay != "constant":
            raise UserError(f"the {decay} schedule needs a horizon, in {self._horizon_unit}")
        final = self.config.final_lr_fraction
        return nn.Schedule(peak=peak, horizon=self.horizon or 1, decay=decay, final_fraction=final)

    def _make_optimizer(
        self, network: torch.nn.Module, schedule: nn.Schedule, **options: Any
    ) -> nn.Optimizer:
        """Adam for `network`, by default with the config's `adam_eps` and `max_grad_norm`."""
        usual = {"eps": self.config.adam_eps, "max_grad_norm": self.config.max_grad_norm}
        return nn.Optimizer(network.named_parameters(), schedule, **(usual | options))


def require_keys(batch: Batch, keys: Iterable[str]) -> None:
    """Raise unless the batch has all of these keys."""
    if missing := [key for key in keys if key not in batch]:
        raise UserError(f"the batch lacks {', '.join(missing)}")


def all_finite(metrics: Mapping[str, float]) -> bool:
    return all(map(math.isfinite, metrics.values()))


def diverged(
    when: str,
    inputs: Batch | None = None,
    advice: str = "Lower the learning rate, or scale the observations and rewards",
) -> nn.NonFiniteGradientError:
    """The error for a non-finite loss. It names the first of `inputs` that is not finite, and
    otherwise gives the `advice`. `when` is such as "in update 7"."""
    bad = [name for name, x in named_leaves(inputs or {}, "").items() if not x.isfinite().all()]
    cause = f"The {bad[0]} of the sample hold NaN or infinity" if bad else advice
    return nn.NonFiniteGradientError(
        f"the loss or its gradient is not finite {when}, and such a step is not applied. {cause}"
    )

"""The base class of every language-model objective, ours or a user's."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import Tensor

from rl_engine.errors import UserError
from rl_engine.llm.config import RolloutConfig, SupervisedConfig, TrainerConfig
from rl_engine.runs import attributes, derived
from rl_engine.settings import OnResume, check_config_class, check_overrides, marks, skipping_super

if TYPE_CHECKING:  # These load transformers, which reading an objective's settings does not need.
    from rl_engine.llm.model.batching import MicroBatch
    from rl_engine.llm.model.policy import LanguagePolicy
    from rl_engine.llm.model.reference import Reference
    from rl_engine.llm.samples import Experience, Sample
    from rl_engine.nn import Optimizer

Targets = dict[str, Tensor]
"""What stays fixed over the updates on one batch of samples."""

Metrics = dict[str, Any]

Loss = Callable[["LanguagePolicy", "MicroBatch", Targets], Any]
MakeOptimizer = Callable[[Iterable[tuple[str, torch.nn.Parameter]], float], "Optimizer"]

_DATA = ("prompts", "completions", "preferences")
_UNITS = ("tokens", "samples", "rows")


class Objective:
    """What a language model is trained for. A subclass defines `loss`, and usually `prepare`.

    Write both as for one process and one batch. The learner divides each step into micro-batches
    and among the ranks, and gets the same gradient however it does so. Whatever a subclass keeps
    on `self` is saved with the run. It is also put back if `prepare` or `loss` must run again,
    after running out of memory or an overflow in fp16, so keep no state elsewhere.

    Attributes:
        config: the run's settings, an instance of `Config`.
        policy: the model that is being trained. It is set just before `build`.
    """

    Config: ClassVar[type[Any]] = SupervisedConfig
    """A frozen dataclass whose fields become flags. It derives from `RolloutConfig` if `data` is
    "prompts", and otherwise from `SupervisedConfig`."""
    data: ClassVar[str] = "completions"
    """What a row holds: "completions", "preferences" (a chosen and a rejected completion), or
    "prompts", whose completions are sampled."""
    average_over: str
    """What the loss is the mean of: "tokens", "samples" or "rows". A row is a pair or a group,
    and with "rows" its samples stay together in one micro-batch. A pair's always do."""
    needs_reference: bool = False
    """Whether to keep the starting model as `self.reference`."""
    needs_rewards: ClassVar[bool] = True
    """Whether a run on "prompts" must be given a reward."""
    not_saved: ClassVar[tuple[str, ...]] = ()
    """Attributes that resuming does not need, such as an open file. Its bases' lists count too."""

    _name: ClassVar[str]  # a built-in objective's name in config.json
    _stat_names: ClassVar[tuple[str, ...]] = ()  # logged as None by a step that runs no sample

    def __init_subclass__(cls) -> None:
        if cls.data == "prompts" and cls.Config is SupervisedConfig:
            cls.Config = RolloutConfig

    def __init__(self, config: Any = None) -> None:
        self.config: Any = checked_config(type(self), config)
        self.policy: LanguagePolicy
        self._arguments: dict[str, Any] = {}  # those of the trainer that live only in memory
        self._reference: Reference | None = None
        self._optimizers: list[Optimizer] = []
        self._make_optimizer: MakeOptimizer
        self._built: dict[str, Any] = {}  # what `build` made of the settings that may change

    def build(self) -> None:
        """Make the objective's own networks, optimisers and counters, once the model has loaded."""

    def prepare(self, experience: Experience) -> Any:
        """Return the targets of a batch of samples as a dict, or that and a dict of metrics.

        It runs once for the whole batch, on every rank. A target has a value for each trained
        token, for each sample or, if rows stay whole, for each row; or it is a scalar. Its length
        says which, so keep any other tensor, such as a lookup table, on `self`.
        """
        return {}

    def loss(self, policy: LanguagePolicy, batch: MicroBatch, targets: Targets) -> Any:
        """Return the loss of one micro-batch, or that and a dict of stats whose means are logged.

        The loss has a term for each of the micro-batch's tokens, samples or rows, as
        `average_over` says, or is the mean of those terms. `targets` holds this micro-batch's part
        of what `prepare` returned.
        """
        raise NotImplementedError

    def after_step(self, step: int) -> Metrics | None:
        """Do whatever follows the model's optimiser step, and optionally return metrics."""
        return None

    def evaluate(self, experience: Experience) -> Metrics | None:
        """Return the metrics of held-out samples, or None to report the loss and its stats."""
        return None

    @property
    def reference(self) -> Reference:
        """The frozen starting model. `score(samples)` gives its log-probs."""
        if self._reference is None:
            raise UserError(
                f"{type(self).__name__} has no reference model. Set `needs_reference = True` in "
                "the class"
            )
        return self._reference

    def make_optimizer(
        self, named_parameters: Iterable[tuple[str, torch.nn.Parameter]], lr: float
    ) -> Optimizer:
        """Make an AdamW for the objective's own weights, with the run's settings and schedule.

        Make it in `build`, and call its `step()` in `after_step`.
        """
        self._optimizers.append(self._make_optimizer(named_parameters, lr))
        return self._optimizers[-1]

    def state_dict(self) -> dict[str, Any]:
        """Return all that resuming needs of the objective."""
        state: dict[str, Any] = {"reference": self._reference.weights if self._reference else {}}
        if own := self._save_attributes():
            state["attributes"] = own
        if self._built:
            state["built"] = self._built
        if self._optimizers:  # These are apart, as their class depends on the number of ranks.
            state["optimizers"] = [optimizer.state_dict() for optimizer in self._optimizers]
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore what `state_dict` returned."""
        if self._reference:
            if not state.get("reference"):
                raise UserError(
                    f"{type(self).__name__} needs a reference model, but the checkpoint has none. "
                    "Start a new run"
                )
            self._reference.load(state["reference"])
        skipped = attributes.not_saved_by(type(self))
        if nodes := {k: x for k, x in state.get("attributes", {}).items() if k not in skipped}:
            attributes.restore_attributes(self, nodes, self.policy.device, self._saved_elsewhere())
        old, new = state.get("built"), self._built
        if old and new and old["settings"] != new["settings"]:
            derived.keep_changes(self, self._own_attributes(), old["numbers"], new["numbers"])
        if len(saved := state.get("optimizers", [])) != len(self._optimizers):
            raise UserError(
                f"the checkpoint has {len(saved)} optimisers from make_optimizer, but "
                f"{type(self).__name__}.build makes {len(self._optimizers)}"
            )
        for optimizer, own in zip(self._optimizers, saved, strict=True):
            optimizer.load_state_dict(own)

    # The trainer calls these, in this order. Only PPO's critic needs the first three.

    def _locate_files(self, resumed: Path | None) -> None:
        """Settle the paths in `config`. `resumed` is the folder of the run to resume."""

    def _check_tokenizer(self, tokenizer: Any) -> None:
        """Refuse a tokenizer that does not suit, before any weights load."""

    def _before_sharding(self, policy: LanguagePolicy) -> None:
        """Copy or probe the model while its weights are still whole."""

    def _attach(
        self, policy: LanguagePolicy, reference: Reference | None, make_optimizer: MakeOptimizer
    ) -> None:
        self.policy, self._reference, self._make_optimizer = policy, reference, make_optimizer
        self.build()
        if getattr(self, "average_over", None) not in _UNITS:
            raise _needs_unit(type(self))
        for network in attributes.networks_in(self._own_attributes().values()):
            if network is not policy.model:
                network.to(policy.device)
        self._save_attributes()  # What cannot be saved fails now, and not at the first checkpoint.
        if is_users(self.build) and (numbers := derived.numbers_in(self, self._own_attributes())):
            settings = {k: getattr(self.config, k) for k in marks(type(self.config), OnResume)}
            self._built = {"settings": settings, "numbers": numbers}

    def _keep_files(self, tokenizer: Any, run: Path) -> None:
        """Copy into the run's folder any further model that the run starts from."""

    # The learner and evaluation call these.

    def _own_optimizers(self) -> list[Optimizer]:
        """List the optimisers that have the run's settings, other than the policy's."""
        return self._optimizers

    def _own_weights(self) -> list[Tensor]:
        """List the trained tensors that the objective holds, or that its optimisers do."""
        # An object that is not saved may be anything, such as a client with threads of its own.
        others = [*self._own_attributes(unsaved=True).values(), *self._own_optimizers()]
        found = [*_tensors_in(self._own_attributes().values(), attributes.may_have_state)]
        found += _tensors_in(others, attributes.has_state_dict)
        return [x for x in dict.fromkeys(found) if x.requires_grad]

    def _losses(self) -> list[tuple[LanguagePolicy, Loss]]:
        """List each model that a step runs, with its loss."""
        return [(self.policy, self.loss)]

    def _select(
        self, samples: Sequence[Sample], targets: Targets
    ) -> tuple[Sequence[Sample], int | None]:
        """Return the samples that a step must run, and a count to replace the mean's own."""
        return samples, None

    @classmethod
    def _evaluate_without_state(
        cls, policy: LanguagePolicy, experience: Experience
    ) -> Metrics | None:
        """Return what can be measured when no checkpoint has the objective's state, if anything."""
        return None

    def _disposable_copy(self) -> Objective:
        """Copy the objective, so that evaluating changes none of its state. Weights are shared."""
        twin, own = copy.copy(self), self._own_attributes()
        if own:
            weights = [p for net in attributes.networks_in(own.values()) for p in net.parameters()]
            weights += [x for x in own.values() if isinstance(x, torch.nn.Parameter)]
            optimizers = [x for x in own.values() if isinstance(x, torch.optim.Optimizer)]
            shared = [x for _, x in self._saved_elsewhere()]
            memo = {id(x): x for x in (*shared, *weights, *optimizers)}
            memo[id(self)] = twin
            for name, value in own.items():
                with suppress(TypeError, RuntimeError):  # What cannot be copied is shared.
                    vars(twin)[name] = copy.deepcopy(value, memo)
        return twin

    def _own_attributes(self, *, unsaved: bool = False) -> dict[str, Any]:
        ours = {"config", "policy", "_arguments", "_reference", "_optimizers", "_make_optimizer"}
        skipped = ours | {"_built"} | (set() if unsaved else attributes.not_saved_by(type(self)))
        return {k: x for k, x in attributes.attributes_of(self).items() if k not in skipped}

    def _save_attributes(self) -> dict[str, Any]:
        if not (own := self._own_attributes()):
            return {}
        return attributes.save_attributes(self, own, self.policy.device, self._saved_elsewhere())

    def _saved_elsewhere(self) -> list[tuple[str, Any]]:
        return [
            ("self.policy", self.policy),
            ("self.reference", self._reference),
            *attributes.contents(self._optimizers, "self._optimizers"),
            *attributes.module_contents(self.policy.model, "self.policy.model"),
        ]


def check_class(objective: Any) -> None:
    """Refuse a class that cannot serve as an objective, and say what it lacks."""
    if not (isinstance(objective, type) and issubclass(objective, Objective)):
        raise UserError(f"the objective must be a subclass of Objective, got {objective!r:.80}")
    name, config = objective.__name__, objective.Config
    if objective.loss is Objective.loss:
        raise UserError(f"{name} must define loss(self, policy, batch, targets)")
    parameters = inspect.signature(objective.__init__).parameters.values()
    takes_config = len(parameters) > 1 or any(p.kind is p.VAR_POSITIONAL for p in parameters)
    if not takes_config or skipping_super(objective, "__init__", Objective):
        raise UserError(
            f"{name}.__init__ must take the config and pass it to super().__init__. It is simpler "
            "to set attributes in build(self), which runs once the model has loaded"
        )
    if objective.data not in _DATA:
        raise UserError(f"{name}.data must be one of {', '.join(_DATA)}; got {objective.data!r}")
    unit = getattr(objective, "average_over", None)
    if unit not in _UNITS and not isinstance(unit, property):
        raise _needs_unit(objective)
    samples = objective.data == "prompts"
    is_config = isinstance(config, type) and issubclass(config, TrainerConfig)
    if not is_config or issubclass(config, RolloutConfig) != samples:
        base = RolloutConfig if samples else SupervisedConfig
        raise UserError(
            f"{name}.Config must derive from rl_engine.llm.{base.__name__}, since its data is "
            f"{objective.data!r}"
        )
    check_config_class(config)


def checked_config(objective: type[Objective], config: Any) -> Any:
    """Return `config`, or the objective's default one if it is None."""
    check_class(objective)
    kind = objective.Config
    if config is not None and not isinstance(config, kind):
        given = f"{type(config).__module__}.{type(config).__name__}"
        home = " of rl_engine.llm" if kind.__module__.startswith("rl_engine.") else ""
        raise UserError(f"config must be a {kind.__name__}{home}, got {given}")
    if config is not None:
        check_overrides(type(config))
    return config or kind()


def is_users(method: Callable[..., Any]) -> bool:
    """Return whether a method of an objective was written outside this package."""
    own = getattr(method, "__func__", method)
    where = getattr(own, "__globals__", {}).get("__name__", "")  # `wraps` would copy `__module__`.
    return not where.startswith("rl_engine.")


def _tensors_in(values: Iterable[Any], opens: Callable[[Any], bool]) -> Iterator[Tensor]:
    """Yield the leaf tensors in containers and networks, and in the objects that `opens` picks."""
    pending, seen = list(values), set()
    while pending:
        if isinstance(x := pending.pop(), int | float | str | None) or id(x) in seen:
            continue
        seen.add(id(x))
        if isinstance(x, Tensor):
            yield from [x] if x.is_leaf else []
        elif isinstance(x, torch.nn.Module):
            pending += x.parameters()
        elif isinstance(x, dict | list | tuple):
            pending += x.values() if isinstance(x, dict) else x
        elif opens(x):
            pending += getattr(x, "__dict__", {}).values()


def _needs_unit(objective: type) -> UserError:
    return UserError(
        f'{objective.__name__} must set average_over to "tokens", "samples" or "rows", to say '
        "what its loss is the mean of"
    )


def widened(x: Tensor) -> Tensor:
    """Return a scalar in fp64, where dividing and multiplying by a count leaves its fp32 bits."""
    return x if x.is_mps else x.double()

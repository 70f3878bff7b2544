"""Checks the actions that go into an env and the steps that come out, and names any fault."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from gymnasium import Space
from gymnasium.spaces import Box
from torch import Tensor

from rl_engine.envs import masking, space_layout, spaces
from rl_engine.envs.batch import close_all
from rl_engine.envs.protocol import Env, Step, reset_step
from rl_engine.envs.space_layout import EnvError
from rl_engine.envs.transforms import Transform
from rl_engine.errors import UserError
from rl_engine.nested import Nested, apply, is_branch, leaves
from rl_engine.user_code import describe

REQUIRED_ATTRIBUTES = (
    "num_envs",
    "observation_space",
    "action_space",
    "device",
    "reset",
    "step",
    "state_dict",
    "load_state_dict",
    "close",
)
_POLL_EVERY = 32  # steps between copies of a device's findings to the host


class StepChecker:
    """Finds NaN, choices outside their space and empty masks in a `Step`, on the env's device."""

    def __init__(
        self, observation_space: Space[Any], action_space: Space[Any], device: torch.device
    ) -> None:
        self._space, self._action_space = observation_space, action_space
        self._on_host = device.type == "cpu"
        named = list(space_layout.leaf_spaces(observation_space, "observations"))
        self._bounds = {
            path: [
                x if self._on_host else torch.tensor(x, device=device)
                for x in space_layout.bounds(leaf)
            ]
            for path, leaf in named
            if not isinstance(leaf, Box)
        }
        # Formatting a space takes longer than the check.
        self._outside = {path: f"{path} outside {leaf}" for path, leaf in named}

    def only_floats_matter(self, step: Step) -> bool:
        """Return whether steps like this one pass whenever all their floats are finite."""
        return not self._bounds and step.action_masks is None

    def findings(self, step: Step, floats: bool = True) -> Iterator[tuple[str, Any]]:
        """Yield for each rule what breaks it, and a [B, ...] bool that is true where it holds."""
        view, xp = (Tensor.numpy, np) if self._on_host else (Tensor.detach, torch)
        if floats:
            yield "a reward that is NaN or infinite", xp.isfinite(view(step.rewards))
        for values in (step.next_observations, step.observations):
            for path, x in zip(self._outside, _in_order(self._space, values), strict=True):
                if path in self._bounds:
                    (low, high), choices = self._bounds[path], view(x)
                    yield self._outside[path], (choices >= low) & (choices <= high)
                elif floats and x.dtype is not torch.uint8:
                    yield f"{path} that are NaN or infinite", xp.isfinite(view(x))
        if step.action_masks is not None:
            for path, leaf, mask in masking.masked_leaves(
                self._action_space, step.action_masks, "actions"
            ):
                yield (
                    f"a mask that forbids every choice of {path}",
                    masking.has_options(leaf, view(mask)),
                )

    def check(self, name: str, step: Step, actions: Nested = None, floats: bool = True) -> None:
        """Raise `UserError` if a step on the CPU breaks a rule."""
        for what, holds in self.findings(step, floats):
            if 0 in holds.tobytes():
                row = int(holds.reshape(len(holds), -1).all(1).argmin())
                given = [] if actions is None else leaves(actions)
                bad_action = not all(x[row].isfinite().all() for x in given)
                cause = ", after an action that was NaN or infinite" if bad_action else ""
                raise UserError(f"env {name} (copy {row}) gave {what}{cause}")


def _in_order(space: Space[Any], values: Nested) -> list[Tensor]:
    named = space_layout.parts(space) if is_branch(values) else None
    if named is None:
        return [values]
    return [x for key, part in named.items() for x in _in_order(part, values[key])]


class ActionChecker:
    """Checks the shapes of actions and converts their dtypes, without reading their values."""

    def __init__(self, name: str, space: Space[Any], rows: int) -> None:
        self._name, self._space = name, space
        self._wanted = space_layout.per_leaf(
            lambda x: ((rows, *x.shape), isinstance(x, Box)), space
        )

    def __call__(self, actions: Nested) -> Nested:
        if type(self._wanted) is tuple:
            return self._leaf(self._wanted, actions)
        try:
            return apply(self._leaf, self._wanted, actions)
        except (LookupError, TypeError):
            got = list(actions) if is_branch(actions) else f"a {type(actions).__name__}"
            raise UserError(
                f"env {self._name} takes actions in dicts nested as {self._space} is, got {got}"
            ) from None

    def _leaf(self, wanted: tuple[tuple[int, ...], bool], x: Any) -> Tensor:
        shape, floating = wanted
        if isinstance(x, Tensor) and x.shape == shape and (floating or not x.is_floating_point()):
            dtype = torch.float32 if floating else torch.int64
            return x if x.dtype is dtype and not x.requires_grad else x.detach().to(dtype)
        got = f"{x.dtype} {list(x.shape)}" if isinstance(x, Tensor) else f"a {type(x).__name__}"
        kind = "float32" if floating else "int64"
        raise UserError(
            f"env {self._name} takes actions as a {kind} tensor {list(shape)}, got {got}"
        )


class CheckedEnv(Transform):
    """Wraps a batch that a user wrote, to check its steps and name its faults.

    Shapes are checked and dtypes converted on every call. On the CPU, values are checked at once.
    On a device that would stall the step, so the results gather there, are copied back in the
    background, and raise some steps late.
    """

    def __init__(self, env: Env, name: str, action_masks: bool = True) -> None:
        super().__init__(env)
        self.name, self.metadata = name, getattr(env, "metadata", {})
        self.device = torch.empty(0, device=self.device).device  # "cuda" becomes "cuda:0"
        self._masked = action_masks
        self._check_actions = ActionChecker(name, self.action_space, self.num_envs)
        self._checker = StepChecker(self.observation_space, self.action_space, self.device)
        self._late = None if self.device.type == "cpu" else _DeviceFindings(name)
        # An adapter that converts dtypes itself leaves its findings in this list too.
        self._conversions: spaces.Findings = getattr(env, "_conversions", [])

    def reset(self, seed: int | None = None) -> Step:
        return self._after_reset("reset", self.env.reset, seed)

    def _restart(self, rows: Tensor) -> Step:
        return self._after_reset("restart", self.env.restart, rows)  # type: ignore[attr-defined]

    def step(self, actions: Nested) -> Step:
        actions = self._check_actions(actions)
        return self._check_values(self._call("step", self.env.step, actions), actions)

    def state_dict(self) -> dict[str, Any]:
        if self._late:
            self._late.raise_now()  # a checkpoint must not be written after a fault
        return self.env.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> Step:
        return self._after_reset("load_state_dict", self.env.load_state_dict, state)

    def close(self) -> None:
        close_all([self.env])

    def _after_reset(self, name: str, method: Callable[[Any], Step], argument: Any) -> Step:
        step = self._call(name, method, argument)
        begun = reset_step(step.observations, step.starts, step.action_masks)
        if step.episode_returns is not None:
            begun = begun._replace(episode_ends=begun.valid, episode_returns=step.episode_returns)
        return self._check_values(begun, None)

    def _call(self, name: str, method: Callable[[Any], Step], argument: Any) -> Step:
        try:
            return self._check_form(method(argument))
        except EnvError as error:
            raise UserError(f"env {self.name}: {name}() gave {error}") from None
        except UserError:
            raise
        except Exception as error:
            raise UserError(f"env {self.name}: {name}() raised {describe(error)}") from error

    def _check_values(self, step: Step, actions: Nested) -> Step:
        if self._late:
            self._late.add([*self._conversions, *self._checker.findings(step)])
            self._conversions.clear()
        else:
            self._checker.check(self.name, step, actions)
        return step

    def _check_form(self, step: Any) -> Step:
        if not isinstance(step, Step):
            raise EnvError(f"a {type(step).__name__}, not an rl_engine.envs.Step")
        valid, raw, scores = step.valid, step.raw_rewards, dict[str, Any]()
        if step.episode_ends is not None or step.episode_returns is not None:
            dtypes = {"episode_ends": torch.bool, "episode_returns": torch.float64}
            scores = {key: self._column(getattr(step, key), x, key) for key, x in dtypes.items()}
        return Step(
            self._observations(step.observations, "observations"),
            self._column(step.starts, torch.bool, "starts"),
            self._column(step.rewards, torch.float32, "rewards"),
            self._column(step.terminated, torch.bool, "terminated"),
            self._column(step.truncated, torch.bool, "truncated"),
            self._observations(step.next_observations, "next_observations"),
            self._action_masks(step.action_masks, "action_masks"),
            None if valid is None else self._column(valid, torch.bool, "valid"),
            None if raw is None else self._column(raw, torch.float32, "raw_rewards"),
            self._action_masks(step.next_action_masks, "next_action_masks"),
            **scores,
        )

    def _action_masks(self, masks: Nested | None, name: str) -> Nested | None:
        if masks is None or not self._masked:
            return None
        self._on_device(masks, name)
        return masking.flatten(self.action_space, masks, (self.num_envs,), name)

    def _observations(self, values: Any, name: str) -> Nested:
        values = space_layout.per_part(self.observation_space, values, name)
        self._on_device(values, name)
        return spaces.batch_of(self.observation_space, values, None, name, self._conversions)

    def _column(self, values: Any, dtype: torch.dtype, name: str) -> Tensor:
        self._on_device(values, name)
        if values.ndim != 1:
            raise EnvError(f"{name} of shape {list(values.shape)}, not [{self.num_envs}]")
        return (
            values
            if values.dtype is dtype and not values.requires_grad
            else values.detach().to(dtype)
        )

    def _on_device(self, values: Any, name: str) -> None:
        if is_branch(values):
            for key, part in values.items():
                self._on_device(part, f"{name}.{key}")
        elif not isinstance(values, Tensor):
            raise EnvError(f"{name} as a {type(values).__name__}, not a tensor")
        elif values.device != self.device:
            raise EnvError(f"{name} on {values.device}, though its device is {self.device}")
        elif values.shape[:1] != (self.num_envs,):
            raise EnvError(f"{name} of shape {list(values.shape)}, for {self.num_envs} envs")


class _DeviceFindings:
    """Keeps on the device whether each rule has held on every step so far."""

    def __init__(self, name: str) -> None:
        self._name, self._calls = name, 0
        self._held: dict[str, Tensor] = {}
        self._sent: tuple[list[str], Tensor, Any] | None = None

    def add(self, findings: Any) -> None:
        for what, holds in findings:
            held = self._held.get(what)
            self._held[what] = holds.all() if held is None else held & holds.all()
        self._calls += 1
        if self._calls % _POLL_EVERY == 0 and holds.is_cuda:
            self._poll(holds.device)

    def raise_now(self) -> None:
        """Wait for the device, and raise `UserError` if any rule was broken."""
        held = {what: x for what, x in self._held.items() if not x.is_meta}
        self._raise(list(held), [bool(x) for x in held.values()])

    def _poll(self, device: torch.device) -> None:
        if self._sent is not None:
            rules, results, arrived = self._sent
            if not arrived.query():
                return
            self._raise(rules, results.tolist())
        results = torch.stack(list(self._held.values())).to("cpu", non_blocking=True)
        self._sent = list(self._held), results, torch.cuda.current_stream(device).record_event()

    def _raise(self, rules: list[str], results: list[bool]) -> None:
        for what, held in zip(rules, results, strict=True):
            if not held:
                raise UserError(f"env {self._name} gave {what} on a recent step")

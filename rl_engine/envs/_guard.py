"""Stands between the trainer and a batch that a user wrote, so that its faults are named."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from rl_engine._nested import Nested, is_branch
from rl_engine._sources import describe
from rl_engine.envs import _layout, _masks, spaces
from rl_engine.envs._block import close_all
from rl_engine.envs._faults import ActionCheck, Inspector
from rl_engine.envs._gymnasium import idle
from rl_engine.envs._layout import Misfit
from rl_engine.envs.protocol import Env, Step
from rl_engine.envs.transforms import Transform
from rl_engine.errors import UserError

NEEDED = (
    *("num_envs", "observation_space", "action_space", "device"),
    *("reset", "step", "state_dict", "load_state_dict", "close"),
)
_REPORT_EVERY = 32


class Guard(Transform):
    """Checks shapes on every call, and converts dtypes.

    Values are checked at once on the CPU. On a device that would stall the step, so the verdicts
    pile up there, are copied back in the background, and raise some steps late.
    """

    def __init__(self, env: Env, name: str, action_masks: bool = True) -> None:
        super().__init__(env)
        self.name, self.metadata = name, getattr(env, "metadata", {})
        self.device = torch.empty(0, device=self.device).device  # "cuda" becomes "cuda:0"
        self._masked = action_masks
        self._check_actions = ActionCheck(name, self.action_space, self.num_envs)
        self._inspector = Inspector(self.observation_space, self.action_space, self.device)
        self._late = None if self.device.type == "cpu" else _LateVerdicts(name)
        # An adapter that converts dtypes itself leaves its findings in this list too.
        self._conversions: spaces.Findings = getattr(env, "_conversions", [])

    def reset(self, seed: int | None = None) -> Step:
        return self._begun("reset", self.env.reset, seed)

    def _restart(self, rows: Tensor) -> Step:
        return self._begun("restart", self.env.restart, rows)  # type: ignore[attr-defined]

    def step(self, actions: Nested) -> Step:
        actions = self._check_actions(actions)
        return self._inspected(self._call("step", self.env.step, actions), actions)

    def state_dict(self) -> dict[str, Any]:
        if self._late:
            self._late.raise_now()  # a checkpoint must not be written after a fault
        return self.env.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> Step:
        return self._begun("load_state_dict", self.env.load_state_dict, state)

    def close(self) -> None:
        close_all([self.env])

    def _begun(self, name: str, method: Callable[[Any], Step], argument: Any) -> Step:
        step = self._call(name, method, argument)
        begun = idle(step.observations, step.starts, step.action_masks)
        if step.episode_returns is not None:
            begun = begun._replace(episode_ends=begun.valid, episode_returns=step.episode_returns)
        return self._inspected(begun, None)

    def _call(self, name: str, method: Callable[[Any], Step], argument: Any) -> Step:
        try:
            return self._conformed(method(argument))
        except Misfit as error:
            raise UserError(f"env {self.name}: {name}() gave {error}") from None
        except UserError:
            raise
        except Exception as error:
            raise UserError(f"env {self.name}: {name}() raised {describe(error)}") from error

    def _inspected(self, step: Step, actions: Nested) -> Step:
        if self._late:
            self._late.add([*self._conversions, *self._inspector.findings(step)])
            self._conversions.clear()
        else:
            self._inspector.check(self.name, step, actions)
        return step

    def _conformed(self, step: Any) -> Step:
        if not isinstance(step, Step):
            raise Misfit(f"a {type(step).__name__}, not an rl_engine.envs.Step")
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
        return _masks.flatten(self.action_space, masks, (self.num_envs,), name)

    def _observations(self, values: Any, name: str) -> Nested:
        values = _layout.per_part(self.observation_space, values, name)
        self._on_device(values, name)
        return spaces.batch_of(self.observation_space, values, None, name, self._conversions)

    def _column(self, values: Any, dtype: torch.dtype, name: str) -> Tensor:
        self._on_device(values, name)
        if values.ndim != 1:
            raise Misfit(f"{name} of shape {list(values.shape)}, not [{self.num_envs}]")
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
            raise Misfit(f"{name} as a {type(values).__name__}, not a tensor")
        elif values.device != self.device:
            raise Misfit(f"{name} on {values.device}, though its device is {self.device}")
        elif values.shape[:1] != (self.num_envs,):
            raise Misfit(f"{name} of shape {list(values.shape)}, for {self.num_envs} envs")


class _LateVerdicts:
    """Whether each rule has held on every step so far, kept on the device."""

    def __init__(self, name: str) -> None:
        self._name, self._calls = name, 0
        self._held: dict[str, Tensor] = {}
        self._sent: tuple[list[str], Tensor, Any] | None = None

    def add(self, findings: Any) -> None:
        for what, holds in findings:
            held = self._held.get(what)
            self._held[what] = holds.all() if held is None else held & holds.all()
        self._calls += 1
        if self._calls % _REPORT_EVERY == 0 and holds.is_cuda:
            self._poll(holds.device)

    def raise_now(self) -> None:
        held = {what: x for what, x in self._held.items() if not x.is_meta}
        self._raise(list(held), [bool(x) for x in held.values()])

    def _poll(self, device: torch.device) -> None:
        if self._sent is not None:
            rules, verdicts, arrived = self._sent
            if not arrived.query():
                return
            self._raise(rules, verdicts.tolist())
        verdicts = torch.stack(list(self._held.values())).to("cpu", non_blocking=True)
        self._sent = list(self._held), verdicts, torch.cuda.current_stream(device).record_event()

    def _raise(self, rules: list[str], verdicts: list[bool]) -> None:
        for what, held in zip(rules, verdicts, strict=True):
            if not held:
                raise UserError(f"env {self._name} gave {what} on a recent step")

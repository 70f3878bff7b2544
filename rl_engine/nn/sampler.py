"""Draws an actor-critic's actions, for a collector to call at every step."""

import abc
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NoReturn, Protocol

import torch
from torch import Tensor

from rl_engine.backends.selection import forced
from rl_engine.nested import Nested
from rl_engine.nn.devices import act_on, inputs_on
from rl_engine.nn.fast_paths import Snapshot, is_unmodified
from rl_engine.nn.networks import Actor, ActorCritic
from rl_engine.ops.actions import prepared_sampler
from rl_engine.runs.seeds import restore_generator


class StepLike(Protocol):
    """The fields of an env's `Step` that a single agent's `act` reads."""

    @property
    def observations(self) -> Nested: ...
    @property
    def starts(self) -> Tensor: ...
    @property
    def action_masks(self) -> Nested | None: ...


class PreparedAct(abc.ABC):
    """An `act` that checks its ops and chooses their kernels once, and not at every step.

    A subclass's `_prepare` returns the closure that does the work. It is prepared again when the
    number of envs, the back end or the actor changes.
    """

    _actor: Actor
    _prepared_for = Snapshot()

    def __call__(self, step: StepLike) -> dict[str, Any]:
        if torch.is_grad_enabled():
            with torch.no_grad():
                return self(step)
        key = step.starts.shape, forced(), self._actor
        if not self._prepared_for.matches(*key):
            self._decide, self._prepared_for = self._prepare(step), Snapshot(*key)
        # The closure reuses its dict, and a subclass's `act` may change the one that it is given.
        return self._decide(step).copy()

    @abc.abstractmethod
    def _prepare(self, example: StepLike) -> Callable[[StepLike], dict[str, Any]]: ...

    def __deepcopy__(self, memo: dict[int, Any]) -> NoReturn:
        raise TypeError(
            f"a deep copy of this {type(self).__name__} would still act with the original's "
            "networks. Make a new one, or a new algorithm, and give it this one's state_dict()"
        )


def skip_checks(act: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Return what to call in place of `act` for the rest of a rollout, with gradients off.

    A `PreparedAct` checks at each call that its networks are unchanged. After one call that need
    not be repeated, since they stay as they are for a rollout. Any other `act`, or one that
    overrides `__call__`, is returned as it is.
    """
    prepared: Any = act
    return prepared._decide if type(act).__call__ is PreparedAct.__call__ else act


class ActionSampler(PreparedAct):
    """Draws actions from `network`, and carries its memory from one call to the next.

    A call returns "actions" and "logprobs"; "draws" if some actions are real; and with a memory
    the "states" from before the step. They are on the env's device, and the next call may
    overwrite them.
    """

    def __init__(self, network: ActorCritic, generator: torch.Generator) -> None:
        self._network, self._actor, self._generator = network, network.actor, generator
        towers = {"actor": network.actor.tower, "critic": network.critic}
        self._remembering = {k: x for k, x in towers.items() if x and x.memory is not None}
        self._states: dict[str, Tensor] = {}

    def state_dict(self) -> dict[str, Any]:
        return {"generator": self._generator.get_state(), "states": dict(self._states)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        restore_generator(self._generator, state["generator"])
        self._states = {k: x.to(self._generator.device) for k, x in state["states"].items()}

    def _prepare(self, example: StepLike) -> Callable[[StepLike], dict[str, Any]]:
        device = self._generator.device
        if device.type == "cpu" and example.starts.is_cpu:
            return self._prepare_on_device(example)
        return partial(act_on, device, self._prepare_on_device(inputs_on(device, example)))

    def _prepare_on_device(self, example: StepLike) -> Callable[[StepLike], dict[str, Any]]:
        head = self._actor.head
        width, shared, recurrent = head.width, self._network.shared, bool(self._remembering)
        if not is_unmodified(head):
            return self._through_head
        like = torch.empty(
            (len(example.starts), width), dtype=torch.float32, device=self._generator.device
        )
        draw = prepared_sampler(like, head.layout, head.log_std, False, self._generator)
        forward = self._actor._outputs_of(example.observations)
        views = head.gives_views
        last, decision = None, {}

        def decide(step: StepLike) -> dict[str, Any]:
            nonlocal last, decision
            if recurrent:
                outputs, states = self._remember(step)
            else:
                outputs = forward(step.observations)
            masks = step.action_masks
            sampled = draw(
                outputs[:, :width] if shared else outputs,
                None if masks is None else head.allowed(masks),
            )
            if sampled is not last or not views:
                last = sampled
                decision = {"actions": head.actions(sampled), "logprobs": sampled.logprobs}
                if head.layout.reals:
                    decision["draws"] = sampled.draws
            return {**decision, "states": states} if recurrent else decision

        return decide

    def _through_head(self, step: StepLike) -> dict[str, Any]:
        tower, head = self._actor.tower, self._actor.head
        decision: dict[str, Any] = {}
        if self._remembering:
            outputs, decision["states"] = self._remember(step)
        else:
            outputs, _ = tower(step.observations)
        masks = step.action_masks
        sampled = head.sample(outputs[:, : head.width], masks, generator=self._generator)
        if head.layout.reals:
            decision["draws"] = sampled.draws
        return {"actions": head.actions(sampled), "logprobs": sampled.logprobs, **decision}

    def _remember(self, step: StepLike) -> tuple[Tensor, dict[str, Tensor]]:
        rows, before, outputs = len(step.starts), {}, {}
        for name, tower in self._remembering.items():
            state: Any = self._states.get(name)
            if state is None or len(state) != rows:
                state = tower.initial_state(rows)
            before[name] = state.masked_fill(step.starts[:, None], 0.0)
            outputs[name], self._states[name] = tower(step.observations, before[name])
        return outputs["actor"], before

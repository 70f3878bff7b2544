"""Undoes what an objective's `prepare` and `loss` did to its state, so that they can run again."""

from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rl_engine.llm.objectives.objective import Objective, is_users
from rl_engine.llm.samples import Experience
from rl_engine.nn import Optimizer
from rl_engine.runs import attributes, rng_state, set_rng_state

_WEIGHT_BYTES = 32 << 20  # Weights beyond this are not copied, since a loss seldom changes any.
_DEVICE_BYTES = 1 << 20  # The copy of a larger tensor waits on the host.


class Rollback:
    """Records an objective's state and the global generators, and puts them back in place.

    Every object keeps its identity, so hooks and optimisers that refer to one still work.
    """

    def __init__(self, objective: Objective, experience: Experience | None = None) -> None:
        self._rng = rng_state()
        self._undo: list[Callable[[], Any]] = []
        self._watched: list[tuple[Tensor, int]] = []
        self._seen: set[int] = set()
        self._frozen: list[Tensor] = []
        self._trained: list[Tensor] = []  # with their optimisers' moments

        self._objective, self._own = objective, self._state_of(objective)
        self._bound = self._own.keys() & vars(objective).keys()
        if self._own:
            policy = objective.policy
            others = objective, policy, *policy.model.modules(), *policy.model.parameters()
            self._seen.update(map(id, others))
        for value in (*self._own.values(), *objective._optimizers):
            self._record(value)
        if experience is not None and is_users(objective.prepare):  # It may change them in place.
            for part in (experience.samples, experience.rewards, experience.token_rewards):
                self._record(part)
        for weight in objective._own_weights():
            self._undo.append(partial(setattr, weight, "grad", weight.grad))
            if weight.grad is not None:
                self._undo.append(_copy_back(weight.grad))
        for weights in (self._frozen, self._trained):
            if sum(x.nbytes for x in weights) <= _WEIGHT_BYTES:
                self._undo += map(_copy_back, weights)
            else:
                self._watched += [(x, x._version) for x in weights]

    def restore(self) -> bool:
        """Put everything back. Return False if weights that were too large to copy have changed."""
        set_rng_state(self._rng)
        fields = vars(self._objective)
        for name in self._state_of(self._objective).keys() - self._bound:
            fields.pop(name, None)
        fields.update({name: self._own[name] for name in self._bound})
        with torch.no_grad():
            for undo in self._undo:
                undo()
        return all(x._version == version for x, version in self._watched)

    @staticmethod
    def _state_of(objective: Objective) -> dict[str, Any]:
        """Return the attributes that are saved, or that the user's own `state_dict` may save."""
        own = objective._own_attributes()
        if is_users(objective.state_dict):
            for name, value in objective._own_attributes(unsaved=True).items():
                if attributes.has_state_dict(value) or attributes.is_data(value):
                    own[name] = value
        return own

    def _record(self, value: Any, *, in_optimizer: bool = False) -> None:
        if isinstance(value, int | float | str | None) or id(value) in self._seen:
            return
        self._seen.add(id(value))
        inner: Any = ()
        if isinstance(value, Tensor):
            self._record_tensor(value, in_optimizer)
        elif isinstance(value, np.ndarray) and value.flags.writeable:
            self._undo.append(partial(np.copyto, value, value.copy()))
        elif isinstance(value, attributes.GENERATORS):
            state = attributes.generator_state(value)
            self._undo.append(partial(attributes.set_generator_state, value, state))
        elif isinstance(value, dict):
            self._undo.append(partial(_refill, value, dict(value)))
            inner = value.values()
        elif isinstance(value, list | deque | set):
            self._undo.append(partial(_refill, value, inner := list(value)))
        elif isinstance(value, tuple):
            inner = value
        elif attributes.may_have_state(value):
            in_optimizer = in_optimizer or isinstance(value, Optimizer | torch.optim.Optimizer)
            inner = [vars(value)]
        for item in inner:
            self._record(item, in_optimizer=in_optimizer)

    def _record_tensor(self, tensor: Tensor, in_optimizer: bool) -> None:
        if tensor.grad_fn is not None or tensor.layout != torch.strided or 0 in tensor.stride():
            return
        if tensor.requires_grad or in_optimizer:
            self._trained.append(tensor)
        elif isinstance(tensor, nn.Parameter):
            self._frozen.append(tensor)
        else:
            self._undo.append(_copy_back(tensor))


def _copy_back(tensor: Tensor) -> Callable[[], None]:
    small = tensor.is_sparse or tensor.nbytes <= _DEVICE_BYTES
    kept = tensor.detach().to(tensor.device if small else "cpu", copy=True)

    def undo() -> None:
        with torch.inference_mode(tensor.is_inference()), torch.no_grad():
            if tensor.shape == kept.shape:
                tensor.copy_(kept)
            else:
                tensor.data = kept.to(tensor.device, copy=True)

    return undo


def _refill(container: Any, items: Any) -> None:
    container.clear()
    if isinstance(container, dict):  # A Counter's `update` would add.
        for key, value in items.items():
            container[key] = value
    else:
        (container.update if isinstance(container, set) else container.extend)(items)

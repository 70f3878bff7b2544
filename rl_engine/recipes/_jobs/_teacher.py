"""A trained policy that tells a student its distribution over the actions."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from rl_engine import envs, nn
from rl_engine.datasets.loading import FingerprintCheck
from rl_engine.datasets.transforms import SequencePreprocessor
from rl_engine.errors import UserError
from rl_engine.loops import policy_file
from rl_engine.loops.evaluation import check_spaces
from rl_engine.nested import Nested, apply
from rl_engine.nn.cloning import taught_outputs
from rl_engine.nn.squashed import SquashedGaussian
from rl_engine.recipes import _saved
from rl_engine.recipes._init_from import check_order
from rl_engine.recipes._offline_config import TeacherConfig

_ROWS = 2048  # in one pass, so that a long episode of images needs little memory
_VALUES_TEMPERATURE = 0.01  # Values differ far less than logits do (Rusu et al., 2016).


class Teacher:
    def __init__(self, config: TeacherConfig, task: envs.Env, student: Any) -> None:
        run = Path(str(config.teacher))
        name = _saved.description(run)["algorithm"]
        policy = _saved.load(run, best=config.teacher_best, device=str(student.device))
        try:
            check_spaces(policy, task)
            check_order("action", policy.action_space, task.action_space)
        except UserError as error:
            raise UserError(f"the teacher in {run} does not fit: {error}") from None
        self._actor, self._layout = policy.actor, student.actor.head.layout
        plain = type(self._actor) in (nn.Actor, SquashedGaussian)
        if not plain or type(self._actor.head) is not nn.ActionHead:
            raise UserError(
                f"the teacher in {run} has no distribution that a KL divergence can be taken from. "
                "`rl-engine record` writes its episodes, which bc can clone with --data alone"
            )
        if type(student.actor.head) is not nn.ActionHead:
            raise UserError("a teacher needs a student with neither autoregressive nor pointer")
        self._temperature = config.teacher_temperature or (
            _VALUES_TEMPERATURE if name == "dqn" else 1.0
        )
        self.require_masks = policy._require_masks
        self._viewer, self._device = SequencePreprocessor(policy.pipeline), policy.device
        self._state: Tensor | None = None
        self.identity = FingerprintCheck(f"the teacher in {run}", policy_file.fingerprint(policy))

    @torch.no_grad()
    def __call__(self, observations: Nested, starts: Tensor) -> Tensor:
        """`[T, B, width]` for raw `[T, B, ...]` steps. Each column goes on from the last call."""
        span = max(_ROWS // starts.shape[1], 1)
        whole = {"observations": observations, "starts": starts}
        pieces = (
            apply(lambda x: x[t : t + span].to(self._device), whole)  # noqa: B023 (called at once)
            for t in range(0, len(starts), span)
        )
        return torch.cat([self._outputs(**piece) for piece in pieces])

    def state_dict(self) -> dict[str, Any]:
        return {"viewer": self._viewer.state_dict(), "state": self._state}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        there = apply(lambda x: x if x is None else x.to(self._device), state)
        self._viewer.load_state_dict(there["viewer"])
        self._state = there["state"]

    def _outputs(self, observations: Nested, starts: Tensor) -> Tensor:
        actor = self._actor
        seen = apply(lambda x: x.flatten(0, 1), self._viewer(observations, starts))
        state = actor.initial_state(starts.shape[1]) if self._state is None else self._state
        outputs, self._state = actor.tower(seen, state, starts.flatten())
        taught = taught_outputs(actor.head, outputs, self._layout, self._temperature)
        return taught.unflatten(0, starts.shape)

"""Native envs: C++ versions of some Gymnasium envs, which step a whole batch in one call.

They give the same episodes from the same seeds.
"""

import math
import numbers
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium.spaces import Box
from torch import Tensor

from rl_engine.backends import extension, selection
from rl_engine.envs import seeding
from rl_engine.envs.config import EnvConfig, keyword_arguments
from rl_engine.envs.protocol import Step, reset_step
from rl_engine.envs.source import EnvSource
from rl_engine.envs.validation import ActionChecker
from rl_engine.errors import UserError
from rl_engine.nested import Nested, apply


class NativeTask(NamedTuple):
    """A task of the C++ extension."""

    name: str
    keyword: str | None = None
    """The one keyword argument that it takes, whose default is `default`."""
    default: float = 0.0
    mask_size: int = 0


_CLASSIC = "gymnasium.envs.classic_control"
_TASKS = {
    f"{_CLASSIC}.cartpole:CartPoleEnv": NativeTask("CartPole", "sutton_barto_reward"),
    f"{_CLASSIC}.pendulum:PendulumEnv": NativeTask("Pendulum", "g", 10.0),
    f"{_CLASSIC}.acrobot:AcrobotEnv": NativeTask("Acrobot"),
    f"{_CLASSIC}.mountain_car:MountainCarEnv": NativeTask("MountainCar", "goal_velocity"),
    "rl_engine.envs.grid_world:GridWorld": NativeTask("GridWorld", mask_size=4),
}
# A later version of an id may change the rules under the same class.
_IDS = ("CartPole-v0", "CartPole-v1", "Pendulum-v1", "Acrobot-v1", "MountainCar-v0", "GridWorld-v0")
_SAVED = ("states", "ages", "randoms")
_MAX_STEPS = 2**63 - 1


def native_task(source: EnvSource, config: EnvConfig) -> NativeTask | None:
    """Return the native task that can replace this env, if there is one."""
    spec = source.spec
    if not config.native_env or spec is None or spec.id not in _IDS:
        return None
    task = _TASKS.get(spec.entry_point) if isinstance(spec.entry_point, str) else None
    if task is None or spec.kwargs or spec.additional_wrappers or selection.forced() == "torch":
        return None
    for key, value in keyword_arguments(config).items():
        if key != task.keyword or not isinstance(value, numbers.Real) or not math.isfinite(value):
            return None
    if extension.module is None:
        if selection.forced() == "native":
            raise selection.BackendError(selection.forced_obstacle())
        extension.warn_once()
        return None
    return task


class NativeEnvs:
    """A batch of a native env. `original` is Gymnasium's, for its spaces and step limit."""

    native = True
    device = torch.device("cpu")

    def __init__(self, name: str, task: NativeTask, original: Any, config: EnvConfig) -> None:
        self.name, self.num_envs = name, config.num_envs
        self.observation_space, self.action_space = (
            original.observation_space,
            original.action_space,
        )
        self.metadata = original.metadata
        rows, observed = self.num_envs, (self.num_envs, *self.observation_space.shape)
        results = {
            "observations": np.zeros(observed, np.float32),
            "next_observations": np.zeros(observed, np.float32),
            "rewards": np.zeros(rows, np.float32),
            "terminated": np.zeros(rows, bool),
            "truncated": np.zeros(rows, bool),
            "starts": np.zeros(rows, bool),
        }
        self._arrays = results | {
            "masks": np.zeros((rows, task.mask_size), bool),
            "next_masks": np.ones((rows, task.mask_size), bool),
            "states": np.zeros((rows, 4)),
            "ages": np.zeros(rows, np.int64),
            "randoms": np.zeros((rows, 4), np.uint64),
        }
        limit, skip = original.spec.max_episode_steps or _MAX_STEPS, config.frame_skip
        option = float(keyword_arguments(config).get(task.keyword or "", task.default))
        assert extension.module is not None
        self._batch = extension.module.EnvBatch(
            task.name, self._arrays, rows, min(limit, _MAX_STEPS), min(skip, _MAX_STEPS), option
        )
        masked = task.mask_size and config.action_masks
        self._stepped = Step(
            **apply(torch.from_numpy, results),
            action_masks=torch.from_numpy(self._arrays["masks"]) if masked else None,
            next_action_masks=torch.from_numpy(self._arrays["next_masks"]) if masked else None,
        )
        self._task, self._step = task.name, self._batch.step
        self._check_actions = ActionChecker(name, self.action_space, rows)
        self._shape = torch.Size((rows, *self.action_space.shape))
        self._dtype: torch.dtype | None = None  # no actions pass before the first reset
        self._seed: int | None = None

    def reset(self, seed: int | None = None) -> Step:
        seed = seeding.checked(seed)
        if seed is not None or self._dtype is None:
            self._seed = seed
            seeds = (None if seed is None else seed + row for row in range(self.num_envs))
            self._arrays["randoms"][:] = seeding.pcg_words(map(np.random.PCG64, seeds))
        return self._begin(True)

    def restart(self, rows: Tensor) -> Step:
        self._require_reset()
        return self._begin(rows.numpy())

    def step(self, actions: Nested) -> Step:
        # The kernel reads by address, so any other tensor is first copied into this form.
        if not (
            type(actions) is Tensor
            and actions.dtype is self._dtype
            and actions.shape == self._shape
            and actions.is_cpu
            and actions.is_contiguous()
        ):
            self._require_reset()
            actions = torch.empty(self._shape, dtype=self._dtype).copy_(
                self._check_actions(actions)
            )
        row = self._step(actions.data_ptr())
        if row >= 0:
            raise UserError(
                f"env {self.name} (copy {row}) got the action {actions[row].tolist()}, which is "
                f"not in {self.action_space}"
            )
        return self._stepped

    def state_dict(self) -> dict[str, Any]:
        # With the seed, Gymnasium's own env can resume where the extension is not built.
        state = seeding.to_resume(self._seed, int(self._arrays["randoms"][:, 1].sum()))
        if self._dtype is None:
            return state
        return state | {"task": self._task} | {key: self._arrays[key].copy() for key in _SAVED}

    def load_state_dict(self, state: Mapping[str, Any]) -> Step:
        seed = seeding.resumed(state, self.name)
        if "task" not in state:
            return self.reset(seed)
        if state["task"] != self._task or len(state["ages"]) != self.num_envs:
            raise UserError(
                f"the saved state is of {len(state['ages'])} copies of {state['task']}, and this "
                f"env is {self.num_envs} of {self._task}"
            )
        for key in _SAVED:
            self._arrays[key][...] = state[key]
        self._seed = seed
        return self._begin(False)

    def render(self) -> Any:
        raise UserError(f"env {self.name} was not made with a render_mode")

    def close(self) -> None:
        """There is nothing to release."""

    def _begin(self, starts: Any) -> Step:
        self._arrays["starts"][:] = starts
        self._batch.begin()
        self._dtype = torch.float32 if isinstance(self.action_space, Box) else torch.int64
        return reset_step(
            self._stepped.observations, self._stepped.starts, self._stepped.action_masks
        )

    def _require_reset(self) -> None:
        if self._dtype is None:
            raise UserError(f"env {self.name} needs a reset()")

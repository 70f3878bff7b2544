"""The interface of a batch of envs, and the `Step` that it returns."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

import torch
from gymnasium import Space
from torch import Tensor

from rl_engine.nested import Nested


class Step(NamedTuple):
    """The results of one step of B envs.

    The env may overwrite these tensors on its next call, and other code must not change them. A
    Dict space is a dict of tensors, and a Tuple a dict with the keys "0", "1" and so on.

    With A agents, observations, masks and actions are `{team: [B, A_team, ...]}`, and `starts`,
    `rewards`, `raw_rewards`, the two flags and `valid` are [B, A]. An agent that is not in the game
    observes 0 and may take any action, and its transition is not `valid`.
    """

    observations: Nested
    """[B, ...]: what to act on next. After an end it is usually the next episode's first."""
    starts: Tensor
    """[B] bool: whether that observation is the first of its episode."""
    rewards: Tensor
    """[B] float32: the reward for the action."""
    terminated: Tensor
    """[B] bool: the episode reached a terminal state."""
    truncated: Tensor
    """[B] bool: the episode was cut off, such as by a time limit."""
    next_observations: Nested
    """[B, ...]: what the action led to. After an end, the episode's true final observation."""
    action_masks: Nested | None = None
    """True where a choice is allowed in `observations`, nested as the action space is: [B, n] for
    Discrete, [B, sum(nvec)] for MultiDiscrete and [B, 2 * bits] for MultiBinary (may be 0, may be
    1). A part that has no mask has no key."""
    valid: Tensor | None = None
    """[B] bool: false where no transition happened, as in a reset, or on the step that a vector
    env spends on one. There the reward is 0 and neither flag is set. None means all true. `step`
    gives None always or never."""
    raw_rewards: Tensor | None = None
    """[B] float32: the rewards before any transform changed them. None if none did."""
    next_action_masks: Nested | None = None
    """As `action_masks`, for `next_observations`: a value that is bootstrapped at a time limit must
    keep to them. All true after a termination, or where a final state has no usable mask."""
    global_states: Tensor | None = None
    """[B, ...]: what a critic may see beside `observations`, in the env's `state_space`."""
    next_global_states: Tensor | None = None
    """As `global_states`, beside `next_observations`."""
    acting: Tensor | None = None
    """[B, A] bool: the agents whose next actions the env will use."""
    ended: Tensor | None = None
    """[B] bool, with several agents: the episode is over for them all, and the env has reset."""
    episode_ends: Tensor | None = None
    """[B] bool: where a whole game ended, for counting episodes. A lost life sets `terminated`, but
    not this. None, on any step, means `terminated | truncated`."""
    episode_returns: Tensor | None = None
    """[B] float64, given with `episode_ends`: the game's return so far, by the env's own count. NaN
    means the sum of the raw rewards."""


class Env(Protocol):
    """A batch of `num_envs` copies of a task, which begin new episodes by themselves.

    An env may also have `restart(rows) -> Step`, which abandons the episodes that a [B] bool marks.
    It returns what `reset` does, with `starts` set on those rows alone.
    """

    name: str
    num_envs: int
    observation_space: Space[Any]
    """The space of one env, as is `action_space`."""
    action_space: Space[Any]
    device: torch.device

    def reset(self, seed: int | None = None) -> Step:
        """Begin an episode in every env. Env `i` gets `seed + i`."""
        ...

    def step(self, actions: Nested) -> Step:
        """Take [B, ...] actions on the env's device: int64 for choices and bits, else floats."""
        ...

    def state_dict(self) -> dict[str, Any]:
        """Return a copy of whatever can be saved, as tensors, arrays and JSON values."""
        ...

    def load_state_dict(self, state: Mapping[str, Any]) -> Step:
        """Restore a state, and return the observations to go on from, with no row `valid`.

        An env that cannot restore its episodes begins new ones, and says so in `starts`. Otherwise
        `starts` is all false.
        """
        ...

    def close(self) -> None:
        """Release what the envs hold."""
        ...


def reset_step(observations: Nested, starts: Tensor, action_masks: Nested | None) -> Step:
    """Return the `Step` of a reset, a restart or a load, in which no transition happened."""
    never = torch.zeros_like(starts)
    rewards = torch.zeros_like(starts, dtype=torch.float32)
    return Step(observations, starts, rewards, never, never, observations, action_masks, never)

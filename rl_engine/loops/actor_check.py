"""Tries a user's actor on made-up observations, so that a fault shows before any training."""

import logging

import numpy as np

from rl_engine.envs import spaces
from rl_engine.errors import UserError
from rl_engine.loops.export import copy_policy, example_steps
from rl_engine.loops.policy import AgentPolicy, Policy
from rl_engine.nested import leaves
from rl_engine.nn.plain_actor import PlainActor
from rl_engine.runs.seeds import own_generators
from rl_engine.user_code import describe

_log = logging.getLogger(__name__)

_ROWS = 37  # enough for two draws to differ, and unlikely to be another axis's size


def check_actor(policy: Policy) -> None:
    """Raise if a single agent's actor gives no actions, and warn if they are random.

    It tries a copy, and restores the global generators. One of our own actors is not tried.
    """
    actor = policy.actor.module if isinstance(policy.actor, PlainActor) else policy.actor
    ours = actor is policy.actor and type(actor).__module__.startswith("rl_engine.")
    if ours or isinstance(policy, AgentPolicy):
        return
    name, results = type(actor).__name__, []
    with own_generators():
        try:
            policy = copy_policy(policy)
        except (TypeError, RuntimeError):  # It holds a lock, say. Trying it could change it.
            return
        step = next(example_steps(policy, _ROWS))
        try:
            for _ in range(2):
                policy.reset()
                actions = policy.decide(step["observations"], masks=step.get("masks"))
                spaces.to_numpy(policy.action_space, actions)
                results.append([x.cpu().numpy().copy() for x in leaves(actions)])
        except UserError:
            raise
        except Exception as error:
            raise UserError(
                f"the actor must map observations to actions, and {name} failed on a batch of "
                f"{_ROWS} from {policy.observation_space}: {describe(error)}"
            ) from error
    if not all(np.allclose(a, b, atol=1e-5, equal_nan=True) for a, b in zip(*results, strict=True)):
        _log.warning(
            "the actor %s gave different actions for the same observations, so evaluation and "
            "deterministic=True are random, and export will fail. Return the best action from "
            "forward, and sample in act",
            name,
        )

"""Replay for agents that learn as one team, whose episode lasts until the last of them leaves."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from rl_engine.nested import Nested, apply
from rl_engine.replay.buffer import Replay, ReplayConfig


def team_ends(batch: Mapping[str, Nested]) -> tuple[Tensor, Tensor, Tensor]:
    """Return the team's `terminated` and `truncated`, `[T, B]`, and who bootstraps, `[T, B, A]`.

    An episode is truncated if any agent is truncated at its last step. Those agents still count.
    """
    ended = batch["ended"]
    staying = batch["valid"] & ~batch["terminated"] & (ended[..., None] | ~batch["truncated"])
    truncated = ended & staying.any(2)
    return ended & ~truncated, truncated, staying


class TeamReplay(Replay):
    """A replay buffer for batches of several agents, which stores each step for the whole team.

    "observations" and "next_observations" then hold "agents" as the env gave them, "present" and
    "starts" `[A]`, and any global "state". Within an episode, the next observations are those that
    the agents next acted on, so they include whoever joined and nobody who left. `latest` returns
    the env's `Step` that follows the batch being added. Other keywords are those of `Replay`.
    """

    def __init__(self, config: ReplayConfig, latest: Callable[[], Any], **options: Any) -> None:
        super().__init__(config, **options)
        self._latest = latest

    def add(self, batch: Mapping[str, Nested]) -> None:
        latest, ended = self._latest(), batch["ended"]

        def following(name: str, final: Nested) -> Nested:
            def leaf(before: Tensor, newest: Tensor, last: Tensor) -> Tensor:
                over = ended.view(*ended.shape, *[1] * (last.ndim - 2))
                return last.where(over, torch.cat([before[1:], newest[None]]))

            return apply(leaf, batch[name], getattr(latest, name), final)

        terminated, truncated, staying = team_ends(batch)
        fields = {
            "agents": ("observations", batch["next_observations"]),
            "present": ("acting", staying),
            "starts": ("starts", torch.zeros_like(staying)),
        }
        if "global_states" in batch:
            fields["state"] = "global_states", batch["next_global_states"]
        steps = {
            "observations": {key: batch[name] for key, (name, _) in fields.items()},
            "next_observations": {key: following(*field) for key, field in fields.items()},
            "terminated": terminated,
            "truncated": truncated,
            "rewards": batch["rewards"],
            "choices": batch["choices"],
            "states": batch["states"],
        }
        if masks := batch.get("action_masks"):
            final = batch.get("next_action_masks") or apply(torch.ones_like, masks)
            steps |= {"action_masks": masks, "next_action_masks": following("action_masks", final)}
        super().add(steps)

"""The world model, and the stream of observations that it learns from."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rl_engine.errors import UserError
from rl_engine.nested import Nested, apply
from rl_engine.nn.world.layers import NormedMLP, TwoHot
from rl_engine.nn.world.observations import ObservationDecoder
from rl_engine.nn.world.rssm import RSSM, Observed

_NEEDED = ("observations", "next_observations", "actions", "rewards", "terminated", "truncated")


class Stream(NamedTuple):
    """A sequence `[T, B, ...]` of observations, each with the action and reward that led to it.

    An episode's final observation has a row of its own, and the next episode's first follows it.
    """

    observations: Nested
    actions: Nested
    """Meaningless where `starts` is true."""
    rewards: Tensor
    """0 where `starts` is true."""
    starts: Tensor
    """True on the first row of an episode or of the sequence, where the past is unknown."""
    terminated: Tensor
    """True where the task ended. It is false at a time limit."""
    valid: Tensor
    """False for the rows that pad a sequence which has run out."""
    action_masks: Nested | None
    """The actions that are allowed next."""
    masks_known: Tensor
    """False on an episode's final row, whose masks may be placeholders."""


def as_stream(batch: Mapping[str, Nested]) -> Stream:
    """Turn the `[T, B, ...]` transitions of `Replay.sample_sequences` into `[T + 1, B, ...]` rows.

    Each episode that begins within a sequence takes one more row, so its last steps are left out.
    Steps that are not "valid" may come only at the end of a sequence.
    """
    if lacking := [key for key in _NEEDED if key not in batch]:
        raise UserError(f"the sequences lack {', '.join(lacking)}")
    rewards = batch["rewards"]
    if rewards.ndim != 2 or not rewards.numel():
        raise UserError(
            "sequences must be [T, B, ...], as Replay.sample_sequences gives them; got rewards of "
            f"shape {list(rewards.shape)}"
        )
    (steps, count), device = rewards.shape, rewards.device
    terminated = batch["terminated"].bool()
    ended = terminated | batch["truncated"].bool()
    first = torch.cat([torch.ones_like(ended[:1]), ended[:-1]])
    first = first | batch["starts"].bool() if "starts" in batch else first

    # A step fills the row of its next observation, and a first step also the row before that.
    places = (first + 1).cumsum(0).T.contiguous() - 1
    rows = torch.arange(steps + 1, device=device).repeat(count, 1)
    step = torch.searchsorted(places, rows)
    starts = (places.gather(1, step) != rows).T.contiguous()
    flat = (step.T * count + torch.arange(count, device=device)).flatten()
    either = flat + starts.flatten() * rewards.numel()

    def after(x: Tensor) -> Tensor:
        return x.flatten(0, 1).index_select(0, flat).unflatten(0, starts.shape)

    def seen(before: Tensor, following: Tensor) -> Tensor:
        both = torch.cat([following, before]).flatten(0, 1)
        return both.index_select(0, either).unflatten(0, starts.shape)

    valid = after(batch["valid"].bool()) if "valid" in batch else torch.ones_like(starts)
    masks = None
    if "action_masks" in batch and "next_action_masks" in batch:
        masks = apply(seen, batch["action_masks"], batch["next_action_masks"])
    elif "action_masks" in batch:  # Within an episode, they are those of the step after.
        masks = apply(lambda x: seen(x, x.roll(-1, 0)), batch["action_masks"])
        ended = torch.cat([ended[:-1], torch.ones_like(ended[:1])])
        ended = ended | ~batch["valid"].bool().roll(-1, 0) if "valid" in batch else ended
    return Stream(
        observations=apply(seen, batch["observations"], batch["next_observations"]),
        actions=apply(after, batch["actions"]),
        rewards=after(rewards).masked_fill(starts, 0),
        starts=starts,
        terminated=after(terminated) & ~starts,
        valid=valid,
        action_masks=masks,
        masks_known=valid & (starts | ~after(ended)),
    )


class WorldModel(nn.Module):
    """Predicts observations, rewards, whether an episode goes on, and which actions are allowed.

    `encoder` is any module from observations `[N, ...]` to the RSSM's embeddings. `mask_size` is
    the width of the action masks, or 0 if there can be none.
    """

    def __init__(
        self,
        encoder: nn.Module,
        rssm: RSSM,
        decoder: ObservationDecoder,
        two_hot: TwoHot,
        *,
        hidden_size: int = 128,
        mask_size: int = 0,
    ) -> None:
        super().__init__()
        self.encoder, self.rssm, self.decoder, self.two_hot = encoder, rssm, decoder, two_hot
        sizes = [rssm.state_size, hidden_size]
        # Starting at exactly 0, it promises no reward that the actor would chase.
        self.reward_head = NormedMLP(sizes, len(two_hot.bins), gain=0.0)
        self.continue_head = NormedMLP(sizes, 1)
        self.mask_head = NormedMLP(sizes, mask_size) if mask_size else None

    def observe(
        self, stream: Stream, actions: Tensor, *, generator: torch.Generator | None = None
    ) -> Observed:
        """Infer the stream's states. `actions [T, B, action_size]` are its own, encoded."""
        embeddings = self.encoder(apply(lambda x: x.flatten(0, 1), stream.observations))
        embeddings = embeddings.unflatten(0, stream.starts.shape)
        return self.rssm.observe(embeddings, actions, stream.starts, generator=generator)

    def losses(
        self, states: Tensor, stream: Stream, allowed: Tensor | None = None
    ) -> dict[str, Tensor]:
        """Return each head's `[T, B]` loss, which is 0 where there is nothing to predict.

        They are "observation", "reward", "continue" and, given `allowed [T, B, mask_size]`, "mask".
        """
        seen = apply(lambda x: x.flatten(0, 1), stream.observations)
        goes_on = (~stream.terminated).to(states.dtype)
        # What led to a first row is unknown, and imagination never arrives at one.
        reached = stream.valid & ~stream.starts
        observation = self.decoder.loss(states.flatten(0, 1), seen).view_as(goes_on)
        reward = self.two_hot.loss(self.reward_head(states), stream.rewards)
        losses = {
            "observation": observation.where(stream.valid, 0.0),
            "reward": reward.where(reached, 0.0),
            "continue": _logistic(self.continue_head(states), goes_on[..., None], reached),
        }
        if allowed is not None and self.mask_head is not None:
            flags = allowed.to(states.dtype)
            losses["mask"] = _logistic(self.mask_head(states), flags, stream.masks_known)
        return losses

    def rewards(self, states: Tensor) -> Tensor:
        """Return the expected reward `[...]` of the step that led to each state."""
        return self.two_hot.mean(self.reward_head(states))

    def continues(self, states: Tensor) -> Tensor:
        """Return the probability `[...]` that the task has not ended at each state."""
        return self.continue_head(states)[..., 0].sigmoid()

    def allowed(self, states: Tensor) -> Tensor | None:
        """Return the predicted masks `[..., mask_size]`: the choices that are probably allowed."""
        return None if self.mask_head is None else self.mask_head(states) > 0


def _logistic(logits: Tensor, targets: Tensor, counted: Tensor) -> Tensor:
    losses = F.binary_cross_entropy_with_logits(logits, targets, reduction="none")
    return losses.sum(-1).where(counted, 0.0)

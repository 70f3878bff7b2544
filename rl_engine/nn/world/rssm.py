"""The recurrent state-space model (Hafner et al., 2019), with categorical latents."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from rl_engine.nn.world.layers import BlockGRU, NormedMLP, init_weights
from rl_engine.ops import checks as check
from rl_engine.ops.derivatives import transformed


def unimix(logits: Tensor, share: float = 0.01) -> Tensor:
    """Return the softmax over the last axis, with `share` of it spread evenly so that none is 0."""
    return torch.rsub(logits.softmax(-1), share / logits.shape[-1], alpha=share - 1)


def sample_one_hot(probs: Tensor, uniform: Tensor) -> Tensor:
    """Draw one-hot vectors from `probs [..., classes]`, given `uniform [..., 1]` in [0, 1).

    Their gradient passes straight through to `probs`.
    """
    fixed = probs.detach()
    chosen = torch.searchsorted(fixed.cumsum(-1), uniform, right=True)
    chosen.clamp_(max=probs.shape[-1] - 1)  # Rounding may leave the total just short of 1.
    drawn = torch.zeros_like(fixed).scatter_(-1, chosen, 1.0)
    return drawn + (probs - fixed) if probs.requires_grad or transformed() else drawn


def kl_loss(
    posterior: Tensor,
    prior: Tensor,
    *,
    free_nats: float = 1.0,
    dynamics_coef: float = 1.0,
    representation_coef: float = 0.1,
) -> tuple[Tensor, Tensor]:
    """Return the balanced loss `[...]` and the KL, for probabilities `[..., latents, classes]`.

        dynamics_coef * max(free_nats, KL(stop(posterior) || prior))
        + representation_coef * max(free_nats, KL(posterior || stop(prior)))

    The KL is summed over the latents before the floor applies.
    """
    check.tensor("prior", prior, posterior.shape)
    tiny = torch.finfo(prior.dtype).tiny
    log_q, log_p = posterior.clamp(min=tiny).log(), prior.clamp(min=tiny).log()
    dynamics = (posterior.detach() * (log_q.detach() - log_p)).sum((-2, -1))
    representation = (posterior * (log_q - log_p.detach())).sum((-2, -1))
    loss = dynamics_coef * dynamics.clamp(min=free_nats)
    return loss + representation_coef * representation.clamp(min=free_nats), dynamics.detach()


class Observed(NamedTuple):
    """The result of `RSSM.observe`."""

    states: Tensor
    """`[T, B, state_size]`, each after its observation."""
    posterior: Tensor
    """`[T, B, latents, classes]`: the probabilities that their latents were drawn with."""
    prior: Tensor
    """The latents' probabilities as predicted before the observation."""


class RSSM(nn.Module):
    """The recurrent state-space model, which predicts and infers a world model's states.

    A state is `[state_size]`: the GRU's `memory_size` numbers, and then `latents` one-hot vectors
    of `classes`. Before an episode, the state and the action are zeros.
    """

    def __init__(
        self,
        embedding_size: int,
        action_size: int,
        *,
        memory_size: int = 256,
        hidden_size: int = 128,
        latents: int = 16,
        classes: int = 16,
        blocks: int = 8,
        unimix: float = 0.01,
    ) -> None:
        super().__init__()
        self.unimix = check.number("unimix", unimix, 0.0, 1.0)
        self.latents, self.classes, self.action_size = latents, classes, action_size
        self._sizes = [memory_size, latents * classes]
        self.state_size = sum(self._sizes)
        self.from_memory, self.from_latents, self.from_action = (
            NormedMLP([size, hidden_size]) for size in (*self._sizes, action_size)
        )
        self.gru = BlockGRU(3 * hidden_size, memory_size, blocks)
        self.prior = NormedMLP([memory_size, hidden_size, hidden_size], latents * classes)
        self.posterior = NormedMLP([memory_size, hidden_size], latents * classes)
        # The rest of the posterior's first layer, which need not wait for the recurrence.
        self.evidence = nn.Linear(embedding_size, hidden_size, bias=False)
        self.evidence.weight = init_weights((hidden_size, embedding_size), embedding_size)

    def observe(
        self,
        embeddings: Tensor,
        actions: Tensor,
        starts: Tensor,
        state: Tensor | None = None,
        *,
        generator: torch.Generator | None = None,
    ) -> Observed:
        """Infer the states of `[T, B, ...]` embedded observations and the actions that led to them.

        Where `starts [T, B]` is true, the state before and the action count as zeros.
        """
        steps, rows = embeddings.shape[:2]
        check.tensor("starts", starts, (steps, rows))
        check.tensor("actions", actions, (steps, rows, self.action_size))
        fresh = starts[..., None].bool()
        state = embeddings.new_zeros(rows, self.state_size) if state is None else state
        memory, latents = state.split(self._sizes, 1)
        pushes = self.from_action(actions.masked_fill(fresh, 0.0)).unbind()
        evidence, kept = self.evidence(embeddings).unbind(), (~fresh).to(state.dtype).unbind()
        uniform = self._uniform(steps, state, generator)
        found = []
        for t in range(steps):
            memory = self._advance(memory * kept[t], latents * kept[t], pushes[t])
            probs = self._infer(memory, evidence[t])
            latents = sample_one_hot(probs, uniform[t]).flatten(1)
            found.append((memory, latents, probs))
        memory, latents, probs = map(torch.stack, zip(*found, strict=True))
        return Observed(torch.cat([memory, latents], -1), probs, self._probs(self.prior(memory)))

    def step(
        self,
        state: Tensor,
        action: Tensor,
        embedding: Tensor | None = None,
        *,
        deterministic: bool = False,
        generator: torch.Generator | None = None,
    ) -> Tensor:
        """Return the next state `[N, state_size]`, inferred from `embedding` or else predicted.

        With `deterministic`, the latents are their probabilities and not a draw.
        """
        memory, latents = state.split(self._sizes, 1)
        memory = self._advance(memory, latents, self.from_action(action))
        if embedding is None:
            probs = self._probs(self.prior(memory))
        else:
            probs = self._infer(memory, self.evidence(embedding))
        if not deterministic:
            probs = sample_one_hot(probs, self._uniform(1, state, generator)[0])
        return torch.cat([memory, probs.flatten(1)], 1)

    def imagine(
        self,
        state: Tensor,
        policy: Callable[[Tensor], Tensor],
        steps: int,
        *,
        generator: torch.Generator | None = None,
    ) -> Tensor:
        """Return `state` and the `steps` states that follow under `policy(state) -> action`.

        The result is `[steps + 1, N, state_size]`. It is differentiable, so call this with
        gradients off if the actor does not need them.
        """
        states = [state]
        for _ in range(check.integer("steps", steps, 0)):
            states.append(state := self.step(state, policy(state), generator=generator))
        return torch.stack(states)

    def _advance(self, memory: Tensor, latents: Tensor, push: Tensor) -> Tensor:
        inputs = [self.from_memory(memory), self.from_latents(latents), push]
        return self.gru(torch.cat(inputs, 1), memory)

    def _infer(self, memory: Tensor, evidence: Tensor) -> Tensor:
        return self._probs(self.posterior(memory, evidence))

    def _probs(self, logits: Tensor) -> Tensor:
        return unimix(logits.view(*logits.shape[:-1], self.latents, self.classes), self.unimix)

    def _uniform(self, steps: int, state: Tensor, generator: torch.Generator | None) -> Tensor:
        return state.new_empty(steps, state.shape[0], self.latents, 1).uniform_(generator=generator)

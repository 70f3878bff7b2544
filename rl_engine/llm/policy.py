"""A causal language model as a policy: log-probs and losses for the tokens that it chose."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from rl_engine import ops
from rl_engine.errors import UserError
from rl_engine.llm import head
from rl_engine.llm.batching import MicroBatch
from rl_engine.llm.config import LoopConfig


class DivergedError(UserError):
    """Training has ruined the weights, so they must not be saved."""

    def __init__(self, step: int, what: str) -> None:
        super().__init__(
            f"training has diverged: the model's {what} are not finite after step {step}. "
            "These weights were not saved. Start again with a lower learning rate"
        )


class Policy:
    """Holds the model in eval mode, so that no dropout sets the trainer apart from the sampler."""

    def __init__(self, model: Any, config: LoopConfig) -> None:
        self.model = model.eval()
        self.device: torch.device = model.device
        self._temperature = config.temperature
        self._bf16 = config.precision == "bf16" or (
            config.precision == "auto"
            and self.device.type == "cuda"
            and torch.cuda.is_bf16_supported(including_emulation=False)
        )

        layers = [m for m in model.modules() if isinstance(m, GradientCheckpointingLayer)]
        if config.gradient_checkpointing and not layers:
            raise UserError(f"{type(model).__name__} does not support gradient_checkpointing")
        self._recomputed = [
            layer
            for layer in layers
            if config.gradient_checkpointing or layer.gradient_checkpointing
        ]

        self._output_layer = model.get_output_embeddings()
        with torch.no_grad():
            ids = self.probe_ids(2, 5)
            forward = partial(self._forward, ids)
            logits = forward()
            _check_logits(logits, ids)
            self.linear_head = head.find_linear_head(self._output_layer, forward, logits)
            self._can_select = self.linear_head is not None or head.can_select(
                self._output_layer, forward, logits
            )

    def hidden_states(self, batch: MicroBatch) -> Tensor:
        """`[N, H]`: the input of the head at the places that predict the trained tokens."""
        with self.autocast(), self._checkpointing():
            hidden = head.hidden_states(self._output_layer, partial(self._forward, batch.input_ids))
        hidden = hidden.flatten(0, 1)[batch.predictors]
        return hidden.bfloat16() if self._bf16 else hidden

    def logprobs(self, batch: MicroBatch) -> tuple[Tensor, Tensor]:
        """Differentiable log-probs and entropies `[N]` of the trained tokens."""
        if (linear := self.linear_head) is None:
            logits = self._logits(batch)
            return ops.logprob_entropy(logits, batch.tokens, temperature=self._temperature)
        return ops.linear_logprob_entropy(
            self.hidden_states(batch),
            linear.layer.weight,
            batch.tokens,
            temperature=self._temperature,
            **linear.options,
        )

    def loss(
        self, batch: MicroBatch, old_logprobs: Tensor | None, advantages: Tensor, **options: Any
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """`ops.policy_loss` with these options; its stats also hold `logprobs` and `entropy`."""
        if (linear := self.linear_head) is None:
            logprobs, entropy = self.logprobs(batch)
            loss, stats = ops.policy_loss(
                logprobs, old_logprobs, advantages, entropy=entropy, **options
            )
            return loss, {**stats, "logprobs": logprobs.detach(), "entropy": entropy.detach()}
        return ops.linear_policy_loss(
            self.hidden_states(batch),
            linear.layer.weight,
            batch.tokens,
            old_logprobs,
            advantages,
            temperature=self._temperature,
            **linear.options,
            **options,
        )

    def snapshot(self) -> dict[str, Tensor]:
        """A copy of the trainable weights: with an adapter, the frozen base is not copied."""
        parameters = self.model.named_parameters()
        return {name: p.detach().clone() for name, p in parameters if p.requires_grad}

    @contextmanager
    def frozen_as(self, snapshot: Mapping[str, Tensor]) -> Iterator[None]:
        """Run with the weights of a snapshot, and no gradients. Nothing is copied."""
        own = [(p, p.data, snapshot[n]) for n, p in self.model.named_parameters() if n in snapshot]
        try:
            for parameter, _, other in own:
                parameter.data = other
            with torch.no_grad():
                yield
        finally:
            for parameter, data, _ in own:
                parameter.data = data

    def autocast(self) -> AbstractContextManager[Any]:
        return torch.autocast(self.device.type, torch.bfloat16) if self._bf16 else nullcontext()

    def probe_ids(self, rows: int, length: int) -> Tensor:
        """Fixed tokens for experiments on the model, from the ordinary part of its vocabulary."""
        size = self.model.config.get_text_config().vocab_size
        ids = torch.arange(rows * length, device=self.device) * 7 % max(size // 2, 1) + size // 8
        return ids.view(rows, length)

    def _forward(self, input_ids: Tensor) -> Tensor:
        # With padding on the right, a mask that hides nothing is exact and keeps the causal kernel.
        mask = torch.ones_like(input_ids)
        output = self.model(
            input_ids=input_ids, attention_mask=mask, use_cache=False, return_dict=True
        )
        return getattr(output, "logits", None)  # type: ignore[return-value]

    def _logits(self, batch: MicroBatch) -> Tensor:
        forward = partial(self._forward, batch.input_ids)
        with self.autocast(), self._checkpointing():
            if self._can_select:
                return head.logits_at(self._output_layer, forward, batch.predictors)
            return forward().flatten(0, 1)[batch.predictors]

    @contextmanager
    def _checkpointing(self) -> Iterator[None]:
        """transformers' own checkpointing needs train mode, which would bring dropout with it."""
        layers = self._recomputed if torch.is_grad_enabled() else []
        patched = [vars(layer).get("forward") for layer in layers]
        for layer in layers:
            layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)
        try:
            yield
        finally:
            for layer, forward in zip(layers, patched, strict=True):
                del layer.forward
                if forward is not None:
                    layer.forward = forward


def _check_logits(logits: Tensor | None, ids: Tensor) -> None:
    if logits is None or logits.shape[:-1] != ids.shape:
        raise UserError(
            "the model does not give one row of logits for each token. It must be a causal "
            "language model, as from AutoModelForCausalLM, with no virtual prompt tokens"
        )
    if logits.isnan().any():
        raise UserError("the model gives NaN logits before any training; its weights are damaged")

"""What DQN's and SAC's chains of kernels share: when one may serve, and the TD loss."""

import abc
from typing import Any

import numpy as np
from torch import Tensor

from rl_engine.algorithms._off_policy import Sample
from rl_engine.algorithms.gradient_step import all_trainable
from rl_engine.backends.selection import forced
from rl_engine.nn.fast_paths import Snapshot, is_unmodified


class TDChain(abc.ABC):
    def __init__(self, algorithm: Any) -> None:
        self._algorithm, self._prepared_for = algorithm, Snapshot()
        self._optimizers = {name: x for name, (x, _) in algorithm._optimizers.items()}
        self._trained: list[Tensor] = [
            p for x in self._optimizers.values() for p in x._parameters.values()
        ]

    def fits(self, sample: Sample) -> bool:
        """Whether the kernels can serve, and nothing that they skip is overridden or frozen."""
        algorithm = self._algorithm
        skipped = algorithm, algorithm.values, *self._optimizers.values()
        key = sample["rewards"].shape, forced(), algorithm.config, *skipped, *self._networks()
        if not self._prepared_for.matches(*key):
            self._huber = algorithm.config.huber
            plain = algorithm.values.width == 1 and is_unmodified(*skipped)
            self._serves = plain and self._prepare(sample)
            self._prepared_for = Snapshot(*key)
        return self._serves and all_trainable(self._trained)

    def _loss(self, errors: np.ndarray, sample: Sample) -> tuple[np.floating, np.ndarray]:
        """For `errors [N]` or `[critics, N]`: the sum of the critics' losses, and its slopes."""
        # Both losses are slope * (error - slope / 2), times 2 for the square.
        held = np.minimum(np.maximum(errors, -1), 1) if self._huber else errors
        slopes = held * ((1 if self._huber else 2) / errors.shape[-1])
        if "weights" in sample:
            slopes *= sample["weights"].numpy()
        return np.vdot(slopes, errors - held / 2), slopes

    @abc.abstractmethod
    def _networks(self) -> tuple[Any, ...]:
        """The algorithm's networks that the chain stands in for."""

    @abc.abstractmethod
    def _prepare(self, sample: Sample) -> bool:
        """Make the buffers for samples of this size, or return False if the chain cannot serve."""

"""Applies the transforms that `envs.wrap` puts on an env to stored steps."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from gymnasium import Space
from torch import Tensor

from rl_engine import ops
from rl_engine.datasets.loading import Episode
from rl_engine.envs import EnvConfig, ObservationPipeline, space_layout
from rl_engine.envs.transforms.moments import Moments, inverse_deviation
from rl_engine.envs.transforms.normalization import can_normalize
from rl_engine.nested import Nested, apply, leaves

_REWARD_CLIP = 10.0  # as in NormalizeRewards


class SequencePreprocessor:
    """Normalises and stacks raw `[T, B, ...]` observations. Each call continues the last."""

    def __init__(self, pipeline: ObservationPipeline) -> None:
        self.pipeline = pipeline
        self._frames: Nested | None = None

    def __call__(self, observations: Nested, starts: Tensor) -> Nested:
        pipeline = self.pipeline
        seen = pipeline.normalize(observations)
        if pipeline.frame_stack == 1:
            return seen
        stacks = []
        for t in range(len(starts)):
            frame = apply(lambda x: x[t], seen)  # noqa: B023 (called at once)
            self._frames = pipeline.stack(frame, self._frames, starts[t])
            stacks.append(self._frames)
        return apply(lambda *steps: torch.stack(steps), *stacks)

    def state_dict(self) -> dict[str, Any]:
        return {} if self._frames is None else {"frames": self._frames}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._frames = state.get("frames")


class EpisodeTransforms:
    """Applies `config`'s transforms to episodes, with statistics measured on all `episodes`."""

    def __init__(
        self, episodes: Iterable[Episode], space: Space[Any], config: EnvConfig, gamma: float
    ) -> None:
        self.pipeline, self._config = ObservationPipeline(space, config), config
        self._reward_gain: Tensor | None = None
        if config.normalize_observations or config.normalize_rewards:
            self._measure(episodes, space, gamma)

    def __call__(self, episode: Episode) -> Episode:
        config, rewards = self._config, episode["rewards"]
        if self._reward_gain is not None:
            rewards = (rewards * self._reward_gain).clamp(-_REWARD_CLIP, _REWARD_CLIP)
        rewards = rewards * config.reward_scale
        if config.reward_clip is not None:
            rewards = rewards.clamp(-config.reward_clip, config.reward_clip)
        if not self.pipeline.statistics and config.frame_stack == 1:
            return episode | {"rewards": rewards}
        pair = episode["observations"], episode["next_observations"]
        whole = apply(lambda now, then: torch.cat([now, then[-1:]]), *pair)
        seen = SequencePreprocessor(self.pipeline)(
            whole, torch.zeros((len(rewards) + 1, 1), dtype=torch.bool)
        )
        now, then = apply(lambda x: x[:-1], seen), apply(lambda x: x[1:], seen)
        return episode | {"observations": now, "next_observations": then, "rewards": rewards}

    def _measure(self, episodes: Iterable[Episode], space: Space[Any], gamma: float) -> None:
        host, normalizes = torch.device("cpu"), self._config.normalize_observations
        parts = [
            Moments(leaf.shape, host, spikes=True) if normalizes and can_normalize(leaf) else None
            for _, leaf in space_layout.leaf_spaces(space, "")
        ]
        returns = Moments((), host)
        for episode in episodes:
            for moments, x in zip(parts, leaves(episode["observations"]), strict=True):
                if moments:
                    moments.update(x[:, 0])
            if self._config.normalize_rewards:
                # The discounted return so far is the return to come of the episode run backwards.
                backwards = episode["rewards"].flip(0)
                _, sums = ops.gae(backwards, backwards * 0, dim=0, gamma=gamma, lam=1.0)
                returns.update(sums[:, 0])
        self.pipeline.load_state_dict(
            {
                f"statistics.{i}.{name}": getattr(moments, name)
                for i, moments in enumerate(filter(None, parts))
                for name in ("mean", "var")
            }
        )
        if self._config.normalize_rewards:
            self._reward_gain = inverse_deviation(returns.var)

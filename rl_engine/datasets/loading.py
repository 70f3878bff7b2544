"""Loads a dataset's episodes into a replay buffer, and plays them back in order."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from rl_engine.datasets.dataset import Dataset, Source
from rl_engine.errors import UserError
from rl_engine.nested import Nested, apply
from rl_engine.replay import Replay, ReplayConfig, Transitions
from rl_engine.replay.index import START
from rl_engine.replay.readers import Gamma
from rl_engine.replay.storage import Folder

Episode = dict[str, Nested]


def load_replay(
    data: Dataset | Source | Sequence[Source],
    config: ReplayConfig | None = None,
    *,
    gamma: Gamma = 0.99,
    seed: int = 0,
    device: torch.device | str = "cpu",
    folder: Folder = None,
    history: int = 1,
    prepare: Callable[[Episode], Episode] | None = None,
) -> Replay:
    """Load every step of `data` into a `Replay` of one env, which is sized to hold them.

    `prepare` may change each `[T, 1, ...]` episode on its way in, or add keys to it. The other
    keywords are those of `Replay`.
    """
    data = data if isinstance(data, Dataset) else Dataset(data)
    size = data.steps + len(data) + history + 2  # A final observation takes a slot too.
    config = dataclasses.replace(config or ReplayConfig(), buffer_size=size)
    replay = Replay(config, gamma=gamma, seed=seed, device=device, folder=folder, history=history)
    for episode in data:
        replay.add(prepare(episode) if prepare else episode)
    return replay


class FingerprintCheck:
    """A checkpoint's record of an input that is read again on resuming, and must not change."""

    def __init__(self, what: str, fingerprint: str) -> None:
        self._what, self._fingerprint = what, fingerprint

    def state_dict(self) -> dict[str, Any]:
        return {"fingerprint": self._fingerprint}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state["fingerprint"] != self._fingerprint:
            raise UserError(
                f"cannot resume: {self._what} has changed since the run began. Restore it, or "
                "start a new run"
            )


class EpisodeStreams:
    """Gives `[length, columns, ...]` batches of the episodes that `load_replay` loaded.

    It serves a recurrent network, which must see each episode from its start. Each column plays
    whole episodes, drawn at random, and continues in the next batch.
    """

    def __init__(self, replay: Replay, length: int, columns: int, seed: int) -> None:
        assert replay.ring is not None
        index, self._length = replay.ring.index, length
        self._slots = np.flatnonzero(index.is_step(np.arange(index.size)))
        self._starts = index.flags[self._slots] & START != 0
        self._edges = np.append(np.flatnonzero(self._starts), len(self._slots))
        self._reader = Transitions(replay.ring, gamma=replay.gamma)
        self._random = np.random.default_rng(seed)
        self._spans = [[0, 0] for _ in range(columns)]  # the steps that each has left to play

    def __next__(self) -> dict[str, Nested]:
        steps = np.stack([self._take(span) for span in self._spans], 1)
        rows = self._reader.read(self._slots[steps.ravel()])
        batch = apply(lambda x: x.unflatten(0, steps.shape), rows)
        return batch | {"starts": torch.from_numpy(self._starts[steps])}

    def state_dict(self) -> dict[str, Any]:
        return {"random": self._random.bit_generator.state, "spans": np.array(self._spans)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._random.bit_generator.state, self._spans = state["random"], state["spans"].tolist()

    def _take(self, span: list[int]) -> list[int]:
        steps: list[int] = []
        while missing := self._length - len(steps):
            if span[0] == span[1]:
                episode = self._random.integers(len(self._edges) - 1)
                span[:] = self._edges[episode : episode + 2].tolist()
            stop = min(span[0] + missing, span[1])
            steps += range(span[0], stop)
            span[0] = stop
        return steps

"""Minari datasets as a checked stream of episodes."""

import hashlib
import logging
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import Space
from gymnasium.spaces import Box, MultiBinary, MultiDiscrete

from rl_engine.datasets.header import DatasetHeader, read_header
from rl_engine.datasets.reading import open_episodes, read_episode
from rl_engine.envs import space_layout
from rl_engine.errors import UserError
from rl_engine.nested import Nested, apply, named_leaves
from rl_engine.settings import MayMove, Settings
from rl_engine.user_code import describe

_log = logging.getLogger(__name__)
Source = str | os.PathLike[str]


@dataclass(frozen=True, kw_only=True)
class DataConfig(Settings):
    """The recorded episodes to learn from."""

    data: MayMove[tuple[str, ...]] = ()
    """Minari datasets to mix, each as its folder or as the id of one that is on this machine."""
    clip_actions: bool = False
    """Clip real actions that lie beyond their bounds, rather than refusing them."""

    def __post_init__(self) -> None:
        given: Any = self.data
        if isinstance(given, str | os.PathLike):
            given = [given]
        if isinstance(given, list | tuple):
            object.__setattr__(self, "data", tuple(map(anchored, given)))
        super().__post_init__()
        self._require("data", all(self.data), "folders or ids, none of them empty")


def anchored(source: Any) -> Any:
    """Make a path that exists absolute, so that a run resumes from any working directory."""
    if not isinstance(source, str | os.PathLike):
        return source
    path = os.path.expanduser(text := os.fspath(source))
    return os.path.abspath(path) if os.path.exists(path) else text


class _Summary(NamedTuple):
    returns: list[float]
    fingerprint: str


class Dataset:
    """The episodes of one or more Minari datasets, each named by its folder or its local id.

    The spaces are those of the env that the episodes must fit, by default the first dataset's own.
    Only the headers are read at once. Each pass reads the episodes again, and raises a `UserError`
    that names the episode and the field if one is invalid.
    """

    def __init__(
        self,
        sources: Source | Sequence[Source],
        observation_space: Space[Any] | None = None,
        action_space: Space[Any] | None = None,
        *,
        action_masks: bool = True,
        clip_actions: bool = False,
    ) -> None:
        names = [sources] if isinstance(sources, str | os.PathLike) else sources
        if not isinstance(names, Sequence) or not all(
            isinstance(x, str | os.PathLike) for x in names
        ):
            raise UserError(f"data must be folders or ids of datasets, got {sources!r:.200}")
        if not names:
            raise UserError("name at least one dataset, with --data")
        self._headers = [read_header(name) for name in names]
        self.observation_space = common_space(self._headers, "observation", observation_space)
        self.action_space = common_space(self._headers, "action", action_space)
        if texts := sorted({path for header in self._headers for path in header.texts}):
            _log.warning("no network here reads text, so %s is left out", " and ".join(texts))
        self.steps = sum(header.steps for header in self._headers)
        """The number of transitions in all episodes."""
        self._options: dict[str, Any] = {"masked": action_masks, "clip": clip_actions}
        self._summary: _Summary | None = None

    def __len__(self) -> int:
        return sum(header.episodes for header in self._headers)

    def __iter__(self) -> Iterator[dict[str, Nested]]:
        """Yield each episode as a collector's batch of one env, `[T, 1, ...]`.

        An episode that ends with neither flag is "truncated", since its task could have gone on.
        """

        def tensor(x: np.ndarray) -> torch.Tensor:
            return torch.from_numpy(np.require(x, requirements=["C", "W"]))[:, None]

        for episode in self._arrays():
            batch = apply(tensor, episode)
            for name in sorted(batch.keys() & {"observations", "action_masks"}):
                batch[f"next_{name}"] = apply(lambda x: x[1:], batch[name])
                batch[name] = apply(lambda x: x[:-1], batch[name])
            yield batch | {"starts": tensor(np.arange(len(episode["rewards"])) == 0)}

    @property
    def returns(self) -> list[float]:
        """Each episode's sum of rewards."""
        return self._summarized().returns

    @property
    def fingerprint(self) -> str:
        """A hash of the episodes in their order, whatever folder or format holds them."""
        return self._summarized().fingerprint

    def _summarized(self) -> _Summary:
        if self._summary is None:
            for _ in self._arrays():
                pass
        assert self._summary is not None
        return self._summary

    def _arrays(self) -> Iterator[dict[str, Nested]]:
        digest, returns, masked = hashlib.sha256(), [], None
        for header in self._headers:
            for where, episode in self._episodes(header):
                arrays = named_leaves(episode, "")
                parts = [name for name in arrays if name.startswith("action_masks")]
                if parts != (masked := parts if masked is None else masked):
                    has, had = (", ".join(x) or "no action masks" for x in (parts, masked))
                    raise UserError(
                        f"{where} has {has}, and the first episode has {had}; --no-action-masks "
                        "ignores the masks"
                    )
                for name in sorted(arrays):
                    digest.update(f"{name}{arrays[name].shape}".encode())
                    digest.update(np.ascontiguousarray(arrays[name]).data)
                returns.append(float(episode["rewards"].sum(dtype=np.float64)))
                yield episode
        self._summary = _Summary(returns, digest.hexdigest())

    def _episodes(self, header: DatasetHeader) -> Iterator[tuple[str, dict[str, Nested]]]:
        spaces, steps = (self.observation_space, self.action_space), 0
        with open_episodes(header) as fields:
            for number in range(header.episodes):
                where = f"dataset {header.name}: episode {number}"
                try:
                    episode = read_episode(fields(number), *spaces, **self._options)
                except space_layout.EnvError as error:
                    raise UserError(f"{where} has {error}") from None
                except UserError:
                    raise
                except (OSError, ValueError, KeyError, RuntimeError) as error:
                    raise UserError(f"{where} cannot be read: {describe(error)}") from error
                if (steps := steps + len(episode["rewards"])) > header.steps:
                    raise UserError(
                        f"{where} ends at step {steps:,}, past the total_steps of {header.steps:,} "
                        "in metadata.json"
                    )
                yield where, episode
        if steps < header.steps:
            raise UserError(
                f"dataset {header.name} is cut short: its episodes hold {steps:,} steps, and "
                f"metadata.json has a total_steps of {header.steps:,}"
            )


def common_space(headers: list[DatasetHeader], kind: str, wanted: Space[Any] | None) -> Space[Any]:
    """Return the "observation" or "action" space that all datasets and `wanted` agree on."""
    owner = "the env"
    for header in headers:
        if (space := getattr(header, f"{kind}_space")) is None:
            continue
        if wanted is None:
            wanted, owner = space, f"dataset {header.name}"
        theirs, ours = (dict(space_layout.leaf_spaces(x, f"{kind}s")) for x in (space, wanted))
        for name in theirs | ours:
            if not _alike(theirs.get(name), ours.get(name), bounds=kind == "action"):
                has, needs = (x.get(name, "nothing") for x in (theirs, ours))
                raise UserError(
                    f"dataset {header.name} has another {kind} space than {owner}: from episode 0 "
                    f"on, its {name} are {has}, where {owner} has {needs}"
                )
    if wanted is None:
        raise UserError(f"dataset {headers[0].name} does not give its {kind} space. Give --env")
    return wanted


def _alike(a: Any, b: Any, *, bounds: bool) -> bool:
    """Whether two leaf spaces match. Bounds matter for actions, but may vary for observations."""
    if a is None or b is None or a.shape != b.shape:
        return False
    if isinstance(a, Box) and isinstance(b, Box):
        if not bounds:
            return space_layout.dtype_name(a) == space_layout.dtype_name(b)
        return np.allclose(a.low, b.low, 1e-6) and np.allclose(a.high, b.high, 1e-6)
    for kind, names in ((MultiBinary, ()), (MultiDiscrete, ("nvec", "start"))):
        if isinstance(a, kind) or isinstance(b, kind):
            same = isinstance(a, kind) and isinstance(b, kind)
            return same and all(np.array_equal(getattr(a, x), getattr(b, x)) for x in names)
    return not isinstance(a, Box) and not isinstance(b, Box) and (a.n, a.start) == (b.n, b.start)

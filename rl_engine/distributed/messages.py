"""The messages between a trainer and its samplers, and their encoding as bytes.

A message is one safetensors file with JSON in its header. Its tree is written as a checkpoint's is,
so reading it cannot run code.
"""

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor

from rl_engine.nested import Nested, named_leaves
from rl_engine.runs import serialization

FORMAT_VERSION = 1
Statistics = dict[str, dict[str, Tensor]]
"""The `mean`, `var` and `count` of each normaliser, by its name."""


class PayloadError(ValueError):
    """The bytes are incomplete, or `encode` did not write them."""


def encode(tree: Any, meta: Mapping[str, Any] | None = None) -> bytes:
    """Encode dicts, lists and tuples of tensors, arrays and JSON values. `meta` must be JSON."""
    encoder = serialization.TreeEncoder()
    content = {"format": FORMAT_VERSION, "tree": encoder.encode(tree, ""), "meta": dict(meta or {})}
    text = json.dumps(content, separators=(",", ":"))
    return save(serialization.staged(encoder.tensors), {"rl_engine": text})


def decode(data: bytes) -> tuple[Any, dict[str, Any]]:
    """Return the tree, with new tensors on the CPU, and the meta. Raises `PayloadError`."""
    try:
        tensors = load(data)  # which checks the header, so it comes first
        header = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])
        content = json.loads(header["__metadata__"]["rl_engine"])
        if content["format"] != FORMAT_VERSION:
            raise ValueError(f"it has format {content['format']!r}, not {FORMAT_VERSION}")
        return serialization.decode_tree(content["tree"], tensors), dict(content["meta"])
    except (SafetensorError, ValueError, LookupError, TypeError, RuntimeError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error)
        raise PayloadError(f"not a payload of this rl-engine: {cause:.200}") from None


class PolicyWeights(NamedTuple):
    """Everything that a sampler needs to act as the trainer now would."""

    version: int
    """How many batches the trainer had taken by then."""
    env_steps: int
    """The env steps of all samplers. Exploration's schedules follow it."""
    network: dict[str, Tensor]
    statistics: Statistics
    algorithm: dict[str, Any] | None = None
    """The name and the whole state of a user's class. None for a built-in algorithm."""

    def encode(self) -> bytes:
        tree: dict[str, Any] = {"network": self.network, "statistics": self.statistics}
        if self.algorithm is not None:
            tree["algorithm"] = self.algorithm
        return encode(tree, {"version": self.version, "env_steps": self.env_steps})

    @classmethod
    def decode(cls, data: bytes) -> "PolicyWeights":
        return _read(cls, "weights", data, {"version": int, "env_steps": int})


class Trajectory(NamedTuple):
    """One batch from one sampler."""

    sampler: str
    """The sampler's name, which is unique unless it was resumed from another's state."""
    sequence: int
    """Its number among the sampler's, from 0. The next one continues the same episodes."""
    version: int
    """The version of the weights that made it."""
    episodes: int
    """How many episodes ended in it."""
    returns: list[float]
    """The returns of the last of those episodes, up to 20. `lengths` matches it."""
    lengths: list[int]
    batch: dict[str, Nested]
    """`[T, B, ...]`, as a `Collector` gives it."""
    statistics: Statistics
    """The normaliser statistics of this batch alone."""
    sums: Sequence[float] = ()
    """The sums of all its episodes' returns and lengths. Stored trajectories may lack it."""

    @property
    def width(self) -> int:
        """The number of envs."""
        return self.batch["starts"].shape[1]

    @property
    def env_steps(self) -> int:
        """The number of transitions in the batch."""
        valid = self.batch.get("valid")
        return int(self.batch["starts"].numel() if valid is None else valid.sum())

    def encode(self) -> bytes:
        meta = self._asdict()
        return encode({name: meta.pop(name) for name in ("batch", "statistics")}, meta)

    @classmethod
    def decode(cls, data: bytes) -> "Trajectory":
        """Decode one, or raise `PayloadError`. It is not checked against the run's spaces."""
        counts = dict.fromkeys(("sequence", "version", "episodes"), int)
        found = _read(
            cls, "trajectory", data, {"sampler": str, "returns": list, "lengths": list, **counts}
        )
        leaves = named_leaves(found.batch, "batch")
        if not all(isinstance(x, Tensor) for x in leaves.values()) or "batch.starts" not in leaves:
            raise PayloadError("its batch is not tensors with starts among them")
        lead = leaves["batch.starts"].shape
        if len(lead) != 2 or not lead.numel() or any(x.shape[:2] != lead for x in leaves.values()):
            raise PayloadError("its batch is not [T, B, ...] throughout")
        if not isinstance(found.sums, list | tuple) or len(found.sums) not in (0, 2):
            raise PayloadError("its sums are not those of returns and lengths")
        scores = *found.returns, *found.lengths, *found.sums
        numbers = all(isinstance(x, int | float) for x in scores)
        if not numbers or not len(found.returns) == len(found.lengths) == min(found.episodes, 20):
            raise PayloadError("its returns and lengths are not those of its episodes")
        return found


def _read(kind: Any, what: str, data: bytes, types: Mapping[str, type]) -> Any:
    tree, meta = decode(data)
    rest = set(kind._fields) - types.keys() - kind._field_defaults.keys()
    optional = {"algorithm"}.intersection(kind._fields)
    fits = isinstance(tree, dict) and tree.keys() - optional == rest
    fits = fits and all(isinstance(part, dict) for part in tree.values())
    if not fits or any(type(meta.get(name)) is not wanted for name, wanted in types.items()):
        raise PayloadError(f"not the {what} of this rl-engine")
    named = [*types, *(name for name in kind._field_defaults.keys() - optional if name in meta)]
    return kind(**tree, **{name: meta[name] for name in named})

"""Saves a nested state as `state.json` plus safetensors files. Loading it cannot run code.

In the JSON, scalars and lists are written as they are, and anything else is `{kind: content}`.
`write` records only the name of a tensor that is sharded over ranks, and each rank adds its own
rows with `write_shards`.
"""

import json
import math
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file, save_file

# Tensors that need a copy (on a GPU, strided or overlapping) are staged one file at a time.
SHARD_BYTES = 1 << 30


def write(folder: Path, state: Any, *, with_shards: bool = False) -> None:
    """Write `state` into `folder`. Sharded tensors are refused unless `with_shards` is set."""
    encoder = TreeEncoder()
    tree = encoder.encode(state, "state")
    if encoder.sharded and not with_shards:
        name = next(iter(encoder.sharded))
        raise TypeError(f"one process cannot save {name}, which is sharded; give its full_tensor()")
    (folder / "state.json").write_text(json.dumps(tree, allow_nan=False))
    for index, shard in enumerate(_files(encoder.tensors)):
        save_file(staged(shard), folder / f"tensors-{index:05d}.safetensors")


def write_shards(folder: Path, state: Any, rank: int) -> None:
    """Write this rank's rows of the sharded tensors in `state`."""
    from rl_engine.runs import shards

    encoder = TreeEncoder()
    encoder.encode(state, "state")
    shards.write(folder, list(_files(encoder.sharded, lambda x: x.to_local().nbytes)), rank)


def read(
    folder: Path, *, copy: bool, empty: Callable[..., Any] = torch.empty, only: str | None = None
) -> Any:
    """Read a state onto the CPU. Without `copy`, its tensors are mapped from the files.

    A tensor that was sharded is read into `empty(shape, dtype=)`. `only` keeps one key of a dict.
    """
    tensors: dict[str, torch.Tensor] = {}
    for file in folder.glob("tensors-*.safetensors"):
        tensors |= {name: t.clone() if copy else t for name, t in load_file(file).items()}
    unfilled: dict[str, torch.Tensor] = {}

    def allocated(node: dict[str, Any]) -> dict[str, Any]:
        if "sharded" in node:
            name, shape, dtype = node["sharded"]
            if only is None or name.startswith(f"state/{only}/"):
                if name not in unfilled:
                    unfilled[name] = empty(shape, dtype=getattr(torch, dtype))
                return {"tensor": name}
        return node

    tree = json.loads((folder / "state.json").read_text(), object_hook=allocated)
    if only is not None:
        tree = {"dict": [pair for pair in tree["dict"] if pair[0] == only]}
    if unfilled:
        from rl_engine.runs import shards

        shards.fill(folder, unfilled)
    return decode_tree(tree, tensors | unfilled)


class TreeEncoder:
    """Splits a nested state into a JSON tree, which `encode` returns, and named `tensors`."""

    def __init__(self) -> None:
        self.tensors: dict[str, torch.Tensor] = {}
        self.sharded: dict[str, torch.Tensor] = {}
        self._names: dict[Any, str] = {}

    def encode(self, value: Any, path: str) -> Any:
        if isinstance(value, np.generic):
            value = value.item()
        if isinstance(value, float) and not math.isfinite(value):
            return {"float": str(value)}
        if value is None or isinstance(value, (int, float, str)):
            return value
        if isinstance(value, torch.Tensor) and hasattr(value, "device_mesh"):
            # Tied tensors are recognised by their storage, as a rank with no rows has no address.
            name = self._names.setdefault(value.to_local().untyped_storage(), path)  # type: ignore[attr-defined]
            self.sharded[name] = value.detach()
            return {"sharded": [name, value.shape, str(value.dtype).removeprefix("torch.")]}
        if isinstance(value, torch.Tensor):
            return {"tensor": self._store(value.detach(), path)}
        if isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
            flat = np.require(value, requirements=["C", "W"]).reshape(-1)
            data = torch.from_numpy(flat.view(np.uint8))
            return {"array": [self._store(data, path), value.dtype.str, value.shape]}
        if isinstance(value, Mapping):
            pairs = [
                [self.encode(k, path), self.encode(v, f"{path}/{k}")] for k, v in value.items()
            ]
            return {"dict": pairs}
        if isinstance(value, (list, tuple)):
            items = [self.encode(item, f"{path}/{i}") for i, item in enumerate(value)]
            return {"tuple": items} if isinstance(value, tuple) else items
        raise TypeError(f"a checkpoint cannot hold {path}, which is a {type(value).__name__}")

    def _store(self, tensor: torch.Tensor, name: str) -> str:
        """Record a tensor and return its name. Tied tensors are stored once, and stay tied."""
        view = (tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride())
        if view not in self._names:
            name = name.encode(errors="replace").decode()
            while name in self.tensors:  # the keys 1 and "1" have one path
                name += "_"
            self._names[view], self.tensors[name] = name, tensor
        return self._names[view]


def decode_tree(node: Any, tensors: dict[str, torch.Tensor]) -> Any:
    """Rebuild the state that `TreeEncoder` split."""
    match node:
        case list():
            return [decode_tree(item, tensors) for item in node]
        case {"dict": pairs}:
            return dict(decode_tree(pairs, tensors))
        case {"tuple": items}:
            return tuple(decode_tree(items, tensors))
        case {"float": text}:
            return float(text)
        case {"tensor": name}:
            return tensors[name]
        case {"array": [name, dtype, shape]}:
            return np.frombuffer(tensors[name].numpy(), dtype).reshape(shape)
    return node


def _files(
    tensors: dict[str, torch.Tensor], nbytes: Callable[[Any], int] = lambda x: x.nbytes
) -> Iterator[dict[str, torch.Tensor]]:
    """Group the tensors into files of up to `SHARD_BYTES`."""
    shard: dict[str, torch.Tensor] = {}
    size = 0
    for name, tensor in tensors.items():
        if shard and size + nbytes(tensor) > SHARD_BYTES:
            yield shard
            shard, size = {}, 0
        shard[name] = tensor
        size += nbytes(tensor)
    if shard:
        yield shard


def staged(shard: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Return the tensors as safetensors needs them: on the host, contiguous and not overlapping."""
    staged = {name: tensor.cpu().contiguous() for name, tensor in shard.items()}
    end = 0
    for name, tensor in sorted(staged.items(), key=lambda item: item[1].data_ptr()):
        if tensor.data_ptr() < end or not tensor.numel():
            staged[name] = tensor.clone()
        else:
            end = tensor.data_ptr() + tensor.nbytes
    return staged

"""Stores a policy's weights and normaliser in one safetensors file, which needs no checkpoint."""

import hashlib
import json
import zlib
from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor, contiguous_format, nn, uint8

from rl_engine.errors import UserError
from rl_engine.loops.policy import Policy
from rl_engine.runs.attributes import restore_layers, save_layers
from rl_engine.runs.serialization import TreeEncoder, decode_tree

LATEST, BEST = "policy.safetensors", "best.safetensors"
_ATTRIBUTES = "attributes"
"""The tensor that holds, as JSON, what a user's layers keep beside their `state_dict`. The names
of the tensors that it refers to begin with its own."""


def policy_tensors(policy: Policy) -> dict[str, Tensor]:
    """Return a copy, on the CPU, of the policy's weights, normaliser and plain attributes."""
    return _copied(_modules(policy).state_dict()) | attribute_tensors(policy.actor, policy.device)


def attribute_tensors(actor: nn.Module, device: torch.device) -> dict[str, Tensor]:
    """Return a copy of what the user's layers in `actor` keep beside their `state_dict`."""
    if not (state := save_layers(actor, device)):
        return {}
    encoder = TreeEncoder()
    text = bytearray(json.dumps(encoder.encode(state, _ATTRIBUTES)).encode())
    return _copied({_ATTRIBUTES: torch.frombuffer(text, dtype=uint8), **encoder.tensors})


def encode(tensors: dict[str, Tensor], when: Mapping[str, int]) -> bytes:
    """Return the file's bytes. `when` holds the step counts at which the weights were taken."""
    # The metadata has one key, since safetensors writes several in no fixed order.
    return save(tensors, {"when": json.dumps(dict(when, crc32=_checksum(tensors)))})


def fingerprint(policy: Policy) -> str:
    """Return a hash of the policy's weights and normaliser."""
    weights = _copied(_modules(policy).state_dict())
    return hashlib.sha256(save(weights, {"when": "{}"})).hexdigest()


def read(file: Path) -> tuple[dict[str, Tensor], dict[str, int]]:
    """Return the tensors and the `when` that `encode` was given."""
    try:
        with safe_open(file, "pt") as content:
            names = content.keys()
            tensors = {name: content.get_tensor(name) for name in names}
            when = dict(json.loads(content.metadata()["when"]))
        if when.pop("crc32", None) not in (None, _checksum(tensors)):  # Format 1 may have none.
            raise ValueError("it is damaged, and does not match its checksum")
        return tensors, when
    except (SafetensorError, OSError, ValueError, KeyError, TypeError) as error:
        raise UserError(
            f"cannot read {file}: {error}. Resuming the run writes it again from its checkpoint"
        ) from None


def load_into(policy: Policy, tensors: Mapping[str, Tensor]) -> None:
    """Load the result of `policy_tensors` into `policy`."""
    weights = {name: x for name, x in tensors.items() if not name.startswith(_ATTRIBUTES)}
    try:
        _modules(policy).load_state_dict(weights)
    except RuntimeError as error:
        cause = " ".join(str(error).split()[6:])
        raise UserError(f"the saved weights do not fit this network: {cause:.400}") from None
    if _ATTRIBUTES in tensors:
        state = decode_tree(json.loads(tensors[_ATTRIBUTES].numpy().tobytes()), dict(tensors))
        restore_layers(policy.actor, state, policy.device)


def _copied(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name: x.cpu().clone(memory_format=contiguous_format) for name, x in tensors.items()}


def _checksum(tensors: Mapping[str, Tensor]) -> int:
    checksum = 0
    for name, tensor in sorted(tensors.items()):
        checksum = zlib.crc32(name.encode(), checksum)
        if tensor.numel():
            checksum = zlib.crc32(tensor.reshape(-1).view(uint8).numpy().data, checksum)
    return checksum


def _modules(policy: Policy) -> nn.Module:
    return nn.ModuleDict({"actor": policy.actor, "pipeline": policy.pipeline})

"""Stores a policy's weights and normaliser in one safetensors file, which needs no checkpoint."""

import hashlib
import json
import zlib
from collections.abc import Mapping
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor, contiguous_format, nn, uint8

from rl_engine.errors import UserError
from rl_engine.loops.policy import Policy

LATEST, BEST = "policy.safetensors", "best.safetensors"


def policy_tensors(policy: Policy) -> dict[str, Tensor]:
    """Return a copy, on the CPU, of the policy's weights and normaliser."""
    state = _modules(policy).state_dict()
    return {name: x.cpu().clone(memory_format=contiguous_format) for name, x in state.items()}


def encode(tensors: dict[str, Tensor], when: Mapping[str, int]) -> bytes:
    """Return the file's bytes. `when` holds the step counts at which the weights were taken."""
    # The metadata has one key, since safetensors writes several in no fixed order.
    return save(tensors, {"when": json.dumps(dict(when, crc32=_checksum(tensors)))})


def fingerprint(policy: Policy) -> str:
    """Return a hash of the policy's weights and normaliser."""
    return hashlib.sha256(save(policy_tensors(policy), {"when": "{}"})).hexdigest()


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
    try:
        _modules(policy).load_state_dict(tensors)
    except RuntimeError as error:
        cause = " ".join(str(error).split()[6:])
        raise UserError(f"the saved weights do not fit this network: {cause:.400}") from None


def _checksum(tensors: Mapping[str, Tensor]) -> int:
    checksum = 0
    for name, tensor in sorted(tensors.items()):
        checksum = zlib.crc32(name.encode(), checksum)
        if tensor.numel():
            checksum = zlib.crc32(tensor.reshape(-1).view(uint8).numpy().data, checksum)
    return checksum


def _modules(policy: Policy) -> nn.Module:
    return nn.ModuleDict({"actor": policy.actor, "pipeline": policy.pipeline})

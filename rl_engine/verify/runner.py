"""Runs one case on one back end."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from rl_engine import backends, ops
from rl_engine.verify.inputs import tensors
from rl_engine.verify.table import Case


@dataclass(frozen=True)
class CaseResult:
    case: Case
    ran: frozenset[str]
    """The back ends that served the op: the forced one, unless it does not have the op."""
    errors: dict[str, float]
    """For each output, gradient or broken promise, its error as a multiple of the tolerance."""

    @property
    def error(self) -> float:
        return max(self.errors.values())

    @property
    def passed(self) -> bool:
        return self.error <= 1

    def __str__(self) -> str:
        faults = [f"{name}: {x:.3g} x tolerance" for name, x in self.errors.items() if x > 1]
        verdict = "; ".join(faults) or f"passed at {self.error:.2g} x tolerance"
        return f"{self.case} on {', '.join(sorted(self.ran))}: {verdict}"


def check(case: Case, backend: str, device: torch.device | str = "cpu") -> CaseResult:
    """Runs a case on `backend` and compares it with the oracle. What the op raises is not caught.

    The caller's grad mode, autocast and random state neither matter nor change.
    """
    no_autocast = torch.autocast(torch.device(device).type, enabled=False)
    with torch.inference_mode(False), torch.enable_grad(), no_autocast:
        inputs = case.inputs(device)
        kept = tensors({name: x for name, x in inputs.items() if name not in case.writes})
        before = {name: _bytes(x).clone() for name, x in kept.items()}
        with backends.use(backend), backends.record() as selected:
            errors = case.judge(case, getattr(ops, case.op), inputs)
    for name, original in before.items():
        if not torch.equal(_bytes(kept[name]), original):
            errors[f"{name} was overwritten"] = math.inf
    return CaseResult(case, frozenset(selected.get(case.op, ())), errors)


def _bytes(tensor: Tensor) -> Tensor:
    """All of the memory behind a tensor, the gaps between its elements included."""
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())

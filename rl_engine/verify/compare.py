"""Compares an op's outputs and gradients with those of its oracle."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from rl_engine.verify.inputs import Inputs, Maker, lay_out
from rl_engine.verify.table import Case

# What fp32 or fp64 arithmetic may lose. 16-bit inputs get no more: the oracle sees them as they
# are after rounding, and the ops must sum in fp32.
PRECISION = {torch.float32: 1e-5, torch.float64: 1e-11}


def error(
    got: Tensor, want: Tensor, precision: float, floor: float = 1.0, exact_zeros: bool = True
) -> float:
    """The worst difference as a multiple of its tolerance, so anything over 1 fails.

    An element may be off by `precision` times the sum of its own size and the typical size (at
    least `floor`), and by one rounding to `got`'s dtype. NaN never passes.
    """
    if got.shape != want.shape:
        return math.inf
    if got.numel() == 0:
        return 0.0
    info = torch.finfo(got.dtype)
    got, want = got.detach().cpu().double(), want.detach()
    size = want.abs().nan_to_num(posinf=0.0)
    typical = max(size.square().mean().sqrt().item(), floor)
    tolerance = precision * (size + typical) + 0.6 * info.eps * (size + info.tiny)
    if exact_zeros:
        tolerance = tolerance * (want != 0)
    ratios = torch.where(got == want, 0.0, (got - want).abs() / tolerance)
    return ratios.nan_to_num(nan=math.inf, posinf=math.inf).max().item()


def result_dtype(case: Case) -> torch.dtype:
    return torch.promote_types(case.dtype, torch.float32)


def named_outputs(result: Any) -> dict[str, Tensor]:
    """What an op returned, by name: "out" for a lone tensor, "stats.kl" for an entry of a dict."""
    if isinstance(result, Tensor):
        return {"out": result}
    outputs: dict[str, Tensor] = {}
    for name, value in result._asdict().items():
        if isinstance(value, Mapping):
            outputs |= {f"{name}.{key}": entry for key, entry in value.items()}
        else:
            outputs[name] = value
    return outputs


def in_fp64(inputs: Inputs) -> Inputs:
    """The oracle's own copy of the arguments: contiguous, on the host, floats in fp64."""

    def copy(tensor: Tensor) -> Tensor:
        dtype = torch.float64 if tensor.is_floating_point() else tensor.dtype
        plain = torch.empty(tensor.shape, dtype=dtype).copy_(tensor.detach())
        return plain.requires_grad_(tensor.requires_grad)

    return {name: copy(x) if isinstance(x, Tensor) else x for name, x in inputs.items()}


def gradients(
    outputs: dict[str, Tensor], upstream: dict[str, Tensor], inputs: Inputs
) -> dict[str, Tensor]:
    """The gradient of each input that requires one; zeros where the outputs ignore it."""
    leaves = {name: x for name, x in inputs.items() if isinstance(x, Tensor) and x.requires_grad}
    grads = torch.autograd.grad(
        [outputs[name] for name in upstream],
        list(leaves.values()),
        [lay_out(g.to(outputs[name]), "column_strided") for name, g in upstream.items()],
        materialize_grads=True,
    )
    return dict(zip(leaves, grads, strict=True))


@dataclass(frozen=True)
class Against:
    """The judge of a deterministic op. The oracle takes the op's arguments, in fp64, and returns
    what `named_outputs` should find."""

    oracle: Callable[..., dict[str, Tensor]]
    multiplies: str | None = None
    """The argument in whose dtype a GPU does the op's matrix products."""

    def precision(self, case: Case, inputs: Inputs) -> float:
        precision = PRECISION[result_dtype(case)]
        if self.multiplies is None:
            return precision
        operand = inputs[self.multiplies]
        if operand.device.type != "cpu" and operand.element_size() == 2:
            return 4 * torch.finfo(operand.dtype).eps
        return 2 * precision

    def __call__(self, case: Case, op: Callable[..., Any], inputs: Inputs) -> dict[str, float]:
        exact = in_fp64(inputs)
        want, got = self.oracle(**exact), named_outputs(op(**inputs))
        precision = self.precision(case, inputs)

        errors = {}
        for name in want:
            if name not in got:
                errors[f"{name} is missing"] = math.inf
            elif got[name].dtype != result_dtype(case):
                errors[f"{name} is {got[name].dtype}"] = math.inf
            elif got[name].requires_grad != want[name].requires_grad:
                errors[f"{name} has requires_grad={got[name].requires_grad}"] = math.inf
            else:
                errors[name] = error(got[name], want[name], precision, 1.0, case.exact_zeros)

        make = Maker(seed=case.seed + 1)
        upstream = {
            name: make.uniform(value.shape, 0.3, 1.7) * make.normal(value.shape).sign()
            for name, value in want.items()
            if value.requires_grad and name not in case.unused
        }
        if upstream and math.inf not in errors.values():
            # Gradients are often far below 1, so only one that cancels to 0 keeps that floor.
            floor = 0.0 if case.exact_zeros else 1.0
            expected = gradients(want, upstream, exact)
            for name, grad in gradients(got, upstream, inputs).items():
                errors[f"{name}.grad"] = error(
                    grad, expected[name], precision, floor, case.exact_zeros
                )
        return errors

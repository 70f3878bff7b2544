"""Compares an op's outputs and gradients with those of its oracle."""

import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from rl_engine.verify.inputs import Inputs, Maker, lay_out, map_tensors, tensors
from rl_engine.verify.table import Case

# What fp32 or fp64 arithmetic may lose. 16-bit inputs get no more: the oracle sees them as they
# are after rounding, and the ops must sum in fp32.
PRECISION = {torch.float32: 1e-5, torch.float64: 1e-11}


def error(
    got: Tensor,
    want: Tensor,
    precision: float,
    floor: float = 1.0,
    exact_zeros: bool = True,
    slack: Tensor | float = 0.0,
) -> float:
    """The worst difference as a multiple of its tolerance, so anything over 1 fails.

    An element may be off by `precision` times the sum of its own size and the typical size (at
    least `floor`), by its `slack`, and by one rounding to `got`'s dtype. NaN never passes.
    """
    if got.shape != want.shape:
        return math.inf
    if got.numel() == 0:
        return 0.0
    info = torch.finfo(got.dtype)
    got, want = got.detach().cpu().double(), want.detach()
    size = want.abs().nan_to_num(posinf=0.0)
    typical = max(size.square().mean().sqrt().item(), floor)
    tolerance = precision * (size + typical) + 0.6 * info.eps * (size + info.tiny) + slack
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

    @functools.cache  # A tensor that is given twice stays one tensor.
    def copy(tensor: Tensor) -> Tensor:
        dtype = torch.float64 if tensor.is_floating_point() else tensor.dtype
        plain = torch.empty(tensor.shape, dtype=dtype).copy_(tensor.detach())
        return plain.requires_grad_(tensor.requires_grad)

    return {name: map_tensors(x, copy) for name, x in inputs.items()}


def gradients(
    outputs: dict[str, Tensor], upstream: dict[str, Tensor], inputs: Inputs
) -> dict[str, Tensor]:
    """The gradient of each input that requires one; zeros where the outputs ignore it."""
    leaves = {name: x for name, x in tensors(inputs).items() if x.requires_grad}
    grads = torch.autograd.grad(
        [outputs[name] for name in upstream],
        list(leaves.values()),
        [lay_out(g.to(outputs[name]), "column_strided") for name, g in upstream.items()],
        materialize_grads=True,
    )
    return dict(zip(leaves, grads, strict=True))


@dataclass(frozen=True)
class Against:
    """Judges a deterministic op by comparing it with an oracle.

    The oracle takes the op's arguments in fp64, and returns what `named_outputs` should find.
    """

    oracle: Callable[..., dict[str, Tensor]]
    multiplies: str | None = None
    """The argument in whose dtype a GPU does the op's matrix products."""
    slack: Callable[[Inputs, Inputs, dict[str, Tensor]], dict[str, Tensor]] | None = None
    """What more each element may be off by, from the inputs, their fp64 copy and the upstream
    gradients."""
    narrow: bool = False
    """Whether the outputs keep the dtype of 16-bit inputs."""
    dtypes: Callable[[Inputs], dict[str, torch.dtype]] | None = None
    """The dtype of each output, if the arguments decide it. The oracle gets these as `dtypes`."""
    cancels: bool = False
    """Whether terms may cancel in any case, so that a 0 need not be exact."""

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
        given = {"dtypes": self.dtypes(inputs)} if self.dtypes else {}
        want, got = self.oracle(**exact, **given), named_outputs(op(**inputs))
        precision = self.precision(case, inputs)
        usual = case.dtype if self.narrow else result_dtype(case)
        dtypes = given.get("dtypes") or dict.fromkeys(want, usual)
        exact_zeros = case.exact_zeros and not self.cancels

        make = Maker(seed=case.seed + 1)
        upstream = {
            name: make.uniform(x.shape, 0.3, 1.7) * make.normal(x.shape).sign()
            for name, x in want.items()
            if x.requires_grad and name not in case.unused
        }
        upstream = {name: x.to(dtypes[name]).double() for name, x in upstream.items()}
        with torch.no_grad():
            slack = self.slack(inputs, exact, upstream) if self.slack else {}

        def off(name: str, got: Tensor, want: Tensor, floor: float) -> float:
            return error(got, want, precision, floor, exact_zeros, slack.get(name, 0.0))

        errors = {}
        for name in want:
            if name not in got:
                errors[f"{name} is missing"] = math.inf
            elif got[name].dtype != dtypes[name]:
                errors[f"{name} is {got[name].dtype}"] = math.inf
            elif got[name].requires_grad != want[name].requires_grad:
                errors[f"{name} has requires_grad={got[name].requires_grad}"] = math.inf
            else:
                errors[name] = off(name, got[name], want[name], 1.0)

        if upstream and math.inf not in errors.values():
            # Gradients are often far below 1, so only one that cancels to 0 keeps that floor.
            floor = 0.0 if exact_zeros else 1.0
            expected = gradients(want, upstream, exact)
            for name, grad in gradients(got, upstream, inputs).items():
                errors[f"{name}.grad"] = off(f"{name}.grad", grad, expected[name], floor)
        return errors

"""`adam_step`: its oracle, inputs and cases."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from rl_engine.ops import AdamState
from rl_engine.verify.compare import PRECISION, error, in_fp64, result_dtype
from rl_engine.verify.inputs import LAYOUTS, Inputs, Maker, tensors
from rl_engine.verify.table import DTYPES, Case, Table


def oracle(
    parameters: list[Tensor],
    gradients: list[Tensor],
    states: list[AdamState],
    *,
    lr: float,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    weight_decay: float = 0.0,
    max_norm: float | None = None,
) -> float:
    """Takes the step in place, and returns the gradients' norm."""
    norm = math.sqrt(sum(float((g * g).sum()) for g in gradients))
    if not math.isfinite(norm):
        return norm
    scale = max_norm / norm if max_norm is not None and norm > max_norm else 1.0
    for p, g, (mean, square, step) in zip(parameters, gradients, states, strict=True):
        step += 1
        mean.copy_(betas[0] * mean + (1 - betas[0]) * scale * g)
        square.copy_(betas[1] * square + (1 - betas[1]) * (scale * g) ** 2)
        if p.ndim > 1:
            p *= 1 - lr * weight_decay
        p -= lr * mean / (1 - betas[0] ** step) / ((square / (1 - betas[1] ** step)).sqrt() + eps)
    return norm


def judge(case: Case, op: Callable[..., Any], inputs: Inputs) -> dict[str, float]:
    """Compares a step with the oracle's.

    A skipped step must change no bit. 16-bit gradients are rounded again once clipped.
    """
    exact = in_fp64(inputs)
    want, got = oracle(**exact), op(**inputs)
    if (got.shape, got.dtype) != ((), result_dtype(case)):
        return {f"the norm is {got.dtype} of shape {list(got.shape)}": math.inf}
    if math.isfinite(want):
        precision = PRECISION.get(case.dtype, 2 * torch.finfo(case.dtype).eps)
        norm = error(got, torch.tensor(want, dtype=torch.float64), PRECISION[got.dtype], 0.0)
    else:
        precision, norm = 0.0, math.inf if got.isfinite() else 0.0
    results, expected = (
        tensors({name: x[name] for name in ("parameters", "states")}) for x in (inputs, exact)
    )
    errors = {name: error(x, expected[name], precision, 0.0) for name, x in results.items()}
    return errors | {"norm": norm}


def build(
    make: Maker,
    shapes: Sequence[Sequence[int]] = ((19, 5), (19,), (), (3, 2, 7)),
    *,
    steps: int = 3,
    std: float = 1.0,
    poison: float | None = None,
    shared: bool = False,
    lr: float = 0.35,
    **options: Any,
) -> Inputs:
    """Builds the inputs. Parameter `i` has taken `steps * (i + 1)` steps, and `poison` becomes the
    last element of the last gradient.

    With `shared`, parameters of one shape have one gradient, as autograd gives for their sum.
    """
    gradients = [make.floats(make.normal(shape, std)) for shape in shapes]
    if shared:
        gradients = [gradients[list(shapes).index(shape)] for shape in shapes]
    if poison is not None:
        gradients[-1].view(-1)[-1] = poison
    states = [
        AdamState(
            make.floats(make.normal(shape, 0.3) * bool(steps)),
            make.floats(make.uniform(shape, 0.01, 0.1) * bool(steps)),
            torch.tensor(steps * i, dtype=torch.float32, device=make.device),
        )
        for i, shape in enumerate(shapes, 1)
    ]
    parameters = [make.floats(make.normal(shape)) for shape in shapes]
    return {"parameters": parameters, "gradients": gradients, "states": states, "lr": lr, **options}


EVERY_OPTION: Inputs = {"betas": (0.8, 0.95), "eps": 0.01, "weight_decay": 0.1, "max_norm": 3.5}

ADAM_STEP = Table(
    "adam_step",
    build,
    judge,
    kernels_on=("cpu",),
    kernel_dtypes=DTYPES[:1],
    writes=("parameters", "gradients", "states"),
)
FP32, WIDE = DTYPES[:1], DTYPES[::3]
add = ADAM_STEP.add

add("defaults", tag="quick")
add("every_option", tag="quick", **EVERY_OPTION)
for name, value in EVERY_OPTION.items():
    add(name, WIDE, **{name: value})
add("first_step", WIDE, steps=0, max_norm=0.5)
add("late_step", WIDE, steps=100_000)
add("no_momentum", WIDE, betas=(0.0, 0.0))
add("lr_0", WIDE, lr=0.0, weight_decay=0.1)
add("below_max_norm", WIDE, max_norm=1000.0)
add("max_norm_0", WIDE, max_norm=0.0)
add("zero_gradients", WIDE, steps=0, std=0.0, max_norm=0.5)
add("tiny_gradients", WIDE, steps=0, std=1e-9)
add("huge_gradients", WIDE, std=1e15, max_norm=0.5)
add("shared_gradient", WIDE, shapes=[(3, 5), (4,), (3, 5)], shared=True, **EVERY_OPTION)
for poison in (math.nan, math.inf, -math.inf):
    add(f"gradient_of_{poison}", poison=poison, **EVERY_OPTION)
add("nan_with_no_clip", WIDE, poison=math.nan)
add("empty_parameter", WIDE, shapes=[(0, 3), (5,), (0,)], **EVERY_OPTION)
add("around_a_vector", FP32, shapes=[(n,) for n in (*range(1, 19), 31, 33, 63, 64, 65)], max_norm=2)
add("around_a_piece", FP32, shapes=[(8191,), (2, 4096), (8193,)], **EVERY_OPTION)
add("threaded", FP32, tag="heavy", shapes=[(701, 203), (3,), (20_001,)], **EVERY_OPTION)
add("misaligned", FP32, layout="misaligned", **EVERY_OPTION)
add("transposed", WIDE, torch_only=True, layout="transposed", **EVERY_OPTION)
for layout in (*LAYOUTS, "expanded"):
    add(f"{layout}_gradients", FP32, layout={"gradients": layout}, **EVERY_OPTION)

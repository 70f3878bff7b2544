"""A multi-layer perceptron in one call."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from rl_engine.ops import checks as check
from rl_engine.ops.derivatives import guard
from rl_engine.ops.dispatch import select_small
from rl_engine.ops.perceptron import native, reference

_LARGEST_LAYER = 512 * 512  # Beyond this a weight leaves the cache, and a BLAS blocks it better.


def mlp(
    x: Tensor,
    weights: Sequence[Tensor],
    biases: Sequence[Tensor],
    *,
    activation: str = "tanh",
    activate_last: bool = False,
) -> Tensor:
    """Linear layers over `x [..., inputs]`, with `"tanh"`, `"relu"` or `"elu"` between them.

    Each weight is `[outputs, inputs]`, as in `torch.nn.Linear`. The result has the dtype of `x`.
    """
    backend, parameters = select_mlp(x, weights, biases, activation)
    if backend == "torch":
        return guard(reference.mlp(x, parameters, activation, activate_last), x, *parameters)
    if x.ndim == 2:
        return native.mlp(x, parameters, activation, activate_last)
    out = native.mlp(x.reshape(-1, x.shape[-1]), parameters, activation, activate_last)
    return out.view(*x.shape[:-1], out.shape[1])


def prepared_mlp(
    x: Tensor,
    weights: Sequence[Tensor],
    biases: Sequence[Tensor],
    *,
    activation: str,
    activate_last: bool,
) -> Callable[[Tensor], Tensor]:
    """Prepares `mlp` for many inputs like `x [N, inputs]`, with no gradient. It checks the
    arguments and selects the back end once.

    It follows changes that are made to the parameters in place, and may reuse its result's memory.
    """
    backend, parameters = select_mlp(x, weights, biases, activation)
    if backend == "torch" or not all(p.is_contiguous() for p in parameters):
        return lambda x: reference.mlp(x, parameters, activation, activate_last)
    return native.prepared(len(x), parameters, activation, activate_last)


def select_mlp(
    x: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor], activation: str
) -> tuple[str, list[Tensor]]:
    """Selects the back end. Also returns the weights and biases, interleaved."""
    check.floating("x", x)
    check.one_of("activation", activation, reference.ACTIVATIONS)
    if x.ndim == 0:
        raise ValueError("x must have shape [..., inputs]; got a scalar")
    if not 0 < len(weights) == len(biases):
        raise ValueError(
            f"weights and biases must have one entry a layer; got {len(weights)} and {len(biases)}"
        )
    dtype, device, inputs = x.dtype, x.device, x.shape[-1]
    refusal = None if dtype == torch.float32 else "takes float32 only"
    parameters: list[Tensor] = []
    for weight, bias in zip(weights, biases, strict=True):
        # One cheap test, since checks would otherwise cost as much as a small layer.
        if not (
            isinstance(weight, Tensor)
            and isinstance(bias, Tensor)
            and bias.ndim == 1
            and weight.shape == ((outputs := bias.numel()), inputs)
            and weight.dtype == bias.dtype == dtype
            and weight.device == bias.device == device
        ):
            raise _mismatch(len(parameters) // 2, weight, bias, inputs, x)
        if not 0 < inputs * outputs <= _LARGEST_LAYER:
            refusal = f"takes layers of 1 to {_LARGEST_LAYER} weights"
        parameters += weight, bias
        inputs = outputs
    return select_small("mlp", x, dtype, refusal), parameters


def _mismatch(layer: int, weight: Tensor, bias: Tensor, inputs: int, x: Tensor) -> Exception:
    check.floating(f"weights[{layer}]", weight, device=x.device)
    if weight.ndim != 2 or weight.shape[1] != inputs:
        shape = list(weight.shape)
        return ValueError(f"weights[{layer}] must have shape [outputs, {inputs}]; got {shape}")
    check.floating(f"biases[{layer}]", bias, weight.shape[:1], x.device)
    return TypeError(
        f"weights[{layer}] and biases[{layer}] must have the dtype of x, {x.dtype}; "
        f"got {weight.dtype} and {bias.dtype}"
    )

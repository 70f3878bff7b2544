"""CUDA's autocast: the CPU's, which narrows the same products, and the fp32 lists that it lacks.

The lists are those of ATen/autocast_mode.h, without the losses, which the CPU's widens too.
"""

from unittest import mock

import torch
from torch import Tensor

_WITH_FP32_INPUTS = {
    *("acos", "asin", "cosh", "sinh", "tan", "erfinv", "reciprocal", "rsqrt", "softplus"),
    *("exp", "expm1", "log", "log10", "log2", "log1p", "logsumexp", "pow", "__pow__", "__rpow__"),
    *("layer_norm", "rms_norm", "group_norm", "cosine_similarity", "dist", "renorm"),
}
_WITH_FP32_RESULTS = {
    *("softmax", "log_softmax", "sum", "cumsum", "prod", "cumprod"),
    *("norm", "linalg_vector_norm"),
}
_is_enabled = torch.is_autocast_enabled


def widened(name, args, kwargs):
    """The arguments of a call on the device, as CUDA's autocast would pass them on."""
    listed = name in _WITH_FP32_INPUTS or name in _WITH_FP32_RESULTS
    if not listed or not _is_enabled("cpu") or kwargs.get("out") is not None:
        return args, kwargs
    if name in _WITH_FP32_INPUTS:
        return [*map(_in_fp32, args)], {key: _in_fp32(x) for key, x in kwargs.items()}
    names_a_dtype = any(isinstance(x, torch.dtype) for x in (*args, *kwargs.values()))
    if _is_narrow(args[0]) and not names_a_dtype:
        return args, {**kwargs, "dtype": torch.float32}
    return args, kwargs


def _is_narrow(x):
    return isinstance(x, Tensor) and x.dtype in (torch.bfloat16, torch.float16)


def _in_fp32(x):
    return x.float() if _is_narrow(x) else x


def patches():
    """Context managers that send the name "cuda" to the CPU's autocast."""

    def on_the_host(function):
        return lambda kind="cuda": function("cpu" if kind == "cuda" else kind)

    initialize = torch.autocast.__init__

    def its_initialize(self, device_type, *args, **kwargs):
        initialize(self, "cpu" if device_type == "cuda" else device_type, *args, **kwargs)

    return [
        mock.patch.object(torch.autocast, "__init__", its_initialize),
        mock.patch.object(torch, "is_autocast_enabled", on_the_host(torch.is_autocast_enabled)),
        mock.patch.object(torch, "get_autocast_dtype", on_the_host(torch.get_autocast_dtype)),
    ]

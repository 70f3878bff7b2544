"""Read a checkpoint whose experts are in MXFP4, as gpt-oss's are, as a plain one in bf16.

transformers' MXFP4 kernels have no backward pass. Every MXFP4 number is exact in bf16.
"""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
from transformers.utils.quantization_config import Mxfp4Config

_log = logging.getLogger(__name__)


def is_stored(model_config: Any) -> bool:
    """Return whether this is the config of MXFP4 files. A loaded model's settings are no dict."""
    settings = getattr(model_config, "quantization_config", None)
    return isinstance(settings, dict) and settings.get("quant_method") == "mxfp4"


@contextmanager
def dequantizing(model_config: Any) -> Iterator[dict[str, Any]]:
    """Yield the further keywords for a call of `from_pretrained` in the block."""
    if not is_stored(model_config):
        yield {}
        return
    from transformers.integrations import mxfp4

    if not (torch.distributed.is_initialized() and torch.distributed.get_rank()):
        _log.warning(
            "%s holds its experts in MXFP4, which cannot be trained over, so they are dequantised "
            "to bf16. That is exact, and takes 3.8 times their size on disk. Whole models that "
            "are saved or exported are not quantised",
            model_config.name_or_path,
        )
    convert = mxfp4.convert_moe_packed_tensors

    def to_bf16(blocks: torch.Tensor, scales: torch.Tensor, **options: Any) -> torch.Tensor:
        options["dtype"] = torch.bfloat16
        return convert(blocks, scales, **options)

    # It would otherwise take the dtype that the model is built in, which is fp32.
    with mock.patch.object(mxfp4, "convert_moe_packed_tensors", to_bf16):
        yield {"quantization_config": Mxfp4Config(dequantize=True)}


def forget_format(model: Any) -> None:
    """Make a dequantised model save as a plain one.

    transformers 5.17 keeps its rules of loading, and would save the experts under the names of
    their blocks, where nothing that loads them looks.
    """
    rules = getattr(model, "_weight_conversions", None) or ()
    operations = (x for rule in rules for x in getattr(rule, "operations", None) or ())
    if any(type(x).__name__ == "Mxfp4Dequantize" for x in operations):
        del model._weight_conversions

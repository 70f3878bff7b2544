"""Imports bitsandbytes, without the request to the Hugging Face hub that it would make."""

import importlib
import importlib.util
import logging
import sys


def preload() -> None:
    """Import bitsandbytes if it is installed. Call this before anything else imports it.

    Where the package `kernels` is installed, it would download a CPU product that we never call,
    and log a warning if it could not. peft imports it for every adapter, quantised or not.
    """
    if "bitsandbytes" in sys.modules or importlib.util.find_spec("bitsandbytes") is None:
        return
    log, kernels = logging.getLogger("bitsandbytes.backends.cpu.ops"), sys.modules.get("kernels")
    disabled, log.disabled = log.disabled, True
    sys.modules["kernels"] = None  # type: ignore[assignment]  # Importing it now fails.
    try:
        importlib.import_module("bitsandbytes")
    finally:
        log.disabled = disabled
        del sys.modules["kernels"]
        if kernels is not None:
            sys.modules["kernels"] = kernels

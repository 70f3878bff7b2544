"""Code that runs inside vLLM's workers. `rl-engine serve` adds it with `--worker-extension-cls`."""

import os
from collections.abc import Sequence
from typing import Any

_TRIAL_ID = 2**31 - 1  # vLLM counts its own adapters up from 1


class Extension:
    """Methods that the trainer calls on each worker, through `collective_rpc`."""

    def served_model_type(self: Any) -> str:
        """Return the checkpoint's `model_type`, which no route of the server reports."""
        return self.model_config.hf_config.model_type

    def unapplied_lora(self: Any, folder: str) -> dict[str, Any]:
        """Load the adapter in `folder` on trial, and report what vLLM would not apply of it.

        vLLM checks only the last part of each name, and skips a factor that matches no layer.
        """
        from vllm.lora.request import LoRARequest

        if not os.path.isdir(folder):
            return {"found": False}
        try:
            self.add_lora(LoRARequest("rl-engine-trial", _TRIAL_ID, folder))
            manager = self.get_model().lora_manager
            ignored = manager.get_adapter(_TRIAL_ID).loras.keys() - manager.modules.keys()
        except Exception as error:  # its errors for an adapter that does not fit share no base
            return {"found": True, "error": " ".join(str(error).split())[:300] or repr(error)}
        finally:
            self.remove_lora(_TRIAL_ID)
        return {"found": True, "ignored": sorted(ignored)}


def why_unapplied(reports: Sequence[dict[str, Any]]) -> str | None:
    """Return why vLLM cannot apply an adapter, from each worker's `unapplied_lora`, or None."""
    for report in reports:
        if "error" in report:
            return f"it refuses the adapter ({report['error']})"
    # In a pipeline, each worker has only some of the layers.
    ignored = set.intersection(*(set(report["ignored"]) for report in reports))
    return f"it would ignore the adapter on {min(ignored)}" if ignored else None

import sys
from collections import Counter
from contextlib import nullcontext
from types import ModuleType, SimpleNamespace

import pytest
import torch

from rl_engine.backends import extension, self_check, support, verdicts


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """`machine(...)` makes the selector see a GPU and its libraries. No kernel can run on it."""

    def forget():
        support.flash_attn_failure.cache_clear()
        support._before_ampere.cache_clear()

    def simulate(name="H100", capability=(9, 0), hip=None, flash_attn="2.8.3", triton=True):
        forget()
        package = ModuleType("flash_attn")
        package.__version__ = flash_attn
        for module in ("flash_attn", "flash_attn.flash_attn_interface"):
            monkeypatch.setitem(sys.modules, module, package if flash_attn else None)
        monkeypatch.setattr(support, "_installed", lambda _: triton)
        monkeypatch.setattr(support, "triton_launcher_failure", lambda: None)
        built = SimpleNamespace(**vars(extension.module) | {"gpu": lambda: "cuda 9.0"})
        monkeypatch.setattr(extension, "module", built)
        monkeypatch.setattr(torch.version, "hip", hip)
        monkeypatch.setattr(torch.backends.cuda, "is_flash_attention_available", lambda: True)
        for function, result in {
            "get_device_name": name,
            "get_device_capability": capability,
            "is_current_stream_capturing": False,
            "get_sync_debug_mode": 0,
        }.items():
            monkeypatch.setattr(torch.cuda, function, lambda *_, result=result: result)
        monkeypatch.setattr(torch.cuda, "device", nullcontext)
        monkeypatch.setattr(self_check, "faults", {})
        monkeypatch.setattr(self_check, "_inconclusive", Counter())

    monkeypatch.setenv(verdicts.VARIABLE, str(tmp_path / "cache"))
    for variable in ("RL_ENGINE_BACKEND", support.ROCM_VARIABLE):
        monkeypatch.delenv(variable, raising=False)
    yield simulate
    forget()

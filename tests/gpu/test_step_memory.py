"""What a step keeps on the GPU, and what it does when the GPU is too small or has no bf16."""

import pytest
import torch

from rl_engine.llm.collector import RolloutCollector
from rl_engine.llm.run import LLMRun
from rl_engine.nn import Optimizer
from rl_engine.runs import RunFolder
from tests.distributed.runs import SMOOTH
from tests.gpu import standin
from tests.llm import methods, tiny

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="sets the stand-in's limits")


def wide_model():
    return tiny.model(hidden_size=256, intermediate_size=2048, num_hidden_layers=1)


@pytest.mark.parametrize(("optimizer", "moments"), [("adamw", 8), ("adamw-8bit", 2)])
def test_the_bytes_of_a_trained_weight(optimizer, moments, tmp_path, monkeypatch):
    pytest.importorskip("bitsandbytes")
    model, found = wide_model(), {}
    count = sum(p.numel() for p in model.parameters())

    def measure(owner, name):
        method = getattr(owner, name)

        def measured(*args, **kwargs):
            torch.cuda.reset_peak_memory_stats()
            result = method(*args, **kwargs)
            found[name] = torch.cuda.max_memory_allocated() / count
            return result

        monkeypatch.setattr(owner, name, measured)

    with standin.cuda():
        options = {"optimizer": optimizer, "kl_coef": 0.0, "max_new_tokens": 2, "device": "cuda"}
        trainer = methods.trainer("grpo", tmp_path, model, **options)
        measure(RolloutCollector, "collect")
        measure(Optimizer, "step")
        measure(LLMRun, "save_latest")
        measure(RunFolder, "save_checkpoint")
        trainer.train()
    at_rest = 4 + 2 + moments
    assert found.pop("step") == pytest.approx(at_rest + 4, abs=0.3)
    assert found == pytest.approx(dict.fromkeys(found, at_rest), abs=0.5)


def test_a_step_that_does_not_fit_is_divided_until_it_does(tmp_path, caplog):
    rows = [{"prompt": f"{i} is", "completion": "abc " * 12} for i in range(16)]
    options = {"prompts_per_step": 16, "micro_batch_tokens": 4096, "precision": "fp32", **SMOOTH}

    def train(name, room=None):
        with standin.cuda():
            trainer = methods.trainer("sft", tmp_path / name, data=rows, device="cuda", **options)
            if room:  # The plan has been made, and counts on far more.
                total = torch.cuda.get_device_properties(0).total_memory
                torch.cuda.set_per_process_memory_fraction(room / total)
            trainer.train()
            return trainer.model.cpu().state_dict(), torch.cuda.max_memory_allocated()

    expected, peak = train("a")
    torch.testing.assert_close(train("b", peak // 3)[0], expected, rtol=0, atol=2e-6)
    assert "out of memory in the update of step 1" in caplog.text
    assert "step 2" not in caplog.text


def test_8_bit_moments_and_fp16_resume_on_another_device(tmp_path, caplog):
    pytest.importorskip("bitsandbytes")

    def go_on(name, steps, device):
        model = tiny.model(intermediate_size=160, num_hidden_layers=1)
        options = {"optimizer": "adamw-8bit", "resume": True, "device": device, **SMOOTH}
        return methods.trainer("sft", tmp_path / name, model, steps=steps, **options).train()

    go_on("a", 1, "cpu")
    with standin.cuda(bf16=False):
        assert go_on("a", 2, "cuda")["loss_scale"] > 1
    assert "precision auto means fp16 here" in caplog.text
    assert go_on("a", 4, "cpu")["loss"] == pytest.approx(go_on("b", 4, "cpu")["loss"], rel=1e-3)

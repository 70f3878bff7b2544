import os
from functools import partial

import pytest
import torch

from rl_engine.errors import UserError
from rl_engine.llm.vllm import colocated
from tests.vllm import runs

IN_PROCESS = {"rollout": "vllm"}


@pytest.fixture
def started(monkeypatch):
    """Each `vllm.LLM` that the test starts."""
    engines, start = [], colocated._start
    monkeypatch.setattr(colocated, "_start", lambda *a: engines.append(start(*a)) or engines[-1])
    return engines


def test_the_trainers_model_and_process_are_as_they_were(tmp_path, started, request):
    def settings():
        flags = torch.get_float32_matmul_precision(), torch.backends.cuda.cudnn_sdp_enabled()
        variables = [os.getenv(x) for x in ("TORCH_COMPILE_DISABLE", "GLOO_SOCKET_IFNAME")]
        return torch.get_num_threads(), torch.set_num_threads, flags, variables

    def logits(model):
        calls = []
        with model.model.register_forward_hook(lambda *_: calls.append(1)):
            result = model(torch.tensor([[5, 6, 7]])).logits
        assert calls == [1]
        return result

    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    request.addfinalizer(lambda: torch.set_float32_matmul_precision("highest"))
    torch.set_num_threads(2)
    torch.set_float32_matmul_precision("high")
    policy, before = runs.model(), settings()
    expected = logits(policy)
    run = runs.trainer(tmp_path, IN_PROCESS, policy)
    assert started[0].apply_model(lambda model: type(model.model)) == [type(policy.model)]
    assert settings() == before
    torch.set_num_threads(1)
    assert torch.get_num_threads() == 1
    torch.testing.assert_close(logits(policy), expected)
    runs.train_and_judge(run, tmp_path)

    asleep, core = [], started[0].llm_engine.engine_core
    shutdown = core.shutdown
    core.shutdown = lambda: (asleep.append(core.is_sleeping()), shutdown())
    colocated._RUNNING.pop()()
    assert asleep == [False]
    torch.testing.assert_close(logits(runs.model()), expected)
    assert not torch.equal(logits(policy), expected)


def test_it_sleeps_through_the_update_and_wakes_with_the_new_weights(tmp_path, started):
    asleep = []

    def loss_fn(logprobs, advantages):
        asleep.append(started[0].llm_engine.is_sleeping())
        # Sleep frees nothing on the CPU. On a GPU it leaves the weights' memory undefined.
        started[0].apply_model(lambda m: [p.data.fill_(torch.nan) for p in m.parameters()])
        return -advantages * logprobs

    runs.train_and_judge(runs.trainer(tmp_path, IN_PROCESS, loss_fn=loss_fn), tmp_path)
    assert asleep == [True] * 4


def test_lora_in_bf16_never_touches_either_base(tmp_path, started):
    def bases():
        theirs = started[0].apply_model(lambda model: [p.clone() for p in model.parameters()])[0]
        return [*theirs, *(p.clone() for p in run.model.parameters() if not p.requires_grad)]

    options = {"lora_rank": 4, "precision": "bf16", "steps": 12, "correction": "sequence_truncate"}
    run = runs.trainer(tmp_path, IN_PROCESS, **options)
    steps = run.steps()
    next(steps)
    before = bases()
    assert before[0].dtype == torch.bfloat16
    assert 1e-4 < max(line["logprob_gap"] for line in steps) < 0.15
    assert all(torch.equal(a, b) for a, b in zip(before, bases(), strict=True))


def test_two_trainers_take_turns_and_a_time_limit_ends_a_rollout(tmp_path, started):
    first = runs.trainer(tmp_path / "a", IN_PROCESS, lora_rank=4)
    hurried = runs.trainer(tmp_path / "b", IN_PROCESS, vllm_timeout=1e-9)
    with pytest.raises(UserError, match="did not finish within --vllm-timeout"):
        hurried.train()
    runs.train_and_judge(first, tmp_path / "a")
    # Each start of one model finds what the last one compiled.
    assert len({llm.llm_engine.model_config.compute_hash() for llm in started}) == 1 < len(started)


def test_a_model_that_vllm_has_no_lora_for_gets_the_adapter_merged(tmp_path, caplog):
    policy = runs.model("stablelm")
    runs.train_and_judge(runs.trainer(tmp_path, IN_PROCESS, policy, lora_rank=4, lr=1e-2), tmp_path)
    assert "has no LoRA for this kind of model" in caplog.text


def test_a_multimodal_model_takes_its_weights_and_its_adapter(tmp_path, started, caplog):
    policy = runs.model("idefics3")
    runs.train_and_judge(runs.trainer(tmp_path, IN_PROCESS, policy, lora_rank=4, lr=1e-2), tmp_path)
    assert len(started[0].llm_engine.list_loras()) == 1
    assert "merged" not in caplog.text


def test_a_bad_option_is_named(tmp_path):
    with pytest.raises(UserError, match=r"vLLM did not start: .*no_such_option"):
        runs.trainer(tmp_path, IN_PROCESS, vllm_options={"no_such_option": 1})

"""Two ranks, started as torchrun starts them."""

import os
import re
import sys
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from rl_engine.errors import UserError
from rl_engine.llm import GRPOConfig
from rl_engine.llm.parallel import sharding
from rl_engine.llm.vllm import colocated
from rl_engine.runs import read_checkpoint, read_metrics
from tests.distributed.launching import Ranks, rank
from tests.llm import tiny
from tests.vllm import runs

IN_EACH_RANK = {"rollout": "vllm"}
LORA = {"lora_rank": 4, "lora_alpha": 8, "lr": 1e-2}


@pytest.fixture(scope="module")
def ranks():
    ranks = Ranks(2)
    yield ranks
    ranks.close()


@pytest.mark.parametrize(
    "options",
    [
        {"parallel": "fsdp", "top_p": 0.9},
        {"parallel": "fsdp", "lora_rank": 4, "max_staleness": 1, "correction": "token_mask"},
    ],
    ids=["fsdp", "fsdp-lora-asynchronous"],
)
def test_two_ranks_train_on_a_server_as_one_process_does(tmp_path, server, ranks, options):
    alone, shared = tmp_path / "alone", tmp_path / "shared"
    runs.train(alone, runs.on(server), **options)
    ranks.run(runs.train, shared, runs.on(server), **options)
    for ours, theirs in zip(read_metrics(alone), read_metrics(shared), strict=True):
        assert theirs["logprob_gap"] < 1e-4
        assert theirs["reward"] == pytest.approx(ours["reward"])
        assert theirs["grad_norm"] == pytest.approx(ours["grad_norm"], rel=1e-2)


def by_rank(completion_ids, log_extra):
    log_extra("rank", [rank()] * len(completion_ids))
    return tiny.spread(completion_ids)


def trainer(out, **options):
    return runs.trainer(out, IN_EACH_RANK, rewards=[by_rank], **options)


def weights(run):
    return {name: sharding.full_tensor(p).clone() for name, p in run.model.named_parameters()}


def versions_of(run):
    """Train, and return the weights from before the first step and after each one."""
    return {run.step: weights(run)} | {line["step"]: weights(run) for line in run.steps()}


def train(out, **options):
    return versions_of(trainer(out, **options))


def plain_model(weights):
    """A model of transformers alone, with any adapter added to its base by hand."""
    model, own = runs.model(), {}
    for name, x in weights.items():
        if "base_layer" in name:
            a, b = (weights[name.replace("base_layer", f"lora_{k}.default")] for k in "AB")
            x = x + LORA["lora_alpha"] / LORA["lora_rank"] * b @ a
        own[name.removeprefix("base_model.model.").replace("base_layer.", "")] = x
    for name, p in model.named_parameters():
        p.data.copy_(own[name])
    return model


def judge(out, versions, ranks=(0, 1)):
    """At each step, each rank's engine must give the log-probs of the newest weights."""
    models = {step: plain_model(own) for step, own in versions.items()}
    for step in sorted(models)[:-1]:
        samples = [s for s in runs.samples(out) if s["step"] == step + 1]
        assert {s["rank"] for s in samples} == set(ranks)
        assert max(runs.error(models[step], s, 0.7) for s in samples) < 1e-4
        for own in ranks if step - 1 in models else ():
            stale = [runs.error(models[step - 1], s, 0.7) for s in samples if s["rank"] == own]
            assert max(stale) > 3e-3


@pytest.mark.parametrize(
    "options",
    [
        {"parallel": "data", "ppo": True, "updates_per_rollout": 1, "minibatches": 1, **runs.TURNS},
        {"parallel": "fsdp", **LORA},
    ],
    ids=["data-ppo-turns", "fsdp-lora"],
)
def test_each_ranks_engine_samples_from_the_current_weights(tmp_path, ranks, options):
    versions, _ = ranks.run(train, tmp_path, steps=3, prompts_per_step=3, **options)
    assert list(versions) == [0, 1, 2, 3]
    judge(tmp_path, versions)
    if "environment" in options:
        assert {s["rank"] for s in runs.samples(tmp_path) if len(s["turns"]) == 3} == {0, 1}


def test_a_run_goes_from_one_rank_to_two_and_back(tmp_path, ranks):
    train(tmp_path, steps=1, rollout="builtin")
    versions, _ = ranks.run(train, tmp_path, steps=3, parallel="fsdp", resume=True)
    judge(tmp_path, versions)
    last = train(tmp_path, steps=4, resume=True)
    torch.testing.assert_close(last[3], versions[3], rtol=0, atol=0)
    judge(tmp_path, last, ranks=[0])


def evaluate_and_train(out, **options):
    run = trainer(out, **options)
    before = run.evaluate().samples
    versions = versions_of(run)
    return before, run.evaluate().samples, versions


def test_ranks_with_an_adapter_share_no_draws_in_training_or_evaluation(tmp_path, ranks):
    same = {"data": runs.DATA[:1], "eval_data": runs.DATA[:1] * 2}
    options = {"parallel": "data", "steps": 3, "eval_samples": 3, "eval_temperature": 0.7}
    (_, samples, versions), _ = ranks.run(evaluate_and_train, tmp_path, **options, **same, **LORA)
    judge(tmp_path, versions)
    for drawn in (samples, runs.samples(tmp_path)[:6]):
        assert [s["rank"] for s in drawn] == [0, 0, 0, 1, 1, 1]
        assert len({tuple(s["completion_ids"]) for s in drawn}) == 6
    assert max(runs.error(plain_model(versions[3]), s, 0.7) for s in samples) < 1e-4


def test_an_engine_that_had_no_prompts_catches_up(tmp_path, ranks):
    """In 16 bits, FSDP also gathers a tied head and its embedding as two tensors."""
    options = {"parallel": "fsdp", "precision": "bf16", "lr": 1e-2, "steps": 2}
    (before, after, versions), _ = ranks.run(
        evaluate_and_train, tmp_path, prompts_per_step=1, eval_data=runs.DATA, **options
    )
    assert {s["rank"] for s in runs.samples(tmp_path)} == {0}
    assert [s["rank"] for s in after] == [0, 1]
    assert max(runs.error(plain_model(versions[2]), s, 1.0) for s in after) < 0.15
    assert min(runs.error(plain_model(versions[2]), s, 1.0) for s in before) > 0.5


def broken_on_the_second_rank(target):
    """`target` raises there, and the first rank's is left as it is."""
    if rank():
        return mock.patch(target, side_effect=RuntimeError("it broke"))
    return nullcontext()


def start_and_fail(out):
    # By then, vLLM has made its process groups.
    with broken_on_the_second_rank("vllm.v1.worker.gpu_worker.Worker.load_model"):
        trainer(out)


def fail_and_go_on(out):
    def state():
        variables = {k: v for k, v in os.environ.items() if re.search("RANK|WORLD|MASTER|ELAS", k)}
        return variables, dist.group.WORLD, sys.excepthook

    runs.trainer(out / "joins", {})
    before, run = state(), trainer(out / "run", parallel="fsdp")
    steps = run.steps()
    next(steps)
    broken = broken_on_the_second_rank("vllm.v1.worker.gpu_worker.Worker.execute_model")
    with broken, pytest.raises(UserError) as failure:
        next(steps)
    saved = read_checkpoint(out / "run")[0]
    versions = versions_of(run)  # Only the second rank starts its engine again.
    colocated._RUNNING.pop()()
    assert state() == before
    dist.all_reduce(total := torch.ones(()), group=dist.new_group())
    assert total == 2
    return str(failure.value), saved, versions


def test_an_engine_that_does_not_start_stops_every_rank(tmp_path, ranks):
    first, second = ranks.outcomes(start_and_fail, tmp_path)
    assert type(first) is type(second) is UserError
    assert str(second).startswith("vLLM did not start: it broke")
    assert str(first) == f"on rank 1: {second}"


def test_an_engine_that_dies_stops_every_rank_and_leaves_their_groups_whole(tmp_path, ranks):
    (first, saved, versions), (second, _, _) = ranks.run(fail_and_go_on, tmp_path)
    assert second.startswith("vLLM failed while sampling: it broke")
    assert first == f"on rank 1: {second}"
    assert saved == 1
    assert list(versions) == [1, 2, 3, 4]
    judge(tmp_path / "run", versions)


def test_vllm_counts_a_ranks_gpu_among_the_visible_ones(folder, monkeypatch):
    from vllm import EngineArgs, envs
    from vllm.platforms import current_platform

    policy = tiny.policy(runs.model())
    policy.device = torch.device("cuda", 1)
    options = colocated._options(policy, GRPOConfig(**IN_EACH_RANK), None)
    monkeypatch.setattr(type(current_platform), "device_control_env_var", "CUDA_VISIBLE_DEVICES")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "6,3")
    monkeypatch.setitem(vars(envs), "CUDA_VISIBLE_DEVICES", "6,3")  # A running engine caches it.
    physical = EngineArgs(model=folder, **options)._resolve_device_ids()
    assert physical == [3]
    monkeypatch.setattr("vllm.platforms.interface._assigned_physical_gpu_ids", physical)
    assert current_platform.logical_device_id_to_visible_device_id(0) == 1

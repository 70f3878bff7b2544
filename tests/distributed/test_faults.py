"""Whatever befalls one rank, none is left waiting."""

import errno
import os
import signal
import threading
from unittest import mock

import pytest
import torch

from rl_engine.errors import UserError
from rl_engine.llm.parallel.ranks import RankLostError
from rl_engine.nn.optimizer import NonFiniteGradientError
from rl_engine.runs import RunFolder, read_checkpoint, read_metrics
from tests.distributed import runs
from tests.distributed.launching import Ranks, rank
from tests.llm import methods, tiny


@pytest.fixture
def doomed():
    """Two ranks that no other test will use."""
    ranks = Ranks(2)
    yield ranks
    ranks.close()


def train(out, fault=None, on=1, **options):
    """`fault` is called in the third step's reward, on one rank."""

    def spread(completion_ids, trainer_state):
        if fault and trainer_state.global_step == 2 and rank() == on:
            fault()
        return tiny.spread(completion_ids)

    trainer = runs.trainer("grpo", out, rewards=[spread], **{"steps": 4} | options)
    trainer.train()
    return trainer.step, trainer.stopped_by, runs.weights(trainer.model)


def saved_steps(out):
    return read_checkpoint(out)[0], [line["step"] for line in read_metrics(out)]


def raising():
    raise KeyError("no such answer")


def terminated():
    os.kill(os.getpid(), signal.SIGTERM)


def killed():
    os.kill(os.getpid(), signal.SIGKILL)


def stuck():
    threading.Event().wait()


@pytest.mark.parametrize("on", [0, 1])
def test_a_reward_that_fails_on_one_rank_stops_all_with_a_checkpoint(on, parallel, two, tmp_path):
    errors = two.outcomes(train, tmp_path / "a", raising, on, parallel=parallel)
    for error in errors:
        assert isinstance(error, UserError)
        assert "'spread'" in str(error)
        assert "no such answer" in str(error)
    assert str(errors[1 - on]) == f"on rank {on}: {errors[on]}"
    assert saved_steps(tmp_path / "a") == (2, [1, 2])

    resumed, _ = two.run(train, tmp_path / "a", resume=True, parallel=parallel)
    whole, _ = two.run(train, tmp_path / "b", parallel=parallel)
    torch.testing.assert_close(resumed[2], whole[2], rtol=0, atol=0)


def test_a_signal_to_one_rank_stops_all_after_the_step(parallel, two, tmp_path):
    for step, stopped_by, _ in two.run(train, tmp_path, terminated, parallel=parallel):
        assert (step, stopped_by) == (3, signal.SIGTERM)
    assert saved_steps(tmp_path) == (3, [1, 2, 3])
    assert (tmp_path / "model/model.safetensors").exists()


def leaving_early(out, parallel):
    trainer = runs.trainer("sft", out, steps=4, parallel=parallel)
    for metrics in trainer.steps():
        if metrics["step"] == 2 and rank() == 1:
            break
    return trainer.step, trainer.train()["step"]


def test_leaving_the_loop_on_one_rank_ends_it_on_all(parallel, two, tmp_path):
    assert two.run(leaving_early, tmp_path, parallel) == [(2, 4)] * 2
    assert saved_steps(tmp_path) == (4, [1, 2, 3, 4])


def infinite_on_one_rank(logprobs):
    return logprobs * (torch.inf if rank() else 1.0)


def test_a_bad_gradient_on_one_rank_is_applied_on_none(parallel, two, tmp_path):
    for error in two.outcomes(train, tmp_path, loss_fn=infinite_on_one_rank, parallel=parallel):
        assert isinstance(error, NonFiniteGradientError)
    assert read_checkpoint(tmp_path) is None


def failing_on_one_rank(logprobs):
    return logprobs * (1 / (1 - rank()))


def test_an_error_in_a_loss_reaches_the_other_rank(two, tmp_path):
    first, second = two.outcomes(train, tmp_path, loss_fn=failing_on_one_rank)
    assert isinstance(second, ZeroDivisionError)
    assert str(first) == "on rank 1: ZeroDivisionError: division by zero"


def test_an_error_amid_sharded_passes_is_raised_without_waiting(doomed, tmp_path):
    doomed.start(train, tmp_path, loss_fn=failing_on_one_rank, parallel="fsdp")
    assert isinstance(doomed.outcome(1), ZeroDivisionError)
    doomed.processes[1].kill()  # as the error would end a script
    assert isinstance(doomed.outcome(0), RuntimeError)


def test_a_dead_rank_is_an_error_and_the_run_can_be_resumed(parallel, doomed, tmp_path):
    doomed.start(train, tmp_path, killed, checkpoint_every=1, parallel=parallel)
    assert isinstance(doomed.outcome(0), RankLostError)
    assert saved_steps(tmp_path) == (2, [1, 2])
    assert train(tmp_path, resume=True, parallel=parallel)[0] == 4


def in_the_scripts_own_group(out):
    with mock.patch.dict(os.environ, GLOO_SOCKET_IFNAME="lo"):
        torch.distributed.init_process_group("gloo")
    step = train(out, steps=1, parallel="fsdp")[0]
    torch.distributed.all_reduce(total := torch.ones(()))
    return step, int(total)


def test_a_process_group_that_is_already_open_is_used(doomed, tmp_path):
    assert doomed.run(in_the_scripts_own_group, tmp_path) == [(1, 2)] * 2


def test_a_silent_rank_is_given_up(doomed, tmp_path):
    doomed.run(train, tmp_path / "warm", steps=1)  # so that only the fault takes this long
    doomed.start(train, tmp_path / "run", stuck, rank_timeout=4)
    assert isinstance(error := doomed.outcome(0), RankLostError)
    assert "--rank-timeout" in str(error)


def with_a_full_disk(out):
    full = OSError(errno.ENOSPC, "No space left on device")
    with mock.patch("safetensors.torch.save", side_effect=full) if rank() else mock.MagicMock():
        train(out, resume=True, steps=2, parallel="fsdp")


def test_a_shard_that_cannot_be_written_leaves_the_last_checkpoint(two, tmp_path):
    two.run(train, tmp_path, steps=1, parallel="fsdp")
    for error in two.outcomes(with_a_full_disk, tmp_path):
        assert isinstance(error, UserError)
        assert "the disk is full" in str(error)
    assert [folder.name for folder in (tmp_path / "checkpoints").iterdir()] == ["step-00000001"]


def test_a_folder_in_use_is_refused_on_all_ranks(two, tmp_path):
    two.run(train, tmp_path, steps=1)
    with RunFolder.open(tmp_path):
        assert all("is in use" in str(e) for e in two.outcomes(train, tmp_path, resume=True))


def unlike(out, what):
    own = {"lr": {"lr": 0.1 * rank()}, "data": {"data": methods.COMPLETIONS[rank() :: 2]}}
    runs.trainer("sft", out, **own[what])


def unlike_calls(out):
    trainer = runs.trainer("sft", out, eval_data=methods.COMPLETIONS)
    trainer.evaluate() if rank() else trainer.train()


@pytest.mark.parametrize(
    ("call", "options", "cause"),
    [
        (unlike, {"what": "lr"}, "lr is 0.0 on rank 0 and 0.1 on rank 1"),
        (unlike, {"what": "data"}, "the same settings and all of the data"),
        (unlike_calls, {}, "the ranks are out of step"),
        (train, {"device": "cuda:1"}, "device must be auto, cuda or cpu"),
    ],
)
def test_a_mistake_is_named_on_every_rank(call, options, cause, two, tmp_path):
    for error in two.outcomes(call, tmp_path, **options):
        assert isinstance(error, UserError)
        assert cause in str(error)

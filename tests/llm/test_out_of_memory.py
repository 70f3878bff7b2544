import weakref
from collections import Counter, deque
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from rl_engine.errors import UserError
from rl_engine.llm import Objective, rollback
from rl_engine.ops.adam.reference import AdamState
from rl_engine.runs import checkpoints
from tests.distributed.runs import SMOOTH, untimed, weights
from tests.llm import methods, outside


def on_the_host():
    torch.empty(2**50)


def on_a_gpu():
    raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")


@contextmanager
def failing(model, when, fail=on_a_gpu):
    """Run out of memory in the middle of each backward pass for which `when()` is true."""
    failures = []

    def in_backward(gradient):
        if when():
            failures.append(True)
            fail()

    def watch(_, args, output):
        if output.requires_grad:
            output.register_hook(in_backward)

    with model.model.layers[0].register_forward_hook(watch):
        yield failures


def at_calls(*numbers):
    calls = iter(range(1, 10**6))
    return lambda: next(calls) in numbers


def finish(trainer):
    lines = untimed(trainer.steps())
    for line in lines:
        line.pop("accuracy", None)  # At first DPO's margins are 0, so rounding decides this.
    return lines, weights(trainer.model)


def assert_same(actual, expected):
    assert actual[0] == [pytest.approx(line, rel=1e-3, abs=1e-5) for line in expected[0]]
    torch.testing.assert_close(actual[1], expected[1], rtol=0, atol=2e-6)


def warnings_in(caplog):
    return [x.getMessage() for x in caplog.records if "out of memory" in x.getMessage()]


@pytest.mark.parametrize(
    ("method", "options", "fail"),
    [
        ("grpo", {"updates_per_rollout": 2, "minibatches": 2, "kl_coef": 0.1}, on_a_gpu),
        ("ppo", {"critic": "copy", "kl_target": 0.1}, on_the_host),
        ("dpo", {}, on_the_host),
        (outside.Squared, {}, on_a_gpu),
    ],
)
def test_an_update_runs_again_with_the_same_result(method, options, fail, tmp_path, caplog):
    options = {"steps": 3, **SMOOTH, **options}
    expected = finish(methods.trainer(method, tmp_path / "a", **options))
    trainer = methods.trainer(method, tmp_path / "b", **options)
    models = [model for model, _ in trainer._objective._losses()]
    budget = models[0].budget
    with failing(trainer.model, at_calls(1, 3), fail) as failures:
        assert_same(finish(trainer), expected)
    assert len(failures) == len(warnings_in(caplog)) == 2
    assert "update of step 1; trying again with --micro-batch-tokens" in warnings_in(caplog)[0]
    assert all(model.budget < budget for model in models)


def test_the_failed_attempt_is_freed_before_the_next(tmp_path):
    held = []

    def watch(_, args, output):
        if output.requires_grad and held:
            assert held[0]() is None
        elif output.requires_grad:
            held.append(weakref.ref(output))
            output.cycle = output
            on_a_gpu()

    trainer = methods.trainer("sft", tmp_path, steps=1)
    trainer.model.model.layers[0].register_forward_hook(watch)
    trainer.train()
    assert held


@pytest.mark.parametrize(
    ("phase", "step"), [("targets of step 1", 0), ("targets of step 2", 1), ("held-out", 2)]
)
def test_passes_with_no_gradient_run_again(phase, step, tmp_path, caplog):
    options = {"eval_data": methods.COMPLETIONS, **SMOOTH}
    expected = finish(methods.trainer(outside.Squared, tmp_path / "a", **options))
    trainer, first = methods.trainer(outside.Squared, tmp_path / "b", **options), at_calls(1)
    trainer.model.model.layers[0].register_forward_hook(
        lambda *_: on_a_gpu() if trainer.step == step and first() else None
    )
    assert_same(finish(trainer), expected)
    (warning,) = warnings_in(caplog)
    assert phase in warning


@pytest.mark.parametrize("nth", [2, 24])  # one of the policy's, and one of the critic's
def test_the_first_allocation_of_moments_runs_again(nth, tmp_path, monkeypatch, caplog):
    options = {"critic": "copy", **SMOOTH}
    expected = finish(methods.trainer("ppo", tmp_path / "a", **options))
    due, zeros = at_calls(nth), AdamState.zeros
    monkeypatch.setattr(AdamState, "zeros", lambda p: on_a_gpu() if due() else zeros(p))
    assert_same(finish(methods.trainer("ppo", tmp_path / "b", **options)), expected)
    assert len(warnings_in(caplog)) == 1


@pytest.mark.parametrize(
    ("method", "options", "step"),
    [("grpo", {}, 0), ("ppo", {}, 1), ("ppo", {"kl_target": 0.1}, 2), (outside.Squared, {}, 2)],
)
def test_with_nothing_smaller_left_the_run_is_saved_and_resumes(method, options, step, tmp_path):
    options = {"steps": 3, **SMOOTH, **options}
    lines, final = finish(methods.trainer(method, tmp_path / "a", **options))
    trainer = methods.trainer(method, tmp_path / "b", **options)
    with failing(trainer.model, lambda: trainer.step == step), pytest.raises(UserError) as error:
        trainer.train()
    for part in (f"step {step + 1}", "2.00 GiB", "--memory", "--quantize nf4", "adamw-8bit"):
        assert part in str(error.value)
    assert ("--max-new-tokens" in str(error.value)) == isinstance(method, str)
    assert checkpoints.steps(tmp_path / "b") == [step] * bool(step)
    resumed = methods.trainer(method, tmp_path / "b", resume=True, **options)
    assert_same(finish(resumed), (lines[step:], final))


class Busy(Objective):
    """Its `prepare` trains a network and changes the experience, and its `loss` counts."""

    average_over = "tokens"
    not_saved = ("by_hand",)

    def build(self):
        self.net = torch.nn.Sequential(torch.nn.Linear(1, 2), torch.nn.BatchNorm1d(2))
        self.adam = torch.optim.Adam(self.net.parameters(), 0.1)
        self.other = torch.nn.Linear(1, 1)
        self.ours = self.make_optimizer(self.other.named_parameters(), 0.1)
        self.tokens, self.by_hand = Counter(), 0
        self.alias = self.tokens
        self.nested = SimpleNamespace(
            array=np.zeros(1), recent=deque(maxlen=3), sum=torch.zeros(())
        )

    def prepare(self, experience):
        x = torch.randn(4, 1)
        self.net(x).exp().mean().backward()
        self.adam.step()
        self.ours.minimize(self.other(x).square().mean())
        self.nested.recent.append(float(x.sum()))
        self.lazy = getattr(self, "lazy", 0) + 1
        experience.samples.reverse()
        first = len(experience.samples[0].ids)
        return {"old": self.policy.score(experience.samples)}, {"first": first}

    def loss(self, policy, batch, targets):
        self.tokens["all"] += len(batch.tokens)
        self.nested.array += len(batch.tokens)
        self.nested.sum.add_(len(batch.tokens))
        self.by_hand += len(batch.tokens)
        return -policy.logprobs(batch)[0]

    def after_step(self, step):
        tensors = [*self.net.state_dict().values(), *self.other.parameters(), self.nested.sum]
        numbers = [self.alias["all"], *self.nested.array, *self.nested.recent]
        numbers += [self.by_hand, self.lazy, *(x.detach().sum() for x in tensors)]
        return {f"state{i}": x for i, x in enumerate(numbers)}

    def state_dict(self):
        return super().state_dict() | {"by_hand": self.by_hand}


def test_a_users_state_does_not_count_twice(tmp_path, caplog):
    expected = finish(methods.trainer(Busy, tmp_path / "a", **SMOOTH))
    trainer, due = methods.trainer(Busy, tmp_path / "b", **SMOOTH), at_calls(1, 2)
    trainer.model.model.layers[0].register_forward_hook(
        lambda *_: on_a_gpu() if trainer.step and due() else None
    )
    assert_same(finish(trainer), expected)
    trainer, first = methods.trainer(Busy, tmp_path / "c", **SMOOTH), at_calls(1)
    trainer.model.model.layers[0].register_forward_hook(lambda *_: on_a_gpu() if first() else None)
    with failing(trainer.model, at_calls(1)):
        assert_same(finish(trainer), expected)
    assert len(warnings_in(caplog)) == 4


def test_weights_that_cannot_be_put_back_stop_the_run_unsaved(tmp_path, monkeypatch):
    monkeypatch.setattr(rollback, "_WEIGHT_BYTES", 0)
    trainer = methods.trainer(Busy, tmp_path)
    trainer.model.model.layers[0].register_forward_hook(
        lambda *_: on_a_gpu() if trainer.step else None
    )
    with pytest.raises(UserError, match="cannot run again, since it changed weights of Busy"):
        trainer.train()
    assert checkpoints.steps(tmp_path) == []

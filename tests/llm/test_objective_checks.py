"""Mistakes in a user's objective that would otherwise give a wrong result with no error."""

from dataclasses import dataclass

import pytest
import torch
import torch.nn.functional as F

from rl_engine import Objective, llm
from rl_engine.errors import UserError
from rl_engine.llm.gap import BuiltinGapCheck, GapError
from rl_engine.llm.objectives import GRPO
from rl_engine.runs import checkpoints
from rl_engine.settings import check_config_class
from tests.llm import methods, naive, tiny


class Likelihood(Objective):
    average_over = "samples"

    def loss(self, policy, batch, targets):
        return -batch.sum(policy.logprobs(batch)[0])


def variant(**members):
    return type("Mine", (Likelihood,), members)


@pytest.mark.parametrize("layout", [{"packing": False}, {"micro_batch_tokens": 20}])
def test_a_pair_stays_together_whatever_the_unit(layout, tmp_path):
    def loss(self, policy, batch, targets):
        sums = batch.sum(policy.logprobs(batch)[0])
        return -F.logsigmoid(sums[::2] - sums[1::2]).mean()

    options = {"prompts_per_step": 5, "steps": 1}
    by_rows = variant(data="preferences", average_over="rows", loss=loss)
    _, (expected,), _ = methods.run(by_rows, tmp_path / "rows", **options)
    by_samples = variant(data="preferences", loss=loss)
    _, (seen,), _ = methods.run(by_samples, tmp_path / "samples", **options, **layout)
    naive.assert_same_gradients(seen.gradients, expected.gradients)


@pytest.mark.parametrize(
    ("reduce", "message"),
    [
        (lambda batch, x: batch.sum(x).sum(), "not a mean over samples"),
        (lambda batch, x: x.mean(), "not a mean over samples"),
        (lambda batch, x: batch.sum(x) / len(batch.samples), "not a mean over samples"),
        (lambda batch, x: batch.sum(x).view(-1, 2).var(1).mean(), "fails on a micro-batch of 1"),
    ],
)
def test_a_loss_that_depends_on_the_micro_batches_is_refused(reduce, message, tmp_path):
    mine = variant(loss=lambda _, policy, batch, __: reduce(batch, policy.logprobs(batch)[0]))
    with pytest.raises(UserError, match=message):
        methods.run(mine, tmp_path, steps=1, shuffle=False)


def test_a_wrong_mean_is_found_after_a_step_that_hides_it(tmp_path):
    mine = variant(loss=lambda _, policy, batch, __: policy.logprobs(batch)[0].mean())
    rows = [methods.COMPLETIONS[i] for i in (0, 2, 0, 1)]  # The first two have one length.
    steps = methods.trainer(mine, tmp_path, data=rows, shuffle=False).steps()
    next(steps)
    with pytest.raises(UserError, match="not a mean over samples"):
        next(steps)


def test_a_term_added_to_grpo_must_follow_its_reduction(tmp_path):
    class Mine(GRPO):
        def loss(self, policy, batch, targets):
            loss, stats = super().loss(policy, batch, targets)
            return loss - 0.1 * policy.logprobs(batch)[0].mean(), stats

    methods.run(Mine, tmp_path / "tokens")
    with pytest.raises(UserError, match="not a mean over samples"):
        methods.run(Mine, tmp_path / "samples", reduction="constant")


def test_the_check_allows_a_random_loss_and_leaves_no_trace(tmp_path):
    class Noisy(Likelihood):
        def build(self):
            self.draws = []

        def loss(self, policy, batch, targets):
            self.draws.append(float(torch.rand(())))
            return super().loss(policy, batch, targets) * self.draws[-1]

    trainer = methods.trainer(Noisy, tmp_path, steps=3)
    trainer.train()
    torch.manual_seed(0)
    assert trainer._objective.draws == [float(torch.rand(())) for _ in range(3)]


@pytest.mark.parametrize("layout", [{}, {"micro_batch_tokens": 1, "packing": False}])
@pytest.mark.parametrize(("group_size", "max_new_tokens"), [(1, 1), (1, 5), (2, 1)])
def test_a_length_that_fits_two_units_is_read_rightly(group_size, max_new_tokens, layout, tmp_path):
    def targets_of(samples):
        return {
            "token": [token for sample in samples for token in sample.completion_ids],
            "sample": [sum(sample.ids) for sample in samples],
            "row": [sum(sample.prompt_ids) for sample in samples[::group_size]],
        }

    def loss(self, policy, batch, targets):
        expected = targets_of(batch.samples)
        assert {name: targets[name].tolist() for name in expected} == expected
        return batch.sum(policy.logprobs(batch)[0]).view(-1, group_size).mean(1)

    members = {"data": "prompts", "average_over": "rows", "loss": loss}
    mine = variant(prepare=lambda _, experience: targets_of(experience.samples), **members)
    sizes = {"group_size": group_size, "max_new_tokens": max_new_tokens, "prompts_per_step": 5}
    methods.run(mine, tmp_path, updates_per_rollout=2, minibatches=2, **sizes, **layout)


def test_a_row_may_come_twice_in_a_step(tmp_path):
    def loss(self, policy, batch, targets):
        return targets["place"] + 0 * batch.sum(policy.logprobs(batch)[0])

    mine = variant(prepare=lambda *_: {"place": torch.arange(8.0)}, loss=loss)
    (metrics,), *_ = methods.run(mine, tmp_path, prompts_per_step=8, steps=1)
    assert metrics["loss"] == 3.5


@pytest.mark.parametrize("stepped", [False, True])
def test_weights_that_are_never_stepped_are_named_once(stepped, tmp_path, caplog):
    class Head(Likelihood):
        def build(self):
            self.head = torch.nn.Linear(self.policy.hidden_size, 1)
            self.sgd = torch.optim.SGD(self.head.parameters(), 0.1)

        def loss(self, policy, batch, targets):
            return batch.mean(self.head(policy.hidden_states(batch))[:, 0]) ** 2

        def after_step(self, step):
            if stepped:
                self.sgd.step()

    methods.run(Head, tmp_path)
    assert caplog.text.count("self.head gets gradients") == (not stepped)


def test_held_out_groups_are_sampled_as_in_training(tmp_path):
    def loss(self, policy, batch, targets):
        return batch.sum(policy.logprobs(batch)[0]).view(-1, 3).var(1)

    mine = variant(data="prompts", average_over="rows", needs_rewards=False, loss=loss)
    result = methods.trainer(mine, tmp_path, eval_data=tiny.PROMPTS[:2]).evaluate()
    sums = torch.tensor([sum(sample["logprobs"]) for sample in result.samples]).view(2, 3)
    assert 0 < result.metrics["loss"] == pytest.approx(float(sums.var(1).mean()), rel=1e-3)


def test_an_evaluation_with_no_loss_says_that_it_keeps_no_best(tmp_path, caplog):
    mine = variant(evaluate=lambda *_: {"accuracy": 1})
    methods.run(mine, tmp_path, eval_data=methods.COMPLETIONS, eval_every=1)
    assert caplog.text.count("no best/ is kept") == 1


def test_metrics_with_our_names_are_kept_beside_ours(tmp_path, caplog):
    mine = variant(
        prepare=lambda *_: ({}, {"step": 77}),
        loss=lambda *given: (Likelihood.loss(*given), {"loss": 7.0}),
        after_step=lambda *_: {"lr": 5.0},
    )
    (_, metrics), *_ = methods.run(mine, tmp_path)
    assert [metrics[f"objective/{name}"] for name in ("step", "loss", "lr")] == [77, 7, 5]
    assert (metrics["step"], metrics["lr"]) == (2, 3e-3)
    assert caplog.text.count("objective/loss") == 1


@pytest.mark.parametrize(("fault", "saved"), [("prepare", []), ("gap", []), ("reward", [1])])
def test_the_state_of_a_dropped_rollout_is_not_saved(fault, saved, tmp_path, monkeypatch):
    def fail(where, step):
        if where == fault and step == 1:
            raise GapError("dropped")

    def prepare(self, experience):
        self.count = getattr(self, "count", 0) + 1
        fail("prepare", self.count - 1)
        return {}

    def reward(completions, trainer_state):
        fail("reward", trainer_state.global_step)
        return [1.0] * len(completions)

    monkeypatch.setattr(BuiltinGapCheck, "check", lambda _, parts, step: fail("gap", step))
    with pytest.raises(UserError, match="dropped"):
        methods.run(variant(data="prompts", prepare=prepare), tmp_path, rewards=[reward])
    assert checkpoints.steps(tmp_path) == saved


def test_a_field_that_takes_over_ours_is_named(caplog):
    @dataclass(frozen=True)
    class Mine(llm.RolloutConfig):
        lr: float = 0.1
        max_grad_norm: float = 0.5
        schedule: str = "cosine"
        betas: float = 0.5
        temperature: float = 0.05
        """Softmax temperature of the reward weights."""

    check_config_class(Mine)
    betas, temperature = caplog.messages
    assert "--betas (Decay rates of AdamW's moments)" in betas
    assert "--temperature (Temperature of the policy" in temperature


def test_the_names_of_sampling_settings_are_free_where_nothing_is_sampled(tmp_path):
    @dataclass(frozen=True)
    class Config(llm.SupervisedConfig):
        updates_per_rollout: int = 2
        minibatches: int = 2
        max_new_tokens: int = 10**6

    ours, *_ = methods.run(variant(Config=Config), tmp_path / "named")
    theirs, *_ = methods.run(Likelihood, tmp_path / "plain")
    assert [line["loss"] for line in ours] == [line["loss"] for line in theirs]


def test_a_list_on_the_class_is_saved_and_evaluating_leaves_it_alone(tmp_path):
    def prepare(self, experience):
        self.history.append(1.0)
        return {}, {"seen": len(self.history)}

    for steps in (2, 3):  # A new class each time, as in a new process.
        mine = variant(history=[], prepare=prepare)
        options = {"steps": steps, "resume": True, "eval_data": methods.COMPLETIONS}
        assert methods.trainer(mine, tmp_path, **options).train()["seen"] == steps


def test_a_rate_that_changes_on_resuming_reaches_the_objectives_own_optimizer(tmp_path):
    def build(self):
        self.gain = torch.nn.Parameter(torch.ones(()))
        self.sgd = torch.optim.SGD([self.gain], self.config.lr)

    mine = variant(build=build, after_step=lambda self, _: {"rate": self.sgd.param_groups[0]["lr"]})
    methods.trainer(mine, tmp_path, steps=1, lr=0.01).train()
    assert methods.trainer(mine, tmp_path, lr=0.02, resume=True).train()["rate"] == 0.02

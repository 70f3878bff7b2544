import pytest
import torch

from rl_engine.errors import UserError
from rl_engine.llm import Objective, loss_scaling
from rl_engine.llm.model import forward
from rl_engine.runs import checkpoints, read_checkpoint
from tests.distributed.runs import untimed, watching_rollouts
from tests.llm import methods, outside


def distance(actual, expected):
    gaps = [(actual[name] - x).flatten() for name, x in expected.items()]
    return float(torch.cat(gaps).norm() / torch.nn.utils.get_total_norm(expected.values()))


class Faint(Objective):
    average_over = "tokens"

    def loss(self, policy, batch, targets):
        return -1e-7 * policy.logprobs(batch)[0]


def faint_advantages(rewards):
    return 1e-7 * (rewards - rewards.mean(1, keepdim=True))


@pytest.mark.parametrize(
    ("method", "options"), [(Faint, {}), ("grpo", {"advantage_fn": faint_advantages})]
)
def test_gradients_too_small_for_fp16_survive(method, options, tmp_path, monkeypatch):
    """Each runs one of the two fused heads."""

    def gradients(name, precision, replay=None):
        with watching_rollouts(replay) as taken:
            run = methods.run(method, tmp_path / name, steps=1, precision=precision, **options)
        return run[1][0].gradients, taken

    exact, taken = gradients("a", "fp32")
    assert distance(gradients("b", "fp16", taken)[0], exact) < 0.02
    monkeypatch.setattr(loss_scaling, "INITIAL_SCALE", 1.0)
    assert distance(gradients("c", "fp16", taken)[0], exact) > 0.5


@pytest.mark.parametrize(
    ("method", "options"), [("ppo", {"critic": "copy"}), (outside.Squared, {})]
)
def test_every_optimizer_gets_true_gradients_after_an_overflow(
    method, options, tmp_path, monkeypatch
):
    monkeypatch.setattr(loss_scaling, "INITIAL_SCALE", 2.0**24)
    options = {"adam_eps": 1e-3, "schedule": "linear", **options}
    with watching_rollouts() as taken:
        exact, expected, _ = methods.run(method, tmp_path / "a", **options)
    with watching_rollouts(taken):
        lines, seen, _ = methods.run(method, tmp_path / "b", precision="fp16", **options)
    assert len(seen) == len(expected) == 4
    for own, theirs in zip(seen, expected, strict=True):
        assert distance(own.gradients, theirs.gradients) < 0.05
    for line, other in zip(untimed(lines), untimed(exact), strict=True):
        assert 1 < line.pop("loss_scale") < 2**24
        del line["epoch"], other["epoch"]  # Replayed rollouts take no prompts.
        assert line == pytest.approx(other, rel=0.05, abs=0.01)


class Patient(Objective):
    """It adds up gradients over the steps, one of them by a backward pass of its own."""

    average_over = "tokens"
    not_saved = ("loose",)

    def build(self):
        self.added, self.inner, self.loose = (torch.ones((), requires_grad=True) for _ in range(3))
        self.calls = 0

    def loss(self, policy, batch, targets):
        self.calls += 1
        if torch.is_grad_enabled():
            (5 * self.inner).backward()
        return 3 * self.added + 7 * self.loose - policy.logprobs(batch)[0]

    def after_step(self, step):
        names = ("added", "inner", "loose")
        return {"calls": self.calls} | {name: getattr(self, name).grad for name in names}


def test_an_objectives_own_gradients_add_up_unscaled(tmp_path, monkeypatch):
    monkeypatch.setattr(loss_scaling, "INITIAL_SCALE", 2.0**24)
    monkeypatch.setattr(loss_scaling, "GROWTH_STEPS", 1)  # so that later steps overflow too
    lines = methods.run(Patient, tmp_path, steps=3, lr=0.0, precision="fp16")[0]
    found = [[line[name] for name in ("calls", "added", "inner", "loose")] for line in lines]
    assert found == [pytest.approx([n, 3 * n, 5 * n, 7 * n]) for n in (1, 2, 3)]
    assert lines[-1]["loss_scale"] < 4 * lines[0]["loss_scale"] < 2**24


def test_the_scale_grows_and_resumes(tmp_path, monkeypatch):
    monkeypatch.setattr(loss_scaling, "GROWTH_STEPS", 2)
    options = {"precision": "fp16", "steps": 5}
    whole = methods.run(Faint, tmp_path / "a", **options)[0]
    assert [line["loss_scale"] / 2**16 for line in whole] == [1, 1, 2, 2, 4]
    methods.run(Faint, tmp_path / "b", **options | {"steps": 3})
    rest = methods.run(Faint, tmp_path / "b", resume=True, **options)[0]
    assert untimed(rest) == untimed(whole[3:])


def test_a_change_in_what_auto_means_is_reported(tmp_path, monkeypatch, caplog):
    methods.run("sft", tmp_path, steps=1)
    with monkeypatch.context() as patch:
        patch.setattr(forward, "product_dtype", lambda *_, **__: torch.float16)
        assert "loss_scale" in methods.run("sft", tmp_path, steps=2, resume=True)[0][0]
    assert "trained in fp32 or bf16, and precision auto means fp16 here" in caplog.text
    assert "loss_scale" not in methods.run("sft", tmp_path, steps=3, resume=True)[0][0]
    assert "trained in fp16, and" in caplog.text


@pytest.mark.parametrize(
    ("method", "where", "cause"),
    [
        ("sft", "forward", "loss of step 2 is nan"),
        ("grpo", "forward", "logits after step 1"),
        ("sft", "backward", "gradient of step 2 is not finite"),
    ],
)
def test_what_no_scale_can_mend_is_saved_for_another_precision(method, where, cause, tmp_path):
    def magnify(_, args, output):
        if trainer.step and where == "forward":
            return output * 1e6 * 1e6
        if trainer.step and output.requires_grad:
            output.register_hook(lambda gradient: gradient * 1e6 * 1e6)

    trainer = methods.trainer(method, tmp_path, precision="fp16")
    trainer.model.model.layers[0].mlp.register_forward_hook(magnify)
    with pytest.raises(UserError, match=f"{cause}.*--precision bf16, or fp32"):
        trainer.train()
    assert checkpoints.steps(tmp_path) == [1]
    assert read_checkpoint(tmp_path)[1]["loss_scale"]["scale"] > 1
    assert methods.trainer(method, tmp_path, precision="fp32", resume=True).train()["step"] == 2

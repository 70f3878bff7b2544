"""A user's objective: its gradient however a step is divided, its state, and its mistakes."""

import json
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch

import rl_engine
from rl_engine import Objective, llm
from rl_engine.cli import main
from rl_engine.errors import UserError
from rl_engine.llm.objectives import DPO, GRPO, PPO, SFT
from rl_engine.runs import published, read_checkpoint, read_config, read_metrics
from tests.distributed.runs import untimed, watching_rollouts
from tests.llm import methods, naive, outside, tiny

LAYOUTS = [
    {"micro_batch_tokens": 60},
    {"micro_batch_tokens": 1, "packing": False},
    {"micro_batch_tokens": 110, "packing": False},
]


@pytest.mark.parametrize(
    ("objective", "options"),
    [
        (outside.Squared, {}),
        (outside.Odds, {}),
        (outside.Focal, {}),
        (outside.Sharpen, {"updates_per_rollout": 2, "minibatches": 2}),
    ],
)
def test_any_layout_gives_the_same_gradients_and_metrics(objective, options, tmp_path):
    options = {"prompts_per_step": 5, "adam_eps": 1e-3, **options}
    with watching_rollouts() as rollouts:  # The padded engine would draw other samples.
        metrics, seen, _ = methods.run(objective, tmp_path / "whole", **options)
    for i, layout in enumerate(LAYOUTS):
        with watching_rollouts(rollouts):
            lines, steps, _ = methods.run(objective, tmp_path / str(i), **options, **layout)
        for ours, theirs in zip(steps, seen, strict=True):
            naive.assert_same_gradients(ours.gradients, theirs.gradients)
        for ours, theirs in zip(untimed(lines), untimed(metrics), strict=True):
            ours["epoch"] = theirs["epoch"]  # A replay takes no prompts.
            assert ours == pytest.approx(theirs, rel=1e-3, abs=1e-5)


@pytest.mark.parametrize("family", ["llama", "long rotary"])
@pytest.mark.parametrize(
    ("objective", "sides"), [(outside.Odds, ("chosen", "rejected")), (outside.Focal, ("chosen",))]
)
def test_the_gradient_is_that_of_the_loss_written_out(objective, sides, family, tmp_path):
    options = {"prompts_per_step": 5, "shuffle": False, "steps": 1, "micro_batch_tokens": 70}
    metrics, seen, _ = methods.run(objective, tmp_path, methods.model(family), **options)
    model, encode = methods.model(family), tiny.tokenizer().encode
    loss = objective.written_out(
        [
            naive.logprobs(model, encode(row["prompt"]), [*encode(row[side]), tiny.EOS])[0]
            for row in methods.PAIRS
            for side in sides
        ]
    )
    loss.backward()
    assert metrics[0]["loss"] == pytest.approx(loss.item(), rel=1e-4)
    naive.assert_same_gradients(seen[0].gradients, naive.gradients(model))


@pytest.mark.parametrize(
    ("objective", "options", "rows"),
    [
        (outside.Squared, {}, methods.COMPLETIONS),
        (outside.Squared, {"lora_rank": 2}, methods.COMPLETIONS),
        (outside.Sharpen, {"updates_per_rollout": 2, "minibatches": 2}, tiny.PROMPTS),
    ],
)
def test_resuming_is_exact_and_evaluating_leaves_no_trace(objective, options, rows, tmp_path):
    expected = list(methods.trainer(objective, tmp_path / "whole", steps=5, **options).steps())
    options = {"eval_data": rows, "eval_every": 1, **options}
    methods.trainer(objective, tmp_path / "parts", steps=3, **options).train()
    methods.trainer(objective, tmp_path / "parts", steps=5, resume=True, **options).train()
    lines = read_metrics(tmp_path / "parts")
    for ours, theirs in zip(untimed(lines), untimed(expected), strict=True):
        assert {name: ours[name] for name in theirs} == theirs
    best = published.read_manifest(tmp_path / "parts/best")
    assert best["eval/loss"] == min(line["eval/loss"] for line in lines)


def test_a_run_with_no_rewards_does_not_complain_of_them(tmp_path, caplog):
    (metrics, _), *_ = methods.run(outside.Sharpen, tmp_path)
    assert metrics["reward"] is None
    assert metrics["logprob_gap"] < 1e-5
    assert "scored" not in caplog.text


def test_evaluate_takes_the_config_of_a_users_sampling_objective():
    given = methods.model(), tiny.PROMPTS, tiny.spread
    ours, theirs = (
        llm.evaluate(*given, kind(max_new_tokens=4), tiny.tokenizer())
        for kind in (llm.RolloutConfig, llm.GRPOConfig)
    )
    assert ours == theirs


@pytest.mark.parametrize("base", [GRPO, PPO, DPO, SFT])
def test_a_subclass_of_ours_is_trained_and_scored_on_its_own_loss(base, tmp_path):
    class Exploring(base):
        def loss(self, policy, batch, targets):
            loss, stats = super().loss(policy, batch, targets)
            entropy = policy.logprobs(batch)[1]
            return 0 * loss - (batch.mean(entropy) if base is DPO else entropy).mean(), stats

    rows = {DPO: methods.PAIRS, SFT: methods.COMPLETIONS}.get(base)
    flat = [lambda completions: [1.0] * len(completions)]  # GRPO itself would skip these groups.
    trainer = methods.trainer(Exploring, tmp_path, rewards=flat, eval_data=rows, steps=1)
    metrics = trainer.train()
    assert metrics["grad_norm"] > 0 > metrics["loss"]
    assert metrics.get("eval/loss", -1) < 0
    assert base is not GRPO or metrics["loss"] == pytest.approx(-metrics["entropy"])


def _terms(self, policy, batch, targets):
    return -policy.logprobs(batch)[0]


class Undecorated(llm.SupervisedConfig):
    beta: float = 0.1


@dataclass(frozen=True)
class Unchecked(llm.SupervisedConfig):
    def __post_init__(self):
        pass


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"average_over": None}, 'must set average_over to "tokens"'),
        ({"average_over": "samples"}, r"a term for each of the micro-batch's 2 samples.*got \[\d"),
        ({"loss": Objective.loss}, "must define loss"),
        ({"Config": llm.GRPOConfig}, "must derive from rl_engine.llm.SupervisedConfig"),
        ({"Config": Undecorated}, "needs the decorator"),
        ({"prepare": lambda *_: [1]}, "must return a dict of targets"),
        ({"prepare": lambda *_: {"x": torch.ones(99)}}, "or the 2 samples; got shape"),
        ({"prepare": lambda *_: {"x": ["a", "b"]}}, "must be a tensor or hold numbers"),
        ({"prepare": lambda *_: ({}, {"x": "a"})}, "must be a dict of numbers"),
        ({"prepare": lambda _, e: {"x": e.column("label")}}, "reads the column 'label'"),
        ({"prepare": lambda self, _: self.reference}, "needs_reference = True"),
        ({"loss": lambda *given: _terms(*given).detach()}, "no gradient"),
        ({"loss": lambda _, policy, batch, __: policy.logprobs(batch)}, "or that and a dict"),
        ({"loss": lambda _, policy, batch, __: policy.score(batch.samples)}, "call it in prepare"),
        ({"build": lambda self: setattr(self, "x", iter(()))}, "not_saved"),
        ({"loss": lambda _, p, batch, __: batch.sum(p.logprobs(batch))}, "logprobs gives a pair"),
        ({"loss": lambda _, p, batch, __: batch.sum(batch.lengths)}, r"tokens; got shape \[2\]"),
        ({"prepare": lambda _, e: e.repeat(torch.ones(3))}, "each of the 2 samples"),
        ({"__init__": lambda self: None}, r"in build\(self\)"),
        ({"__init__": lambda self, config: None}, r"in build\(self\)"),
        ({"Config": Unchecked}, r"Unchecked.__post_init__ must call super"),
        ({"loss": lambda *given: _terms(*given) + torch.nan}, "the loss of step 1 is nan"),
        (
            {"prepare": lambda *_: {"w": torch.nan}, "loss": lambda *x: _terms(*x) * x[3]["w"]},
            "the target 'w' of Mine.prepare holds NaN",
        ),
    ],
)
def test_mistakes_are_named(members, message, tmp_path):
    mine = type("Mine", (Objective,), {"average_over": "tokens", "loss": _terms, **members})
    settings = {"model": methods.model(), "tokenizer": tiny.tokenizer(), "steps": 1}
    with pytest.raises(UserError, match=message):
        rl_engine.train(
            mine, data=methods.COMPLETIONS, out=tmp_path, prompts_per_step=2, **settings
        )


def test_a_setting_may_not_take_the_name_of_an_input(tmp_path):
    @dataclass(frozen=True)
    class Clashing(llm.SupervisedConfig):
        model: str = "teacher"

    with pytest.raises(UserError, match=r"Clashing\.model has the name of a flag"):
        rl_engine.train(type("Mine", (outside.Focal,), {"Config": Clashing}), out=tmp_path)


TRAINERS = """
from rl_engine import llm
from tests.llm import outside, tiny

class Signed(llm.GRPOTrainer):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, advantage_fn=lambda x: (x - x.mean()).sign(), **kwargs)

class Scored(llm.GRPOTrainer):
    def __init__(self, model, data, **kwargs):
        super().__init__(model, data, [tiny.spread], **kwargs)

class Focused(llm.SFTTrainer):
    objective = outside.Focal

class Squared(outside.Squared):
    pass

class Sharpen(outside.Sharpen):
    pass
"""
SAMPLING = "--data prompts.jsonl --max-new-tokens 4 --group-size 2"


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tiny.save("base")
    Path("mine.py").write_text(TRAINERS)
    for name, rows in {"prompts": tiny.PROMPTS, "answers": methods.COMPLETIONS}.items():
        Path(f"{name}.jsonl").write_text("\n".join(map(json.dumps, rows)))


@pytest.mark.usefixtures("project")
@pytest.mark.parametrize(
    ("name", "flags", "score"),
    [
        ("Signed", f"{SAMPLING} --reward {tiny.__file__}:spread", "reward"),
        ("Scored", SAMPLING, "reward"),
        ("Focused", "--data answers.jsonl", "loss"),
        ("Squared", "--data answers.jsonl --power 1.5", "error"),
        ("Sharpen", SAMPLING, "loss"),
    ],
)
def test_the_commands_serve_a_users_class(name, flags, score, capsys):
    train = f"train mine.py:{name} {flags} --model base --prompts-per-step 2 --lr 0.01"
    for line in (f"{train} --out whole --steps 2", f"{train} --out run --steps 1"):
        assert main(line.split()) == 0
    assert main(["resume", "run", "--steps", "2"]) == 0
    weights = [read_checkpoint(folder)[1]["model"] for folder in ("run", "whole")]
    torch.testing.assert_close(*weights, rtol=0, atol=0)
    assert read_config("run")["algorithm_class"] == f"{Path('mine.py').resolve()}:{name}"
    capsys.readouterr()
    assert main(["eval", "run", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)[score] is not None
    assert main(["export", "run", "exported"]) == 0


@pytest.mark.usefixtures("project")
def test_a_run_from_elsewhere_needs_trust_for_its_class(monkeypatch, capsys):
    line = "train mine.py:Squared --data answers.jsonl --model base --out run --steps 1"
    assert main(line.split()) == 0
    monkeypatch.setenv("XDG_DATA_HOME", str(Path("another user").absolute()))
    for command in (["resume", "run"], ["eval", "run"], ["export", "run", "exported"]):
        assert main(command) == 2
        assert "--trust" in capsys.readouterr().err
    assert main(["eval", "run", "--trust"]) == 0


@pytest.mark.usefixtures("project")
@pytest.mark.parametrize("method", ["grpo", GRPO, llm.GRPOTrainer])
def test_train_takes_a_name_or_a_class_and_resumes_with_the_saved_settings(method, capsys):
    given = {"out": "run", "rewards": [tiny.spread], "quiet": True}
    settings = {"prompts_per_step": 2, "max_new_tokens": 4, "preset": "rloo", "steps": 1}
    capsys.readouterr()
    rl_engine.train(method, model="base", data="prompts.jsonl", **given, **settings)
    trainer = rl_engine.train(method, resume=True, steps=2, **given)
    assert isinstance(trainer, llm.GRPOTrainer)
    assert (trainer.step, trainer.config.baseline) == (2, "leave_one_out")
    assert read_config("run")["algorithm"] == "grpo"
    assert not capsys.readouterr().out
    with pytest.raises(UserError, match="rewards lived only in the memory"):
        rl_engine.train(method, out="run", resume=True, steps=3)
    with pytest.raises(UserError, match=r"no setting 'stepz' \(did you mean 'steps'"):
        rl_engine.train(method, stepz=3, **given)

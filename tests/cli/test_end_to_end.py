"""The commands on a tiny model, in real processes that get real signals."""

import json
import os
import random
import shutil
import signal
import time

import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

from rl_engine import llm
from rl_engine.llm.data.tasks import TASKS
from rl_engine.runs import read_checkpoint, read_config, read_metrics
from tests.cli.processes import Command
from tests.llm import tiny

pytestmark = pytest.mark.slow

STEPS = 16
REWARDS = """
import pathlib, random, resource, time

HERE = pathlib.Path(__file__).parent

def letters(completions, letter, trainer_state):
    # A test makes something happen during a step by leaving a file with the step's number.
    step = trainer_state.global_step + 1
    while (HERE / f"hold-{step}").exists():
        (HERE / "holding").touch()
        time.sleep(0.005)
    if (HERE / f"fail-{step}").exists():
        raise KeyError("judge is down")
    if (HERE / f"fill-{step}").exists():
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
    return [text.count(wanted) + 0.01 * len(text) for text, wanted in zip(completions, letter)]

def noise(completions):
    return [0.35 * random.random() for _ in completions]
"""
TRAIN = f"""
    train grpo --model model --data train.jsonl --reward rewards.py:letters --reward rewards:noise
    --out run --steps {STEPS} --seed 3 --lr 0.01 --prompts-per-step 2 --group-size 4
    --max-new-tokens 5 --temperature 0.7 --micro-batch-tokens 40 --checkpoint-every 2
    --keep-checkpoints 1 --rollout builtin --device cpu --kl-coef 0.05
""".split()


def make_project(folder):
    tiny.save(folder / "model")
    rows = [
        {"prompt": f"say {letter * n}:", "letter": letter} for n, letter in enumerate("cdefg", 1)
    ]
    (folder / "train.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (folder / "rewards.py").write_text(REWARDS)
    return folder


def outcome(run):
    """Everything that a run makes, but for its timings."""
    metrics = [
        {name: value for name, value in row.items() if "second" not in name and name != "elapsed"}
        for row in read_metrics(run)
    ]
    weights = (run / "model" / "model.safetensors").read_bytes()
    return metrics, (run / "samples.jsonl").read_text(), weights


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    """The folder of a run that nothing disturbed."""
    folder = make_project(tmp_path_factory.mktemp("whole"))
    assert f"step {STEPS}/{STEPS}  reward " in Command(TRAIN, folder).finish()
    return folder / "run"


@pytest.fixture
def project(tmp_path):
    return make_project(tmp_path / "my project")


@pytest.fixture
def start(project):
    commands = []

    def start_command(*arguments, folder=project):
        commands.append(Command(arguments, folder))
        return commands[-1]

    yield start_command
    for command in commands:
        command.process.kill()
        command.process.join()


def held_at(step, project, start, *flags):
    """A run that waits inside a step's reward until `hold-<step>` is deleted."""
    (project / f"hold-{step}").touch()
    command = start(*TRAIN, *flags)
    command.wait_until((project / "holding").exists)
    return command


def test_the_run_folder(whole):
    metrics = read_metrics(whole)
    assert [row["step"] for row in metrics] == list(range(1, STEPS + 1))
    assert {"reward", "reward/letters", "reward/noise", "loss", "elapsed"} <= metrics[0].keys()
    assert read_config(whole)["config"]["temperature"] == 0.7
    assert os.listdir(whole / "checkpoints") == [f"step-{STEPS:08d}"]
    assert list(whole.glob("events.out.tfevents.*"))
    trained = AutoModelForCausalLM.from_pretrained(whole / "model")
    assert not trained.lm_head.weight.equal(tiny.model().lm_head.weight)
    assert len(AutoTokenizer.from_pretrained(whole / "model")) == tiny.VOCAB_SIZE


@pytest.mark.parametrize("seed", [0, 1])
def test_kill_9_at_random_moments_then_resume(project, start, whole, seed):
    chance, run = random.Random(seed), project / "run"
    step_seconds = read_metrics(whole)[-1]["step_seconds"]

    def kill(command, moment, steps_later=0.0):
        command.wait_until(lambda: moment(command) or not command.process.is_alive())
        time.sleep(steps_later * step_seconds)
        command.process.kill()
        command.process.join()
        assert command.process.exitcode in (-signal.SIGKILL, 0), command.output

    def resume():
        return start("resume", run, folder=project.parent)

    kill(start(*TRAIN), lambda _: (run / "config.json").exists(), chance.uniform(0, 2))
    kill(resume(), lambda _: any(run.glob("checkpoints/.*")))  # while one is being written
    for _ in range(2):
        kill(resume(), lambda command: "  reward " in command.output, chance.uniform(0, 4))
    kill(resume(), lambda _: any(run.glob(".model*")))
    start("resume", "run").finish()
    assert outcome(run) == outcome(whole)
    assert [path.name for path in run.rglob(".*")] == [".lock"]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_a_checkpoint_and_says_how_to_resume(project, start, whole, number):
    command = held_at(3, project, start)
    os.kill(command.process.pid, number)
    (project / "hold-3").unlink()
    assert command.finish(128 + number).count("rl-engine resume") == 1
    assert read_checkpoint(project / "run")[0] == 3
    start("resume", "run").finish()
    assert outcome(project / "run") == outcome(whole)


def test_resume_to_a_larger_total(project, start, whole):
    start(*TRAIN, "--steps", 5).finish()
    assert "already at step 5" in start("resume", "run", "--steps", 4).finish(2)
    start("resume", "run", "--steps", STEPS).finish()
    assert outcome(project / "run") == outcome(whole)
    with open(project / "train.jsonl", "a") as file:
        file.write('{"prompt": "new", "letter": "n"}\n')
    assert "has changed" in start("resume", "run", "--steps", STEPS + 1).finish(2)


def test_a_live_run_can_be_read_but_not_written(project, start, whole):
    first = held_at(4, project, start)
    assert "already holds a run" in start(*TRAIN).finish(2)
    assert "in use" in start("resume", "run").finish(2)
    assert "at step 2" in start("eval", "run").finish()
    (project / "hold-4").unlink()
    first.finish()
    assert outcome(project / "run") == outcome(whole)


@pytest.mark.parametrize(
    ("fault", "cause", "saved"),
    [
        ("fill-5", "cannot write", 4),
        ("fail-6", "reward function 'letters' raised KeyError: 'judge is down'", 5),
    ],
)
def test_a_fault_is_named_and_the_run_can_go_on(project, start, whole, fault, cause, saved):
    (project / fault).touch()
    assert cause in start(*TRAIN).finish(2)
    assert read_checkpoint(project / "run")[0] == saved
    (project / fault).unlink()
    start("resume", "run").finish()
    assert outcome(project / "run") == outcome(whole)


def test_a_reward_that_hangs(project, start):
    command = held_at(2, project, start, "--reward-timeout", 1)
    assert "'letters' timed out after 1 seconds" in command.finish(2)


def test_eval_scores_the_latest_weights_and_writes_nothing(project, start, whole):
    def listing():
        return {path: path.stat().st_mtime_ns for path in [whole, *whole.rglob("*")]}

    def scores(run):
        note, line = start("eval", run, "--data", "other.jsonl", "--json").finish().splitlines()
        assert "pass --chat" in note
        return json.loads(line)

    before = listing()
    output = start("eval", whole, "--show", 2).finish()
    assert "not held out" in output
    assert output.count("  prompt  ") == 2
    (project / "other.jsonl").write_text('{"prompt": "say e:", "letter": "e"}\n' * 3)
    report = scores(whole)
    assert listing() == before

    ids = tiny.tokenizer()("say e:", return_tensors="pt").input_ids
    trained = AutoModelForCausalLM.from_pretrained(whole / "model")
    greedy = trained.generate(ids, max_new_tokens=5, do_sample=False)[0, ids.shape[1] :]
    text = tiny.tokenizer().decode(greedy, skip_special_tokens=True)
    assert report["reward/letters"] == pytest.approx(text.count("e") + 0.01 * len(text))
    assert report["step"] == STEPS

    shutil.copytree(whole, project / "slim", ignore=shutil.ignore_patterns("checkpoints"))
    assert scores("slim") == report


def test_a_built_in_task(project, start):
    (project / "split.py").write_text("def size(prompts): return [len(prompts)] * len(prompts)")
    task = ["--data", "arithmetic", "--eval-data", "arithmetic"]
    start(
        *TRAIN[:4], *TRAIN[10:], *task, "--reward", "arithmetic", "split.py:size", "--steps", 1
    ).finish()
    assert read_metrics(project / "run")[0]["eval/reward/size"] == len(
        TASKS["arithmetic"].held_out()
    )
    assert read_config(project / "run")["eval_data"] == "arithmetic"
    assert "the held-out prompts of arithmetic" in start("eval", "run", "--show", 0).finish()
    assert start("plot", "run").finish().strip() == str(project / "run" / "curves.png")
    assert (project / "run" / "curves.png").read_bytes().startswith(b"\x89PNG")


def test_a_run_made_in_memory_points_back_to_its_script(project, start):
    config = llm.GRPOConfig(steps=1, prompts_per_step=1, group_size=2, max_new_tokens=2)
    rows, reward = [{"prompt": "a"}], lambda completions: [0, 1]
    llm.GRPOTrainer(project / "model", rows, [reward], config=config, out=project / "run").train()
    assert "data and rewards lived only in the memory" in start("resume", "run").finish(2)
    assert "rl_engine.llm.evaluate" in start("eval", "run").finish(2)

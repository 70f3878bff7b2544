"""Every method for envs on a GPU: training, resuming across devices, evaluation and export."""

import functools
import json
import math
from contextlib import nullcontext
from dataclasses import fields
from pathlib import Path

import numpy as np
import pytest
import torch

import rl_engine
from rl_engine import cli, envs, loops
from rl_engine.datasets import Dataset
from rl_engine.nested import apply
from rl_engine.recipes import registry
from rl_engine.recipes.training import recipe_for
from rl_engine.runs import read_metrics
from tests.gpu import cases
from tests.gpu.checks import stepping_on
from tests.gpu.device_envs import OnDevice
from tests.test_every_method import FLAGS

ON_DEVICE = f"{Path(__file__).with_name('device_envs.py')}:OnDevice"
# An export runs on a copy on the CPU, so one of each kind of actor is enough here.
EXPORTED = {"ppo-plain", "dqn-plain", "sac-plain", "dreamer-plain"}

# Each method takes those of these that it has.
TINY = {
    "num_envs": 2,
    "rollout_steps": 8,
    "max_wait_steps": 8,
    "minibatch_size": 8,
    "epochs": 1,
    "hidden_sizes": (8,),
    "embedding_size": 8,
    "memory_size": 8,
    "discriminator_sizes": (8,),
    "learning_starts": 4,
    "batch_size": 4,
    "updates_per_step": 0.2,
    "buffer_size": 200,
    "size": "tiny",
    "hidden_size": 8,
    "latents": 2,
    "classes": 2,
    "channels": 2,
    "blocks": 1,
    "sequence_length": 3,
    "imagination_steps": 2,
    "action_samples": 2,
    "snapshot_every": 16,
    "eval_episodes": 2,
    "eval_max_steps": 4,
    "log_every": 16,
}


def known_to(method, settings):
    sections = recipe_for(registry.find(method)).sections
    names = {f.name for kind in sections.values() for f in fields(kind)}
    return {name: value for name, value in settings.items() if name in names}


@pytest.fixture(scope="module")
def examples(tmp_path_factory):
    """For an env: a small run that was trained on the CPU, and a dataset of its episodes."""

    @functools.cache
    def made(env):
        folder = tmp_path_factory.mktemp("example")
        settings = known_to("ppo", TINY) | {"squash": env == cases.DRIFT}
        policy = rl_engine.train("ppo", env, out=folder / "run", steps=16, quiet=True, **settings)
        loops.record(policy, env, folder / "data", episodes=3, stochastic=True, max_steps=6)
        return {cases.RUN: str(folder / "run"), cases.DATA: str(folder / "data")}

    return made


class Run:
    """A case's run, which grows by a few updates at a time."""

    def __init__(self, case, folder, examples, *, env_on_device=False):
        self.method, self.folder, self.env = case.method, folder, case.env
        self._stride = 2 if registry.find(case.method).cls.loop.counter == "updates" else 16
        self.settings = known_to(case.method, TINY) | {
            name: examples(case.env)[value] if value in (cases.RUN, cases.DATA) else value
            for name, value in case.settings.items()
        }
        if env_on_device:
            self.env, self.settings["env_kwargs"] = ON_DEVICE, {"source": case.env}
        self._steps, self._lines = 0, []

    def go_on(self, device, *, flag=None, strides=1):
        self._steps += strides * self._stride
        settings = {"steps": self._steps, "eval_every": 1000, "device": flag or device}
        settings |= {"out": self.folder, "resume": True, "preset": False, "quiet": True}
        # `stepping_on` sees only our optimiser, and an unlisted method may use torch's.
        listed = all(x.name != self.method for x in UNLISTED)
        with stepping_on(device) if listed else nullcontext():
            policy = rl_engine.train(self.method, self.env, **settings, **self.settings)
        assert {x.device.type for x in policy.actor.parameters()} == {device}
        lines = read_metrics(self.folder)
        assert lines[: len(self._lines)] == self._lines
        assert math.isfinite(lines[-1]["eval/episode_return"])
        self._lines = lines
        return policy

    def score(self, device, capsys):
        flags = ["--device", device, "--episodes", "2", "--max-steps", "6", "--json"]
        capsys.readouterr()
        assert not cli.main(["eval", str(self.folder), *flags])
        return json.loads(capsys.readouterr().out)["episode_return"]


def plain_case(method):
    """The case of a method that cases.py does not list, from its line in `FLAGS`."""
    flags = FLAGS[method.name].split()
    env = flags[flags.index("--env") + 1] if "--env" in flags else cases.DRIFT
    data = {"data": cases.DATA} if "--data" in flags else {}
    return cases.case(method.name, "plain", env, **data)


METHODS = [registry.find(name) for name in FLAGS]
UNLISTED = [
    x
    for x in METHODS
    if not x.for_language_models and x.name not in {case.method for case in cases.IN_ENVS}
]
IN_ENVS = cases.IN_ENVS + [plain_case(x) for x in UNLISTED]
SINGLE_AGENT = cases.SINGLE_AGENT + [plain_case(x) for x in UNLISTED if not x.cls.multi_agent]


def test_every_method_has_a_case():
    assert {case.method for case in IN_ENVS + cases.LANGUAGE_MODELS} == set(registry.METHODS)
    single = {x.name for x in METHODS if not (x.for_language_models or x.cls.multi_agent)}
    assert {case.method for case in SINGLE_AGENT} == single


@pytest.mark.parametrize("case", IN_ENVS, ids=str)
def test_with_the_env_on_the_host(case, gpu, examples, tmp_path, capsys):
    run = Run(case, tmp_path / "run", examples)
    with gpu():
        run.go_on("cuda")
    run.go_on("cpu")
    with gpu():
        policy = run.go_on("cuda")
        score = run.score("cuda", capsys)
        if str(case) in EXPORTED:
            loops.export_onnx(policy, tmp_path / "policy.onnx")  # It checks what it writes.
            assert policy.device.type == "cuda"
    assert score == pytest.approx(run.score("cpu", capsys), rel=0.01, abs=0.01)


@pytest.mark.parametrize("case", SINGLE_AGENT + cases.ENV_OPTIONS, ids=str)
def test_with_the_env_on_the_device(case, gpu, examples, tmp_path, capsys):
    run = Run(case, tmp_path / "run", examples, env_on_device=True)
    with gpu():
        run.go_on("cuda", flag="auto")
        run.go_on("cpu")
        run.go_on("cuda")
        scores = run.score("cuda", capsys), run.score("cpu", capsys)
    assert scores[0] == pytest.approx(scores[1], rel=0.01, abs=0.01)


def named(*names):
    by_name = {str(case): case for case in cases.IN_ENVS}
    return pytest.mark.parametrize("case", [by_name[name] for name in names], ids=str)


@named("ppo-plain", "sac-plain", "gail-plain")
def test_a_run_resumes_on_the_gpu_as_if_it_had_never_stopped(case, gpu, examples, tmp_path):
    # Native CartPole saves its episodes too, and Pendulum is its twin for real actions.
    case = case._replace(env="Pendulum-v1") if case.env == cases.DRIFT else case
    whole, parts = (Run(case, tmp_path / name, examples) for name in ("whole", "parts"))
    with gpu():
        expected = whole.go_on("cuda", strides=2).actor.cpu().state_dict()
        parts.go_on("cuda")
        resumed = parts.go_on("cuda").actor.cpu().state_dict()
    torch.testing.assert_close(resumed, expected)


def test_the_commands_take_a_gpu(gpu, tmp_path):
    run, data = str(tmp_path / "run"), str(tmp_path / "data")
    command = "train ppo --env CartPole-v1 --device cuda --steps 16 --no-preset --num-envs 2"
    command += " --rollout-steps 8 --epochs 1"
    with gpu(), stepping_on("cuda"):
        assert not cli.main([*command.split(), "--out", run])
    with stepping_on("cpu"):
        assert not cli.main(["resume", run, "--steps", "32", "--device", "cpu"])
    with gpu(), stepping_on("cuda"):
        assert not cli.main(["resume", run, "--steps", "48", "--device", "cuda"])
        assert not cli.main(["record", run, "--out", data, "--episodes", "2", "--device", "cuda"])
        assert not cli.main(["export", run, str(tmp_path / "policy.onnx")])
    assert [line["env_steps"] for line in read_metrics(run)] == [16, 32, 48]
    assert len(Dataset(data)) == 2


@pytest.mark.parametrize("method", ["ppo", "dqn", "dreamer"])
def test_a_module_of_the_users_may_be_on_the_gpu_already(method, gpu):
    settings = known_to(method, TINY) | {"steps": 16, "preset": False, "quiet": True}
    with gpu(), stepping_on("cuda"):
        module = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Dropout(0.1)).cuda()
        rl_engine.train(method, cases.CARTPOLE, module=module, device="cuda", **settings)


@named("ppo-lstm-normalized-rnd", "ppo-pointer")
def test_a_policy_on_the_gpu_acts_on_numpy_as_on_the_cpu(case, gpu, examples, tmp_path):
    run = Run(case, tmp_path, examples)
    on_cpu, env = run.go_on("cpu"), envs.make(case.env, envs.EnvConfig(num_envs=3))
    step = env.reset(0)
    seen = envs.spaces.to_numpy(env.observation_space, step.observations)
    masks = step.action_masks and apply(torch.Tensor.numpy, step.action_masks)
    with gpu():
        on_gpu = rl_engine.load(tmp_path, device="cuda")
        assert on_gpu.device.type == "cuda"
        for starts in np.array([[1, 1, 1], [0, 1, 0]], bool):
            given = {"masks": masks, "episode_starts": starts}
            got, expected = on_gpu.act(seen, **given), on_cpu.act(seen, **given)
            torch.testing.assert_close(got, expected, rtol=1e-3, atol=1e-3)
        drawn = on_gpu.act(seen, deterministic=False, masks=masks)
    assert type(drawn) is type(expected)


def test_a_team_on_the_gpu_acts_on_numpy_as_on_the_cpu(gpu, examples, tmp_path):
    on_cpu = Run(cases.case("mappo", "plain", cases.SHIFTS), tmp_path, examples).go_on("cpu")
    seen = {"scout_0": np.float32([1, 0.5, -1]), "carrier": np.float32([1, 0.2])}
    masks = {"scout_0": np.array([0, 1, 1, 0]), "carrier": np.array([1, 1])}
    with gpu():
        actions = rl_engine.load(tmp_path, device="cuda").act(seen, masks=masks)
    assert actions == on_cpu.act(seen, masks=masks)


@pytest.mark.parametrize("env_on_device", [False, True])
def test_a_policy_on_the_gpu_records_what_it_would_on_the_cpu(
    env_on_device, gpu, examples, tmp_path
):
    run, settings = examples(cases.MIXED)[cases.RUN], {"episodes": 2, "random_actions": 0.5}
    expected = loops.record(rl_engine.load(run), cases.MIXED, tmp_path / "cpu", **settings)
    env = functools.partial(OnDevice, cases.MIXED) if env_on_device else cases.MIXED
    with gpu():
        got = loops.record(rl_engine.load(run, device="cuda"), env, tmp_path / "gpu", **settings)
    assert got == expected
    episodes = (list(Dataset(tmp_path / name)) for name in ("gpu", "cpu"))
    torch.testing.assert_close(*episodes, rtol=1e-3, atol=1e-3)

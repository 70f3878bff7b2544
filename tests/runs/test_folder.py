import errno
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing import event_accumulator, plugin_event_accumulator

import rl_engine
from rl_engine.errors import UserError
from rl_engine.runs import RunFolder, read_config, read_metrics


def steps_in(file):
    return [json.loads(line)["step"] for line in file.read_text().splitlines()]


def test_config_gets_versions_and_is_updated_by_key(run):
    run.update_config({"backends": {"sample": "native"}, "data": Path("/a/b")})
    config = read_config(run.path)
    assert config == run.config
    assert (config["algorithm"], config["data"], config["format_version"]) == ("test", "/a/b", 1)
    assert config["versions"]["torch"] == torch.__version__
    assert config["versions"]["rl_engine"] == rl_engine.version.__version__


def test_a_run_is_never_overwritten(run):
    run.log({"step": 1})
    run.close()
    with pytest.raises(UserError, match=r"already holds a run.*rl-engine resume"):
        RunFolder.create(run.path, {"algorithm": "other"})
    assert read_config(run.path)["algorithm"] == "test"


@pytest.mark.parametrize("name", ["config.json", "metrics.jsonl", "model", "checkpoints"])
def test_the_users_own_files_are_never_overwritten(tmp_path, name):
    (tmp_path / name).write_text("{}")
    with pytest.raises(UserError, match=f"already holds {name}"):
        RunFolder.create(tmp_path, {})
    assert os.listdir(tmp_path) == [name]


def test_unrelated_files_may_share_the_folder(tmp_path):
    (tmp_path / "train.log").write_text("mine")
    (tmp_path / ".notes.old").mkdir()
    RunFolder.create(tmp_path, {}).close()
    RunFolder.open(tmp_path).close()
    assert (tmp_path / "train.log").read_text() == "mine"
    assert (tmp_path / ".notes.old").is_dir()


@pytest.mark.parametrize("below", ["", "a/b"])
def test_a_file_is_not_a_folder(tmp_path, below):
    (tmp_path / "file").touch()
    with pytest.raises(UserError, match="is a file"):
        RunFolder.check_free(tmp_path / "file" / below)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (None, "has no config.json"),
        ("{", "cannot read"),
        ('{"model_type": "gpt2"}', "not written by rl-engine"),
        ('{"format_version": 99}', "format_version 99"),
    ],
)
def test_opening_what_is_not_a_run(tmp_path, config, message):
    if config:
        (tmp_path / "config.json").write_text(config)
    with pytest.raises(UserError, match=message):
        RunFolder.open(tmp_path)
    assert not (tmp_path / ".lock").exists()


def test_one_writer_at_a_time(run):
    with pytest.raises(UserError, match="in use"):
        RunFolder.open(run.path)
    run.close()
    with pytest.raises(RuntimeError, match="closed"):
        run.log({"step": 1})
    RunFolder.open(run.path)  # dropped without closing
    RunFolder.open(run.path).close()


def test_a_killed_writer_leaves_no_lock_even_if_its_forked_worker_lives_on(run):
    run.close()
    script = (
        "import os, sys; from rl_engine.runs import RunFolder; run = RunFolder.open(sys.argv[1])\n"
        "if not os.fork(): print('forked', flush=True)\n"
        "sys.stdin.read()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    root = Path(rl_engine.__file__).parents[1]
    with subprocess.Popen([sys.executable, "-c", script, run.path], cwd=root, **pipes) as writer:
        assert writer.stdout.readline() == b"forked\n"
        with pytest.raises(UserError, match="in use"):
            RunFolder.open(run.path)
        writer.kill()
        assert writer.wait() == -signal.SIGKILL
        RunFolder.open(run.path).close()


def test_metrics_are_strict_json(run):
    run.log({"step": 1, "a": float("nan"), "b": torch.tensor(-torch.inf), "c": np.float32(0.25)})
    assert (run.path / "metrics.jsonl").read_text() == (
        '{"step": 1, "a": null, "b": null, "c": 0.25}\n'
    )


def test_any_text_makes_one_line_of_samples(run):
    text = "half \ud83d, 日本語, \u2028\x85\r\n"
    run.log_samples([{"step": 1, "completion": text, "logprobs": torch.tensor([-0.5, -torch.inf])}])
    (line,) = (run.path / "samples.jsonl").read_text("utf-8").splitlines()
    assert json.loads(line) == {"step": 1, "completion": text, "logprobs": [-0.5, None]}
    assert "日本語" in line


@pytest.mark.parametrize("torn", [b"", b'{"step": 5, "rew', b'{"step": 2}', b"\0\0\n\xff\0"])
@pytest.mark.parametrize("step", [0, 2, 4])
def test_rewind_leaves_each_step_once(run, step, torn):
    def train(steps):
        for number in steps:
            run.log({"step": number})
            run.log_samples([{"step": number}] * 2)

    train(range(1, 5))
    for name in ("metrics.jsonl", "samples.jsonl"):
        with open(run.path / name, "ab") as file:
            file.write(torn)
    assert len(read_metrics(run.path)) == 4
    run.rewind(step)
    train(range(step + 1, 6))
    assert steps_in(run.path / "metrics.jsonl") == [1, 2, 3, 4, 5]
    assert steps_in(run.path / "samples.jsonl") == [1, 1, 2, 2, 3, 3, 4, 4, 5, 5]


def test_tensorboard_forgets_rewound_steps(run):
    for step in (1, 2, 3, 4):
        run.log({"step": step, "reward": 0.25, "note": "text", "missing": None})
    run.close()
    with RunFolder.open(run.path) as resumed:
        resumed.rewind(2)
        resumed.log({"step": 3, "reward": 0.75})
    events = event_accumulator.EventAccumulator(str(run.path)).Reload()
    assert events.Tags()["scalars"] == ["reward"]
    assert [(e.step, e.value) for e in events.Scalars("reward")] == [
        (1, 0.25),
        (2, 0.25),
        (3, 0.75),
    ]
    served = plugin_event_accumulator.EventAccumulator(str(run.path)).Reload()
    assert [event.step for event in served.Tensors("reward")] == [1, 2, 3]


@pytest.mark.parametrize("counter", ["env_steps", "updates"])
def test_tensorboard_charts_a_run_by_its_env_steps_or_else_its_updates(run, counter):
    line = {"env_steps": 0, "updates": 7, "x" * 200: 0.25, "huge": -1e300}
    rows = [line | {"step": n, counter: n * 2**31} for n in (1, 2, 3)]
    run._log_many(rows, charted=rows[::2])
    assert len(read_metrics(run.path)) == 3
    run.rewind(2)
    run.log(rows[2] | {"x" * 200: 0.75})
    events = event_accumulator.EventAccumulator(str(run.path)).Reload()
    points = [(event.step, event.value) for event in events.Scalars("x" * 200)]
    assert points == [(2**31, 0.25), (3 * 2**31, 0.75)]
    assert events.Scalars("huge")[0].value == -np.inf


def test_a_refused_log_line_leaves_no_part_behind(run, file_size_limit):
    run.log_samples([{"step": 1}])
    with file_size_limit(100), pytest.raises(UserError, match=r"cannot write .*samples\.jsonl"):
        run.log_samples([{"step": 2, "completion": "x" * 500}])
    assert steps_in(run.path / "samples.jsonl") == [1]


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_a_full_disk_is_named(run):
    (run.path / "metrics.jsonl").symlink_to("/dev/full")
    with pytest.raises(UserError, match="the disk is full"):
        run.log({"step": 1})


def test_publish_replaces_a_folder_whole_or_not_at_all(run):
    def publish(name, error=None):
        with run.publish("model") as folder:
            (folder / name).touch()
            if error:
                raise error

    publish("first")
    publish("second")
    with pytest.raises(UserError, match="the disk is full"):
        publish("third", OSError(errno.ENOSPC, "No space left on device"))
    with pytest.raises(UserError, match="the disk is full"):
        publish("third", Exception("No space left on device (os error 28)"))
    with pytest.raises(KeyError):
        publish("third", KeyError())
    assert os.listdir(run.path / "model") == ["second"]
    assert sorted(os.listdir(run.path)) == [".lock", "config.json", "model"]

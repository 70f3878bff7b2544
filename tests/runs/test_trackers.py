"""The real libraries, on local files and with their telemetry off."""

import http.server
import json
import os
import random
import shutil
import sys
import threading

import pytest

import rl_engine
from rl_engine.errors import UserError
from rl_engine.runs import read_config, read_metrics, tracker_clients, trackers
from tests.llm import tiny


@pytest.fixture(autouse=True)
def offline(tmp_path, monkeypatch):
    theirs = ("WANDB_", "MLFLOW_")
    for name in [name for name in os.environ if name.startswith(theirs)]:
        monkeypatch.delenv(name)
    settings = {
        **{"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "DO_NOT_TRACK": "true"},
        **{f"WANDB_{kind}_DIR": tmp_path / "home" for kind in ("CONFIG", "CACHE", "DATA")},
        **{"MLFLOW_DISABLE_TELEMETRY": "true", "MLFLOW_ALLOW_FILE_STORE": "true"},
        "MLFLOW_TRACKING_URI": (tmp_path / "mlruns").as_uri(),
    }
    for name, value in settings.items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.chdir(tmp_path)
    yield
    if sys.modules.get("wandb"):
        sys.modules["wandb"].teardown()


def train(run, steps, report_to, **options):
    rewards = [tiny.spread, lambda completions: [random.random() for _ in completions]]
    options = {"rewards": rewards, "report_to": report_to, "resume": True, **options}
    return tiny.trainer(run, steps=steps, **options).train()


def logged(run, name):
    return [(row["step"], row[name]) for row in read_metrics(run)]


def in_mlflow(run, name, setting=("temperature", "0.7")):
    """The status of the run, and the history of one metric."""
    from mlflow import MlflowClient

    record = read_config(run)["trackers"]["mlflow"]
    client = MlflowClient(record.get("default_uri"))
    found = client.get_run(record["id"])
    assert len(client.search_runs([found.info.experiment_id])) == 1
    assert setting in found.data.params.items()
    history = client.get_metric_history(record["id"], name)
    return found.info.status, sorted((metric.step, metric.value) for metric in history)


def in_wandb(file):
    """The rows of an offline run's log, which is in LevelDB's format."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, record, rows = file.read_bytes(), 7, b"", []
    while at + 7 <= len(data):
        size, kind = int.from_bytes(data[at + 4 : at + 6], "little"), data[at + 6]
        record, at = record + data[at + 7 : at + 7 + size], at + 7 + size
        if kind in (1, 4):  # whole, or the last part
            items, record = Record.FromString(record).history.item, b""
            rows.append({i.key or i.nested_key[0]: json.loads(i.value_json) for i in items})
        at += -at % 32768 if -at % 32768 < 7 else 0
    return [row for row in rows if row]


def test_a_run_in_an_env_is_charted_by_its_env_steps_and_changes_nothing(tmp_path):
    run, small = tmp_path / "run", {"num_envs": 4, "rollout_steps": 100, "quiet": True}
    rl_engine.train("a2c", "CartPole-v1", out=run, steps=1600, **small)
    rl_engine.train("a2c", out=run, steps=2800, report_to="mlflow", resume=True, quiet=True)
    losses = {line["env_steps"]: line["loss"] for line in read_metrics(run)}
    # The first line, each that passes a thousand steps, and the last of each start.
    points = [(step, losses[step]) for step in (400, 1200, 1600, 2000, 2800)]
    assert in_mlflow(run, "loss", ("env_name", "CartPole-v1")) == ("FINISHED", points)

    plain = tmp_path / "plain"
    rl_engine.train("a2c", "CartPole-v1", out=plain, steps=2800, **small)
    assert logged(run, "loss") == logged(plain, "loss")


def test_a_new_run_in_an_env_reaches_wandb(tmp_path):
    rl_engine.train("dqn", "CartPole-v1", out="run", steps=1200, report_to="wandb", quiet=True)
    (file,) = (tmp_path / "run").glob("wandb/offline-run-*/*.wandb")
    assert [row["step"] for row in in_wandb(file)] == [256, 1008, 1200]


def test_a_tracker_needs_a_run_folder_and_a_known_name():
    with pytest.raises(UserError, match="report_to needs out"):
        rl_engine.train("a2c", "CartPole-v1", report_to="mlflow")
    with pytest.raises(UserError, match="report_to must be wandb or mlflow"):
        rl_engine.train("a2c", "CartPole-v1", out="run", report_to="tensorboard")


def test_mlflow_gets_each_step_once_and_changes_nothing(tmp_path):
    run = tmp_path / "run"
    train(run, 1, ())
    train(run, 4, "mlflow", checkpoint_every=2)
    shutil.rmtree(run / "checkpoints" / "step-00000004")  # as if killed before it was written
    train(run, 5, "mlflow")
    assert in_mlflow(run, "reward") == ("FINISHED", logged(run, "reward"))
    assert in_mlflow(run, "reward._lambda_")[1] == logged(run, "reward/<lambda>")

    train(tmp_path / "plain", 5, ())
    assert logged(run, "reward") == logged(tmp_path / "plain", "reward")


@pytest.mark.slow
def test_mlflows_default_store_is_found_again_from_another_folder(tmp_path, monkeypatch):
    monkeypatch.delenv("MLFLOW_TRACKING_URI")
    train(tmp_path / "run", 1, "mlflow")
    monkeypatch.chdir(tmp_path / "run")
    train(tmp_path / "run", 2, "mlflow")
    assert in_mlflow(tmp_path / "run", "reward/spread")[1] == logged(".", "reward/spread")
    assert [file.parent for file in tmp_path.rglob("mlflow.db")] == [tmp_path]


def test_the_scripts_own_mlflow_run_is_used_and_left_open(tmp_path):
    import mlflow

    with mlflow.start_run():
        train(tmp_path / "run", 1, "mlflow")
        assert in_mlflow(tmp_path / "run", "loss") == ("RUNNING", logged(tmp_path / "run", "loss"))


def test_a_failed_run_is_marked_so(tmp_path):
    def fails_later(completions, trainer_state):
        return [1 / (1 - trainer_state.global_step)] * len(completions)

    with pytest.raises(UserError, match="ZeroDivisionError"):
        train(tmp_path / "run", 2, "mlflow", rewards=[fails_later])
    assert in_mlflow(tmp_path / "run", "reward") == ("FAILED", [(1, 1.0)])


def test_wandb_goes_on_under_the_same_id(tmp_path):
    run = tmp_path / "run"
    train(run, 2, "wandb")
    (first,) = run.glob("wandb/offline-run-*")
    first = first.rename(tmp_path / "first")  # folders are named by the second
    train(run, 3, "wandb")
    (second,) = run.glob("wandb/offline-run-*")

    name = f"run-{read_config(run)['trackers']['wandb']['id']}.wandb"
    rows = in_wandb(first / name) + in_wandb(second / name)
    assert [(row["step"], row["reward/spread"]) for row in rows] == logged(run, "reward/spread")


def test_a_failing_tracker_costs_one_warning_and_catches_up(tmp_path, monkeypatch, caplog):
    def fail(self, rows):
        raise ConnectionError("no route")

    run = tmp_path / "run"
    with monkeypatch.context() as patch:
        patch.setattr(tracker_clients.Mlflow, "send", fail)
        assert train(run, 3, "mlflow")["step"] == 3
    assert caplog.text.count("no route") == 1
    assert "may lack" in caplog.text
    assert (run / "model" / "model.safetensors").exists()
    train(run, 3, "mlflow")
    assert in_mlflow(run, "reward") == ("FINISHED", logged(run, "reward"))


def test_a_tracker_that_hangs_does_not_hold_the_run(tmp_path, monkeypatch, caplog):
    released = threading.Event()
    monkeypatch.setattr(tracker_clients.Mlflow, "start", lambda *_: 1 / (not released.wait()))
    monkeypatch.setattr(trackers, "_PATIENCE", 0.01)
    try:
        assert train(tmp_path / "run", 2, "mlflow")["step"] == 2
        assert "may lack" in caplog.text
    finally:
        released.set()


def test_what_cannot_work_is_named_before_the_model_loads(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "false")
    monkeypatch.setitem(sys.modules, "wandb", None)
    for name, cause in (("mlflow", "MLFLOW_ALLOW_FILE_STORE"), ("wandb", "not installed")):
        with pytest.raises(UserError, match=cause):
            tiny.trainer(tmp_path / "run", str(tmp_path), report_to=name)


@pytest.fixture
def broken_server():
    """Its address, and the paths that were asked of it."""
    asked = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_error(503)

        do_POST = do_GET

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", asked
        server.shutdown()


def test_a_server_that_is_down_from_the_start(broken_server, tmp_path, monkeypatch, caplog):
    address, asked = broken_server
    monkeypatch.setenv("MLFLOW_TRACKING_URI", address)
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    assert train(tmp_path / "run", 2, "mlflow")["step"] == 2
    assert asked
    assert caplog.text.count("mlflow failed, and the run goes on") == 1


def test_wandb_with_no_key_is_refused_rather_than_asked_for(broken_server, tmp_path, monkeypatch):
    address, asked = broken_server
    monkeypatch.setenv("WANDB_MODE", "online")
    monkeypatch.setenv("WANDB_BASE_URL", address)
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    with pytest.raises(UserError, match="wandb login"):
        tiny.trainer(tmp_path / "run", str(tmp_path), report_to="wandb")
    assert not asked

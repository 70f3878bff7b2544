"""Clients for Weights & Biases and MLflow. Each library's own variables say where a run goes."""

import os
import re
import time
import uuid
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

from rl_engine.errors import UserError

_PROJECT = "rl-engine"


class Tracker(Protocol):
    """A tracker's client. It is made with no network, and then used from another thread."""

    record: dict[str, Any]
    """What finds the same run again, as JSON. The tracker is made with the last one, or `{}`."""

    def start(self, run: Path, settings: Mapping[str, Any], step: int) -> int:
        """Join or begin the run, which goes on after `step`. Returns the last step it holds."""
        ...

    def send(self, rows: Sequence[Mapping[str, float]]) -> None: ...

    def finish(self, failed: bool) -> None: ...


class Wandb:
    def __init__(self, record: Mapping[str, Any]) -> None:
        import wandb

        self.record = dict(record)
        self._run: Any = wandb.run  # one that the script began is used, and left open
        self._ours = self._run is None

    def check(self) -> None:
        """Raise if there is no API key, which wandb would ask for in the middle of the run."""
        import wandb

        local = wandb.setup().settings.mode in ("offline", "dryrun", "disabled")
        if self._ours and not local and not wandb.login(prompt=False, verify=False):
            raise UserError(
                "report_to has wandb, but it has no API key. Run `wandb login`, or set "
                "WANDB_API_KEY or WANDB_MODE=offline"
            )

    def start(self, run: Path, settings: Mapping[str, Any], step: int) -> int:
        import wandb

        known = self.record.get("id")
        if self._run is None:
            given = wandb.setup().settings
            self._run = wandb.init(
                id=known or given.run_id or uuid.uuid4().hex[:12],
                entity=self.record.get("entity"),
                project=self.record.get("project") or given.project or _PROJECT,
                name=given.run_name or run.name,
                dir=os.environ.get("WANDB_DIR", run),
                resume=None if given.mode in ("offline", "dryrun") else "allow",
                settings=wandb.Settings(console="off"),  # it would capture the live display
            )
        started = self._run
        self.record = {"id": started.id, "project": started.project, "entity": started.entity}
        self.record = {name: value for name, value in self.record.items() if value}
        started.config.update(dict(settings), allow_val_change=True)
        # An axis of our own, as wandb's moves on with every `wandb.log` in a reward function.
        started.define_metric("*", step_metric="step")
        if started.id != known:
            return 0
        # Offline there is no server to ask, and what came before lies in an earlier folder.
        return step if started.offline else int(started.summary.get("step", 0))

    def send(self, rows: Sequence[Mapping[str, float]]) -> None:
        for row in rows:
            self._run.log(dict(row))

    def finish(self, failed: bool) -> None:
        if self._ours:
            self._run.finish(exit_code=int(failed))


class Mlflow:
    def __init__(self, record: Mapping[str, Any]) -> None:
        import mlflow

        self.record = dict(record)
        self._uri = mlflow.get_tracking_uri()
        if not mlflow.is_tracking_uri_set():  # the default is a file in the working directory
            self._uri = record.get("default_uri", self._uri)
            self.record["default_uri"] = self._uri
        active = mlflow.active_run()  # one that the script began is used, and left open
        self._ours = active is None
        if active or "id" not in record:
            self.record["id"] = active.info.run_id if active else os.environ.get("MLFLOW_RUN_ID")
        # `mlflow.set_experiment` sets these too.
        self._experiment_id = os.environ.get("MLFLOW_EXPERIMENT_ID")
        self._experiment_name = os.environ.get("MLFLOW_EXPERIMENT_NAME", _PROJECT)
        self._client: Any = None

    def check(self) -> None:
        """Raise if mlflow cannot open its local store. A server is not contacted."""
        if re.match(r"[a-z+]+://[^/]|databricks", self._uri):
            return
        try:
            self._connect()
        except Exception as error:
            cause = " ".join(str(error).split())
            raise UserError(f"mlflow cannot use {self._uri}: {cause:.600}") from error

    def start(self, run: Path, settings: Mapping[str, Any], step: int) -> int:
        from mlflow.entities import Param
        from mlflow.exceptions import MlflowException

        client, found = self._connect(), None
        if self.record["id"]:
            try:
                found = client.get_run(self.record["id"])
            except MlflowException as error:
                if error.error_code != "RESOURCE_DOES_NOT_EXIST":  # as in another store
                    raise
        if found is None or found.info.lifecycle_stage == "deleted":
            found = client.create_run(self._experiment(), run_name=run.name)
        self.record["id"] = run_id = found.info.run_id
        client.update_run(run_id, status="RUNNING")
        # A parameter can never be changed, so `steps` stays what it was at the start.
        new = [Param(k, f"{v!s:.500}") for k, v in settings.items() if k not in found.data.params]
        client.log_batch(run_id, params=new)
        return int(found.data.metrics.get("step", 0))

    def send(self, rows: Sequence[Mapping[str, float]]) -> None:
        from mlflow.entities import Metric

        now = int(time.time() * 1000)
        metrics = [
            Metric(self._key(name), float(value), now, int(row["step"]))
            for row in rows
            for name, value in row.items()
        ]
        self._client.log_batch(self.record["id"], metrics=metrics)

    def finish(self, failed: bool) -> None:
        if self._ours:
            self._client.set_terminated(self.record["id"], "FAILED" if failed else "FINISHED")

    def _connect(self) -> Any:
        from mlflow import MlflowClient

        self._client = self._client or MlflowClient(self._uri)
        return self._client

    def _experiment(self) -> str:
        if self._experiment_id:
            return self._experiment_id
        found = self._client.get_experiment_by_name(self._experiment_name)
        if found:
            return found.experiment_id
        return self._client.create_experiment(self._experiment_name)

    def _key(self, name: str) -> str:
        """Return a name that mlflow accepts. It refuses a whole batch for `reward/<lambda>`."""
        parts = [re.sub(r"[^\w.\- ]|^\.|^$", "_", part) for part in name[:250].split("/")]
        # The file store keeps `reward` in a file, and `reward/exact` would need it for a folder.
        in_files = not re.match(r"(?!file:)[a-z+]+:/|databricks", self._uri)
        return ("." if in_files else "/").join(parts)

"""Real vLLM servers on loopback, started by `rl-engine serve`."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import httpx
import psutil
from transformers import AutoModelForCausalLM

from rl_engine.llm.vllm import weights

KEY = "a-secret-for-the-tests"
ROOT = Path(__file__).parents[2]
_PATIENCE_SECONDS = 400


class RealServer:
    def __init__(self, model, log, *flags, **environment):
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        self.url, self.model, self._log = f"http://127.0.0.1:{port}", model, log
        self._command = [sys.executable, "-m", "rl_engine", "serve", model, "--port", str(port)]
        self._command += flags
        path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
        self._environment = os.environ | environment | {"PYTHONPATH": path}
        self._process = None

    def start(self):
        with self._log.open("w") as log:
            self._process = subprocess.Popen(
                self._command, stdout=log, stderr=log, env=self._environment, start_new_session=True
            )

    def ready(self):
        """Starts it again if it was killed, and waits for it."""
        if self._process is None:
            self.start()
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while "Application startup complete" not in (log := self._log.read_text()):
            assert self._process.poll() is None, log[-4000:]
            assert time.monotonic() < deadline, log[-4000:]
            time.sleep(0.2)
        self.call("GET", "/health")
        return self

    def kill(self):
        """The server and its engine, which are all that its process group holds."""
        if process := self._process:
            self._process = None
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()

    def listening(self):
        """The addresses of all its processes' listening sockets."""
        root = psutil.Process(self._process.pid)
        links = [c for p in (root, *root.children(recursive=True)) for c in p.net_connections()]
        return {link.laddr.ip for link in links if link.status == psutil.CONN_LISTEN}

    def http(self, key=KEY):
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        transport = httpx.HTTPTransport(retries=5)
        options = {"headers": headers, "timeout": 120, "trust_env": False, "transport": transport}
        return httpx.Client(base_url=self.url, **options)

    def call(self, method, path, /, **body):
        with self.http() as http:
            return http.request(method, path, json=body or None).raise_for_status()

    def reload(self, folder):
        """Other weights, behind the trainer's back."""
        self.call(
            "POST", "/collective_rpc", method="reload_weights", kwargs={"weights_path": folder}
        )
        self.call("POST", "/reset_prefix_cache")

    def forget(self):
        """Leaves it as a restart would, in a fraction of the time."""
        # The model's own folder omits the tied head, of which vLLM may keep a separate copy.
        original, exports = (
            AutoModelForCausalLM.from_pretrained(self.model),
            weights.WeightExporter(None),
        )
        self.reload(str(exports.model(weights.named_weights(original, original.dtype))))
        for card in self.call("GET", "/v1/models").json()["data"]:
            if card["parent"]:
                self.call("POST", "/v1/unload_lora_adapter", lora_name=card["id"])
        self.call("POST", "/update_weight_version", new_version="default")

    def count(self, metric):
        lines = self.call("GET", "/metrics").text.splitlines()
        return sum(float(line.split()[-1]) for line in lines if line.startswith(f"vllm:{metric}{{"))

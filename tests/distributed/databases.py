"""Real Redis and MongoDB servers on loopback, each with a password and TLS."""

import shutil
import socket
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path
from urllib.parse import quote

import pymongo

from rl_engine.distributed.store import Unreachable, connect

PASSWORD = "s3cr@t/w0rd:%"  # as it is typed nowhere: a URL must escape most of it
ESCAPED = quote(PASSWORD, safe="")


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def certify(folder, name):
    """A self-signed certificate for 127.0.0.1, and a file with it and its key."""
    key, certificate, both = (folder / f"{name}.{ending}" for ending in ("key", "crt", "pem"))
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 2"
    names = ["-subj", f"/CN={name}", "-addext", "subjectAltName=IP:127.0.0.1"]
    files = ["-keyout", key, "-out", certificate]
    subprocess.run([*command.split(), *names, *files], check=True, capture_output=True)
    both.write_bytes(certificate.read_bytes() + key.read_bytes())
    return certificate, both


class Server:
    """Its ports stay the same over restarts."""

    def __init__(self, folder):
        self.folder, self.port, self.process = folder, free_port(), None
        self.data = folder / "data"
        self.data.mkdir()
        self.certificate, self.pem = certify(folder, "server")

    @property
    def url(self):
        return self.url_with()

    def start(self):
        with open(self.folder / "log", "ab") as log:
            command = list(map(str, self._command()))
            self.process = subprocess.Popen(command, stdout=log, stderr=log)
        deadline = time.monotonic() + 120
        while not self._answers():
            assert self.process.poll() is None, (self.folder / "log").read_text()[-3000:]
            assert time.monotonic() < deadline
            time.sleep(0.02)

    def stop(self, *, kill=True):
        if self.process:
            self.process.kill() if kill else self.process.terminate()
            self.process.wait()
            self.process = None

    def back_up(self, name):
        """Copies its files, which it must not be writing."""
        shutil.rmtree(self.folder / name, ignore_errors=True)
        shutil.copytree(self.data, self.folder / name)

    def restart(self, backup=None):
        """After SIGKILL: with its own files, or those of a backup, such as "empty"."""
        self.stop()
        if backup:
            shutil.rmtree(self.data)
            shutil.copytree(self.folder / backup, self.data)
        self.start()

    def _answers(self):
        try:
            socket.create_connection(("127.0.0.1", self.port)).close()
            with closing(connect(self.url)) as store:
                store.notes()
        except (ConnectionRefusedError, Unreachable):
            return False
        return True


class Redis(Server):
    def __init__(self, folder):
        super().__init__(folder)
        self.tls_port, self.options = free_port(), []
        self.back_up("empty")

    def url_with(self, password=ESCAPED, trusted=None):
        if trusted:
            return f"rediss://:{password}@127.0.0.1:{self.tls_port}/1?ssl_ca_certs={trusted}"
        return f"redis://:{password}@127.0.0.1:{self.port}/1"

    def _command(self):
        return [
            *(_program("redis-server"), "--bind", "127.0.0.1", "--port", self.port),
            *("--dir", self.data, "--save", "", "--appendonly", "yes", "--requirepass", PASSWORD),
            *("--tls-port", self.tls_port, "--tls-auth-clients", "no"),
            *("--tls-cert-file", self.certificate, "--tls-key-file", self.pem),
            *self.options,
        ]


class Mongo(Server):
    def __init__(self, folder):
        super().__init__(folder)
        self._has_user = False
        try:
            self.start()
        finally:
            self.stop(kill=False)
        self.back_up("empty")

    def url_with(self, password=ESCAPED, trusted=None):
        tls = f"&tls=true&tlsCAFile={trusted}" if trusted else ""
        return f"mongodb://rl:{password}@127.0.0.1:{self.port}/tests?authSource=admin{tls}"

    def _command(self):
        return [
            *(_program("mongod"), "--bind_ip", "127.0.0.1", "--port", self.port, "--nounixsocket"),
            *("--dbpath", self.data, "--auth", "--quiet", "--wiredTigerCacheSizeGB", "0.25"),
            *("--wiredTigerEngineConfigString", "log=(prealloc=false,file_max=10MB)"),
            *("--setParameter", "diagnosticDataCollectionEnabled=false"),
            *("--setParameter", "enableTestCommands=1"),  # so that it can be told to fail
            *("--tlsMode", "allowTLS", "--tlsCertificateKeyFile", self.pem),
            *("--tlsCAFile", self.certificate, "--tlsAllowConnectionsWithoutCertificates"),
        ]

    def _answers(self):
        if not self._has_user:  # the first may be made from loopback with no password
            try:
                with pymongo.MongoClient(
                    "127.0.0.1", self.port, serverSelectionTimeoutMS=2000
                ) as client:
                    client.admin.command("createUser", "rl", pwd=PASSWORD, roles=["root"])
            except pymongo.errors.ServerSelectionTimeoutError:
                return False
            self._has_user = True
        return super()._answers()


KINDS = {"redis": Redis, "mongo": Mongo}


def _program(name):
    found = shutil.which(name, path=Path(sys.prefix) / "mongodb" / "bin") or shutil.which(name)
    assert found, f"{name} is not installed; `make test-distributed` installs it"
    return found


def serving(kind, folder):
    """The body of a fixture."""
    server = KINDS[kind](folder)
    try:
        server.start()
        yield server
    finally:
        server.stop()

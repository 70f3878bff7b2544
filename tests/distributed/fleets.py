"""A trainer and its samplers as real processes, and the faults that are dealt to them."""

import json
import re
import time
from contextlib import suppress

from rl_engine.distributed.store import Unreachable
from rl_engine.runs import read_metrics
from tests.cli.processes import Command


class Fleet:
    def __init__(self, database, store, name, folder):
        self.database, self.store, self.folder = database, store, folder
        self.out, self.commands = folder / "run", []
        self.where = ["--store", database.url, "--run-name", name]

    def command(self, *arguments):
        self.commands.append(Command(arguments, self.folder))
        return self.commands[-1]

    def train(self, algorithm, env, flags=""):
        where = [*self.where, "--out", self.out]
        return self.command("train", algorithm, "--env", env, *where, *flags.split())

    def sample(self, env, flags="", **kwargs):
        given = ["--env-kwargs", json.dumps(kwargs)] if kwargs else []
        return self.command("sample", "--env", env, *self.where, *flags.split(), *given)

    def resume(self, flags=""):
        return self.command("resume", self.out, *self.where[:2], *flags.split())

    def tell(self, action, *flags, code=0):
        return self.command("store", action, *self.where, *flags).finish(code)

    def wait(self, command, condition):
        """Until `condition()` holds, for which `command` must live."""

        def holds():
            time.sleep(0.02)
            with suppress(Unreachable):
                return condition()

        command.wait_until(holds)

    def reach(self, trainer, env_steps):
        self.wait(trainer, lambda: self.progress("env_steps") >= env_steps)

    def progress(self, name):
        return self.store.notes().get("progress", {}).get(name, -1)

    @property
    def lines(self):
        return read_metrics(self.out)

    def close(self):
        for command in self.commands:
            kill(command)


def kill(command):
    command.process.kill()
    command.process.join()


def sent_by(sampler):
    """Its trajectories and its steps, once it has left."""
    found = re.search(r"sent (\d+) trajectories of (\d+) steps", sampler.finish())
    return int(found[1]), int(found[2])

"""Commands that end with their block, and keep their logs off the disk that a test fills."""

import tempfile

from tests.cli.processes import PATIENCE_SECONDS, Command


class Job(Command):
    def __init__(self, *arguments):
        self._folder = tempfile.TemporaryDirectory()
        super().__init__(arguments, self._folder.name)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.process.kill()
        self.process.join()
        self._folder.cleanup()

    def result(self):
        """The exit code, and all that it printed."""
        self.process.join(PATIENCE_SECONDS)
        return self.process.exitcode, self.output


def finish(*arguments):
    with Job(*arguments) as job:
        return job.finish()

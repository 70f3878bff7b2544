import resource
from contextlib import contextmanager

import pytest

from rl_engine.runs import RunFolder


@pytest.fixture
def run(tmp_path):
    with RunFolder.create(tmp_path / "run", {"algorithm": "test"}) as folder:
        yield folder


@pytest.fixture
def file_size_limit():
    """Has the system cut a write short and refuse the rest, as on a disk that fills up."""

    @contextmanager
    def limit(size):
        before = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
        try:
            yield
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, before)

    return limit

import uuid
from contextlib import closing

import pytest

from rl_engine.distributed.store import connect
from tests.distributed import databases
from tests.distributed.fleets import Fleet
from tests.distributed.launching import Ranks


@pytest.fixture(scope="session")
def _started():
    started = {}
    yield started
    for ranks in started.values():
        ranks.close()


def _ranks(started, size):
    """The last test's, unless it left them in the middle of a call."""
    if size in started and not started[size].usable:
        started.pop(size).close()
    if size not in started:
        started[size] = Ranks(size)
    return started[size]


@pytest.fixture
def two(_started):
    return _ranks(_started, 2)


@pytest.fixture
def three(_started):
    return _ranks(_started, 3)


@pytest.fixture(params=["data", "fsdp"])
def parallel(request):
    return request.param


@pytest.fixture(scope="session")
def ray_cluster():
    """The `ray` module, connected to one local cluster that all tests share."""
    from rl_engine.distributed.ray import cluster
    from tests.distributed.rays import require_loopback_only

    require_loopback_only()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAY_AUTH_MODE", "disabled")  # A local cluster must have a token even so.
        with cluster() as ray:
            yield ray


@pytest.fixture(scope="session", params=list(databases.KINDS))
def database(request, tmp_path_factory):
    """A running server of each kind. A test that stops it starts it again."""
    yield from databases.serving(request.param, tmp_path_factory.mktemp(request.param))


@pytest.fixture
def run_name():
    return uuid.uuid4().hex


@pytest.fixture
def store(database, run_name):
    if database.process is None:  # after a test that failed
        database.start()
    with closing(connect(database.url, run_name)) as opened:
        yield opened
        opened.clear()


@pytest.fixture
def fleet(database, store, run_name, tmp_path):
    with closing(Fleet(database, store, run_name, tmp_path)) as started:
        yield started

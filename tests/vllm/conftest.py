import pytest

from tests.llm import tiny
from tests.vllm import runs
from tests.vllm.servers import KEY, RealServer


@pytest.fixture(scope="session", autouse=True)
def _offline(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VLLM_API_KEY", KEY)
        patch.setenv("HF_HUB_OFFLINE", "1")
        patch.setenv("VLLM_CACHE_ROOT", str(tmp_path_factory.mktemp("vllm-cache")))
        yield


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    """The starting model, with generation defaults that would change every draw."""
    path = tmp_path_factory.mktemp("model")
    tiny.save(path, runs.FAMILY, **runs.SHAPE)
    defaults = '{"do_sample": true, "top_k": 2, "repetition_penalty": 1.7, "eos_token_id": 2}'
    (path / "generation_config.json").write_text(defaults)
    return str(path)


@pytest.fixture(scope="session")
def _servers(_offline, folder, tmp_path_factory):
    """A start takes most of a minute, so two are shared, and they start side by side."""
    logs = tmp_path_factory.mktemp("servers")
    # The second runs its worker inside its engine, which saves starting a process.
    servers = (
        RealServer(folder, logs / "first.log", "--lora-rank", "8"),
        RealServer(folder, logs / "second.log", VLLM_ENABLE_V1_MULTIPROCESSING="0"),
    )
    try:
        for server in servers:
            server.start()
        yield servers
    finally:
        for server in servers:
            server.kill()


@pytest.fixture
def server(_servers):
    """It takes adapters."""
    return _servers[0].ready()


@pytest.fixture
def spare(_servers):
    """For tests to kill."""
    return _servers[1].ready()


@pytest.fixture(params=["vllm", "vllm-server"])
def engine(request):
    """The settings that choose each of the two modes."""
    if request.param == "vllm":
        return {"rollout": "vllm"}
    return runs.on(request.getfixturevalue("server"))

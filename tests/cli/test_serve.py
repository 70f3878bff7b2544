"""`rl-engine serve` up to the moment that it would become vLLM."""

import asyncio
import os
import socket

import pytest
import torch

from rl_engine.cli import main, serve
from rl_engine.llm.vllm import launch
from rl_engine.llm.vllm.guard import Guard

CHECK_FREE = serve._check_free


@pytest.fixture
def started(monkeypatch):
    """The arguments and the environment of each server that would have been started."""
    calls = []
    monkeypatch.delenv("VLLM_API_KEY", raising=False)
    monkeypatch.setattr(launch, "check_installed", lambda what: None)
    monkeypatch.setattr(serve, "_check_free", lambda host, port: None)  # so no port is opened
    monkeypatch.setattr(os, "execve", lambda _, *call: calls.append(call))
    return calls


def last(arguments, flag):
    return arguments[len(arguments) - arguments[::-1].index(flag)]


def test_it_listens_on_loopback_and_the_users_flags_win_over_defaults(started):
    main(
        ["serve", "org/model", "--precision", "bf16", "--lora-rank", "12", "--", "--dtype", "half"]
    )
    ((arguments, environment),) = started
    assert last(arguments, "--host") == "127.0.0.1"
    assert last(arguments, "--max-lora-rank") == "16"
    assert last(arguments, "--dtype") == "half"
    assert environment["VLLM_NO_USAGE_STATS"] == "1"


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "0", "192.0.2.1", "localhost.example"])
def test_a_wider_address_needs_a_key_or_consent(started, host, capsys, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "")
    assert main(["serve", "org/model", "--host", host]) == 2
    assert "--accept-risk" in capsys.readouterr().err
    assert not started
    main(["serve", "org/model", "--host", host, "--accept-risk"])
    monkeypatch.setenv("VLLM_API_KEY", "hush")
    main(["serve", "org/model", "--host", host])
    for arguments, _ in started:
        assert last(arguments, "--host") == host
        assert last(arguments, "--middleware") == f"{Guard.__module__}.Guard"
        assert "hush" not in " ".join(arguments)
    assert len(started) == 2


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("m -- --host 0.0.0.0", "--host cannot be passed on"),
        ("m -- --hos=0.0.0.0", "--hos cannot be passed on"),
        ("m -- --api_key hush", "VLLM_API_KEY"),
        ("m -- --logprobs-mode raw_logprobs", "--logprobs-mode cannot"),
        ("m --port 0", "port must be"),
        ("m --lora-rank 513", "up to rank 512"),
        ("./absent", "no model folder"),
        ("adapter", "is an adapter"),
        ("quantised", "Serve the unquantised checkpoint"),
    ],
)
def test_mistakes(started, arguments, cause, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "adapter").mkdir()
    (tmp_path / "adapter" / "adapter_config.json").touch()
    (tmp_path / "quantised").mkdir()
    (tmp_path / "quantised/config.json").write_text('{"quantization_config": {"bits": 4}}')
    assert main(["serve", *arguments.split()]) == 2
    assert cause in capsys.readouterr().err
    assert not started


def test_a_port_is_refused_while_it_is_in_use_and_no_longer(started, capsys, monkeypatch):
    monkeypatch.setattr(serve, "_check_free", CHECK_FREE)
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as other:
        arguments = ["serve", "org/model", "--port", str(other.getsockname()[1])]
        assert main(arguments) == 2
        assert "Choose another --port" in capsys.readouterr().err
        assert not started
        with socket.create_connection(other.getsockname()):
            other.accept()[0].close()  # which leaves the port in TIME_WAIT
    main(arguments)
    assert len(started) == 1


def test_a_gpu_without_bf16_gets_fp16(started, monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    # As on a T4, where torch can emulate it and vLLM refuses it.
    monkeypatch.setattr(
        torch.cuda, "is_bf16_supported", lambda including_emulation=True: including_emulation
    )
    main(["serve", "org/model"])
    assert main(["serve", "org/model", "--precision", "bf16"]) == 2
    assert "needs a GPU that has bf16" in capsys.readouterr().err
    assert [last(arguments, "--dtype") for arguments, _ in started] == ["float16"]


def test_a_gpu_gets_bf16_graphs_and_nccl():
    arguments, environment = serve.command(serve.Serve(model="m", nccl=True), [], on_gpu=True)
    assert last(arguments, "--dtype") == "bfloat16"
    assert last(arguments, "--weight-transfer-config") == '{"backend": "nccl"}'
    assert float(last(arguments, "--gpu-memory-utilization")) <= 0.92
    assert "--enforce-eager" not in arguments
    assert "TORCH_COMPILE_DISABLE" not in environment


@pytest.mark.parametrize(
    ("key", "kind", "headers", "passes"),
    [
        ("", "http", [], True),
        ("", "http", [(b"origin", b"null")], False),
        ("hush", "http", [(b"authorization", b"bearer hush")], True),
        ("hush", "http", [(b"authorization", b"Bearer \xff")], False),
        ("hush", "websocket", [], False),
        ("hush", "lifespan", [], True),
    ],
)
def test_the_guard(key, kind, headers, passes, monkeypatch):
    reached, answers = [], []

    async def app(scope, receive, send):
        reached.append(scope)

    async def send(message):
        answers.append(message)

    monkeypatch.setenv("VLLM_API_KEY", key)
    scope = {"type": kind, "path": "/collective_rpc", "headers": headers}
    asyncio.run(Guard(app)(scope, None, send))
    assert (bool(reached), bool(answers)) == (passes, not passes)

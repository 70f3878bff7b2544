"""The settings, the sums and the faults that a real vLLM cannot be made to show."""

import json
import socket
import threading
from contextlib import nullcontext
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import peft
import pytest
import torch

from rl_engine.errors import UserError
from rl_engine.llm import GRPOConfig
from rl_engine.llm.gap import Sampler
from rl_engine.llm.policy import DivergedError
from rl_engine.llm.rollout import Sampling
from rl_engine.llm.samples import Sample, Segment
from rl_engine.llm.vllm import choice, launch, nccl, rescoring
from rl_engine.llm.vllm.client import Client, ServerError
from rl_engine.llm.vllm.engine import Draw, request
from rl_engine.llm.vllm.pool import Pool
from rl_engine.llm.vllm.rollout import Draws
from rl_engine.llm.vllm.server import Server
from tests.llm import tiny

SERVER = {"rollout": "vllm-server", "vllm_url": "http://127.0.0.1:8000"}
SAMPLER = Sampler("it", torch.float32)


def sampling(**options):
    return Sampling(completions=1, max_new_tokens=4, stop_ids=frozenset({2}), **options)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"rollout": "vllm-server"}, "vllm_url must be given"),
        ({"vllm_url": "http://127.0.0.1:1"}, "vllm_url must be unset"),
        ({"rollout": "vllm", "max_staleness": 1}, "max_staleness must be unset"),
        ({"rollout": "vllm", "temperature": 2.5}, "temperature must be from 0.01 to 2"),
        ({"rollout": "vllm", "eval_temperature": 0.001}, "eval_temperature must be 0, or"),
        ({"rollout": "vllm", "top_p": 0.9, "min_p": 0.1}, "other order"),
        ({"rollout": "vllm", "vllm_options": "[1]"}, "JSON object"),
        ({"rollout": "vllm", "vllm_options": {"logprobs_mode": "x"}}, "cannot set logprobs_mode"),
        (SERVER | {"vllm_url": "127.0.0.1:8000"}, "must be like"),
        (SERVER | {"vllm_url": "http://127.0.0.1:port"}, "must be like"),
        (SERVER | {"vllm_url": "http://127.0.0.1:1,http://127.0.0.1:2"}, "must be like"),
        (SERVER | {"vllm_url": ["http://localhost:1/v1", "http://127.0.0.1:1/"]}, "twice"),
        (SERVER | {"vllm_url": "http://node.invalid:1"}, "set vllm_sync_dir"),
        (SERVER | {"max_staleness": 1}, "correction must be set"),
        (SERVER | {"max_staleness": 1, "updates_per_rollout": 2}, "at least updates_per_rollout"),
    ],
)
def test_bad_settings(settings, cause):
    with pytest.raises(UserError, match=cause):
        GRPOConfig(**settings)


@pytest.mark.parametrize("url", ["http://me:hush@127.0.0.1", "http://127.0.0.1/?key=hush"])
@pytest.mark.parametrize("rollout", ["builtin", "vllm-server"])
def test_a_secret_in_a_url_is_refused_and_not_repeated(url, rollout):
    with pytest.raises(UserError, match="give the key as VLLM_API_KEY") as caught:
        GRPOConfig(rollout=rollout, vllm_url=url)
    assert "hush" not in str(caught.value)


def test_versions(caplog):
    with pytest.raises(UserError, match=r"0\.9\.2, and 0\.32 to 0\.35 are supported"):
        launch.check_version("0.9.2", "vLLM")
    launch.check_version("0.35.1+cu130", "vLLM")
    assert not caplog.text
    launch.check_version("1.0.0", "vLLM")
    assert "have been checked" in caplog.text


@pytest.mark.parametrize(
    "filters",
    [{"top_p": 0.75}, {"top_k": 5}, {"min_p": 0.1, "top_k": 9}, {"top_k": 400, "top_p": 0.99}],
    ids=str,
)
def test_the_mass_that_filters_keep(filters):
    generator = torch.Generator().manual_seed(0)
    logits = torch.randn(6, 601, generator=generator) * torch.tensor([0.01, 1, 4] * 2)[:, None]
    expected = []
    for row in (logits.double() / 0.5).softmax(-1).tolist():
        left = sorted(row, reverse=True)[: filters.get("top_k")]
        left = [p for p in left if p >= filters.get("min_p", 0) * left[0]]
        wanted, kept = filters.get("top_p", 1) * sum(left), 0.0
        while left and kept < wanted:
            kept += left.pop(0)
        expected.append(kept)
    found = rescoring.kept_mass(logits, sampling(temperature=0.5, **filters))
    assert found.tolist() == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("family", ["gemma2", "granite", "phi", "mamba"])
@pytest.mark.parametrize("linear", [True, False])
def test_rescoring_gives_the_models_own_log_probs(family, linear, monkeypatch):
    monkeypatch.setattr(rescoring, "_LOGITS_AT_ONCE", 2 * tiny.VOCAB_SIZE)
    policy = tiny.policy(model := tiny.model(family))
    if not linear:
        model.get_output_embeddings().register_forward_hook(lambda _, __, out: out * 1.5)
    sample = Sample(Segment([7, 8, 9], Segment([4, 5]), [0.0] * 3), "stop", 0)
    table = (model(torch.tensor([sample.ids])).logits[0, 1:-1] / 0.5).log_softmax(-1)
    expected = torch.stack([table[range(3), [7, 8, 9]], table.topk(3).values.logsumexp(-1)], 1)
    found = rescoring.rescore(policy, [sample], sampling(temperature=0.5, top_k=3))[sample]
    torch.testing.assert_close(torch.tensor(found), expected, atol=1e-5, rtol=0)


class Scripted:
    def __init__(self, *draws):
        self.draws, self.requests, self.awake = list(draws), [], nullcontext

    def complete(self, requests):
        self.requests += requests
        return [[Draw(*self.draws.pop(0), SAMPLER)]]


def test_a_turn_that_vllm_stops_for_its_own_reasons_goes_on():
    engine = Scripted(([7], [-1.0], "stop"), ([8, 2, 9], [-2.0, -3.0, -4.0], "length"))
    (sample,) = Draws(engine).generate([Segment([5])], sampling(), 0)
    assert (sample.ids, sample.logprobs) == ([5, 7, 8, 2], [-1, -2, -3])
    assert sample.finish_reason == "stop"
    first, second = engine.requests
    assert (second.prompt, second.options["max_tokens"]) == ([5, 7], 3)
    assert first.options["seed"] != second.options["seed"]


def test_a_cut_completion_and_nan_are_errors():
    with pytest.raises(UserError, match="at 1 of 4 tokens"):
        Draws(Scripted(([7], [-1.0], "length"))).generate([Segment([5])], sampling(), 0)
    with pytest.raises(DivergedError):
        Draws(Scripted(([2], [float("nan")], "stop"))).generate([Segment([5])], sampling(), 0)


@pytest.fixture
def mock():
    """A server on loopback. `answers` maps a path to JSON, or to a function of the handler."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            answer = server.answers[self.path.partition("?")[0]]
            if callable(answer):
                answer(self)
            else:
                self.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n" + json.dumps(answer).encode())

        do_POST = do_GET

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.answers, server.url = {}, f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def raw(data):
    return lambda handler: handler.wfile.write(data)


def trickle(handler):
    try:
        handler.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n")
        while not threading.Event().wait(0.02):
            handler.wfile.write(b" ")
    except OSError:
        pass


@pytest.mark.parametrize(
    ("answer", "kind", "cause"),
    [
        (trickle, ServerError, "no answer to /a within"),
        (raw(b"HTTP/1.0 200 OK\r\nContent-Length: 9\r\n\r\n{}"), ServerError, "connection broke"),
        (raw(b"SSH-2.0\r\n"), ServerError, "connection broke"),
        (raw(b'HTTP/1.0 503 No\r\n\r\n{"error": {"message": "busy"}}'), ServerError, "503: busy"),
        (raw(b"HTTP/1.0 307 Moved\r\nLocation: /b\r\n\r\n"), UserError, "307"),
        (raw(b'HTTP/1.0 404 No\r\n\r\n{"detail": "Not Found"}'), UserError, "rl-engine serve"),
    ],
)
def test_broken_answers(mock, answer, kind, cause):
    mock.answers["/a"] = answer
    with pytest.raises(kind, match=cause):
        Client(mock.url + "/v1/", 0.3 if answer is trickle else 60).get("/a")


CHOICE = {"index": 0, "token_ids": [7], "logprobs": {"token_logprobs": [-1]}}


@pytest.mark.parametrize(
    ("choices", "cause"),
    [
        ([], "lacks some"),
        ([CHOICE | {"finish_reason": "abort"}], "'abort'"),
        ([CHOICE | {"finish_reason": "stop", "token_ids": [7, 8]}], "lacks some"),
        ([CHOICE | {"finish_reason": "stop", "logprobs": None}], "is not vLLM's"),
    ],
)
def test_a_partial_answer_is_never_a_sample(mock, choices, cause):
    server = Server(mock.url, 60, "run")
    mock.answers["/weight_info"] = {"weight_version": server.label(1)}
    mock.answers["/v1/completions"] = {"choices": choices}
    with pytest.raises(ServerError, match=cause):
        server.complete(request([5], sampling(), 1, 4, 0), 1)


def test_a_server_with_raw_log_probs_is_refused(mock):
    model = {"logprobs_mode": "raw_logprobs", "dtype": "torch.float32"}
    config = {"model_config": model, "weight_transfer_config": None}
    mock.answers["/weight_info"] = {"weight_version": "default"}
    mock.answers["/version"] = {"version": "0.35.0"}
    mock.answers["/server_info"] = {"vllm_config": config, "vllm_env": {}}
    with pytest.raises(UserError, match="gives raw_logprobs"):
        Server(mock.url, 60, "run").meet()


def test_a_broadcast_that_hangs_is_aborted(mock, monkeypatch):
    aborted = threading.Event()
    engine = SimpleNamespace(send_weights=aborted.wait, shutdown=aborted.set)
    mock.answers |= {"/pause": {}, "/resume": {}}
    broadcast = nccl.Broadcast(Client(mock.url, 0.5), tiny.model(), torch.float32)
    broadcast._engine = engine
    with pytest.raises(ServerError, match="the NCCL transfer failed"):
        broadcast.send()
    assert aborted.is_set()


@pytest.mark.parametrize("shared", [False, True])
def test_an_adapter_goes_by_file_only_where_the_server_can_read_it(shared, tmp_path, monkeypatch):
    ways = []
    monkeypatch.setattr(Server, "meet", lambda server: setattr(server, "lora_rank", 8))
    monkeypatch.setattr(Pool, "_broadcast", lambda *_: ways.append("nccl"))
    monkeypatch.setattr(Pool, "_update", lambda *_, **__: ways.append("files"))
    remote = {"vllm_url": "http://node.invalid:1", "vllm_sync": "nccl"}
    config = GRPOConfig(**SERVER | remote, vllm_sync_dir=tmp_path if shared else None)
    Pool(peft.get_peft_model(tiny.model(), peft.LoraConfig(r=4)), config).load()
    assert ways == ["files" if shared else "nccl"]


def test_a_missing_vllm_is_reported_before_a_model_loads(monkeypatch):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{unheard.getsockname()[1]}"
        with pytest.raises(UserError, match=f"{url}: cannot connect"):
            choice.check(GRPOConfig(**SERVER | {"vllm_url": url}))
    monkeypatch.setattr(launch.importlib.util, "find_spec", lambda name: None)
    with pytest.raises(UserError, match=r"rl-engine\[vllm\]"):
        choice.check(GRPOConfig(rollout="vllm"))

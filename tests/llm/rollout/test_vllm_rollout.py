"""The settings, the sums and the faults that a real vLLM cannot be made to show."""

import json
import os
import re
import socket
import sys
import threading
from contextlib import contextmanager, nullcontext
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock, patch

import peft
import pytest
import torch

from rl_engine.errors import UserError
from rl_engine.llm import GRPOConfig
from rl_engine.llm.gap import SampleSource
from rl_engine.llm.model.policy import DivergedError
from rl_engine.llm.rollout.sampling import SamplingParams
from rl_engine.llm.samples import Sample, Segment
from rl_engine.llm.vllm import colocated, connect, launch, nccl, rescoring
from rl_engine.llm.vllm.client import Client, ServerError
from rl_engine.llm.vllm.engine import Generation, request
from rl_engine.llm.vllm.pool import ServerPool
from rl_engine.llm.vllm.rollout import UncheckedRollout, VLLMRollout
from rl_engine.llm.vllm.server import Server
from tests.llm import tiny

SERVER = {"rollout": "vllm-server", "vllm_url": "http://127.0.0.1:8000"}
SAMPLER = SampleSource("it", torch.float32)


def sampling(**options):
    return SamplingParams(completions=1, max_new_tokens=4, stop_ids=frozenset({2}), **options)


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


@pytest.mark.parametrize("version", ["0.9.2", "0.31.1", "0.36.0", "0.1.dev7+g1", "1.0.0", "dev"])
def test_other_versions_are_refused_by_name_installed_or_serving(version, mock, monkeypatch):
    refusal = re.escape(f"is version {version}, and 0.32 to 0.35 are supported")
    monkeypatch.setattr(launch, "require", lambda *_: None)
    monkeypatch.setattr(launch.importlib.metadata, "version", lambda name: version)
    with pytest.raises(UserError, match=refusal):
        connect.check_available(GRPOConfig(rollout="vllm"))
    serving(mock, version=version)
    with pytest.raises(UserError, match=f"{mock.url} {refusal}"):
        Server(mock.url, 60, "run").connect()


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
        return [[Generation(*self.draws.pop(0), SAMPLER)]]


def test_a_turn_that_vllm_stops_for_its_own_reasons_goes_on():
    engine = Scripted(([7], [-1.0], "stop"), ([8, 2, 9], [-2.0, -3.0, -4.0], "length"))
    (sample,) = UncheckedRollout(engine).generate([Segment([5])], sampling(), 0)
    assert (sample.ids, sample.logprobs) == ([5, 7, 8, 2], [-1, -2, -3])
    assert sample.finish_reason == "stop"
    first, second = engine.requests
    assert (second.prompt, second.options["max_tokens"]) == ([5, 7], 3)
    assert first.options["seed"] != second.options["seed"]


def test_a_cut_completion_and_nan_are_errors():
    with pytest.raises(UserError, match="at 1 of 4 tokens"):
        UncheckedRollout(Scripted(([7], [-1.0], "length"))).generate([Segment([5])], sampling(), 0)
    with pytest.raises(DivergedError):
        UncheckedRollout(Scripted(([2], [float("nan")], "stop"))).generate(
            [Segment([5])], sampling(), 0
        )


def reply(handler, answer):
    if callable(answer):
        answer(handler)
    else:
        handler.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n" + json.dumps(answer).encode())


@pytest.fixture
def mock():
    """A server on loopback. `answers` maps a path to JSON, or to a function of the handler."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            server.asked.append(path := self.path.partition("?")[0])
            reply(self, server.answers[path])

        do_POST = do_GET

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.answers, server.url = {}, f"http://127.0.0.1:{server.server_port}"
        server.asked = []
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def serving(mock, version="0.35.1+cu130", extension=launch.WORKER_EXTENSION, kind="llama", **model):
    """Answer as a server that takes adapters and NCCL does, and keep the label that it is given."""

    def mark(handler):
        mock.answers["/weight_info"] = {"weight_version": json.loads(handler.body)["new_version"]}
        reply(handler, {})

    def call(handler):
        method = json.loads(handler.body)["method"]
        mock.asked[-1] = method
        reply(handler, mock.answers[method])

    config = {
        "model_config": {"logprobs_mode": "processed_logprobs", "dtype": "torch.float32"} | model,
        "lora_config": {"max_lora_rank": 8},
        "parallel_config": {"worker_extension_cls": extension},
        "weight_transfer_config": {"backend": "nccl"},
    }
    variables = {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": True}
    mock.answers |= {
        "/weight_info": {"weight_version": "default"},
        "/update_weight_version": mark,
        "/version": {"version": version},
        "/server_info": {"vllm_config": config, "vllm_env": variables},
        "/collective_rpc": call,
        "served_model_type": {"results": [kind]},
        "unapplied_lora": {"results": [{"found": True, "ignored": []}]},
        "reload_weights": {},
        "/reset_prefix_cache": {"success": True},
        "/v1/models": {"data": []},
    }
    for path in ("/pause", "/resume", "/finish_weight_update", "/v1/load_lora_adapter"):
        mock.answers[path] = {}


def pool(mock, model, **settings):
    return ServerPool(model, GRPOConfig(**SERVER | {"vllm_url": mock.url}, **settings))


def adapted(model):
    return peft.get_peft_model(model, peft.LoraConfig(r=4))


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
    serving(mock, logprobs_mode="raw_logprobs")
    with pytest.raises(UserError, match="gives raw_logprobs"):
        Server(mock.url, 60, "run").connect()


@pytest.mark.parametrize("hangs", [True, False])
def test_a_broadcast_that_fails_is_aborted_and_the_server_resumed(mock, hangs):
    aborted = threading.Event()
    send = aborted.wait if hangs else lambda: 1 / 0
    serving(mock)
    broadcast = nccl.NcclSender(Client(mock.url, 1 if hangs else 60), tiny.model(), torch.float32)
    broadcast._engine = SimpleNamespace(send_weights=send, shutdown=aborted.set)
    with pytest.raises(ServerError, match="the NCCL transfer failed"):
        broadcast.send()
    assert aborted.is_set()
    assert mock.asked == ["/pause", "/finish_weight_update", "/resume"]


def test_a_transfer_that_a_killed_trainer_left_open_is_ended_first(mock, monkeypatch):
    serving(mock)
    mock.answers["/weight_info"] = {"weight_version": "rl-engine-0123-loading"}
    monkeypatch.setattr(nccl.NcclSender, "_send", lambda _: mock.asked.append("send"))
    pool(mock, tiny.model(), vllm_sync="nccl").load()
    steps = ["/finish_weight_update", "/pause", "send", "/resume"]
    assert [path for path in mock.asked if path in steps] == steps


@pytest.mark.parametrize("answer", [{}, raw(b"HTTP/1.0 500 No\r\n\r\n")], ids=["good", "failing"])
def test_a_server_is_paused_for_a_reload_and_no_longer(mock, answer):
    serving(mock)
    mock.answers["reload_weights"] = answer
    pool(mock, tiny.model()).load()
    steps = ["/pause", "reload_weights", "/resume"]
    assert [path for path in mock.asked if path in steps] == steps


@pytest.mark.parametrize(
    ("reports", "extension", "cause"),
    [
        ([{"ignored": ["a"]}, {"ignored": ["b"]}], launch.WORKER_EXTENSION, None),
        ([{"ignored": ["a", "b"]}, {"ignored": ["b"]}], launch.WORKER_EXTENSION, "adapter on b"),
        ([{"error": "no such module"}], launch.WORKER_EXTENSION, "no such module"),
        ([], "", "rl-engine serve --lora-rank 4"),
    ],
    ids=["pipeline", "ignored", "refused", "started-by-hand"],
)
def test_an_adapter_goes_alone_only_to_a_server_that_applies_all_of_it(
    mock, caplog, reports, extension, cause
):
    serving(mock, extension=extension)
    mock.answers["unapplied_lora"] = {"results": [{"found": True} | x for x in reports]}
    pool(mock, adapted(tiny.model())).load()
    assert ("/v1/load_lora_adapter" in mock.asked) == (cause is None)
    assert ("/pause" in mock.asked) == (cause is not None)
    assert cause in caplog.text if cause else not caplog.text


@pytest.mark.parametrize(("theirs", "sent"), [("org/base", False), ("org/base-sft", True)])
def test_a_server_that_loaded_another_base_gets_ours(mock, theirs, sent):
    serving(mock, model=theirs)
    base = tiny.model()
    base.name_or_path = "org/base"
    pool(mock, adapted(base)).load()
    assert ("/pause" in mock.asked) == sent


def test_a_language_model_alone_is_refused_by_a_server_of_the_whole_checkpoint(mock):
    whole = tiny.model("gemma3")
    serving(mock, kind="gemma3")
    pool(mock, whole)
    with pytest.raises(UserError, match="has a gemma3 model and the trainer a gemma3_text one"):
        pool(mock, tiny.model("gemma3_text"))


def test_the_first_rank_gives_up_on_its_servers_before_the_others_give_up_on_it(mock, monkeypatch):
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.distributed, "get_world_size", lambda: 2)
    serving(mock)
    mock.answers["/v1/completions"] = trickle
    servers = pool(mock, tiny.model(), rank_timeout=1.0)
    servers.load()
    with pytest.raises(UserError, match="raise --rank-timeout"), servers.awake():
        servers.complete([request([5], sampling(), 1, 4, 0)])


def test_vllm_leaves_room_on_the_gpu_for_the_optimiser_and_the_reference(monkeypatch):
    policy = tiny.policy(tiny.model())
    size = sum(p.nbytes for p in policy.model.parameters())

    def share(gpu, ranks=1, **settings):
        """`gpu` is in copies of the weights, and the trainer has taken one."""
        monkeypatch.setattr(colocated, "_gpu_memory", lambda: ((gpu - 1) * size, gpu * size))
        return colocated._share_of_gpu(policy, GRPOConfig(rollout="vllm", **settings), ranks)

    assert share(10) == 0.3
    assert 0.6 < share(10, vllm_memory=0.9) < 1 - 3 / 10
    assert 0.5 < share(10, vllm_memory=0.9, kl_coef=0.1) < 1 - 4 / 10
    with pytest.raises(UserError, match="Train an adapter"):
        share(4)
    assert share(10, ranks=4, vllm_memory=0.9) == share(10, vllm_memory=0.9)
    assert 0.75 < share(10, ranks=4, vllm_memory=0.9, parallel="fsdp") < 1 - 1.5 / 10


def test_vllm_is_not_woken_into_less_memory_than_it_gave_up(monkeypatch):
    gpu, woken = {"free": 40 << 30}, []
    llm = SimpleNamespace(sleep=lambda level: gpu.update(free=70 << 30), wake_up=woken.append)
    monkeypatch.setattr(colocated, "_start", lambda *_: llm)
    monkeypatch.setattr(colocated, "_shut_down", lambda *_: None)
    monkeypatch.setattr(torch.cuda, "device", nullcontext)
    monkeypatch.setattr(colocated, "_gpu_memory", lambda: (gpu["free"], 100 << 30))
    policy = tiny.policy(tiny.model())
    policy.device = torch.device("cuda")
    engine = colocated.ColocatedEngine(policy, None, GRPOConfig(rollout="vllm"))
    gpu["free"] = 25 << 30
    with pytest.raises(UserError, match=r"needs 30.0 GiB .* Lower --vllm-memory to 0.20"):
        engine.awake().__enter__()
    assert not woken


@pytest.fixture
def fake_vllm(monkeypatch, tmp_path):
    """A module in vLLM's place, whose `started` tells what each engine saw as it started."""
    started, current = [], []

    def start(folder, **options):
        seen = {"environment": dict(os.environ), "current_device": current[-1:]}
        started.append(SimpleNamespace(folder=Path(folder), options=options, **seen))
        started[-1].llm = MagicMock()
        return started[-1].llm

    @contextmanager
    def on_device(device):
        current.append(device)
        try:
            yield
        finally:
            current.pop()

    envs = SimpleNamespace(VLLM_CACHE_ROOT=str(tmp_path))
    module = SimpleNamespace(__version__="0.35.0", LLM=start, envs=envs, EngineArgs=object)
    monkeypatch.setitem(sys.modules, "vllm", module)
    monkeypatch.setattr(torch.cuda, "device", on_device)
    monkeypatch.setattr(colocated, "_gpu_memory", lambda: (90 << 30, 100 << 30))
    with patch.dict(os.environ):
        yield started
        while colocated._RUNNING:
            colocated._RUNNING.pop()()


def test_each_ranks_vllm_has_its_own_gpu_and_folder_and_sees_no_launcher(fake_vllm, monkeypatch):
    names = (
        "RANK LOCAL_RANK WORLD_SIZE LOCAL_WORLD_SIZE MASTER_ADDR MASTER_PORT TORCHELASTIC_RUN_ID"
    )
    launcher = dict.fromkeys(names.split(), "1")
    own = launcher | {"GLOO_SOCKET_IFNAME": "eth0", "CUDA_VISIBLE_DEVICES": "6,3"}
    policy = tiny.policy(tiny.model())
    os.environ.update(own)
    places = [(0, 0), (1, 1), (2, 0), (1, 0)]  # The last is rank 1 of a job with other machines.
    for rank, index in places:
        monkeypatch.setattr(colocated, "place_in_job", lambda rank=rank: (rank, 4))
        policy.device = torch.device("cuda", index)
        colocated.ColocatedEngine(policy, tiny.tokenizer(), GRPOConfig(rollout="vllm"))
        seen = fake_vllm[-1]
        assert seen.options["device_ids"] == [index]
        assert seen.current_device == [policy.device]
        assert launcher.keys().isdisjoint(seen.environment)
        assert seen.environment["CUDA_VISIBLE_DEVICES"] == "6,3"
        assert seen.environment["GLOO_SOCKET_IFNAME"] == "lo" or sys.platform != "linux"
        assert own.items() <= os.environ.items()
    assert len({seen.folder for seen in fake_vllm}) == len(places)


@pytest.mark.parametrize("tied", [False, True])
def test_a_head_that_is_gathered_in_16_bits_is_still_known_as_tied(fake_vllm, tied):
    policy = tiny.policy(tiny.model(tie_word_embeddings=tied))
    head = policy.model.get_output_embeddings()
    head.weight = torch.nn.Parameter(head.weight.bfloat16())
    colocated.ColocatedEngine(policy, tiny.tokenizer(), GRPOConfig(rollout="vllm"))
    config = json.loads((fake_vllm[0].folder / "config.json").read_text())
    assert config["tie_word_embeddings"] == tied


@pytest.mark.parametrize(
    ("error", "raised", "text"),
    [
        (KeyError("k"), UserError, "vLLM failed while taking the weights: 'k'"),
        (torch.OutOfMemoryError("full"), torch.OutOfMemoryError, "full"),
    ],
)
def test_a_vllm_that_fails_is_shut_down_and_started_again(fake_vllm, error, raised, text):
    policy = tiny.policy(tiny.model())
    engine = colocated.ColocatedEngine(policy, tiny.tokenizer(), GRPOConfig(rollout="vllm"))
    first = fake_vllm[0].llm
    first.collective_rpc.side_effect = error
    first.sleep.side_effect = first.llm_engine.is_sleeping.side_effect = OSError("it is dead")
    with pytest.raises(raised, match=text), engine.awake():
        pass
    first.llm_engine.engine_core.shutdown.assert_called_once()
    with engine.awake():
        fake_vllm[1].llm.collective_rpc.assert_called_once()


def test_new_weights_in_a_fresh_copy_are_sent_though_the_step_is_the_same():
    """FSDP gathers a new copy for each rollout, so torch's count of writes tells nothing."""
    policy, engine = tiny.policy(tiny.model()), MagicMock()
    rollout, norm = VLLMRollout(engine, policy, None), policy.model.model.norm
    for value, loads in [(1.0, 1), (1.0, 1), (1.5, 2)]:
        norm.weight = torch.nn.Parameter(torch.full_like(norm.weight, value))
        rollout.sync(3)
        assert engine.load.call_count == loads


@pytest.mark.parametrize("shared", [False, True])
def test_an_adapter_goes_by_file_only_where_the_server_can_read_it(shared, tmp_path, monkeypatch):
    ways = []
    monkeypatch.setattr(Server, "connect", lambda server: setattr(server, "lora_rank", 8))
    monkeypatch.setattr(Server, "why_unapplied", lambda *_: None)
    monkeypatch.setattr(ServerPool, "_broadcast", lambda *_: ways.append("nccl"))
    monkeypatch.setattr(ServerPool, "_update", lambda *_, **__: ways.append("files"))
    remote = {"vllm_url": "http://node.invalid:1", "vllm_sync": "nccl"}
    config = GRPOConfig(**SERVER | remote, vllm_sync_dir=tmp_path if shared else None)
    ServerPool(peft.get_peft_model(tiny.model(), peft.LoraConfig(r=4)), config).load()
    assert ways == ["files" if shared else "nccl"]


def test_a_missing_vllm_is_reported_before_a_model_loads(monkeypatch):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{unheard.getsockname()[1]}"
        with pytest.raises(UserError, match=f"{url}: cannot connect"):
            connect.check_available(GRPOConfig(**SERVER | {"vllm_url": url}))
    monkeypatch.setattr(launch.importlib.util, "find_spec", lambda name: None)
    with pytest.raises(UserError, match=r"rl-engine\[vllm\]"):
        connect.check_available(GRPOConfig(rollout="vllm"))

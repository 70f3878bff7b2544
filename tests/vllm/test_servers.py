"""Servers that are guarded, busy, wrong, restarted or dead."""

import gc
import json
import threading
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from rl_engine.cli import main
from rl_engine.errors import UserError
from rl_engine.llm.model import checkpoint_files
from rl_engine.llm.vllm import connect, nccl, weights
from rl_engine.llm.vllm.client import Client
from rl_engine.llm.vllm.pool import ServerPool
from rl_engine.llm.vllm.rollout import VLLMRollout
from rl_engine.llm.vllm.server import Server
from rl_engine.runs import read_checkpoint, read_config, read_metrics
from tests.llm import tiny
from tests.vllm import runs
from tests.vllm.servers import KEY


def before_completion(monkeypatch, server, act):
    """Calls `act` once, after a sync and just before the server is asked to sample."""
    post, pending, lock = Client.post, [act], threading.Lock()

    def posting(self, path, body=None):
        with lock:
            if pending and (self.url, path) == (server.url, "/v1/completions"):
                pending.pop()()
        return post(self, path, body)

    monkeypatch.setattr(Client, "post", posting)


def kill_with_requests_in_flight(monkeypatch, server):
    def act():
        server.call("POST", "/pause?mode=keep")  # it takes requests, and finishes none
        threading.Timer(0.5, server.kill).start()

    before_completion(monkeypatch, server, act)


def test_the_key_covers_every_route_and_nothing_listens_beyond_loopback(server):
    routes = server.call("GET", "/openapi.json").json()["paths"]
    assert {"/collective_rpc", "/update_weights", "/v1/load_lora_adapter"} <= routes.keys()
    with server.http(key=None) as stranger, server.http(key="wrong") as guesser:
        for path, methods in routes.items():
            for method in methods:
                expected = 200 if path == "/health" else 401
                assert stranger.request(method, path).status_code == expected, path
                assert guesser.request(method, path).status_code == expected, path
    with server.http() as browser:
        assert browser.get("/weight_info", headers={"Origin": "null"}).status_code == 403
    assert server.listening() <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}


def test_vllms_own_key_would_leave_the_weights_open():
    from vllm.entrypoints.serve.middleware.authenticate import GUARDED_PREFIX

    assert "/v1/completions".startswith(GUARDED_PREFIX)
    assert not "/collective_rpc".startswith(GUARDED_PREFIX)


def test_a_wrong_key_is_reported_before_anything_is_written(tmp_path, server, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "wrong")
    with pytest.raises(UserError, match=r"401.*Set VLLM_API_KEY"):
        runs.trainer(tmp_path / "run", runs.on(server))
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("adapter", [{}, {"lora_rank": 4, "lora_alpha": 7}], ids=["whole", "lora"])
def test_samples_are_of_the_current_weights_also_after_a_resume(tmp_path, server, adapter):
    first = runs.trainer(tmp_path, runs.on(server), steps=3, **adapter)
    assert min(len(first.tokenizer(row["prompt"]).input_ids) for row in runs.DATA) > 256
    runs.train_and_judge(first, tmp_path)
    resumed = runs.trainer(tmp_path, runs.on(server), steps=6, resume=True, **adapter)
    assert [line["step"] for line in runs.train_and_judge(resumed, tmp_path)] == [4, 5, 6]
    assert all(s["weight_version"] == s["step"] - 1 for s in runs.samples(tmp_path))


def test_ppo_over_several_turns(tmp_path, server):
    run = runs.trainer(tmp_path, runs.on(server), ppo=True, top_k=20, **runs.TURNS)
    runs.train_and_judge(run, tmp_path)
    assert max(len(sample["turns"]) for sample in runs.samples(tmp_path)) == 3


def test_the_prefix_cache_is_in_use_and_stale_unless_reset(tmp_path, server, monkeypatch):
    run = runs.trainer(tmp_path, runs.on(server))
    steps, hits = run.steps(), server.count("prefix_cache_hits_total")
    next(steps)
    assert server.count("prefix_cache_hits_total") >= hits + 256
    monkeypatch.setattr(Server, "_reset_prefix_cache", lambda self: None)
    monkeypatch.setattr(Client, "paused", nullcontext)  # a pause resets it too
    with pytest.raises(UserError, match="is stale"):
        next(steps)


def test_a_refused_reset_is_an_error(tmp_path, server):
    server.forget()  # so that only the adapter is sent, with no pause
    run = runs.trainer(tmp_path, runs.on(server), lora_rank=4)
    body = {"prompt": [5] * 8, "max_tokens": 1000, "ignore_eos": True, "stream": True}
    with server.http() as http, http.stream("POST", "/v1/completions", json=body) as response:
        lines = response.iter_lines()
        next(lines)
        server.call("POST", "/pause?mode=keep&clear_cache=false")  # it keeps its blocks
        try:
            with pytest.raises(UserError, match="refused to reset its prefix cache"):
                run.train()
        finally:
            server.call("POST", "/resume")
            server.call("POST", "/abort_requests", request_ids=[])
    assert run.train()["logprob_gap"] < 1e-4


def test_lora_sends_the_adapter_alone_and_leaves_no_files(tmp_path, server):
    def checksums():
        return server.call("POST", "/weight_checker", action="checksum").json()["checksums"]

    def look(step):
        assert sorted(file.name for file in shared.rglob("*.*")) == [
            "adapter_config.json",
            "adapter_model.safetensors",
        ]
        assert len(server.call("GET", "/v1/models").json()["data"]) == 2

    server.forget()
    before, shared, out = checksums(), tmp_path / "shared", tmp_path / "run"
    run = runs.trainer(out, runs.on(server), lora_rank=8, vllm_sync_dir=shared)
    runs.train_and_judge(run, out, look)
    assert checksums() == before
    del run
    gc.collect()
    assert not any(shared.iterdir())


def test_a_server_that_takes_no_adapter_gets_it_merged(tmp_path, spare, caplog):
    runs.train_and_judge(runs.trainer(tmp_path, runs.on(spare), lora_rank=4), tmp_path)
    assert "rl-engine serve --lora-rank 4" in caplog.text


@pytest.mark.parametrize(
    ("ours", "theirs", "cause"),
    [(".layers.", ".text.layers.", "would ignore the adapter"), ("up_", "in_", "refuses")],
)
def test_an_adapter_that_it_would_not_apply_is_merged(
    tmp_path, server, monkeypatch, caplog, ours, theirs, cause
):
    def renaming(tensors, file):
        names = (ours, theirs) if "adapter" in file.name else ("", "")
        save({name.replace(*names): tensor for name, tensor in tensors.items()}, file)

    save = checkpoint_files.save
    monkeypatch.setattr(checkpoint_files, "save", renaming)
    runs.train_and_judge(runs.trainer(tmp_path, runs.on(server), lora_rank=4, steps=3), tmp_path)
    assert cause in caplog.text


def test_another_kind_of_model_is_refused(tmp_path, server):
    with pytest.raises(UserError, match="has a smollm3 model and the trainer a gemma3 one"):
        runs.trainer(tmp_path, runs.on(server), runs.model("gemma3"))


def test_another_base_is_diagnosed_as_a_mismatch(tmp_path, server):
    server.forget()
    with pytest.raises(UserError, match=f"{server.url} does not match the trainer"):
        runs.trainer(tmp_path, runs.on(server), runs.model(seed=1), lora_rank=4).train()


def test_the_one_stale_server_of_two_is_named(tmp_path, server, spare, monkeypatch):
    steps = runs.trainer(tmp_path, runs.on(server, spare), top_p=0.75).steps()
    next(steps)
    before_completion(monkeypatch, spare, lambda: spare.reload(spare.model))
    with pytest.raises(UserError, match=f"{spare.url} is stale"):
        next(steps)


def test_a_second_run_on_the_same_server_stops_the_first(tmp_path, server):
    steps = runs.trainer(tmp_path / "a", runs.on(server)).steps()
    next(steps)
    runs.trainer(tmp_path / "b", runs.on(server), steps=1).train()
    with pytest.raises(UserError, match="another run has taken over"):
        next(steps)


@pytest.mark.parametrize("adapter", [{}, {"lora_rank": 4}], ids=["whole", "lora"])
def test_a_restart_after_the_sync_costs_no_sample(tmp_path, server, monkeypatch, caplog, adapter):
    def restart(step):
        if step == 2:
            before_completion(monkeypatch, server, server.forget)

    run = runs.trainer(tmp_path, runs.on(server), vllm_retries=1, **adapter)
    runs.train_and_judge(run, tmp_path, restart)
    assert "lost the weights" in caplog.text


def test_a_server_that_hangs_is_tried_a_bounded_number_of_times(
    tmp_path, server, caplog, monkeypatch
):
    run = runs.trainer(tmp_path, runs.on(server), vllm_timeout=2, vllm_retries=1)
    before_completion(monkeypatch, server, lambda: server.call("POST", "/pause?mode=keep"))
    try:
        with pytest.raises(UserError, match="no answer to /v1/completions within 2 s"):
            run.train()
    finally:
        server.call("POST", "/resume")
    assert caplog.text.count("is left out") == 2


def test_vllms_nccl_sender_takes_our_weights_and_routes(server):
    """All of the NCCL path that runs with no GPU: what it would announce, send and call."""
    from vllm.distributed.weight_transfer import ModuleSource, VLLMWeightSyncClient
    from vllm.distributed.weight_transfer.nccl_engine import NCCLTrainerWeightTransferEngine

    policy, client = runs.model(), Client(server.url, 60)
    source = ModuleSource(nccl._Source(policy, torch.bfloat16))
    sent = dict(NCCLTrainerWeightTransferEngine._checked_iter(source, source.metadata()))
    assert sent.keys() == policy.state_dict().keys()
    assert isinstance(nccl._Routes(client), VLLMWeightSyncClient)
    assert client.own_address() == "127.0.0.1"
    assert client.get("/get_world_size") == {"world_size": 1}


def test_the_steps_around_an_nccl_transfer(tmp_path, server, monkeypatch):
    """Files stand in for the broadcast itself."""
    from vllm.distributed.weight_transfer import WeightTransferTrainerFactory

    groups, exports, read = [], weights.WeightExporter(str(tmp_path)), Server._read_settings

    failing = []

    def trainer_init(group, *, client, source):
        def send_weights():
            assert server.call("GET", "/is_paused").json()["is_paused"]
            if failing:
                raise RuntimeError(failing.pop())
            server.reload(str(exports.model(source)))

        groups.append((group.master_address, group.world_size, group.rank))
        return SimpleNamespace(send_weights=send_weights, shutdown=lambda: None)

    def open_pool(policy, _, config):
        return VLLMRollout(ServerPool(policy.model, config), policy, None)

    with pytest.raises(UserError, match="needs the trainer on a GPU"):
        runs.trainer(tmp_path / "a", runs.on(server), vllm_sync="nccl")
    monkeypatch.setattr(connect, "open_rollout", open_pool)
    with pytest.raises(UserError, match="start it with --nccl"):
        runs.trainer(tmp_path / "b", runs.on(server), vllm_sync="nccl").train()
    monkeypatch.setattr(WeightTransferTrainerFactory, "trainer_init", trainer_init)
    monkeypatch.setattr(Server, "_read_settings", lambda s: read(s) or setattr(s, "takes_nccl", 1))
    run = runs.trainer(tmp_path / "c", runs.on(server), vllm_sync="nccl")
    runs.train_and_judge(run, tmp_path / "c", lambda step: step == 2 and server.forget())
    assert groups == [("127.0.0.1", 2, 0)] * 2  # one at the start, and one after the restart

    failing.append("a peer has gone")
    with pytest.raises(UserError, match="a peer has gone"):
        runs.trainer(tmp_path / "d", runs.on(server), vllm_sync="nccl").train()
    assert not server.call("GET", "/is_paused").json()["is_paused"]


def test_the_run_outlives_one_server_and_takes_it_back(
    tmp_path, server, spare, monkeypatch, caplog
):
    def interfere(step):
        if step == 1:
            kill_with_requests_in_flight(monkeypatch, spare)
        if step == 3:
            assert f"{spare.url} is left out" in caplog.text
            spare.ready()

    run = runs.trainer(tmp_path, runs.on(server, spare), steps=5)
    runs.train_and_judge(run, tmp_path, interfere)
    assert spare.count("generation_tokens_total") > 0
    assert f"{spare.url} is back" in caplog.text


def test_the_command_saves_and_exits_when_its_only_server_dies(
    tmp_path, folder, server, spare, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    Path("data.jsonl").write_text("".join(json.dumps(row) + "\n" for row in runs.DATA))
    load = Server.load

    def loading(self, version, *args):
        load(self, version, *args)
        if version == 3 and self.client.url == spare.url:
            kill_with_requests_in_flight(monkeypatch, spare)

    monkeypatch.setattr(Server, "load", loading)
    command = f"train grpo --model {folder} --data data.jsonl --reward {tiny.__file__}:spread"
    command += " --out run --steps 5 --lr 1e-3 --max-new-tokens 8 --prompts-per-step 2"
    command += f" --rollout vllm-server --vllm-url {spare.url} --vllm-retries 1"
    assert main(command.split()) == 2
    assert f"{spare.url}: the connection broke during /v1/completions" in capsys.readouterr().err
    assert read_checkpoint("run")[0] == 2
    assert main(["eval", "run"]) == 0

    assert main(["resume", "run", "--vllm-url", server.url]) == 0
    assert [line["logprob_gap"] < 1e-4 for line in read_metrics("run")] == [True] * 5
    assert KEY not in json.dumps(read_config("run"))


def test_a_path_that_the_server_cannot_see_is_named(tmp_path, server, monkeypatch):
    monkeypatch.setattr(weights.WeightExporter, "model", lambda *_: tmp_path / "elsewhere")
    try:
        with pytest.raises(UserError, match=r"elsewhere, so it must see that path"):
            runs.trainer(tmp_path / "run", runs.on(server), vllm_timeout=20).train()
    finally:
        server.kill()  # that has ended its engine

"""A language model's rollouts and rewards in real Ray workers."""

import json
import os
import shutil
import signal
import threading
from contextlib import closing

import pytest
import torch

from rl_engine.cli import main
from rl_engine.distributed.ray import RayWorkers, WorkerConfig
from rl_engine.errors import UserError
from rl_engine.llm import GRPOConfig
from rl_engine.llm.rewards import TrainerState
from rl_engine.llm.rewards.overlap import Groups
from rl_engine.llm.rewards.scoring import Rewards, make_batch
from rl_engine.llm.rollout.packed import PackedRollout
from rl_engine.llm.rollout.sampling import SamplingParams, StopStrings
from rl_engine.llm.samples import Segment
from tests.llm import tiny

pytestmark = pytest.mark.usefixtures("ray_cluster")


def samples(out):
    return [json.loads(line) for line in (out / "samples.jsonl").read_text().splitlines()]


def own_logprobs(model, sample, temperature):
    ids = torch.tensor([sample.ids])
    with torch.no_grad():
        logs = (model(input_ids=ids).logits[0, :-1] / temperature).log_softmax(-1)
    return logs.gather(1, ids[0, 1:, None])[torch.tensor(sample.loss_mask[1:]), 0].tolist()


def test_collectors_keep_the_rollout_protocol_when_one_is_killed(monkeypatch):
    monkeypatch.setattr("rl_engine.distributed.ray.rollout_workers._CHUNK_BYTES", 10_000)
    # Its embeddings are tied, and the cast has rounded its rotary frequencies.
    policy, tokenizer = tiny.policy(tiny.model("qwen2").bfloat16()), tiny.tokenizer()
    prompts = [Segment([1, *range(5, 6 + 9 * i)]) for i in range(5)]
    stop = StopStrings(["e"], tokenizer.decode)
    shape = {"completions": 3, "max_new_tokens": 9, "stop_ids": frozenset({2})}
    drawn = SamplingParams(**shape, stop_strings=stop, temperature=0.5, top_p=0.75)
    greedy = SamplingParams(**shape, stop_strings=stop, temperature=0.0)

    def reply(turns):
        return [[7, 8] if len(s.segments) == 2 and s.ids[-1] % 2 else None for s in turns.values()]

    with RayWorkers(WorkerConfig(collectors=2)) as workers:
        rollout = workers.rollout(policy, tokenizer, GRPOConfig(max_new_tokens=9))
        for version in (0, 1):
            with torch.no_grad():
                for weight in policy.model.parameters():
                    weight.mul_(1.3)
            rollout.sync(version)
            got = rollout.generate(prompts, drawn, 5, reply)
            assert [s.segments[0] for s in got] == [p for p in prompts for _ in range(3)]
            assert {s.weight_version for s in got} == {version}
            assert {len(s.segments) for s in got} == {2, 4}
            for s in got:
                assert s.logprobs == pytest.approx(own_logprobs(policy.model, s, 0.5), abs=1e-4)
                assert "e" not in tokenizer.decode(s.leaf.ids[:-1])
        local = PackedRollout(policy, 64).generate(prompts, greedy, 0)
        remote = rollout.generate(prompts, greedy, 0)
        assert [(s.ids, s.finish_reason) for s in remote] == [
            (s.ids, s.finish_reason) for s in local
        ]

        worker = rollout._pool.workers[1]
        pid = workers._ray.get(worker._actor.__ray_call__.remote(lambda _: os.getpid()))
        os.kill(pid, signal.SIGKILL)
        again = rollout.generate(prompts, drawn, 5, reply)
        assert worker.restarts == 1
        assert [(s.ids, s.logprobs) for s in again] == [(s.ids, s.logprobs) for s in got]
    with pytest.raises(UserError, match="ended with its `with"):
        rollout.generate(prompts, drawn, 5)


@pytest.mark.parametrize("quantize", ["none", "nf4"])
def test_a_collector_holds_a_frozen_base_as_the_trainer_does(quantize, tmp_path):
    def held(model):
        return {name: (p.dtype, tuple(p.shape)) for name, p in model.named_parameters()}

    with RayWorkers(WorkerConfig(collectors=1)) as workers:
        settings = {"lora_rank": 2, "quantize": quantize, "lr": 0.03, "workers": workers}
        trainer = tiny.trainer(tmp_path, tiny.model("gpt2").bfloat16(), **settings)
        assert max(metrics["logprob_gap"] for metrics in trainer.steps()) < 1e-4
        (worker,) = trainer._collector._generator.rollout._pool.workers
        theirs = workers._ray.get(worker._actor.__ray_call__.remote(lambda own: held(own._model)))
    assert theirs == held(trainer.model)


def test_reward_workers_give_what_the_trainer_would(tmp_path):
    crash = tmp_path / "crash"

    def rank(prompts, completions, log_metric, log_extra, trainer_state):
        """Compares the completions of a prompt, so it needs whole groups."""
        if crash.exists() and prompts[0] == "p0":
            crash.unlink()
            os._exit(1)
        if trainer_state.global_step == 9:
            raise KeyError("no such judge")
        for text in completions:
            log_metric("length", len(text))
        log_extra("upper", [text.upper() for text in completions])
        pairs = list(zip(prompts, completions, strict=True))
        return [0.35 * sum(p == q and c > d for q, d in pairs) for p, c in pairs]

    def parts(completion_ids):
        return [{"per_token": ids, "odd": len(ids) % 2} for ids in completion_ids]

    rows = [{"prompt": f"p{i // 3}"} for i in range(9)]
    texts = ["b", "aa", "c", "z", "y", "xxx", "m", "o", "n"]
    given = rows, texts, [[4] * len(text) for text in texts]
    local, remote = (Rewards([rank, parts], [1.0, 0.5]) for _ in range(2))
    expected = local.score(*given, TrainerState(3))
    assert expected.by_function["rank"] == [0.35, 0, 0.7, 0.7, 0.35, 0, 0, 0.7, 0.35]

    with RayWorkers(WorkerConfig(reward_workers=2)) as workers:
        remote.caller = workers.rewards(remote, GRPOConfig())
        crash.touch()
        assert remote.score(*given, TrainerState(3), group_size=3) == expected
        assert not crash.exists()
        with pytest.raises(UserError, match=r"'rank'.*no such judge.*in reward worker"):
            remote.score(*given, TrainerState(9), group_size=3)
        assert remote.score(*given, TrainerState(3), group_size=3) == expected

        batch = make_batch(*given, TrainerState(3), group_size=3)
        groups = Groups(3, 3, lambda own: batch.part(slice(3 * own.start, 3 * own.stop)))
        with closing(remote.begin(groups)) as scoring:
            scoring.advance([2])
            assert not any(worker.busy for worker in scoring._pool.workers)
            scoring.advance([1])
            scoring._pool.wait()
            assert list(scoring._answers) == [1]  # while the first group still decodes
            assert remote.combine(scoring.finish(), batch.shapes) == expected

        lock = threading.Lock()
        with pytest.raises(UserError, match=r"a reward cannot be sent.*file\.py:function"):
            workers.rewards(Rewards(lambda completions: lock), GRPOConfig())


def test_the_command_trains_an_adapter_and_resumes_exactly(tmp_path):
    (tmp_path / "data.jsonl").write_text("\n".join(map(json.dumps, tiny.PROMPTS)))
    (tmp_path / "scores.py").write_text(
        "import os\n"
        "def spread(completion_ids, log_metric):\n"
        "    log_metric('pid', os.getpid())\n"
        "    return [sum(ids) % 11 / 7 for ids in completion_ids]\n"
    )
    flags = {
        **{"model": tiny.save(tmp_path / "model"), "data": tmp_path / "data.jsonl", "lr": 0.03},
        **{"reward": f"{tmp_path}/scores.py:spread", "prompts-per-step": 3, "group-size": 3},
        **{"max-new-tokens": 6, "lora-rank": 2, "collectors": 1, "reward-workers": 1},
    }
    words = ["train", "llm-ppo", *(str(x) for k, v in flags.items() for x in (f"--{k}", v))]
    whole, cut = tmp_path / "whole", tmp_path / "cut"
    assert main([*words, "--out", str(whole), "--steps", "3", "--checkpoint-every", "2"]) == 0
    lines = [json.loads(line) for line in (whole / "metrics.jsonl").read_text().splitlines()]
    assert max(line["logprob_gap"] for line in lines) < 1e-4
    assert os.getpid() not in {line["pid"] for line in lines}

    shutil.copytree(whole, cut)
    shutil.rmtree(max((cut / "checkpoints").iterdir()))
    assert main(["resume", str(cut), "--reward-workers", "0"]) == 0
    assert samples(cut) == samples(whole)
    last = json.loads((cut / "metrics.jsonl").read_text().splitlines()[-1])
    assert (last["step"], last["pid"]) == (3, os.getpid())


def test_what_cannot_work_is_refused(tmp_path, monkeypatch, capsys):
    with pytest.raises(UserError, match="inside `with RayWorkers"):
        tiny.trainer(tmp_path / "a", workers=RayWorkers(WorkerConfig(collectors=1)))
    with (
        RayWorkers(WorkerConfig(collectors=2, collector_gpus=600)) as workers,
        pytest.raises(UserError, match="need 1200 GPUs"),
    ):
        tiny.trainer(tmp_path / "a", workers=workers)

    words = [
        "train",
        "grpo",
        "--model",
        "m",
        "--data",
        "d",
        "--reward",
        "math",
        "--collectors",
        "2",
    ]
    assert main([*words, "--out", str(tmp_path / "b"), "--rollout", "vllm"]) == 2
    assert "collectors must be 0 with rollout vllm" in capsys.readouterr().err
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert main([*words, "--out", str(tmp_path / "b")]) == 2
    assert "0 under torchrun" in capsys.readouterr().err

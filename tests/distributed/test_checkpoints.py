"""A run goes on exactly on the same ranks, and from the same state on any others."""

import copy
import json
import pickle
import random
import shutil
from unittest import mock

import peft
import pytest
import torch
from safetensors import safe_open
from transformers import AutoModelForCausalLM

from rl_engine.runs import RunFolder, read_checkpoint, read_config, read_metrics, serialization
from tests.distributed import runs
from tests.distributed.launching import rank
from tests.llm import methods, outside, tiny


def noisy(completion_ids):
    return [x + random.random() for x in tiny.spread(completion_ids)]


SETTINGS = {"prompts_per_step": 3, "rewards": [noisy]}
REFERENCE = {"kl_coef": 0.3, "ref_sync_every": 2, "ref_sync_mix": 0.5}
CASES = {
    "tied": ("grpo", SETTINGS | REFERENCE | {"family": "qwen2"}),
    "lora": ("grpo", SETTINGS | REFERENCE | {"lora_rank": 1}),
    # It stops between the two updates of a rollout.
    "ppo": ("ppo", SETTINGS | {"critic": "copy", "kl_target": 0.5}),
    "dpo": ("dpo", {"prompts_per_step": 3}),
    "own": (outside.Squared, {"prompts_per_step": 3}),
}


def without_pickle(*args, **options):
    """torch's collectives on objects, and its checkpoints' metadata, all go through these."""
    refuse = mock.Mock(side_effect=AssertionError("a pickle was read"))
    with (
        mock.patch.multiple(pickle, load=refuse, loads=refuse),
        mock.patch("torch.load", refuse),
        mock.patch("torch.distributed.distributed_c10d._unpickler", refuse),
        mock.patch.object(
            serialization, "SHARD_BYTES", 20_000
        ),  # so that each rank has several files
    ):
        return runs.record(*args, **options)


def first_rank(request, size, function, *args, **options):
    if size == 1:
        return function(*args, **options)
    ranks = request.getfixturevalue({2: "two", 3: "three"}[size])
    return ranks.run(function, *args, **options)[0]


@pytest.fixture(scope="module")
def _begun():
    return {}


@pytest.fixture
def begin(_begun, request, tmp_path, tmp_path_factory):
    """Puts a whole run in `tmp_path/a` and its first step in `b`, and returns their records."""

    def begin(case, size, parallel):
        if (key := (case, size, parallel)) not in _begun:
            (method, options), folder = CASES[case], tmp_path_factory.mktemp("begun")
            options = options | {"parallel": parallel}
            whole = first_rank(request, size, runs.record, method, folder / "a", steps=3, **options)
            first = first_rank(
                request, size, without_pickle, method, folder / "b", steps=1, **options
            )
            _begun[key] = folder, (whole, first)
        folder, records = _begun[key]
        shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
        return copy.deepcopy(records)

    return begin


@pytest.mark.parametrize("case", CASES)
def test_a_resumed_run_equals_the_whole_one(case, parallel, begin, two, tmp_path):
    method, options = CASES[case]
    options = options | {"parallel": parallel}
    whole, _ = begin(case, 2, parallel)
    resumed, _ = two.run(without_pickle, method, tmp_path / "b", steps=3, resume=True, **options)
    torch.testing.assert_close(resumed.weights, whole.weights, rtol=0, atol=0)
    assert runs.untimed(read_metrics(tmp_path / "b")) == runs.untimed(read_metrics(tmp_path / "a"))


@pytest.mark.parametrize(
    ("case", "before", "after"),
    [
        *[(case, (2, "fsdp"), (1, "fsdp")) for case in CASES],
        ("tied", (2, "data"), (1, "data")),
        ("ppo", (1, "data"), (2, "fsdp")),
        ("lora", (1, "data"), (2, "fsdp")),
        ("tied", (2, "fsdp"), (3, "fsdp")),
        ("lora", (3, "fsdp"), (2, "fsdp")),
        ("ppo", (3, "fsdp"), (2, "data")),
    ],
    ids=str,
)
def test_a_checkpoint_resumes_on_other_ranks(case, before, after, begin, request, tmp_path, caplog):
    method, options = CASES[case]
    whole, first = begin(case, *before)
    rest = {"steps": 3, "resume": True, "replay": whole.experiences[len(first.experiences) :]}
    resumed = first_rank(
        request, after[0], runs.record, method, tmp_path / "b", parallel=after[1], **rest, **options
    )

    torch.testing.assert_close(resumed.weights, whole.weights, rtol=0, atol=2e-5)
    for name in ("step", "loss", "grad_norm"):
        ours, theirs = ([x[name] for x in read_metrics(tmp_path / run)] for run in "ba")
        assert ours == pytest.approx(theirs, rel=2e-3, abs=2e-5)
    assert read_config(tmp_path / "b")["world_size"] == after[0]
    if after[0] == 1:
        assert "the number of ranks was 2 and is now 1" in caplog.text


def test_each_rank_writes_its_own_rows_once(two, tmp_path):
    first, _ = two.run(runs.record, "sft", tmp_path, steps=1, family="qwen2", parallel="fsdp")
    (folder,) = (tmp_path / "checkpoints").iterdir()
    manifest = json.loads((folder / "manifest.json").read_text())
    assert manifest["format_version"] == 1
    assert {*manifest["files"], "manifest.json"} == {file.name for file in folder.iterdir()}
    assert {file.suffix for file in folder.iterdir()} == {".json", ".safetensors"}

    rows = []
    for file in sorted(folder.glob("shard-*")):
        with safe_open(file, "pt") as tensors:
            assert "state/model/lm_head.weight" not in tensors.keys()  # noqa: SIM118
            rows.append(tensors.get_tensor("state/model/model.embed_tokens.weight"))
    embedding = first.weights["model.embed_tokens.weight"]
    torch.testing.assert_close(rows, embedding.chunk(2), rtol=0, atol=0)
    step, state = read_checkpoint(tmp_path, only="model")
    assert (step, list(state)) == (1, ["model"])
    assert torch.equal(state["model"]["lm_head.weight"], embedding)


def saved_by_hand(out):
    model = runs.trainer("sft", out / "run", parallel="fsdp").model
    with RunFolder.create(out / str(rank()), {}) as folder:
        folder.save_checkpoint(1, model.state_dict())


def test_one_process_cannot_save_shards_as_if_they_were_whole(two, tmp_path):
    assert all("which is sharded" in str(error) for error in two.outcomes(saved_by_hand, tmp_path))


def test_a_damaged_shard_sends_every_rank_to_the_checkpoint_before(two, tmp_path):
    options = {"steps": 2, "checkpoint_every": 1, "parallel": "fsdp"}
    whole, _ = two.run(runs.record, "sft", tmp_path, **options)
    (file,) = tmp_path.glob("checkpoints/step-*2/shard-00002*")
    file.write_bytes(file.read_bytes()[:-4] + b"\0\0\0\1")
    for resumed in two.run(runs.record, "sft", tmp_path, resume=True, **options):
        assert [line["step"] for line in resumed.metrics] == [2]
        torch.testing.assert_close(resumed.weights, whole.weights, rtol=0, atol=0)


@pytest.mark.parametrize("lora_rank", [None, 2])
def test_the_model_folder_is_a_plain_one(lora_rank, parallel, two, tmp_path):
    options = {"family": "qwen2", "lora_rank": lora_rank, "parallel": parallel}
    first, _ = two.run(runs.record, "sft", tmp_path, **options)
    if lora_rank:
        model = peft.PeftModel.from_pretrained(
            methods.model("qwen2"), tmp_path / "model", is_trainable=True
        )
    else:
        model = AutoModelForCausalLM.from_pretrained(tmp_path / "model")
        assert model.config.architectures == ["Qwen2ForCausalLM"]
        assert model.lm_head.weight is model.model.embed_tokens.weight
    torch.testing.assert_close(runs.weights(model), first.weights, rtol=0, atol=0)

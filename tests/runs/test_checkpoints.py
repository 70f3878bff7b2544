import itertools
import json
import math
import os
import shutil

import numpy as np
import pytest
import torch

from rl_engine.errors import UserError
from rl_engine.runs import RunFolder, checkpoints, read_checkpoint, serialization


def save_steps(run, *steps, keep=None):
    return [run.save_checkpoint(s, {"w": torch.full((300,), float(s))}, keep) for s in steps]


def round_trip(run, state):
    run.save_checkpoint(1, state)
    return run.load_checkpoint()[1]


def test_no_checkpoint_yet(run):
    assert run.load_checkpoint() is None
    assert read_checkpoint(run.path) is None


def test_plain_values_keep_their_types(run):
    state = {1: (2, [3.0, None]), "1": True, (4, "a"): -math.inf, "tensor": {"dict": "\ud800"}}
    state |= {"big": 2**100, "empty": [{}, (), []], "tenth": 0.1}
    assert repr(round_trip(run, state)) == repr(state)


@pytest.mark.parametrize("shard_bytes", [1 << 30, 40])
def test_tensors_of_any_layout(run, monkeypatch, shard_bytes):
    monkeypatch.setattr(serialization, "SHARD_BYTES", shard_bytes)
    w = torch.randn(5, 3, requires_grad=True)
    tensors = [w, w, w.T, w[1:3], w[2:], w[:, 1], w[:0], w[0, 0], w[0].expand(4, 3), w > 0]
    tensors += [w.bfloat16(), w.half(), w.detach().view(torch.int32), torch.empty(0, 2)]
    state = {1: tensors, "1": [t + 1 for t in tensors[:3]], "\ud800": w * 2}
    loaded = round_trip(run, state)
    torch.testing.assert_close(list(loaded.values()), list(state.values()), rtol=0, atol=0)
    assert loaded[1][0] is loaded[1][1]


def test_slices_of_one_buffer_are_saved_without_copies():
    flat = torch.randn(10)
    staged = serialization.staged({"a": flat[:4], "b": flat[4:]})
    assert [t.data_ptr() for t in staged.values()] == [flat.data_ptr(), flat[4:].data_ptr()]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_gpu_tensors_come_back_on_the_cpu(run):
    w = torch.randn(5, 3, device="cuda")
    torch.testing.assert_close(round_trip(run, [w, w.T]), [w.cpu(), w.T.cpu()], rtol=0, atol=0)


def test_arrays(run):
    grid = np.arange(6, dtype=np.uint32).reshape(2, 3)
    arrays = [grid, grid.T, grid > 2, np.array(0.5), np.zeros((0, 2)), np.broadcast_to(1.5, (2,))]
    for loaded, array in zip(round_trip(run, arrays), arrays, strict=True):
        np.testing.assert_array_equal(loaded, array, strict=True)


def test_an_optimiser_goes_on_bit_for_bit(run):
    def step(weight, optimizer):
        weight.grad = weight.detach().sin()
        optimizer.step()

    weight = torch.nn.Parameter(torch.randn(7, 3))
    optimizer = torch.optim.AdamW([weight], lr=0.35, betas=(0.8, 0.9))
    step(weight, optimizer)
    state = round_trip(run, {"weight": weight, "optimizer": optimizer.state_dict()})
    twin = torch.nn.Parameter(state["weight"])
    twin_optimizer = torch.optim.AdamW([twin])
    twin_optimizer.load_state_dict(state["optimizer"])
    step(weight, optimizer)
    step(twin, twin_optimizer)
    assert torch.equal(twin, weight)


def test_an_object_is_refused_rather_than_pickled(run):
    with pytest.raises(TypeError, match="state/a/0, which is a object"):
        run.save_checkpoint(1, {"a": [object()]})
    assert os.listdir(run.path / "checkpoints") == []


def test_whoever_can_read_the_manifest_can_read_the_tensors(run):
    (folder,) = save_steps(run, 1)
    assert len({file.stat().st_mode for file in folder.iterdir()}) == 1


def test_the_newest_few_are_kept(run):
    save_steps(run, 9, 10, 99_999_999, 100_000_000, 100_000_000, keep=2)
    assert set(os.listdir(run.path / "checkpoints")) == {"step-99999999", "step-100000000"}
    assert run.load_checkpoint()[0] == 100_000_000


def flip_a_bit(file):
    data = file.read_bytes()
    file.write_bytes(data[:-5] + bytes([data[-5] ^ 1]) + data[-4:])


@pytest.mark.parametrize("name", ["manifest.json", "state.json", "tensors-00000.safetensors"])
@pytest.mark.parametrize("damage", [os.unlink, lambda file: os.truncate(file, 9), flip_a_bit])
def test_a_damaged_checkpoint_is_reported_and_the_older_one_used(run, name, damage):
    _, newest = save_steps(run, 1, 4)
    damage(newest / name)
    with pytest.warns(UserWarning, match="step-00000004 is damaged.*using step 1"):
        assert read_checkpoint(run.path)[0] == 1
    assert newest.exists()
    with pytest.warns(UserWarning, match="is damaged"):
        step, state = run.load_checkpoint()
    assert (step, state["w"][0]) == (1, 1.0)
    save_steps(run, 2, keep=1)
    assert run.load_checkpoint()[0] == 2


def test_a_run_with_only_damaged_checkpoints_does_not_start_over_silently(run):
    (only,) = save_steps(run, 3)
    (only / "state.json").unlink()
    with pytest.raises(UserError, match=r"state\.json is missing.*no other"):
        run.load_checkpoint()


def test_a_newer_format_is_refused_rather_than_skipped(run):
    _, newest = save_steps(run, 1, 2)
    (newest / "manifest.json").write_text(json.dumps({"format_version": 2}))
    with pytest.raises(UserError, match="format_version 2"):
        run.load_checkpoint()


def test_a_full_disk_leaves_the_last_checkpoint(run, file_size_limit):
    save_steps(run, 1)
    with file_size_limit(500), pytest.raises(UserError, match=r"cannot write .*step-00000002"):
        save_steps(run, 2, keep=1)
    assert os.listdir(run.path / "checkpoints") == ["step-00000001"]
    assert run.load_checkpoint()[0] == 1


def test_a_reader_follows_a_run_that_prunes_under_it(run, monkeypatch):
    save_steps(run, 1)
    verify = checkpoints._verify

    def verify_then_lose(folder, step):
        verify(folder, step)
        if step == 1:
            save_steps(run, 2, keep=1)

    monkeypatch.setattr(checkpoints, "_verify", verify_then_lose)
    assert read_checkpoint(run.path)[0] == 2


@pytest.mark.parametrize("step", [1, 2])
def test_a_kill_before_any_file_operation_leaves_a_whole_run(run, tmp_path, monkeypatch, step):
    """What a kill would leave is the folder as it stands before each call that changes it."""
    save_steps(run, 1)
    with run.publish("model") as folder:
        (folder / "weights").write_text("old")
    counter, snapshots = itertools.count(), []

    def after_a_snapshot(operation):
        def call(*args, **kwargs):
            snapshots.append(shutil.copytree(run.path, tmp_path / str(next(counter))))
            return operation(*args, **kwargs)

        return call

    with monkeypatch.context() as patch:
        for name in ("rename", "unlink", "rmdir", "fsync"):
            patch.setattr(os, name, after_a_snapshot(getattr(os, name)))
        save_steps(run, step, keep=1)
        with run.publish("model") as folder:
            (folder / "weights").write_text("new")
    assert len(snapshots) > 15
    for snapshot in snapshots:
        with RunFolder.open(snapshot) as resumed:
            found, state = resumed.load_checkpoint()
        assert state["w"].eq(found).all()
        assert (snapshot / "model" / "weights").read_text() in ("old", "new")
        assert [path.name for path in snapshot.rglob(".*")] == [".lock"]


def test_logs_and_files_reach_the_disk_before_the_checkpoint_has_its_name(run, monkeypatch):
    run.log({"step": 1})
    run.log_samples([{"step": 1}])
    synced = set()

    def record(descriptor):
        if not (run.path / "checkpoints" / "step-00000001").exists():
            synced.add(os.fstat(descriptor).st_ino)

    monkeypatch.setattr(os, "fsync", record)
    (folder,) = save_steps(run, 1)
    assert {path.stat().st_ino for path in [*run.path.glob("*.jsonl"), *folder.iterdir()]} <= synced

"""Where slots lie, and whether they fit."""

import types
from pathlib import Path

import pytest
import torch

from rl_engine.errors import UserError
from rl_engine.replay import Replay, ReplayConfig, Storage
from rl_engine.replay import storage as storage_module
from tests.replay.episodes import assert_same, steps


@pytest.mark.parametrize("on", ["memory", "device", "disk"])
def test_slots_give_back_what_was_written(on, tmp_path):
    values = {
        "image": torch.randint(256, (2, 64, 64), dtype=torch.uint8),
        "more": {"flag": torch.tensor([True, False]), "half": torch.randn(2, 3).bfloat16()},
    }
    example = {"image": values["image"][0], "more": {k: x[0] for k, x in values["more"].items()}}
    storage = Storage(example, 600, on=on, folder=tmp_path / "new")
    storage.write([599, 3], values)
    assert_same(storage.read([599, 3]), values)
    assert storage.read([[0, 598]])["image"].equal(torch.zeros(1, 2, 64, 64, dtype=torch.uint8))
    assert storage.nbytes == 600 * (4096 + 1 + 6)
    for slots, given, message in (
        ([600, 0], values, "from 0 to 599, got 600"),
        ([0], values, r"values.image must be torch.uint8 \[1, 64, 64\]"),
        ([0, 1], {"image": values["image"]}, "the storage holds"),
    ):
        with pytest.raises(UserError, match=message):
            storage.write(slots, given)


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="needs Linux")
def test_a_buffer_on_disk_is_mapped_from_its_folder_and_leaves_nothing_there(tmp_path):
    replay = Replay(ReplayConfig(buffer_size=100, buffer_on="disk"), gamma=0.5, folder=tmp_path)
    replay.add(steps([0, 1], [1]))
    assert str(tmp_path) in Path("/proc/self/maps").read_text()
    assert not list(tmp_path.iterdir())


def atari():
    stacks = torch.zeros(1, 1, 4, 84, 84, dtype=torch.uint8)
    return steps([0, 1], [0]) | {"observations": stacks, "next_observations": stacks}


@pytest.mark.parametrize(("history", "size"), [(1, "28.2 GB"), (4, "7.1 GB")])
def test_a_buffer_that_will_not_fit_gives_its_size(history, size, monkeypatch):
    monkeypatch.setattr(storage_module, "free_memory", lambda: 5e9)
    replay = Replay(ReplayConfig(), gamma=0.5, history=history)
    message = f"1,000,000 transitions needs {size} of memory, and 5.0 GB is free.*'disk'"
    for call in (replay.check_fits, replay.add):
        with pytest.raises(UserError, match=message):
            call(atari())
    Replay(ReplayConfig(buffer_size=100_000), gamma=0.5, history=history).check_fits(atari())


@pytest.mark.parametrize("on", ["memory", "disk"])
def test_no_machine_has_room_for_this(on, tmp_path):
    config = ReplayConfig(buffer_size=10**12, buffer_on=on)
    with pytest.raises(UserError, match=rf"needs 28,2\d\d.0 TB of {on}"):
        Replay(config, gamma=0.5, folder=tmp_path / "run").check_fits(atari())
    assert not (tmp_path / "run").exists()


def test_a_gpu_counts_what_torch_has_cached(monkeypatch):
    cuda = types.SimpleNamespace(
        mem_get_info=lambda _: (4e9, 80e9),
        memory_reserved=lambda _: 3e9,
        memory_allocated=lambda _: 1e9,
    )
    monkeypatch.setattr(torch, "cuda", cuda)
    replay = Replay(ReplayConfig(buffer_on="device"), gamma=0.5, device="cuda:1", history=4)
    with pytest.raises(UserError, match=r"7\.1 GB of memory on cuda:1, and 6\.0 GB is free"):
        replay.check_fits(atari())


@pytest.mark.parametrize(
    ("files", "free"),
    [
        ({"proc/self/cgroup": "0::/job", "sys/fs/cgroup/job/memory.max": "max"}, 1_024_000),
        (
            {
                "proc/self/cgroup": "0::/job/task",
                "sys/fs/cgroup/job/memory.max": "5000\n",
                "sys/fs/cgroup/job/memory.stat": "anon 2000\nfile 2500\n",
            },
            3000,
        ),
        (
            {
                "proc/self/cgroup": "5:cpu:/other\n4:memory:/hidden/by/the/container",
                "sys/fs/cgroup/memory/memory.limit_in_bytes": "5000\n",
                "sys/fs/cgroup/memory/memory.stat": "total_rss 1000\n",
            },
            4000,
        ),
    ],
)
def test_free_memory_heeds_a_containers_limit(files, free, tmp_path, monkeypatch):
    for name, text in (files | {"proc/meminfo": "MemAvailable:   1000 kB\n"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(storage_module, "_SYSTEM", tmp_path)
    assert storage_module.free_memory() == free


def test_a_folder_that_is_a_file_is_named(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(UserError, match=r"cannot keep 40 bytes of replay in .*file"):
        Storage(torch.zeros(()), 10, on="disk", folder=tmp_path / "file")

"""The first-use check on a simulated GPU, whose "native" kernels are the CPU's."""

import json

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils.checkpoint import checkpoint

from rl_engine import backends, verify
from rl_engine.backends import selection, self_check, verdicts
from rl_engine.ops.tree_attention import native
from rl_engine.ops.trials import run as run_trial

GPU, CPU = torch.device("cuda", 0), torch.device("cpu")

pytestmark = pytest.mark.filterwarnings("error:rl_engine")


@pytest.fixture
def trials(machine, monkeypatch):
    """The back ends of the trials that have run."""
    machine()
    seen = []

    def on_the_cpu(op, backend, _device, dtype):
        seen.append(backend)
        return run_trial(op, backend, CPU, dtype)

    monkeypatch.setattr(self_check, "trials", dict.fromkeys(self_check.trials, on_the_cpu))
    return seen


def select(op="attention", dtype=torch.float32):
    return selection.select(op, ("native", "torch"), GPU, dtype)


def plant(monkeypatch, function, fault):
    """Applies `fault` to the last argument of an attention kernel, after it has run."""
    original = getattr(native, function)
    monkeypatch.setattr(native, function, lambda *args: (original(*args), fault(args[-1])))


def raising(error):
    def fault(*_):
        raise error

    return fault


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("op", sorted({case.op for case in verify.kernel_cases("cuda")}))
def test_a_sound_kernel_is_checked_once(trials, op, dtype):
    assert select(op, dtype) == select(op, dtype) == "native"
    assert trials == ["torch", "native"]
    assert list(verdicts.read(GPU).values()) == [""]


@pytest.mark.parametrize(
    ("function", "fault", "symptom"),
    [
        ("backward", lambda gradients: gradients.k.mul_(1.01), "k.grad is"),
        ("backward", lambda gradients: gradients.v[-1, -1, -1].fill_(torch.nan), "v.grad is nan"),
        ("forward", raising(RuntimeError("no kernel image")), "no kernel image"),
    ],
)
def test_a_faulty_one_is_reported_once_and_passed_over(
    trials, machine, monkeypatch, function, fault, symptom
):
    plant(monkeypatch, function, fault)
    for _ in range(2):  # The second process reads the verdict from the disk.
        machine()
        with pytest.warns(RuntimeWarning, match=f"native kernel for attention.*{symptom}"):
            assert select() == "torch"
        assert select() == "torch"
        with backends.use("native"), pytest.raises(backends.BackendError, match=symptom):
            select()
        with selection.unchecked():
            assert select() == "native"
    assert trials == ["torch", "native"]


def test_a_verdict_holds_for_one_kind_of_gpu_and_one_build(trials, machine, monkeypatch):
    select()
    machine()
    select()
    assert len(trials) == 2
    machine(name="A100", capability=(8, 0))
    select()
    assert len(trials) == 4
    machine()
    monkeypatch.setattr(torch, "__version__", "2.99")
    monkeypatch.setattr(verdicts, "_build", verdicts._build.__wrapped__)
    select()
    assert len(trials) == 6


@pytest.mark.parametrize(
    "damage", [b"{", b"[1]", b"\xff\xfe\xfd", b'{"attention native float32": 1}']
)
def test_a_damaged_cache_is_replaced(trials, damage):
    file = verdicts.path(GPU)
    file.parent.mkdir()
    file.write_bytes(damage)
    assert select() == "native"
    assert json.loads(file.read_text()) == {"attention native float32": ""}


def test_a_cache_that_cannot_be_written_is_harmless(trials):
    verdicts.path(GPU).parent.write_text("a file in the folder's place")
    assert select() == select() == "native"
    assert len(trials) == 2


def test_running_out_of_memory_is_no_verdict(trials, monkeypatch):
    with monkeypatch.context() as patch:
        plant(patch, "forward", raising(torch.OutOfMemoryError("full")))
        assert select() == "torch"
    assert verdicts.read(GPU) == {}
    assert select() == "native"
    assert verdicts.read(GPU) == {"attention native float32": ""}


def test_a_kernel_that_cannot_be_checked_is_passed_over_with_no_verdict(trials):
    self_check.trials["attention"] = raising(RuntimeError("the device is lost"))
    with pytest.warns(RuntimeWarning, match="could not check.*is lost") as caught:
        assert {select() for _ in range(9)} == {"torch"}
    assert len(caught) == 1
    assert verdicts.read(GPU) == {}


def test_it_waits_out_capture_and_tracing(trials, monkeypatch):
    for state in ("is_current_stream_capturing", "get_sync_debug_mode"):
        with monkeypatch.context() as patch:
            patch.setattr(torch.cuda, state, lambda: 1)
            select()
    with FakeTensorMode():
        select()
    torch.compiler.reset()
    traced = torch.compile(lambda x: x + len(select()), fullgraph=True, backend="eager")
    assert traced(torch.zeros(())) == len("native")
    assert trials == []
    select()
    assert trials == ["torch", "native"]


def test_it_leaves_the_callers_state_alone(trials):
    state = torch.get_rng_state()
    with torch.inference_mode(), torch.autocast("cpu"), backends.record() as used:
        assert select("sample") == select("linear_policy_loss") == "native"
        assert torch.is_inference_mode_enabled()
        assert torch.is_autocast_enabled("cpu")
    assert used == {"sample": {"native"}, "linear_policy_loss": {"native"}}
    assert torch.equal(torch.get_rng_state(), state)
    assert len(trials) == 4


def test_a_checkpointed_block_saves_nothing_of_it(trials):
    x = torch.tensor(3.0, requires_grad=True)
    checkpoint(lambda x: x * len(select()) * x, x, use_reentrant=False).backward()
    assert (x.grad, len(trials)) == (2 * 3 * len("native"), 2)

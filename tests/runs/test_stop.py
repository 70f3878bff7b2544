import multiprocessing
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from rl_engine.runs import StopRequest


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_becomes_a_request(number, capsys):
    before = signal.getsignal(number)
    with StopRequest() as stop:
        assert not stop.requested
        signal.raise_signal(number)
        signal.raise_signal(signal.SIGTERM)  # schedulers repeat it
    assert (stop.requested, stop.signal) == (True, number)
    assert signal.getsignal(number) == before
    assert capsys.readouterr().err.count("finishing this step") == 1


def test_a_second_ctrl_c_interrupts():
    with StopRequest():
        signal.raise_signal(signal.SIGINT)
        with pytest.raises(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)


def test_off_the_main_thread():
    def use():
        with StopRequest() as stop:
            return stop.requested

    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(use).result() is False


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_worker_can_still_be_terminated():
    context = multiprocessing.get_context("fork")
    started = context.Event()

    def work():
        started.set()
        for _ in range(500):
            time.sleep(0.01)

    with StopRequest() as stop:
        worker = context.Process(target=work)
        worker.start()
        started.wait()
        worker.terminate()
        worker.join()
    assert (worker.exitcode, stop.requested) == (-signal.SIGTERM, False)

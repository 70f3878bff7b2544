"""Torch's threads stop spinning while they have to wait for cores, and only then."""

import os
import subprocess
import threading
import time
from pathlib import Path

import pytest
import torch

from rl_engine.runs import threads

pytestmark = pytest.mark.skipif(
    "libgomp" not in Path("/proc/self/maps").read_text(), reason="needs GNU OpenMP"
)


@pytest.fixture
def waiting(monkeypatch):
    """Two threads, the default policy, and a number of waiting threads that the test sets."""
    count = [0]
    monkeypatch.delenv("OMP_WAIT_POLICY", raising=False)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    monkeypatch.setattr(threads, "_waiting_threads", lambda ended: ended.wait(0.001) or count[0])
    return count


def tasks():
    return set(os.listdir("/proc/self/task"))


def wait_until(condition, pause=0.002):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(pause)


def test_a_team_larger_than_the_machine_sleeps_while_there_is_competition(waiting):
    before, cores = tasks(), len(os.sched_getaffinity(0))
    with threads.sharing_cores():
        assert len(tasks() - before) == 1
        for _ in range(2):
            waiting[0] = 0.8
            wait_until(lambda: len(tasks() - before) == 1 + cores + 1)
            waiting[0] = 0.02
            wait_until(lambda: len(tasks() - before) == 1)
        waiting[0] = 0.8
        wait_until(lambda: len(tasks() - before) > 1)
    wait_until(lambda: not tasks() - before)


def test_a_policy_that_the_user_chose_is_left_alone(waiting, monkeypatch):
    monkeypatch.setenv("OMP_WAIT_POLICY", "active")
    before = set(threading.enumerate())
    with threads.sharing_cores():
        assert set(threading.enumerate()) <= before


def test_waiting_for_a_core_is_noticed():
    cores = os.sched_getaffinity(0)
    before = sum(threads._seconds_waited().values())
    os.sched_setaffinity(0, {min(cores)})
    try:
        with subprocess.Popen(["sh", "-c", "while :; do :; done"]) as rival:
            try:
                wait_until(lambda: sum(threads._seconds_waited().values()) > before + 0.05, pause=0)
            finally:
                rival.kill()
    finally:
        os.sched_setaffinity(0, cores)

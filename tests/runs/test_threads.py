"""Torch's threads stop spinning while the process is being preempted, and only then."""

import os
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
def preemptions(monkeypatch):
    """Two threads, the default policy, and a rate of preemptions that the test sets."""
    rate = [0]
    monkeypatch.delenv("OMP_WAIT_POLICY", raising=False)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    monkeypatch.setattr(threads, "_preemption_rate", lambda ended: ended.wait(0.001) or rate[0])
    return rate


def tasks():
    return set(os.listdir("/proc/self/task"))


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


def test_a_team_larger_than_the_machine_sleeps_while_there_is_competition(preemptions):
    before, cores = tasks(), len(os.sched_getaffinity(0))
    with threads.sharing_cores():
        assert len(tasks() - before) == 1
        for _ in range(2):
            preemptions[0] = 200
            wait_until(lambda: len(tasks() - before) == 1 + cores + 1)
            preemptions[0] = 10
            wait_until(lambda: len(tasks() - before) == 1)
        preemptions[0] = 200
        wait_until(lambda: len(tasks() - before) > 1)
    wait_until(lambda: not tasks() - before)


def test_a_policy_that_the_user_chose_is_left_alone(preemptions, monkeypatch):
    monkeypatch.setenv("OMP_WAIT_POLICY", "active")
    before = set(threading.enumerate())
    with threads.sharing_cores():
        assert set(threading.enumerate()) <= before

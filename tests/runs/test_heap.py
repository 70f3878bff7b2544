import resource

import torch

from rl_engine.runs.heap import reusing_memory


def faults_of_a_large_tensor():
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    torch.ones(16 << 20)
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before


def test_freed_memory_is_reused_inside_the_block_and_given_back_after():
    with reusing_memory():
        inside = min(faults_of_a_large_tensor() for _ in range(12))
    assert inside < 16 < faults_of_a_large_tensor()

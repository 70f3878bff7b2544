"""Two ranks, started as torchrun starts them."""

import pytest

from rl_engine.errors import UserError
from rl_engine.runs import read_metrics
from tests.distributed.launching import Ranks
from tests.vllm import runs


@pytest.fixture(scope="module")
def ranks():
    ranks = Ranks(2)
    yield ranks
    ranks.close()


@pytest.mark.parametrize(
    "options",
    [
        {"parallel": "data", "lora_rank": 4},
        {"parallel": "fsdp", "top_p": 0.9},
        {"parallel": "fsdp", "lora_rank": 4, "max_staleness": 1, "correction": "token_mask"},
    ],
    ids=["data-lora", "fsdp", "fsdp-lora-asynchronous"],
)
def test_two_ranks_train_as_one_process_does(tmp_path, server, ranks, options):
    alone, shared = tmp_path / "alone", tmp_path / "shared"
    runs.train(alone, runs.on(server), **options)
    ranks.run(runs.train, shared, runs.on(server), **options)
    for ours, theirs in zip(read_metrics(alone), read_metrics(shared), strict=True):
        assert theirs["logprob_gap"] < 1e-4
        assert theirs["reward"] == pytest.approx(ours["reward"])
        assert theirs["grad_norm"] == pytest.approx(ours["grad_norm"], rel=1e-2)


def test_vllm_in_each_ranks_process_is_refused(tmp_path, ranks):
    for outcome in ranks.outcomes(runs.train, tmp_path, {"rollout": "vllm"}):
        assert isinstance(outcome, UserError)
        assert "use --rollout vllm-server" in str(outcome)

"""The guide to writing an objective runs as printed, and its KTO is the one that others compute."""

import json
import runpy

import numpy as np
import pytest
import torch

from rl_engine.runs import read_metrics
from tests.docs import pages
from tests.llm import methods, naive, tiny

SETTINGS = {"beta": 0.3, "desirable_weight": 1.5, "undesirable_weight": 0.7}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("guide")
    with pytest.MonkeyPatch.context() as monkeypatch:
        pages.follow("guides/custom-objective.md", folder, monkeypatch)
    return folder


def third_step(folder, out, order=range(4), **layout):
    """Return the rows, and the model, metrics and gradients of a step at which the KL is not 0."""
    rows = list(map(json.loads, (folder / "labelled.jsonl").read_text().splitlines()))
    kto = runpy.run_path(str(folder / "kto.py"))["KTO"]
    options = {"steps": 3, "prompts_per_step": 4, "shuffle": False, **SETTINGS, **layout}
    rows[1]["label"] = True  # Mostly desirable rows raise the likelihood of all these completions.
    metrics, seen, _ = methods.run(kto, out, None, [rows[i] for i in order], **options)
    assert metrics[2]["kl"] > 0.1
    return rows, seen[2].model(methods.model()), metrics[2], seen[2].gradients


def test_the_guide_trains_resumes_and_exports(folder):
    assert [line["step"] for line in read_metrics(folder / "runs/kto")] == [1, 2, 3, 4]
    assert (folder / "kto-model/model.safetensors").exists()
    assert len((folder / "kto.py").read_text().splitlines()) <= 60


@pytest.mark.parametrize("layout", [{}, {"micro_batch_tokens": 1}, {"packing": False}], ids=str)
def test_its_kto_is_the_loss_written_out(layout, folder, tmp_path):
    rows, model, metrics, gradients = third_step(folder, tmp_path, **layout)
    start, encode = methods.model(), tiny.tokenizer().encode

    def log_ratio(prompt, completion):
        ids = encode(prompt["prompt"]), [*encode(completion["completion"]), tiny.EOS]
        return (naive.logprobs(model, *ids)[0] - naive.logprobs(start, *ids)[0]).sum()

    kl = max(sum(log_ratio(row, rows[i - 1]).item() for i, row in enumerate(rows)) / 4, 0)
    loss = 0
    for row in rows:
        weight, sign = (1.5, 1) if row["label"] else (0.7, -1)
        loss += weight * (1 - torch.sigmoid(0.3 * sign * (log_ratio(row, row) - kl))) / 4
    loss.backward()
    assert (metrics["loss"], metrics["kl"]) == pytest.approx((loss.item(), kl), rel=1e-4)
    naive.assert_same_gradients(gradients, naive.gradients(model))


@pytest.mark.slow
def test_its_kto_is_trls(folder, tmp_path):
    pytest.importorskip("trl")
    from tests.llm.test_against_trl import theirs

    order = np.random.default_rng(42).permutation(4)  # TRL shuffles the rows before it pairs them.
    rows, model, metrics, gradients = third_step(folder, tmp_path, order, micro_batch_tokens=30)
    arguments = {"ref_model": methods.model()}
    trainer = theirs(
        "KTO", tmp_path, model, rows, arguments, per_device_train_batch_size=4, **SETTINGS
    )
    loss = trainer.compute_loss(trainer.model, trainer.data_collator(list(trainer.train_dataset)))
    loss.backward()
    assert metrics["loss"] == pytest.approx(loss.item(), rel=1e-4)
    naive.assert_same_gradients(gradients, naive.gradients(model))

"""Writes the models that a run keeps beside its checkpoints: the latest, the best, and a base."""

import logging
import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from rl_engine.llm.model import loading, lora
from rl_engine.llm.model.policy import LanguagePolicy
from rl_engine.runs import RunFolder, disk, published, read_metrics

_log = logging.getLogger(__name__)


class SavedModels:
    """Every rank must call each method; the first rank writes.

    `basis` is a hash of what held-out scores depend on, other than the weights.
    """

    def __init__(
        self,
        policy: LanguagePolicy,
        tokenizer: Any,
        basis: str,
        keep_critic_base: Callable[[Path], None] | None,
    ) -> None:
        self._policy, self._world, self._tokenizer = policy, policy.world, tokenizer
        self._basis, self._keep_critic_base = basis, keep_critic_base
        self._written = {published.LATEST: 0}  # the step of each model since `begin`

    def begin(self, folder: RunFolder) -> None:
        """Keep what an adapter's run begins with, where that might not last."""
        self._written = {published.LATEST: 0}
        if lora.has_adapter(self._policy.model):
            with self._policy.whole_on_first_rank() as leads:
                if leads:
                    loading.keep_base(self._policy.model, self._tokenizer, folder.path)
        if self._keep_critic_base:
            self._keep_critic_base(folder.path)

    def date_latest(self, folder: RunFolder, step: int) -> None:
        """Give a format-1 `model/` a manifest, if the run had ended after the `step` resumed."""
        model, total = folder.path / published.LATEST, folder.config["config"]["steps"]
        with self._world.together():
            undated = self._world.leads and model.is_dir() and not published.read_manifest(model)
            if undated and step < total == len(read_metrics(folder.path)):
                with disk.writing(model):
                    published.write_manifest(model, {"step": total})

    def save_if_best(self, folder: RunFolder, metrics: Mapping[str, Any]) -> None:
        """The best has the highest held-out reward or the lowest loss. A tie takes the later."""
        name = next((x for x in ("eval/reward", "eval/loss") if metrics.get(x) is not None), None)
        if name is None:
            return
        sign, better = 1 if name == "eval/reward" else -1, False
        with self._world.together():
            if self._world.leads and math.isfinite(metrics[name]):
                old = published.read_manifest(folder.path / published.BEST)
                comparable = old.get("basis") == self._basis
                if old and not comparable:
                    aside = published.set_aside(folder.path / published.BEST)
                    _log.warning("new scores do not compare with the old, whose best is %s", aside)
                better = not comparable or sign * metrics[name] >= sign * old[name]
        if self._world.gather("whether these weights are the best", better)[0]:
            facts = {name: metrics[name], "basis": self._basis}
            self._write(folder, published.BEST, metrics["step"], facts)

    def save_latest(self, folder: RunFolder, step: int) -> None:
        if self._written[published.LATEST] == step:
            return
        with self._world.together():
            held = published.read_manifest(folder.path / published.LATEST).get("step", 0)
        if self._world.gather("the step of the saved model", held)[0] <= step:
            self._write(folder, published.LATEST, step, {})
        elif self._world.leads:  # Later checkpoints were lost.
            _log.warning("model/ stays as it was, since it was trained for longer (%d steps)", held)
        self._written[published.LATEST] = step

    def _write(self, folder: RunFolder, name: str, step: int, facts: Mapping[str, Any]) -> None:
        with self._policy.whole_on_first_rank() as leads:
            if leads:
                with folder.publish(name) as path:
                    if self._written.get(published.BEST) == step:
                        published.copy_model(folder.path / published.BEST, path)
                    else:
                        loading.save_model(self._policy.model, self._tokenizer, path)
                    published.write_manifest(path, {"step": step, **facts})
        self._written[name] = step

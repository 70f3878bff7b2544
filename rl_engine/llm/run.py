"""A language model's run, as the driver sees it: its steps, its state and its saved models."""

import logging
import math
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

from rl_engine import backends
from rl_engine.errors import UserError
from rl_engine.llm.config import TrainerConfig
from rl_engine.llm.description import evaluation_basis
from rl_engine.llm.learner import Learner
from rl_engine.llm.model import loading, lora
from rl_engine.llm.model.policy import DivergedError, LanguagePolicy
from rl_engine.llm.parallel.folder import open_folder
from rl_engine.runs import (
    RunFolder,
    disk,
    driver,
    published,
    read_metrics,
    rng_state,
    seed_everything,
    set_rng_state,
)
from rl_engine.runs.folder import stamped
from rl_engine.runs.memory import naming_lack_of_memory, returning_memory, reusing_memory
from rl_engine.runs.resume import check_decay

_log = logging.getLogger(__name__)

LESS_MEMORY = (
    "Lower --micro-batch-tokens, --rollout-batch-size or --cache-tokens, or give --memory with "
    "what is really free, --gradient-checkpointing or --optimizer adamw-8bit; `rl-engine resume` "
    "takes those too. A new run can also use a lower --max-new-tokens, --lora-rank with "
    "--quantize nf4, or a smaller model"
)
_IDLE_STEPS = 3  # After this many steps in a row that learn nothing, the run says so.


class LLMRun(driver.Run):
    """Connects a learner to its run folder, which is locked only while the run trains.

    Every rank has one, and the first writes the files. `description` is the run's `config.json`.
    `evaluate` returns the held-out metrics. `keep_base` copies into the folder any further model
    that the run starts from.
    """

    config: TrainerConfig

    def __init__(
        self,
        learner: Learner,
        policy: LanguagePolicy,
        tokenizer: Any,
        config: TrainerConfig,
        out: Path,
        description: dict[str, Any],
        *,
        resume: bool,
        evaluate: Callable[[], Mapping[str, Any]] | None,
        keep_base: Callable[[Path], None] | None = None,
    ) -> None:
        self.config, self.world = config, policy.world
        self.learnt_nothing = False
        """Whether the run has ended, and none of its steps learnt anything."""
        self._learner, self._policy, self._tokenizer = learner, policy, tokenizer
        self._out, self._description, self._started = out, description, resume
        self._evaluate, self._keep_base = evaluate, keep_base
        self._open_folder = partial(open_folder, policy.world, out, sharded=policy.sharded)
        self._folder: RunFolder
        self._basis = evaluation_basis(description)
        self._written: dict[str, int] = {}  # the step of each model written since `opened`
        self._logged = 0  # the last step whose samples are in the folder
        self._recent: deque[Mapping[str, Any]] = deque(maxlen=_IDLE_STEPS)
        self._warned_idle = self._warned_unranked = False
        self._paused_rng: dict[str, Any] | None = None  # set while the folder and the learner agree
        if resume:
            with self._open_folder() as folder:
                driver.resume(self, folder)
            self._paused_rng = rng_state()
        else:
            self._check_schedule()

    @property
    def step(self) -> int:
        return self._learner.step

    @property
    def can_pause(self) -> bool:
        return self._learner.between_rollouts

    @contextmanager
    def opened(self) -> Iterator[None]:
        on_cpu = returning_memory if self._policy.plan.checkpointing else reusing_memory
        heap = on_cpu() if self._description["device"] == "cpu" else nullcontext()
        with (
            naming_lack_of_memory(LESS_MEMORY),
            self.world.together(),
            self._locked() as self._folder,
            heap,
        ):
            self._written = {}
            self._keep_starting_point()
            yield
            if self.world.leads:
                self._report_idle_run()
        self._paused_rng = rng_state()

    def folder(self) -> RunFolder:
        return self._folder

    def advance(self) -> dict[str, Any]:
        with backends.record() as used:
            metrics, records = self._learner.advance()
        self._folder._note_backends(used)
        self._folder.log_samples(records)
        self._logged = self.step
        if self.world.leads:
            self._warn_if_idle(metrics)
        if records:
            self.sample = records[0]["completion"]
            self._warn_if_unscored(metrics, len(records))
        return metrics

    def evaluate(self, *, due: bool) -> list[driver.Score]:
        """The best weights have the highest held-out reward, or else the lowest loss."""
        if not (due and self._evaluate):
            return []
        with backends.record() as used:
            metrics = {f"eval/{name}": value for name, value in self._evaluate().items()}
        self._folder._note_backends(used)
        name = "reward" if metrics.get("eval/reward") is not None else "loss"
        value = metrics.get(f"eval/{name}")
        if value is None and "eval/reward" not in metrics and not self._warned_unranked:
            self._warned_unranked = True
            if self.world.leads:
                _log.warning(
                    "no best/ is kept, since the objective's evaluate() returned no 'loss'. Return "
                    "one, where lower is better, to rank the weights by"
                )
        facts = {f"eval/{name}": value, "basis": self._basis}
        keep = partial(self._write_model, published.BEST, facts)
        summary = "" if value is None else f"held-out {name} {value:.3f}"
        return [driver.Score(metrics, _rank(facts), summary, keep)]

    def best_score(self) -> float:
        best = self._folder.path / published.BEST
        manifest = published.read_manifest(best)
        if manifest.get("basis") == self._basis:
            return _rank(manifest)
        if manifest:
            aside = published.set_aside(best)
            _log.warning("new scores do not compare with the old, whose best is %s", aside)
        return -math.inf

    def survives(self, fault: Exception) -> bool:
        whole = self._learner.intact and self._logged == self.step
        return whole and not isinstance(fault, DivergedError)

    def state_dict(self) -> dict[str, Any]:
        collector = self._learner._collector.state_dict(self.step)
        return {**self._learner.state_dict(), "collector": collector}

    def counts_in(self, state: Mapping[str, Any]) -> tuple[int, int]:
        return state["step"] - 1, state["step"]

    def restore(self, folder: RunFolder, state: Mapping[str, Any] | None) -> None:
        if state is not None:
            self._learner.load_state_dict(state)
            self._learner._collector.load_state_dict(state.get("collector", {}))
        elif self.step > 0 or not self._learner.intact:
            raise UserError(
                "this trainer failed before its first checkpoint, and its model may have changed. "
                "Make a new one from the starting model, with resume=True"
            )
        else:
            seed_everything(self.config.seed)
        self._check_schedule()
        self._logged = self.step
        self._date_latest(folder)

    def save_latest(self, folder: RunFolder, *, final: bool) -> None:
        if not final:  # A model is large, and the checkpoint has its weights.
            return
        with self.world.together():
            held = published.read_manifest(folder.path / published.LATEST).get("step", 0)
        if self.world.gather("the step of the saved model", held)[0] <= self.step:
            self._write_model(published.LATEST, {})
        elif self.world.leads:  # Later checkpoints were lost.
            _log.warning("model/ stays as it was, since it was trained for longer (%d steps)", held)

    @contextmanager
    def _locked(self) -> Iterator[RunFolder]:
        """Lock the folder, and bring the learner to the step that the folder is at."""
        rng, self._paused_rng = self._paused_rng, None
        if not self._started:
            with self._open_folder(self._stamped()) as folder:
                self._started = True
                seed_everything(self.config.seed)
                yield folder
            return
        with self._open_folder() as folder:
            agrees = rng is not None and len(read_metrics(self._out)) == self.step
            if self.world.gather("the run's last step", agrees)[0] and rng is not None:
                set_rng_state(rng)
            else:  # after a fault, or after another process has taken the run further
                driver.resume(self, folder)
            folder.update_config({k: v for k, v in self._stamped().items() if k != "backends"})
            yield folder

    def _stamped(self) -> dict[str, Any]:
        return stamped(self._description, self._out) if self.world.leads else self._description

    def _check_schedule(self) -> None:
        config, horizon = self.config, self._description["schedule_horizon"]
        if not self.finished:
            check_decay(config.schedule, config.final_lr_fraction, horizon, config.steps)

    def _keep_starting_point(self) -> None:
        """Copy into the folder what an adapter's run begins with, where that might not last."""
        if lora.has_adapter(self._policy.model):
            with self._policy.whole_on_first_rank() as leads:
                if leads:
                    loading.keep_base(self._policy.model, self._tokenizer, self._folder.path)
        if self._keep_base:
            self._keep_base(self._folder.path)

    def _date_latest(self, folder: RunFolder) -> None:
        """Give a format-1 `model/` a manifest, if the run had ended after the step now resumed."""
        model, total = folder.path / published.LATEST, folder.config["config"]["steps"]
        with self.world.together():
            undated = self.world.leads and model.is_dir() and not published.read_manifest(model)
            if undated and self.step < total == len(read_metrics(folder.path)):
                with disk.writing(model):
                    published.write_manifest(model, {"step": total})

    def _write_model(self, name: str, facts: Mapping[str, Any]) -> None:
        with self._policy.whole_on_first_rank() as leads:
            if leads:
                with self._folder.publish(name) as path:
                    if self._written.get(published.BEST) == self.step:
                        published.copy_model(self._folder.path / published.BEST, path)
                    else:
                        loading.save_model(self._policy.model, self._tokenizer, path)
                    published.write_manifest(path, {"step": self.step, **facts})
        self._written[name] = self.step

    def _warn_if_unscored(self, metrics: Mapping[str, Any], samples: int) -> None:
        if metrics.get("unscored") == samples:
            _log.warning("step %d: no reward function scored any completion", self.step)
        if getattr(self.config, "mask_truncated", False) and metrics["truncated_fraction"] == 1:
            _log.warning(
                "step %d: every completion reached max_new_tokens, so mask_truncated left nothing "
                "to train on",
                self.step,
            )

    def _warn_if_idle(self, metrics: Mapping[str, Any]) -> None:
        self._recent.append(metrics)
        due = len(self._recent) == _IDLE_STEPS and not self._warned_idle
        if due and (why := _why_idle(self._recent, self._description)):
            self._warned_idle = True
            _log.warning("the last %d steps learnt nothing, since %s", _IDLE_STEPS, why)

    def _report_idle_run(self) -> None:
        why = _why_idle(self._recent, self._description)  # This spares most runs reading their log.
        why = why and _why_idle(read_metrics(self._out), self._description)
        self.learnt_nothing = bool(why)
        if why:
            _log.warning("nothing was learnt in this run, since %s", why)


def _rank(scores: Mapping[str, Any]) -> float:
    """Return the held-out reward, or else minus the loss, or else NaN."""
    if (reward := scores.get("eval/reward")) is not None:
        return reward
    return math.nan if scores.get("eval/loss") is None else -scores["eval/loss"]


def _why_idle(lines: Sequence[Mapping[str, Any]], description: Mapping[str, Any]) -> str | None:
    """Return why none of the steps in `lines` learnt anything, or None if one did."""
    config = description["config"]
    # With a baseline from the group, equal rewards give advantages of 0. A KL term then only
    # pulls the model back to where it was.
    by_group = config.get("baseline", "none") != "none" and not any(description["custom"].values())
    by_group = by_group and "algorithm_class" not in description  # Its loss may have other terms.
    only_rewards = by_group and not config.get("entropy_coef")

    def is_flat(line: Mapping[str, Any]) -> bool:
        return line.get("flat_groups") == 1 and (only_rewards or line.get("grad_norm") == 0)

    if not lines or not all(is_flat(x) or 0 in (x.get("grad_norm"), x.get("lr")) for x in lines):
        return None
    if all(map(is_flat, lines)):
        return (
            "the groups were all flat: the completions of each prompt had equal rewards, so none "
            "was preferred. See samples.jsonl for whether the reward is right, and whether the "
            "prompts are too hard or too easy, or max_new_tokens too low"
        )
    return "the learning rate was 0" if lines[-1].get("lr") == 0 else "the gradient was 0"

"""Turns an objective's `prepare` and `loss` into a gradient, over micro-batches and ranks.

Every rank holds all of a step's samples and targets, and runs its share of the micro-batches. Each
micro-batch's loss is weighted by its share of the whole step, so the gradients are simply added.
"""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache, partial
from itertools import accumulate, chain, pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rl_engine.errors import UserError
from rl_engine.llm.model.batching import MicroBatch, Places, Row, integers, token_places
from rl_engine.llm.model.policy import LanguagePolicy
from rl_engine.llm.objectives.objective import Loss, Metrics, Objective, Targets
from rl_engine.llm.samples import Experience, Sample

_log = logging.getLogger(__name__)

_OUR_METRICS = {"step", "epoch", "loss", "lr", "grad_norm", "logprob_gap", "stale_gap"}
_OUR_METRICS |= {"loss_scale", "elapsed", "tokens_per_second", "step_seconds", "data_seconds"}
_OUR_METRICS |= {"rollout_seconds", "reward_seconds", "backward_seconds", "optimizer_seconds"}
_BALANCE = "router_aux_loss"


class Minibatch(NamedTuple):
    """What one optimiser step learns from."""

    samples: Sequence[Sample]
    targets: Targets
    row_sizes: Sequence[int] = ()
    """How many samples each row has, if rows must stay whole."""

    @property
    def rows(self) -> list[Row] | None:
        bounds = pairwise([0, *accumulate(self.row_sizes)])
        return [self.samples[i:j] for i, j in bounds] or None


class SplitLosses(NamedTuple):
    """The mean loss of two parts of a step, computed in one micro-batch and in two."""

    together: float
    apart: float
    first: float
    second: float
    rounding: float
    """The total difference between the log-probs of the two ways."""


def prepare(objective: Objective, experience: Experience) -> tuple[Minibatch, Metrics]:
    """Call the objective's `prepare`, and give every rank the same targets on its device."""
    given, metrics = _with_dict(objective, "prepare", objective.prepare(experience))
    if not isinstance(given, Mapping):
        raise UserError(
            f"{_name(objective)}.prepare must return a dict of targets, got {type(given).__name__}"
        )
    samples, policy = experience.samples, objective.policy
    keeps_rows = objective.average_over == "rows" or objective.data == "preferences"
    row_sizes = experience.row_sizes if keeps_rows else ()
    sizes = {"tokens": sum(len(sample.logprobs) for sample in samples), "samples": len(samples)}
    if row_sizes:
        sizes["rows"] = len(row_sizes)
    targets = {name: _target(objective, name, value, sizes) for name, value in given.items()}
    if objective.data == "prompts" and "sampler_logprobs" not in targets:
        logprobs = [*chain.from_iterable(sample.logprobs for sample in samples)]
        targets["sampler_logprobs"] = torch.tensor(logprobs, device=policy.device)
    # The division of the work depends on the targets, so no rank may have its own.
    policy.world.broadcast_(list(targets.values()))
    return Minibatch(samples, targets, row_sizes), numbers(objective, "prepare", metrics)


def split(objective: Objective, whole: Minibatch, count: int) -> list[Minibatch]:
    """Divide a rollout into even runs of samples or of rows, in order, so that few groups are cut.

    The weights will have moved by the turn of any part but the first, so those get `old_logprobs`
    now. Each is laid out as in its update: in bf16, another layout's rounding would pass for a
    change in the ratio.
    """
    units = whole.row_sizes or [1] * len(whole.samples)
    count = min(count, len(units))  # Dynamic sampling may have left few.
    if count == 1:
        return [whole]
    samples = [0, *accumulate(units)]
    tokens = [0, *accumulate(len(sample.logprobs) for sample in whole.samples)]
    parts = []
    for i, j in pairwise(len(units) * k // count for k in range(count + 1)):
        own = slice(samples[i], samples[j])
        by_length = {
            len(units): slice(i, j),
            samples[-1]: own,
            tokens[-1]: slice(tokens[own.start], tokens[own.stop]),
        }
        targets = {k: x[by_length[len(x)]] if x.ndim else x for k, x in whole.targets.items()}
        parts.append(Minibatch(whole.samples[own], targets, whole.row_sizes[i:j]))
    for part in parts[1:]:
        if "old_logprobs" not in part.targets:
            part.targets["old_logprobs"] = _current_logprobs(objective, part)
    return parts


def backward(objective: Objective, minibatch: Minibatch, loss_scale: float = 1.0) -> Metrics:
    """Add the gradient of the minibatch's loss to the weights', and return the loss and its stats.

    The gradient is multiplied by `loss_scale`. With gradients off, this only measures the loss.
    """
    step = _Step(objective, minibatch, loss_scale)
    policy, targets = objective.policy, minibatch.targets
    if not step.places:
        # With no gradient at all, AdamW would pass over its momentum, decay and step count.
        for parameter in policy.model.parameters():
            if parameter.requires_grad and torch.is_grad_enabled():
                parameter.grad = torch.zeros_like(parameter)
        names = [*objective._stat_names, *([_BALANCE] if step.balance else []), "logprob_gap"]
        return {"loss": 0.0, **dict.fromkeys(names)}

    # A rollout's first update runs on the weights that sampled, so its log-probs are the old ones.
    sampled = objective.data == "prompts"
    found = None
    if sampled and "old_logprobs" not in targets:
        found = targets["sampler_logprobs"].new_zeros(2, len(targets["sampler_logprobs"]))

    def run(model: LanguagePolicy, loss: Loss, batch: MicroBatch) -> None:
        step.run(model, loss, batch)
        if found is not None and model is policy and batch.logprobs is not None:
            found[0, batch.index] = batch.logprobs
            found[1].index_fill_(0, batch.index, 1.0)

    with step.balancing():
        for model, loss in objective._losses():
            idle = partial(step.run, model, loss, counts=False)
            model.for_each_batch(step.places, partial(run, model, loss), step.rows, idle)
    if not sampled:
        return step.metrics()
    if found is not None:
        # Skipped tokens keep the sampler's log-probs, and add nothing to the gap.
        logprobs, ran = policy.world.sum_(found)
        targets["old_logprobs"] = logprobs.where(ran > 0, targets["sampler_logprobs"])
    gap = (targets["old_logprobs"] - targets["sampler_logprobs"]).abs().sum()
    return step.metrics() | {"logprob_gap": float(gap / sum(map(len, step.places.values())))}


def shortest_and_longest(objective: Objective, minibatch: Minibatch) -> tuple[Row, Row] | None:
    """Return two parts of a step that may run apart, or None if it has only one."""
    step = _Step(objective, minibatch)
    rows = step.rows or [[sample] for sample in step.places]
    rows = sorted(rows, key=lambda row: sum(len(sample.logprobs) for sample in row))
    return (rows[0], rows[-1]) if len(rows) > 1 else None


@torch.no_grad()
def split_losses(objective: Objective, minibatch: Minibatch, pair: tuple[Row, Row]) -> SplitLosses:
    """Measure the loss of `pair` together and apart. Every rank runs all of it."""
    step, policy = _Step(objective, minibatch), objective.policy
    means, sizes, logprobs = [], [], []
    for batch in policy._apart_then_together(step.places, pair, step.rows):
        try:
            loss, _, size = step.call(policy, objective.loss, batch)
        except (RuntimeError, ValueError, IndexError) as error:
            if isinstance(error, UserError | torch.OutOfMemoryError):
                raise
            raise UserError(
                f"{_name(objective)}.loss fails on a micro-batch of {len(batch.samples)} of the "
                f"step's samples: {error}. A step may be divided anywhere between samples; to "
                'keep each row whole, set average_over = "rows"'
            ) from error
        means.append(float(loss.float().mean()))
        sizes.append(size)
        logprobs.append(batch.logprobs)
    first, second, together = means
    known = [x for x in logprobs if x is not None]
    rounding = float((torch.cat(known[:2]) - known[2]).abs().sum()) if len(known) == 3 else 0.0
    apart = (first * sizes[0] + second * sizes[1]) / sizes[2]
    return SplitLosses(together, apart, first, second, rounding)


def numbers(objective: Objective, method: str, metrics: Any) -> Metrics:
    """Convert the metrics that a method of the objective returned to Python numbers."""
    try:
        converted = {
            name: x if x is None or type(x) in (int, float) else float(x)
            for name, x in ({} if metrics is None else metrics).items()
        }
    except (AttributeError, TypeError, ValueError, RuntimeError):
        raise UserError(
            f"the metrics of {_name(objective)}.{method} must be a dict of numbers; "
            f"got {metrics!r:.80}"
        ) from None
    if method == "evaluate":
        return converted
    return {_logged_as(objective, name): x for name, x in converted.items()}


class _Step:
    """Runs the micro-batches of one minibatch, and adds up their losses and stats."""

    def __init__(self, objective: Objective, minibatch: Minibatch, loss_scale: float = 1.0) -> None:
        self._objective, self._targets = objective, minibatch.targets
        self._loss_scale = loss_scale
        self._unit, self.rows = objective.average_over, minibatch.rows
        everything = token_places(minibatch.samples)
        chosen, count = objective._select(minibatch.samples, minibatch.targets)
        self.places: Places = {sample: everything[sample] for sample in chosen}
        self._tokens = sum(map(len, everything.values()))
        self._sample_index = {sample: i for i, sample in enumerate(everything)}
        self._row_index = {row[0]: i for i, row in enumerate(self.rows or ())}
        sizes = {"tokens": self._tokens, "samples": len(everything), "rows": len(self._row_index)}
        self._count = count or sizes[self._unit]
        self._loss: Any = 0.0
        self._sums: dict[str, Any] = {}
        self._counts: dict[str, int] = {}
        self.balance = objective.policy.balance if torch.is_grad_enabled() else None
        self._routed: tuple[Tensor, int] | None = None
        self._imbalance: Any = 0.0

    @contextmanager
    def balancing(self) -> Iterator[None]:
        """Add the routers' balancing loss, if the run has one, to the policy's in the block."""
        if (balance := self.balance) is None:
            yield
            return
        policy = self._objective.policy
        choices = torch.zeros(balance.experts + 1, dtype=torch.long, device=policy.device)
        is_whole = False

        def count(batch: MicroBatch) -> None:
            nonlocal is_whole
            # The one micro-batch of a step counts its own choices, as it is trained.
            is_whole = policy.world.size == 1 and len(batch.samples) == len(self.places)
            if not is_whole:
                tally = balance.tally(batch)
                choices[:-1] += tally.choices
                choices[-1] += tally.rows

        with torch.no_grad(), balance.following():
            policy.for_each_batch(self.places, count, self.rows)
        if not is_whole:
            policy.world.sum_(choices)
            self._routed = choices[:-1], int(choices[-1])
        with balance.following():
            yield

    def run(
        self, policy: LanguagePolicy, loss_of: Loss, batch: MicroBatch, *, counts: bool = True
    ) -> None:
        """Run one micro-batch. One that does not count only keeps sharded ranks in step."""
        loss, stats, size = self.call(policy, loss_of, batch)
        share = loss.sum() / self._count if loss.ndim else loss * (size / self._count)
        if self.balance and policy is self._objective.policy:
            term = self.balance.term(batch, self._routed)
            share = share + self._objective.config.router_aux_loss_coef * term
            self._imbalance = self._imbalance + term.detach() * counts
        if torch.is_grad_enabled():
            (share * (self._loss_scale if counts else 0)).backward()
        if counts:
            self._loss = self._loss + share.detach().float()
            for name, value in stats.items():
                self._add_stat(name, value, size)

    def call(
        self, policy: LanguagePolicy, loss_of: Loss, batch: MicroBatch
    ) -> tuple[Tensor, Mapping[str, Any], int]:
        """Return a micro-batch's loss and stats, and its number of tokens, samples or rows."""
        rows = [self._row_index[s] for s in batch.samples if s in self._row_index]
        sizes = {"tokens": len(batch.tokens), "samples": len(batch.samples), "rows": len(rows)}
        size = sizes[self._unit]
        batch.step_count = self._count
        with _in_loss(policy):
            result = loss_of(policy, batch, self._targets_of(batch, rows))
        loss, stats = _with_dict(self._objective, "loss", result)
        self._check(loss, size)
        return loss, stats, size

    def metrics(self) -> Metrics:
        """Return the loss and the mean of each stat, over all the ranks."""
        own = {"loss": self._loss} | ({_BALANCE: self._imbalance} if self.balance else {})
        own |= {f"sum/{name}": value for name, value in self._sums.items()}
        own |= {f"count/{name}": value for name, value in self._counts.items()}
        totals = self._objective.policy.world.totals(own)
        metrics: Metrics = {"loss": totals["loss"]}
        for name in (key[4:] for key in totals if key.startswith("sum/")):
            count = totals[f"count/{name}"]
            mean = totals[f"sum/{name}"] / count if count else None
            metrics[_logged_as(self._objective, name)] = mean
        return metrics | ({_BALANCE: totals[_BALANCE]} if self.balance else {})

    def _targets_of(self, batch: MicroBatch, rows: list[int]) -> Targets:
        """Select the micro-batch's targets. A target's length says what it has values for.

        Two counts are equal only if each sample has one token or each row one sample, and then
        both select the same values.
        """

        def part(x: Tensor) -> Tensor:
            if x.ndim == 0:
                return x
            if len(x) == self._tokens:
                return x[batch.index]
            if len(x) == len(self._sample_index):
                return x[integers([self._sample_index[s] for s in batch.samples], x.device)]
            return x[integers(rows, x.device)]

        return {name: part(x) for name, x in self._targets.items()}

    def _check(self, loss: Any, size: int) -> None:
        name = _name(self._objective)
        if not isinstance(loss, Tensor) or loss.shape not in ((), (size,)):
            got = list(loss.shape) if isinstance(loss, Tensor) else type(loss).__name__
            raise UserError(
                f"{name}.average_over is {self._unit!r}, so its loss must return a term for each "
                f"of the micro-batch's {size} {self._unit}, or their mean; got {got}"
            )
        if torch.is_grad_enabled() and not loss.requires_grad:
            raise UserError(
                f"{name}.loss returned a loss with no gradient. Compute it from "
                "policy.logprobs(batch)"
            )

    def _add_stat(self, name: str, value: Any, size: int) -> None:
        """A scalar is a mean over the micro-batch's units. Other stats count each element."""
        try:
            value = torch.as_tensor(value).detach().float()
        except (TypeError, ValueError, RuntimeError):
            raise UserError(
                f"the stat {name!r} of {_name(self._objective)}.loss must be a number or a tensor; "
                f"got {value!r:.80}"
            ) from None
        total, count = (value.sum(), value.numel()) if value.ndim else (value * size, size)
        self._sums[name] = self._sums[name] + total if name in self._sums else total
        self._counts[name] = self._counts.get(name, 0) + count


@torch.no_grad()
def _current_logprobs(objective: Objective, part: Minibatch) -> Tensor:
    """Return the policy's log-probs of the samples that will run, and the sampler's of the rest."""
    policy, step = objective.policy, _Step(objective, part)
    old = part.targets["sampler_logprobs"].clone()
    if step.places:
        found = policy.for_each_token(
            step.places, lambda batch: policy.logprobs(batch)[0], len(old), step.rows
        )
        ran = integers([*chain(*step.places.values())], policy.device)
        old[ran] = found[ran]
    return old


def _target(objective: Objective, name: str, value: Any, sizes: Mapping[str, int]) -> Tensor:
    what = f"the target {name!r} of {_name(objective)}.prepare"
    try:
        target = torch.as_tensor(value).detach()
    except (TypeError, ValueError, RuntimeError):
        raise UserError(f"{what} must be a tensor or hold numbers; got {value!r:.80}") from None
    if objective.data == "prompts" and name in ("old_logprobs", "sampler_logprobs"):
        if target.shape != (sizes["tokens"],):
            raise UserError(f"{what} must have a value for each token, or else another name")
    elif target.ndim and len(target) not in sizes.values():
        wanted = " or ".join(f"the {count} {unit}" for unit, count in sizes.items())
        raise UserError(
            f"{what} must be a scalar, or have a value for each of {wanted}; got shape "
            f"{list(target.shape)}"
        )
    return target.to(objective.policy.device).contiguous()


def _logged_as(objective: Objective, name: str) -> str:
    """Return the name to log an objective's metric under, so that it replaces none of the run's."""
    rewarded = name == "reward" and objective.data == "prompts" and objective.needs_rewards
    balanced = name == _BALANCE and objective.config.router_aux_loss_coef
    if name not in _OUR_METRICS and not rewarded and not balanced:
        return name
    if objective.policy.world.leads:
        kind: type = type(objective)
        _warn_of_renaming(kind, name)
    return f"objective/{name}"


@cache
def _warn_of_renaming(objective: type, name: str) -> None:
    _log.warning(
        "the run logs its own %r, so that of %s is logged as 'objective/%s'",
        name,
        objective.__name__,
        name,
    )


def _with_dict(objective: Objective, method: str, result: Any) -> tuple[Any, Mapping[str, Any]]:
    """Return a result and the dict that may follow it."""
    if not isinstance(result, tuple):
        return result, {}
    if len(result) != 2 or not isinstance(result[1], Mapping):
        kinds = ", ".join(type(x).__name__ for x in result)
        raise UserError(
            f"{_name(objective)}.{method} must return one value, or that and a dict; got ({kinds})"
        )
    return result[0], result[1]


@contextmanager
def _in_loss(policy: LanguagePolicy) -> Iterator[None]:
    policy.in_loss = True
    try:
        yield
    finally:
        policy.in_loss = False


def _name(objective: Objective) -> str:
    return type(objective).__name__

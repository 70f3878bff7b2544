"""A sampler's side of a store: it joins a run, and then sends trajectories or scores weights."""

import logging
import math
import sys
import time
from collections.abc import Callable, Mapping
from typing import Any

import gymnasium

from rl_engine.distributed.env_runner import EnvRunner
from rl_engine.distributed.messages import PayloadError, PolicyWeights
from rl_engine.distributed.store import schema
from rl_engine.distributed.store.connection import Backoff, OutageGuard
from rl_engine.distributed.store.protocol import Store, check_size
from rl_engine.distributed.store.schema import SeenKeys, ValidationScore
from rl_engine.envs import Env, spaces
from rl_engine.errors import UserError
from rl_engine.loops import policy_file
from rl_engine.loops.evaluation import evaluate
from rl_engine.nested import named_leaves
from rl_engine.runs import printable

_log = logging.getLogger(__name__)

_POLL_SECONDS = 0.25
_RESEND_SECONDS, _RESEND_SHARE = 1, 0.05
_GRACE_SECONDS = 15  # for a new trainer to replace a run that was over when the sampler began


class Stopped(Exception):
    """The run has ended, or was told to stop."""


class Replaced(Exception):
    """Another run now has the name."""


class SamplerClient:
    """A sampler's connection to a run. Making one waits until the run has a live trainer.

    Every call waits out an outage of the database. `say` prints a line for the user.
    """

    def __init__(self, store: Store, say: Callable[[str], None]) -> None:
        self.store, self.outages, self.resent = store, OutageGuard(), 0
        self.notes: dict[str, Any] = {}
        self.say, self._paused = say, False
        self._outbox: dict[str, bytes] = {}  # delivered, and not yet known to be safe
        self._poll_at = self._resend_at = 0.0
        self.run, self.description = self._join()

    def wait_until_running(self, *, now: bool = False) -> None:
        """Wait until the run wants trajectories. Raises `Stopped` or `Replaced`.

        It reads the store only every so often, unless `now` is set.
        """
        idle = Backoff(0.05, _POLL_SECONDS)
        while now or time.monotonic() >= self._poll_at:
            with self.outages:
                if self._running() and self._resend_lost(now=now):
                    self._poll_at = time.monotonic() + _POLL_SECONDS
                    return
                idle.sleep()

    def weights(self, known: int | None) -> tuple[int, bytes] | None:
        """Fetch the newest weights, unless their version is `known`."""
        return self.outages.retry(self.store.fetch, schema.WEIGHTS, known)

    def send(self, key: str, payload: bytes) -> None:
        """Send a trajectory when there is room. It is kept to resend if the database loses it."""
        idle, refused = Backoff(0.002, 0.2), False
        while True:
            self.wait_until_running()
            with self.outages:
                limit = self.run.waiting
                # Asking is cheaper than being refused the whole payload again.
                if not refused or self.store.backlog().waiting < limit:
                    if self.store.put(key, payload, limit):
                        self._outbox[key] = payload
                        return
                    refused = True
                idle.sleep()

    def _join(self) -> tuple[schema.RunClaim, dict[str, Any]]:
        began, idle, told = time.monotonic(), Backoff(0.05, _POLL_SECONDS), False
        first = self.outages.retry(self.store.notes)
        while True:
            with self.outages:
                notes, waited = self.store.notes(), time.monotonic() - began
                run, beat = schema.run_of(notes), notes.get("beat")
                if notes.get("signal") == "stop":
                    if waited > _GRACE_SECONDS or first.get("signal") != "stop":
                        raise Stopped
                elif run and beat not in (None, first.get("beat")):
                    found = self.store.fetch(schema.DESCRIPTION)
                    if found and schema.run_of(self.store.notes()) == run:
                        return run, schema.description(found[1])
                if not told and waited > 3 * schema.BEAT_SECONDS:
                    told = True
                    self.say("waiting for a trainer")
                idle.sleep()

    def _running(self) -> bool:
        notes = self.store.notes()
        run = schema.run_of(notes)
        if run and run.id != self.run.id and run.claim > self.run.claim:
            raise Replaced
        if run is None or run.id != self.run.id:  # lost in a restart, until the trainer notices
            if run is None and notes.get("signal") == "stop":
                raise Stopped
            return False
        self.run, self.notes = run, notes
        if notes.get("signal") == "stop":
            self._resend_lost(now=True, leaving=True)
            raise Stopped
        if (paused := notes.get("signal") == "pause") != self._paused:
            self._paused = paused
            self.say("paused" if paused else "resumed")
        return not paused

    def _resend_lost(self, *, now: bool, leaving: bool = False) -> bool:
        """Forget what is safe, and resend what is gone. False until there is room for all.

        A trainer that has stopped makes no room, so a sampler that is `leaving` ignores the limit.
        """
        began = time.monotonic()
        if not now and began < self._resend_at:
            return True
        gone = self.store.missing(list(self._outbox))
        found = self.store.fetch(schema.ACKNOWLEDGED) if gone else None
        safe, checked = SeenKeys.decode(found[1]) if found else SeenKeys(), time.monotonic()
        limit = sys.maxsize if leaving else self.run.waiting
        for key in gone:
            if key in safe:
                del self._outbox[key]
            elif self.store.put(key, self._outbox[key], limit):
                self.resent += 1
            else:
                return False
        self._resend_at = time.monotonic() + max(_RESEND_SECONDS, (checked - began) / _RESEND_SHARE)
        return True


class BestWeights:
    """Keeps in the store the best `size` of the weights that all validators have scored.

    Each validator also remembers its own, and puts them back if the database loses them.
    """

    def __init__(self, store: Store, size: int) -> None:
        self._store, self._size = store, size
        self._own: dict[ValidationScore, bytes] = {}

    def offer(self, score: ValidationScore, payload: bytes) -> bool:
        """Offer scored weights, and return whether they are kept. It is safe to repeat."""
        self._own = {k: x for k, x in self._own.items() if k.env_steps != score.env_steps}
        self._own[score] = payload
        self._store.post({"validation": score._asdict()})
        self.sync()
        return score in self._own

    def sync(self) -> None:
        """Make the store hold exactly the best weights."""
        there = schema.kept(self._store.notes())
        # A resumed run passes the same step twice, and the two share a name.
        by_name = {score.name: score for score in sorted({*there, *self._own})}
        best = sorted(by_name.values(), reverse=True)[: self._size]
        self._own = {score: payload for score, payload in self._own.items() if score in best}
        # A note is only ever there while its payload is.
        for score, payload in self._own.items():
            if score not in there:
                self._store.publish(score.name, score.env_steps, payload)
                self._store.post({score.name: score._asdict()})
        dropped: dict[str, Any] = {s.name: None for s in there if by_name[s.name] not in best}
        if dropped:
            self._store.post(dropped)
        for name in dropped:
            self._store.publish(name, 0, None)


def check_env(task: Env, description: Mapping[str, Any]) -> None:
    """Raise unless a sampler's env has the spaces, masks and name that the run's env has."""
    for kind in ("observation", "action"):
        ours, theirs = getattr(task, f"{kind}_space"), description[f"{kind}_space"]
        if spaces.to_json(ours) != theirs:
            raise UserError(
                f"{task.name} has the {kind} space {ours}, and the run's {description['env_name']} "
                f"has {spaces.from_json(theirs)}"
            )
    masks = task.reset(0).action_masks
    if ([] if masks is None else list(named_leaves(masks, "masks"))) != description["masked"]:
        raise UserError(f"{task.name} does not give the action masks that the run's env does")
    if task.name != description["env_name"]:
        # A factory may have another name on this machine, but an id means the same everywhere.
        if description.get("env") and task.name in gymnasium.registry:
            raise UserError(f"this env is {task.name}, and the run's is {description['env_name']}")
        _log.warning(printable(f"this env is {task.name}, the run's {description['env_name']}"))


def send_trajectories(client: SamplerClient, runner: EnvRunner, max_steps: int | None) -> None:
    """Collect with the newest weights and send the result, for `max_steps` env steps if given."""
    sent = steps = 0
    version, idle = None, Backoff(0.05, 1)
    try:
        while max_steps is None or steps < max_steps:
            client.wait_until_running()
            if weights := _fetch_weights(client, version):
                _load_weights(client, runner, weights)
                version = weights.version
            if version is None:
                idle.sleep()
                continue
            trajectory = runner.collect()
            payload = trajectory.encode()
            try:
                check_size("a trajectory", payload)
            except UserError as error:
                raise UserError(f"{error}. Lower --trajectory-steps or --num-envs") from None
            client.send(schema.key_of(trajectory.sampler, trajectory.sequence), payload)
            sent, steps = sent + 1, steps + trajectory.env_steps
        client.wait_until_running(now=True)
    finally:
        again = f", and {client.resent} of them again" if client.resent else ""
        client.say(f"sent {sent} trajectories of {steps} steps in all{again}")


def validate_weights(
    client: SamplerClient,
    runner: EnvRunner,
    *,
    episodes: int,
    max_steps: int,
    every: int,
    keep: int,
) -> None:
    """Score the newest weights until the run stops, and keep the `keep` best in the store.

    Each score is the mean of `episodes` episodes of up to `max_steps` steps. At least `every` of
    the trainer's env steps lie between two scores.
    """
    best, idle = BestWeights(client.store, keep), Backoff(0.05, 0.5)
    version = scored = None
    newest: PolicyWeights | None = None

    def score(weights: PolicyWeights) -> None:
        _load_weights(client, runner, weights)
        policy = runner.policy()
        mean = evaluate(policy, runner.task, episodes=episodes, max_steps=max_steps).mean
        when = {"step": weights.version, "env_steps": weights.env_steps}
        entry = (
            ValidationScore(mean, weights.env_steps),
            policy_file.encode(policy_file.policy_tensors(policy), when),
        )
        kept = math.isfinite(mean) and client.outages.retry(best.offer, *entry)
        client.say(f"{weights.env_steps:,} steps: {mean:,.2f}{', kept' if kept else ''}")

    try:
        while True:
            client.wait_until_running()
            if found := _fetch_weights(client, version):
                newest, version = found, found.version
                client.wait_until_running(now=True)  # This raises if they belong to another run.
            if newest and (scored is None or abs(newest.env_steps - scored) >= every):
                score(newest)
                scored, newest = newest.env_steps, None
                idle.reset()
            else:
                client.outages.retry(best.sync)
                idle.sleep()
    except Stopped:  # The last weights are often the best.
        if last := _fetch_weights(client, version) or newest:
            score(last)
        raise


def _fetch_weights(client: SamplerClient, known: int | None) -> PolicyWeights | None:
    if (found := client.weights(known)) is None:
        return None
    try:
        return PolicyWeights.decode(found[1])
    except PayloadError as error:
        raise UserError(f"cannot read the weights in the store: {error}") from None


def _load_weights(client: SamplerClient, runner: EnvRunner, weights: PolicyWeights) -> None:
    try:
        runner.load(weights)
    except UserError:
        client.wait_until_running(
            now=True
        )  # They may belong to a run that has just taken the name.
        raise

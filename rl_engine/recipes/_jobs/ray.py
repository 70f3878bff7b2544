"""A family's own job, with its envs and its evaluation in Ray's workers."""

import dataclasses
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

from rl_engine.collect import Bonus, Collector
from rl_engine.distributed.collector import RemoteCollector
from rl_engine.distributed.ray.collector import count_envs, start_workers, worker_spec
from rl_engine.distributed.statistics import SharedMoments
from rl_engine.envs import Env
from rl_engine.loops._driver import Job
from rl_engine.recipes._jobs.materials import Materials
from rl_engine.runs.seeds import derive_seed

MakeJob = Callable[[Materials, ExitStack], Job]


def make_job(given: Materials, stack: ExitStack, own: MakeJob) -> Job:
    """Without collectors it is `own`, which can then also go on from a run that had them."""
    setup, config = given.setup, given.setup.further["ray"]
    evaluator = None

    def remote(algorithm: Any, env: Env, bonus: Bonus | None) -> RemoteCollector:
        nonlocal evaluator
        blueprint = worker_spec(algorithm, given.source, setup.env, config, given.module)
        evaluated = setup.run if setup.run.eval_every else None
        crew, evaluator = start_workers(
            blueprint, config, stack, seed=setup.run.seed, evaluated=evaluated
        )
        lanes = count_envs(given.task, setup.env, config) if blueprint.replayed else None
        return RemoteCollector(crew, algorithm, env, lanes=lanes, bonus=bonus)

    job = own(given._replace(remote=remote) if config.collectors else given, stack)
    parts: dict[str, Any] = dict(job.parts)
    if config.collectors:
        parts["collector"] = _Converted(parts["collector"], _load_remote)
        if "replay" in parts:
            parts["replay"] = _Converted(parts["replay"], _load_replay)
    elif isinstance(parts["collector"], Collector):
        parts["collector"] = _Converted(parts["collector"], _load_local)
    return dataclasses.replace(job, parts=parts, evaluator=evaluator or job.evaluator)


@dataclasses.dataclass
class _Converted:
    """A part that also loads what was saved on the other side of `collectors` 0."""

    part: Any
    load: Callable[[Any, Any], None]

    def state_dict(self) -> dict[str, Any]:
        return self.part.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.load(self.part, state)


def _load_remote(receiver: RemoteCollector, state: Mapping[str, Any]) -> None:
    if "feed" not in state:
        fresh = receiver.state_dict()
        fresh["feed"]["numbered"] = state["env_steps"]  # for seeds that the run has not had
        fresh["statistics"] = SharedMoments.saved_in(state["env"])
        state = _with_counts(fresh, state)
    receiver.load_state_dict(state)


def _load_local(collector: Collector, state: Mapping[str, Any]) -> None:
    if "feed" not in state:
        return collector.load_state_dict(state)
    collector.load_state_dict(_with_counts(collector.state_dict(), state))
    SharedMoments(collector.env).load_state_dict(state["statistics"])
    seed = derive_seed(state["feed"].get("seed", 0), "envs", state["env_steps"])
    collector.latest = collector.env.reset(seed % 2**30)


def _with_counts(fresh: Mapping[str, Any], saved: Mapping[str, Any]) -> dict[str, Any]:
    """`fresh`, with all of `saved` that does not belong to an episode under way."""
    episodes = {**saved["episodes"], "running": fresh["episodes"]["running"]}
    kept = {name: saved[name] for name in ("env_steps", "bonus") if name in saved}
    return {**fresh, **kept, "episodes": episodes}


def _load_replay(replay: Any, state: Mapping[str, Any]) -> None:
    """The collectors' batches always have "valid", which is read but not stored."""
    inputs = state["ring"]["layout"]["inputs"] if state else None
    if inputs and not any(key == ["valid"] for key, *_ in inputs):
        inputs.append([["valid"], [], "bool", 0])
    replay.load_state_dict(state)

"""The commands for a run in an env. What needs no network is checked before torch is imported."""

import dataclasses
import os
from collections.abc import Collection, Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rl_engine.errors import UserError
from rl_engine.loops.config import FIRST_SEED, Trial
from rl_engine.recipes import Report, _launch, _saved, _setup, _standings, _training
from rl_engine.runs import RunFolder, printable, read_config, seed_everything
from rl_engine.runs.disk import check_target
from rl_engine.runs.memory import check_fits
from rl_engine.user_code import is_spec

if TYPE_CHECKING:
    from rl_engine.recipes._assembly import Outcome


@dataclasses.dataclass(frozen=True, kw_only=True)
class Inputs:
    env: str
    """A Gymnasium id, module:Id, file.py:factory, or for several agents a PettingZoo module such as
    mpe2.simple_spread_v4. Its tuned preset applies under the flags."""
    out: str
    """Folder for the run."""
    preset: bool = True
    """Whether to apply that preset."""


class EnvRecipe:
    Inputs = Inputs
    changeable: Collection[str] = frozenset({"env", *_training.CHANGES.names})

    def __init__(self, algorithm: str) -> None:
        self._algorithm = algorithm

    @property
    def sections(self) -> dict[str, type]:
        return _setup.sections(self._algorithm)

    def configure(self, inputs: Any, given: Mapping[str, Any]) -> _setup.Setup:
        return _setup.over_preset(self._algorithm, inputs.env, given, preset=inputs.preset)

    def train(self, inputs: Any, config: _setup.Setup) -> int:
        _launch.check_filled(inputs, "env", "out")
        out = Path(inputs.out)
        return _finish(_training.start(config, inputs.env, out), out)

    def resume(self, run: Path, given: Mapping[str, Any]) -> int:
        with RunFolder.open(run):  # fails now if the run is still going
            saved = _saved.description(run)
        settings = dict(given)
        env = settings.pop("env", None)
        in_memory = [name for name, kind in saved["custom"].items() if kind]
        if in_memory := ["env"] * (env is None and self._lacks_env(saved)) + in_memory:
            raise UserError(
                f"this run's {' and '.join(in_memory)} lived only in the memory of the script that "
                "started it. Run that script again with rl_engine.train(..., resume=True)"
            )
        return _finish(_training.proceed(self._algorithm, env, run, settings), run)

    def _lacks_env(self, saved: Mapping[str, Any]) -> bool:
        return saved["env"] is None

    def evaluate(
        self,
        run: Path,
        device: str = "cpu",
        episodes: int = 100,
        seed: int | None = None,
        best: bool = False,
        stochastic: bool = False,
        env: str | None = None,
        num_envs: int | None = None,
        max_steps: int | None = None,
        gif: Path | None = None,
        player: str | None = None,
        opponent: str | None = None,
    ) -> Report:
        saved = _saved.description(run)
        source = saved["env"] if env is None else env
        if source is None:
            raise UserError(
                f"{run} does not say how to make its env ({saved['env_name']}), which came from a "
                "script's memory or through a store. Name it with --env file.py:factory"
            )
        if env is None:
            _saved.admit(saved, run, "env")
        check_fits("--episodes", episodes, 64)
        check_fits("--num-envs", min(num_envs or 0, episodes), 256)
        setup = _saved.settings(saved, run)
        if opponent is not None and setup.family != "self_play":
            raise UserError(f"--opponent does not apply to a run of {setup.name}")
        trial = Trial(
            episodes=episodes,
            seed=FIRST_SEED if seed is None else seed,
            deterministic=not stochastic,
            max_steps=setup.run.eval_max_steps if max_steps is None else max_steps,
        )
        config = setup.env
        if num_envs is not None:
            workers = max(min(config.workers, num_envs), 0)
            config = dataclasses.replace(config, num_envs=num_envs, workers=workers)
        if gif:
            check_target(gif, ".gif")
        policy, counts = _saved.load_with_counts(run, best=best, device=device, player=player)
        policy.env_config = config

        from rl_engine.loops import evaluation, recording

        name = saved["env_name"] if env is None else env
        play: Any = evaluation.play_episodes
        evaluate: Any = evaluation.evaluate
        details, text = dict[str, Any](), ""
        if setup.family == "self_play":  # Against itself, it would score 0 whatever it had learned.
            rules = {key: getattr(setup.algorithm, key) for key in ("side", "draw_margin")}
            rules["opponent"] = _opponent(run, opponent, device)
            play, evaluate = (
                partial(evaluation.play_games, **rules),
                partial(evaluation.duel, **rules),
            )
            name += f" as {player}" if player else ""
            name += f" against {opponent if rules['opponent'] else 'a random player'}"
            details, text = _standings.read(run)
        seed_everything(trial.seed)  # for an env that draws from the global generators
        if gif:
            recording.record_gif(policy, source, trial, gif, play)
            seed_everything(trial.seed)
        result = evaluate(policy, source, **dataclasses.asdict(trial))
        label = f"{name}, seeds {trial.seed} to {trial.seed + episodes - 1}"
        metrics = {**result.metrics, **{name: n for name, n in counts.items() if name != "step"}}
        return Report(counts["step"], label, metrics, [], details, text)

    def export(self, run: Path, out: Path, *, best: bool, step: int | None) -> str:
        if step is not None:
            raise UserError("--step applies only to a language model; give --best, or neither")
        if "agents" in _saved.description(run):
            raise UserError(
                f"export writes a single agent's policy, and this is a run of {self._algorithm}. "
                f"Use it from Python, with rl_engine.load({str(run)!r})"
            )
        check_target(out, ".onnx")
        if os.path.lexists(out.expanduser()):
            raise UserError(f"{out} already exists. Name a new file, or delete that one")
        policy, counts = _saved.load_with_counts(run, best=best, device="cpu")

        from rl_engine.loops import export_onnx

        ports = export_onnx(policy, out)
        count = counts.get("updates", counts["env_steps"])
        head = f"wrote {out}: the policy at {count:,} steps, checked in onnxruntime"
        lines = [f"  {side[:-1]:<7} {port}" for side in ports for port in ports[side]]
        return "\n".join([head, *lines])


def _opponent(run: Path, name: str | None, device: str) -> Any:
    """A player of this run, the policy of another, or a script. None is the random player."""
    if name is None or name == "random":
        return None
    if is_spec(name) and not Path(name).is_dir():
        return name
    if "/" in name or (Path(name) / "config.json").exists():
        return _saved.load(name, device=device)
    return _saved.load(run, device=device, player=name)


def _finish(outcome: "Outcome", out: Path) -> int:
    if outcome.stopped_by and not outcome.finished:
        return _launch.report_stop(outcome.stopped_by, outcome.reached, out)
    if outcome.idle:
        print(printable(f"nothing was learnt in {out}, since {outcome.idle}"))
        return 0
    command = "rl-engine eval" + " --env ENV" * (read_config(out)["env"] is None)
    print(printable(f"the run is in {out}; `{command}` scores its policy"))
    return 0

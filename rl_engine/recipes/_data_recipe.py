"""The commands for a run that learns from data, where the env may go unsaid or be absent."""

import dataclasses
import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rl_engine.errors import UserError
from rl_engine.recipes import Report, _data, _launch, _saved, _setup, _training
from rl_engine.recipes._env_recipe import EnvRecipe, _finish


@dataclasses.dataclass(frozen=True, kw_only=True)
class Inputs:
    out: str
    """Folder for the run."""
    env: str | None = None
    """A Gymnasium id, module:Id, or file.py:factory; by default the id that the data names. Its
    tuned preset applies under the flags."""
    preset: bool = True
    """Whether to apply that preset."""


class DataRecipe(EnvRecipe):
    Inputs: Any = Inputs

    def configure(self, inputs: Any, given: Mapping[str, Any]) -> _setup.Setup:
        _launch.check_filled(inputs, "out", *["env"] * (inputs.env is not None))
        env, given = _data.with_env(self._algorithm, inputs.env, given)
        return _setup.over_preset(self._algorithm, env, given, preset=inputs.preset)

    def train(self, inputs: Any, config: _setup.Setup) -> int:
        env, _ = _data.with_env(self._algorithm, inputs.env, config.flat)
        out = Path(inputs.out)
        return _finish(_training.start(config, env, out), out)

    def _lacks_env(self, saved: Mapping[str, Any]) -> bool:
        return saved["env"] is None and saved["env_name"] != _data.NO_ENV

    @functools.wraps(EnvRecipe.evaluate)  # whose signature says which flags apply
    def evaluate(self, run: Path, *args: Any, **flags: Any) -> Report:
        if flags.get("env") is None and _saved.description(run)["env_name"] == _data.NO_ENV:
            raise UserError("this run learned from its data with no env. Name one with --env")
        return super().evaluate(run, *args, **flags)

"""Which datasets a run learns from. Nothing here loads torch or Gymnasium."""

import os
from dataclasses import dataclass
from typing import Any

from rl_engine.settings import MayMove, Settings


@dataclass(frozen=True, kw_only=True)
class DataConfig(Settings):
    """The recorded episodes to learn from."""

    data: MayMove[tuple[str, ...]] = ()
    """Minari datasets to mix, each as its folder or as the id of one that is on this machine."""
    clip_actions: bool = False
    """Clip real actions that lie beyond their bounds, where otherwise they are refused."""

    def __post_init__(self) -> None:
        given: Any = self.data
        if isinstance(given, str | os.PathLike):
            given = [given]
        if isinstance(given, list | tuple):
            object.__setattr__(self, "data", tuple(map(anchored, given)))
        super().__post_init__()
        self._require("data", all(self.data), "folders or ids, none of them empty")


def anchored(source: Any) -> Any:
    """A path that exists as an absolute one, so that a run resumes from any working directory."""
    if not isinstance(source, str | os.PathLike):
        return source
    path = os.path.expanduser(text := os.fspath(source))
    return os.path.abspath(path) if os.path.exists(path) else text

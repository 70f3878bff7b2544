"""The parts of every training run: a folder, checkpoints, seeds, a progress display and a plot.

Importing this package loads no torch, so commands that only read a folder start at once.
"""

from rl_engine.runs.checkpoints import read_checkpoint
from rl_engine.runs.curves import plot
from rl_engine.runs.folder import RunFolder, read_config, read_metrics
from rl_engine.runs.progress import Progress, printable
from rl_engine.runs.seeds import rng_state, seed_everything, set_rng_state
from rl_engine.runs.stop import StopRequest

__all__ = [
    "Progress",
    "RunFolder",
    "StopRequest",
    "plot",
    "printable",
    "read_checkpoint",
    "read_config",
    "read_metrics",
    "rng_state",
    "seed_everything",
    "set_rng_state",
]

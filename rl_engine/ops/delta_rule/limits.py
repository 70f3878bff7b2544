"""Which calls flash-linear-attention is not given, and why."""

from rl_engine.backends.selection import Refusals
from rl_engine.ops.delta_rule.call import Operands, Runs

# A level costs the library some tens of launches, and PyTorch's path four.
MOST_LEVELS = 32


def of_library(x: Operands, runs: Runs | None) -> Refusals:
    """`runs` is None in a trace, whose choice must hold for any tree."""
    keys, values = x.k.shape[2], x.v.shape[2]
    if not x.q.dtype == x.k.dtype == x.v.dtype:
        reason = "takes q, k and v in one dtype"
    elif keys > 256:
        reason = "takes keys of at most 256 elements"
    elif keys % 2 or values % 2:
        reason = "takes heads with an even number of elements"
    elif runs is not None and runs.levels > MOST_LEVELS:
        reason = f"takes trees of at most {MOST_LEVELS} levels"
    else:
        return ()
    return (("fla", reason),)

"""Which kernel runs a call, and why."""

from rl_engine.backends.selection import BackendError, Choice, explain, record, use

__all__ = ["BackendError", "Choice", "explain", "record", "use"]

"""Selects the back end that runs each call of an op, and explains the choice."""

from rl_engine.backends.selection import BackendError, Choice, explain, record, use

__all__ = ["BackendError", "Choice", "explain", "record", "use"]

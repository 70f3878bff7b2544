"""Training loops."""

from rl_engine.loops.loop import Loop


class Offline(Loop):
    pass

"""Training loops."""

from rl_engine.loops.loop import Loop


class SelfPlayLoop(Loop):
    pass

"""Training loops."""

from rl_engine.loops.loop import Loop


class Sequences(Loop):
    pass


class TeamSequences(Loop):
    pass

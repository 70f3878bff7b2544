"""Training loops."""

from rl_engine.loops.loop import Loop


class Cloning(Loop):
    pass


class Adversarial(Loop):
    pass

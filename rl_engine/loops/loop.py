"""The base class of the training loops."""


class Loop:
    """Builds an algorithm with its env, collector and replay, and steps them."""

"""The error that stands for a user's mistake rather than ours."""

__all__ = ["UserError"]


class UserError(ValueError):
    """Bad input or a bad setting. The command line prints the message alone and exits with 2."""

"""`rl-engine sample --store URL --env ENV`."""

import tyro

from rl_engine.cli.flags import expand_counts
from rl_engine.recipes.sampler import SampleConfig, sample


def main(argv: list[str]) -> int:
    argv = expand_counts(argv, {"steps", "validate_every"})
    sample(tyro.cli(SampleConfig, args=argv, prog="rl-engine sample"))
    return 0

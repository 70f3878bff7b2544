"""`python -m rl_engine` is the `rl-engine` command."""

import sys

from rl_engine.cli import main

if __name__ == "__main__":
    sys.exit(main())

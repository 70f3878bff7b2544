"""PettingZoo envs as batches with an agent axis. Workers import this, so it loads no torch."""

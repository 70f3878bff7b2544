"""Rollouts from vLLM, in this process or from servers.

`rollout` implements the rollout protocol over an `engine`, which is either `colocated` or a `pool`
of servers. `connect` picks one from the run's settings. `isolation` and `process_groups` keep
a colocated engine from disturbing the trainer. `guard` and `worker` run inside a server.
"""

"""Training in many processes, as under `torchrun`.

Every rank holds all of a step's samples, and so computes the same targets and normalisers. Only the
work is divided: the prompts to sample from, and the groups to run through the model. Per-token
results and gradients are then summed, never averaged.
"""

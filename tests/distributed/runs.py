"""Small runs that give the same kind of record on one process as on many."""

from contextlib import ExitStack, contextmanager
from typing import NamedTuple
from unittest import mock

import torch

from rl_engine.llm import minibatches
from rl_engine.llm.collector import RolloutCollector
from rl_engine.llm.parallel import sharding
from tests.llm import methods

# Or Adam would turn the rounding of a gradient that is nearly 0 into a whole step.
SMOOTH = {"adam_eps": 1e-3}


class Record(NamedTuple):
    metrics: list
    gradients: list
    """What each optimiser step was given. Of a sharded weight, this rank's rows."""
    weights: dict
    experiences: list
    tokens: list
    """The width of each pass that ran with gradients, but for those of an idle rank."""


def trainer(method, out, family="llama", seed=0, **options):
    return methods.trainer(method, out, methods.model(family, seed), **SMOOTH | options)


def weights(model):
    return {
        n: sharding.full_tensor(p).clone() for n, p in model.named_parameters() if p.requires_grad
    }


def record(method, out, replay=None, **options):
    """With `replay`, those experiences take the place of the run's own rollouts."""
    made, tokens = trainer(method, out, **options), []

    def count(_, args):
        if torch.is_grad_enabled():
            tokens.append(args[0].numel())

    def run(*args, counts=True):
        before = len(tokens)
        original(*args, counts=counts)
        if not counts:
            del tokens[before:]

    original = minibatches._Step.run
    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(minibatches._Step, "run", run))
        stack.enter_context(made.model.get_input_embeddings().register_forward_pre_hook(count))
        seen = stack.enter_context(methods.watching_steps())
        experiences = stack.enter_context(watching_rollouts(replay))
        metrics = list(made.steps())
    return Record(metrics, [s.gradients for s in seen], weights(made.model), experiences, tokens)


@contextmanager
def watching_rollouts(replay=None):
    taken, take = [], RolloutCollector.collect

    def watched(self, stream, state):
        taken.append(replay[len(taken)] if replay else take(self, stream, state))
        return taken[-1]

    with mock.patch.object(RolloutCollector, "collect", watched):
        yield taken


def untimed(metrics):
    return [
        {k: v for k, v in line.items() if k != "elapsed" and "second" not in k and v is not None}
        for line in metrics
    ]

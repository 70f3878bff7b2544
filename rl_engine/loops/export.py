"""A policy as an ONNX model that takes raw observations."""

import copy
import logging
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rl_engine import backends
from rl_engine.errors import UserError, as_path, require
from rl_engine.loops._examples import examples
from rl_engine.loops.agent_policy import AgentPolicy
from rl_engine.loops.policy import Policy
from rl_engine.nested import Nested, apply, leaves, named_leaves
from rl_engine.runs.disk import write_file
from rl_engine.runs.seeds import own_generators

_TRACED_ROWS = 3  # the exporter takes a size of 0 or 1 for a constant
_CHECKED_ROWS, _CHECKED_STEPS = (1, 64), 4
_TOLERANCE = 1e-3


@own_generators()
def export_onnx(policy: Policy, out: str | os.PathLike[str]) -> dict[str, list[str]]:
    """Write the deterministic policy, and describe the model's `inputs` and `outputs`.

    `out` must be new. It is written only if onnxruntime agrees with the policy over several steps.
    """
    if isinstance(policy, AgentPolicy):
        raise UserError("export writes a single agent's policy, and this one has several")
    target = as_path(out, "out")
    if os.path.lexists(target.expanduser()):
        raise UserError(f"{target} already exists. Name a new file, or delete that one")
    check_installed()
    policy = policy._fork(seed=0)
    policy.actor, policy.pipeline = copy.deepcopy((policy.actor, policy.pipeline))
    policy.to("cpu")
    graph = _Graph(policy).eval()
    try:
        with _quietly(), backends.use("torch"), torch.no_grad():
            rows = torch.export.Dim("batch")
            program = torch.onnx.export(
                graph,
                tuple(graph.inputs.values()),
                input_names=list(graph.inputs),
                output_names=graph.outputs,
                dynamic_shapes=(tuple({0: rows} for _ in graph.inputs),),
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().splitlines()[0]
        raise UserError(f"torch cannot export this policy's network: {cause:.400}") from error
    assert program is not None
    model = program.model_proto.SerializeToString()
    session = _checked_session(model, policy, graph)
    write_file(target, model)
    sides = {"inputs": session.get_inputs(), "outputs": session.get_outputs()}
    return {side: [_describe(port) for port in ports] for side, ports in sides.items()}


def check_installed() -> None:
    for package in ("onnx", "onnxruntime", "onnxscript"):
        require(package, "onnx", "exporting needs ONNX with its runtime and onnxscript")


class _Graph(nn.Module):
    """`Policy._advance` from a flat list of tensors to another, each with its name."""

    def __init__(self, policy: Policy) -> None:
        super().__init__()
        self.actor, self.pipeline = policy.actor, policy.pipeline
        self._advance = policy._advance
        self._tree = next(examples(policy, _TRACED_ROWS))
        memory = policy._blank_memory(self._tree["observations"])
        if memory:
            self._tree |= memory
        else:
            del self._tree["episode_starts"]
        self._memory = list(memory)
        self.inputs = named_leaves(self._tree, "")
        with torch.no_grad():
            self.outputs = list(named_leaves(self._outputs(self._tree), ""))

    def forward(self, *flat: Tensor) -> tuple[Tensor, ...]:
        given = iter(flat)
        return tuple(leaves(self._outputs(apply(lambda _: next(given), self._tree))))

    def _outputs(self, tree: Nested) -> Nested:
        memory = {name: tree[name] for name in self._memory}
        masks, starts = tree.get("masks"), tree.get("episode_starts")
        actions, memory = self._advance(tree["observations"], masks, starts, memory)
        return {"actions": actions, **{f"next_{name}": x for name, x in memory.items()}}


def _checked_session(model: bytes, policy: Policy, graph: _Graph) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    try:
        session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
        agreed = [row for rows in _CHECKED_ROWS for row in _compare(session, policy, graph, rows)]
    except Exception as error:  # onnxruntime's errors share no class
        raise UserError(f"onnxruntime cannot run this policy's network: {error}") from error
    # Rounding may flip a choice between two that are all but equally likely.
    if sum(agreed) < 0.98 * len(agreed):
        raise UserError(
            f"onnxruntime acts unlike the policy on {agreed.count(False)} of {len(agreed)} "
            "observations, so nothing was written. Does the network draw random numbers, or keep "
            "a state of its own?"
        )
    return session


def _compare(session: Any, policy: Policy, graph: _Graph, rows: int) -> Iterator[bool]:
    """Whether each row's actions agree, with either side carrying its own memory."""
    policy.reset()
    feed = {name: x.new_zeros(rows, *x.shape[1:]).numpy() for name, x in graph.inputs.items()}
    for _, given in zip(range(_CHECKED_STEPS), examples(policy, rows), strict=False):
        wanted = policy.decide(
            given["observations"], True, given.get("masks"), given["episode_starts"]
        )
        feed |= {name: x.numpy() for name, x in named_leaves(given, "").items()}
        taken = {port.name: feed[port.name] for port in session.get_inputs()}
        got = dict(zip(graph.outputs, session.run(None, taken), strict=True))
        feed |= {name.removeprefix("next_"): x for name, x in got.items()}
        close = [
            np.isclose(got[name], x.numpy(), _TOLERANCE, _TOLERANCE).reshape(rows, -1)
            for name, x in named_leaves(wanted, "actions").items()
        ]
        yield from (bool(row.all()) for row in np.concatenate(close, axis=1))


def _describe(port: Any) -> str:
    kind = port.type.removeprefix("tensor(").removesuffix(")")
    kind = {"float": "float32", "double": "float64"}.get(kind, kind)
    return f"{port.name}: {kind} [{', '.join(map(str, ['batch', *port.shape[1:]]))}]"


@contextmanager
def _quietly() -> Iterator[None]:
    """The exporter warns of libraries that are absent and of its own deprecations."""
    previous = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(previous)

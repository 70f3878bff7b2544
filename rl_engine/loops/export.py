"""Exports a policy as an ONNX model that takes raw observations."""

import copy
import logging
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Box
from torch import Tensor, nn
from torch.distributions import Distribution

from rl_engine import backends
from rl_engine.envs import masking, space_layout
from rl_engine.envs.spaces import to_tensors
from rl_engine.errors import UserError, as_path, require
from rl_engine.loops.policy import AgentPolicy, Policy, fork
from rl_engine.nested import Nested, apply, leaves, named_leaves
from rl_engine.runs.disk import write_file
from rl_engine.runs.seeds import own_generators

_TRACED_ROWS = 3  # the exporter takes a size of 0 or 1 for a constant
_CHECKED_ROWS, _CHECKED_STEPS = (1, 64), 4
_TOLERANCE = 1e-3
_LARGEST_BOUND = 1000  # a Box's bound that is further out counts as infinite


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
    policy = copy_policy(policy).to("cpu")
    graph = _Graph(policy).eval()
    try:
        with _quietly(), _without_validation(), backends.use("torch"), torch.no_grad():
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
    """Raise `UserError` unless the packages that exporting needs are installed."""
    for package in ("onnx", "onnxruntime", "onnxscript"):
        require(package, "onnx", "exporting needs ONNX with its runtime and onnxscript")


class _Graph(nn.Module):
    """Wraps `Policy._forward` as a module from a flat list of named tensors to another."""

    def __init__(self, policy: Policy) -> None:
        super().__init__()
        self.actor, self.pipeline = policy.actor, policy.pipeline
        self._forward = policy._forward
        self._tree = next(example_steps(policy, _TRACED_ROWS))
        memory = policy._initial_memory(self._tree["observations"])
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
        actions, memory = self._forward(tree["observations"], masks, starts, memory)
        return {"actions": actions} | {f"next_{name}": x for name, x in memory.items()}


def _checked_session(model: bytes, policy: Policy, graph: _Graph) -> Any:
    """Load the model in onnxruntime, and raise `UserError` unless it acts like the policy."""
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
    """Yield whether each row's actions agree, while each side carries its own memory."""
    policy.reset()
    feed = {name: x.new_zeros(rows, *x.shape[1:]).numpy() for name, x in graph.inputs.items()}
    for _, given in zip(range(_CHECKED_STEPS), example_steps(policy, rows), strict=False):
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
    """Silence the exporter's warnings of absent libraries and of its own deprecations."""
    previous = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(previous)


@contextmanager
def _without_validation() -> Iterator[None]:
    """Turn off the checks of torch's distributions, which branch on values and cannot be traced."""
    previous = Distribution._validate_args
    Distribution.set_default_validate_args(False)
    try:
        yield
    finally:
        Distribution.set_default_validate_args(previous)


def copy_policy(policy: Policy) -> Policy:
    """Return a policy that shares nothing with this one."""
    # deepcopy refuses a tensor that has a history, such as the weight that weight_norm derives.
    kept = [x for layer in policy.actor.modules() for x in vars(layer).values()]
    memo = {id(x): x.detach().clone() for x in kept if isinstance(x, Tensor) and not x.is_leaf}
    other = fork(policy, seed=0)
    other.actor, other.pipeline = copy.deepcopy((policy.actor, policy.pipeline), memo)
    return other.to(policy.device)


def example_steps(policy: Policy, rows: int) -> Iterator[dict[str, Nested]]:
    """Yield made-up `observations`, `episode_starts` and, if the policy has any, `masks`."""
    random, starts = np.random.default_rng(rows), np.ones(rows, bool)
    while True:
        step = {"observations": _example_observations(policy, rows, random)}
        if masks := _example_masks(policy, policy.action_space, "masks", rows, random):
            step |= masks
        yield step | {"episode_starts": torch.from_numpy(starts)}
        starts = random.random(rows) < 0.3


def _example_observations(policy: Policy, rows: int, random: np.random.Generator) -> Nested:
    statistics: Iterator[Any] = iter(policy.pipeline.statistics)

    def draw(leaf: Any) -> np.ndarray:
        shape = (rows, *leaf.shape)
        if not isinstance(leaf, Box):
            sizes = np.reshape(masking.choices(leaf), leaf.shape)
            return random.integers(sizes, size=shape) + getattr(leaf, "start", 0)
        # Draw near the normaliser's mean, or its clip would make every observation the same.
        if space_layout.dtype_name(leaf) == "float32" and (seen := next(statistics, None)):
            return random.normal(seen.mean.numpy(), seen.var.sqrt().numpy(), shape)
        low, high = leaf.low.astype(float), leaf.high.astype(float)
        near = (abs(low) <= _LARGEST_BOUND) & (abs(high) <= _LARGEST_BOUND)
        within = random.uniform(np.where(near, low, 0), np.where(near, high, 0), shape)
        values = np.where(near, within, random.normal(size=shape).clip(low, high))
        return values if np.issubdtype(leaf.dtype, np.floating) else values.round()

    space = policy.observation_space
    return to_tensors(space, space_layout.per_leaf(draw, space))


def _example_masks(
    policy: Policy, space: Any, path: str, rows: int, random: np.random.Generator
) -> dict[str, Nested]:
    """Draw the masks under `path`, keyed by its last name. Every choice keeps an option."""
    name = path.rpartition(".")[2]
    if (parts := space_layout.parts(space)) is not None:
        found = {
            key: mask
            for key, part in parts.items()
            for mask in _example_masks(policy, part, f"{path}.{key}", rows, random).values()
        }
        return {name: found} if found else {}
    if path not in policy.masked:
        return {}
    draws = [random.random((rows, size)) for size in masking.choices(space)]
    masks = [x >= x.max(1, keepdims=True) / 2 for x in draws]
    return {name: torch.from_numpy(np.concatenate(masks, 1))}

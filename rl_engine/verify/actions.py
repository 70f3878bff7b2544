"""`sample_actions` and `action_logprob_entropy`: their oracle, inputs and cases."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rl_engine.ops import ActionLayout
from rl_engine.verify.compare import PRECISION, Against, error, in_fp64, result_dtype
from rl_engine.verify.inputs import LAYOUTS, Inputs, Maker
from rl_engine.verify.table import DTYPES, Case, Table

_LOPSIDED: Inputs = {"low": (2.0, -10.0, -0.35), "high": (6.0, 0.0, math.inf)}
LAYOUT = {
    "choice": ActionLayout(categories=(5,)),
    "choices": ActionLayout(categories=(3, 3, 1, 19, 2)),
    "bits": ActionLayout(bits=4),
    "reals": ActionLayout(reals=3),
    "clipped": ActionLayout(reals=3, **_LOPSIDED),
    "squashed": ActionLayout(reals=3, squash=True, **_LOPSIDED),
    "mixed": ActionLayout(categories=(4, 3), bits=2, reals=3, squash=True, **_LOPSIDED),
}


def _discrete(outputs: Tensor, layout: ActionLayout, allowed: Tensor | None) -> list[Tensor]:
    """The logits `[N, categories]` of each choice and bit, with -inf for what is forbidden."""
    parts = list(outputs[:, : layout.logits].split([*layout.categories, *[1] * layout.bits], 1))
    for i in range(len(layout.categories), len(parts)):
        parts[i] = torch.cat([torch.zeros_like(parts[i]), parts[i]], 1)
    if allowed is None:
        return parts
    flags = (allowed != 0).split([z.shape[1] for z in parts], 1)
    return [z.where(ok, -math.inf) for z, ok in zip(parts, flags, strict=True)]


def _normal(outputs: Tensor, layout: ActionLayout, log_std: Tensor | None) -> tuple[Tensor, Tensor]:
    """The means and the stds, each `[N, reals]`."""
    mean, given = outputs[:, layout.logits :].tensor_split([layout.reals], 1)
    return mean, (given.clamp(-20, 2) if log_std is None else log_std.expand_as(mean)).exp()


def oracle(
    outputs: Tensor,
    draws: Tensor,
    layout: ActionLayout,
    *,
    log_std: Tensor | None = None,
    allowed: Tensor | None = None,
) -> dict[str, Tensor]:
    mean, std = _normal(outputs, layout, log_std)
    u, normal = draws[:, layout.discrete :], torch.distributions.Normal(mean, std, False)
    logprobs, entropy = normal.log_prob(u).sum(1), normal.entropy().sum(1)
    if layout.squash:  # tanh's slope is 1 / cosh^2, and the entropy's draw is reparameterised.
        logprobs = logprobs + 2 * u.cosh().log().sum(1)
        entropy = entropy - 2 * (mean + std * ((u - mean) / std).detach()).cosh().log().sum(1)
    for part, z in enumerate(_discrete(outputs, layout, allowed)):
        log_p = z - z.logsumexp(1, keepdim=True)
        logprobs = logprobs + log_p.gather(1, draws[:, part, None].long())[:, 0]
        entropy = entropy - (log_p.exp() * log_p.where(z > -math.inf, 0.0)).sum(1)
    return {"logprobs": logprobs, "entropy": entropy}


def _controls(u: Tensor, layout: ActionLayout) -> Tensor:
    controls = u.tanh() if layout.squash else u.clone()
    for i, (low, high) in enumerate(zip(layout.low or (), layout.high or (), strict=True)):
        if math.isfinite(high - low):
            controls[:, i] = low + (controls[:, i] + 1) / 2 * (high - low)
        controls[:, i].clamp_(low, high)
    return controls


@torch.no_grad()
def judge(case: Case, op: Callable[..., Any], inputs: Inputs) -> dict[str, float]:
    """Checks each row against its own random numbers: all the uniform ones, then the normal."""
    policy, dtype = in_fp64(inputs), result_dtype(case)
    generator, deterministic = policy.pop("generator"), policy.pop("deterministic", False)
    outputs, layout, precision = policy["outputs"], policy["layout"], PRECISION[dtype]
    replay = torch.Generator(generator.device).set_state(generator.get_state())
    like: Inputs = {"dtype": dtype, "device": replay.device, "generator": replay}
    uniform = torch.rand(len(outputs), layout.discrete, **like).cpu()
    noise = torch.randn(len(outputs), layout.reals, **like).cpu() * (not deterministic)

    got = op(**inputs)
    if [x.dtype for x in got] != [torch.int64, dtype, dtype, dtype]:
        return {f"the outputs are {[x.dtype for x in got]}": math.inf}
    draws = got.draws.cpu().double()
    picks, u = draws.tensor_split([layout.discrete], 1)
    if not torch.equal(got.choices.cpu().double(), picks) or any(x.requires_grad for x in got):
        return {"choices and draws differ, or have a gradient": math.inf}

    misses = [0.0]
    for part, z in enumerate(_discrete(outputs, layout, policy.get("allowed"))):
        p, hit = z.softmax(1), torch.arange(z.shape[1]) == picks[:, part, None]
        if not (hit & (p > 0)).any(1).all():
            return {"a choice is forbidden or out of range": math.inf}
        upper, at = p.cumsum(1)[hit], uniform[:, part]
        miss = p.amax(1) - p[hit] if deterministic else (at - upper).maximum(upper - p[hit] - at)
        misses += miss.tolist()
    mean, std = _normal(outputs, layout, policy.get("log_std"))
    results = {
        "draws": (u.to(dtype), mean + std * noise),
        "controls": (got.controls, _controls(u, layout)),
        "logprobs": (got.logprobs, oracle(draws=draws, **policy)["logprobs"]),
    }
    errors = {name: error(*pair, precision, exact_zeros=False) for name, pair in results.items()}
    return errors | {"choices": max(misses) / precision}


def build_scored(
    make: Maker,
    rows: int = 21,
    *,
    actions: ActionLayout = LAYOUT["mixed"],
    own_std: bool = False,
    spread: float = 1.5,
    allowed: float | None = None,
    allowed_dtype: torch.dtype = torch.bool,
    banned: bool = False,
) -> Inputs:
    """Builds a policy, and actions that it could have drawn.

    `own_std` puts log stds among the outputs, some beyond the clamp. `allowed` is about the share
    of categories that are; the others' logits are NaN, or with `banned` -inf and not flagged.
    """
    logits, flags, picks = [], [torch.ones(rows, 0, dtype=torch.bool)], []
    for part, size in enumerate([*actions.categories, *[2] * actions.bits]):
        picks.append(make.integers((rows, 1), size))
        ok = make.flags((rows, size), 1.0 if allowed is None else allowed)
        flags.append(ok.scatter(1, picks[-1], True))
        z = make.normal((rows, size), spread)
        if part < len(actions.categories):
            logits.append(z.where(flags[-1], -math.inf if banned else math.nan))
        else:
            logits.append(z[:, 1:])
    mean = make.normal((rows, actions.reals), 0.8)
    log_std = make.uniform(mean.shape, -1.2, 2.6) if own_std else make.uniform(mean.shape[1:], -1.2)
    reals = mean + log_std.clamp(max=2).exp() * make.normal(mean.shape)
    inputs: Inputs = {
        "outputs": make.floats(torch.cat([*logits, mean, *[log_std] * own_std], 1)),
        "draws": make.floats(torch.cat([*picks, reals], 1), dtype=torch.float32),
        "layout": actions,
    }
    inputs["outputs"].requires_grad_()
    if actions.reals and not own_std:
        inputs["log_std"] = make.floats(log_std).requires_grad_()
    if allowed is not None and not banned:
        inputs["allowed"] = make.mask(torch.cat(flags, 1), allowed_dtype)
    return inputs


def build_sampled(make: Maker, *, deterministic: bool = False, **options: Any) -> Inputs:
    inputs = build_scored(make, **options)
    del inputs["draws"]
    generator = torch.Generator(make.device).manual_seed(int(make.integers((), 2**31)))
    return inputs | {"deterministic": deterministic, "generator": generator}


def add_policies(table: Table, **options: Any) -> None:
    """Adds the cases that every op over these distributions has."""

    def add(name: str, dtypes: tuple[torch.dtype, ...] = DTYPES[::3], **more: Any) -> None:
        table.add(name, dtypes, **options, **more)

    add("every_part", DTYPES, tag="quick", allowed=0.6)
    for name, actions in LAYOUT.items():
        add(name, actions=actions)
        if actions.discrete:
            add(f"{name}_allowed", actions=actions, allowed=0.5)
        if actions.reals:
            add(f"{name}_own_std", actions=actions, own_std=True)
    add("one_allowed", allowed=0.0)
    add("allowed_as_integers", allowed=0.6, allowed_dtype=torch.uint8)
    add("nothing_to_allow", actions=LAYOUT["reals"], allowed=0.6)
    add("inf_logits", allowed=0.5, banned=True)
    add("many_categories", actions=ActionLayout(categories=(1031,)), allowed=0.9)
    for rows in (0, 1, 3, 4, 5, 8, 9, 15, 16, 17, 259):  # Rows lie across a vector's lanes.
        add(f"rows_{rows}", DTYPES[:1], rows=rows, allowed=0.7)
    for layout in (*LAYOUTS, "expanded", "mixed"):
        add(f"{layout}_strides", DTYPES[:1], layout=layout, allowed=0.7)


SAMPLE_ACTIONS = Table("sample_actions", build_sampled, judge, kernels_on=("cpu",))
add_policies(SAMPLE_ACTIONS)
for name, actions in LAYOUT.items():
    SAMPLE_ACTIONS.add(f"{name}_deterministic", actions=actions, allowed=0.7, deterministic=True)
SAMPLE_ACTIONS.add("wide_spread", spread=80.0)

ACTION_LOGPROB_ENTROPY = Table(
    "action_logprob_entropy", build_scored, Against(oracle), kernels_on=()
)
add_policies(ACTION_LOGPROB_ENTROPY)
for unused in ("logprobs", "entropy"):
    ACTION_LOGPROB_ENTROPY.add(f"{unused}_unused", DTYPES[::3], unused=(unused,), allowed=0.7)

"""An action head that chooses an action part by part, and can point at entities."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from gymnasium import Space, spaces
from torch import Tensor, nn

from rl_engine import ops
from rl_engine.errors import UserError
from rl_engine.nested import Nested
from rl_engine.nn.entities import PointerHead
from rl_engine.nn.head import ActionHead
from rl_engine.nn.spaces import Path, find, part_at, replaced
from rl_engine.ops.actions.layout import bounds
from rl_engine.ops.perceptron.reference import ACTIVATIONS

_FIRST_GAIN = 0.01  # as for any policy's last layer, so that it starts nearly uniform


class _Stage(NamedTuple):
    """A part that is drawn on its own: one choice, one bit, or a whole Box."""

    path: Path
    """The path of its space, and then its index if that is a MultiDiscrete or a MultiBinary."""
    layout: ops.ActionLayout
    draws: slice
    flags: slice
    """Its columns among the masks."""


class AutoregressiveHead(ActionHead):
    """Draws each part of an action given those before it, in the space's order or in `order`.

    It reads `[N, width]` outputs that are `features` hidden units, not logits: `condition` gives
    the logits. Each part adds its embedding to those units for the parts after it; without
    `chained` none does. The entropy is the sum of the parts', given the draws before each.

    `pointers` maps a choice, by its dotted name, to the set of entities that its last options are.
    The outputs then begin with `[E, entity_size + 1]` numbers: the embedding of each of the `slots`
    of each set in turn, and a 1 if it is present.
    """

    def __init__(
        self,
        space: Space[Any],
        features: int,
        *,
        order: Sequence[str] = (),
        chained: bool = True,
        pointers: Mapping[str, int] | None = None,
        slots: Sequence[int] = (),
        entity_size: int = 0,
        activation: str = "tanh",
        state_dependent_std: bool = False,
        log_std_init: float = 0.0,
        squash: bool = False,
    ) -> None:
        super().__init__(
            space, state_dependent_std=state_dependent_std, log_std_init=log_std_init, squash=squash
        )
        if activation not in ACTIVATIONS:
            raise UserError(f"activation must be one of {ACTIVATIONS}; got {activation!r}")
        if pointers and (entity_size < 1 or not set(pointers.values()) <= set(range(len(slots)))):
            raise UserError("pointers need an entity_size, and slots for each set that they name")
        self.features, self.chained = features, chained
        self._entity_size, self._activation = entity_size, activation
        self._lay_out(space, tuple(slots) if pointers else ())
        self._order = self._ordered(order)
        self._pointers = {self._choice(name): i for name, i in (pointers or {}).items()}
        self._refitted: dict[object, AutoregressiveHead] = {}
        steps = []
        for i, stage in enumerate(self._stages):
            width = stage.layout.width(state_dependent_std=state_dependent_std)
            if i in self._pointers and (width := width - slots[self._pointers[i]]) < 0:
                raise UserError(
                    f"pointer: {_name(stage.path)} has {stage.layout.logits} options, which is "
                    f"fewer than the {slots[self._pointers[i]]} slots that it points at"
                )
            embedded = chained and i != self._order[-1]
            size = entity_size if i in self._pointers else 0
            steps.append(
                _StageLayers(stage.layout, features, width, size, log_std_init, embedded=embedded)
            )
        self.steps: Any = nn.ModuleList(steps)

    def condition(self, outputs: Tensor, draws: Tensor) -> Tensor:
        """Return each part's logits or Gaussian given the earlier `draws`, as the ops take them."""
        return self._joined(outputs, draws)

    def sample(
        self,
        outputs: Tensor,
        masks: Nested | None = None,
        *,
        deterministic: bool = False,
        generator: torch.Generator | None = None,
    ) -> ops.SampledActions:
        """Draw the parts in turn. With `deterministic`, each is the likeliest given the earlier."""
        how: dict[str, Any] = {"deterministic": deterministic, "generator": generator}
        if not self.chained:
            return super().sample(self._joined(outputs, None), masks, **how)
        allowed, (hidden, sets), drawn = self.allowed(masks), self._split(outputs), {}
        for i in self._order:
            stage, step, entities = self._stages[i], self.steps[i], sets.get(i)
            log_std = None
            if stage.layout.reals and self.log_std is not None:
                begin = stage.draws.start - self.layout.discrete
                log_std = self.log_std[begin : begin + stage.layout.reals]
            drawn[i] = ops.sample_actions(
                step(self._activate(hidden), entities),
                stage.layout,
                log_std=log_std,
                allowed=None if allowed is None or stage.layout.reals else allowed[:, stage.flags],
                **how,
            )
            hidden = step.add_draw(hidden, drawn[i].draws, entities)
        parts = [drawn[i] for i in range(len(drawn))]
        choices, controls, draws = (torch.cat([x[k] for x in parts], 1) for k in range(3))
        logprobs = torch.stack([x.logprobs for x in parts]).sum(0)
        return ops.SampledActions(choices, controls, draws, logprobs)

    def _fitted(self, slots: Sequence[int]) -> "AutoregressiveHead":
        """Return a head for sets of these sizes, with this one's weights and a `space` to match."""
        if not self._pointers or tuple(slots) == self._slots:
            return self
        key = tuple(slots), next(self.parameters()).device
        if key not in self._refitted:
            space = self.space
            for i, which in self._pointers.items():
                space = _grown(space, self._stages[i].path, slots[which] - self._slots[which])
            other = object.__new__(type(self))
            vars(other).update(vars(self), _refitted={})
            ActionHead.__init__(other, space, squash=self.layout.squash)
            other.to(key[1])._lay_out(space, key[0])
            other.steps, other.log_std = self.steps, self.log_std
            self._refitted = {key: other}
        return self._refitted[key]

    def _lay_out(self, space: Space[Any], slots: tuple[int, ...]) -> None:
        """Split `space` into stages, in the layout's order. `_order` has the order of drawing."""
        self.space, self._slots, self.gives_views = space, slots, False
        self.width = sum(slots) * (self._entity_size + 1) + self.features
        whole: Any = self.layout
        self._stages: list[_Stage] = []
        flag = 0
        for part in self._parts:
            if not part.mask_size:
                ends = {side: getattr(whole, side)[part.columns] for side in ("low", "high")}
                own = ops.ActionLayout(reals=math.prod(part.shape), squash=whole.squash, **ends)
                draws = slice(
                    *(whole.discrete + x for x in (part.columns.start, part.columns.stop))
                )
                self._stages.append(_Stage(part.path, own, draws, slice(0)))
                continue
            for k, column in enumerate(range(part.columns.start, part.columns.stop)):
                sizes = whole.categories[column : column + 1]
                own = ops.ActionLayout(categories=sizes, bits=int(not sizes))
                flags = slice(flag, flag := flag + own.logits + own.bits)
                path = (*part.path, str(k)) if part.shape else part.path
                self._stages.append(_Stage(path, own, slice(column, column + 1), flags))

    def _named(self, name: str, setting: str) -> list[int]:
        """Return the stages of a part of the space, or of one element of it."""
        known = [stage.path for stage in self._stages]
        path = find(self.space, name, setting, "actions", also=known)
        return [i for i in self._as_nested() if known[i][: len(path)] == path]

    def _as_nested(self) -> list[int]:
        paths = [stage.path for stage in self._stages]
        starts = [part.path for part in self._in_order]
        return [
            i for start in starts for i, path in enumerate(paths) if path[: len(start)] == start
        ]

    def _ordered(self, order: Sequence[str]) -> list[int]:
        first = [i for name in order for i in self._named(name, "action_order")]
        return list(dict.fromkeys([*first, *self._as_nested()]))

    def _choice(self, name: str) -> int:
        found = self._named(name, "pointer")
        if len(found) != 1 or not self._stages[found[0]].layout.categories:
            choices = [_name(x.path) for x in self._stages if x.layout.categories]
            raise UserError(
                f"pointer: {name} must be a Discrete or one element of a MultiDiscrete; "
                f"{self.space} has {', '.join(choices) or 'none'}"
            )
        return found[0]

    def _split(self, outputs: Tensor) -> tuple[Tensor, dict[int, Tensor]]:
        """Return the hidden units, and each pointer's entities `[N, E, entity_size + 1]`."""
        if outputs.ndim != 2 or outputs.shape[1] != self.width:
            raise UserError(f"outputs must have shape [N, {self.width}]; got {list(outputs.shape)}")
        if not self._pointers:
            return outputs, {}
        table, hidden = outputs.split([self.width - self.features, self.features], 1)
        table = table.unflatten(1, (sum(self._slots), self._entity_size + 1))
        edges = list(itertools.accumulate(self._slots, initial=0))
        return hidden, {i: table[:, edges[k] : edges[k + 1]] for i, k in self._pointers.items()}

    def _joined(self, outputs: Tensor, draws: Tensor | None) -> Tensor:
        (hidden, sets), found = self._split(outputs), {}
        for i in self._order:
            found[i] = self.steps[i](self._activate(hidden), sets.get(i))
            if draws is not None:
                hidden = self.steps[i].add_draw(
                    hidden, draws[:, self._stages[i].draws], sets.get(i)
                )
        parts = [(found[i], stage.layout) for i, stage in enumerate(self._stages)]
        if self.log_std is not None or not self.layout.reals:
            return torch.cat([x for x, _ in parts], 1)
        stds = [x[:, own.reals :] for x, own in parts if own.reals]
        return torch.cat([x[:, : own.width()] for x, own in parts] + stds, 1)

    def _activate(self, hidden: Tensor) -> Tensor:
        return getattr(F, self._activation)(hidden)


class _StageLayers(nn.Module):
    """A stage's weights, none of which depends on the number of entities."""

    def __init__(
        self,
        layout: ops.ActionLayout,
        features: int,
        width: int,
        entity_size: int,
        log_std_init: float,
        *,
        embedded: bool,
    ) -> None:
        """`width` counts its outputs other than entities. Later stages see it if `embedded`."""
        super().__init__()
        self._layout, self._options = layout, 0 if layout.reals else width + layout.bits
        self.own = nn.Linear(features, width) if width else None
        self.pointer = PointerHead(features, entity_size) if entity_size else None
        for last in filter(None, (self.own, self.pointer.query if self.pointer else None)):
            nn.init.orthogonal_(last.weight, _FIRST_GAIN)
            nn.init.zeros_(last.bias)
        if self.own is not None and layout.reals:
            self.own.bias.data[layout.reals :] = log_std_init
        self.embedding = None
        if embedded:
            self.embedding = nn.Linear(self._options + layout.reals + entity_size, features, False)
            # Each draw moves the units about as far as the observation does.
            nn.init.normal_(self.embedding.weight, std=(layout.reals + entity_size or 1) ** -0.5)

    def forward(self, hidden: Tensor, entities: Tensor | None) -> Tensor:
        parts = [] if self.own is None else [self.own(hidden)]
        if self.pointer is not None and entities is not None:
            parts.append(self.pointer(hidden, entities[..., :-1], entities[..., -1]))
        return parts[0] if len(parts) == 1 else torch.cat(parts, 1)

    def add_draw(self, hidden: Tensor, draws: Tensor, entities: Tensor | None) -> Tensor:
        """Add the embedding of what was drawn to `hidden`.

        A real is embedded as the env gets it, and a pointer as its entity rather than its slot.
        """
        if self.embedding is None:
            return hidden
        draws = draws.detach().nan_to_num(0.0)  # A row that no loss counts may hold anything.
        if self._layout.reals:
            seen = draws.tanh() if self._layout.squash else draws
            table: Any = bounds(self._layout, draws)
            low, high = ((table[i] - table[0]) / table[1].clamp(min=1e-30) for i in (2, 3))
            return hidden + self.embedding(seen.clamp(low, high).to(hidden.dtype))
        count = self._options + (0 if entities is None else entities.shape[1])
        seen = (draws == torch.arange(count, device=draws.device)).to(hidden.dtype)
        if entities is not None:
            own, slot = seen.split([self._options, entities.shape[1]], 1)
            chosen = entities[..., :-1].where((slot * entities[..., -1])[..., None] != 0, 0).sum(1)
            seen = torch.cat([own, chosen], 1)
        return hidden + self.embedding(seen)


def _name(path: Path) -> str:
    return ".".join(path) or "actions"


def _grown(space: Space[Any], path: Path, more: int) -> Space[Any]:
    """Return `space` with `more` options in the choice at `path`."""
    indexed = bool(path) and isinstance(part_at(space, path[:-1]), spaces.MultiDiscrete)
    home = path[:-1] if indexed else path
    leaf: Any = part_at(space, home)
    sizes = (leaf.nvec if indexed else leaf.n[None]).astype("int64")
    sizes.flat[int(path[-1]) if indexed else 0] += more
    if sizes.min() < 1:
        raise UserError(f"{_name(path)} points at a set with no slots, so it has no option left")
    if indexed:
        return replaced(space, home, spaces.MultiDiscrete(sizes, leaf.dtype, start=leaf.start))
    extra = {} if leaf.dtype == "int64" else {"dtype": leaf.dtype}  # which older Gymnasium lacks
    return replaced(space, home, spaces.Discrete(sizes[0], start=leaf.start, **extra))

"""The networks of VDN and QMIX: each agent's recurrent Q-network, and QMIX's mixer."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rl_engine.errors import UserError
from rl_engine.nested import Nested, apply, leaves
from rl_engine.nn.layers import MLP, concat
from rl_engine.nn.team import TeamNetwork, Teams
from rl_engine.nn.user_module import ModuleSource
from rl_engine.ops import SampledActions
from rl_engine.ops.derivatives import guard, refuse_second_order, refuse_transforms


class AgentValues(nn.Module):
    """Gives each agent's value for each of its actions, from the agent's own history.

    Each team has an MLP, a GRU and a linear layer, or with a `memory_size` of 0 only the MLP.

    An agent's state is its memory, and then its last choice counted from 1, so that zeros begin an
    episode. Values and masks are padded to the most actions that any agent has.
    """

    def __init__(
        self,
        teams: Teams,
        observation_space: Any,
        action_space: Any,
        *,
        hidden_sizes: Sequence[int] = (64,),
        activation: str = "relu",
        memory_size: int = 64,
        agent_ids: bool = True,
        last_action: bool = True,
        module: ModuleSource | None = None,
    ) -> None:
        super().__init__()
        self._teams = [
            _TeamValues(name, teams, observation_space, action_space, module) for name in teams
        ]
        for team in self._teams:
            layout = team.head.layout
            if (len(layout.categories), layout.bits, layout.reals) != (1, 0, 0):
                raise UserError(
                    f"VDN and QMIX need one Discrete action for each agent, but that of "
                    f"{teams[team.name][0]!r} is {team.action_space}. Use mat, mappo or ippo"
                )
            team.build(hidden_sizes, activation, memory_size, agent_ids, last_action)
        self.teams = nn.ModuleList(self._teams)
        self.agents = sum(team.count for team in self._teams)
        self.choices = max(team.head.width for team in self._teams)
        self.memory_size, self._stateful = memory_size, memory_size > 0 or last_action

    def forward(
        self, observations: Mapping[str, Nested], last: Tensor, memory: Tensor, starts: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the values `[L, N, A, choices]` of N sequences, and the memory after each step.

        `last [L, N, A]` holds the last choices, and `memory [N, A, H]` is from before the first
        step. Neither counts where `starts [L, N, A]` is set.
        """
        last, values, memories = last.masked_fill(starts, 0), [], []
        for team in self._teams:
            own = team.columns
            its, after = team(observations, last[..., own], memory[:, own], starts[..., own])
            values.append(self._padded(its))
            memories.append(after)
        return concat(values, 2), concat(memories, 2)

    def allowed(self, masks: Mapping[str, Nested] | None, lead: Sequence[int]) -> Tensor | None:
        """Return the masks as `[*lead, A, choices]`, or None if every column is allowed."""
        found = [team.allowed(masks, len(lead)) for team in self._teams]
        even = all(team.head.width == self.choices for team in self._teams)
        if even and all(x is None for x in found):
            return None
        device, parts = self._teams[0].places.device, []
        for team, given in zip(self._teams, found, strict=True):
            shape = *lead, team.count, team.head.width
            own = torch.ones(shape, dtype=torch.bool, device=device) if given is None else given
            parts.append(self._padded(own))
        return concat(parts, len(lead))

    def actions(self, choices: Tensor) -> dict[str, Nested]:
        """Return the choices `[B, A]` as an env takes them."""
        found = {}
        for team in self._teams:
            own = choices[:, team.columns].reshape(-1, 1)
            none = own.new_empty((len(own), 0), dtype=torch.float32)
            sampled = SampledActions(own, none, none, none)
            found[team.name] = team.by_agent(team.head.actions(sampled))
        return found

    def blank_state(self, rows: int) -> Tensor:
        return self._teams[0].places.new_zeros((rows, self.agents, self.memory_size + 1))

    def initial_state(self, rows: int) -> Tensor | None:
        """Return zeros `[rows, A, S]`, or None if the agents keep nothing from step to step."""
        return self.blank_state(rows) if self._stateful else None

    def step(
        self, observations: Mapping[str, Nested], masks: Mapping[str, Nested] | None, state: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return one step's values `[B, A, choices]`, -inf where forbidden, and the memories."""
        fresh = state.new_zeros((1, *state.shape[:2]), dtype=torch.bool)
        values, memories = self(
            _in_time(observations), state[None, ..., -1], state[..., :-1], fresh
        )
        allowed = self.allowed(masks, state.shape[:1])
        return values[0] if allowed is None else values[0].where(allowed, -math.inf), memories[0]

    @staticmethod
    def state_after(memories: Tensor, choices: Tensor, acting: Tensor | None) -> Tensor:
        """Return the state after a step. It is zeros for an agent that is not in the game."""
        state = torch.cat([memories, (choices + 1)[..., None].to(memories.dtype)], 2)
        return state if acting is None else state.where(acting[..., None], 0.0)

    @torch.no_grad()
    def decide(
        self,
        observations: Mapping[str, Nested],
        masks: Mapping[str, Nested] | None = None,
        state: Tensor | None = None,
        *,
        acting: Tensor | None = None,
        deterministic: bool,
        generator: torch.Generator | None = None,
    ) -> tuple[dict[str, Nested], Tensor | None]:
        """Return the best actions, or draws from the softmax of the values, and the next state.

        An agent that is not `acting` keeps its state, so the agents may be asked one at a time.
        """
        if state is None:
            state = self.blank_state(len(leaves(observations)[0]))
        values, memories = self.step(observations, masks, state)
        if not deterministic:
            noise = torch.empty_like(values).exponential_(generator=generator)
            values = values - noise.clamp(min=1e-30).log()
        choices = values.argmax(2)
        after = self.state_after(memories, choices, None)
        if acting is not None:
            after = after.where(acting[..., None], state)
        return self.actions(choices), after if self._stateful else None

    def _padded(self, x: Tensor) -> Tensor:
        return x if x.shape[-1] == self.choices else F.pad(x, (0, self.choices - x.shape[-1]))


class _TeamValues(TeamNetwork):
    """One team's Q-network."""

    places: Tensor
    ids: Tensor

    def build(
        self, hidden: Sequence[int], activation: str, memory: int, ids: bool, last_action: bool
    ) -> None:
        choices = self.head.width
        places = torch.arange(1, choices * last_action + 1, dtype=torch.float32)
        own = torch.eye(self.count, self.count if ids and self.count > 1 else 0).float()
        self.register_buffer("places", places, False)
        self.register_buffer("ids", own, False)
        inputs = self.encoder.features + len(places) + own.shape[1]
        self.mlp = MLP([inputs, *hidden, 3 * memory or choices], activation=activation)
        self.gru = GRU(memory) if memory else None
        self.out = MLP([memory, choices]) if memory else nn.Identity()

    def forward(
        self, observations: Mapping[str, Nested], last: Tensor, memory: Tensor, starts: Tensor
    ) -> tuple[Tensor, Tensor]:
        lead = last.shape
        extras = (last[..., None] == self.places).to(self.ids.dtype), self.ids.expand(*lead, -1)
        x = self.mlp(torch.cat([self.features(observations, 2), *extras], 3))
        if self.gru is None:
            return x, x[..., :0]
        after = self.gru(x.flatten(1, 2), memory.flatten(0, 1), starts.flatten(1))
        after = after.unflatten(1, lead[1:])
        return self.out(after), after


def _in_time(observations: Nested) -> Nested:
    return apply(lambda x: x[None], observations)


class MonotonicMixer(nn.Module):
    """QMIX's mixing network (Rashid et al., 2018), which turns the agents' values into the team's.

    The team's value never falls when an agent's rises, so each agent's best action is also the
    team's. The mixer is an ELU layer of `size` and a linear layer. Hypernetworks make their weights
    from the state, and the weights' signs are dropped.
    """

    def __init__(self, agents: int, features: int, *, size: int = 32, hidden: int = 64) -> None:
        super().__init__()
        self.first = MLP([features, hidden, agents * size], activation="relu")
        self.bias = MLP([features, size])
        self.second = MLP([features, hidden, size], activation="relu")
        self.value = MLP([features, size, 1], activation="relu")

    def forward(self, values: Tensor, states: Tensor) -> Tensor:
        """Mix `values [..., agents]` into the team's `[...]`, given `states [..., features]`."""
        weights = self.first(states).abs().unflatten(-1, (values.shape[-1], -1))
        mixed = F.elu((values[..., None] * weights).sum(-2) + self.bias(states))
        return torch.linalg.vecdot(mixed, self.second(states).abs()) + self.value(states)[..., 0]


_NAME = "The agents' GRU"


class GRU(nn.Module):
    """A GRU over whole sequences, as one node of the autograd graph. It has no input layer.

    The caller computes the inputs' share of the gates for all steps at once. The gates' slopes and
    the weight's gradient are also computed at once, which leaves one matrix product and a few small
    ops for each step.
    """

    def __init__(self, size: int) -> None:
        super().__init__()
        bound = 1 / math.sqrt(size)
        self.weight = nn.Parameter(torch.empty(3 * size, size).uniform_(-bound, bound))
        # Only the candidate has a bias. One for a gate would repeat the input layer's.
        self.bias = nn.Parameter(torch.empty(size).uniform_(-bound, bound))

    def forward(self, inputs: Tensor, state: Tensor, starts: Tensor) -> Tensor:
        """Return the states `[L, M, H]` that follow `state [M, H]`, which gets no gradient.

        `inputs [L, M, 3H]` feed the reset gate, the update gate and the candidate. The state is
        cleared before each step that `starts [L, M]` marks.
        """
        kept = (~starts)[..., None].to(inputs.dtype)
        trained = inputs, self.weight, self.bias
        refuse_transforms(_NAME, *trained)
        return guard(_Scan.apply(*trained, state.detach(), kept), *trained, first_order=_NAME)


class _Scan(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor, state: Tensor, kept: Tensor
    ) -> Tensor:
        size, transposed = len(bias), weight.T
        gates = inputs.clone(memory_format=torch.contiguous_format)
        gates[..., 2 * size :] = bias
        before, candidates, after = (inputs.new_empty(len(inputs), *state.shape) for _ in range(3))
        given = inputs[..., 2 * size :], kept, before, candidates, after
        parts = gates, gates[..., : 2 * size], *gates.split(size, 2), *given
        for every, both, reset, update, recalled, x, keep, old, new, out in zip(
            *(part.unbind() for part in parts), strict=True
        ):
            every.addmm_(torch.mul(state, keep, out=old), transposed)
            both.sigmoid_()
            torch.addcmul(x, reset, recalled, out=new).tanh_()
            state = torch.lerp(new, old, update, out=out)
        ctx.save_for_backward(weight, gates, before, candidates, kept)
        return after

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_order(_NAME, upstream)
        weight, gates, before, candidates, kept = ctx.saved_tensors
        size = weight.shape[1]
        reset, update, recalled = gates.split(size, 2)
        # The slope of each new state in what enters its gates. The loop makes them gradients.
        slopes = torch.empty_like(gates)
        to_reset, to_update, to_recalled = slopes.split(size, 2)
        share = 1 - update
        to_candidate = torch.ops.aten.tanh_backward(share, candidates)
        torch.mul(to_candidate, reset, out=to_recalled)
        torch.mul(to_recalled, recalled, out=to_reset).addcmul_(to_reset, reset, value=-1)
        torch.sub(before, candidates, out=to_update).mul_(share.mul_(update))

        totals = upstream.clone(memory_format=torch.contiguous_format)
        steps, by_gate = totals.unbind(), slopes.unflatten(2, (3, size))
        parts = steps, totals[:, :, None], slopes, by_gate, update, kept
        rows = list(zip(*parts, strict=True))
        for t in reversed(range(len(rows))):
            total, column, slope, each, carried, keep = rows[t]
            each.mul_(column)
            if t:
                steps[t - 1].addcmul_((total * carried).addmm_(slope, weight), keep)
        d_weight, d_bias = slopes.flatten(0, 1).T @ before.flatten(0, 1), to_recalled.sum((0, 1))
        torch.mul(to_candidate, totals, out=to_recalled)
        return slopes, d_weight, d_bias, None, None

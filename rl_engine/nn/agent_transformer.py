"""The multi-agent transformer (Wen et al., 2022), whose sequence is the agents of one step.

Its blocks work on `[N, A, size]`, and a mask `seen [N, 1, A, A]` says whom each agent attends to.
"""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rl_engine import ops
from rl_engine.nested import Nested
from rl_engine.nn.layers import concat
from rl_engine.nn.team import TeamNetwork, Teams
from rl_engine.nn.user_module import ModuleSource
from rl_engine.ops.actions.layout import is_bounded


class JointAction(NamedTuple):
    """The actions of all agents at one step."""

    actions: dict[str, Nested]
    """`{team: [B, A_team, ...]}`, as an env takes them."""
    draws: dict[str, Tensor]
    """The actions in the form that the losses take."""
    logprobs: Tensor
    """`[B, A]`: the log-prob of each agent's action, given those of the agents before it."""


class AgentTransformer(nn.Module):
    """An encoder over all agents' observations, and a decoder that picks their actions in turn.

    Each team has its own layers for what goes in and comes out. An agent that is not `present` is
    not attended to and passes on the action before its own, just as if it did not exist.
    """

    def __init__(
        self,
        teams: Teams,
        observation_space: Any,
        action_space: Any,
        *,
        size: int = 64,
        heads: int = 1,
        layers: int = 1,
        agent_ids: bool = True,
        module: ModuleSource | None = None,
        **head: Any,
    ) -> None:
        """`head` is for each team's `ActionHead`."""
        super().__init__()
        self.members = [
            _TeamLayers(name, teams, observation_space, action_space, module, **head)
            for name in teams
        ]
        for team in self.members:
            team.build(size, agent_ids)
        self.teams = nn.ModuleList(self.members)
        self.agents = sum(team.count for team in self.members)
        self._encoder = [_EncoderBlock(size, heads) for _ in range(layers)]
        self._decoder = [_DecoderBlock(size, heads) for _ in range(layers)]
        self.encoder, self.decoder = nn.ModuleList(self._encoder), nn.ModuleList(self._decoder)
        self.first_token = nn.Parameter(torch.randn(size))
        self.critic = _output_layers(size, 1)

    def encode(self, observations: Mapping[str, Nested], present: Tensor | None) -> Tensor:
        """Return encodings `[N, A, size]`. `present` is `[N, A]`, or None if all agents are."""
        x = concat([team.observe(observations) for team in self.members], 1)
        seen = None if present is None else self._visible(present)
        for block in self._encoder:
            x = block(x, seen)
        return x

    def values(self, encoded: Tensor) -> Tensor:
        """Return each agent's estimate `[N, A]` of the team's value."""
        return self.critic(encoded)[..., 0]

    def outputs(
        self, encoded: Tensor, draws: Mapping[str, Tensor], present: Tensor | None
    ) -> dict[str, Tensor]:
        """Return the heads' inputs `{team: [N, A_team, width]}`, given earlier agents' `draws`."""
        tokens = concat([team.tokens(draws[team.name], slice(None)) for team in self.members], 1)
        x = torch.cat([self.first_token.expand(len(tokens), 1, -1), tokens[:, :-1]], 1)
        seen = None
        if present is not None:
            places = torch.arange(1, self.agents + 1, device=present.device)
            latest = F.pad((present * places).cummax(1).values, (1, -1))
            x = x.take_along_dim(latest[..., None], 1)
            seen = self._visible(present).tril()
        for block in self._decoder:
            x = block(x, encoded, seen)
        return {team.name: team.policy(x[:, team.columns]) for team in self.members}

    @torch.no_grad()
    def sample(
        self,
        encoded: Tensor,
        masks: Mapping[str, Nested] | None,
        present: Tensor | None,
        *,
        deterministic: bool = False,
        generator: torch.Generator | None = None,
    ) -> JointAction:
        """Draw the agents' actions in turn. With cached keys and values, each is one position."""
        caches = [block.begin(encoded) for block in self._decoder]
        token = self.first_token.expand(len(encoded), 1, -1)
        seen = None if present is None else self._visible(present)
        actions, draws, logprobs = {}, {}, []
        for team in self.members:
            head, allowed, picks = team.head, team.allowed(masks, 1), []
            for member, agent in enumerate(range(team.columns.start, team.columns.stop)):
                x, here = token, slice(agent, agent + 1)
                for block, cache in zip(self._decoder, caches, strict=True):
                    x = block.step(x, cache, agent, seen)
                pick = ops.sample_actions(
                    team.policy(x[:, 0]),
                    head.layout,
                    log_std=head.log_std,
                    allowed=None if allowed is None else allowed[:, member].contiguous(),
                    deterministic=deterministic,
                    generator=generator,
                )
                picks.append(pick)
                if agent + 1 < self.agents:
                    own = team.tokens(pick.draws[:, None], slice(member, member + 1))
                    token = own if present is None else own.where(present[:, here, None], token)
            parts = ops.SampledActions(*(torch.stack(x, 1) for x in zip(*picks, strict=True)))
            rows = ops.SampledActions(*(x.flatten(0, 1) for x in parts))
            actions[team.name], draws[team.name] = team.by_agent(head.actions(rows)), parts.draws
            logprobs.append(parts.logprobs)
        return JointAction(actions, draws, concat(logprobs, 1))

    def initial_state(self, rows: int) -> None:
        """Return None, since there is no memory."""

    @torch.no_grad()
    def decide(
        self,
        observations: Mapping[str, Nested],
        masks: Mapping[str, Nested] | None = None,
        state: None = None,
        *,
        acting: Tensor | None = None,
        deterministic: bool,
        generator: torch.Generator | None = None,
    ) -> tuple[dict[str, Nested], None]:
        """Return actions for an env, and no state."""
        present = presence_mask(acting)
        encoded = self.encode(observations, present)
        joint = self.sample(
            encoded, masks, present, deterministic=deterministic, generator=generator
        )
        return joint.actions, None

    def _visible(self, present: Tensor) -> Tensor:
        """Return the mask `[N, 1, A, A]`. An absent agent sees itself, so no softmax is empty."""
        own = torch.eye(self.agents, dtype=torch.bool, device=present.device)
        return present[:, None, None] | own


def presence_mask(present: Tensor | None) -> Tensor | None:
    """Return `present`, or None if all agents are, which lets attention run without a mask.

    A tensor on a GPU is not checked, since that would wait for the device.
    """
    return None if present is None or (present.is_cpu and present.all()) else present


class _TeamLayers(TeamNetwork):
    """One team's input embeddings and policy layers."""

    owners: Tensor
    categories: Tensor
    limits: Tensor

    def build(self, size: int, agent_ids: bool) -> None:
        layout = self.head.layout
        sizes = [*layout.categories, *[2] * layout.bits]
        owners = [part for part, n in enumerate(sizes) for _ in range(n)]
        categories = [float(category) for n in sizes for category in range(n)]
        # Later agents see a real action as the env takes it, which is within its bounds.
        bounds = zip(layout.low or (), layout.high or (), strict=True)
        limits = [(-1.0, 1.0) if is_bounded(*pair) else pair for pair in bounds]
        self.register_buffer("owners", torch.tensor(owners, dtype=torch.int64), False)
        self.register_buffer("categories", torch.tensor(categories), False)
        self.register_buffer("limits", torch.tensor(limits).view(-1, 2).T, False)
        self.observed = _linear(self.encoder.features, size, math.sqrt(2))
        self.acted = _linear(len(owners) + layout.reals, size, math.sqrt(2))
        self.observed_norm, self.acted_norm = nn.LayerNorm(size), nn.LayerNorm(size)
        self.policy = _output_layers(size, self.head.width)
        self.ids = nn.Parameter(0.1 * torch.randn(2, self.count, size)) if agent_ids else None

    def observe(self, observations: Mapping[str, Nested]) -> Tensor:
        x = self.observed(self.features(observations, 1))
        return self.observed_norm(F.gelu(x if self.ids is None else x + self.ids[0]))

    def tokens(self, draws: Tensor, members: slice) -> Tensor:
        """Embed the `draws` of these members as `[N, members, size]`."""
        layout, parts = self.head.layout, []
        if layout.discrete:
            parts.append((draws.index_select(2, self.owners) == self.categories).to(draws.dtype))
        if layout.reals:
            reals = draws[..., layout.discrete :]
            parts.append(reals.tanh() if layout.squash else reals.clamp(*self.limits))
        x = self.acted(concat(parts, 2))
        return self.acted_norm(F.gelu(x if self.ids is None else x + self.ids[1, members]))


def _output_layers(size: int, outputs: int) -> nn.Sequential:
    hidden = _linear(size, size, math.sqrt(2)), nn.GELU(), nn.LayerNorm(size)
    return nn.Sequential(*hidden, _linear(size, outputs, 0.01))


_BRANCH_GAIN = 0.01  # of a branch's last layer, so that each block begins near the identity


def _linear(inputs: int, outputs: int, gain: float) -> nn.Linear:
    layer = nn.Linear(inputs, outputs)
    nn.init.orthogonal_(layer.weight, gain)
    nn.init.zeros_(layer.bias)
    return layer


class _ResidualAttention(nn.Module):
    """Attends with queries, keys and values that are already projected, and adds that to `x`."""

    def __init__(self, size: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.out, self.norm = _linear(size, size, _BRANCH_GAIN), nn.LayerNorm(size)

    def forward(
        self, x: Tensor, q: Tensor, k: Tensor, v: Tensor, seen: Tensor | None, causal: bool = False
    ) -> Tensor:
        if k.shape[1] > 1:  # A lone key gets all of the weight.
            q, k, v = (part.unflatten(2, (self.heads, -1)).transpose(1, 2) for part in (q, k, v))
            v = F.scaled_dot_product_attention(q, k, v, seen, is_causal=causal and seen is None)
            v = v.transpose(1, 2).flatten(2)
        return self.norm(x + self.out(v))


class _FeedForward(nn.Module):
    def __init__(self, size: int) -> None:
        super().__init__()
        self.first, self.second = (
            _linear(size, size, math.sqrt(2)),
            _linear(size, size, _BRANCH_GAIN),
        )
        self.norm = nn.LayerNorm(size)

    def forward(self, x: Tensor) -> Tensor:
        return self.norm(x + self.second(F.gelu(self.first(x))))


class _EncoderBlock(nn.Module):
    def __init__(self, size: int, heads: int) -> None:
        super().__init__()
        self.project = _linear(size, 3 * size, 1.0)
        self.attend, self.feed = _ResidualAttention(size, heads), _FeedForward(size)

    def forward(self, x: Tensor, seen: Tensor | None) -> Tensor:
        return self.feed(self.attend(x, *self.project(x).chunk(3, 2), seen))


class _DecoderCache(NamedTuple):
    """A decoder block's cache while the agents of one step act."""

    encoded: Tensor
    queries: Tensor
    own: Tensor
    """`[N, A, 3 * size]`: the first attention's projections so far."""
    recalled: Tensor
    """`[N, A, 2 * size]`: the second's keys and values so far."""


class _DecoderBlock(nn.Module):
    """A block in which earlier actions attend to each other, and then the encodings to them."""

    def __init__(self, size: int, heads: int) -> None:
        super().__init__()
        self.project, self.attend = _linear(size, 3 * size, 1.0), _ResidualAttention(size, heads)
        self.ask, self.offer = _linear(size, size, 1.0), _linear(size, 2 * size, 1.0)
        self.recall, self.feed = _ResidualAttention(size, heads), _FeedForward(size)

    def forward(self, x: Tensor, encoded: Tensor, seen: Tensor | None) -> Tensor:
        x = self.attend(x, *self.project(x).chunk(3, 2), seen, causal=True)
        x = self.recall(encoded, self.ask(encoded), *self.offer(x).chunk(2, 2), seen, causal=True)
        return self.feed(x)

    def begin(self, encoded: Tensor) -> _DecoderCache:
        rows, agents, size = encoded.shape
        room = (encoded.new_empty((rows, agents, n * size)) for n in (3, 2))
        return _DecoderCache(encoded, self.ask(encoded), *room)

    def step(self, x: Tensor, cache: _DecoderCache, agent: int, seen: Tensor | None) -> Tensor:
        """Run `forward` for one agent's `x [N, 1, size]`, after the earlier agents have run."""
        here, so_far = slice(agent, agent + 1), slice(agent + 1)
        seen = None if seen is None else seen[:, :, here, so_far]
        cache.own[:, here] = self.project(x)
        q, k, v = cache.own[:, so_far].chunk(3, 2)
        cache.recalled[:, here] = self.offer(self.attend(x, q[:, here], k, v, seen))
        offered = cache.recalled[:, so_far].chunk(2, 2)
        return self.feed(
            self.recall(cache.encoded[:, here], cache.queries[:, here], *offered, seen)
        )

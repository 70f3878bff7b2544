import math

import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given, seed, settings
from hypothesis import strategies as st

from rl_engine import nn
from rl_engine.errors import UserError

OBSERVED = spaces.Dict(
    goal=spaces.Box(-1, 1, (2,)),
    units=spaces.Box(-1, 1, (4, 3)),
    units_mask=spaces.MultiBinary(4),
    items=spaces.Box(0, 255, (2, 5), np.uint8),
)


def shaken(module):
    """With weights far from the nearly uniform start, which would hide a fault."""
    generator = torch.Generator().manual_seed(1)
    for p in module.parameters():
        p.data += 0.3 * torch.randn(p.shape, generator=generator)
    return module


def observations(rows, slots=4):
    random = torch.Generator().manual_seed(rows)
    return {
        "goal": torch.randn(rows, 2, generator=random),
        "units": torch.randn(rows, slots, 3, generator=random),
        "units_mask": torch.randint(2, (rows, slots), generator=random),
        "items": torch.randint(256, (rows, 2, 5), generator=random).byte(),
    }


def by_loops(encoder, entities, context):
    """One row's present entities, token by token and head by head, in fp64."""
    w = {name: x.double() for name, x in encoder.state_dict().items()}

    def linear(name, x, i=""):
        return w[f"{name}.weight{i}"] @ x + w[f"{name}.bias{i}"]

    def norm(name, x):
        unit = (x - x.mean()) / (x.var(correction=0) + 1e-5).sqrt()
        return unit * w[f"{name}.weight"] + w[f"{name}.bias"]

    scale, shift, offset = linear("film", linear("film", context, 0).tanh(), 1).chunk(3)
    tokens = [w["anchor"] + offset]
    tokens += [
        linear("second", (linear("first.0", x) * (1 + scale) + shift).relu()) for x in entities
    ]
    qkv = [linear("blocks.0.qkv", norm("blocks.0.attention_norm", x)).view(3, 2, 4) for x in tokens]
    out = []
    for x, (q, _, _) in zip(tokens, qkv, strict=True):
        heads = []
        for h in range(2):
            odds = [math.exp(q[h] @ k[h] / 2) for _, k, _ in qkv]
            heads.append(sum(o * v[h] for o, (_, _, v) in zip(odds, qkv, strict=True)) / sum(odds))
        x = x + linear("blocks.0.out", torch.cat(heads))
        hidden = linear("blocks.0.mlp", norm("blocks.0.mlp_norm", x), 0).relu()
        out.append(norm("norm", x + linear("blocks.0.mlp", hidden, 1)))
    out = torch.stack(out)
    return torch.cat([out.mean(0), out.amax(0)]), out[1:]


@pytest.mark.parametrize("slots", [3, 40])
def test_a_padded_batch_equals_loops_over_each_rows_own_entities(slots):
    torch.manual_seed(0)
    encoder = shaken(nn.EntityEncoder(3, 2, size=8, heads=2))
    entities, context = torch.randn(3, slots, 3), torch.randn(3, 2)
    mask = torch.zeros(3, slots, dtype=torch.bool)
    mask[0, :3] = mask[1, 1] = True
    entities[~mask] = math.nan
    found = encoder(entities.requires_grad_(), mask, context)
    for row in range(3):
        own = entities[row, mask[row]].detach().double()
        pooled, embeddings = by_loops(encoder, own, context[row].double())
        torch.testing.assert_close(found.pooled[row], pooled.float(), atol=1e-4, rtol=0)
        torch.testing.assert_close(
            found.embeddings[row, mask[row]], embeddings.float(), atol=1e-4, rtol=0
        )
    (found.pooled.square().sum() + found.embeddings.sum()).backward()
    assert not found.embeddings[~mask].any()
    assert not entities.grad[~mask].any()
    assert entities.grad[mask].all()
    assert all(p.grad.isfinite().all() for p in encoder.parameters())


@seed(0)
@settings(max_examples=15, deadline=None, database=None)
@given(st.lists(st.booleans(), max_size=6), st.integers(0, 2), st.randoms(use_true_random=False))
def test_order_moves_a_pointers_logits_and_not_the_pooled_features(flags, layers, random):
    torch.manual_seed(0)
    encoder = shaken(nn.EntityEncoder(3, size=8, heads=2, layers=layers))
    pointer = shaken(nn.PointerHead(16, 8))
    entities, mask = torch.randn(1, len(flags), 3), torch.tensor([flags], dtype=torch.bool)
    order = random.sample(range(len(flags)), len(flags))
    before, after = encoder(entities, mask), encoder(entities[:, order], mask[:, order])
    torch.testing.assert_close(after.pooled, before.pooled, atol=1e-4, rtol=0)
    logits = pointer(*before)
    torch.testing.assert_close(pointer(*after), logits[:, order], atol=1e-4, rtol=0)
    assert not any(flags) or not logits.softmax(1)[~mask].any()


def test_a_pointers_logit_is_a_scaled_product():
    pointer = nn.PointerHead(1, 4)
    pointer.load_state_dict({"query.weight": torch.ones(4, 1), "query.bias": torch.zeros(4)})
    embeddings = torch.tensor([[[1.0, 0, 0, 0], [math.nan] * 4, [1, 2, 0, -1]]])
    logits = pointer(torch.tensor([[3.0]]), embeddings, torch.tensor([[1, 0, 1]]))
    assert logits[0, [0, 2]].tolist() == [1.5, 3.0]
    assert logits.softmax(1)[0, 1] == 0


@pytest.mark.parametrize("slots", [1, 4, 9])
@pytest.mark.parametrize("chained", [False, True])
def test_an_actor_picks_only_present_entities_or_its_own_options(slots, chained):
    actions = spaces.Dict(aim=spaces.Discrete(5, start=-1), pair=spaces.MultiDiscrete([3, 2]))
    config = nn.NetworkConfig(
        entities=("items", "units"),
        pointer=("aim=units", "pair.1=items"),
        autoregressive=chained,
        entity_size=8,
    )
    actor = nn.ActorCritic(OBSERVED, actions, config).actor
    seen = observations(2000, slots)
    generator = torch.Generator().manual_seed(0)
    aim = actor.decide(seen, deterministic=False, generator=generator)[0]["aim"]
    assert set(aim.tolist()) == set(range(-1, slots))
    assert seen["units_mask"][aim >= 0].gather(1, aim[aim >= 0, None]).all()


def test_parts_after_a_pointer_depend_on_its_entity_and_not_on_its_slot():
    actions = spaces.Tuple([spaces.Discrete(4), spaces.Discrete(3)])
    config = nn.NetworkConfig(entities="units", pointer="0", autoregressive=True, entity_size=8)
    network = shaken(nn.ActorCritic(OBSERVED, actions, config))
    seen = observations(1) | {"units_mask": torch.ones(1, 4)}
    turned = seen | {"units": seen["units"].flip(1)}

    def second(given, first):
        draws = torch.tensor([[first, 0.0]])
        return network.actor.head.condition(network(given)[0], draws)[:, 4:]

    torch.testing.assert_close(second(turned, 3), second(seen, 0), atol=1e-4, rtol=0)
    assert (second(seen, 3) - second(seen, 0)).abs().max() > 0.01
    torch.testing.assert_close(network(turned)[1], network(seen)[1], atol=1e-4, rtol=0)


def test_a_likely_mask_that_was_not_named_is_warned_of(caplog):
    observed = spaces.Dict(units=OBSERVED["units"], alive=spaces.MultiBinary(4))
    for masks in ("alive", "none", ()):
        assert not caplog.text
        config = nn.NetworkConfig(entities="units", entity_masks=masks, entity_size=8)
        nn.ActorCritic(observed, spaces.Discrete(2), config)
    assert "If alive is its mask" in caplog.text


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"entities": "unit"}, "no part 'unit'; their parts are .*units"),
        ({"entities": "goal"}, r"goal must be a Box of shape \[slots, features\]"),
        ({"entities": ("units", "observations.units")}, "twice"),
        ({"entities": "items", "entity_masks": "units_mask"}, r"must have shape \[2\]"),
        ({"entities": "units", "entity_masks": ("a", "b")}, "one name for each"),
        ({"entities": "units", "entity_size": 10}, "multiple of entity_heads"),
        ({"pointer": "aim"}, "unset without entities"),
        ({"entities": "units", "pointer": "aim"}, "3 options, which is fewer than the 4 slots"),
        ({"entities": "units", "pointer": "push"}, "must be a Discrete .* has aim"),
        ({"entities": ("units", "items"), "pointer": "aim"}, "write aim=SET"),
        ({"entities": "items", "pointer": "aim", "privileged": "items"}, "that the actor sees"),
        ({"entities": "units", "privileged": "units_mask"}, "hides the mask of units"),
        ({"action_order": "aim"}, "unset without autoregressive"),
        ({"action_order": "fire", "autoregressive": True}, "no part 'fire'"),
        ({"privileged": "observations"}, "nothing to observe"),
        ({"privileged": "goal", "critic": "shared"}, "separate with privileged"),
    ],
)
def test_a_setting_that_does_not_fit_is_named(given, message):
    actions = spaces.Dict(aim=spaces.Discrete(3), push=spaces.Box(-1, 1, (2,)))
    with pytest.raises(UserError, match=message):
        nn.ActorCritic(OBSERVED, actions, nn.NetworkConfig(**given))

import numpy as np
import pytest
import torch
from gymnasium import spaces

from rl_engine import nn
from rl_engine.errors import UserError

VECTOR = spaces.Box(-1, 1, (3,))
MIXED = spaces.Dict(
    {
        "a": spaces.Box(np.float32([[2, -10]]), np.float32([[6, 0]])),
        "b": spaces.Tuple([spaces.MultiBinary([2, 1]), spaces.Discrete(3, start=-1)]),
        "c": spaces.MultiDiscrete([2, 4], start=[5, 0]),
    }
)


def test_categories_are_one_hot_and_bytes_are_scaled():
    space = spaces.Dict(
        {
            "a": spaces.Discrete(3, start=-1),
            "b": spaces.Tuple([spaces.MultiDiscrete([2, 3], start=[4, 0]), spaces.MultiBinary(2)]),
            "c": spaces.Box(0, 255, (1,), np.uint8),
        }
    )
    b = {"0": torch.tensor([[5, 0]]), "1": torch.tensor([[1, 0]])}
    x = {"a": torch.tensor([0]), "b": b, "c": torch.tensor([[51]], dtype=torch.uint8)}
    assert nn.Encoder(space)(x)[0].tolist() == pytest.approx([0, 1, 0, 0, 1, 1, 0, 0, 1, 0, 0.2])


@pytest.mark.parametrize(
    ("shape", "to_channels_first"),
    [
        ((40, 44, 3), lambda x: x.permute(0, 3, 1, 2)),
        ((3, 9, 11), lambda x: x),
        ((8, 8, 17), lambda x: x.permute(0, 3, 1, 2)),
        ((17, 8, 8), lambda x: x),
        ((12, 12, 12), lambda x: x.permute(0, 3, 1, 2)),
        ((9, 11), lambda x: x[:, None]),
        ((4, 9, 11, 3), lambda x: x.permute(0, 1, 4, 2, 3).flatten(1, 2)),
    ],
)
def test_images_reach_the_cnn_channels_first(shape, to_channels_first):
    encoder = nn.Encoder(spaces.Box(0, 255, shape, np.uint8))
    x = torch.randint(256, (2, *shape), dtype=torch.uint8)
    torch.testing.assert_close(encoder(x), encoder.parts[0].cnn(to_channels_first(x) / 255))


@pytest.mark.parametrize("kind", ["lstm", "gru"])
def test_a_memory_is_torchs_own_on_each_episode(kind):
    torch.manual_seed(0)
    memory, x = nn.Memory(kind, 3, 4), torch.randn(6, 2, 3)
    whole = getattr(torch.nn, kind.upper())(3, 4)
    whole.load_state_dict({f"{name}_l0": p for name, p in memory.cell.state_dict().items()})
    starts = torch.zeros(6, 2, dtype=torch.bool)
    starts[0], starts[4, 1] = True, True
    out, _ = memory(x.flatten(0, 1), torch.full((2, memory.state_size), torch.nan), starts.view(-1))
    second = torch.cat([whole(x[:4, 1])[0], whole(x[4:, 1])[0]])
    torch.testing.assert_close(out.view(6, 2, 4), torch.stack([whole(x[:, 0])[0], second], 1))


@pytest.mark.parametrize("squash", [False, True])
def test_actions_lie_in_their_space_keep_to_masks_and_can_be_read_back(squash):
    head = nn.ActionHead(MIXED, squash=squash, log_std_init=-2.0)
    assert head.mask_sizes == {"b": {"0": 4, "1": 3}, "c": 6}
    masks = {"b": {"0": torch.tensor([0, 1, 1, 1]), "1": torch.tensor([1, 0, 1])}}
    masks = {"b": {key: x.expand(200, -1) for key, x in masks["b"].items()}}
    generator = torch.Generator().manual_seed(0)
    sampled = head.sample(torch.zeros(200, head.width), masks, generator=generator)
    actions = head.actions(sampled)
    assert actions["b"]["1"].unique().tolist() == [-1, 1]
    assert [bit.unique().tolist() for bit in actions["b"]["0"][..., 0].T] == [[1], [0, 1]]
    assert [part.unique().tolist() for part in actions["c"].T] == [[5, 6], [0, 1, 2, 3]]
    assert actions["a"].mean(0).tolist()[0] == pytest.approx([4, -5], abs=0.15)
    torch.testing.assert_close(head.draws(actions), sampled.draws)


def test_orthogonal_weights_start_from_a_nearly_uniform_policy():
    network = nn.ActorCritic(VECTOR, spaces.Discrete(4), nn.NetworkConfig(critic="shared"))
    _, middle, last = network.actor.tower.mlp.weights
    torch.testing.assert_close(middle @ middle.T, 2 * torch.eye(64))
    assert last.norm(dim=1).tolist() == pytest.approx([0.01] * 4 + [1], rel=1e-4)


def test_a_state_dependent_std_starts_where_it_is_told_to():
    config = nn.NetworkConfig(state_dependent_std=True, log_std_init=-1.5, critic="shared")
    outputs, values = nn.ActorCritic(VECTOR, VECTOR, config)(torch.zeros(1, 3))
    assert (outputs.tolist(), values.tolist()) == ([[0, 0, 0, -1.5, -1.5, -1.5]], [0])


def test_a_separate_critic_gets_its_own_copy_of_a_module():
    module = torch.nn.Linear(3, 5)
    network = nn.ActorCritic(VECTOR, VECTOR, nn.NetworkConfig(critic="separate"), module=module)
    assert network.actor.tower.encoder.module.weight.equal(module.weight)
    assert not set(network.critic.parameters()) & set(network.actor.parameters())


class Pair(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x), x[:, 0]


class Then(torch.nn.Linear):
    def __init__(self, finish):
        super().__init__(3, 3)
        self.finish = finish

    def forward(self, x):
        return self.finish(super().forward(x))


def test_a_module_may_squeeze_its_values():
    network = nn.ActorCritic(VECTOR, VECTOR, module=Then(lambda x: (x, x[:, :1].squeeze())))
    outputs, values = network(torch.ones(1, 3))
    assert values.tolist() == outputs[:, 0].tolist()


def test_a_module_is_tried_on_the_dtypes_that_envs_give():
    network = nn.ActorCritic(spaces.Box(0, 9, (3,), np.int32), VECTOR, module=torch.nn.Linear(3, 5))
    assert network(torch.ones(2, 3))[0].shape == (2, 3)


def test_a_module_that_fails_later_is_named():
    network = nn.ActorCritic(VECTOR, VECTOR, module=Then(lambda x: x + [0, 0, 0][len(x) - 1]))
    with pytest.raises(UserError, match=r"module Then raised IndexError.*test_networks.py line"):
        network(torch.ones(4, 3))


def test_a_box_of_integers_gets_whole_actions():
    space = spaces.Tuple([spaces.Box(2, 6, (2,), np.int32), spaces.Box(2, 6, (1,))])
    head = nn.ActionHead(space)
    actions = head.actions(head.sample(torch.tensor([[0.35, -9, 0.35]]), deterministic=True))
    assert actions["0"].tolist() == [[5, 2]]
    assert actions["1"].item() == pytest.approx(4.7)


@pytest.mark.parametrize(
    ("action_space", "settings", "module", "message"),
    [
        (spaces.Text(3), {}, None, "no built-in policy gives actions of Text"),
        (spaces.Box(0, np.inf, (1,)), {"squash": True}, None, "finite action bounds"),
        (VECTOR, {}, torch.nn.Linear(4, 4), "Linear failed on a batch of 2 observations"),
        (VECTOR, {}, torch.nn.Flatten(0), r"must return features \[N, F\].*returned \[6\]"),
        (VECTOR, {}, Pair(3, 2), "2 policy outputs, but the action space needs 3"),
        (VECTOR, {"recurrent": "gru"}, Pair(3, 3), "recurrent needs a module that gives features"),
        (VECTOR, {"critic": "separate"}, Pair(3, 3), "separate critic needs a module that gives"),
        (VECTOR, {}, Pair(3, 3).requires_grad_(False), "outputs of Pair carry no gradient"),
        (VECTOR, {}, Then(torch.squeeze), r"for N = 1 it returned \[3\]"),
        (VECTOR, {}, Then(lambda x: x.view(2, -1)), "failed on a batch of 1 observations"),
        (VECTOR, {}, lambda: {}["width"], r"making it raised KeyError: 'width' \(.*line"),
        (VECTOR, {}, lambda: 3, "must return an nn.Module; got int"),
    ],
)
def test_what_cannot_be_built_is_named(action_space, settings, module, message):
    with pytest.raises(UserError, match=message):
        nn.ActorCritic(VECTOR, action_space, nn.NetworkConfig(**settings), module=module)


@pytest.mark.parametrize(
    ("masks", "message"),
    [
        ({"c": torch.ones(1, 5)}, r"masks.c must have shape \[1, 6\]"),
        ({"a": torch.ones(1, 2)}, "a fits no"),
    ],
)
def test_a_mask_that_does_not_fit_is_named(masks, message):
    with pytest.raises(UserError, match=message):
        nn.ActionHead(MIXED).allowed(masks)

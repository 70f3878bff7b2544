import pytest
import torch
from gymnasium import spaces

from tests.algorithms.toys import ACTION_SPACES, Follow, Picture, Recall, Stay, build, train

pytestmark = pytest.mark.slow

SMALL = {"hidden_sizes": (16,), "log_std_init": -1.5}
QUICK = {
    "PPO": {"rollout_steps": 16, "minibatch_size": 64, "epochs": 4, "lr": 5e-3},
    "A2C": {"rollout_steps": 4, "lr": 1e-2},
    "REINFORCE": {"rollout_steps": 4, "lr": 1e-2},
    "IMPALA": {"rollout_steps": 4, "lr": 1e-2, "entropy_coef": 0.0},
}


@pytest.mark.parametrize("space", ACTION_SPACES)
@pytest.mark.parametrize("name", QUICK)
def test_each_algorithm_learns_each_action_space(name, space):
    made = build(name, lambda: Follow(ACTION_SPACES[space]), **SMALL, **QUICK[name])
    assert train(*made, 64) < 0.7  # Whoever ignores the cue gets 0.5 at best.
    assert train(*made, 12_000, until=0.85) >= 0.85


@pytest.mark.parametrize(
    "settings",
    [
        {"squash": True},
        {"state_dependent_std": True},
        {"squash": True, "state_dependent_std": True, "entropy_coef": 0.001},
        {"critic": "shared", "activation": "elu", "orthogonal_init": False},
        {"clip": None, "kl_coef": 0.5, "adaptive_kl": 0.03},
        {"dual_clip": 2.0, "value_clip": 0.2, "target_kl": 0.03},
    ],
    ids="+".join,
)
def test_ppo_learns_with_its_options(settings):
    made = build("PPO", lambda: Follow(ACTION_SPACES["box"]), **SMALL, **QUICK["PPO"], **settings)
    assert train(*made, 12_000, until=0.85) >= 0.85


def test_reinforce_learns_without_a_baseline():
    made = build("REINFORCE", lambda: Follow(spaces.Discrete(3)), baseline=False, lr=2e-2)
    assert made[0].network.critic is None
    assert train(*made, 12_000, until=0.95) >= 0.95


def test_images():
    made = build("PPO", lambda: Picture(spaces.Discrete(2)), **QUICK["PPO"] | {"lr": 1e-3})
    assert made[0].network.shared
    assert train(*made, 6000, until=0.95) >= 0.95


@pytest.mark.parametrize(
    ("name", "recurrent", "critic"),
    [("PPO", "lstm", "separate"), ("PPO", "gru", "shared"), ("IMPALA", "gru", "separate")],
)
def test_a_memory_carries_the_cue(name, recurrent, critic):
    settings = QUICK[name] | {"rollout_steps": 20, "sequence_length": 8, "memory_size": 16}
    made = build(name, Recall, recurrent=recurrent, critic=critic, hidden_sizes=(), **settings)
    assert train(*made, 15_000, until=1.0) == 1.0


def test_without_a_memory_the_cue_is_lost():
    assert train(*build("PPO", Recall, **QUICK["PPO"]), 5000) < 0.8


@pytest.mark.parametrize("limit_is_an_end", [False, True])
@pytest.mark.parametrize("name", QUICK)
def test_a_time_limit_is_bootstrapped(name, limit_is_an_end):
    algorithm, collector = build(
        name, lambda: Stay(limit_is_an_end), gamma=0.9, hidden_sizes=(16,), **QUICK[name]
    )
    train(algorithm, collector, 5000)
    outputs, value = algorithm.network(torch.ones(1, 1))
    staying = outputs.softmax(1)[0, 0].item()
    if limit_is_an_end:
        assert staying < 0.7
        assert value.item() == pytest.approx(4.0, abs=0.4)
    else:
        assert staying > 0.95
        assert value.item() == pytest.approx(10.0, abs=1.0)


class Embedded(torch.nn.Module):
    def __init__(self, observation_space, action_space):
        super().__init__()
        self.table = torch.nn.Embedding(observation_space.n, 8)
        self.out = torch.nn.Linear(8, action_space.n + 1)

    def forward(self, observations):
        x = self.out(self.table(observations))
        return x[:, :-1], x[:, -1]


@pytest.mark.parametrize(
    "module", [Embedded, lambda space: torch.nn.Embedding(space.n, 8)], ids=["whole", "encoder"]
)
def test_a_users_module_learns(module):
    made = build("PPO", lambda: Follow(spaces.Discrete(3)), module=module, **QUICK["PPO"])
    assert train(*made, 6000, until=0.95) >= 0.95

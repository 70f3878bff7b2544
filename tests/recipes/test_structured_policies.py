"""Entities, pointers, autoregressive heads and privileged critics, through whole runs."""

import json
import math
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces

import rl_engine
from rl_engine import algorithms, cli, envs
from rl_engine.algorithms.rollouts import estimate_values
from rl_engine.collect import Collector
from rl_engine.errors import UserError
from rl_engine.loops import evaluate, export_onnx

PICK = f"{Path(__file__).parents[2] / 'examples' / 'pick_entity.py'}"
SMALL = {"num_envs": 4, "rollout_steps": 8, "hidden_sizes": (16,), "quiet": True}
ALL = {
    **{"entities": "units", "pointer": "aim", "autoregressive": True, "privileged": "clock"},
    **{"recurrent": "gru", "entity_size": 8, "entity_heads": 2, "memory_size": 8},
}


class Squad(gymnasium.Env):
    """Episodes of 3 steps. `clock` counts them, and the first option of `aim` is to hold fire."""

    def __init__(self, slots=3, clock=True):
        self.observation_space = spaces.Dict(
            **({"clock": spaces.Box(0, 3, (1,))} if clock else {}),
            own=spaces.Box(5, 9, (2,)),
            units=spaces.Box(-1, 1, (slots, 2)),
            unit_mask=spaces.MultiBinary(slots),
        )
        self.action_space = spaces.Dict(aim=spaces.Discrete(1 + slots), push=spaces.Box(2, 6, (1,)))

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.observation_space.seed(seed)
        self.count = 0
        return self.look()

    def step(self, action):
        assert action["aim"] == 0 or self.seen["unit_mask"][action["aim"] - 1]
        assert self.allowed[action["aim"]]
        self.count += 1
        seen, info = self.look()
        return seen, float(action["push"][0]), False, self.count == 3, info

    def look(self):
        self.seen = self.observation_space.sample()
        if "clock" in self.seen:
            self.seen["clock"][0] = self.count
        self.allowed = np.r_[True, self.seen["units"][:, 0] > -0.5]
        self.allowed[1:] &= self.seen["unit_mask"].astype(bool) | (self.count == 1)
        return self.seen, {"action_mask": {"aim": self.allowed}}


class Unruly(Squad):
    """For a policy with no pointer."""

    def step(self, action):
        return super().step({**action, "aim": 0})


class Match(gymnasium.Env):
    """Equal choices score, unless they repeat the last step's, which the policy cannot see."""

    observation_space, action_space = spaces.Discrete(1), spaces.MultiDiscrete([2, 2])

    def reset(self, *, seed=None, options=None):
        self.last = None
        return 0, {}

    def step(self, action):
        reward, self.last = action[0] == action[1] != self.last, action[0]
        return 0, float(reward), False, False, {}


class Unnamed(gymnasium.Env):
    """Its mask has none of the usual names."""

    observation_space = spaces.Dict(units=spaces.Box(-1, 1, (3, 2)), alive=spaces.MultiBinary(3))
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.observation_space.sample(), 0.0, False, False, {}


def test_a_run_does_not_start_until_a_likely_mask_is_named_or_ruled_out():
    settings = SMALL | {"entities": "units", "entity_size": 8, "steps": 32, "epochs": 1}
    with pytest.raises(UserError, match=r"--entity-masks alive; .* --entity-masks none"):
        rl_engine.train("ppo", Unnamed, **settings)
    for given, mask in (("alive", ("alive",)), ("none", None)):
        policy = rl_engine.train("ppo", Unnamed, entity_masks=given, **settings)
        assert [x.mask for x in policy.actor.tower.encoder.sets] == [mask]


def batch_of(env, rows):
    samples = [env.observation_space.sample() for _ in range(rows)]
    return {key: np.stack([x[key] for x in samples]) for key in samples[0]}


@pytest.mark.slow
def test_a_pointer_picks_the_right_one_of_more_entities_than_it_was_trained_on(tmp_path, capsys):
    flags = "--entities units --pointer actions --entity-size 16 --entity-heads 1 --critic shared "
    flags += "--num-envs 64 --rollout-steps 4 --epochs 2 --lr 4e-3 --schedule linear --steps 8000"
    out = str(tmp_path / "run")
    assert not cli.main(
        ["train", "ppo", "--env", f"{PICK}:PickNearest", "--out", out, *flags.split()]
    )
    capsys.readouterr()
    assert not cli.main(["eval", out, "--env", f"{PICK}:crowded", "--json"])
    assert json.loads(capsys.readouterr().out)["episode_return"] >= 0.9  # 0.09 by chance

    random = np.random.default_rng(0)
    angles = np.stack([random.permutation(12) for _ in range(100)]) * math.pi / 6
    units = np.stack([np.cos(angles), np.sin(angles)], -1)
    units = np.concatenate([np.full((100, 8, 2), math.nan), units], 1)
    wanted = random.integers(8, 20, 100)
    seen = {
        "units": units,
        "units_mask": ~np.isnan(units[..., 0]),
        "goal": units[range(100), wanted],
    }
    policy = rl_engine.load(out)
    assert (policy.act(seen) == wanted).mean() >= 0.9
    assert (policy.act(seen, deterministic=False) >= 8).all()
    assert (policy.act(seen, masks=np.arange(20) != wanted[:, None]) != wanted).all()
    with pytest.raises(UserError, match="NaN"):
        policy.act(seen | {"units_mask": np.ones((100, 20))})
    with pytest.raises(UserError, match=r"units_mask of shape \[100, 5\]"):
        policy.act(seen | {"units_mask": np.ones((100, 5))})
    with pytest.raises(UserError, match="no option left"):
        policy.act(seen | {"units": units[:, :0], "units_mask": np.ones((100, 0))})


def test_chained_parts_learn_to_agree_at_random():
    """Independent parts score at most 1/4 a step here, and chained ones 1/2."""
    settings = {"num_envs": 16, "rollout_steps": 16, "epochs": 2, "lr": 3e-3, "gamma": 0.8}
    settings |= {"entropy_coef": 0.1, "max_episode_steps": 50, "steps": 6000, "quiet": True}
    policy = rl_engine.train("ppo", Match, autoregressive=True, **settings)
    assert evaluate(policy, Match, episodes=16, deterministic=False).mean > 0.38 * 50


@pytest.mark.parametrize(
    "changes",
    [{}, {"autoregressive": False, "recurrent": "none"}, {"critic": "shared", "privileged": ()}],
)
def test_an_unchanged_policy_has_ratio_1(changes):
    env = envs.make(Squad, envs.EnvConfig(num_envs=4))
    config = algorithms.PPOConfig(**ALL | changes, lr=0, epochs=1, sequence_length=3)
    ppo = algorithms.PPO(env.observation_space, env.action_space, config)
    for p in ppo.network.parameters():
        p.data += 0.3 * torch.randn_like(p)
    metrics = ppo.update(next(Collector(env, ppo.act, steps=8, seed=0)))
    assert metrics["approx_kl"] < 1e-9 < metrics["grad_norm"]


@pytest.mark.parametrize("algorithm", ["ppo", "a2c", "impala", "reinforce"])
def test_every_piece_at_once_trains_resumes_and_plays_in_a_larger_env(algorithm, tmp_path):
    own = {"epochs": 1} if algorithm == "ppo" else {}
    rl_engine.train(algorithm, Squad, out=tmp_path, steps=32, **SMALL, **ALL, **own)
    trained = rl_engine.train(algorithm, Squad, out=tmp_path, steps=64, resume=True, quiet=True)
    larger = lambda: Squad(slots=7, clock=False)  # noqa: E731
    scores = [evaluate(p, larger, episodes=3) for p in (trained, rl_engine.load(tmp_path))]
    assert scores[0] == scores[1]
    evaluate(trained, larger, episodes=8, deterministic=False)


@pytest.mark.parametrize("algorithm", ["ippo", "mappo"])
def test_every_piece_at_once_serves_several_agents(algorithm, tmp_path):
    pettingzoo = pytest.importorskip("pettingzoo")

    class Squads(pettingzoo.ParallelEnv):
        def __init__(self):
            self.metadata, self.possible_agents = {}, ["a_0", "a_1"]
            self.own = {name: Squad() for name in self.possible_agents}

        def observation_space(self, agent):
            return self.own[agent].observation_space

        def action_space(self, agent):
            return self.own[agent].action_space

        def reset(self, seed=None, options=None):
            self.agents = list(self.own)
            return self.by_field([env.reset(seed=seed) for env in self.own.values()])

        def step(self, actions):
            results = [env.step(actions[name]) for name, env in self.own.items()]
            self.agents = [] if results[0][3] else self.agents
            return self.by_field(results)

        def by_field(self, results):
            fields = zip(*results, strict=True)
            return tuple(dict(zip(self.own, field, strict=True)) for field in fields)

    rl_engine.train(algorithm, Squads, out=tmp_path, steps=32, lr=0, epochs=1, **SMALL, **ALL)
    assert json.loads((tmp_path / "metrics.jsonl").read_text())["approx_kl"] < 1e-9
    evaluate(rl_engine.load(tmp_path), Squads, episodes=4, deterministic=False)


@pytest.mark.slow
def test_onnx_takes_every_piece_and_no_privileged_input(tmp_path):
    pytest.importorskip("onnxscript")
    policy = rl_engine.train("a2c", Squad, steps=32, **SMALL, **ALL)
    inputs = export_onnx(policy, tmp_path / "policy.onnx")["inputs"]
    assert "observations.units: float32 [batch, 3, 2]" in inputs
    assert not any("clock" in port for port in inputs)


def test_entities_refuse_what_would_tie_them_to_their_slots():
    with pytest.raises(UserError, match="cannot be combined with --normalize-observations"):
        rl_engine.train("ppo", Squad, entities="units", normalize_observations=True)


class Flat(torch.nn.Module):
    def forward(self, seen):
        return torch.cat([x.flatten(1).float() for x in seen.values()], 1)


@pytest.mark.parametrize(
    "more", [{}, {"normalize_observations": True, "frame_stack": 2}, {"module": Flat()}]
)
def test_a_policy_acts_alike_whatever_the_privileged_keys_hold_and_without_them(more, tmp_path):
    rl_engine.train("ppo", Unruly, out=tmp_path, steps=64, privileged="clock", **SMALL, **more)
    policy, seen = rl_engine.load(tmp_path, module=more.get("module")), batch_of(Squad(), 9)
    variants = seen, seen | {"clock": seen["clock"] * math.nan}, {**seen}
    del variants[2]["clock"]
    how = {"episode_starts": np.ones(9), "masks": {"aim": np.ones((9, 4))}}
    pushes = [policy.act(x, **how)["push"] for x in variants]
    assert len(np.unique(pushes[0])) > 1
    assert all(np.array_equal(x, pushes[0]) for x in pushes)
    if "normalize_observations" in more:  # Those of "own", which comes after the hidden "clock".
        assert policy.pipeline.statistics[0].mean.tolist() == pytest.approx([7, 7], abs=0.6)


def test_a_time_limit_bootstraps_from_the_true_final_privileged_state():
    env = envs.make(Unruly, envs.EnvConfig(num_envs=1))
    config = algorithms.PPOConfig(privileged="clock", hidden_sizes=())
    ppo = algorithms.PPO(env.observation_space, env.action_space, config)
    weight = ppo.network.critic.mlp.weights[0].data
    weight.zero_()[0, 0] = 10  # The value is ten times the clock.
    batch = next(Collector(env, ppo.act, steps=5, seed=0))
    values, following = estimate_values(ppo.network, batch)
    assert values[:, 0].tolist() == [0, 10, 20, 0, 10]
    assert following[:, 0].tolist() == [10, 20, 30, 10, 20]


def test_the_fast_path_gives_the_critic_its_own_inputs():
    def trained(hooked):
        env = envs.make(Unruly, envs.EnvConfig(num_envs=2))
        config = algorithms.PPOConfig(privileged="clock", minibatch_size=4, epochs=2)
        ppo = algorithms.PPO(env.observation_space, env.action_space, config)
        if hooked:
            ppo.network.register_forward_hook(lambda *_: None)
        ppo.update(next(Collector(env, ppo.act, steps=8, seed=0)))
        assert (ppo._gradient_step._fused is None) == hooked
        return ppo.network.state_dict()

    torch.testing.assert_close(trained(False), trained(True), atol=0, rtol=0)

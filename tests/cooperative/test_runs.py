"""IPPO, MAPPO, MAT, VDN and QMIX through the commands."""

import json

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete
from PIL import Image

import rl_engine
from rl_engine import loops
from rl_engine.cli import main
from rl_engine.errors import UserError
from rl_engine.runs import read_metrics
from tests.cooperative.games import Recall, Shifts, Signal, TwoStep

SPREAD = "mpe2.simple_spread_v4"
REPLAYED = {"memory_size": 6, "sequence_length": 4, "learning_starts": 32, "log_every": 32}
ON_POLICY = {"epochs": 2, "minibatch_size": 16}
SMALL = {
    "ippo": {**ON_POLICY, "hidden_sizes": (8,), "share_parameters": False},
    "mappo": {**ON_POLICY, "hidden_sizes": (8,), "recurrent": "gru", "memory_size": 6},
    "mat": {**ON_POLICY, "embedding_size": 8},
    "vdn": {**REPLAYED, "updates_per_step": 0.1, "target_update_every": 3},
    "qmix": {**REPLAYED, "updates_per_step": 0.1, "tau": 0.1, "burn_in": 2, "prioritized": True},
}


def small(name):
    return {"num_envs": 4, "rollout_steps": 8, **SMALL[name]}


@pytest.mark.slow
@pytest.mark.parametrize("name", SMALL)
def test_every_command_while_agents_come_and_go(name, tmp_path, capsys):
    """The game itself fails on a forbidden action, and on one for an agent that is not there."""
    run, config = tmp_path / "run", tmp_path / "small.toml"
    config.write_text("\n".join(f"{key} = {json.dumps(x)}" for key, x in small(name).items()))
    start = ["train", name, "--env", "tests.cooperative.games:Shifts", "--config", str(config)]
    start += ["--steps", "96", "--eval-every", "64", "--eval-episodes", "2", "--out", str(run)]
    assert main(start) == 0
    assert main(["resume", str(run), "--steps", "160"]) == 0
    lines = read_metrics(run)
    assert [line["env_steps"] for line in lines] == [32, 64, 96, 128, 160]
    assert lines[-1]["episode_length"] == 5
    assert lines[-1]["grad_norm"] > 0

    capsys.readouterr()
    assert main(["eval", str(run), "--episodes", "1", "--seed", "5", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    policy, game, returns = rl_engine.load(run), Shifts(), dict.fromkeys(Shifts.possible_agents, 0)
    seen, _ = game.reset(seed=5)
    while game.agents:
        seen, masks = ({agent: x[agent] for agent in game.agents} for x in (seen, game.masks))
        seen, rewards, *_ = game.step(policy.act(seen, masks=masks))
        returns |= {agent: returns[agent] + reward for agent, reward in rewards.items()}
    assert {x: report[f"agent_return/{x}"] for x in returns} == pytest.approx(returns)

    film = ["--best", "--episodes", "2", "--gif", str(tmp_path / "a.gif")]
    assert main(["eval", str(run), *film]) == 0
    with Image.open(tmp_path / "a.gif") as film:
        assert film.n_frames >= 6
    plot = ["plot", str(run), "--metrics", "episode_return", "--out", str(tmp_path / "a.png")]
    assert main(plot) == 0
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(("name", "frames"), [("mappo", 1), ("mappo", 3), ("vdn", 1), ("qmix", 3)])
def test_agents_remember_alike_when_asked_together_or_one_at_a_time(name, frames):
    policy = rl_engine.train(name, Recall, steps=32, quiet=True, frame_stack=frames, **small(name))
    generator = torch.Generator().manual_seed(0)
    for weight in policy.actor.parameters():  # so that the memory sways the actions
        weight.data.normal_(std=float(weight.ndim > 1), generator=generator)
    agents, random = Recall.possible_agents, np.random.default_rng(0)
    steps = [dict(zip(agents, x, strict=True)) for x in random.uniform(-1, 1, (4, 2, 200, 2))]
    together = [policy.act(seen, episode_starts=t == 0) for t, seen in enumerate(steps)]
    assert len(np.unique([list(x.values()) for x in together])) == 2
    for t, seen in enumerate(steps):
        for agent in agents:
            alone = policy.act({agent: seen[agent]}, episode_starts={agent: t == 0})
            np.testing.assert_array_equal(alone[agent], together[t][agent])


@pytest.mark.slow
@pytest.mark.parametrize("name", SMALL)
def test_a_run_resumed_within_an_episode_equals_an_uninterrupted_one(name, tmp_path):
    settings = {**small(name), "preset": False, "quiet": True, "normalize_observations": True}
    settings |= {"schedule": "linear", "schedule_steps": 256}
    settings |= {"buffer_size": 100} if name in ("vdn", "qmix") else {}  # which wraps round
    whole, parts = tmp_path / "whole", tmp_path / "parts"
    trained = rl_engine.train(name, SPREAD, steps=256, out=whole, **settings)
    rl_engine.train(name, SPREAD, steps=128, out=parts, **settings)
    rl_engine.train(name, SPREAD, steps=256, out=parts, resume=True, quiet=True)
    weights = [(run / "policy.safetensors").read_bytes() for run in (whole, parts)]
    assert weights[0] == weights[1]
    losses = [[line.get("loss") for line in read_metrics(run)] for run in (whole, parts)]
    assert losses[0] == losses[1]

    loaded = rl_engine.load(parts)
    for step in np.random.default_rng(0).normal(size=(3, 3, 40, 18)).astype(np.float32):
        seen = dict(zip(trained.spaces.agents, step, strict=True))
        np.testing.assert_equal(loaded.act(seen), trained.act(seen))


def changed(observed=TwoStep.state_space, actions=2, agents=TwoStep.possible_agents):
    """The two-step game, with other spaces for its second agent or with other agents."""
    game = TwoStep()
    game.possible_agents = agents
    game.observation_space = lambda agent: observed if agent == "agent_1" else game.state_space
    game.action_space = lambda agent: Discrete(actions if agent == "agent_1" else 2)
    return game


@pytest.mark.parametrize("name", SMALL)
def test_an_env_that_does_not_fit_the_run_is_refused_by_the_agents_name(name, tmp_path):
    rl_engine.train(name, TwoStep, steps=64, out=tmp_path, quiet=True, **small(name))
    for change, message in (
        ({"observed": Box(0, 1, (4,))}, "agent 'agent_1' the observation space"),
        ({"actions": 3}, r"agent 'agent_1' the action space Discrete\(3\)"),
        ({"agents": ("agent_0",)}, "has no agent 'agent_1'"),
    ):
        with pytest.raises(UserError, match=message):
            rl_engine.train(
                name, lambda c=change: changed(**c), steps=96, out=tmp_path, resume=True
            )
    with pytest.raises(UserError, match=r"agent 'agent_1'.* shape"):
        rl_engine.load(tmp_path).act({"agent_0": np.zeros(3), "agent_1": np.zeros(4)})


def test_what_serves_a_single_agent_says_so(tmp_path):
    run, out = tmp_path / "run", tmp_path / "out"
    several = rl_engine.train("ippo", TwoStep, steps=32, out=run, quiet=True, **small("ippo"))
    single = rl_engine.train("ppo", "CartPole-v1", steps=1, quiet=True)
    for call, message in (
        (lambda: loops.record(several, TwoStep, out), "holds one agent's episodes"),
        (lambda: loops.record(single, TwoStep, out), "TwoStep is a PettingZoo env"),
        (lambda: loops.export_onnx(several, out), "writes a single agent's policy"),
        (lambda: rl_engine.train("bc", "CartPole-v1", teacher=run), "plays several agents"),
    ):
        with pytest.raises(UserError, match=message):
            call()
        assert not out.exists()


@pytest.mark.parametrize(
    ("name", "env", "settings", "message"),
    [
        ("vdn", Signal, {}, "one Discrete action for each agent, but that of 'mover' is Box"),
        ("qmix", TwoStep, {"global_state": "none"}, "QMIX mixes by the global state"),
        ("mappo", TwoStep, {"global_state": "none"}, "critic needs a global state"),
        ("ppo", TwoStep, {}, "with the agents agent_0, agent_1. Train those with"),
        ("ippo", Shifts, {"teams": "a=scout_2"}, "lists agent 'scout_2', and the env has only"),
        ("ippo", "mpe2.simple_spred_v4", {}, "Did you mean mpe2.simple_spread_v4"),
        ("mat", "pettingzoo.classic.tictactoe_v3", {}, "'player_1' takes turns with 'player_2'"),
        ("qmix", "pettingzoo.classic.tictactoe_v3", {}, "'player_1' takes turns with 'player_2'"),
        ("mat", Shifts, {"teams": "all=*"}, "agent 'carrier' cannot be in team 'all'"),
        ("vdn", lambda: changed(Box(0, 1, (4,))), {}, "agent 'agent_1' an observation"),
        ("vdn", "CartPole-v1", {}, "CartPole-v1 has a single one"),
    ],
)
def test_what_cannot_be_trained_is_refused_before_a_folder_is_made(
    name, env, settings, message, tmp_path
):
    with pytest.raises(UserError, match=message):
        rl_engine.train(name, env, out=tmp_path / "run", quiet=True, **settings)
    assert not (tmp_path / "run").exists()

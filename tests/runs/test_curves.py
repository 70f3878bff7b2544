import gymnasium
import pytest
import torch
from matplotlib.figure import Figure
from matplotlib.image import imread

import rl_engine
from rl_engine.errors import UserError
from rl_engine.fingerprint import fingerprint
from rl_engine.runs import RunFolder, plot
from rl_engine.runs.curves import group_seeds


def test_a_panel_for_each_metric_that_moves_whatever_its_name(run, recwarn):
    for step in range(1, 61):
        run.log(
            {"step": step, "reward": step / 60, r"$\nope{$ 日本\ud800": -step, "a": 1, "b": "x"}
        )
    both = imread(plot(run.path))
    one = imread(plot(run.path, run.path / "one.png", ["reward"]))
    assert both.shape[1] == 2 * one.shape[1]
    assert ((one[..., 2] - one[..., 0]) > 0.4).sum() > 200  # the blue curve
    assert not [warning for warning in recwarn if "Glyph" in str(warning.message)]


def test_mistakes(run):
    with pytest.raises(UserError, match="no metrics to plot yet"):
        plot(run.path)
    run.log({"step": 1, "reward": 0.35})
    with pytest.raises(UserError, match=r"no metric 'rewards'\. It has: reward"):
        plot(run.path, metrics=["rewards"])
    with pytest.raises(UserError, match=r"must end in \.png"):
        plot(run.path, run.path / "config.json")
    with pytest.raises(UserError, match=r"config\.json is a file, not a folder"):
        plot(run.path, run.path / "config.json" / "a.png")
    assert plot(run.path, run.path / "new" / "a.png").exists()


def make_run(path, seed, returns, **settings):
    config = {"algorithm": "ppo", "config": {"seed": seed, "steps": len(returns), **settings}}
    with RunFolder.create(path, config) as folder:
        for step, value in enumerate(returns, 1):
            folder.log({"step": step, "env_steps": 100 * step, "episode_return": value})
    return path


def test_seeds_of_one_setting_become_a_mean_and_a_band(tmp_path, monkeypatch):
    figures = []
    monkeypatch.setattr(Figure, "savefig", lambda figure, *_, **__: figures.append(figure))
    paths = [
        make_run(tmp_path / "slow-1", 1, [None, 1.0, 2.0, 9.0], lr=0.1),
        make_run(tmp_path / "_$fast{$", 1, [5.0, 6.0], lr=0.35),
        make_run(tmp_path / "slow-2", 2, [0.0, 3.0, 8.0], lr=0.1),
        make_run(tmp_path / "again", 1, [7.0], lr=0.35),
    ]
    assert plot([*paths, paths[0]]) == paths[0] / "comparison.png"
    (figure,) = figures
    figure.draw_without_rendering()
    labels = [text.get_text() for text in figure.legends[0].texts]
    assert labels == ["slow-* (2 seeds)", "_$fast{$", "again"]
    (axes,) = figure.axes
    longer, _, mean, fast, _ = (line.get_xydata().tolist() for line in axes.lines)
    assert (mean[0], mean[-1]) == ([200, 2], [300, 5])
    assert (longer, fast) == ([[300, 2], [400, 9]], [[100, 5], [200, 6]])
    band = axes.collections[0].get_paths()[0].get_extents()
    assert (band.y0, band.y1) == (1, 8)


def legend(paths, monkeypatch):
    figures = []
    monkeypatch.setattr(Figure, "savefig", lambda figure, *_, **__: figures.append(figure))
    plot(paths, metrics=["episode_return"])
    return [text.get_text() for text in figures[0].legends[0].texts]


def test_runs_with_different_objects_in_memory_are_not_averaged(tmp_path, monkeypatch):
    def network(activation):
        return torch.nn.Sequential(torch.nn.Linear(4, 8), activation())

    def task(limit):
        return lambda: gymnasium.make("CartPole-v1", max_episode_steps=limit)

    inputs = {
        "tanh-0": (task(3), network(torch.nn.Tanh)),
        "tanh-1": (task(3), network(torch.nn.Tanh)),
        "relu": (task(3), network(torch.nn.ReLU)),
        "longer": (task(4), network(torch.nn.Tanh)),
    }
    for seed, (name, (env, module)) in enumerate(inputs.items()):
        settings = {"num_envs": 1, "rollout_steps": 4, "steps": 4, "quiet": True}
        rl_engine.train("a2c", env, module=module, seed=seed, out=tmp_path / name, **settings)
    paths = [tmp_path / name for name in inputs]
    assert legend(paths, monkeypatch) == ["tanh-* (2 seeds)", "relu", "longer"]


@pytest.mark.parametrize(
    ("first", "second", "alike"),
    [
        ({"id": "a", "location": "/a"}, {"id": "b", "location": "/b", "files": {}}, True),
        ({"files": {"env": "1"}}, {"files": {"env": "2"}}, False),
        ({"data_fingerprint": "1"}, {"data_fingerprint": "2"}, False),
        ({"rewards": ["a.py:f(n=1)"]}, {"rewards": ["a.py:f(n=2)"]}, False),
        # Only a name is known of these, so nothing shows that they were the same.
        *[(x, x, False) for x in ({"custom": {"module": "Net"}}, {"env": None}, {"model": None})],
    ],
)
def test_only_runs_that_are_known_to_be_alike_are_grouped(first, second, alike, tmp_path):
    configs = {
        tmp_path / str(seed): {"algorithm": "ppo", "config": {"seed": seed}, **own}
        for seed, own in enumerate([first, second])
    }
    assert len(group_seeds(configs)) == (1 if alike else 2)


SCRIPT = """
import torch
WIDTH = {width}
class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, WIDTH)
    def forward(self, x):
        return self.layer(x).{activation}()
"""


def test_a_fingerprint_follows_the_code_and_not_its_place_or_the_weights():
    def hashes(width, activation, blank_lines=0):
        names = {"__name__": "script"}
        exec("\n" * blank_lines + SCRIPT.format(width=width, activation=activation), names)
        return {fingerprint(names["Net"]), fingerprint(names["Net"]())}

    assert hashes(8, "relu") == hashes(8, "relu", blank_lines=3)
    assert len(hashes(8, "relu") | hashes(9, "relu") | hashes(8, "tanh")) == 6

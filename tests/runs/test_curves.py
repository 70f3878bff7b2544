import pytest
from matplotlib.image import imread

from rl_engine.errors import UserError
from rl_engine.runs import plot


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
    with pytest.raises(UserError, match="cannot write"):
        plot(run.path, run.path / "absent" / "a.png")

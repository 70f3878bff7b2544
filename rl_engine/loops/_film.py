"""One episode of a policy as a GIF."""

import dataclasses
import io
import os
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np

from rl_engine import envs
from rl_engine.envs.seeding import seed_globals
from rl_engine.envs.source import resolve
from rl_engine.errors import UserError
from rl_engine.loops.config import Trial
from rl_engine.loops.evaluation import at_most, play
from rl_engine.loops.policy import Policy
from rl_engine.runs.disk import write_file
from rl_engine.runs.seeds import own_generators

_MAX_FRAMES = 1000  # a quarter of a gigabyte at Gymnasium's usual size
_LEAST_MILLISECONDS = 20  # browsers show a shorter frame for 100


@own_generators()
def film(
    policy: Policy, source: Any, trial: Trial, out: Path, play: Callable[..., Any] = play
) -> None:
    """Write the first episode of `trial`, up to its 1000th step."""
    from PIL import Image

    for driver in ("SDL_VIDEODRIVER", "SDL_AUDIODRIVER"):  # or pygame looks for a screen
        os.environ.setdefault(driver, "dummy")
    config = at_most(policy.env_config, 1, workers=0, native_env=False)
    frames: list[Image.Image] = []
    seed_globals(trial.seed)
    with closing(envs.make(source, config, render_mode="rgb_array")) as env:

        def watch(frame: Any = None) -> None:
            image = Image.fromarray(_checked(env, env.render() if frame is None else frame))
            image = image.convert("RGB")
            frames.append(image.quantize(method=Image.Quantize.FASTOCTREE))

        steps = min(trial.max_steps, _MAX_FRAMES)
        play(policy, env, dataclasses.replace(trial, episodes=1, max_steps=steps), watch)
        if (final := getattr(env, "final_frame", None)) is not None:  # a game's deciding move
            watch(final)
    with closing(resolve(source).build(config)) as single:
        rate = (getattr(single, "metadata", {}).get("render_fps") or 30) / config.frame_skip
    data, duration = io.BytesIO(), max(round(1000 / rate, -1), _LEAST_MILLISECONDS)
    frames[0].save(data, "GIF", save_all=True, append_images=frames[1:], duration=duration, loop=0)
    write_file(out, data.getvalue())


def _checked(env: Any, rendered: Any) -> np.ndarray:
    frame = np.asarray(rendered)
    if frame.dtype != np.uint8 or frame.ndim not in (2, 3):
        got = "nothing" if frame.dtype == object else f"{frame.dtype} of shape {frame.shape}"
        raise UserError(
            f"cannot film {env.name}: with render_mode 'rgb_array', its render() must give uint8 "
            f"pixels of shape [height, width, 3], and gave {got}"
        )
    return frame

"""Records a policy's episodes, as a Minari dataset or as a GIF."""

import dataclasses
import io
import json
import os
from collections.abc import Callable, Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gymnasium.envs.registration import EnvSpec

from rl_engine import envs, secrets
from rl_engine.collect.players import RandomPlayer
from rl_engine.datasets import writing
from rl_engine.datasets.header import OWN_KEY
from rl_engine.envs import space_layout
from rl_engine.envs.episode_stats import advance, scores_of
from rl_engine.envs.seeding import seed_globals
from rl_engine.envs.source import resolve
from rl_engine.envs.transforms.transform import where_rows
from rl_engine.errors import UserError, as_path
from rl_engine.loops.evaluation import (
    Evaluation,
    PlayConfig,
    check_spaces,
    open_env,
    play_env_config,
    play_episodes,
)
from rl_engine.loops.policy import AgentPolicy, Policy, fork, require_masks
from rl_engine.nested import Nested, apply
from rl_engine.runs.disk import write_file
from rl_engine.runs.seeds import derive_seed, own_generators
from rl_engine.settings import Settings

_MAX_FRAMES = 1000  # a quarter of a gigabyte at Gymnasium's usual size
_LEAST_MILLISECONDS = 20  # Browsers show a shorter frame for 100 ms.


@dataclasses.dataclass(frozen=True, kw_only=True)
class RecordConfig(Settings):
    """The episodes that `record` plays."""

    episodes: int = 100
    """How many episodes to play."""
    seed: int = 0
    """Episode i has this seed plus i."""
    stochastic: bool = False
    """Sample the actions, rather than take the likeliest."""
    random_episodes: float = 0.0
    """The share of the episodes in which every action is uniformly random."""
    random_actions: float = 0.0
    """The chance of a random action in the other episodes."""
    max_steps: int = 10_000
    """An episode is truncated after this many steps."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._at_least(1, "episodes", "max_steps")
        self._at_least(0, "seed")
        self._require("seed", self.seed < 2**62, "below 2**62")
        self._fraction("random_episodes", "random_actions")


def record(policy: Policy, env: Any, out: str | os.PathLike[str], **settings: Any) -> Evaluation:
    """Play in `env`, an id or a factory, and write the episodes to the new folder `out`.

    `settings` are those of `RecordConfig`. Episode `i` begins with `reset(seed=seed + i)`. The
    observations and rewards are the env's own, and the actions are those that it was given.
    """
    config, folder = RecordConfig(**settings), as_path(out, "out")
    if not isinstance(policy, Policy):
        raise UserError(f"policy must be a trained Policy; got a {type(policy).__name__}")
    if isinstance(policy, AgentPolicy):
        raise UserError("a Minari dataset holds one agent's episodes, and this policy has several")
    writing.check_free(folder)
    source = resolve(env)
    made = policy.env_config
    returns: list[float] = []
    lengths: list[int] = []
    cut_short = 0

    def episodes() -> Iterator[writing.RecordedEpisode]:
        nonlocal cut_short
        for first in range(0, config.episodes, batch.num_envs):
            for episode, score, unfinished in _play(policy, batch, config, first):
                returns.append(score)
                lengths.append(len(episode.rewards))
                cut_short += unfinished
                yield episode

    with open_env(env, policy, config.episodes, config.seed) as batch:
        check_spaces(policy, batch)
        notes = dataclasses.asdict(config) | {"env": batch.name, "frame_skip": made.frame_skip}
        metadata = {"algorithm_name": "rl-engine", OWN_KEY: notes}
        metadata["description"] = f"A policy's episodes in {batch.name}, recorded by rl-engine."
        spaces = batch.observation_space, batch.action_space
        writing.write(folder, episodes(), spaces, _minari_spec(source.spec, made), metadata)
    return Evaluation(returns, lengths, cut_short)


def _minari_spec(spec: EnvSpec | None, config: envs.EnvConfig) -> EnvSpec | None:
    """Return the spec from which Minari can make the same env, if there is one."""
    if spec is None or not isinstance(spec.entry_point, str):
        return None
    limit = config.max_episode_steps or spec.max_episode_steps
    kwargs = spec.kwargs | json.loads(secrets.conceal(config.env_kwargs))
    return dataclasses.replace(spec, kwargs=kwargs, max_episode_steps=limit)


def _play(
    policy: Policy, env: envs.Env, config: RecordConfig, first: int
) -> Iterator[tuple[writing.RecordedEpisode, float, bool]]:
    """Play one episode in each row, numbered from `first`.

    Yield each with its return and whether `max_steps` cut it short. An episode is a whole game,
    however many lives that has.
    """
    seed, numbers = config.seed + first, first + np.arange(env.num_envs)
    actor = fork(policy, derive_seed(seed, "recording"))
    random = np.random.default_rng(derive_seed(seed, "recording", "random"))
    # Spread the random episodes evenly, so that any stretch of the dataset has its share.
    due = np.floor(np.stack([numbers, numbers + 1]) * config.random_episodes + 0.5)
    chances = np.where(due[1] > due[0], 1.0, config.random_actions)
    random_player = RandomPlayer(env.action_space, random)

    step = env.reset(seed)
    require_masks(policy, step.action_masks, env.name)
    returns = torch.zeros(env.num_envs, dtype=torch.float64, device=env.device)
    counted = torch.ones_like(returns, dtype=torch.bool)
    seen, masks = [_copy(step.observations)], [_copy(step.action_masks)]
    steps: list[Any] = []
    playing = numbers < config.episodes
    lengths = np.zeros(env.num_envs, np.int64)
    while playing.any() and len(steps) < config.max_steps:
        actions = actor.decide(
            step.observations, not config.stochastic, step.action_masks, step.starts
        )
        actions = apply(lambda x: x.cpu(), actions)
        if (replaced := random.random(env.num_envs) < chances).any():
            drawn = random_player(env.num_envs, step.action_masks)
            actions = where_rows(torch.from_numpy(replaced), drawn, actions)
        taken = space_layout.per_part(
            env.action_space, envs.spaces.to_numpy(env.action_space, actions), ""
        )
        step = env.step(apply(lambda x: x.to(env.device), actions))
        so_far, ended = advance(returns, step)
        rewards = step.rewards if step.raw_rewards is None else step.raw_rewards
        # An env that counts its own return on every step gives the true rewards by that.
        counted &= ~scores_of(step)[1].isnan()
        rewards = (so_far - returns).float().where(counted, rewards)
        returns = so_far.where(torch.as_tensor(playing, device=env.device), returns)
        flags = {"terminated": step.terminated & ended, "truncated": step.truncated & ended}
        steps.append(_copy({"rewards": rewards} | flags) | {"actions": taken})
        seen.append(_copy(where_rows(ended, step.next_observations, step.observations)))
        masks.append(_copy(_masks_after(step, ended)))
        lengths += playing
        playing &= ~ended.numpy(force=True)

    for row, length in enumerate(lengths[lengths > 0]):
        columns = _of_row(steps[:length], row)
        if not playing[row] and not (columns["terminated"][-1] or columns["truncated"][-1]):
            columns["terminated"][-1] = True  # A vector env told of the end only as it reset.
        columns["truncated"][-1] |= playing[row]
        allowed = None if masks[0] is None else _of_row(masks[: length + 1], row)
        observations = _of_row(seen[: length + 1], row)
        episode = writing.RecordedEpisode(seed + row, observations, masks=allowed, **columns)
        yield episode, float(returns[row]), bool(playing[row])


def _masks_after(step: envs.Step, ended: torch.Tensor) -> Nested | None:
    """Return the masks of the observations that a step led to, before any reset."""
    if step.action_masks is None:
        return None
    finals = step.next_action_masks
    finals = apply(torch.ones_like, step.action_masks) if finals is None else finals
    return where_rows(ended, finals, step.action_masks)


def _copy(values: Nested | None) -> Nested:
    return None if values is None else apply(lambda x: x.numpy(force=True).copy(), values)


def _of_row(steps: list[Nested], row: int) -> Nested:
    return apply(lambda *column: np.stack([x[row] for x in column]), *steps)


@own_generators()
def record_gif(
    policy: Policy,
    source: Any,
    settings: PlayConfig,
    out: Path,
    play: Callable[..., Any] = play_episodes,
) -> None:
    """Write the first episode of `settings` as a GIF, up to its 1000th step."""
    from PIL import Image

    for driver in ("SDL_VIDEODRIVER", "SDL_AUDIODRIVER"):  # Otherwise pygame looks for a screen.
        os.environ.setdefault(driver, "dummy")
    config = play_env_config(policy.env_config, 1, workers=0, native_env=False)
    frames: list[Image.Image] = []
    seed_globals(settings.seed)
    with closing(envs.make(source, config, render_mode="rgb_array")) as env:

        def watch(frame: Any = None) -> None:
            image = Image.fromarray(_checked_frame(env, env.render() if frame is None else frame))
            image = image.convert("RGB")
            frames.append(image.quantize(method=Image.Quantize.FASTOCTREE))

        steps = min(settings.max_steps, _MAX_FRAMES)
        play(policy, env, dataclasses.replace(settings, episodes=1, max_steps=steps), watch)
        if (final := getattr(env, "final_frame", None)) is not None:  # a game's deciding move
            watch(final)
    with closing(resolve(source).build(config)) as single:
        rate = (getattr(single, "metadata", {}).get("render_fps") or 30) / config.frame_skip
    data, duration = io.BytesIO(), max(round(1000 / rate, -1), _LEAST_MILLISECONDS)
    frames[0].save(data, "GIF", save_all=True, append_images=frames[1:], duration=duration, loop=0)
    write_file(out, data.getvalue())


def _checked_frame(env: Any, rendered: Any) -> np.ndarray:
    frame = np.asarray(rendered)
    if frame.dtype != np.uint8 or frame.ndim not in (2, 3):
        got = "nothing" if frame.dtype == object else f"{frame.dtype} of shape {frame.shape}"
        raise UserError(
            f"cannot record a GIF of {env.name}: with render_mode 'rgb_array', its render() must "
            f"give uint8 pixels of shape [height, width, 3], and gave {got}"
        )
    return frame

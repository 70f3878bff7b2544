"""Random experience, and a naive replay buffer of lists of episodes to compare with."""

import random
from dataclasses import dataclass, field

import torch

from rl_engine.nested import apply, named_leaves


def steps(observations, rewards, *, following=None, terminated=(), truncated=(), **more):
    """One env's batch, from lists. Ends are given by their places, and actions count the steps."""
    places = torch.arange(len(rewards))[:, None]
    following = observations[1:] if following is None else following
    return {
        "observations": torch.tensor(observations[: len(rewards)]).float()[:, None, None],
        "next_observations": torch.tensor(following).float()[:, None, None],
        "actions": places,
        "rewards": torch.tensor(rewards).float()[:, None],
        "terminated": torch.isin(places, torch.tensor(terminated).long()),
        "truncated": torch.isin(places, torch.tensor(truncated).long()),
    } | {name: torch.tensor(values)[:, None] for name, values in more.items()}


def by_action(sample, key):
    return dict(zip(sample["actions"].tolist(), sample[key].tolist(), strict=True))


def assert_same(ours, theirs, tolerance=0.0):
    ours, theirs = named_leaves(ours, ""), named_leaves(theirs, "")
    assert ours.keys() == theirs.keys()
    for name, x in ours.items():
        torch.testing.assert_close(x, theirs[name], rtol=tolerance, atol=tolerance, msg=name)


def stacked(items):
    return apply(lambda *parts: torch.stack(parts), *items)


@dataclass
class Episode:
    slots: int
    """That its first observation takes."""
    steps: list = field(default_factory=list)
    end: str | None = None


class World:
    """Envs whose episodes end, are abandoned and pause at random. Each action is a new number."""

    def __init__(self, seed, lanes, history=1, masks=False, gaps=False, starts=True):
        self.random, self.generator = random.Random(seed), torch.Generator().manual_seed(seed)
        self.lanes, self.history, self.masks, self.gaps = lanes, history, masks, gaps
        self.starts = starts
        self.episodes = [[] for _ in range(lanes)]
        self._frames, self._count = [None] * lanes, 0

    def batch(self, length):
        rows = [stacked([self._step(lane) for lane in range(self.lanes)]) for _ in range(length)]
        return stacked(rows)

    def _frame(self):
        def image(*shape):
            return torch.randint(256, shape, dtype=torch.uint8, generator=self.generator)

        vector = torch.randn(3, generator=self.generator)
        return {"vector": vector, "eyes": {"last": image(5, 5, 1), "first": image(2, 5, 5)}}

    def _stack(self, frames):
        axes = {"vector": 0, "eyes": {"last": 2, "first": 0}}
        return apply(lambda axis, *parts: torch.cat(parts, axis), axes, *frames)

    def _step(self, lane):
        chance, episodes = self.random.random, self.episodes[lane]
        valid = not (self.gaps and chance() < 0.15 * (lane + 1))
        frames, starts = [self._frame() for _ in range(self.history)], False
        if valid:
            running = bool(episodes) and episodes[-1].end is None
            if running and chance() < 0.08:
                episodes[-1].end, running = "truncated", False
            if running:
                frames = self._frames[lane]
            elif chance() < 0.25:  # joined in mid-episode, with no `starts` to say so
                episodes.append(Episode(self.history))
            else:
                frames, starts = frames[:1] * self.history, True
                episodes.append(Episode(1))
        following = [*frames[1:], self._frame()]
        self._count += 1
        step = {
            "observations": self._stack(frames),
            "next_observations": self._stack(following),
            "actions": torch.tensor(self._count),
            "rewards": torch.tensor(chance() - 0.35 if valid else float("nan")),
            "terminated": torch.tensor(chance() < 0.12),
            "truncated": torch.tensor(chance() < 0.12),
            "memory": torch.randn(2, generator=self.generator).bfloat16(),
        }
        if self.starts:
            step["starts"] = torch.tensor(starts)
        if self.gaps:
            step["valid"] = torch.tensor(valid)
        if self.masks:
            step["action_masks"] = torch.rand(4, generator=self.generator) < 0.5
        if valid:
            self._frames[lane] = following
            episodes[-1].steps.append(step)
            episodes[-1].end = next((k for k in ("terminated", "truncated") if step[k]), None)
        return step

    def kept(self, rows):
        """For each lane, the (episode, place) of the steps that a ring of `rows` can sample."""
        lanes = []
        for episodes in self.episodes:
            lost = sum(e.slots + len(e.steps) for e in episodes) - rows
            lanes.append([])
            for episode in episodes:
                for place in range(self._known(episode)):
                    oldest_frame = max(0, episode.slots + place - self.history)
                    if oldest_frame >= lost:
                        lanes[-1].append((episode, place))
                lost -= episode.slots + len(episode.steps)
        return lanes

    def _known(self, episode):
        """The newest step's next mask is yet to come."""
        return len(episode.steps) - (self.masks and episode.end is None)

    def transition(self, episode, place, n_step, gamma):
        window = episode.steps[place : min(place + n_step, self._known(episode))]
        first, after = window[0], episode.steps[place + len(window) :]
        result = {key: first[key] for key in ("observations", "actions", "memory")}
        result["next_observations"] = window[-1]["next_observations"]
        total = sum(gamma**i * step["rewards"].item() for i, step in enumerate(window))
        result["rewards"] = torch.tensor(total)
        result["discounts"] = torch.tensor(
            0.0 if window[-1]["terminated"] else gamma ** len(window)
        )
        if self.masks:
            result["action_masks"] = first["action_masks"]
            result["next_action_masks"] = (
                after[0]["action_masks"] if after else torch.ones(4).bool()
            )
        return result

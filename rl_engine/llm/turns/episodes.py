"""Run multi-turn episodes, in which tools or an environment answer each of the model's turns."""

import logging
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from rl_engine.llm.concurrency import Task, TaskScheduler, TimedOutError
from rl_engine.llm.config import RolloutConfig
from rl_engine.llm.data.cells import copied
from rl_engine.llm.data.chat_template.calls import Call, Malformed
from rl_engine.llm.data.chat_template.rendering import Message
from rl_engine.llm.data.prompts import Codec, Prompt
from rl_engine.llm.rollout.protocol import Rollout, generate_guided
from rl_engine.llm.rollout.sampling import SamplingParams
from rl_engine.llm.samples import Sample
from rl_engine.llm.turns.environment import text_of
from rl_engine.llm.turns.interaction import Interaction
from rl_engine.llm.turns.tools import BadArgumentsError
from rl_engine.llm.turns.transcript import Transcript
from rl_engine.runs import printable, rng_state, set_rng_state
from rl_engine.runs.seeds import derive_seed
from rl_engine.user_code import describe

_log = logging.getLogger(__name__)
_FAILURES = ("malformed", "unknown", "bad_arguments", "raised", "timed_out")


@dataclass
class Episode:
    """The state of one sample's conversation."""

    prompt: Prompt
    instance: Any = None
    """Its own instance of the environment."""
    messages: list[Message] = field(default_factory=list)
    """The messages after the prompt that the model wrote or saw."""
    rewards: list[float | None] = field(default_factory=list)
    """The environment's reward for each turn."""
    counts: Counter[str] = field(default_factory=Counter)
    ended_by: str = "answer"
    """One of answer, environment, max_turns and max_new_tokens."""


EpisodeProgress = Callable[[Mapping[int, tuple[Sample, Episode]]], None]
"""A `Progress` that also gets each sample's episode."""


class EpisodeRunner:
    """Samples episodes through a rollout engine, and reports on them."""

    def __init__(self, interaction: Interaction, codec: Codec, config: RolloutConfig) -> None:
        self._tools, self._environment = interaction.tools, interaction.environment
        self._gives_rewards = interaction.gives_rewards
        self._codec, self._config = codec, config
        self._transcript = Transcript(codec, config)
        self._scheduler = TaskScheduler(config.tool_timeout, config.tool_concurrency)
        self._reported: set[tuple[str, type]] = set()

    def play(
        self,
        rollout: Rollout,
        prompts: Sequence[Prompt],
        sampling: SamplingParams,
        seed: int,
        expected: Sequence[float] | None = None,
        progress: EpisodeProgress | None = None,
    ) -> tuple[list[Sample], list[Episode]]:
        """Return `sampling.completions` samples for each prompt, and the episode of each.

        `expected` and `progress` are as for a `SteppedRollout`.
        """
        size = sampling.completions
        episodes = [Episode(prompt) for prompt in prompts for _ in range(size)]

        def reply(turns: Mapping[int, Sample]) -> list[list[int] | None]:
            return self._scheduler.run(
                [self._reply(episodes[i], turn) for i, turn in turns.items()]
            )

        def report(ended: Mapping[int, Sample]) -> None:
            if progress:
                progress({i: (_closed(x, episodes[i]), episodes[i]) for i, x in ended.items()})

        try:
            self._begin(episodes, size, seed)
            roots = [episode.prompt.segment for episode in episodes]
            if all(root is roots[i - i % size] for i, root in enumerate(roots)):
                roots = roots[::size]
            else:
                sampling = replace(sampling, completions=1)
                expected = expected and [length for length in expected for _ in range(size)]
            samples = generate_guided(
                rollout, roots, sampling, seed, reply, expected=expected, progress=report
            )
        except BaseException:
            for episode in episodes:
                self._discard(episode)
            raise
        return list(map(_closed, samples, episodes)), episodes

    def reserve(self, episodes: Sequence[Episode]) -> Callable[[], None]:
        """Keep these episodes' environments from being reset, until the result is called.

        This is for episodes that are scored after later ones have begun.
        """
        if self._environment is None:
            return lambda: None
        return self._environment.reserve([episode.instance for episode in episodes])

    def rows(self, episodes: Sequence[Episode]) -> list[dict[str, Any]]:
        """Return the rows for reward functions, with each sample's environment, as in TRL."""
        if self._environment is None:
            return [episode.prompt.row for episode in episodes]
        return [{**episode.prompt.row, "environments": episode.instance} for episode in episodes]

    def rewards(self, episodes: Sequence[Episode]) -> dict[str, list[list[float | None]]]:
        """Return the environment's rewards for each sample and turn, under its name."""
        if self._environment is None or not self._gives_rewards:
            return {}
        return {self._environment.name: [episode.rewards for episode in episodes]}

    def metrics(self, episodes: Sequence[Episode]) -> dict[str, float]:
        """Return the counts of turns, tokens and tool calls, as means over the samples."""
        counts = sum((episode.counts for episode in episodes), Counter[str]())
        totals = {
            "turns": sum(len(episode.rewards) for episode in episodes),
            "out_of_turns_fraction": sum(e.ended_by == "max_turns" for e in episodes),
            "given_tokens": counts["given_tokens"],
            "cut_outputs": counts["cut_outputs"],
        }
        if self._tools:
            totals["tool_calls"] = counts["calls"]
            totals["tool_failures"] = sum(counts[kind] for kind in _FAILURES)
            totals |= {f"tool_failures/{kind}": counts[kind] for kind in _FAILURES}
        return {name: total / len(episodes) for name, total in totals.items()}

    def record(self, episode: Episode) -> dict[str, Any]:
        """Return the fields that an episode adds to its line of `samples.jsonl`."""
        record: dict[str, Any] = {"messages": episode.messages, "ended_by": episode.ended_by}
        if self._gives_rewards:
            record["turn_rewards"] = episode.rewards
        if self._tools:
            record["tool_failures"] = {k: episode.counts[k] for k in _FAILURES if episode.counts[k]}
        return record

    def _begin(self, episodes: list[Episode], size: int, seed: int) -> None:
        """Reset the environments. A group's samples with equal observations share a prompt."""
        observations = [""] * len(episodes)
        if environment := self._environment:
            # A resumed run makes its instances at another step, which must not move the generators.
            state, resets = rng_state(), []
            instances = environment.instances(len(episodes))
            set_rng_state(state)
            for i, instance in enumerate(instances):
                episodes[i].instance = instance
                # A group gets one seed, since its samples are compared with each other.
                own = derive_seed(seed, "environment", i // size) % 2**31
                resets.append(environment.reset(instance, episodes[i].prompt.row, own))
            # Without a seed it may draw from the global generators, which must go in order.
            observations = self._scheduler.run(resets, in_order=not environment.seeded)
        openings: dict[tuple[int, str], Prompt] = {}
        for i, (episode, observation) in enumerate(zip(episodes, observations, strict=True)):
            key = i // size, self._truncated(episode, observation)
            if key not in openings:
                openings[key] = self._transcript.opening(episode.prompt, key[1])
            episode.prompt = openings[key]

    def _reply(self, episode: Episode, sample: Sample) -> Task[list[int] | None]:
        """Return the tokens that precede the sample's next turn, or None if it has ended."""
        replies = yield from self._answers(episode, sample)
        if replies:
            given = self._transcript.between(episode.prompt.row, sample.leaf, replies)
            if len(sample.completion_ids) + len(given) < self._config.max_new_tokens:
                episode.messages += replies
                episode.counts["given_tokens"] += len(given)
                return given
            episode.ended_by = "max_new_tokens"
        if self._environment and self._environment.scores:
            final = yield from self._environment.final_reward(episode.instance)
            if final is not None:
                episode.rewards[-1] = (episode.rewards[-1] or 0.0) + final
        return None

    def _answers(self, episode: Episode, sample: Sample) -> Task[list[Message]]:
        """Return the messages that answer the sample's last turn, or none if it has ended."""
        said = self._codec.read(sample, episode.prompt)
        episode.messages.append(self._codec.template.message(said))
        episode.rewards.append(None)
        calls = said.calls if self._tools else ()
        cut = sample.finish_reason == "length"
        if cut:
            episode.ended_by = "max_new_tokens"
        observation = None
        if not calls and self._environment and self._environment.steps:
            step = yield from self._environment.step(episode.instance, said.content)
            episode.rewards[-1] = step.reward
            if step.done and not cut:
                episode.ended_by = "environment"
            observation = None if step.done else step.observation
        if cut or (not calls and observation is None):
            return []
        if len(episode.rewards) == self._config.max_turns:
            episode.ended_by = "max_turns"
            return []
        if observation is not None:
            return [{"role": "user", "content": self._truncated(episode, observation)}]
        replies = []
        for call in calls:
            output = yield from self._call(episode, call)
            # A template may print the name, so it is never one that the model made up.
            name = call.name if isinstance(call, Call) and call.name in self._tools else "unknown"
            replies.append(
                {"role": "tool", "name": name, "content": self._truncated(episode, output)}
            )
        return replies

    def _call(self, episode: Episode, call: Call | Malformed) -> Task[str]:
        """Return a tool's output. A failure is counted and shown to the model, as in TRL."""

        def failure(kind: str, problem: str) -> str:
            episode.counts[kind] += 1
            return str({"error": problem})

        episode.counts["calls"] += 1
        if isinstance(call, Malformed):
            return failure("malformed", call.problem)
        if (tool := self._tools.get(call.name)) is None:
            names = ", ".join(self._tools)
            return failure("unknown", f"there is no tool {call.name:.80}; the tools are {names}")
        try:
            keywords = tool.checked(copied(call.arguments))
        except BadArgumentsError as error:
            return failure("bad_arguments", str(error))
        function = getattr(episode.instance, tool.method) if tool.method else tool.function
        try:
            result = yield partial(function, **keywords)
            printed = str(result)
        except TimedOutError as error:
            if tool.method:
                self._discard(episode)
            self._warn_once(tool.name, error, str(error))
            return failure("timed_out", f"{tool.name} {error}")
        except Exception as error:
            self._warn_once(tool.name, error, f"raised {describe(error)}")
            return failure("raised", str(error) or type(error).__name__)
        text = text_of(result, f"tool {tool.name!r}")
        return printed if text is None else text

    def _truncated(self, episode: Episode, text: str) -> str:
        if (over := len(text) - self._config.max_tool_output) > 0:
            episode.counts["cut_outputs"] += 1
            text = f"{text[:-over]}... ({over} more characters)"
        return text.encode(errors="replace").decode()  # a tokenizer refuses lone surrogates

    def _discard(self, episode: Episode) -> None:
        if self._environment:
            self._environment.discard(episode.instance)

    def _warn_once(self, tool: str, error: Exception, what: str) -> None:
        """Log each kind of failure once, since a tool's bug looks like the model's mistake."""
        if (tool, type(error)) not in self._reported:
            self._reported.add((tool, type(error)))
            _log.warning("tool %r %s; more of these are only counted", tool, printable(what))


def _closed(sample: Sample, episode: Episode) -> Sample:
    """Return the sample as cut off, if a reply did not fit after its last turn."""
    is_cut = episode.ended_by == "max_new_tokens"
    return replace(sample, finish_reason="length") if is_cut else sample

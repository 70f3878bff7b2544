"""The prompts that ran longest start first, and no sample or resumed run shows it."""

from dataclasses import replace

import pytest

from rl_engine.errors import UserError
from rl_engine.llm.rollout import lengths
from rl_engine.llm.rollout.lengths import LengthRecord
from rl_engine.llm.rollout.packed import PackedRollout
from rl_engine.llm.rollout.sampling import SamplingParams
from rl_engine.llm.samples import Sample, Segment
from tests.llm import naive, tiny

LIMITS = [5] * 8 + [17]
SAMPLING = SamplingParams(completions=2, max_new_tokens=20, stop_ids=frozenset(), temperature=0.7)


def test_the_longest_first_takes_fewer_steps_for_the_same_samples():
    model = tiny.model(num_hidden_layers=1)
    rollout, steps = PackedRollout(tiny.policy(model), 6), []
    # What follows a prompt's root counts against `max_new_tokens`.
    asked = [Segment([7] * (20 - n), Segment([5 + i])) for i, n in enumerate(LIMITS)]

    def sample(sampling, expected):
        steps.clear()
        options = {"expected": expected, "progress": steps.append}
        return rollout.generate(asked, sampling, 0, **options), len(steps)

    (plain, before), (ordered, after) = sample(SAMPLING, None), sample(SAMPLING, LIMITS)
    assert (before, after) == (24, 16)
    assert [s.ids for s in ordered] == [s.ids for s in plain]
    assert [s.leaf.parent for s in ordered] == [prompt for prompt in asked for _ in range(2)]

    stored = replace(SAMPLING, keyed_draws=False)
    (plain, before), (ordered, after) = sample(stored, None), sample(stored, LIMITS)
    assert ([s.ids for s in ordered], after) == ([s.ids for s in plain], before)


def note(record, step, **groups):
    record.reach(step)
    made = [Segment([0] * n, None, [0.0] * n) for group in groups.values() for n in group]
    record.note([Segment([ord(x)]) for x in groups], [Sample(x, "stop", 0) for x in made])


def expected(record, step, names):
    record.reach(step)
    return record.expected([Segment([ord(x)]) for x in names])


def test_the_record_holds_the_latest_prompts_of_finished_steps(monkeypatch):
    monkeypatch.setattr(lengths, "_PROMPTS", 3)
    record = LengthRecord()
    note(record, 0, a=[9, 9], b=[9, 9])
    assert expected(record, 0, "ab") == [0, 0]  # The step is taken again.
    note(record, 0, a=[2, 8], b=[4, 1])
    assert expected(record, 1, "abc") == [8, 4, 6]
    note(record, 1, a=[2, 2], c=[1, 1], d=[12, 3])
    assert expected(record, 2, "abcd") == [5, 6, 1, 12]

    loaded = LengthRecord()
    loaded.load_state_dict(record.state_dict())
    for each in (record, loaded):
        note(each, 2, e=[2])
        assert expected(each, 3, "acde") == [5, 1, 12, 2]
    loaded.load_state_dict(None)
    assert expected(loaded, 4, "a") == [0]


def test_a_run_orders_its_prompts_as_if_it_had_never_stopped_or_failed(tmp_path, monkeypatch):
    given, generate = [], PackedRollout.generate

    def watched(self, prompts, sampling, *args, expected, **others):
        if sampling.temperature:
            given.append(expected)
        return generate(self, prompts, sampling, *args, expected=expected, **others)

    def train(name, steps, **options):
        small = {"prompts_per_step": 4, "rollout_batch_size": 4, "stop_strings": tuple("abcdef")}
        model = tiny.model(num_hidden_layers=1)
        options |= {"steps": steps, "resume": True, "schedule_steps": 3, **small}
        list(tiny.trainer(tmp_path / name, model, tiny.PROMPTS[:4], **options).steps())

    def spread(completion_ids, trainer_state):
        return [1 / (1 - trainer_state.global_step)] and tiny.spread(completion_ids)

    monkeypatch.setattr(PackedRollout, "generate", watched)
    train("whole", 3, eval_data=tiny.PROMPTS[:4], eval_every=1)
    unbroken, given = given, []
    with pytest.raises(UserError, match="ZeroDivisionError"):
        train("parts", 3, rewards=[spread])
    train("parts", 3)
    assert given == [*unbroken[:2], *unbroken[1:]]
    assert len({*unbroken[0]}) == 1 < len({*unbroken[2]})
    whole, parts = (naive.read_lines(tmp_path / x / "samples.jsonl") for x in ("whole", "parts"))
    assert parts == whole

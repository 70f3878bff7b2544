"""The scheduler and its allocator, driven with no model against a table of what each slot holds."""

import random
from itertools import chain

import pytest

from rl_engine.errors import UserError
from rl_engine.llm.rollout.kv_cache import MAX_RUNS, least_slots
from rl_engine.llm.rollout.sampling import Completion, SamplingParams
from rl_engine.llm.rollout.scheduler import Demand, Scheduler
from rl_engine.llm.samples import Segment


class Simulation:
    """A rollout whose completions stop at given lengths, and whose cache holds labels."""

    def __init__(self, prompts, lengths, limit, batch_size, slots, ahead=0, replies=None):
        count = len(lengths) // len(prompts)
        self.sampling = SamplingParams(completions=count, max_new_tokens=limit, stop_ids={1})
        groups = [Completion.group(Segment([0] * n), self.sampling, bool(replies)) for n in prompts]
        self.lengths = dict(zip(chain(*groups), lengths, strict=True))
        self.demand = Demand.of(groups, batch_size)
        self.slots, self.ahead, self.replies = slots(self.demand), ahead, replies
        self.scheduler = Scheduler(groups, self.demand, self.slots, self._move)
        self.cache, self.rows = {}, set()
        self.recomputed = self.steps = self.moves = self.most_runs = 0
        self._computed = set()

    def run(self, check=lambda: None):
        scheduler = self.scheduler
        for _ in range(10 * sum(self.lengths.values()) + 10):
            check()
            if groups := scheduler.admit(50):
                for group in groups:
                    self.rows.update(group)
                    self._write(group[0].prompt, 0, group[0].prompt.limit)
                    for row in group:
                        if not row.completion.length:
                            self._draw(row.completion)
            elif rows := scheduler.batch():
                assert len(rows) <= self.demand.rows
                self._step(rows)
            else:
                assert all(completion.done for completion in self.lengths)
                assert scheduler.allocator.free == self.slots - 1
                return self
        raise AssertionError("the rollout does not end")

    def _step(self, rows):
        for completion in (row.completion for row in rows if row.completion.finish_reason):
            given = [0] * self.replies.randrange(9)
            if completion.length + len(given) < self.lengths[completion]:
                completion.next_turn(completion.to_sample(0).leaf, given)
            else:
                completion.awaits_reply = False
        self.steps += 1
        for row in self.scheduler.reserve([x for x in rows if not x.completion.done], self.ahead):
            self._write(row.own, row.cached, row.completion.length)
            row.cached = row.completion.length
            self.most_runs = max(self.most_runs, len(row.prompt.runs) + len(row.own.runs))
            self._draw(row.completion)

    def _write(self, own, start, stop):
        for place, slot in zip(range(start, stop), chain(*own.between(start, stop)), strict=True):
            self.cache[slot] = own, place
            self.recomputed += (own, place) in self._computed
            self._computed.add((own, place))

    def _move(self, sources, targets):
        pairs = zip(chain(*sources), chain(*targets), strict=True)
        self.cache |= {new: self.cache.get(old) for old, new in pairs}
        self.moves += 1

    def _draw(self, completion):
        ends_turn = self.replies and self.replies.random() < 0.2
        stops = ends_turn or completion.length + 1 >= self.lengths[completion]
        completion.append(int(bool(stops)), 0.0, self.sampling, 0)

    def check_slots(self):
        held = {own for row in self.rows for own in (row.prompt, row.own)}
        slots = [slot for own in held for run in own.runs for slot in run]
        assert len(set(slots)) == len(slots) == self.slots - 1 - self.scheduler.allocator.free
        assert all(len(own.runs) <= MAX_RUNS for own in held)
        assert set(slots) <= set(range(1, self.slots))
        for row in self.rows:
            for own, count in ((row.prompt, row.prompt.size), (row.own, row.cached)):
                found = [self.cache[slot] for run in own.between(0, count) for slot in run]
                assert row.completion.done or found == [(own, place) for place in range(count)]


@pytest.mark.parametrize("seed", range(60))
def test_every_rollout_ends_with_no_slot_shared_lost_or_overwritten(seed):
    draw = random.Random(seed)
    prompts = [draw.randint(1, 30) for _ in range(draw.randint(1, 6))]
    limit = draw.randint(1, 40)
    lengths = [draw.randint(1, limit) for _ in range(len(prompts) * draw.randint(1, 4))]
    least = least_slots(max(prompts), max(lengths))
    slots = least + draw.choice([0, 1, 7, 30, 100])
    options = {"ahead": draw.choice([0, 7]), "replies": draw.choice([None, draw])}
    simulation = Simulation(
        prompts, lengths, limit, draw.randint(1, 12), lambda _: slots, **options
    )
    simulation.run(simulation.check_slots)


def workload(slots):
    draw = random.Random(0)
    prompts = [draw.randint(20, 60) for _ in range(16)]
    lengths = [min(int(draw.lognormvariate(5, 0.8)) + 1, 400) for _ in range(128)]
    return Simulation(prompts, lengths, 400, 64, slots).run()


def test_with_all_that_the_rows_could_fill_nothing_is_recomputed_and_rows_are_whole():
    simulation = workload(lambda demand: demand.slots)
    assert simulation.recomputed == simulation.moves == 0
    assert simulation.most_runs <= 3


def test_with_a_tenth_of_that_little_is_recomputed_and_the_cache_is_well_used():
    simulation = workload(lambda demand: demand.slots // 10)
    tokens = sum(simulation.lengths.values())
    assert 0 < simulation.recomputed < 0.3 * tokens
    # Regions of the full length would have room for 6 rows.
    assert tokens / simulation.steps > 9
    assert 0 < simulation.moves < simulation.steps / 20


def test_a_row_is_refused_only_when_it_has_outgrown_the_cache():
    def run(prompt, length):
        return Simulation([5, prompt], [9, 9, length, 9], 1000, 4, lambda _: 30).run()

    run(10, 20)
    with pytest.raises(UserError, match=r"of 30 tokens .* of 10 .* 20 .*--cache-tokens to 1,010"):
        run(10, 21)
    with pytest.raises(UserError, match=r"prompt of 30 tokens\. Raise --cache-tokens to 1,030"):
        run(30, 1)

// The recurrences' forward pass. Bound by the multiply-add units: each token has three products
// with its head's state (two in linear attention), which stays in the nearest caches. A task is one
// value head of one tree, so no sum depends on the threads.
#include "cpu/delta_rule.h"

namespace rl::RL_ISA {
namespace {

using namespace recurrence;

class Walk {
 public:
  Walk(Arena& arena, const RecurrenceForward& a, const Forest& forest,
       const std::vector<int64_t>& slots, int64_t slot_count)
      : a_(a),
        forest_(forest),
        slots_(slots),
        chunk_(arena, a.in),
        surprise_(arena.take(kChunk, a.in.v_dim)),
        states_(arena.take(slot_count * a.in.k_dim, a.in.v_dim)) {}

  void through(const RunTree& tree, int64_t head) {
    chunk_.head = head;
    float* initial = chunk_.initial(tree.root, state_of(tree.begin));
    for (int64_t i = tree.begin; i < tree.end; ++i) {
      const TokenRun& run = a_.in.runs[i];
      float* state = run.parent <= tree.begin ? initial : state_of(run.parent);
      const bool needed = forest_.last_child[i] >= 0 || !forest_.finals[i].empty();
      for (int64_t c = 0, chunks = chunks_of(run); c < chunks; ++c) {
        chunk_.open(run, c);
        answer(state, token_after(a_.in, i, c));
        if (needed || c + 1 < chunks) chunk_.advance(state, state_of(i));
        state = state_of(i);
      }
      for (const int64_t place : forest_.finals[i]) chunk_.write_state(state, a_.states, place);
    }
  }

 private:
  float* state_of(int64_t run) const { return states_[slots_[run] * a_.in.k_dim]; }

  void answer(float* state, int64_t next) {
    Chunk& c = chunk_;
    c.expect_output(a_.out, false);
    c.expect_keys(a_.in.k, next), c.expect_keys(a_.in.q, next), c.expect_values(a_.in.v, next);
    c.read_queries();
    c.find_dots(2 * c.n), c.read_state(state, 2 * c.n);
    c.find_written(surprise_);
    const Block out = c.reads.from(c.n);
    c.multiply(
        {c.dots.from(c.n).matrix(), c.written, out, c.n, c.n, c.v_dim, out.data, c.from_start});
    for (int64_t i = 0; i < c.n; ++i) scale_row(out[i], a_.in.scale, c.v_dim, out[i]);
    c.write_rows(out, c.v_dim, a_.out);
  }

  const RecurrenceForward& a_;
  const Forest& forest_;
  const std::vector<int64_t>& slots_;
  Chunk chunk_;
  Block surprise_, states_;
};

}  // namespace

void run(const RecurrenceForward& a, const Context& context) {
  const Forest forest(a.in);
  // Where each run's state lies. A last child updates its parent's in place.
  std::vector<int64_t> slots(a.in.run_count);
  int64_t slot_count = 1;
  for (int64_t i = 0; i < a.in.run_count; ++i) {
    const int64_t parent = a.in.runs[i].parent;
    if (parent >= 0) slots[i] = slots[parent] + (forest.last_child[parent] != i);
    slot_count = std::max(slot_count, slots[i] + 1);
  }
  parallel_uneven(context, forest.trees.size() * a.in.v_heads, [&](int64_t task) {
    [[maybe_unused]] const FlushToZero flush;
    Arena::build<Walk>(a, forest, slots, slot_count)
        .through(forest.trees[task / a.in.v_heads], task % a.in.v_heads);
  });
}

}  // namespace rl::RL_ISA

// The recurrences' backward pass. Bound by the multiply-add units: each token has eight products
// with its head's state or that state's gradient (five in linear attention).
//
// Nothing comes from the forward pass. A task walks one tree depth first: on the way down it
// computes a run's states again, and on the way up it differentiates the run. It so holds the
// states of one path only. How value heads are dealt to tasks depends on the shapes alone, so no
// sum depends on the threads.
#include <memory>

#include "cpu/delta_rule.h"

namespace rl::RL_ISA {
namespace {

using namespace recurrence;

// A path of more chunks than this keeps only every kSpacing-th state, for one more product a token.
constexpr int64_t kMostDense = 64, kSpacing = 8;
// With fewer key heads than this, the value heads of each are shared among several tasks.
constexpr int64_t kLeastTasks = 16;

// What the runs from a root down to some run hold between them.
struct Held {
  int64_t runs = 0, chunks = 0, states = 0;
};

struct Plan {
  int64_t spacing = 1;
  std::vector<Held> above;  // by run, without the run itself
  Held most;
  int64_t parts;  // the tasks for each key head of a tree

  explicit Plan(const TreeRecurrence& in)
      : above(in.run_count), parts(std::min(in.group(), ceil_div(kLeastTasks, in.k_heads))) {
    measure(in);
    if (most.chunks > kMostDense) spacing = kSpacing, measure(in);
  }

 private:
  void measure(const TreeRecurrence& in) {
    const auto through = [&](int64_t i) {
      const int64_t chunks = chunks_of(in.runs[i]);
      const int64_t states = chunks ? ceil_div(chunks, spacing) : 1;
      return Held{above[i].runs + 1, above[i].chunks + chunks, above[i].states + states};
    };
    most = {};
    for (int64_t i = 0; i < in.run_count; ++i) {
      if (in.runs[i].parent >= 0) above[i] = through(in.runs[i].parent);
      const Held held = through(i);
      most = {std::max(most.runs, held.runs), std::max(most.chunks, held.chunks),
              std::max(most.states, held.states)};
    }
  }
};

// Writes a gradient of q or k, given that of the normalised row `unit`.
void write_key_gradient(const TreeRecurrence& in, float* d_unit, const float* unit, float norm,
                        OutputRows to, int64_t token, int64_t head) {
  if (in.normalize) {
    add_row(unit, -dot(d_unit, unit, in.k_dim), in.k_dim, d_unit);
    scale_row(d_unit, norm, in.k_dim, d_unit);
  }
  write(d_unit, in.k_dim, to.data, to.dtype, (token * in.k_heads + head) * in.k_dim);
}

// The gradients of one chunk. As in Chunk, rows for the keys are stacked on rows for the queries.
class ChunkGradient {
 public:
  Block d_kq;  // of the normalised rows

  ChunkGradient(Arena& arena, const RecurrenceBackward& a)
      : d_kq(arena.take(2 * kChunk, a.in.k_dim)),
        a_(a),
        d_reads_(arena.take(2 * kChunk, a.in.v_dim)),
        d_written_(arena.take(kChunk, a.in.v_dim)),
        d_dots_(arena.take(2 * kChunk, kChunk)),
        d_k_to_end_(arena.take(kChunk, a.in.k_dim)),
        v_columns_(arena.take(round_up(a.in.v_dim, kLanes), 2 * kChunk)),
        k_columns_(arena.take(a.in.k_dim, 2 * kChunk)) {}

  // `c` has its keys and U, and `surprise` is W. `d_after` may be null, and may be `d_before`.
  void find(Chunk& c, Block surprise, float* before, float* d_after, float* d_before) {
    const int64_t n = c.n, first = c.first_row();
    c.read_queries(), c.find_dots(2 * n);
    through_values(c, surprise, d_after);
    if (a_.d_q.data || a_.d_k.data || a_.d_g.data) {
      through_states(c, before, d_after);
      if (a_.d_g.data) through_decay(c, before, d_after);
      through_dots(c);
    }
    if (!d_before) return;
    for (int64_t i = first; i < 2 * n; ++i) {
      scale_row(d_reads_[i], c.from_start[i], c.v_dim, d_reads_[i]);
    }
    c.multiply({c.kq.from(first).transposed(), d_reads_.from(first), c.state(d_before), c.k_dim,
                2 * n - first, c.v_dim, d_after, c.across(), 0});
  }

 private:
  // Writes the gradients of v and beta. `d_reads_` becomes minus that of v, on that of the output.
  void through_values(Chunk& c, Block surprise, float* d_after) {
    const int64_t n = c.n;
    const Block d_out = d_reads_.from(n);
    read_rows(a_.d_out.head(c.head), c.start, n, c.v_dim, d_out);
    for (int64_t i = 0; i < n; ++i) scale_row(d_out[i], a_.in.scale, c.v_dim, d_out[i]);
    c.multiply({c.kq.matrix(), c.state(d_after), d_written_, n, d_after ? c.k_dim : 0, c.v_dim});
    c.multiply({c.dots.from(n).transposed(), d_out, d_written_, n, n, c.v_dim, d_written_.data,
                c.to_end()});
    if (!c.delta) return c.write_rows(d_written_, c.v_dim, a_.d_v);
    c.substitute<true>(d_written_, d_reads_);
    c.write_rows(d_reads_, c.v_dim, a_.d_v);
    float d_beta[kChunk];
    for (int64_t i = 0; i < n; ++i) {
      d_beta[i] = dot(d_written_[i], surprise[i], c.v_dim);
      scale_row(d_reads_[i], -1.0f, c.v_dim, d_reads_[i]);
    }
    c.write_rows({d_beta, 1}, 1, a_.d_beta);
  }

  // The products that sum over the values' axis, before any decay.
  void through_states(const Chunk& c, float* before, float* d_after) {
    const int64_t first = c.first_row(), rows = 2 * c.n - first;
    transpose(d_reads_.from(first), rows, c.v_dim, v_columns_);
    times_transposed_state(c, before, rows, d_kq.from(first));
    transpose(c.written, c.n, c.v_dim, v_columns_);
    times_transposed_state(c, d_after, c.n, d_k_to_end_);
    c.multiply(
        {d_reads_.from(first).matrix(), v_columns_, d_dots_.from(first), rows, c.v_dim, c.n});
  }

  // x S^T, where `v_columns_` is x^T. Transposing the result costs less than transposing S.
  void times_transposed_state(const Chunk& c, float* state, int64_t rows, Block to) {
    if (!state) return (void)std::fill_n(to.data, rows * to.pitch, 0.0f);
    c.multiply({c.state(state).matrix(), v_columns_, k_columns_, c.k_dim, c.v_dim, rows});
    transpose(k_columns_, c.k_dim, rows, to);
  }

  // A token's decay is a factor of each term whose span holds it, so its gradient is their sum.
  void through_decay(const Chunk& c, float* before, float* d_after) const {
    const int64_t n = c.n;
    float prefixes = before && d_after ? *c.across() * dot_states(c, before, d_after) : 0.0f;
    float spans[kChunk] = {}, d_g[kChunk];  // spans[j]: the terms from j to token i or beyond
    for (int64_t j = 0; j < n; ++j)
      spans[j] = c.to_end()[j] * dot(d_k_to_end_[j], c.kq[j], c.k_dim);
    for (int64_t i = n - 1; i >= 0; --i) {
      for (int64_t row = c.first_row() + i; row < 2 * n; row += n) {
        prefixes += c.from_start[i] * dot(d_kq[row], c.kq[row], c.k_dim);
        for (int64_t j = 0; j < i; j += kLanes) {
          store(spans + j, fma(load(d_dots_[row] + j), load(c.dots[row] + j), load(spans + j)));
        }
      }
      Vec sum = {};
      for (int64_t j = 0; j < i; j += kLanes) sum += keep(first_lanes(i - j), load(spans + j));
      d_g[i] = prefixes + sum_lanes(sum);
    }
    c.write_rows({d_g, 1}, 1, a_.d_g);
  }

  static float dot_states(const Chunk& c, float* x, float* y) {
    Vec total = {};
    for (int64_t i = 0; i < c.k_dim; ++i) total += products(c.state(x)[i], c.state(y)[i], c.v_dim);
    return sum_lanes(total);
  }

  // Completes `d_kq`.
  void through_dots(const Chunk& c) {
    const int64_t n = c.n, first = c.first_row();
    c.apply_decay(d_dots_, 2 * n);
    for (int64_t i = 0; c.delta && i < n; ++i) {  // A key is on both sides of K K^T.
      d_dots_[i][i] = 0.0f;
      for (int64_t j = 0; j < i; ++j) d_dots_[j][i] = d_dots_[i][j];
    }
    c.multiply({d_dots_.from(first).matrix(), c.kq, d_kq.from(first), 2 * n - first, n, c.k_dim,
                d_kq[first], c.from_start});
    c.multiply({d_dots_.from(n).transposed(), c.kq.from(n), c.delta ? d_k_to_end_ : d_kq, n, n,
                c.k_dim, d_k_to_end_.data, c.to_end()});
    for (int64_t i = 0; c.delta && i < n; ++i) add_row(d_k_to_end_[i], 1.0f, c.k_dim, d_kq[i]);
  }

  const RecurrenceBackward& a_;
  Block d_reads_, d_written_, d_dots_, d_k_to_end_, v_columns_, k_columns_;
};

class Walk {
 public:
  Walk(Arena& arena, const RecurrenceBackward& a, const Forest& forest, const Plan& plan)
      : a_(a),
        in_(a.in),
        forest_(forest),
        plan_(plan),
        chunk_(arena, in_),
        gradient_(arena, a),
        surprises_(arena.take(chunk_.delta ? plan.most.chunks * kChunk : 0, in_.v_dim)),
        kept_(arena.take(plan.most.states * in_.k_dim, in_.v_dim)),
        between_(arena.take((plan.spacing - 1) * in_.k_dim, in_.v_dim)),
        d_states_(arena.take(plan.most.runs * in_.k_dim, in_.v_dim)),
        sums_(arena.take(in_.group() > 1 && plan.parts == 1 ? 2 * in_.tokens : 0, in_.k_dim)) {}

  // Takes the value heads [begin, end), which share a key head. If they are not all of its heads,
  // `partial` gets their part of the gradients of the normalised k and q, in two rows a token.
  void through(const RunTree& tree, int64_t begin, int64_t end, Block partial) {
    if (partial.data) sums_ = partial;
    for (chunk_.head = begin; chunk_.head < end; ++chunk_.head) {
      adds_ = chunk_.head > begin, finishes_ = chunk_.head == end - 1 && !partial.data;
      path_.assign(1, {tree.begin, chunk_.initial(tree.root, kept_.data), nullptr});
      for (int64_t i = tree.begin + 1; i <= tree.end; ++i) {
        while (path_.back().run != (i < tree.end ? in_.runs[i].parent : tree.begin)) ascend();
        if (i < tree.end) descend(i);
      }
      if (!a_.d_initial) continue;
      add_given(path_[0]);
      chunk_.write_state(path_[0].d_state, a_.d_initial, tree.root);
    }
  }

 private:
  // A run on the current path, its final state, and that state's gradient so far.
  struct Step {
    int64_t run;
    float *state, *d_state;
  };

  float* at(Block states, int64_t index) const { return states[index * in_.k_dim]; }
  float* room_for_gradient(int64_t run) const { return at(d_states_, plan_.above[run].runs); }

  Block surprise(int64_t run, int64_t chunk) const {
    return chunk_.delta ? surprises_.from((plan_.above[run].chunks + chunk) * kChunk) : Block{};
  }

  // Where the state after a chunk lies. Those in `between_` are overwritten by other chunks'.
  float* after(int64_t run, int64_t chunk) const {
    const int64_t spacing = plan_.spacing;
    const bool kept = (chunk + 1) % spacing == 0 || chunk + 1 == chunks_of(in_.runs[run]);
    return kept ? at(kept_, plan_.above[run].states + chunk / spacing)
                : at(between_, chunk % spacing);
  }

  float* before(int64_t run, int64_t chunk) const {
    return chunk ? after(run, chunk - 1) : path_[plan_.above[run].runs - 1].state;
  }

  void descend(int64_t run) {
    Chunk& c = chunk_;
    const int64_t chunks = chunks_of(in_.runs[run]);
    for (int64_t i = 0; i < chunks; ++i) {
      c.open(in_.runs[run], i);
      const bool turns = i + 1 == chunks && forest_.last_child[run] < 0;
      const int64_t next = turns ? c.start : token_after(in_, run, i);
      c.expect_keys(turns ? in_.q : in_.k, next), c.expect_values(turns ? a_.d_out : in_.v, next);
      c.find_dots(c.n), c.read_state(before(run, i), c.n);
      c.find_written(surprise(run, i));
      if (!turns) c.advance(before(run, i), after(run, i));
    }
    path_.push_back({run, after(run, chunks - 1), nullptr});
  }

  // Opens a chunk that `descend` has been through.
  void reopen(int64_t run, int64_t index) {
    Chunk& c = chunk_;
    c.open(in_.runs[run], index);
    if (!c.delta) return c.read_values(c.written);
    const Block w = surprise(run, index);
    for (int64_t i = 0; i < c.n; ++i) scale_row(w[i], c.beta[i], c.v_dim, c.written[i]);
  }

  void look_ahead(int64_t run, int64_t index) const {
    const Chunk& c = chunk_;
    c.expect_output(a_.d_v, false);
    if (finishes_) c.expect_output(a_.d_k, true), c.expect_output(a_.d_q, true);
    if (adds_ || !finishes_) {
      c.ahead.add({sums_.data, DType::kFloat32, sums_.pitch}, 2 * c.start, 2 * c.n, c.k_dim);
    }
    if (index == 0) {
      const int64_t next = token_after(in_, run, chunks_of(in_.runs[run]) - 1);
      return c.expect_keys(in_.k, next), c.expect_values(in_.v, next);
    }
    const int64_t next = c.start - kChunk;
    c.expect_keys(in_.q, next), c.expect_values(a_.d_out, next), c.expect_keys(in_.k, next);
    if (!c.delta) return c.expect_values(in_.v, next);
    c.ahead.add({surprise(run, index - 1).data, DType::kFloat32, surprises_.pitch}, 0, kChunk,
                c.v_dim);
  }

  void ascend() {
    add_given(path_.back());
    const int64_t run = path_.back().run, chunks = chunks_of(in_.runs[run]);
    float *d_state = path_.back().d_state, *room = room_for_gradient(run);
    path_.pop_back();
    const bool passes_up = path_.size() > 1 || a_.d_initial;
    for (int64_t i = chunks - 1; i >= 0; --i) {
      // A leaf's last states are still in `between_`.
      if (i + 1 == chunks ? forest_.last_child[run] >= 0 : (i + 1) % plan_.spacing == 0) {
        for (int64_t j = i - i % plan_.spacing; j < i; ++j) {
          reopen(run, j), chunk_.advance(before(run, j), after(run, j));
        }
      }
      reopen(run, i), look_ahead(run, i);
      gradient_.find(chunk_, surprise(run, i), before(run, i), d_state,
                     i > 0 || passes_up ? room : nullptr);
      d_state = room;
      deliver(a_.d_k, 0), deliver(a_.d_q, 1);
    }
    if (passes_up) add(room, chunk_.state_pitch, path_.back());
  }

  void add_given(Step& step) const {
    if (!a_.d_states) return;
    for (const int64_t place : forest_.finals[step.run]) {
      add(a_.d_states + (place * in_.v_heads + chunk_.head) * in_.k_dim * in_.v_dim, in_.v_dim,
          step);
    }
  }

  void add(const float* d_state, int64_t pitch, Step& step) const {
    const bool first = !step.d_state;
    step.d_state = room_for_gradient(step.run);
    for (int64_t r = 0; r < in_.k_dim; ++r) {
      const float* from = d_state + r * pitch;
      float* to = chunk_.state(step.d_state)[r];
      each_vector(in_.v_dim, [&](int64_t i, int64_t n) RL_BODY {
        store(to + i, first ? load(from + i, n) : load(from + i, n) + load(to + i));
      });
    }
  }

  // Passes on the chunk's gradient of the keys (half 0) or of the queries (half 1).
  void deliver(OutputRows to, int64_t half) const {
    const Chunk& c = chunk_;
    for (int64_t i = 0; to.data && i < c.n; ++i) {
      const int64_t row = half * c.n + i, sum = 2 * (c.start + i) + half;
      float* d_unit = gradient_.d_kq[row];
      if (adds_) add_row(sums_[sum], 1.0f, c.k_dim, d_unit);
      if (finishes_) {
        write_key_gradient(in_, d_unit, c.kq[row], c.norms[row], to, c.start + i,
                           c.head / in_.group());
      } else {
        std::copy_n(d_unit, round_up(c.k_dim, kLanes), sums_[sum]);
      }
    }
  }

  const RecurrenceBackward& a_;
  const TreeRecurrence& in_;
  const Forest& forest_;
  const Plan& plan_;
  Chunk chunk_;
  ChunkGradient gradient_;
  Block surprises_, kept_, between_, d_states_, sums_;
  std::vector<Step> path_;
  bool adds_ = false, finishes_ = false;
};

// Adds up, in order, the parts of the gradients of one token's k and q.
void sum_parts(const RecurrenceBackward& a, Block partials, int64_t parts, int64_t token) {
  const TreeRecurrence& in = a.in;
  const Block unit{scratch(partials.pitch), 0};
  for (int64_t head = 0; head < in.k_heads; ++head) {
    for (int64_t half = 0; half < 2; ++half) {
      const OutputRows to = half ? a.d_q : a.d_k;
      if (!to.data) continue;
      const auto part = [&](int64_t i) {
        return partials[2 * ((head * parts + i) * in.tokens + token) + half];
      };
      for (int64_t i = 1; i < parts; ++i) add_row(part(i), 1.0f, in.k_dim, part(0));
      float norm = 1.0f;
      if (in.normalize) {
        read_rows((half ? in.q : in.k).head(head), token, 1, in.k_dim, unit);
        norm = norm_of(unit.data, in.k_dim);
        scale_row(unit.data, norm, in.k_dim, unit.data);
      }
      write_key_gradient(in, part(0), unit.data, norm, to, token, head);
    }
  }
}

}  // namespace

void run(const RecurrenceBackward& a, const Context& context) {
  const TreeRecurrence& in = a.in;
  const Forest forest(in);
  const Plan plan(in);
  const int64_t parts = plan.parts, tasks = in.k_heads * parts, pitch = round_up(in.k_dim, kLanes);
  const std::unique_ptr<float[]> memory(parts > 1 ? new float[2 * tasks * in.tokens * pitch]
                                                  : nullptr);
  const Block partials{memory.get(), pitch};
  parallel_uneven(context, forest.trees.size() * tasks, [&](int64_t index) {
    [[maybe_unused]] const FlushToZero flush;
    const int64_t task = index % tasks;
    Arena::build<Walk>(a, forest, plan)
        .through(forest.trees[index / tasks], task * in.group() / parts,
                 (task + 1) * in.group() / parts,
                 parts > 1 ? partials.from(2 * task * in.tokens) : Block{});
  });
  if (parts == 1) return;
  parallel(context, in.tokens, 2 * tasks * pitch,
           [&](int64_t token) { sum_parts(a, partials, parts, token); });
}

}  // namespace rl::RL_ISA

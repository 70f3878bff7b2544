// What both passes of the recurrences share: a chunk of one head's tokens, and the trees of a call.
// rl_engine/ops/delta_rule/reference.py derives the chunked form and names D, a, e, W and U.
#pragma once

#include <vector>

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

#include "cpu/decayed_product.h"
#include "cpu/math.h"
#include "cpu/rows.h"
#include "cpu/threads.h"

namespace rl::RL_ISA::recurrence {

// The work within a chunk grows with its square, so it is as short as keeps the products efficient.
constexpr int64_t kChunk = 16;
constexpr float kNormEps = 1e-6f;

// While this lives, subnormal results are 0. Strong decay makes many, and x86 is slow on them.
class FlushToZero {
#if defined(__x86_64__)
 public:
  FlushToZero() { _mm_setcsr(before_ | _MM_FLUSH_ZERO_ON); }
  ~FlushToZero() { _mm_setcsr(before_); }

 private:
  const unsigned before_ = _mm_getcsr();
#endif
};

// An odd number of cache lines, so that a column's elements spread over all sets of the cache.
inline int64_t pitch_of(int64_t width) { return round_up(width, 16) | 16; }

// Hands out consecutive blocks of a buffer. Without a buffer, it only adds up their sizes.
class Arena {
 public:
  explicit Arena(float* buffer = nullptr) : buffer_(buffer) {}

  Block take(int64_t rows, int64_t width) {
    const Block block{buffer_ ? buffer_ + used_ : nullptr, pitch_of(width)};
    used_ += rows * block.pitch;
    return block;
  }

  // A `Work(arena, args...)` whose blocks lie in this thread's scratch memory.
  template <class Work, class... Args>
  static Work build(const Args&... args) {
    Arena sizes;
    Work{sizes, args...};
    Arena arena(scratch(sizes.used_));
    return Work{arena, args...};
  }

 private:
  float* buffer_;
  int64_t used_ = 0;
};

// Calls body(i) for each vector of a padded row. Rows are short, so the loop's own cost counts.
template <class Body>
RL_INLINE void across_row(int64_t width, const Body& body) {
  int64_t i = 0;
  for (; i + 4 * kLanes <= width; i += 4 * kLanes) {
    body(i), body(i + kLanes), body(i + 2 * kLanes), body(i + 3 * kLanes);
  }
  for (; i < width; i += kLanes) body(i);
}

RL_INLINE Vec products(const float* a, const float* b, int64_t width) {
  Vec sum = {};
  across_row(width, [&](int64_t i) RL_BODY { sum = fma(load(a + i), load(b + i), sum); });
  return sum;
}

inline float dot(const float* a, const float* b, int64_t width) {
  return sum_lanes(products(a, b, width));
}

inline void scale_row(const float* from, float factor, int64_t width, float* to) {
  across_row(width, [&](int64_t i) RL_BODY { store(to + i, load(from + i) * factor); });
}

inline void add_row(const float* from, float factor, int64_t width, float* to) {
  across_row(width, [&](int64_t i) RL_BODY {
    store(to + i, fma(splat(factor), load(from + i), load(to + i)));
  });
}

// Reads `count` rows from `first` on, and pads each with zeros to whole vectors.
inline void read_rows(InputRows x, int64_t first, int64_t count, int64_t width, Block to) {
  with_row(x, first, [&](auto* from) {
    for (int64_t r = 0; r < count; ++r, from += x.stride) {
      float* row = to[r];
      each_vector(width, [&](int64_t i, int64_t n) RL_BODY { store(row + i, load(from + i, n)); });
    }
  });
}

// The factor that normalises a row.
inline float norm_of(const float* row, int64_t width) {
  return 1.0f / __builtin_sqrtf(dot(row, row, width) + kNormEps);
}

// to[i][j] = from[j][i] for j < rows and i < width, both rounded up to whole vectors.
inline void transpose(Block from, int64_t rows, int64_t width, Block to) {
  pack(from.transposed(), round_up(width, kLanes), rows, to.data, to.pitch);
}

// The runs [begin, end) that descend from one root, which is the first of them.
struct RunTree {
  int64_t root, begin, end, tokens;
};

// A call's runs, with what a walk over them needs to know.
struct Forest {
  std::vector<RunTree> trees;  // the largest first
  std::vector<int64_t> last_child;
  std::vector<std::vector<int64_t>> finals;  // by run, its places among the call's final states

  explicit Forest(const TreeRecurrence& in) : last_child(in.run_count, -1), finals(in.run_count) {
    for (int64_t i = 0; i < in.run_count; ++i) {
      const TokenRun& run = in.runs[i];
      if (run.parent < 0) {
        trees.push_back({static_cast<int64_t>(trees.size()), i, i, 0});
      } else {
        last_child[run.parent] = i;
      }
      ++trees.back().end, trees.back().tokens += run.end - run.start;
    }
    for (int64_t i = 0; i < in.final_count; ++i) finals[in.finals[i]].push_back(i);
    std::stable_sort(trees.begin(), trees.end(),
                     [](const RunTree& a, const RunTree& b) { return a.tokens > b.tokens; });
  }
};

// Up to kChunk tokens of one value head. A state is a block [k_dim, v_dim], or null for zeros.
struct Chunk {
  const TreeRecurrence& in;
  const bool delta = in.beta.data != nullptr;
  const int64_t k_dim = in.k_dim, v_dim = in.v_dim, state_pitch = pitch_of(v_dim);
  int64_t head = 0, start = 0, n = 0;

  // These stack n rows for the keys on n for the queries, so that one product serves both.
  Block kq;     // normalised, but not scaled
  Block dots;   // D * (kq K^T)
  Block reads;  // kq S
  float norms[2 * kChunk], from_start[2 * kChunk];

  Block k_columns, decay, written;  // K^T, D and U
  float beta[kChunk];
  mutable Lookahead ahead;

  Chunk(Arena& arena, const TreeRecurrence& call)
      : in(call),
        kq(arena.take(2 * kChunk, k_dim)),
        dots(arena.take(2 * kChunk, kChunk)),
        reads(arena.take(2 * kChunk, v_dim)),
        k_columns(arena.take(round_up(k_dim, kLanes), kChunk)),
        decay(arena.take(kChunk, kChunk)),
        written(arena.take(kChunk, v_dim)) {}

  Block state(float* data) const { return {data, state_pitch}; }
  const float* to_end() const { return decay[n - 1]; }
  const float* across() const { return from_start + n - 1; }
  // Linear attention has no use for the keys' rows of a stacked product.
  int64_t first_row() const { return delta ? 0 : n; }

  void multiply(const DecayedProduct& product) const { RL_ISA::multiply(product, ahead); }

  // Has this chunk's products fetch an input's rows for the chunk that starts at the token `first`.
  void expect_keys(const TokenHeads& x, int64_t first) const {
    ahead.add(x.head(head / in.group()), first, std::min(kChunk, in.tokens - first), k_dim);
  }

  void expect_values(const TokenHeads& x, int64_t first) const {
    ahead.add(x.head(head), first, std::min(kChunk, in.tokens - first), v_dim);
  }

  // The same for its own rows of an output, which has the heads of the keys or of the values.
  void expect_output(OutputRows x, bool of_keys) const {
    if (!x.data) return;
    if (of_keys) return expect_keys({x.data, x.dtype, in.k_heads * k_dim, k_dim}, start);
    expect_values({x.data, x.dtype, in.v_heads * v_dim, v_dim}, start);
  }

  // The state of a root, in `room` unless it is zero.
  float* initial(int64_t root, float* room) const {
    if (!in.initial) return nullptr;
    const float* from = in.initial + root * in.initial_stride + head * k_dim * v_dim;
    read_rows({from, DType::kFloat32, v_dim}, 0, k_dim, v_dim, state(room));
    return room;
  }

  // Copies a state to number `index` of the contiguous `states`.
  void write_state(float* from, float* states, int64_t index) const {
    float* to = states + (index * in.v_heads + head) * k_dim * v_dim;
    if (!from) return (void)std::fill_n(to, k_dim * v_dim, 0.0f);
    for (int64_t i = 0; i < k_dim; ++i) std::copy_n(state(from)[i], v_dim, to + i * v_dim);
  }

  // Writes the chunk's rows of an output [tokens, v_heads, width].
  void write_rows(Block from, int64_t width, OutputRows to) const {
    for (int64_t i = 0; to.data && i < n; ++i) {
      write(from[i], width, to.data, to.dtype, ((start + i) * in.v_heads + head) * width);
    }
  }

  // Moves to chunk `index` of a run, and reads its keys and gates.
  void open(const TokenRun& run, int64_t index) {
    start = run.start + index * kChunk, n = std::min(kChunk, run.end - start);
    ahead.clear();
    read_heads(in.k, 0);
    transpose(kq, n, k_dim, k_columns);
    float steps[kChunk] = {};
    read_gate(in.g, steps);
    if (delta) read_gate(in.beta, beta);
    for (int64_t j = 0; j < kChunk; j += kLanes) store(steps + j, exp(load(steps + j)));
    // Products of the steps, since differences of summed logarithms would cancel.
    for (int64_t j = 0; j < kChunk; j += kLanes) {
      Vec row = {};
      for (int64_t i = 0; i < n; ++i) {
        row = lane_index() == static_cast<int32_t>(i - j) ? splat(1.0f) : row * steps[i];
        store(decay[i] + j, row);
      }
    }
    for (int64_t i = 0; i < n; ++i) from_start[i] = from_start[n + i] = steps[0] * decay[i][0];
  }

  void read_queries() { read_heads(in.q, n); }
  void read_values(Block to) const { read_rows(in.v.head(head), start, n, v_dim, to); }

  // Fills the rows from first_row() to `end` of `dots`.
  void find_dots(int64_t end) {
    const int64_t first = first_row();
    multiply({kq.from(first).matrix(), k_columns, dots.from(first), end - first, k_dim, n});
    apply_decay(dots, end);
  }

  void apply_decay(Block stacked, int64_t end) const {
    for (int64_t i = first_row(); i < end; ++i) {
      const float* factors = decay[i < n ? i : i - n];
      for (int64_t j = 0; j < n; j += kLanes) {
        store(stacked[i] + j, load(stacked[i] + j) * load(factors + j));
      }
    }
  }

  // Fills the same rows of `reads`.
  void read_state(float* before, int64_t end) {
    const int64_t first = first_row(), depth = before ? k_dim : 0;
    multiply(
        {kq.from(first).matrix(), state(before), reads.from(first), end - first, depth, v_dim});
  }

  // Finds U, and in the delta rule W too, from the keys' rows of `dots` and `reads`.
  void find_written(Block surprise) {
    if (!delta) return read_values(written);
    read_values(surprise);
    for (int64_t i = 0; i < n; ++i) add_row(reads[i], -from_start[i], v_dim, surprise[i]);
    substitute<false>(surprise, written);
  }

  // Row after row, x[i] -= sum of dots[i][j] y[j] over earlier j, and y[i] = beta[i] x[i]. The
  // transposed system runs from the last row up.
  template <bool Transposed>
  void substitute(Block x, Block y) const {
    int64_t at = 0;
    for (; v_dim - at >= 8 * kLanes; at += 8 * kLanes) substitute<Transposed, 8>(x, y, at);
    for (; v_dim - at >= 4 * kLanes; at += 4 * kLanes) substitute<Transposed, 4>(x, y, at);
    for (; at < v_dim; at += kLanes) substitute<Transposed, 1>(x, y, at);
  }

  // Writes the state after the chunk, which may replace `before`. This uses up `k_columns`.
  void advance(const float* before, float* after) {
    for (int64_t j = 0; j < n; j += kLanes) {
      const Vec factors = load(to_end() + j);
      for (int64_t i = 0; i < k_dim; ++i) store(k_columns[i] + j, load(k_columns[i] + j) * factors);
    }
    multiply({k_columns.matrix(), written, state(after), k_dim, n, v_dim, before, across(), 0});
  }

 private:
  void read_heads(const TokenHeads& x, int64_t row) {
    read_rows(x.head(head / in.group()), start, n, k_dim, kq.from(row));
    if (!in.normalize) return;
    // In two loops, so that the rows' square roots overlap.
    for (int64_t i = row; i < row + n; ++i) norms[i] = norm_of(kq[i], k_dim);
    for (int64_t i = row; i < row + n; ++i) scale_row(kq[i], norms[i], k_dim, kq[i]);
  }

  void read_gate(const TokenHeads& x, float* to) const {
    read(x.data, x.dtype, start * x.token_stride + head * x.head_stride, x.token_stride, n, to);
  }

  template <bool Transposed, int Vecs>
  void substitute(Block x, Block y, int64_t at) const {
    for (int64_t step = 0; step < n; ++step) {
      const int64_t i = Transposed ? n - 1 - step : step;
      Vec row[Vecs];
      for (int v = 0; v < Vecs; ++v) row[v] = load(x[i] + at + v * kLanes);
      for (int64_t done = 0; done < step; ++done) {
        const int64_t j = Transposed ? n - 1 - done : done;
        const Vec weight = splat(Transposed ? -dots[j][i] : -dots[i][j]);
        for (int v = 0; v < Vecs; ++v) row[v] = fma(weight, load(y[j] + at + v * kLanes), row[v]);
      }
      const float gain = beta[i];
      for (int v = 0; v < Vecs; ++v) {
        store(x[i] + at + v * kLanes, row[v]), store(y[i] + at + v * kLanes, row[v] * gain);
      }
    }
  }
};

// The token that a walk down the runs most likely takes after chunk `index` of the run `run`.
inline int64_t token_after(const TreeRecurrence& in, int64_t run, int64_t index) {
  const int64_t next = in.runs[run].start + (index + 1) * kChunk;
  if (next < in.runs[run].end) return next;
  return run + 1 < in.run_count ? in.runs[run + 1].start : in.tokens;
}

inline int64_t chunks_of(const TokenRun& run) { return ceil_div(run.end - run.start, kChunk); }

}  // namespace rl::RL_ISA::recurrence

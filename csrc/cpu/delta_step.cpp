// A task is one head's state, which comes from memory once and goes back once. That bounds the
// step. The delta rule passes over a state twice, the second time in the cache, and each pass
// prefetches half of the next task's state, so that memory is never idle.
#include <cmath>

#include "cpu/rows.h"
#include "cpu/threads.h"

namespace rl::RL_ISA {
namespace {

constexpr int kRows = 4;  // of a state, taken together
constexpr int64_t kLine = 16;
constexpr int64_t kLead = 2048;  // floats by which a single pass prefetches ahead of itself

// Widens `count` values to `to`, whose last vector is filled up with zeros.
void widen(const StepInput& x, int64_t row, int64_t head, int64_t count, float* to) {
  with_type(x.dtype, [&](auto type) {
    const auto* from = static_cast<const decltype(type)*>(x.data) + x.offset(row, head);
    each_vector(count, [&](int64_t i, int64_t n) RL_BODY { store(to + i, load(from + i, n)); });
  });
}

float number(const StepInput& x, int64_t row, int64_t head) {
  float lanes[kLanes];
  widen(x, row, head, 1, lanes);
  return lanes[0];
}

void normalize(float* x, int64_t count) {
  Vec squares = {};
  for (int64_t i = 0; i < count; i += kLanes) squares = fma(load(x + i), load(x + i), squares);
  const float factor = 1.0f / std::sqrt(sum_lanes(squares) + DeltaStep::kEps);
  for (int64_t i = 0; i < count; i += kLanes) store(x + i, load(x + i) * factor);
}

// Prefetches `count` floats from `ahead`, and moves it on. A few lines go with each vector, since
// many requests at once would stall the arithmetic.
RL_INLINE void prefetch(const float*& ahead, int64_t count) {
  for (int64_t i = 0; i < count; i += kLine) __builtin_prefetch(ahead + i);
  ahead += count;
}

// Calls body(first row, a constant with the count of rows) for all rows of a state.
template <class Body>
RL_INLINE void each_run_of_rows(int64_t rows, const Body& body) {
  int64_t row = 0;
  for (; row + kRows <= rows; row += kRows) body(row, std::integral_constant<int, kRows>{});
  for (; row < rows; ++row) body(row, std::integral_constant<int, 1>{});
}

// sums += S^T k
void recall(const float* state, int64_t rows, int64_t width, const float* k, float* sums,
            const float* ahead) {
  each_run_of_rows(rows, [&](int64_t row, auto count) RL_BODY {
    const float* from = state + row * width;
    Vec keys[kRows];
    for (int r = 0; r < count; ++r) keys[r] = splat(k[row + r]);
    each_vector(width, [&](int64_t i, int64_t n) RL_BODY {
      prefetch(ahead, count * n / 2);
      Vec sum = load(sums + i);
      for (int r = 0; r < count; ++r) sum = fma(keys[r], load(from + r * width + i, n), sum);
      store(sums + i, sum);
    });
  });
}

// S = decay S + k u^T;  sums += S^T q
// A second pass starts from the last rows, which are still in the first-level cache.
template <int Passes>
void update(float* state, int64_t rows, int64_t width, float decay, const float* q, const float* k,
            const float* u, float* sums, const float* ahead) {
  each_run_of_rows(rows, [&](int64_t done, auto count) RL_BODY {
    const int64_t row = Passes == 2 ? rows - count - done : done;
    float* at = state + row * width;
    Vec keys[kRows], queries[kRows];
    for (int r = 0; r < count; ++r) keys[r] = splat(k[row + r]), queries[r] = splat(q[row + r]);
    each_vector(width, [&](int64_t i, int64_t n) RL_BODY {
      prefetch(ahead, count * n / Passes);
      const Vec written = load(u + i);
      Vec sum = load(sums + i), next[kRows];
      for (int r = 0; r < count; ++r) {
        next[r] = fma(splat(decay), load(at + r * width + i, n), keys[r] * written);
        sum = fma(queries[r], next[r], sum);
      }
      for (int r = 0; r < count; ++r) store(at + r * width + i, next[r], n);
      store(sums + i, sum);
    });
  });
}

// The state of a row's head, or null if the row is padding or past the last.
float* state_of(const DeltaStep& a, int64_t task) {
  const int64_t row = task / a.heads;
  if (row >= a.rows || a.pool.is_padding(row)) return nullptr;
  return a.pool.of(row) + task % a.heads * a.key_dim * a.value_dim;
}

void step(const DeltaStep& a, int64_t task) {
  const int64_t row = task / a.heads, head = task % a.heads, rows = a.key_dim, width = a.value_dim;
  const int64_t key_room = round_up(rows, kLine), value_room = round_up(width, kLine);
  float *q = scratch(2 * (key_room + value_room)), *k = q + key_room;
  float *u = k + key_room, *sums = u + value_room;
  std::fill_n(sums, value_room, 0.0f);
  float* state = state_of(a, task);
  if (state) {
    widen(a.q, row, head / a.group, rows, q);
    widen(a.k, row, head / a.group, rows, k);
    widen(a.v, row, head, width, u);
    if (a.normalize) normalize(q, rows), normalize(k, rows);
    const float g = number(a.g, row, head);
    const float decay = g < -87.0f ? 0.0f : std::exp(g);  // A subnormal factor would be slow.
    if (a.beta.data) {
      const float* next = state_of(a, task + 1);
      const float* ahead = next ? next : state;
      recall(state, rows, width, k, sums, ahead);
      const float beta = number(a.beta, row, head);
      for (int64_t i = 0; i < width; i += kLanes) {
        store(u + i, beta * fma(splat(-decay), load(sums + i), load(u + i)));
        store(sums + i, Vec{});
      }
      update<2>(state, rows, width, decay, q, k, u, sums, ahead + rows * width / 2);
    } else {
      update<1>(state, rows, width, decay, q, k, u, sums, state + kLead);
    }
  }
  const float scale = state ? a.scale : 0.0f;
  with_row(a.out, task, width, [&](auto* out) {
    each_vector(width,
                [&](int64_t i, int64_t n) RL_BODY { store(out + i, load(sums + i) * scale, n); });
  });
}

}  // namespace

void run(const DeltaStep& a, const Context& context) {
  parallel(context, a.rows * a.heads, a.key_dim * a.value_dim,
           [&](int64_t task) { step(a, task); });
}

}  // namespace rl::RL_ISA

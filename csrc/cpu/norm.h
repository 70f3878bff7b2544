// The parts of RMSNorm that a row of the hidden state and a head have in common.
#pragma once

#include <cmath>
#include <memory>

#include "cpu/rows.h"
#include "cpu/threads.h"

namespace rl::RL_ISA {

// A sum of products in two chains, so that one's latency hides behind the other.
class Dot {
 public:
  RL_INLINE void add(Vec a, Vec b) { older_ = std::exchange(newer_, fma(a, b, older_)); }
  RL_INLINE float mean(int64_t count) const { return sum_lanes(older_ + newer_) / count; }

 private:
  Vec older_ = {}, newer_ = {};
};

RL_INLINE float inverse_rms(const Dot& squares, int64_t width, float eps) {
  return 1.0f / std::sqrt(squares.mean(width) + eps);
}

template <class X>
RL_INLINE float inverse_rms(const X* x, int64_t width, float eps) {
  Dot squares;
  each_vector(width, [&](int64_t i, int64_t n) RL_BODY {
    const Vec v = load(x + i, n);
    squares.add(v, v);
  });
  return inverse_rms(squares, width, eps);
}

// offset + weight in fp32, or null if there is no weight.
inline std::unique_ptr<float[]> gains_of(const InputRows& weight, int64_t width, float offset) {
  if (!weight.data) return nullptr;
  std::unique_ptr<float[]> gains(new float[width]);
  read(weight.data, weight.dtype, 0, 1, width, gains.get());
  for (int64_t i = 0; i < width; ++i) gains[i] += offset;
  return gains;
}

// The backward pass of one row, in the terms of api/norm.h. Making it reads the row from memory,
// and its methods read it again from the cache.
template <class X, class D>
class RowGradient {
 public:
  RowGradient(const X* x, const D* d_out, const float* gains, int64_t width, float eps)
      : x_(x), d_out_(d_out), gains_(gains), width_(width) {
    Dot squares, products;
    each_vector(width, [&](int64_t i, int64_t n) RL_BODY {
      const Vec v = load(x + i, n);
      squares.add(v, v);
      products.add(load(d_out + i, n) * load(gains + i, n), v);
    });
    r_ = inverse_rms(squares, width, eps);
    mean_ = products.mean(width) * r_;
  }

  // `d_sum` may be null.
  template <class Out>
  void write(const X* d_sum, Out* d_x) const {
    const RowGradient row = *this;  // No store can alias a copy, so it stays in registers.
    each_vector(width_, [&](int64_t i, int64_t n) RL_BODY {
      const Vec u = load(row.x_ + i, n) * row.r_;
      const Vec g = load(row.d_out_ + i, n) * load(row.gains_ + i, n);
      const Vec d = fma(u, splat(-row.mean_), g) * row.r_;
      store(d_x + i, d_sum ? d + load(d_sum + i, n) : d, n);
    });
  }

  void add_to(float* d_weight) const {
    const RowGradient row = *this;
    each_vector(width_, [&](int64_t i, int64_t n) RL_BODY {
      const Vec u = load(row.x_ + i, n) * row.r_;
      store(d_weight + i, fma(load(row.d_out_ + i, n), u, load(d_weight + i, n)), n);
    });
  }

 private:
  const X* x_;
  const D* d_out_;
  const float* gains_;
  int64_t width_;
  float r_, mean_;
};

// Calls body(row, sums) for each row, to add to `width` sums, and returns their totals. Each run of
// rows has sums of its own. The runs depend on the rows alone, so the threads do not change a bit.
template <class Body>
std::unique_ptr<float[]> sum_over_rows(const Context& context, int64_t rows, int64_t cost,
                                       int64_t width, const Body& body) {
  constexpr int64_t kMostRuns = 64, kShortestRun = 16;
  const int64_t length = std::max(ceil_div(rows, kMostRuns), kShortestRun);
  const int64_t runs = ceil_div(rows, length), pitch = round_up(width, 16);
  std::unique_ptr<float[]> all(new float[runs * pitch]);
  float* const totals = all.get();
  parallel(context, runs, length * cost, [&](int64_t run) {
    float* const sums = totals + run * pitch;
    std::fill_n(sums, pitch, 0.0f);
    for (int64_t row = run * length; row < std::min(rows, (run + 1) * length); ++row) {
      body(row, sums);
    }
  });
  for (int64_t run = 1; run < runs; ++run) {
    for (int64_t i = 0; i < pitch; i += kLanes) {
      store(totals + i, load(totals + i) + load(totals + run * pitch + i));
    }
  }
  return all;
}

}  // namespace rl::RL_ISA

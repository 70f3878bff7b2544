// One pass over a row of logits for its softmax's constants. Shared by logprob and sample, which
// therefore agree bit for bit.
#pragma once

#include <cmath>

#include "cpu/convert.h"
#include "cpu/math.h"

namespace rl::RL_ISA {

// A block stays in L1 between its two loops, so memory is read once.
constexpr int64_t kBlock = 2048;
constexpr int64_t kStep = 4 * kLanes;

// One row of logits, as blocks of y = x, or tanh(squash * x), in fp32.
class LogitRow {
 public:
  LogitRow(const Logits& logits, int64_t row, float squash)
      : logits_(logits), offset_(logits.offset(row)), squash_(squash) {}

  // y[begin, begin + n), followed by -inf up to a multiple of kStep. Plain fp32 is used in place.
  const float* block(int64_t begin, int64_t n, float* buffer) const {
    const int64_t at = offset_ + begin * logits_.column_stride, padded = round_up(n, kStep);
    if (logits_.dtype == DType::kFloat32 && logits_.column_stride == 1 && !squash_ && n == padded) {
      return static_cast<const float*>(logits_.data) + at;
    }
    read(logits_.data, logits_.dtype, at, logits_.column_stride, n, buffer);
    std::fill(buffer + n, buffer + padded, -kInf);
    for (int64_t i = 0; squash_ && i < padded; i += kLanes) {
      const Vec x = load(buffer + i);
      store(buffer + i, x == -kInf ? x : tanh(x * squash_));
    }
    return buffer;
  }

  float at(int64_t token) const {
    float buffer[kStep];
    return *block(token, 1, buffer);
  }

  // Starts the read of kStep logits from `column`, so that it overlaps the arithmetic. It may
  // point past the row, which a prefetch allows; hence the integer address.
  RL_INLINE void prefetch(int64_t column) const {
    const uintptr_t address = start_ + column * bytes_;
    for (size_t line = 0; line < kStep * sizeof(float); line += 64) {
      __builtin_prefetch(reinterpret_cast<const void*>(address + line));
    }
  }

 private:
  const Logits& logits_;
  const int64_t offset_;
  const float squash_;
  const int64_t bytes_ = element_bytes(logits_.dtype);
  const uintptr_t start_ = reinterpret_cast<uintptr_t>(logits_.data) + offset_ * bytes_;
};

// log2 of a token's weight beside the peak's. The floor turns -inf into a weight of exactly 0.
RL_INLINE Vec log2_weight(Vec y, Vec peak, Vec gain2) {
  return max(splat(kExp2Floor), (y - peak) * gain2);
}

// Stores the log2 weights of a block, and returns the higher of its peak and the one given.
RL_INLINE float log2_weights(const float* y, int64_t n, float peak, float gain2, float* to) {
  Vec top[4] = {splat(peak), splat(peak), splat(peak), splat(peak)};
  for (int64_t i = 0; i < n; i += kStep) {
    for (int j = 0; j < 4; ++j) {
      const Vec v = load(y + i + j * kLanes);
      top[j] = max(v, top[j]);
      store(to + i + j * kLanes, log2_weight(v, splat(peak), splat(gain2)));
    }
  }
  return max_lanes(max(max(top[0], top[1]), max(top[2], top[3])));
}

struct Softmax {
  float peak;
  double total;  // of exp(gain * (y - peak)); NaN for a row with NaN, +inf or no allowed token
  double entropy;

  float logprob(float y, float gain) const { return (double{y} - peak) * gain - std::log(total); }
};

template <bool WithEntropy>
Softmax reduce(const LogitRow& row, int64_t vocab, float gain) {
  alignas(64) float buffer[kBlock], t[kBlock];
  const float gain2 = gain * kLog2e;
  float peak = kLowest;
  double total = 0, moment = 0;  // sums of w and of w * log2(w)
  for (int64_t begin = 0; begin < vocab; begin += kBlock) {
    const int64_t n = std::min(kBlock, vocab - begin);
    const float* y = row.block(begin, n, buffer);

    // Measure the block against the peak so far. If it holds a higher one, which is rare after
    // the first few blocks, rescale what has been summed and measure it again.
    const float raised = log2_weights(y, n, peak, gain2, t);
    if (raised > peak) {
      const double shift = (double{peak} - raised) * gain2, factor = std::exp2(shift);
      moment = factor * (moment + shift * total);
      total *= factor;
      log2_weights(y, n, peak = raised, gain2, t);
    }

    Vec totals[2] = {}, moments[2] = {};
    for (int64_t i = 0; i < n; i += kStep) {
      row.prefetch(begin + kBlock + i);
#pragma GCC unroll 4
      for (int j = 0; j < 4; ++j) {
        const Vec log2_w = load(t + i + j * kLanes), w = exp2(log2_w);
        totals[j % 2] += w;
        if (WithEntropy) moments[j % 2] = fma(w, log2_w, moments[j % 2]);
      }
    }
    total += sum_lanes(totals[0] + totals[1]);
    moment += sum_lanes(moments[0] + moments[1]);
  }
  if (!(total > 0)) total = kNaN;
  return {peak, total, std::log(total) - kLn2 * moment / total};
}

}  // namespace rl::RL_ISA

// One pass of a block over a row of logits, for its softmax's constants.
#pragma once

#include "gpu/block.cuh"

namespace rl::gpu {

// exp2 of this is 0, so a forbidden token adds 0 * finite to a sum rather than 0 * inf.
constexpr float kLog2Floor = -200.0f;

// One row of logits, as y = x, or y = tanh(squash * x) if Capped.
template <class T, bool Capped = false>
struct LogitRow {
  static constexpr int kN = kPack<T>;
  using Values = float[kN];

  const T* data;
  int64_t stride, vocab;
  float squash;

  RL_DEVICE LogitRow(const Logits& x, int64_t row, float squash)
      : data(static_cast<const T*>(x.data) + x.offset(row)),
        stride(x.column_stride),
        vocab(x.vocab),
        squash(squash) {}

  RL_DEVICE float transform(float x) const { return Capped && x != -kInf ? tanhf(x * squash) : x; }

  RL_DEVICE float at(int64_t column) const { return transform(widen(data[column * stride])); }

  // Calls body(column, y) for the packs that start at first, first + step, ... before `end`, Batch
  // at a time, so that their loads are in flight together. From `end` on, y is -inf. A thread gets
  // the same columns however the row is aligned, which keeps a row's bits its own.
  template <int Batch, class Body>
  RL_DEVICE void sweep(int64_t first, int64_t step, int64_t end, const Body& body) const {
    using P = Pack<T, kN>;
    const bool wide = stride == 1 && aligned_for<P>(data);
    for (int64_t column = first; column < end; column += Batch * step) {
      Values y[Batch];
      if (wide && column + (Batch - 1) * step + kN <= end) {
        P packs[Batch];
#pragma unroll
        for (int b = 0; b < Batch; ++b)
          packs[b] = *reinterpret_cast<const P*>(data + column + b * step);
#pragma unroll
        for (int i = 0; i < Batch * kN; ++i)
          y[i / kN][i % kN] = widen(packs[i / kN].values[i % kN]);
      } else {
#pragma unroll
        for (int b = 0; b < Batch; ++b) {
          const int64_t at = least(column + b * step, end);
          const P pack = load<kN>(data + at * stride, stride, end - at);
          const int count = least<int64_t>(end - at, kN);
#pragma unroll
          for (int i = 0; i < kN; ++i) y[b][i] = i < count ? widen(pack.values[i]) : -kInf;
        }
      }
#pragma unroll
      for (int i = 0; Capped && i < Batch * kN; ++i)
        y[i / kN][i % kN] = transform(y[i / kN][i % kN]);
      body(column, y);
    }
  }

  // The whole row, shared out over the block.
  template <int Batch, class Body>
  RL_DEVICE void sweep(const Body& body) const {
    sweep<Batch>(threadIdx.x * kN, blockDim.x * kN, vocab, body);
  }
};

struct Softmax {
  float peak;
  float total;   // of exp(gain * (y - peak)); NaN for a row with NaN, +inf or no allowed token
  float moment;  // the sum of w * log2(w) over those weights

  // Moves the sums to a higher peak.
  RL_DEVICE void raise(float to, float gain2) {
    const float shift = fmaxf((peak - to) * gain2, kLog2Floor), factor = fast_exp2(shift);
    moment = factor * fmaf(shift, total, moment), total *= factor, peak = to;
  }

  RL_DEVICE float logprob(float y, float gain) const { return (y - peak) * gain - logf(total); }
  RL_DEVICE float entropy() const { return logf(total) - kLn2 * moment / total; }
};

template <int Batch, class Row>
RL_DEVICE Softmax reduce(const Row& row, float gain) {
  constexpr int kN = Row::kN;
  const float gain2 = gain * kLog2e;
  Softmax s{-FLT_MAX, 0, 0};
  row.template sweep<Batch>([&](int64_t, const float (&y)[Batch][kN]) {
    float top = s.peak, total = 0, moment = 0;
#pragma unroll
    for (int i = 0; i < Batch * kN; ++i) top = fmaxf(top, y[i / kN][i % kN]);
    if (top > s.peak) s.raise(top, gain2);
#pragma unroll
    for (int i = 0; i < Batch * kN; ++i) {
      const float t = (y[i / kN][i % kN] - top) * gain2, w = fast_exp2(t);
      total += w, moment = fmaf(w, fmaxf(t, kLog2Floor), moment);
    }
    s.total += total, s.moment += moment;
  });
  s.raise(block_reduce(s.peak, Max{}), gain2);
  s.total = block_reduce(s.total, Add{}), s.moment = block_reduce(s.moment, Add{});
  if (!(s.total > 0)) s.total = kNaN;
  return s;
}

}  // namespace rl::gpu

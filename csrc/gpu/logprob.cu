// Forward reads the logits once, a block to a row; backward reads them once and writes as much,
// a block to a slice of a row. Both are bound by memory, with four 16-byte loads in flight a
// thread.
#include "gpu/softmax.cuh"

namespace rl::gpu {
namespace {

constexpr int kBatch = 4;
constexpr int kRounds = 4;  // batches to a thread in backward, which spreads the cost of starting
constexpr int kForwardThreads = 256, kBackwardThreads = 256;

template <class T, bool Capped>
__global__ void __launch_bounds__(kForwardThreads, 1) logprob_forward(const LogprobForward a) {
  const int64_t r = blockIdx.x;
  if (a.mask && !a.mask[r]) {
    if (threadIdx.x == 0) a.logprobs[r] = a.entropy[r] = a.peak[r] = a.log_sum[r] = 0;
    return;
  }
  const LogitRow<T, Capped> row(a.logits, r, a.transform.squash);
  const int64_t token = a.tokens[r];
  const float chosen = threadIdx.x == 0 && token >= 0 && token < row.vocab ? row.at(token) : kNaN;
  const Softmax softmax = reduce<kBatch>(row, a.transform.gain);
  if (threadIdx.x != 0) return;
  a.logprobs[r] = softmax.logprob(chosen, a.transform.gain);
  a.entropy[r] = softmax.entropy();
  a.peak[r] = softmax.peak;
  a.log_sum[r] = logf(softmax.total);
}

struct Backward : LogprobBackward {
  uint32_t slices;  // blocks to a row
};

// dz = d_logprob * (onehot - p) - d_entropy * p * (log p + entropy)
template <class T, class Out, bool Capped>
__global__ void __launch_bounds__(kBackwardThreads, 3) logprob_backward(const Backward a) {
  constexpr int kN = kPack<T>;
  const int64_t r = blockIdx.x / a.slices, vocab = a.logits.vocab, step = blockDim.x * kN;
  const int64_t begin = blockIdx.x % a.slices * kRounds * kBatch * step,
                first = begin + threadIdx.x * kN;
  const int64_t end = least(begin + kRounds * kBatch * step, vocab);
  Out* out = static_cast<Out*>(a.d_logits) + r * vocab;
  if (a.mask && !a.mask[r]) {
    const float zeros[kN] = {};
    for (int64_t column = first; column < end; column += step)
      store(out + column, 1, end - column, zeros);
    return;
  }

  const int64_t token = a.tokens[r];
  const float chain = Capped ? a.transform.gain * a.transform.squash : a.transform.gain;
  const float d_logprob = token >= 0 && token < vocab ? a.d_logprobs[r] * chain : kNaN;
  const float d_entropy = a.d_entropy[r] * chain, peak = a.peak[r],
              log2_sum = a.log_sum[r] * kLog2e;
  const float constant = -fmaf(d_entropy, a.entropy[r], d_logprob), slope = -d_entropy * kLn2;
  const float gain2 = a.transform.gain * kLog2e;

  const LogitRow<T, Capped> row(a.logits, r, a.transform.squash);
  row.template sweep<kBatch>(first, step, end, [&](int64_t start, const float (&y)[kBatch][kN]) {
#pragma unroll
    for (int b = 0; b < kBatch; ++b) {
      const int64_t column = start + b * step;
      float d[kN];
#pragma unroll
      for (int i = 0; i < kN; ++i) {
        const float log2_p = fmaf(y[b][i] - peak, gain2, -log2_sum);
        d[i] = fast_exp2(log2_p) * fmaf(slope, fmaxf(log2_p, kLog2Floor), constant);
      }
      if (static_cast<uint64_t>(token) - column < kN) {
#pragma unroll
        for (int i = 0; i < kN; ++i) d[i] += token == column + i ? d_logprob : 0.0f;
      }
#pragma unroll
      for (int i = 0; Capped && i < kN; ++i) d[i] *= fmaxf(fmaf(-y[b][i], y[b][i], 1.0f), 0.0f);
      if (column < end) store(out + column, 1, end - column, d);
    }
  });
}

template <class T, class Out>
void launch_backward(const LogprobBackward& a, const Context& context) {
  const int threads = threads_for(a.logits.vocab, kBatch * kPack<T>, kBackwardThreads);
  const uint32_t slices = ceil_div(a.logits.vocab, threads * kRounds * kBatch * kPack<T>);
  launch(a.transform.squash ? logprob_backward<T, Out, true> : logprob_backward<T, Out, false>,
         {a.logits.rows * slices, threads}, context, Backward{a, slices});
}

}  // namespace

void run(const LogprobForward& a, const Context& context) {
  with_type(a.logits.dtype, [&](auto type) {
    using T = decltype(type);
    const int threads = threads_for(a.logits.vocab, 4 * kBatch * kPack<T>, kForwardThreads);
    launch(a.transform.squash ? logprob_forward<T, true> : logprob_forward<T, false>,
           {a.logits.rows, threads, sizeof(Slots)}, context, a);
  });
}

void run(const LogprobBackward& a, const Context& context) {
  with_type(a.d_logits_dtype, [&](auto type) {
    using Out = decltype(type);
    if (a.logits.dtype == DType::kFloat32) return launch_backward<float, Out>(a, context);
    launch_backward<Out, Out>(a, context);  // The binding allows no other pair.
  });
}

}  // namespace rl::gpu

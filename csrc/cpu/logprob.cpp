// Forward reads the logits once; backward reads them once and writes as much. Both are bound by
// memory, with the exponentials hidden behind it. One thread takes a whole row, in a fixed order,
// so a row's result does not depend on the batch or the thread count.
#include <vector>

#include "cpu/softmax.h"
#include "cpu/threads.h"

namespace rl::RL_ISA {
namespace {

// Shares the unmasked rows evenly between the threads, wherever in the batch they lie.
template <class Hidden, class Shown>
void for_rows(const Context& context, const Logits& logits, const bool* mask, int64_t hidden_cost,
              const Hidden& hidden, const Shown& shown) {
  if (!mask) return parallel(context, logits.rows, logits.vocab, shown);
  std::vector<int64_t> order(logits.rows);
  int64_t front = 0, back = logits.rows;
  for (int64_t row = 0; row < logits.rows; ++row) order[mask[row] ? front++ : --back] = row;
  parallel(context, front, logits.vocab, [&](int64_t i) { shown(order[i]); });
  parallel(context, logits.rows - front, hidden_cost, [&](int64_t i) { hidden(order[front + i]); });
}

void forward_row(const LogprobForward& a, int64_t r) {
  const LogitRow row(a.logits, r, a.transform.squash);
  const Softmax softmax = reduce<true>(row, a.logits.vocab, a.transform.gain);
  const int64_t token = a.tokens[r];
  const bool valid = token >= 0 && token < a.logits.vocab;
  a.logprobs[r] = valid ? softmax.logprob(row.at(token), a.transform.gain) : kNaN;
  a.entropy[r] = softmax.entropy;
  a.peak[r] = softmax.peak;
  a.log_sum[r] = std::log(softmax.total);
}

// dz = d_logprob * (onehot - p) - d_entropy * p * (log p + entropy)
template <bool Capped>
void backward_row(const LogprobBackward& a, int64_t r) {
  alignas(64) float input[kBlock], output[kBlock];
  const int64_t vocab = a.logits.vocab, token = a.tokens[r];
  const LogitRow row(a.logits, r, a.transform.squash);
  const double chain = Capped ? double{a.transform.gain} * a.transform.squash : a.transform.gain;
  const double d_logprob = token >= 0 && token < vocab ? a.d_logprobs[r] * chain : kNaN;
  const double d_entropy = a.d_entropy[r] * chain, log_sum = a.log_sum[r];

  // With w = 2^t = p * total, everything but the one-hot is w * (constant + slope * t).
  const double per_weight = -std::exp(-log_sum);
  const Vec constant = splat(per_weight * (d_logprob + d_entropy * (a.entropy[r] - log_sum)));
  const Vec slope = splat(per_weight * d_entropy * kLn2);
  const Vec peak = splat(a.peak[r]), gain2 = splat(a.transform.gain * kLog2e);
  const auto through_cap = [](Vec d, Vec y) {
    y = max(splat(-1.0f), y);
    return Capped ? d * fma(-y, y, splat(1.0f)) : d;
  };

  for (int64_t begin = 0; begin < vocab; begin += kBlock) {
    const int64_t n = std::min(kBlock, vocab - begin), at = r * vocab + begin;
    const float* y = row.block(begin, n, input);
    const bool chosen = token >= begin && token < begin + n;
    const float onehot = chosen ? through_cap(splat(d_logprob), splat(y[token - begin]))[0] : 0;
    const bool direct = a.d_logits_dtype == DType::kFloat32 && n % kStep == 0;
    float* d = direct ? static_cast<float*>(a.d_logits) + at : output;
    for (int64_t i = 0; i < n; i += kStep) {
      row.prefetch(begin + kBlock + i);
#pragma GCC unroll 4
      for (int j = 0; j < kStep; j += kLanes) {
        const Vec v = load(y + i + j), t = log2_weight(v, peak, gain2);
        store(d + i + j, through_cap(exp2(t) * fma(slope, t, constant), v));
      }
    }
    if (chosen) d[token - begin] += onehot;
    if (!direct) write(output, n, a.d_logits, a.d_logits_dtype, at);
  }
}

}  // namespace

void run(const LogprobForward& a, const Context& context) {
  for_rows(
      context, a.logits, a.mask, 1,
      [&](int64_t r) { a.logprobs[r] = a.entropy[r] = a.peak[r] = a.log_sum[r] = 0; },
      [&](int64_t r) { forward_row(a, r); });
}

void run(const LogprobBackward& a, const Context& context) {
  const int64_t bytes = a.logits.vocab * element_bytes(a.d_logits_dtype);
  for_rows(
      context, a.logits, a.mask, a.logits.vocab,
      [&](int64_t r) { std::memset(static_cast<char*>(a.d_logits) + r * bytes, 0, bytes); },
      [&](int64_t r) {
        a.transform.squash ? backward_row<true>(a, r) : backward_row<false>(a, r);
      });
}

}  // namespace rl::RL_ISA

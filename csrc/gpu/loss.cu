// Reads each input once and writes the derivative in the same pass; bound by memory, and at usual
// sizes by its two launches. A block takes a row, and a last block adds the rows' sums in order.
#include "gpu/block.cuh"

namespace rl::gpu {
namespace {

constexpr int kMaxThreads = 512;

struct Launch : PolicyTerms {
  float* row_sums;  // [kSums, rows]
};

struct LogRatio {
  float value;
  bool free;  // whether a gradient passes through it

  RL_DEVICE explicit LogRatio(float x)
      : value(clamp(x, -kMaxLogRatio, kMaxLogRatio)), free(!(fabsf(x) > kMaxLogRatio)) {}
};

// With no old log-probs the ratio is 1, but a NaN must still reach the loss.
RL_DEVICE LogRatio step_of(const PolicyTerms& a, int64_t i) {
  const float now = a.logprobs[i];
  return LogRatio(a.old_logprobs ? now - a.old_logprobs[i] : now != now ? now : 0.0f);
}

RL_DEVICE float sampler_gap(const PolicyTerms& a, int64_t i) {
  return LogRatio((a.old_logprobs ? a.old_logprobs : a.logprobs)[i] - a.sampler_logprobs[i]).value;
}

RL_DEVICE float correction(const Objective& o, float gap) {
  const float ratio = expf(gap);
  if (!o.mask_correction) return clamp(ratio, o.correction_low, o.correction_high);
  return ratio < o.correction_low || ratio > o.correction_high ? 0.0f : ratio;
}

// What a token needs to know of its row.
struct Row {
  float share = 1, log_ratio = 0, correction = 1;
};

RL_DEVICE Row summarise(const PolicyTerms& a, int64_t first, int64_t end) {
  const Objective& o = a.objective;
  const bool gspo = o.kind == Surrogate::kGspo;
  const bool corrected = o.sequence_correction && a.sampler_logprobs;
  if (!gspo && !corrected && !o.sequence_mean) return {};
  float count = 0, step = 0, gap = 0;
  for (int64_t i = first; i < end; i += blockDim.x) {
    if (a.mask && !a.mask[i]) continue;
    count += 1;
    if (gspo) step += step_of(a, i).value;
    if (corrected) gap += sampler_gap(a, i);
  }
  const float share = 1 / fmaxf(block_reduce(count, Add{}), 1.0f);
  const float log_ratio = block_reduce(step, Add{}) * share;
  return {share, log_ratio, correction(o, LogRatio(block_reduce(gap, Add{})).value)};
}

struct Token {
  float term = 0;
  float slope = 0, by_ratio = 0;  // the term's slopes in the log-prob itself, and in log r
  float approx_kl = 0, kl = 0;
  bool binds = false;
};

RL_DEVICE Token token_of(const PolicyTerms& a, int64_t i, const Row& row, LogRatio step) {
  const Objective& o = a.objective;
  const float ratio = expf(step.value), advantage = a.advantages[a.row_advantages ? blockIdx.x : i];
  float pull = a.weights ? -advantage * a.weights[i] : -advantage;
  if (a.sampler_logprobs) {
    pull *= o.sequence_correction ? row.correction : correction(o, sampler_gap(a, i));
  }

  Token x;
  x.approx_kl = expm1f(step.value) - step.value;
  if (o.kind == Surrogate::kCispo) {
    const float clipped = clamp(ratio, o.ratio_low, o.ratio_high);
    x.binds = clipped != ratio, x.slope = clipped * pull, x.term = x.slope * a.logprobs[i];
  } else {
    const float used =
        advantage < 0 ? clamp(ratio, o.ratio_low, o.dual_clip) : clamp(ratio, 0, o.ratio_high);
    x.binds = (used < ratio || used > ratio) && advantage != 0;
    x.term = used * pull, x.by_ratio = x.binds ? 0.0f : x.term;
  }

  if (a.ref_logprobs) {
    const LogRatio d(a.logprobs[i] - a.ref_logprobs[i]);
    float slope = 1;
    x.kl = d.value;
    if (o.kl_kind == KlEstimator::kK2) slope = d.value, x.kl = 0.5f * d.value * d.value;
    if (o.kl_kind == KlEstimator::kK3) slope = -expm1f(-d.value), x.kl = d.value - slope;
    if (o.kl_importance) x.kl *= ratio, slope *= ratio;
    if (o.kl_coef) {
      x.term += o.kl_coef * x.kl;
      if (d.free) x.slope += o.kl_coef * slope;
      if (o.kl_importance) x.by_ratio += o.kl_coef * x.kl;
    }
  }
  if (a.entropy) x.term -= o.entropy_coef * a.entropy[i];
  return x;
}

__global__ void __launch_bounds__(kMaxThreads) policy_terms(const Launch a) {
  const int64_t first = a.row_start(blockIdx.x) + threadIdx.x, end = a.row_start(blockIdx.x + 1);
  const bool gspo = a.objective.kind == Surrogate::kGspo;
  const Row row = summarise(a, first, end);
  const float weight = a.objective.sequence_mean ? row.share : 1.0f;

  float sums[kSums] = {}, row_slope = 0;
  for (int64_t i = first; i < end; i += blockDim.x) {
    const bool shown = !a.mask || a.mask[i];
    Token x;
    if (shown) {
      const LogRatio step = gspo ? LogRatio(row.log_ratio) : step_of(a, i);
      x = token_of(a, i, row, step);
      if (gspo) row_slope += x.by_ratio;
      if (!gspo && step.free) x.slope += x.by_ratio;
    }
    a.d_logprobs[i] = x.slope * weight;
    if (a.entropy) a.d_entropy[i] = shown ? -a.objective.entropy_coef * weight : 0.0f;
    sums[kLoss] += x.term * weight, sums[kTokens] += shown, sums[kClipped] += x.binds;
    sums[kApproxKl] += x.approx_kl, sums[kKl] += x.kl;
  }

  if (gspo) {  // Each token moves the ratio that its whole row shares.
    row_slope = block_reduce(row_slope, Add{}) * row.share * weight;
    for (int64_t i = first; i < end; i += blockDim.x) {
      if ((!a.mask || a.mask[i]) && step_of(a, i).free) a.d_logprobs[i] += row_slope;
    }
  }
#pragma unroll
  for (int s = 0; s < kSums; ++s) {
    sums[s] = s == kRows ? sums[kTokens] > 0 : block_reduce(sums[s], Add{});
    if (threadIdx.x == 0) a.row_sums[s * a.rows + blockIdx.x] = sums[s];
  }
}

__global__ void __launch_bounds__(kMaxThreads) add_rows(const Launch a) {
  double sum = 0;
  for (int64_t r = threadIdx.x; r < a.rows; r += blockDim.x)
    sum += a.row_sums[blockIdx.x * a.rows + r];
  sum = block_reduce(sum, Add{});
  if (threadIdx.x == 0) a.sums[blockIdx.x] = sum;
}

}  // namespace

void run(const PolicyTerms& given, const Context& context) {
  Launch a{given, workspace<float>(context, kSums * given.rows)};
  if (a.offsets) a.offsets = upload(context, a.offsets, a.rows + 1);
  const int threads = threads_for(a.tokens / most<int64_t>(a.rows, 1), 2, kMaxThreads);
  launch(policy_terms, {a.rows, threads, sizeof(Slots)}, context, a);
  launch(add_rows, {kSums, threads_for(a.rows, 8, kMaxThreads), sizeof(Slots)}, context, a);
}

}  // namespace rl::gpu

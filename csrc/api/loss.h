// Arguments of the kernel behind policy_loss. rl_engine/ops/losses/terms.py has them in Python.
#pragma once

#include "api/types.h"

namespace rl {

enum class Surrogate : int32_t { kClip, kGspo, kCispo };
enum class KlEstimator : int32_t { kK1, kK2, kK3 };
enum Sum { kLoss, kTokens, kRows, kClipped, kApproxKl, kKl, kSums };

constexpr float kMaxLogRatio = 20.0f;

struct Objective {
  Surrogate kind;
  float ratio_low, ratio_high, dual_clip;
  KlEstimator kl_kind;
  float kl_coef;
  bool kl_importance;
  float entropy_coef;
  bool sequence_correction, mask_correction;
  float correction_low, correction_high;
  bool sequence_mean;
};

// Arrays are contiguous, with one value a token; all but logprobs and advantages may be null.
struct PolicyTerms {
  int64_t tokens, rows;
  const int64_t* offsets;  // [rows + 1]; or null, and then
  int64_t row_length;      // every row but perhaps the last has this length
  const float *logprobs, *entropy, *old_logprobs, *advantages;
  const float *ref_logprobs, *weights, *sampler_logprobs;
  const bool* mask;
  bool row_advantages;  // advantages hold one value a row
  Objective objective;
  float* sums;                    // [kSums]
  float *d_logprobs, *d_entropy;  // derivatives of sums[kLoss]; d_entropy only with entropy

  RL_HOST_DEVICE int64_t row_start(int64_t row) const {
    if (offsets) return offsets[row];
    return row * row_length < tokens ? row * row_length : tokens;
  }
};

}  // namespace rl

// Arguments of the row kernels behind logprob_entropy and the linear ops.
#pragma once

#include "api/types.h"

namespace rl {

// z = gain * y, where y = x, or y = tanh(squash * x) when squash is not 0.
struct Transform {
  float gain, squash;
};

// Per-row arrays are contiguous. log p = gain * (y - peak) - log_sum.
struct LogprobForward {
  Logits logits;
  Transform transform;
  const int64_t* tokens;
  const bool* mask;  // or null
  float *logprobs, *entropy, *peak, *log_sum;
};

struct LogprobBackward {
  Logits logits;
  Transform transform;
  const int64_t* tokens;
  const bool* mask;  // or null
  const float *entropy, *peak, *log_sum, *d_logprobs, *d_entropy;
  void* d_logits;  // contiguous [rows, vocab]; may be the logits themselves
  DType d_logits_dtype;
};

}  // namespace rl

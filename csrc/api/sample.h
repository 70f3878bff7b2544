// Arguments of the sampling kernel.
#pragma once

#include "api/types.h"

namespace rl {

// A row with NaN, +inf or no allowed token gets token 0 and a NaN log-prob.
struct Sample {
  Logits logits;
  const double* uniforms;  // one draw from [0, 1) a row, which inverts the CDF in token order
  float gain;              // 1 / temperature
  bool greedy;
  int64_t top_k;  // 0 keeps all
  double top_p;
  float min_p;
  int64_t* tokens;
  float* logprobs;
};

}  // namespace rl

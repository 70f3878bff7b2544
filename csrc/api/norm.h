// Arguments of RMSNorm, alone or after a residual connection. There is at least one element.
#pragma once

#include "api/rows.h"

namespace rl {

// y = (x * r) * (offset + weight), with r = 1 / sqrt(mean(x^2) + eps), all in fp32.
struct Norm {
  int64_t rows, width;
  InputRows x, weight;
  float eps, offset;
};

// With a residual, the norm's input is x + residual after it is rounded to the dtype of `sum`.
struct NormForward {
  Norm in;
  InputRows residual;  // optional
  OutputRows out;
  OutputRows sum;  // with a residual: of their dtype if it shares one with x, and else fp32
};

// `in.x` is what was normalised: the sum, if there was one. With u = x * r and
// g = d_out * (offset + weight):
//   d_x = r * (g - u * mean(g * u)) + d_sum, and d_weight is the sum of d_out * u over the rows.
// The rows are summed in a fixed order. A GPU takes the partial sums' memory from the Context.
struct NormBackward {
  Norm in;
  InputRows d_out;
  InputRows d_sum;      // optional, and only with d_x; of the dtype of `in.x`
  OutputRows d_x;       // optional
  OutputRows d_copy;    // optional, and only with d_x: the same values in another dtype
  OutputRows d_weight;  // optional; of the weight's dtype
};

}  // namespace rl

// Arguments of the kernel that finishes the linear ops' early gradients.
#pragma once

#include "api/types.h"

namespace rl {

// out = x * *factor, rounded once to `dtype`. Arrays are contiguous.
struct Scale {
  int64_t count;
  const float *x, *factor;
  void* out;
  DType dtype;
};

}  // namespace rl

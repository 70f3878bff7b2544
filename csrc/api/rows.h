// Tensors as the kernels of a decoder layer take them. Each is dense in its last dimension and has
// its own dtype. An optional tensor that is absent has null `data`. Only whole elements are
// aligned.
#pragma once

#include "api/types.h"

namespace rl {

// Rows that are `stride` elements apart. A single row, such as a weight, has a stride of 0.
struct InputRows {
  const void* data;
  DType dtype;
  int64_t stride;
};

// Contiguous rows, which overlap no input.
struct OutputRows {
  void* data;
  DType dtype;
};

}  // namespace rl

// Arguments of the rotary embedding, with the optional norm of each head and the cache write.
#pragma once

#include "api/rows.h"

namespace rl {

// [tokens, heads, dim] in the Rotation's dtype, dense in the last dimension.
template <class Void>
struct StridedHeads {
  Void* data;
  int64_t token_stride, head_stride;

  RL_HOST_DEVICE int64_t offset(int64_t token, int64_t head) const {
    return token * token_stride + head * head_stride;
  }
};

// A head with a weight is normalised as in api/norm.h, and stays in fp32. Then, with
// h = width / 2, for i < h:
//   y[i] = x[i] * cos[i] - x[i + h] * sin[i]
//   y[i + h] = x[i + h] * cos[i + h] + x[i] * sin[i + h]
// and y[i] = x[i] from `width` on.
struct Rotation {
  DType dtype;
  int64_t tokens, dim;  // at least 1
  int64_t width;        // even and at most `dim`; 0 with no tables
  InputRows cos, sin;   // [tokens, width], of one dtype
  float eps, offset;
};

// The queries, or the keys.
struct RotaryHeads {
  int64_t heads;
  StridedHeads<const void> x;
  InputRows weight;        // optional
  StridedHeads<void> out;  // contiguous, unless it is the cache
};

// With `slots`, token t's key goes to row slots[t] of `k.out`, and `v` goes unchanged to that row
// of `values`. Neither is written unless the slot lies in [0, capacity). Tokens may share a slot.
struct RotaryForward {
  Rotation rotation;
  RotaryHeads q, k;
  const int64_t* slots;  // or null, and then the rest is unused
  int64_t capacity;
  StridedHeads<const void> v;
  StridedHeads<void> values;
};

struct RotaryGradients {
  int64_t heads;               // 0 if nothing of these heads is wanted
  StridedHeads<const void> x;  // only with a weight
  InputRows weight;            // optional
  StridedHeads<const void> d_out;
  OutputRows d_x;       // optional; of the Rotation's dtype
  OutputRows d_weight;  // optional; of the weight's dtype
};

// Weight gradients are summed in a fixed order. A GPU takes the partial sums' memory from the
// Context.
struct RotaryBackward {
  Rotation rotation;
  RotaryGradients q, k;
};

}  // namespace rl

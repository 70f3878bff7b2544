// Arguments of a decoding step of the gated delta rule, or of gated linear attention.
#pragma once

#include "api/rows.h"
#include "api/state_pool.h"

namespace rl {

// [rows, heads], or [rows, heads, dim] that is dense in its last dimension.
struct StepInput {
  const void* data;
  DType dtype;
  int64_t row_stride, head_stride;

  RL_HOST_DEVICE int64_t offset(int64_t row, int64_t head) const {
    return row * row_stride + head * head_stride;
  }
};

// For each row and value head, with its state S [key_dim, value_dim], in fp32:
//   S = exp(g) S;   S += k u^T;   out = scale S^T q
// where u = beta (v - S^T k), or u = v if there is no beta. No size is 0.
struct DeltaStep {
  static constexpr float kEps = 1e-6f;

  int64_t rows, heads, group;  // `group` consecutive value heads share a head of q and k
  int64_t key_dim, value_dim;
  StepInput q, k, v, g, beta;
  float scale;
  bool normalize;  // first multiplies q and k by rsqrt(sum(x^2) + kEps)
  StatePool pool;
  OutputRows out;
};

}  // namespace rl

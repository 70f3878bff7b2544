// Arguments of the gated delta rule and of gated linear attention, over a tree of packed segments.
#pragma once

#include "api/rows.h"

namespace rl {

// [tokens, heads, dim] with the last axis contiguous, or [tokens, heads].
struct TokenHeads {
  const void* data;
  DType dtype;
  int64_t token_stride, head_stride;

  InputRows head(int64_t index) const {
    return {static_cast<const char*>(data) + index * head_stride * element_bytes(dtype), dtype,
            token_stride};
  }
};

// Tokens that continue from the final state of the run `parent`. Runs come depth first. A root has
// the parent -1 and no tokens, and its state is the initial one.
struct TokenRun {
  int64_t start, end, parent;
};

// Value head h reads key head h / group(). A state is [v_heads, k_dim, v_dim], contiguous.
struct TreeRecurrence {
  int64_t tokens, k_heads, v_heads, k_dim, v_dim;
  TokenHeads q, k, v, g;
  TokenHeads beta;       // has null `data` in linear attention
  const float* initial;  // a state for each root, or null for zeros
  int64_t initial_stride;
  float scale;
  bool normalize;
  const TokenRun* runs;
  int64_t run_count;
  const int64_t* finals;  // runs
  int64_t final_count;

  int64_t group() const { return v_heads / k_heads; }
};

struct RecurrenceForward {
  TreeRecurrence in;
  OutputRows out;
  float* states;  // one for each of `finals`
};

// A gradient that is not wanted, or not given, is null.
struct RecurrenceBackward {
  TreeRecurrence in;
  TokenHeads d_out;
  const float* d_states;
  OutputRows d_q, d_k, d_v, d_g, d_beta;
  float* d_initial;
};

}  // namespace rl

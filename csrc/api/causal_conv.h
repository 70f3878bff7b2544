// Arguments of the depthwise causal convolution, over a tree of segments and as a decoding step.
// A state is the last `reach` inputs, [reach, channels] in fp32, oldest first.
#pragma once

#include "api/rows.h"
#include "api/state_pool.h"

namespace rl {

// y[c] = bias[c] + the sum over j <= reach of weight[c][j] * (the input reach - j tokens ago)[c]
struct ConvFilter {
  int64_t channels, reach;  // at least 1, and at least 0
  InputRows weight, bias;   // The weight is contiguous, and the bias optional.
  bool silu;
};

struct ConvStep {
  ConvFilter filter;
  int64_t rows;
  InputRows x;
  StatePool pool;
  OutputRows out;  // of the dtype of x
};

// Segment i is the tokens from offsets[i] to offsets[i + 1]. There may be no token at all.
struct ConvTree {
  ConvFilter filter;
  InputRows x;
  int64_t segments;
  const int64_t *offsets, *parents;  // A parent is an earlier segment, or -1.
  const float* initial;              // [roots, reach, channels], or null for zeros
  int64_t root_stride, row_stride;
  int64_t final_count;
  const int64_t* finals;
};

struct ConvForward {
  ConvTree in;
  OutputRows out;  // of the dtype of x
  float* states;   // one for each of `finals`
};

// Sums run in an order that the tree alone decides.
struct ConvBackward {
  ConvTree in;
  InputRows d_out;  // of the dtype of x
  const float* d_states;
  OutputRows d_x, d_weight, d_bias;  // each is optional
  float* d_initial;                  // optional
};

}  // namespace rl

// Arguments of the kernel behind gae and vtrace.
#pragma once

#include "api/types.h"

namespace rl {

// A [batch, time] array with its own strides. An absent one has null data.
template <class T>
struct Series {
  T* data;
  int64_t batch_stride, time_stride;

  RL_HOST_DEVICE T& at(int64_t b, int64_t t) const {
    return data[b * batch_stride + t * time_stride];
  }
};

struct Scan {
  int64_t batch, time;
  Series<const float> rewards, values, next_values, discounts;
  Series<const float> log_ratios;  // present for V-trace
  Series<const bool> terminated, truncated, mask;
  float gamma, lam, rho_clip, c_clip;
  Series<float> advantages, returns;
};

}  // namespace rl

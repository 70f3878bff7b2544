// The arithmetic of RMSNorm on eight elements, for whole rows and for heads. See api/norm.h.
#pragma once

#include "gpu/rows.cuh"

namespace rl::gpu {

// Two sums that are reduced together.
struct TwoSums {
  float first, second;

  RL_DEVICE TwoSums operator+(TwoSums other) const {
    return {first + other.first, second + other.second};
  }
};

RL_DEVICE TwoSums shuffle(TwoSums x, int from) {
  return {shuffle(x.first, from), shuffle(x.second, from)};
}

RL_DEVICE float add_squares(float sum, Floats x) {
  RL_UNROLL for (int i = 0; i < kEight; ++i) sum = fmaf(x[i], x[i], sum);
  return sum;
}

RL_DEVICE float inverse_rms(float squares, int64_t width, float eps) {
  return 1.0f / sqrtf(squares / width + eps);
}

// offset + weight
RL_DEVICE Floats gains(Stored weight, DType dtype, float offset) {
  Floats w = widen(weight, dtype);
  RL_UNROLL for (int i = 0; i < kEight; ++i) w[i] += offset;
  return w;
}

RL_DEVICE Floats normalized(Floats x, float r, Floats gain) {
  RL_UNROLL for (int i = 0; i < kEight; ++i) x[i] = x[i] * r * gain[i];
  return x;
}

// Adds to the sums of x * x and of g * x, which a row's backward pass needs.
RL_DEVICE TwoSums add_moments(TwoSums sums, Floats x, Floats d_out, Floats gain) {
  RL_UNROLL for (int i = 0; i < kEight; ++i) {
    sums.second = fmaf(d_out[i] * gain[i], x[i], sums.second);
  }
  return {add_squares(sums.first, x), sums.second};
}

struct NormSlope {
  float r, along;  // the inverse RMS, and mean(g * u)

  RL_DEVICE NormSlope(TwoSums moments, int64_t width, float eps)
      : r(inverse_rms(moments.first, width, eps)), along(moments.second / width * r) {}

  // Returns the gradient of x, and adds to that of the weight.
  RL_DEVICE Floats apply(Floats x, Floats d_out, Floats gain, Floats& d_weight) const {
    RL_UNROLL for (int i = 0; i < kEight; ++i) {
      const float u = x[i] * r;
      d_weight[i] = fmaf(d_out[i], u, d_weight[i]);
      x[i] = r * fmaf(-u, along, d_out[i] * gain[i]);
    }
    return x;
  }
};

// A weight's gradient, as `count` rows of partial sums in a workspace. All null if it is unwanted.
struct Parts {
  OutputRows rows;
  int64_t count;
  OutputRows total;
};

inline Parts parts_for(OutputRows total, int64_t count, int64_t width, const Context& context) {
  if (!total.data) return {};
  return {{workspace<float>(context, count * width), DType::kFloat32}, count, total};
}

// Adds up the parts of up to two weights in a fixed order, in at most one launch.
void sum_parts(Parts first, Parts second, int64_t width, const Context& context);

}  // namespace rl::gpu

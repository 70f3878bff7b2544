// The normalisers' steps: as in rl_engine/envs/transforms/moments.py, over the same arrays.
// On a few rows, torch spends thirty calls on what is a few hundred operations.
#pragma once

#include <cstdint>

namespace rl::envs {

// The running statistics of [rows, width] batches, and the limit of the values scaled by them.
struct Moments {
  int64_t rows, width;
  double* mean;   // [width]
  double* var;    // [width]
  double* count;  // [1]
  float clip;
  double* forgiven = nullptr;  // [width]: the batches in which a spike was tamed. Null tames none.
};

// Learns from `current`, if asked to, and then standardises both batches into the halves of `out`.
// `counted` marks the rows to learn from; null means all.
void standardize(const Moments&, const float* current, const float* following, bool learn,
                 const bool* counted, float* out);

// Advances the discounted `returns`, learns from them if asked to, and divides `rewards` by their
// standard deviation. The width is 1.
void scale_rewards(const Moments&, const float* rewards, const bool* starts, double gamma,
                   bool learn, const bool* counted, double* returns, float* out);

}  // namespace rl::envs

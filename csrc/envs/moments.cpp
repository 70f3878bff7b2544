#include "envs/moments.h"

#include <algorithm>
#include <cmath>

namespace rl::envs {
namespace {

constexpr double kEpsilon = 1e-8;
constexpr int64_t kColumns = 256;  // Taken at a time, so that their sums fit on the stack.
constexpr double kOutlier = 1e4;   // Times the usual size of a value.
constexpr double kSpike = 300;     // The same, for the first few of a feature that varies.
constexpr double kSpikes = 3;
constexpr double kVaries = 1e-12;

// The square of the distance from the mean beyond which a value is an outlier.
double outlier_limit(double mean, double var, double times = kOutlier) {
  return times * times * (var + 1 + mean * mean);
}

// What a value counts as: itself, or for an outlier a value ten deviations from the mean.
double tamed(double value, double mean, double var, double times = kOutlier) {
  const double gap = value - mean;
  if (!(gap * gap > outlier_limit(mean, var, times))) return value;
  return mean + std::copysign(std::sqrt(var > kEpsilon ? 100 * var : var + 1 + mean * mean), gap);
}

// The first two batches have too little before them. The caller judges those by the third.
bool can_judge(const Moments& m) { return *m.count > m.rows; }

// Merges the batch's own mean and squared deviations into the running ones (Chan et al.).
template <class T>
void update(const Moments& m, const T* x, const bool* counted) {
  const double added = counted ? std::count(counted, counted + m.rows, true) : m.rows;
  if (added == 0) return;
  const bool has_history = can_judge(m);
  *m.count += added;
  const double weight = added / *m.count;
  for (int64_t first = 0; first < m.width; first += kColumns) {
    const int64_t n = std::min(kColumns, m.width - first);
    double mean[kColumns], squares[kColumns];
    const double *old_mean = m.mean + first, *old_var = m.var + first;
    const auto each = [&](auto add) {
      for (int64_t row = 0; row < m.rows; ++row) {
        if (counted && !counted[row]) continue;
        for (int64_t i = 0; i < n; ++i) add(i, double(x[row * m.width + first + i]));
      }
    };
    const auto measure = [&](auto count_as) {
      std::fill_n(mean, n, 0.0);
      std::fill_n(squares, n, 0.0);
      each([&](int64_t i, double value) { mean[i] += count_as(i, value); });
      for (int64_t i = 0; i < n; ++i) mean[i] /= added;
      each([&](int64_t i, double value) {
        const double gap = count_as(i, value) - mean[i];
        squares[i] += gap * gap;
      });
    };
    measure([](int64_t, double value) { return value; });
    // The squared distances from the old mean add up to at least each one of them. So this finds
    // every batch that holds an outlier, and the usual batch needs no look at its single values.
    bool suspect = false;
    const double least = m.forgiven ? kSpike : kOutlier;
    for (int64_t i = 0; i < n; ++i) {
      const double gap = mean[i] - old_mean[i];
      suspect |= squares[i] + added * gap * gap > outlier_limit(old_mean[i], old_var[i], least);
    }
    for (int64_t i = 0; m.forgiven && has_history && i < n; ++i) {
      if (mean[i] == 0 && squares[i] == 0) m.forgiven[first + i] = kSpikes;  // It is sparse.
    }
    if (suspect && has_history) {
      double times[kColumns];
      std::fill_n(times, n, kOutlier);
      each([&](int64_t i, double value) {
        if (!m.forgiven || times[i] == kSpike) return;
        double& forgiven = m.forgiven[first + i];
        const double gap = value - old_mean[i];
        if (forgiven < kSpikes && old_var[i] > kVaries &&
            gap * gap > outlier_limit(old_mean[i], old_var[i], kSpike)) {
          times[i] = kSpike;
          ++forgiven;
        }
      });
      measure([&](int64_t i, double x) { return tamed(x, old_mean[i], old_var[i], times[i]); });
    }
    for (int64_t i = 0; i < n; ++i) {
      const double gap = mean[i] - m.mean[first + i];
      m.mean[first + i] += weight * gap;
      m.var[first + i] =
          (1 - weight) * (m.var[first + i] + weight * gap * gap) + squares[i] / *m.count;
    }
  }
}

float inverse_deviation(double var) { return float(1 / std::sqrt(var + kEpsilon)); }

}  // namespace

void standardize(const Moments& m, const float* current, const float* following, bool learn,
                 const bool* counted, float* out) {
  if (learn) update(m, current, counted);
  const float clip = m.clip;
  for (int64_t first = 0; first < m.width; first += kColumns) {
    const int64_t n = std::min(kColumns, m.width - first);
    float shift[kColumns], scale[kColumns];
    for (int64_t i = 0; i < n; ++i) {
      shift[i] = float(m.mean[first + i]);
      scale[i] = inverse_deviation(m.var[first + i]);
    }
    for (int64_t row = 0; row < 2 * m.rows; ++row) {
      const float* x =
          row < m.rows ? current + row * m.width : following + (row - m.rows) * m.width;
      float* y = out + row * m.width + first;
      for (int64_t i = 0; i < n; ++i) {
        y[i] = std::min(std::max((x[first + i] - shift[i]) * scale[i], -clip), clip);
      }
    }
  }
}

void scale_rewards(const Moments& m, const float* rewards, const bool* starts, double gamma,
                   bool learn, const bool* counted, double* returns, float* out) {
  for (int64_t row = 0; row < m.rows; ++row) returns[row] = returns[row] * gamma + rewards[row];
  if (learn && can_judge(m)) {  // In place, or an outlier would linger in the discounted sum.
    for (int64_t row = 0; row < m.rows; ++row) returns[row] = tamed(returns[row], *m.mean, *m.var);
  }
  if (learn) update(m, returns, counted);
  const float scale = inverse_deviation(*m.var);
  for (int64_t row = 0; row < m.rows; ++row) {
    if (starts[row]) returns[row] = 0;
    out[row] = std::clamp(rewards[row] * scale, -m.clip, m.clip);
  }
}

}  // namespace rl::envs

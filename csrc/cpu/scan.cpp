// Reads each input once and writes two outputs; bound by the cache's bandwidth. A lane follows
// one row backwards in time. Rows that lie along time are transposed in square tiles on the way in
// and out, so every layout runs the same arithmetic and gives the same bits.
#include "cpu/math.h"
#include "cpu/threads.h"

namespace rl::RL_ISA {
namespace {

// `rows` rows from row b, `steps` steps from step t. In a tile, tile[step] holds a row per lane.
struct Window {
  int64_t b, t, rows, steps;
};

template <class T, int Steps>
__attribute__((noinline)) void gather(const Series<const T>& x, Window w, Vec (&tile)[Steps]) {
  for (int s = 0; s < w.steps; ++s) {
    T lanes[kLanes] = {};
    for (int r = 0; r < w.rows; ++r) lanes[r] = x.at(w.b + r, w.t + s);
    tile[s] = (Vec)load(lanes);
  }
}

template <class T, int Steps>
RL_INLINE void read(const Series<const T>& x, Window w, Vec (&tile)[Steps]) {
  const T* corner = &x.at(w.b, w.t);
  if (x.batch_stride == 1 && w.rows == kLanes) {
    for (int s = 0; s < w.steps; ++s) tile[s] = (Vec)load(corner + s * x.time_stride);
    return;
  }
  if constexpr (Steps == kLanes) {
    if (x.time_stride == 1 && w.steps == kLanes) {
#pragma GCC unroll 16
      for (int r = 0; r < kLanes; ++r) {
        tile[r] = (Vec)load(corner + std::min<int64_t>(r, w.rows - 1) * x.batch_stride);
      }
      return transpose(tile);
    }
  }
  Vec gathered[Steps];  // Apart from `tile`, so that a one-step tile can live in a register.
  gather(x, w, gathered);
  for (int s = 0; s < w.steps; ++s) tile[s] = gathered[s];
}

template <int Steps>
RL_INLINE void write(const Series<float>& x, Window w, Vec (&tile)[Steps]) {
  float* corner = &x.at(w.b, w.t);
  if (x.batch_stride == 1 && w.rows == kLanes) {
    for (int s = 0; s < w.steps; ++s) store(corner + s * x.time_stride, tile[s]);
    return;
  }
  if constexpr (Steps == kLanes) {
    if (x.time_stride == 1 && w.steps == kLanes) {
      transpose(tile);
      for (int r = 0; r < w.rows; ++r) store(corner + r * x.batch_stride, tile[r]);
      return;
    }
  }
  for (int s = 0; s < w.steps; ++s) {
    float lanes[kLanes];
    store(lanes, tile[s]);
    for (int r = 0; r < w.rows; ++r) x.at(w.b + r, w.t + s) = lanes[r];
  }
}

// What the next unmasked step hands back: its value, and its return less that value.
struct Carry {
  Vec value, excess;
};

template <int Steps>
RL_INLINE void scan_tile(const Scan& a, Window w, Carry& carry) {
  using Tile = Vec[Steps];
  Tile rewards, values, next_values, discounts, log_ratios, terminated, truncated, mask;
  read(a.rewards, w, rewards);
  read(a.values, w, values);
  if (a.next_values.data) read(a.next_values, w, next_values);
  if (a.discounts.data) read(a.discounts, w, discounts);
  if (a.log_ratios.data) read(a.log_ratios, w, log_ratios);
  if (a.terminated.data) read(a.terminated, w, terminated);
  if (a.truncated.data) read(a.truncated, w, truncated);
  if (a.mask.data) read(a.mask, w, mask);

  Tile advantages, returns;
  Carry c = carry;
  for (int s = w.steps - 1; s >= 0; --s) {
    const Vec gamma = a.discounts.data ? discounts[s] : splat(a.gamma);
    const Ints alive = a.terminated.data ? ~(Ints)terminated[s] : ~Ints{};
    const Ints onward = a.truncated.data ? alive & ~(Ints)truncated[s] : alive;
    const Vec next_value = keep(alive, a.next_values.data ? next_values[s] : c.value);
    const Vec delta = fma(gamma, next_value, rewards[s]) - values[s];
    const Vec later = keep(onward, c.excess);
    Vec excess, advantage;
    if (a.log_ratios.data) {
      const Vec ratio = exp(log_ratios[s]), rho = min(splat(a.rho_clip), ratio);
      excess = fma(gamma * a.lam * min(splat(a.c_clip), ratio), later, rho * delta);
      advantage = rho * fma(gamma, later, delta);
    } else {
      advantage = excess = fma(gamma * a.lam, later, delta);
    }
    if (a.mask.data) {
      const Ints shown = (Ints)mask[s];
      advantages[s] = keep(shown, advantage), returns[s] = keep(shown, excess + values[s]);
      c = {shown < 0 ? values[s] : c.value, shown < 0 ? excess : c.excess};
    } else {
      advantages[s] = advantage, returns[s] = excess + values[s];
      c = {values[s], excess};
    }
  }
  carry = c;
  write(a.advantages, w, advantages);
  write(a.returns, w, returns);
}

constexpr int64_t kMaxStrip = 2048;

// `a` is a copy, so that the compiler knows that no store changes it.
template <int Steps>
void scan_strip(const Scan a, int64_t begin, int64_t end) {
  Carry carries[Steps == 1 ? kMaxStrip / kLanes : 1];
  std::fill_n(carries, ceil_div(end - begin, kLanes), Carry{});
  for (int64_t t = (a.time - 1) / Steps * Steps; t >= 0; t -= Steps) {
    const int64_t steps = Steps == 1 ? 1 : std::min<int64_t>(Steps, a.time - t);
    Carry* carry = carries;
    for (int64_t b = begin; b < end; b += kLanes) {
      scan_tile<Steps>(a, {b, t, std::min<int64_t>(kLanes, end - b), steps}, *carry++);
    }
  }
}

}  // namespace

void run(const Scan& a, const Context& context) {
  if (a.time == 0 || a.batch == 0) return;
  // Where rows lie side by side, a thread sweeps many at once to read whole runs of memory.
  const bool along_time = a.rewards.time_stride == 1 && a.time > 1;
  const int64_t share = round_up(ceil_div(a.batch, context.threads), 16);
  const int64_t strip = along_time ? kLanes : std::min(share, kMaxStrip);
  parallel(context, ceil_div(a.batch, strip), strip * a.time, [&](int64_t i) {
    const int64_t begin = i * strip, end = std::min(begin + strip, a.batch);
    along_time ? scan_strip<kLanes>(a, begin, end) : scan_strip<1>(a, begin, end);
  });
}

}  // namespace rl::RL_ISA

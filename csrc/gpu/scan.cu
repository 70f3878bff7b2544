// Reads each input once and writes two outputs; bound by memory.
//
// Both scans are x[t] = term[t] + decay[t] * x[t + 1], so a run of steps is an affine map and runs
// compose. A thread owns four steps of one row, with neighbouring threads along whichever axis is
// contiguous. A warp composes a row's maps by shuffles, and a block takes several such tiles of a
// long row at once. The order of operations is the same for every layout and batch, and so are the
// bits.
#include "gpu/block.cuh"

namespace rl::gpu {
namespace {

constexpr int kSteps = 4;
constexpr int kMaxThreads = 512;

struct Map {
  float term, decay;

  // A decay of 0 stops a NaN, so one episode cannot spoil another.
  RL_DEVICE float operator()(float x) const { return decay != 0 ? fmaf(decay, x, term) : term; }
  RL_DEVICE Map after(Map later) const {
    return {(*this)(later.term), decay != 0 ? decay * later.decay : 0.0f};
  }
};

struct Exchange {
  Map maps[kMaxThreads + kMaxWarps], tiles[kMaxWarps];
  float inputs[kMaxThreads + kMaxWarps];
};

struct Launch : Scan {
  bool along_time;
  int rows_per_block;  // at most a warp each
};

// Given each thread's map, finds the x that enters it from the steps after.
class Solver {
 public:
  // `own` numbers this thread's steps: by row, and then by time. If they are `in_order`, that
  // is every thread's own number, and no map need change hands.
  RL_DEVICE Solver(int own, int tiles, bool in_order)
      : own_(own), tiles_(tiles), in_order_(in_order) {}

  RL_DEVICE float operator()(Map map) {
    Exchange& memory = shared<Exchange>();
    const auto slot = [](int i) { return i + i / 32; };  // against bank conflicts
    if (!in_order_) memory.maps[slot(own_)] = map;
    __syncthreads();
    if (!in_order_) map = memory.maps[slot(threadIdx.x)];
    const auto from_lane = [&](int i) {
      return Map{shuffle(map.term, i % kWarp), shuffle(map.decay, i % kWarp)};
    };
#pragma unroll
    for (int span = 1; span < kWarp; span *= 2) {
      const Map later = from_lane(lane() + span);
      if (lane() + span < kWarp) map = map.after(later);
    }
    const Map rest = from_lane(lane() + 1);

    if (lane() == 0) memory.tiles[warp()] = map;
    __syncthreads();
    float entering = 0;
    for (int first = warp() & -tiles_, tile = first + tiles_ - 1; tile >= first; --tile) {
      if (tile == warp()) entering = carry_;
      carry_ = memory.tiles[tile](carry_);
    }
    if (lane() + 1 < kWarp) entering = rest(entering);
    if (in_order_) return entering;
    memory.inputs[slot(threadIdx.x)] = entering;
    __syncthreads();
    return memory.inputs[slot(own_)];
  }

 private:
  const int own_, tiles_;
  const bool in_order_;
  float carry_ = 0;
};

RL_DEVICE Map compose(const Map (&steps)[kSteps]) {
  Map map = steps[kSteps - 1];
#pragma unroll
  for (int s = kSteps - 2; s >= 0; --s) map = steps[s].after(map);
  return map;
}

// Plain is the common case of GAE with no mask and one gamma, lean enough for two blocks at a time.
template <bool VTrace, bool Plain>
__global__ void __launch_bounds__(kMaxThreads, Plain ? 2 : 1) scan(Launch a) {
  if (Plain) a.mask.data = nullptr, a.discounts.data = nullptr;
  const int rows = least(a.rows_per_block, warps()), per_row = blockDim.x / rows;
  const int row = a.along_time ? threadIdx.x / per_row : threadIdx.x % rows;
  const int place = a.along_time ? threadIdx.x % per_row : threadIdx.x / rows;
  const int64_t span = per_row * kSteps;

  // With 64 lanes a block may have fewer warps than rows, and takes those in turns.
  for (int turn = 0; turn < a.rows_per_block; turn += rows) {
    const int64_t b = int64_t{blockIdx.x} * a.rows_per_block + turn + row;
    Solver next_value_of(row * per_row + place, per_row / kWarp, a.along_time),
        excess_of = next_value_of;
    for (int64_t t = (a.time - 1) / span * span + place * kSteps; t >= 0; t -= span) {
      const int n = b < a.batch ? most<int64_t>(least<int64_t>(a.time - t, kSteps), 0) : 0;
      const auto read = [&](const auto& x) {
        decltype(load<kSteps>(x.data, 1, 0)) none = {};
        return x.data && n > 0 ? load<kSteps>(&x.at(b, t), x.time_stride, n) : none;
      };
      const auto rewards = read(a.rewards), values = read(a.values), discounts = read(a.discounts);
      const auto log_ratios = VTrace ? read(a.log_ratios) : Pack<float, kSteps>{};
      const auto terminated = read(a.terminated), truncated = read(a.truncated),
                 mask = read(a.mask);
      auto next_values = read(a.next_values);
      const auto shown = [&](int s) { return a.mask.data ? mask.values[s] : s < n; };

      Map steps[kSteps], advantage[kSteps];
      if (!a.next_values.data && !a.mask.data) {
#pragma unroll
        for (int s = 1; s < kSteps; ++s) next_values.values[s - 1] = values.values[s];
        if (n > 0 && t + kSteps < a.time)
          next_values.values[kSteps - 1] = a.values.at(b, t + kSteps);
      } else if (!a.next_values.data) {  // A hidden step passes on the value that follows it.
#pragma unroll
        for (int s = 0; s < kSteps; ++s) steps[s] = shown(s) ? Map{values.values[s], 0} : Map{0, 1};
        float value = next_value_of(compose(steps));
#pragma unroll
        for (int s = kSteps - 1; s >= 0; --s)
          next_values.values[s] = value, value = steps[s](value);
      }

#pragma unroll
      for (int s = 0; s < kSteps; ++s) {
        const float gamma = a.discounts.data ? discounts.values[s] : a.gamma;
        const float next_value = terminated.values[s] ? 0.0f : next_values.values[s];
        const float onward = terminated.values[s] || truncated.values[s] ? 0.0f : gamma;
        steps[s] = {fmaf(gamma, next_value, rewards.values[s]) - values.values[s], onward * a.lam};
        if (VTrace) {
          const float ratio = expf(clamp(log_ratios.values[s], -kInf, 88.0f));
          const float rho = clamp(ratio, 0, a.rho_clip);
          steps[s] = {rho * steps[s].term, steps[s].decay * clamp(ratio, 0, a.c_clip)};
          advantage[s] = {steps[s].term, rho * onward};
        }
        if (!shown(s)) steps[s] = {0, 1};
      }

      float later = excess_of(compose(steps)), advantages[kSteps], returns[kSteps];
#pragma unroll
      for (int s = kSteps - 1; s >= 0; --s) {
        const float excess = steps[s](later);
        advantages[s] = !shown(s) ? 0.0f : VTrace ? advantage[s](later) : excess;
        returns[s] = shown(s) ? excess + values.values[s] : 0.0f;
        later = excess;
      }
      if (n == 0) continue;
      store(&a.advantages.at(b, t), a.advantages.time_stride, n, advantages);
      store(&a.returns.at(b, t), a.returns.time_stride, n, returns);
    }
  }
}

}  // namespace

void run(const Scan& a, const Context& context) {
  if (a.time == 0) return;
  const bool along_time = a.rewards.time_stride == 1 && a.time > 1;
  // Side by side, 16 rows make a 64-byte run. Along time, a block has as many as fill it.
  int threads = kMaxThreads, rows = 16;
  if (along_time) {
    threads = a.batch < 256 ? kMaxThreads : 128;
    for (rows = 1; rows * 32 < threads && threads / rows * kSteps >= 2 * a.time;) rows *= 2;
  }
  while (rows >= 2 * a.batch && rows > 1) rows /= 2;
  void (*kernel)(Launch) = scan<false, true>;
  if (a.mask.data || a.discounts.data) kernel = scan<false, false>;
  if (a.log_ratios.data) kernel = scan<true, false>;
  launch(kernel, {ceil_div(a.batch, rows), threads, sizeof(Exchange)}, context,
         Launch{a, along_time, rows});
}

}  // namespace rl::gpu

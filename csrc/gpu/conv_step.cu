// A row reads and writes its state, and is bound by that. A thread takes four channels, and reads
// four of their inputs before it writes any, so the usual filter waits for memory once.
#include "gpu/elements.cuh"

namespace rl::gpu {
namespace {

constexpr int kChannels = 4, kTaps = 4, kMaxThreads = 128;

RL_DEVICE float silu(float x) {
  const float e = fast_exp2(-fabsf(x) * kLog2e), large = fast_reciprocal(1.0f + e);
  return x * (x < 0 ? e * large : large);
}

struct Sliced : ConvStep {
  uint32_t slices;  // blocks to a row
};

__global__ void __launch_bounds__(kMaxThreads) conv_step(const Sliced a) {
  const int64_t row = blockIdx.x / a.slices, channels = a.filter.channels, reach = a.filter.reach;
  const int64_t first = (int64_t{blockIdx.x % a.slices} * blockDim.x + threadIdx.x) * kChannels;
  if (first >= channels) return;
  const int count = least<int64_t>(channels - first, kChannels);
  float total[kChannels] = {};
  if (a.pool.is_padding(row)) return put_some(a.out, row * channels + first, count, total);

  const InputRows weight = a.filter.weight, bias = a.filter.bias;
  uint32_t newest[kChannels], offset[kChannels];
  RL_UNROLL for (int c = 0; c < kChannels; ++c) {
    newest[c] = fetch_one(a.x.data, a.x.dtype, row * a.x.stride + first + c, c < count);
    offset[c] = fetch_one(bias.data, bias.dtype, first + c, bias.data && c < count);
  }
  float* state = a.pool.of(row);
  RL_NO_UNROLL for (int64_t oldest = 0; oldest <= reach; oldest += kTaps) {
    Pack<float, kChannels> inputs[kTaps] = {};
    uint32_t taps[kTaps][kChannels];
    RL_UNROLL for (int t = 0; t < kTaps; ++t) {
      const int64_t j = oldest + t;
      if (j < reach) inputs[t] = load<kChannels>(state + j * channels + first, 1, count);
      RL_UNROLL for (int c = 0; c < kChannels; ++c) {
        const int64_t at = (first + c) * weight.stride + j;
        taps[t][c] = fetch_one(weight.data, weight.dtype, at, j <= reach && c < count);
      }
    }
    RL_UNROLL for (int t = 0; t < kTaps; ++t) {
      const int64_t j = oldest + t;
      RL_UNROLL for (int c = 0; c < kChannels; ++c) {
        if (j == reach) inputs[t].values[c] = widen_one(newest[c], a.x.dtype);
        total[c] = fmaf(widen_one(taps[t][c], weight.dtype), inputs[t].values[c], total[c]);
      }
      if (j > 0 && j <= reach)
        store(state + (j - 1) * channels + first, 1, count, inputs[t].values);
    }
  }
  RL_UNROLL for (int c = 0; c < kChannels; ++c) {
    total[c] += widen_one(offset[c], bias.dtype);
    if (a.filter.silu) total[c] = silu(total[c]);
  }
  put_some(a.out, row * channels + first, count, total);
}

}  // namespace

void run(const ConvStep& a, const Context& context) {
  const int threads = threads_for(a.filter.channels, kChannels, kMaxThreads);
  const uint32_t slices = ceil_div(a.filter.channels, threads * kChannels);
  launch(conv_step, {a.rows * slices, threads}, context, Sliced{a, slices});
}

}  // namespace rl::gpu

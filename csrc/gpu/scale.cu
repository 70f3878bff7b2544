// One read and one write; bound by memory. torch's product with a factor on the device and a
// narrower output is not vectorised, and takes three times as long.
#include "gpu/block.cuh"

namespace rl::gpu {
namespace {

constexpr int kThreads = 256, kEach = 4, kBatch = 2;

template <class T>
__global__ void __launch_bounds__(kThreads) scale(const Scale a) {
  const int64_t first = (int64_t{blockIdx.x} * kBatch * kThreads + threadIdx.x) * kEach;
  const auto start = [&](int b) { return least(first + b * kThreads * kEach, a.count); };
  const float factor = *a.factor;
  Pack<float, kEach> x[kBatch];
#pragma unroll
  for (int b = 0; b < kBatch; ++b) x[b] = load<kEach>(a.x + start(b), 1, a.count - start(b));
#pragma unroll
  for (int b = 0; b < kBatch; ++b) {
#pragma unroll
    for (float& value : x[b].values) value *= factor;
    store(static_cast<T*>(a.out) + start(b), 1, a.count - start(b), x[b].values);
  }
}

}  // namespace

void run(const Scale& a, const Context& context) {
  with_type(a.dtype, [&](auto type) {
    launch(scale<decltype(type)>, {ceil_div(a.count, kBatch * kThreads * kEach), kThreads}, context,
           a);
  });
}

}  // namespace rl::gpu

// A small kernel with one planted fault, named by the first argument, for the emulator to find.
#include <cstdio>
#include <vector>

#include "gpu/block.cuh"

namespace rl::gpu {
namespace {

constexpr int kBlocks = 8, kThreads = 128;

struct Args {
  const float* in;
  float* out;
  const char* fault;
};

// Reverses each block's values, and then swaps neighbours.
__global__ void __launch_bounds__(kThreads) permute(const Args a) {
  const auto planted = [&](const char* name) { return !std::strcmp(a.fault, name); };
  float* values = &shared<float>();
  const int t = threadIdx.x, i = blockIdx.x * kThreads + t;
  if (!planted("unwritten_shared") || t > 0) values[t] = a.in[i + planted("global_overrun")];
  if (planted("divergent_barrier") && t < 64) __syncthreads();
  if (!planted("missing_barrier")) __syncthreads();
  float x = values[kThreads - 1 - t + planted("shared_overrun")];
  if (!planted("divergent_shuffle") || t > 0) x = shuffle(x, lane() ^ 1);
  if (planted("misaligned_load")) {
    const auto pack = *reinterpret_cast<const Pack<float, 4>*>(a.in + 1);
    x += pack.values[t % 4];
  }
  if (planted("misaligned_store")) *reinterpret_cast<Pack<float, 4>*>(a.out + 1) = {{x, x, x, x}};
  // Right only if the block before has finished.
  if (planted("block_order") && blockIdx.x > 0 && a.out[i - kThreads] < 0) x = -1;
  a.out[i] = x;
}

int count_wrong(const std::string& fault) {
  std::vector<float> in(kBlocks * kThreads), out(in.size(), -1);
  for (size_t i = 0; i < in.size(); ++i) in[i] = i;
  Grid grid{kBlocks, kThreads, kThreads * sizeof(float)};
  if (fault == "past_launch_bounds") grid.threads += 64;
  if (fault == "too_much_shared") grid.shared_bytes = (48 << 10) + 1;
  launch(permute, grid, {}, Args{in.data(), out.data(), fault.c_str()});
  int wrong = 0;
  for (size_t i = 0; i < in.size(); ++i) wrong += out[i] != in[i ^ (kThreads - 1) ^ 1];
  return wrong;
}

}  // namespace
}  // namespace rl::gpu

int main(int, char** argv) {
  const int wrong = rl::gpu::count_wrong(argv[1]);
  if (wrong) std::fprintf(stderr, "%d wrong results\n", wrong);
  return wrong > 0;
}

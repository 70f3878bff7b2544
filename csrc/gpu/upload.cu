// Small host tables travel as kernel parameters. Unlike a copy from pageable memory, that never
// waits for the device, and a CUDA graph keeps the values rather than a pointer to freed memory.
#include "gpu/platform.cuh"

namespace rl::gpu {
namespace {

constexpr int kWords = 504;  // Parameters may take 4 KiB.

struct Parcel {
  uint64_t* to;
  int64_t count;
  uint64_t words[kWords];
};

__global__ void __launch_bounds__(512) unpack(const Parcel parcel) {
  if (threadIdx.x < parcel.count) parcel.to[threadIdx.x] = parcel.words[threadIdx.x];
}

}  // namespace

const void* upload_bytes(const Context& context, const void* table, int64_t bytes) {
  const int64_t words = bytes / 8;
  uint64_t* to = workspace<uint64_t>(context, words);
  for (int64_t at = 0; at < words; at += kWords) {
    Parcel parcel{to + at, least<int64_t>(kWords, words - at), {}};
    std::memcpy(parcel.words, static_cast<const char*>(table) + 8 * at, 8 * parcel.count);
    launch(unpack, {1, 512}, context, parcel);
  }
  return to;
}

}  // namespace rl::gpu

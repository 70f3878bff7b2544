// The part of the GPU language that CUDA and HIP share, for GCC. A block's threads run as fibers,
// and one gives way to the next only at a shuffle or a barrier; see emulator.cpp.
#pragma once

#include <math.h>

#include <cstdint>
#include <cstring>
#include <functional>

#define __global__ __attribute__((noipa))
#define __device__
#define __host__
#define __forceinline__ inline
#define __grid_constant__
// Only `extern __shared__` is emulated; this attribute makes a local one a compile error.
#define __shared__ __attribute__((section(".bss.shared")))
// The bound is kept as that many no-ops just before the kernel's code, where a launch counts them.
// GCC takes a named constant there only as part of an expression.
#define __launch_bounds__(threads, ...) \
  __attribute__((patchable_function_entry((threads) + 0, (threads) + 0)))
#define __syncthreads() emulator::barrier(__FILE__, __LINE__)

#if defined(__aarch64__) && __GNUC__ < 13
#define _Float16 __fp16
#endif

struct dim3 {
  unsigned x, y, z;
  constexpr dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
};

struct alignas(16) float4 {
  float x, y, z, w;
};

extern dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {

#if defined(__HIP__)
constexpr int kLanes = 64;
#else
constexpr int kLanes = 32;
#endif

using Stream = struct Opaque*;
using Error = const char*;  // null, or why a launch was refused

void barrier(const char* file, int line);

// Waits for the whole warp, and returns what each of its lanes gave.
const uint64_t* exchange(uint64_t mine);

Error launch(const void* kernel, const std::function<void()>& thread, dim3 blocks, dim3 threads,
             size_t shared_bytes, Stream stream);

template <class Args>
Error launch(void (*kernel)(Args), dim3 blocks, dim3 threads, void** parameters,
             size_t shared_bytes, Stream stream) {
  const auto thread = [=] { kernel(*static_cast<const Args*>(parameters[0])); };
  return launch(reinterpret_cast<const void*>(kernel), thread, blocks, threads, shared_bytes,
                stream);
}

template <class T>
__attribute__((no_sanitize("address", "undefined"))) T shuffle(T value, int from, int width) {
  static_assert(sizeof(T) == 4 || sizeof(T) == 8);
  uint64_t bits = 0;
  std::memcpy(&bits, &value, sizeof value);
  const int first = threadIdx.x % kLanes & -width;
  std::memcpy(&value, exchange(bits) + first + (from & (width - 1)), sizeof value);
  return value;
}

[[noreturn]] void fail(const char* fault);

}  // namespace emulator

// All that differs between CUDA and ROCm, and how a kernel is launched.
#pragma once

#if defined(__HIP__)
#include <hip/hip_runtime.h>
#else
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>
#endif

#include <cfloat>
#include <cmath>
#include <cstring>
#include <stdexcept>
#include <string>
#include <type_traits>

#include "api/kernels.h"

#define RL_DEVICE __device__ __forceinline__

namespace rl::gpu {

// Lanes in a warp. AMD's parts have 64 or 32, and the host cannot know which, so it never uses
// this: blocks are multiples of 64 threads and kernels divide them up.
#if defined(__HIP__) && !(defined(__GFX10__) || defined(__GFX11__) || defined(__GFX12__))
constexpr int kWarp = 64;
#else
constexpr int kWarp = 32;
#endif
constexpr int kMaxWarps = 32;

constexpr float kInf = __builtin_huge_valf();
constexpr float kNaN = __builtin_nanf("");
constexpr float kLog2e = 1.44269504088896341f, kLn2 = 0.693147180559945309f;

template <class To, class From>
RL_DEVICE To bit_cast(From from) {
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

template <class T>
__host__ RL_DEVICE T least(T a, T b) {
  return b < a ? b : a;
}

template <class T>
__host__ RL_DEVICE T most(T a, T b) {
  return b > a ? b : a;
}

RL_DEVICE int lane() { return threadIdx.x % kWarp; }
RL_DEVICE int warp() { return threadIdx.x / kWarp; }
RL_DEVICE int warps() { return blockDim.x / kWarp; }

// The value that lane `from` holds. Every lane of the warp must call it.
template <class T>
RL_DEVICE T shuffle(T value, int from) {
#if defined(__HIP__)
  return __shfl(value, from, kWarp);
#else
  return __shfl_sync(0xffffffffu, value, from);
#endif
}

// 2^x in one instruction, to 2 ulp; results below 2^-126 are 0.
RL_DEVICE float fast_exp2(float x) {
#if defined(__CUDA_ARCH__)
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
#elif defined(__AMDGCN__)
  return __builtin_amdgcn_exp2f(x);
#else
  return x < -126.0f ? 0.0f : exp2f(x);
#endif
}

// 1 / x in one instruction, to 1 ulp, where x and the result are normal numbers.
RL_DEVICE float fast_reciprocal(float x) {
#if defined(__CUDA_ARCH__)
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
#elif defined(__AMDGCN__)
  return __builtin_amdgcn_rcpf(x);
#else
  return 1.0f / x;
#endif
}

// Storage types, as bits.
struct BFloat16 {
  uint16_t bits;
};
struct Float16 {
  uint16_t bits;
};

RL_DEVICE float widen(float x) { return x; }
RL_DEVICE float widen(BFloat16 x) { return bit_cast<float>(uint32_t{x.bits} << 16); }
RL_DEVICE void narrow(float x, float& to) { to = x; }

#if defined(__HIP__)
RL_DEVICE float widen(Float16 x) { return bit_cast<_Float16>(x); }
RL_DEVICE void narrow(float x, Float16& to) { to = bit_cast<Float16>(static_cast<_Float16>(x)); }
RL_DEVICE void narrow(float x, BFloat16& to) {
  const uint32_t bits = bit_cast<uint32_t>(x);
  to.bits = x == x ? (bits + 0x7fffu + (bits >> 16 & 1u)) >> 16 : 0x7fc0u;
}
#else
RL_DEVICE float widen(Float16 x) { return __half2float(__ushort_as_half(x.bits)); }
RL_DEVICE void narrow(float x, Float16& to) { to.bits = __half_as_ushort(__float2half_rn(x)); }
RL_DEVICE void narrow(float x, BFloat16& to) {
  to.bits = __bfloat16_as_ushort(__float2bfloat16_rn(x));
}
#endif

// NVIDIA's conversion of a pair runs at full rate, and that of one value at a fraction of it.
template <class T>
RL_DEVICE void narrow_pair(float x, float y, T* to) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
  if constexpr (sizeof(T) == 2) {
    uint32_t pair;
    if constexpr (std::is_same_v<T, BFloat16>) {
      asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(y), "f"(x));
    } else {
      asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(y), "f"(x));
    }
    to[0].bits = pair, to[1].bits = pair >> 16;
    return;
  }
#endif
  narrow(x, to[0]), narrow(y, to[1]);
}

// Calls body with a value of the storage type that `dtype` names.
template <class Body>
void with_type(DType dtype, const Body& body) {
  if (dtype == DType::kFloat32) return body(float{});
  dtype == DType::kBFloat16 ? body(BFloat16{}) : body(Float16{});
}

extern __shared__ float4 shared_memory[];

// The block's shared memory, of the size that `launch` was given. It starts undefined.
template <class T>
RL_DEVICE T& shared() {
  return *reinterpret_cast<T*>(shared_memory);
}

struct Grid {
  int64_t blocks;
  int threads;
  size_t shared_bytes = 0;  // at most 48 KiB, which every GPU grants unasked
};

// Enqueues kernel(args) on the context's stream, and throws if that is refused. It never waits.
template <class Args>
void launch(void (*kernel)(Args), Grid grid, const Context& context, Args args) {
  if (grid.blocks == 0) return;
#if defined(__HIP__)
  const int64_t most_blocks = UINT32_MAX / grid.threads;  // ROCm counts a launch in threads.
#else
  const int64_t most_blocks = INT32_MAX;
#endif
  if (grid.blocks > most_blocks)
    throw std::length_error("rl_engine: too many blocks for one launch");
  void* parameters[] = {&args};
  const dim3 blocks(grid.blocks), threads(grid.threads);
#if defined(__HIP__)
  const hipError_t error =
      hipLaunchKernel(reinterpret_cast<const void*>(kernel), blocks, threads, parameters,
                      grid.shared_bytes, static_cast<hipStream_t>(context.stream));
  const char* message = error == hipSuccess ? nullptr : hipGetErrorString(error);
#else
  const cudaError_t error = cudaLaunchKernel(kernel, blocks, threads, parameters, grid.shared_bytes,
                                             static_cast<cudaStream_t>(context.stream));
  const char* message = error == cudaSuccess ? nullptr : cudaGetErrorString(error);
#endif
  if (message) throw std::runtime_error(std::string("rl_engine: a launch failed: ") + message);
}

// Device memory that lives until the op returns, in stream order.
template <class T>
T* workspace(const Context& context, int64_t count) {
  return static_cast<T*>(context.allocate(context.owner, count * sizeof(T)));
}

// Copies a host table to a workspace; see upload.cu.
const void* upload_bytes(const Context& context, const void* table, int64_t bytes);

template <class T>
const T* upload(const Context& context, const T* table, int64_t count) {
  static_assert(sizeof(T) % 8 == 0);
  return static_cast<const T*>(upload_bytes(context, table, count * sizeof(T)));
}

}  // namespace rl::gpu

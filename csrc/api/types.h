// The vocabulary shared by the bindings and by the CPU and GPU kernels. Nothing here needs torch.
#pragma once

#include <cstdint>

#if defined(__CUDACC__) || (defined(__HIP__) && defined(__clang__))
#define RL_HOST_DEVICE __attribute__((host)) __attribute__((device))
#else
#define RL_HOST_DEVICE
#endif

namespace rl {

enum class DType : int32_t { kFloat32, kBFloat16, kFloat16 };

RL_HOST_DEVICE inline int64_t element_bytes(DType dtype) {
  return dtype == DType::kFloat32 ? 4 : 2;
}

RL_HOST_DEVICE inline int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

// Where a kernel runs: the caller's thread pool on the CPU, or its stream on a GPU.
struct Context {
  using Body = void (*)(int64_t begin, int64_t end, void* closure);
  void (*parallel_for)(int64_t count, int64_t grain, Body body, void* closure);
  int threads;
  void* stream;
  // On a GPU: device memory that `owner` keeps until the op returns.
  void* (*allocate)(void* owner, int64_t bytes) = nullptr;
  void* owner = nullptr;
};

// Logits [..., V] with any strides, seen as numbered rows. Strides count elements.
struct Logits {
  static constexpr int kMaxDims = 6;

  const void* data;
  DType dtype;
  int64_t rows, vocab, column_stride;
  int32_t dims;  // leading dimensions, innermost first
  int64_t sizes[kMaxDims], strides[kMaxDims];

  RL_HOST_DEVICE int64_t offset(int64_t row) const {
    int64_t at = 0;
    for (int d = 0; d < kMaxDims; ++d) {
      if (d == dims - 1) return at + row * strides[d];
      at += row % sizes[d] * strides[d];
      row /= sizes[d];
    }
    return at;
  }
};

}  // namespace rl

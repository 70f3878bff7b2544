// Single elements of a tensor whose dtype is known only at run time. As in rows.cuh, fetching is
// apart from widening, so that all of a thread's loads are in flight together.
#pragma once

#include "gpu/rows.cuh"

namespace rl::gpu {

// The bits of element `at`, or those of 0 unless it `exists`.
RL_DEVICE uint32_t fetch_one(const void* data, DType dtype, int64_t at, bool exists = true) {
  uint32_t bits = 0;
  if (exists && dtype == DType::kFloat32) bits = static_cast<const uint32_t*>(data)[at];
  if (exists && dtype != DType::kFloat32) bits = static_cast<const uint16_t*>(data)[at];
  return bits;
}

RL_DEVICE float widen_one(uint32_t bits, DType dtype) {
  const uint16_t half = bits;
  if (dtype == DType::kFloat32) return bit_cast<float>(bits);
  return dtype == DType::kBFloat16 ? widen(BFloat16{half}) : widen(Float16{half});
}

// Rounds the first n of `values`, and writes them from element `at` on.
template <int N>
RL_DEVICE void put_some(OutputRows out, int64_t at, int64_t n, const float (&values)[N]) {
  if (out.dtype == DType::kFloat32) return store(static_cast<float*>(out.data) + at, 1, n, values);
  if (out.dtype == DType::kFloat16)
    return store(static_cast<Float16*>(out.data) + at, 1, n, values);
  store(static_cast<BFloat16*>(out.data) + at, 1, n, values);
}

}  // namespace rl::gpu

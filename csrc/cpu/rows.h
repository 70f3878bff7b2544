// Reads and writes dense rows of fp32, bf16 or fp16 in place, one vector at a time.
#pragma once

#include "cpu/convert.h"

// For a lambda that is the body of a loop over vectors.
#define RL_BODY __attribute__((always_inline))

namespace rl::RL_ISA {

enum class BFloat16 : uint16_t {};
enum class Float16 : uint16_t {};

// Calls body with a value of the type that stores `dtype`.
template <class Body>
RL_INLINE void with_type(DType dtype, const Body& body) {
  if (dtype == DType::kFloat32) return body(float{});
  dtype == DType::kBFloat16 ? body(BFloat16{}) : body(Float16{});
}

// Calls body with a pointer to that row's elements.
template <class Body>
RL_INLINE void with_row(const InputRows& x, int64_t row, const Body& body) {
  with_type(x.dtype,
            [&](auto type) { body(static_cast<const decltype(type)*>(x.data) + row * x.stride); });
}

template <class Body>
RL_INLINE void with_row(const OutputRows& x, int64_t row, int64_t width, const Body& body) {
  with_type(x.dtype, [&](auto type) { body(static_cast<decltype(type)*>(x.data) + row * width); });
}

// Calls body(i, n) for each vector of a row. All but the last have the constant n = kLanes, and
// the last goes through the same arithmetic, so an element's bits do not depend on its place.
template <class Body>
RL_INLINE void each_vector(int64_t width, const Body& body) {
  int64_t i = 0;
  for (; i + kLanes <= width; i += kLanes) body(i, kLanes);
  if (i < width) body(i, width - i);
}

RL_INLINE Halves load_halves(const void* from, int64_t n) {
#if defined(RL_AVX512)
  if (n < kLanes) return (Halves)_mm256_maskz_loadu_epi16((1u << n) - 1, from);
#endif
  Halves h = {};
  std::memcpy(&h, from, n * sizeof(uint16_t));
  return h;
}

RL_INLINE void store_halves(void* to, Halves h, int64_t n) {
#if defined(RL_AVX512)
  if (n < kLanes) return _mm256_mask_storeu_epi16(to, (1u << n) - 1, (__m256i)h);
#endif
  std::memcpy(to, &h, n * sizeof(uint16_t));
}

// The first n <= kLanes lanes, as vec.h has for fp32.
RL_INLINE Vec load(const BFloat16* from, int64_t n) { return from_bfloat16(load_halves(from, n)); }
RL_INLINE Vec load(const Float16* from, int64_t n) { return from_float16(load_halves(from, n)); }
RL_INLINE void store(BFloat16* to, Vec v, int64_t n) { store_halves(to, to_bfloat16(v), n); }
RL_INLINE void store(Float16* to, Vec v, int64_t n) { store_halves(to, to_float16(v), n); }

}  // namespace rl::RL_ISA

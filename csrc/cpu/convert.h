// Moves runs of fp32, bf16 and fp16 values to and from fp32 buffers.
#pragma once

#include "cpu/vec.h"

namespace rl::RL_ISA {

using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));

RL_INLINE Bits widen(Halves h) {
#if defined(RL_AVX512)
  return (Bits)_mm512_cvtepu16_epi32((__m256i)h);
#elif defined(RL_AVX2)
  return (Bits)_mm256_cvtepu16_epi32((__m128i)h);
#else
  return __builtin_convertvector(h, Bits);
#endif
}

RL_INLINE Vec from_bfloat16(Halves h) { return (Vec)(widen(h) << 16); }

RL_INLINE Halves to_bfloat16(Vec v) {
  const Bits bits = (Bits)v;
  const Bits nearest_even = (bits + 0x7fffu + ((bits >> 16) & 1u)) >> 16;
  return __builtin_convertvector(v == v ? nearest_even : Bits{} + 0x7fc0u, Halves);
}

RL_INLINE Vec from_float16(Halves h) {
#if defined(RL_AVX512)
  return _mm512_cvtph_ps((__m256i)h);
#elif defined(RL_AVX2)
  return _mm256_cvtph_ps((__m128i)h);
#elif defined(RL_NEON)
  return vcvt_f32_f16(bit_cast<float16x4_t>(h));
#else
  const Bits bits = widen(h), size = bits & 0x7fffu;
  const Bits rebiased = (size << 13) + (112u << 23);
  const Vec subnormal = __builtin_convertvector((Ints)size, Vec) * 0x1p-24f;
  const Bits finite = size < 0x400u ? (Bits)subnormal : rebiased;
  return (Vec)((size >= 0x7c00u ? rebiased | 0x7f800000u : finite) | (bits & 0x8000u) << 16);
#endif
}

RL_INLINE Halves to_float16(Vec v) {
#if defined(RL_AVX512)
  return (Halves)_mm512_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT);
#elif defined(RL_AVX2)
  return (Halves)_mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT);
#elif defined(RL_NEON)
  return bit_cast<Halves>(vcvt_f16_f32(v));
#else
  const Vec size = abs(v);
  const Bits bits = (Bits)size;
  const Bits normal = (bits - (112u << 23) + 0xfffu + ((bits >> 13) & 1u)) >> 13;
  // Beside 0.5 a float's last place is 2^-24, a subnormal half's, so the addition rounds for us.
  const Bits subnormal = (Bits)(size + 0.5f) - (Bits)splat(0.5f);
  Bits half = size < 0x1p-14f ? subnormal : normal;
  half = size >= 65520.0f ? Bits{} + 0x7c00u : half;
  half = v == v ? half : Bits{} + 0x7e00u;
  return __builtin_convertvector(half | ((Bits)v >> 16 & 0x8000u), Halves);
#endif
}

template <Vec (*Convert)(Halves)>
inline void read_halves(const uint16_t* from, int64_t stride, int64_t n, float* to) {
  int64_t i = 0;
  for (; stride == 1 && i + kLanes <= n; i += kLanes) {
    Halves h;
    std::memcpy(&h, from + i, sizeof h);
    store(to + i, Convert(h));
  }
  for (; i < n; i += kLanes) {
    Halves h = {};
    for (int j = 0; j < kLanes && i + j < n; ++j) h[j] = from[(i + j) * stride];
    store(to + i, Convert(h), n - i);
  }
}

template <Halves (*Convert)(Vec)>
inline void write_halves(const float* from, int64_t n, uint16_t* to) {
  int64_t i = 0;
  for (; i + kLanes <= n; i += kLanes) {
    const Halves h = Convert(load(from + i));
    std::memcpy(to + i, &h, sizeof h);
  }
  if (i < n) {
    const Halves h = Convert(load(from + i, n - i));
    std::memcpy(to + i, &h, (n - i) * sizeof(uint16_t));
  }
}

// to[i] = data[offset + i * stride] for i < n.
inline void read(const void* data, DType dtype, int64_t offset, int64_t stride, int64_t n,
                 float* to) {
  if (dtype == DType::kFloat32) {
    const float* from = static_cast<const float*>(data) + offset;
    if (stride == 1) return (void)std::memcpy(to, from, n * sizeof(float));
    for (int64_t i = 0; i < n; ++i) to[i] = from[i * stride];
    return;
  }
  const uint16_t* from = static_cast<const uint16_t*>(data) + offset;
  if (dtype == DType::kBFloat16) return read_halves<from_bfloat16>(from, stride, n, to);
  read_halves<from_float16>(from, stride, n, to);
}

// data[offset + i] = from[i] for i < n.
inline void write(const float* from, int64_t n, void* data, DType dtype, int64_t offset) {
  if (dtype == DType::kFloat32) {
    return (void)std::memcpy(static_cast<float*>(data) + offset, from, n * sizeof(float));
  }
  uint16_t* to = static_cast<uint16_t*>(data) + offset;
  if (dtype == DType::kBFloat16) return write_halves<to_bfloat16>(from, n, to);
  write_halves<to_float16>(from, n, to);
}

}  // namespace rl::RL_ISA

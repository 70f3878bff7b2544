// Stands in for CUDA's header.
#pragma once

#include "emulator.h"

struct __nv_bfloat16 {
  uint16_t bits;
};

inline uint16_t __bfloat16_as_ushort(__nv_bfloat16 x) { return x.bits; }

inline __nv_bfloat16 __float2bfloat16_rn(float x) {
  if (x != x) return {0x7fff};
  const uint32_t bits = __builtin_bit_cast(uint32_t, x);
  const uint16_t high = bits >> 16, low = bits;
  return {static_cast<uint16_t>(high + (low > 0x8000 || (low == 0x8000 && high % 2)))};
}

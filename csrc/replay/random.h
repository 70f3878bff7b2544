// SplitMix64, as rl_engine/replay/samplers.py draws it.
#pragma once

#include <cstdint>

namespace rl::replay {

// In [0, 1).
inline double unit(uint64_t& state) {
  uint64_t x = state += 0x9e3779b97f4a7c15;
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
  x = (x ^ x >> 27) * 0x94d049bb133111eb;
  return double(int64_t((x ^ x >> 31) >> 11)) * 0x1p-53;
}

}  // namespace rl::replay

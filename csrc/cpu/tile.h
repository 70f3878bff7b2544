// The register tile under the small matrix products of attention and the MLP.
//
// Elements of A are broadcast from wherever they lie, so A needs no packing. B's rows are whole
// vectors.
#pragma once

#include <array>

#include "cpu/vec.h"

namespace rl::RL_ISA {

constexpr int kTileRows = 6;
#if defined(RL_AVX512) || defined(RL_NEON)
constexpr int kTileVecs = 4;  // 24 of 32 registers
#else
constexpr int kTileVecs = 2;  // 12 of 16
#endif
constexpr int kTileColumns = kTileVecs * kLanes;

struct Tile {
  Matrix<const float> a;
  const float* b;
  int64_t b_pitch;
  float* c;
  int64_t c_pitch, depth;
  bool add;
};

template <int Rows, int Vecs>
void multiply_tile(const Tile& t) {
  Vec sums[Rows][Vecs] = {};
  const float *a = t.a.data, *b = t.b;
  const int64_t across = t.a.row_stride, along = t.a.column_stride, pitch = t.b_pitch;
  const auto step = [&]() __attribute__((always_inline)) {
    Vec row[Vecs];
    for (int v = 0; v < Vecs; ++v) row[v] = load(b + v * kLanes);
#pragma GCC unroll 8
    for (int r = 0; r < Rows; ++r) {
      const Vec x = splat(a[r * across]);
      for (int v = 0; v < Vecs; ++v) sums[r][v] = fma(x, row[v], sums[r][v]);
    }
    a += along, b += pitch;
  };
  int64_t k = t.depth;
  for (; k >= 2; k -= 2) step(), step();
  if (k) step();
#pragma GCC unroll 8
  for (int r = 0; r < Rows; ++r) {
    for (int v = 0; v < Vecs; ++v) {
      float* c = t.c + r * t.c_pitch + v * kLanes;
      store(c, t.add ? load(c) + sums[r][v] : sums[r][v]);
    }
  }
}

template <int... I>
constexpr auto tile_table(std::integer_sequence<int, I...>) {
  return std::array{multiply_tile<I / kTileVecs + 1, I % kTileVecs + 1>...};
}

// Up to kTileRows rows by kTileColumns columns, rounded up to whole vectors.
inline void multiply(const Tile& tile, int64_t rows, int64_t columns) {
  static constexpr auto kTable =
      tile_table(std::make_integer_sequence<int, kTileRows * kTileVecs>{});
  kTable[(rows - 1) * kTileVecs + (columns - 1) / kLanes](tile);
}

// to[i * pitch + j] = x(i, j) for i < rows and j < columns, then 0 up to a whole vector.
inline void pack(Matrix<const float> x, int64_t rows, int64_t columns, float* to, int64_t pitch) {
  for (int64_t j = 0; j < columns; j += kLanes) {
    const int64_t n = std::min<int64_t>(kLanes, columns - j);
    int64_t i = 0;
    if (x.column_stride == 1) {
      for (; i < rows; ++i) store(to + i * pitch + j, load(&x.at(i, j), n));
    }
    for (; x.row_stride == 1 && i + kLanes <= rows; i += kLanes) {
      Vec square[kLanes];
      for (int r = 0; r < kLanes; ++r) square[r] = r < n ? load(&x.at(i, j + r)) : Vec{};
      transpose(square);
      for (int r = 0; r < kLanes; ++r) store(to + (i + r) * pitch + j, square[r]);
    }
    for (; i < rows; ++i) {
      for (int r = 0; r < kLanes; ++r) to[i * pitch + j + r] = r < n ? x.at(i, j + r) : 0.0f;
    }
  }
}

}  // namespace rl::RL_ISA

// The small matrix product of the recurrences, which adds to a decayed copy of another matrix.
//
// Unlike tile.h, it scales what it adds to, so a state is decayed and updated in one pass. And its
// tiles grow taller as they narrow, since many of these products are one vector wide.
#pragma once

#include "cpu/tile.h"

namespace rl::RL_ISA {

// Rows of whole vectors.
struct Block {
  float* data;
  int64_t pitch;

  float* operator[](int64_t row) const { return data + row * pitch; }
  Block from(int64_t row) const { return {data + row * pitch, pitch}; }
  Matrix<const float> matrix() const { return {data, pitch, 1}; }
  Matrix<const float> transposed() const { return {data, 1, pitch}; }
};

// Rows that will be needed soon. They lie too far apart for the hardware to foresee, so each tile
// of a product fetches one, and the wait for memory hides behind the arithmetic.
class Lookahead {
 public:
  void clear() { next_ = count_ = 0; }

  void add(const InputRows& x, int64_t first, int64_t rows, int64_t width) {
    const int64_t size = element_bytes(x.dtype);
    for (int64_t i = first; i < first + rows && count_ < kCapacity; ++i) {
      const uintptr_t row = reinterpret_cast<uintptr_t>(x.data) + i * x.stride * size;
      rows_[count_++] = {row & -kLine, row + width * size};
    }
  }

  RL_INLINE void fetch_one() {
    if (next_ == count_) return;
    const auto [begin, end] = rows_[next_++];
    for (uintptr_t at = begin; at < end; at += kLine) {
      __builtin_prefetch(reinterpret_cast<const void*>(at), 0, 2);
    }
  }

 private:
  static constexpr int kCapacity = 128;
  static constexpr uintptr_t kLine = 64;
  struct {
    uintptr_t begin, end;
  } rows_[kCapacity];
  int next_ = 0, count_ = 0;
};

// c[i] = factors[i * factor_stride] * base[i] + (a b)[i]. `base` has the pitch of c, and may be c
// itself or null. With a depth of 0, b may be null too.
struct DecayedProduct {
  Matrix<const float> a;
  Block b, c;
  int64_t rows, depth, columns;
  const float* base = nullptr;
  const float* factors = nullptr;
  int64_t factor_stride = 1;
};

template <int Rows, int Vecs>
RL_INLINE void decayed_tile(const DecayedProduct& p, int64_t row, int64_t column,
                            Lookahead& ahead) {
  ahead.fetch_one();
  Vec sums[Rows][Vecs] = {};
  const int64_t across = p.a.row_stride, along = p.a.column_stride, pitch = p.b.pitch;
  const float *a = p.a.data + row * across, *b = p.depth ? p.b.data + column : nullptr;
  for (int64_t k = p.depth; k > 0; --k, a += along, b += pitch) {
    Vec line[Vecs];
    for (int v = 0; v < Vecs; ++v) line[v] = load(b + v * kLanes);
#pragma GCC unroll 16
    for (int r = 0; r < Rows; ++r) {
      const Vec x = splat(a[r * across]);
      for (int v = 0; v < Vecs; ++v) sums[r][v] = fma(x, line[v], sums[r][v]);
    }
  }
  const int64_t step = p.c.pitch, at = row * step + column;
  if (p.base) {
    const float *base = p.base + at, *factor = p.factors + row * p.factor_stride;
#pragma GCC unroll 16
    for (int r = 0; r < Rows; ++r, base += step, factor += p.factor_stride) {
      for (int v = 0; v < Vecs; ++v) {
        sums[r][v] = fma(splat(*factor), load(base + v * kLanes), sums[r][v]);
      }
    }
  }
  float* c = p.c.data + at;
#pragma GCC unroll 16
  for (int r = 0; r < Rows; ++r, c += step) {
    for (int v = 0; v < Vecs; ++v) store(c + v * kLanes, sums[r][v]);
  }
}

template <int Vecs>
__attribute__((noinline)) void decayed_panel(const DecayedProduct& p, int64_t column,
                                             Lookahead& ahead) {
  constexpr int kRows = Vecs == kTileVecs ? kTileRows : 8;
  int64_t row = 0;
  // Two tiles of four rows are faster than one of six and one of two.
  for (; p.rows - row >= kRows && (kRows == 8 || p.rows - row != 8); row += kRows) {
    decayed_tile<kRows, Vecs>(p, row, column, ahead);
  }
  for (; p.rows - row >= 4; row += 4) decayed_tile<4, Vecs>(p, row, column, ahead);
  for (; row < p.rows; ++row) decayed_tile<1, Vecs>(p, row, column, ahead);
}

// Columns are rounded up to whole vectors.
inline void multiply(const DecayedProduct& p, Lookahead& ahead) {
  const int64_t columns = round_up(p.columns, kLanes);
  int64_t at = 0;
  for (; columns - at >= kTileColumns; at += kTileColumns) decayed_panel<kTileVecs>(p, at, ahead);
  for (; columns - at >= 2 * kLanes; at += 2 * kLanes) decayed_panel<2>(p, at, ahead);
  if (at < columns) decayed_panel<1>(p, at, ahead);
}

}  // namespace rl::RL_ISA

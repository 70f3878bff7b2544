// Bound by the multiply-add units. A block of B is packed once and stays in L2, while strips of A
// pass through L1. When A has few rows, as in decoding, the operands change places, so that the
// weight is the one that streams past unpacked and its read from memory hides behind the
// arithmetic. Each element is summed in one order whatever the thread count.
#include "cpu/threads.h"
#include "cpu/tile.h"

namespace rl::RL_ISA {
namespace {

constexpr int64_t kPackedFloats = 56 * 1024;  // under half of a 512 KiB L2
constexpr int64_t kBlockColumns = 192;
constexpr int64_t kFewRows = 96;
constexpr int64_t kBandRows = 8 * kTileRows;

// The largest multiple of `step` up to about `most` that cuts `total` into equal parts.
int64_t even_part(int64_t total, int64_t most, int64_t step) {
  return round_up(ceil_div(total, ceil_div(total, most)), step);
}

// B [depth, columns] as panels of kTileColumns, each contiguous.
void pack_panels(Matrix<const float> b, int64_t depth, int64_t columns, float* to) {
  // A few rows at a time if they are the contiguous way, so that memory is read in runs.
  const int64_t run = b.column_stride == 1 ? 8 : depth;
  for (int64_t k = 0; k < depth; k += run) {
    for (int64_t j = 0; j < columns; j += kTileColumns) {
      pack(b.from(k, j), std::min(run, depth - k), std::min<int64_t>(kTileColumns, columns - j),
           to + j * depth + k * kTileColumns, kTileColumns);
    }
  }
}

// One strip of A against every panel. `next` is the strip that follows it, to be prefetched.
void multiply_strip(Matrix<const float> a, const float* panels, Matrix<float> c, int64_t rows,
                    int64_t columns, int64_t depth, bool add, const float* next) {
  const int64_t count = ceil_div(columns, kTileColumns);
  for (int64_t p = 0; p < count; ++p) {
    const int64_t j = p * kTileColumns, n = std::min<int64_t>(kTileColumns, columns - j);
    Tile tile{a, panels + j * depth, kTileColumns, &c.at(0, j), c.row_stride, depth, add};
    if (next && a.row_stride == depth) {  // The strip is one run of memory: share it out.
      tile.ahead = next + p * kTileRows * depth / count;
      tile.ahead_step = ceil_div(2 * kTileRows * sizeof(float), count);
    } else if (next && p < kTileRows) {
      tile.ahead = next + p * a.row_stride, tile.ahead_step = 2 * sizeof(float);
    }
    if (c.column_stride == 1 && n % kLanes == 0) {
      multiply(tile, rows, n);
      continue;
    }
    alignas(64) float part[kTileRows * kTileColumns];
    tile.c = part, tile.c_pitch = kTileColumns, tile.add = false;
    multiply(tile, rows, n);
    for (int64_t i = 0; i < n; ++i) {
      for (int64_t r = 0; r < rows; ++r) {
        float& out = c.at(r, j + i);
        out = add ? out + part[r * kTileColumns + i] : part[r * kTileColumns + i];
      }
    }
  }
}

void multiply_block(const Matmul& x, int64_t depth_step) {
  const int64_t packed = depth_step * round_up(x.n, kTileColumns);
  float *panels = scratch(packed + depth_step * kBandRows), *band = panels + packed;
  for (int64_t k = 0; k < x.k; k += depth_step) {
    const int64_t depth = std::min(depth_step, x.k - k);
    pack_panels(x.b.from(k, 0), depth, x.n, panels);
    for (int64_t top = 0; top < x.m; top += kBandRows) {
      const int64_t rows = std::min(kBandRows, x.m - top);
      Matrix<const float> a = x.a.from(top, k);
      const bool in_place = a.column_stride == 1;
      if (!in_place) {  // Each step of a tile would touch a new page.
        for (int64_t i = 0; i < depth; ++i) {
          pack(a.transposed().from(i, 0), 1, rows, band + i * kBandRows, kBandRows);
          for (int64_t r = rows; r < std::min(rows + kBandRows, x.m - top); r += 16) {
            __builtin_prefetch(&a.at(r, i), 0, 2);
          }
        }
        a = {band, 1, kBandRows};
      }
      for (int64_t r = 0; r < rows; r += kTileRows) {
        const bool more = in_place && top + r + 2 * kTileRows <= x.m;
        multiply_strip(a.from(r, 0), panels, x.c.from(top + r, 0),
                       std::min<int64_t>(kTileRows, rows - r), x.n, depth, x.add || k > 0,
                       more ? &a.at(r + kTileRows, 0) : nullptr);
      }
    }
  }
}

}  // namespace

void run(const Matmul& given, const Context& context) {
  Matmul x = given;
  if (x.m == 0 || x.n == 0) return;
  if (x.k == 0) {
    for (int64_t i = 0; !x.add && i < x.m * x.n; ++i) x.c.at(i / x.n, i % x.n) = 0;
    return;
  }
  const bool swap = (x.m <= kFewRows && x.n > x.m && x.b.row_stride == 1) ||
                    (x.c.column_stride != 1 && x.c.row_stride == 1);
  if (swap) x = {x.n, x.m, x.k, x.b.transposed(), x.a.transposed(), x.c.transposed(), x.add};

  const int64_t columns = even_part(x.n, kBlockColumns, kTileColumns);
  const int64_t depth = even_part(x.k, kPackedFloats / columns, 1);
  const int64_t column_blocks = ceil_div(x.n, columns);
  // Rows are split too, until the blocks go evenly into the threads or are many enough.
  int64_t splits = 1;
  while (column_blocks * splits % context.threads &&
         column_blocks * splits < 16 * context.threads) {
    ++splits;
  }
  const int64_t rows = round_up(ceil_div(x.m, splits), kTileRows), row_blocks = ceil_div(x.m, rows);
  parallel(context, row_blocks * column_blocks, rows * columns * x.k / 16, [&](int64_t task) {
    const int64_t i = task / column_blocks * rows, j = task % column_blocks * columns;
    multiply_block({std::min(rows, x.m - i), std::min(columns, x.n - j), x.k, x.a.from(i, 0),
                    x.b.from(0, j), x.c.from(i, j), x.add},
                   depth);
  });
}

}  // namespace rl::RL_ISA

// A matrix product for the few rows of a decoding step, where a BLAS spends more on packing the
// weight than on multiplying it. Here the rows of A are packed instead, a row to a lane, and the
// weight streams past as it lies, its read from memory hidden behind the multiply-adds that bound
// the kernel. Each element is summed in one order, whatever the batch and the thread count. A
// 16-bit weight is widened a strip at a time, and gives the bits that its fp32 copy would.
#include "cpu/convert.h"
#include "cpu/threads.h"
#include "cpu/tile.h"

namespace rl::RL_ISA {
namespace {

// As many rows of A as stay in L2 beside the weight passing through.
constexpr int64_t kBatch = 64;

// Columns [begin, end) of at most kBatch rows of the result.
void multiply_columns(const Matmul& x, int64_t begin, int64_t end) {
  const int64_t count = ceil_div(x.m, kTileColumns);
  float* panels = scratch((count * kTileColumns + kTileRows) * x.k);
  float* widened = panels + count * kTileColumns * x.k;
  const auto width = [&](int64_t i) { return std::min<int64_t>(kTileColumns, x.m - i); };
  for (int64_t i = 0; i < x.m; i += kTileColumns) {
    pack(x.a.transposed().from(0, i), x.k, width(i), panels + i * x.k, kTileColumns);
  }

  const Matrix<const float> weight = x.b.transposed();
  const char* bytes = static_cast<const char*>(x.narrow_b ? x.narrow_b : weight.data);
  const int64_t element = x.narrow_b ? 2 : 4;
  alignas(64) float part[kTileRows * kTileColumns];
  for (int64_t j = begin; j < end; j += kTileRows) {
    const int64_t columns = std::min<int64_t>(kTileRows, end - j);
    for (int64_t c = 0; x.narrow_b && c < columns; ++c) {
      read(x.narrow_b, x.narrow_dtype, (j + c) * weight.row_stride, weight.column_stride, x.k,
           widened + c * x.k);
    }
    const auto strip = x.narrow_b ? Matrix<const float>{widened, x.k, 1} : weight.from(j, 0);
    for (int64_t p = 0, i = 0; p < count; ++p, i += kTileColumns) {
      Tile tile{strip, panels + i * x.k, kTileColumns, part, kTileColumns, x.k, false};
      if (weight.row_stride == x.k && j + 2 * kTileRows <= end) {
        // The next strip is one run of memory, and each panel fetches its share.
        tile.ahead = bytes + ((j + kTileRows) * x.k + p * kTileRows * x.k / count) * element;
        tile.ahead_step = ceil_div(2 * kTileRows * element, count);
      }
      multiply(tile, columns, width(i));
      for (int64_t row = 0; row < width(i); ++row) {
        for (int64_t c = 0; c < columns; ++c) {
          float& out = x.c.at(i + row, j + c);
          out = x.add ? out + part[c * kTileColumns + row] : part[c * kTileColumns + row];
        }
      }
    }
  }
}

}  // namespace

void run(const Matmul& x, const Context& context) {
  if (x.m == 0 || x.n == 0) return;
  if (x.k == 0) {
    for (int64_t i = 0; !x.add && i < x.m * x.n; ++i) x.c.at(i / x.n, i % x.n) = 0;
    return;
  }
  const int64_t share = round_up(ceil_div(x.n, context.threads), kTileRows);
  parallel(context, ceil_div(x.n, share), share * x.k, [&](int64_t task) {
    for (int64_t i = 0; i < x.m; i += kBatch) {
      Matmul batch = x;
      batch.m = std::min(kBatch, x.m - i), batch.a = x.a.from(i, 0), batch.c = x.c.from(i, 0);
      multiply_columns(batch, task * share, std::min((task + 1) * share, x.n));
    }
  });
}

}  // namespace rl::RL_ISA

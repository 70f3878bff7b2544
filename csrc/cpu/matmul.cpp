// The CPU's matrix product: one kernel streams a weight past a few rows, and one packs it for many.
#include "cpu/matmul_blocked.h"
#include "cpu/matmul_few_rows.h"

namespace rl::RL_ISA {
namespace {

constexpr int64_t kFewRows = 192;      // Beyond this, packing b has paid for itself.
constexpr int64_t kShallow = 64;       // Up to this k, adding four sums an element would cost more.
constexpr int64_t kDeepest = 1 << 15;  // Beyond this k, the packed rows would leave the caches.

}  // namespace

void run(const Matmul& x, const Context& context) {
  if (x.m == 0 || x.n == 0) return;
  if (x.layers) return few_rows::multiply(x, context);
  const bool streams = x.m <= kFewRows && x.k > kShallow && x.k <= kDeepest && x.b.row_stride == 1;
  if (!streams && x.k > 0) return blocked::multiply(x, context);
  const LinearLayer layer{x.n, x.b.transposed(), {}};
  Matmul linear = x;
  linear.layers = &layer, linear.layer_count = 1;
  few_rows::multiply(linear, context);
}

}  // namespace rl::RL_ISA

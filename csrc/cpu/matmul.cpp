// The CPU's matrix product: one kernel streams a weight past a few rows, and one packs it for many.
#include "cpu/matmul_blocked.h"
#include "cpu/matmul_few_rows.h"

namespace rl::RL_ISA {
namespace {

constexpr int64_t kFewRows = 64;  // Beyond this, packing b has paid for itself.

}  // namespace

void run(const Matmul& x, const Context& context) {
  if (x.m == 0 || x.n == 0) return;
  if (x.layers) return few_rows::multiply(x, context);
  if (x.k > 0 && (x.m > kFewRows || x.b.row_stride != 1)) return blocked::multiply(x, context);
  const LinearLayer layer{x.n, x.b.transposed(), {}};
  Matmul linear = x;
  linear.layers = &layer, linear.layer_count = 1;
  few_rows::multiply(linear, context);
}

}  // namespace rl::RL_ISA

#include "bindings/tensors.h"

namespace rl::bindings {
namespace {

template <class T>
Matrix<T> matrix(const Tensor& x, int64_t rows, int64_t columns) {
  STD_TORCH_CHECK(x.is_cpu() && x.dim() == 2 && x.size(0) == rows && x.size(1) == columns,
                  "expected a [", rows, ", ", columns, "] matrix on the CPU");
  return {pointer<T>(x), x.stride(0), x.stride(1)};
}

void matmul_kernel(Tensor a, Tensor b, bool add, Tensor out) {
  STD_TORCH_CHECK(a.dim() == 2 && b.dim() == 2, "expected matrices");
  const int64_t m = a.size(0), k = a.size(1), n = b.size(1);
  launch(Matmul{m, n, k, matrix<const float>(a, m, k), matrix<const float>(b, k, n),
                matrix<float>(out, m, n), add},
         out, 0);
}

}  // namespace

RL_REGISTER(matmul_kernel, "(Tensor a, Tensor b, bool add, Tensor(a!) out) -> ()")

}  // namespace rl::bindings

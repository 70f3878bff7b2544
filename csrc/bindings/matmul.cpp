#include "bindings/tensors.h"

namespace rl::bindings {
namespace {

void matmul_kernel(Tensor a, Tensor b, bool add, Tensor out) {
  STD_TORCH_CHECK(a.dim() == 2 && b.dim() == 2, "expected matrices");
  const int64_t m = a.size(0), k = a.size(1), n = b.size(1);
  STD_TORCH_CHECK(b.is_cpu() && b.size(0) == k, "expected a [", k, ", ", n, "] matrix on the CPU");
  Matmul x{m,
           n,
           k,
           matrix<const float>(a, m, k),
           {nullptr, b.stride(0), b.stride(1)},
           matrix<float>(out, m, n),
           add};
  if (float_type(b) == DType::kFloat32) {
    x.b.data = pointer<const float>(b);
  } else {
    x.narrow_b = b.const_data_ptr(), x.narrow_dtype = float_type(b);
  }
  launch(x, out, 0);
}

}  // namespace

RL_REGISTER(matmul_kernel, "(Tensor a, Tensor b, bool add, Tensor(a!) out) -> ()")

}  // namespace rl::bindings

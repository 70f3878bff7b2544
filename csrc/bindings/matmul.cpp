#include "bindings/tensors.h"

namespace rl::bindings {
namespace {

void check_matrix(const Tensor& x, int64_t rows, int64_t columns) {
  STD_TORCH_CHECK(x.is_cpu() && x.dim() == 2 && x.size(0) == rows && x.size(1) == columns,
                  "expected a [", rows, ", ", columns, "] matrix on the CPU");
}

TypedMatrix<const void> operand(const Tensor& x, int64_t rows, int64_t columns) {
  check_matrix(x, rows, columns);
  return {x.const_data_ptr(), float_type(x), x.stride(0), x.stride(1)};
}

TypedMatrix<void> result(const Tensor& x, int64_t rows, int64_t columns) {
  check_matrix(x, rows, columns);
  const bool repeats = (rows > 1 && x.stride(0) == 0) || (columns > 1 && x.stride(1) == 0);
  STD_TORCH_CHECK(!repeats || x.numel() == 0, "out must not be an expanded tensor");
  return {x.mutable_data_ptr(), float_type(x), x.stride(0), x.stride(1)};
}

void matmul_kernel(Tensor a, Tensor b, bool add, Tensor out, double alpha) {
  STD_TORCH_CHECK(a.dim() == 2 && b.dim() == 2, "expected matrices");
  const int64_t m = a.size(0), k = a.size(1), n = b.size(1);
  launch(Matmul{m, n, k, operand(a, m, k), operand(b, k, n), result(out, m, n), add,
                static_cast<float>(alpha)},
         out, 0);
}

// A bias with no elements stands for none.
void linear_kernel(Tensor x, Tensors weights, Tensors biases, Tensor out) {
  STD_TORCH_CHECK(x.dim() == 2, "expected matrices");
  STD_TORCH_CHECK(biases.size() == weights.size(), "expected a bias for each weight");
  const int64_t m = x.size(0), k = x.size(1);
  int64_t n = 0;
  std::vector<LinearLayer> layers;
  layers.reserve(weights.size());
  for (size_t i = 0; i < weights.size(); ++i) {
    STD_TORCH_CHECK(weights[i].dim() == 2, "expected matrices");
    const int64_t outputs = weights[i].size(0);
    layers.push_back({outputs, operand(weights[i], outputs, k), {}});
    n += outputs;
    if (biases[i].numel() == 0) continue;
    const Tensor& bias = biases[i];
    STD_TORCH_CHECK(bias.is_cpu() && bias.dim() == 1 && bias.size(0) == outputs,
                    "expected a bias of ", outputs, " elements on the CPU");
    layers.back().bias = {bias.const_data_ptr(), float_type(bias), 0, bias.stride(0)};
  }
  Matmul product{m, n, k, operand(x, m, k), {}, result(out, m, n), false};
  product.layers = layers.data(), product.layer_count = layers.size();
  launch(product, out, 0);
}

}  // namespace

RL_REGISTER(matmul_kernel, "(Tensor a, Tensor b, bool add, Tensor(a!) out, float alpha=1.0) -> ()")
RL_REGISTER(linear_kernel, "(Tensor x, Tensor[] weights, Tensor[] biases, Tensor(a!) out) -> ()")

}  // namespace rl::bindings

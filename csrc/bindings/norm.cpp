#include "bindings/rows.h"

namespace rl::bindings {
namespace {

Norm norm_of(const RowShape& shape, const Tensor& weight, double eps, double offset) {
  return {shape.rows,
          shape.width,
          shape.input(shape.on),
          shape.one_row().input(weight),
          static_cast<float>(eps),
          static_cast<float>(offset)};
}

void norm_forward_kernel(Tensor x, Optional residual, Tensor weight, double eps, double offset,
                         Tensor out, Optional sum, int64_t stream) {
  const RowShape shape = RowShape::of(x);
  STD_TORCH_CHECK(residual.has_value() == sum.has_value(), "a residual and a sum go together");
  const NormForward a{norm_of(shape, weight, eps, offset), shape.input(residual), shape.output(out),
                      shape.output(sum)};
  having(a.in.x.dtype == a.residual.dtype ? a.in.x.dtype : DType::kFloat32, a.sum);
  launch(a, x, stream);
}

void norm_backward_kernel(Tensor x, Tensor weight, double eps, double offset, Tensor d_out,
                          Optional d_sum, Optional d_x, Optional d_copy, Optional d_weight,
                          int64_t stream) {
  const RowShape shape = RowShape::of(x);
  STD_TORCH_CHECK(d_x || !(d_sum || d_copy), "d_sum and d_copy need d_x");
  const Norm in = norm_of(shape, weight, eps, offset);
  launch(NormBackward{in, shape.input(d_out), having(in.x.dtype, shape.input(d_sum)),
                      shape.output(d_x), shape.output(d_copy),
                      having(in.weight.dtype, shape.one_row().output(d_weight))},
         x, stream);
}

}  // namespace

RL_REGISTER(norm_forward_kernel,
            "(Tensor x, Tensor? residual, Tensor weight, float eps, float offset, Tensor(a!) out, "
            "Tensor(b!)? sum, int stream) -> ()")

RL_REGISTER(norm_backward_kernel,
            "(Tensor x, Tensor weight, float eps, float offset, Tensor d_out, Tensor? d_sum, "
            "Tensor(a!)? d_x, Tensor(b!)? d_copy, Tensor(c!)? d_weight, int stream) -> ()")

}  // namespace rl::bindings

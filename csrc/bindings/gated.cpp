#include "bindings/rows.h"

namespace rl::bindings {
namespace {

Gated gated_of(const RowShape& shape, const Tensor& up, int64_t activation) {
  STD_TORCH_CHECK(activation >= 0 && activation <= 2, "unknown activation");
  const InputRows gate = shape.input(shape.on);
  return {shape.rows, shape.width, gate, having(gate.dtype, shape.input(up)), Gate(activation)};
}

void gated_forward_kernel(Tensor gate, Tensor up, int64_t activation, Tensor out, int64_t stream) {
  const RowShape shape = RowShape::of(gate);
  const Gated in = gated_of(shape, up, activation);
  launch(GatedForward{in, having(in.gate.dtype, shape.output(out))}, gate, stream);
}

void gated_backward_kernel(Tensor gate, Tensor up, int64_t activation, Tensor d_out,
                           Optional d_gate, Optional d_up, int64_t stream) {
  const RowShape shape = RowShape::of(gate);
  const Gated in = gated_of(shape, up, activation);
  const DType dtype = in.gate.dtype;
  launch(GatedBackward{in, having(dtype, shape.input(d_out)), having(dtype, shape.output(d_gate)),
                       having(dtype, shape.output(d_up))},
         gate, stream);
}

}  // namespace

RL_REGISTER(gated_forward_kernel,
            "(Tensor gate, Tensor up, int activation, Tensor(a!) out, int stream) -> ()")

RL_REGISTER(gated_backward_kernel,
            "(Tensor gate, Tensor up, int activation, Tensor d_out, Tensor(a!)? d_gate, "
            "Tensor(b!)? d_up, int stream) -> ()")

}  // namespace rl::bindings

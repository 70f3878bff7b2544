#include "bindings/tensors.h"

namespace rl::bindings {
namespace {

void scale_kernel(Tensor x, Tensor factor, Tensor out, int64_t stream) {
  check_flat(out, x.numel(), x);
  launch(Scale{x.numel(), flat<const float>(x, x.numel(), x), flat<const float>(factor, 1, x),
               out.mutable_data_ptr(), float_type(out)},
         x, stream);
}

}  // namespace

RL_REGISTER(scale_kernel, "(Tensor x, Tensor factor, Tensor(a!) out, int stream) -> ()")

}  // namespace rl::bindings

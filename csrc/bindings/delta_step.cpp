#include <algorithm>
#include <initializer_list>

#include "bindings/rows.h"
#include "bindings/state_pool.h"

namespace rl::bindings {
namespace {

StepInput input_of(const Tensor& x, std::initializer_list<int64_t> shape, const Tensor& on) {
  check_device(x, on);
  const auto sizes = x.sizes(), strides = x.strides();
  STD_TORCH_CHECK(std::equal(sizes.begin(), sizes.end(), shape.begin(), shape.end()),
                  "wrong shape");
  STD_TORCH_CHECK(sizes.size() == 2 || sizes[2] == 1 || strides[2] == 1, "expected dense heads");
  return {x.const_data_ptr(), float_type(x), strides[0], strides[1]};
}

void delta_step_kernel(Tensor q, Tensor k, Tensor v, Tensor g, Optional beta, Tensor states,
                       Tensor slots, double scale, bool normalize, Tensor out, int64_t stream) {
  STD_TORCH_CHECK(q.dim() == 3 && v.dim() == 3 && q.numel() > 0 && v.numel() > 0,
                  "expected [rows, heads, dim], and not empty");
  const int64_t rows = q.size(0), key_heads = q.size(1), key_dim = q.size(2);
  const int64_t heads = v.size(1), value_dim = v.size(2);
  STD_TORCH_CHECK(heads % key_heads == 0, "the heads of k must divide those of v");
  launch(
      DeltaStep{rows, heads, heads / key_heads, key_dim, value_dim,
                input_of(q, {rows, key_heads, key_dim}, q),
                input_of(k, {rows, key_heads, key_dim}, q),
                input_of(v, {rows, heads, value_dim}, q), input_of(g, {rows, heads}, q),
                beta ? input_of(*beta, {rows, heads}, q) : StepInput{}, static_cast<float>(scale),
                normalize, pool_of(states, slots, heads * key_dim * value_dim, q),
                RowShape{q, rows * heads, value_dim}.output(out)},
      q, stream);
}

}  // namespace

RL_REGISTER(delta_step_kernel,
            "(Tensor q, Tensor k, Tensor v, Tensor g, Tensor? beta, Tensor(a!) states, "
            "Tensor slots, float scale, bool normalize, Tensor(b!) out, int stream) -> ()")

}  // namespace rl::bindings

#include "bindings/rows.h"

namespace rl::bindings {
namespace {

int64_t count_heads(const Tensor& x) {
  STD_TORCH_CHECK(x.dim() == 3 && x.numel() > 0, "expected [tokens, heads, dim], and not empty");
  return x.size(1);
}

// Checks one call's tensors against its first, `on`.
class Call {
 public:
  Call(const Tensor& on, const Optional& cos, const Optional& sin, double eps, double offset)
      : on_(on) {
    count_heads(on);
    STD_TORCH_CHECK(cos.has_value() == sin.has_value(), "cos and sin go together");
    const RowShape table{on, on.size(0), cos ? RowShape::of(*cos).width : 0};
    const InputRows cosines = table.input(cos);
    rotation = {float_type(on),
                table.rows,
                on.size(2),
                table.width,
                cosines,
                having(cosines.dtype, table.input(sin)),
                static_cast<float>(eps),
                static_cast<float>(offset)};
    STD_TORCH_CHECK(table.width % 2 == 0 && table.width <= rotation.dim, "wrong width of tables");
  }

  template <class Void>
  StridedHeads<Void> strided(const Tensor& x, int64_t tokens, int64_t heads) const {
    check_device(x, on_);
    const auto sizes = x.sizes(), strides = x.strides();
    STD_TORCH_CHECK(sizes.size() == 3 && sizes[0] == tokens && sizes[1] == heads &&
                        sizes[2] == rotation.dim && (sizes[2] == 1 || strides[2] == 1 || !tokens),
                    "expected [", tokens, ", ", heads, ", ", rotation.dim, "] with dense heads");
    STD_TORCH_CHECK(float_type(x) == rotation.dtype, "wrong dtype");
    if constexpr (std::is_const_v<Void>) {
      return {x.const_data_ptr(), strides[0], strides[1]};
    } else {
      return {x.mutable_data_ptr(), strides[0], strides[1]};
    }
  }

  StridedHeads<const void> input(const Tensor& x, int64_t heads) const {
    return strided<const void>(x, rotation.tokens, heads);
  }

  OutputRows output(const Tensor& x, int64_t heads) const {
    return having(rotation.dtype, RowShape{on_, rotation.tokens * heads, rotation.dim}.output(x));
  }

  RowShape weight() const { return {on_, 1, rotation.dim}; }

  RotaryHeads forward(const Tensor& x, const Optional& w, const Tensor& out) const {
    const int64_t heads = count_heads(x), dim = rotation.dim;
    return {heads, input(x, heads), weight().input(w), {output(out, heads).data, heads * dim, dim}};
  }

  RotaryGradients backward(const Optional& x, const Optional& w, const Optional& d_out,
                           const Optional& d_x, const Optional& d_weight) const {
    STD_TORCH_CHECK((d_out || !(d_x || d_weight)) && (w || !d_weight), "an input is missing");
    if (!d_out) return {};
    STD_TORCH_CHECK(x.has_value() == w.has_value(), "a weight and its input go together");
    RotaryGradients a{count_heads(*d_out)};
    if (x) a.x = input(*x, a.heads);
    a.weight = weight().input(w);
    a.d_out = input(*d_out, a.heads);
    if (d_x) a.d_x = output(*d_x, a.heads);
    a.d_weight = having(a.weight.dtype, weight().output(d_weight));
    return a;
  }

  Rotation rotation;

 private:
  const Tensor& on_;
};

void rotary_forward_kernel(Tensor q, Tensor k, Optional cos, Optional sin, Optional q_weight,
                           Optional k_weight, double eps, double offset, Tensor q_out, Tensor k_out,
                           int64_t stream) {
  const Call call(q, cos, sin, eps, offset);
  launch(RotaryForward{call.rotation, call.forward(q, q_weight, q_out),
                       call.forward(k, k_weight, k_out)},
         q, stream);
}

void rotary_to_cache_kernel(Tensor q, Tensor k, Tensor v, Optional cos, Optional sin,
                            Optional q_weight, Optional k_weight, double eps, double offset,
                            Tensor keys, Tensor values, Tensor slots, Tensor q_out,
                            int64_t stream) {
  const Call call(q, cos, sin, eps, offset);
  const int64_t heads = count_heads(k), capacity = keys.dim() ? keys.size(0) : 0;
  launch(RotaryForward{call.rotation,
                       call.forward(q, q_weight, q_out),
                       {heads, call.input(k, heads), call.weight().input(k_weight),
                        call.strided<void>(keys, capacity, heads)},
                       flat<const int64_t>(slots, call.rotation.tokens, q),
                       capacity,
                       call.input(v, heads),
                       call.strided<void>(values, capacity, heads)},
         q, stream);
}

void rotary_backward_kernel(Optional cos, Optional sin, Optional q_weight, Optional k_weight,
                            double eps, double offset, Optional q, Optional d_q_out, Optional d_q,
                            Optional d_q_weight, Optional k, Optional d_k_out, Optional d_k,
                            Optional d_k_weight, int64_t stream) {
  STD_TORCH_CHECK(d_q_out || d_k_out, "expected the gradient of at least one result");
  const Tensor& on = d_q_out ? *d_q_out : *d_k_out;
  const Call call(on, cos, sin, eps, offset);
  launch(RotaryBackward{call.rotation, call.backward(q, q_weight, d_q_out, d_q, d_q_weight),
                        call.backward(k, k_weight, d_k_out, d_k, d_k_weight)},
         on, stream);
}

}  // namespace

#define RL_ROTATION \
  "Tensor? cos, Tensor? sin, Tensor? q_weight, Tensor? k_weight, float eps, float offset, "

RL_REGISTER(rotary_forward_kernel, "(Tensor q, Tensor k, " RL_ROTATION
                                   "Tensor(a!) q_out, Tensor(b!) k_out, int stream) -> ()")

RL_REGISTER(rotary_to_cache_kernel,
            "(Tensor q, Tensor k, Tensor v, " RL_ROTATION
            "Tensor(a!) keys, Tensor(b!) values, Tensor slots, Tensor(c!) q_out, int stream) -> ()")

RL_REGISTER(rotary_backward_kernel,
            "(" RL_ROTATION
            "Tensor? q, Tensor? d_q_out, Tensor(a!)? d_q, Tensor(b!)? d_q_weight, Tensor? k, "
            "Tensor? d_k_out, Tensor(c!)? d_k, Tensor(d!)? d_k_weight, int stream) -> ()")

}  // namespace rl::bindings

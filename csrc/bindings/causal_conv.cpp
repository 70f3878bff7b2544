#include "bindings/rows.h"
#include "bindings/state_pool.h"

namespace rl::bindings {
namespace {

ConvFilter filter_of(const Tensor& x, const Tensor& weight, const Optional& bias, bool silu) {
  STD_TORCH_CHECK(x.dim() == 2 && weight.dim() == 2 && weight.numel() > 0,
                  "expected x [tokens, channels], and a weight [channels, width]");
  const int64_t channels = x.size(1), width = weight.size(1);
  check_flat(weight, channels * width, x);
  const InputRows taps{weight.const_data_ptr(), float_type(weight), width};
  return {channels, width - 1, taps, RowShape{x, 1, channels}.input(bias), silu};
}

// Rows like those of `x`, which may have none.
InputRows rows_like(const Tensor& x, const Tensor& rows) {
  if (x.size(0) == 0) return {nullptr, float_type(x), 0};
  return having(float_type(x), RowShape::of(x).input(rows));
}

OutputRows output_like(const Tensor& x, const Optional& out) {
  return having(float_type(x), RowShape{x, x.size(0), x.size(1)}.output(out));
}

int64_t count_roots(const ConvTree& in) {
  int64_t roots = 0;
  for (int64_t i = 0; i < in.segments; ++i) {
    STD_TORCH_CHECK(in.parents[i] >= -1 && in.parents[i] < i, "a parent must be earlier, or -1");
    roots += in.parents[i] < 0;
  }
  return roots;
}

ConvTree tree_of(const Tensor& x, const ConvFilter& filter, const Optional& initial,
                 const Tensor& offsets, const Tensor& parents, const Tensor& finals) {
  ConvTree in{filter, rows_like(x, x), offsets.numel() - 1, checked_offsets(offsets, x.size(0))};
  in.parents = on_host<const int64_t>(parents, in.segments);
  const int64_t roots = count_roots(in);
  if (initial && roots * filter.reach > 0) {
    check_device(*initial, x);
    const auto sizes = initial->sizes(), strides = initial->strides();
    STD_TORCH_CHECK(sizes.size() == 3 && sizes[0] == roots && sizes[1] == filter.reach &&
                        sizes[2] == filter.channels && (sizes[2] == 1 || strides[2] == 1),
                    "expected a state with dense rows for each root");
    in.initial = pointer<const float>(*initial);
    in.root_stride = strides[0], in.row_stride = strides[1];
  }
  in.final_count = finals.numel();
  in.finals = on_host<const int64_t>(finals, in.final_count);
  for (int64_t i = 0; i < in.final_count; ++i) {
    STD_TORCH_CHECK(in.finals[i] >= 0 && in.finals[i] < in.segments, "no such segment");
  }
  return in;
}

void conv_forward_kernel(Tensor x, Tensor weight, Optional bias, bool silu, Optional initial,
                         Tensor offsets, Tensor parents, Tensor finals, Tensor out, Tensor states) {
  const ConvFilter filter = filter_of(x, weight, bias, silu);
  const ConvTree in = tree_of(x, filter, initial, offsets, parents, finals);
  const int64_t size = filter.reach * filter.channels;
  launch(ConvForward{in, output_like(x, out), flat<float>(states, in.final_count * size, x)}, x, 0);
}

void conv_backward_kernel(Tensor x, Tensor weight, Optional bias, bool silu, Optional initial,
                          Tensor offsets, Tensor parents, Tensor finals, Tensor d_out,
                          Tensor d_states, Optional d_x, Optional d_weight, Optional d_bias,
                          Optional d_initial) {
  const ConvFilter filter = filter_of(x, weight, bias, silu);
  const ConvTree in = tree_of(x, filter, initial, offsets, parents, finals);
  const int64_t size = filter.reach * filter.channels;
  launch(ConvBackward{in, rows_like(x, d_out),
                      flat<const float>(d_states, in.final_count * size, x), output_like(x, d_x),
                      RowShape{x, filter.channels, filter.reach + 1}.output(d_weight),
                      RowShape{x, 1, filter.channels}.output(d_bias),
                      flat<float>(d_initial, count_roots(in) * size, x)},
         x, 0);
}

void conv_step_kernel(Tensor x, Tensor weight, Optional bias, bool silu, Tensor states,
                      Tensor slots, Tensor out, int64_t stream) {
  const ConvFilter filter = filter_of(x, weight, bias, silu);
  launch(ConvStep{filter, x.size(0), rows_like(x, x),
                  pool_of(states, slots, filter.reach * filter.channels, x), output_like(x, out)},
         x, stream);
}

}  // namespace

#define RL_FILTER "(Tensor x, Tensor weight, Tensor? bias, bool silu, "
#define RL_TREE RL_FILTER "Tensor? initial, Tensor offsets, Tensor parents, Tensor finals, "

RL_REGISTER(conv_forward_kernel, RL_TREE "Tensor(a!) out, Tensor(b!) states) -> ()")

RL_REGISTER(conv_backward_kernel, RL_TREE
            "Tensor d_out, Tensor d_states, Tensor(a!)? d_x, Tensor(b!)? d_weight, "
            "Tensor(c!)? d_bias, Tensor(d!)? d_initial) -> ()")

RL_REGISTER(conv_step_kernel,
            RL_FILTER "Tensor(a!) states, Tensor slots, Tensor(b!) out, int stream) -> ()")

}  // namespace rl::bindings

#include "bindings/tensors.h"

namespace rl::bindings {
namespace {

// A `dim` of 0 is a tensor [tokens, heads].
TokenHeads token_heads(const Tensor& x, int64_t tokens, int64_t heads, int64_t dim) {
  STD_TORCH_CHECK(x.is_cpu() && x.dim() == (dim ? 3 : 2) && x.size(0) == tokens &&
                      x.size(1) == heads && (!dim || x.size(2) == dim) &&
                      (dim <= 1 || tokens == 0 || x.stride(2) == 1),
                  "expected [tokens, heads, ...] on the CPU, with the last axis contiguous");
  return {x.const_data_ptr(), float_type(x), x.stride(0), x.stride(1)};
}

// Checks that the runs come depth first and lie within the tokens. Returns the number of roots.
int64_t checked_roots(const TreeRecurrence& in) {
  std::vector<int64_t> path;
  int64_t roots = 0, covered = 0;
  for (int64_t i = 0; i < in.run_count; ++i) {
    const TokenRun& run = in.runs[i];
    while (!path.empty() && path.back() != run.parent) path.pop_back();
    const bool linked =
        run.parent == -1 ? run.start == run.end : !path.empty() && run.start < run.end;
    STD_TORCH_CHECK(linked && run.start >= 0 && run.end <= in.tokens, "run ", i, " is malformed");
    path.push_back(i);
    roots += run.parent == -1, covered += run.end - run.start;
  }
  STD_TORCH_CHECK(covered == in.tokens, "runs must cover the tokens");
  for (int64_t i = 0; i < in.final_count; ++i) {
    STD_TORCH_CHECK(in.finals[i] >= 0 && in.finals[i] < in.run_count, "finals must number runs");
  }
  return roots;
}

TreeRecurrence recurrence_of(const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& g,
                             const Optional& beta, const Optional& initial, const Tensor& runs,
                             const Tensor& finals, double scale, bool normalize) {
  STD_TORCH_CHECK(k.dim() == 3 && v.dim() == 3 && k.size(1) > 0 && v.size(1) > 0 &&
                      v.size(1) % k.size(1) == 0 && k.size(2) > 0 && v.size(2) > 0,
                  "expected [tokens, heads, dim], with whole groups of value heads");
  STD_TORCH_CHECK(runs.dim() == 2, "expected runs [count, 3]");
  TreeRecurrence in{k.size(0), k.size(1), v.size(1), k.size(2), v.size(2)};
  in.q = token_heads(q, in.tokens, in.k_heads, in.k_dim);
  in.k = token_heads(k, in.tokens, in.k_heads, in.k_dim);
  in.v = token_heads(v, in.tokens, in.v_heads, in.v_dim);
  in.g = token_heads(g, in.tokens, in.v_heads, 0);
  if (beta) in.beta = token_heads(*beta, in.tokens, in.v_heads, 0);
  in.scale = static_cast<float>(scale), in.normalize = normalize;
  in.run_count = runs.size(0), in.final_count = finals.numel();
  in.runs = reinterpret_cast<const TokenRun*>(on_host<const int64_t>(runs, 3 * in.run_count));
  in.finals = on_host<const int64_t>(finals, in.final_count);
  const int64_t roots = checked_roots(in);
  if (initial) {
    const auto states = matrix<const float>(*initial, roots, in.v_heads * in.k_dim * in.v_dim);
    STD_TORCH_CHECK(roots == 0 || initial->size(1) == 1 || states.column_stride == 1,
                    "expected each initial state to be contiguous");
    in.initial = states.data, in.initial_stride = states.row_stride;
  }
  return in;
}

OutputRows output_like(const Optional& out, const Optional& x) {
  if (!out) return {};
  STD_TORCH_CHECK(x.has_value(), "expected no gradient for an absent input");
  check_flat(*out, x->numel(), *x);
  expect_write(*out);
  return {out->mutable_data_ptr(), float_type(*out)};
}

int64_t final_elements(const TreeRecurrence& in) {
  return in.final_count * in.v_heads * in.k_dim * in.v_dim;
}

void recurrence_forward_kernel(Tensor q, Tensor k, Tensor v, Tensor g, Optional beta,
                               Optional initial, Tensor runs, Tensor finals, double scale,
                               bool normalize, Tensor out, Tensor states) {
  const auto in = recurrence_of(q, k, v, g, beta, initial, runs, finals, scale, normalize);
  launch(RecurrenceForward{in, output_like(out, v), on_host<float>(states, final_elements(in))}, v,
         0);
}

void recurrence_backward_kernel(Tensor q, Tensor k, Tensor v, Tensor g, Optional beta,
                                Optional initial, Tensor runs, Tensor finals, double scale,
                                bool normalize, Tensor d_out, Optional d_states, Optional d_q,
                                Optional d_k, Optional d_v, Optional d_g, Optional d_beta,
                                Optional d_initial) {
  const auto in = recurrence_of(q, k, v, g, beta, initial, runs, finals, scale, normalize);
  STD_TORCH_CHECK(initial || !d_initial, "expected no gradient for an absent input");
  launch(RecurrenceBackward{in, token_heads(d_out, in.tokens, in.v_heads, in.v_dim),
                            on_host<const float>(d_states, final_elements(in)), output_like(d_q, q),
                            output_like(d_k, k), output_like(d_v, v), output_like(d_g, g),
                            output_like(d_beta, beta),
                            on_host<float>(d_initial, initial ? initial->numel() : 0)},
         v, 0);
}

}  // namespace

RL_REGISTER(recurrence_forward_kernel,
            "(Tensor q, Tensor k, Tensor v, Tensor g, Tensor? beta, Tensor? initial, Tensor runs, "
            "Tensor finals, float scale, bool normalize, Tensor(a!) out, Tensor(b!) states) -> ()")

RL_REGISTER(recurrence_backward_kernel,
            "(Tensor q, Tensor k, Tensor v, Tensor g, Tensor? beta, Tensor? initial, Tensor runs, "
            "Tensor finals, float scale, bool normalize, Tensor d_out, Tensor? d_states, "
            "Tensor(a!)? d_q, Tensor(b!)? d_k, Tensor(c!)? d_v, Tensor(d!)? d_g, "
            "Tensor(e!)? d_beta, Tensor(f!)? d_initial) -> ()")

}  // namespace rl::bindings

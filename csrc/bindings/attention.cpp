#include "bindings/tensors.h"

namespace rl::bindings {
namespace {

Heads heads_of(const Tensor& x, int64_t tokens, int64_t heads, int64_t dim, const Tensor& q) {
  check_device(x, q);
  STD_TORCH_CHECK(x.dim() == 3 && x.size(0) == tokens && x.size(1) == heads && x.size(2) == dim &&
                      x.scalar_type() == q.scalar_type() &&
                      (x.stride(2) == 1 || x.size(2) == 1 || tokens == 0),
                  "expected [tokens, heads, dim] of one dtype, with the last axis contiguous");
  return {x.const_data_ptr(), x.stride(0), x.stride(1), dim};
}

Sinks sinks_of(const Optional& sinks, const Tensor& q) {
  if (!sinks) return {};
  check_flat(*sinks, q.size(1), q);
  return {sinks->const_data_ptr(), float_type(*sinks)};
}

Attention attention_of(const Tensor& q, const Tensor& k, const Tensor& v, const Optional& sinks,
                       double scale, double softcap, int64_t window) {
  STD_TORCH_CHECK(q.dim() == 3 && k.dim() == 3 && v.dim() == 3 && v.size(2) > 0 && k.size(1) > 0 &&
                      q.size(1) > 0 && q.size(1) % k.size(1) == 0 && window >= 0,
                  "expected [tokens, heads, dim], with whole groups of query heads");
  STD_TORCH_CHECK(k.size(0) < INT32_MAX, "attention takes fewer than 2^31 keys");
  return {float_type(q),
          q.size(0),
          k.size(0),
          q.size(1),
          k.size(1),
          heads_of(q, q.size(0), q.size(1), q.size(2), q),
          heads_of(k, k.size(0), k.size(1), q.size(2), q),
          heads_of(v, k.size(0), k.size(1), v.size(2), q),
          static_cast<float>(scale),
          static_cast<float>(softcap),
          window,
          sinks_of(sinks, q)};
}

// `segments` is [count, 4] on the host, a Segment to a row.
Tree tree_of(const Tensor& segments, bool causal, const Attention& in) {
  STD_TORCH_CHECK(segments.is_cpu() && segments.dim() == 2, "expected segments on the host");
  const int64_t count = segments.size(0);
  const auto* rows =
      reinterpret_cast<const Segment*>(flat<const int64_t>(segments, 4 * count, segments));
  int64_t end = 0;
  for (int64_t i = 0; i < count; end = rows[i++].end) {
    const Segment &s = rows[i], *parent = s.parent >= 0 && s.parent < i ? rows + s.parent : nullptr;
    STD_TORCH_CHECK(s.start == end && s.end >= s.start && (parent || s.parent == -1) &&
                        s.position == (parent ? parent->position + parent->end - parent->start : 0),
                    "segment ", i, " is malformed");
  }
  STD_TORCH_CHECK(end == in.queries && end == in.keys, "segments must cover the tokens");
  return {rows, count, causal};
}

// `out` has the tokens, the heads and the dtype of `x`, and heads of `dim` elements.
void* output_like(const Tensor& out, const Tensor& x, int64_t dim) {
  check_flat(out, x.size(0) * x.size(1) * dim, x);
  STD_TORCH_CHECK(out.scalar_type() == x.scalar_type(), "wrong dtype");
  expect_write(out);
  return out.mutable_data_ptr();
}

void attention_forward_kernel(Tensor q, Tensor k, Tensor v, Optional sinks, Tensor segments,
                              bool causal, double scale, int64_t window, double softcap, Tensor out,
                              Tensor log_sum, int64_t stream) {
  const Attention in = attention_of(q, k, v, sinks, scale, softcap, window);
  launch(AttentionForward{in, tree_of(segments, causal, in), output_like(out, q, in.v.dim),
                          flat<float>(log_sum, in.queries * in.q_heads, q)},
         q, stream);
}

void attention_backward_kernel(Tensor q, Tensor k, Tensor v, Optional sinks, Tensor segments,
                               bool causal, double scale, int64_t window, double softcap,
                               Tensor out, Tensor log_sum, Tensor d_out, Tensor d_q, Tensor d_k,
                               Tensor d_v, Optional d_sinks, int64_t stream) {
  const Attention in = attention_of(q, k, v, sinks, scale, softcap, window);
  STD_TORCH_CHECK(sinks || !d_sinks, "expected sinks with their gradient");
  launch(AttentionBackward{in, tree_of(segments, causal, in),
                           heads_of(out, in.queries, in.q_heads, in.v.dim, q),
                           heads_of(d_out, in.queries, in.q_heads, in.v.dim, q),
                           flat<const float>(log_sum, in.queries * in.q_heads, q),
                           output_like(d_q, q, in.q.dim), output_like(d_k, k, in.k.dim),
                           output_like(d_v, v, in.v.dim),
                           flat<float>(d_sinks, in.queries * in.q_heads, q)},
         q, stream);
}

void decode_kernel(Tensor q, Tensor k, Tensor v, Optional sinks, Tensor spans, double scale,
                   int64_t window, double softcap, Tensor out, int64_t stream) {
  const Attention in = attention_of(q, k, v, sinks, scale, softcap, window);
  STD_TORCH_CHECK(spans.dim() == 3, "expected spans [queries, count, 2]");
  const int64_t* bounds = flat<const int64_t>(spans, in.queries * spans.size(1) * 2, q);
  launch(Decode{in, reinterpret_cast<const Span*>(bounds), spans.size(1),
                output_like(out, q, in.v.dim)},
         q, stream);
}

}  // namespace

RL_REGISTER(attention_forward_kernel,
            "(Tensor q, Tensor k, Tensor v, Tensor? sinks, Tensor segments, bool causal, "
            "float scale, int window, float softcap, Tensor(a!) out, Tensor(b!) log_sum, "
            "int stream) -> ()")

RL_REGISTER(attention_backward_kernel,
            "(Tensor q, Tensor k, Tensor v, Tensor? sinks, Tensor segments, bool causal, "
            "float scale, int window, float softcap, Tensor out, Tensor log_sum, Tensor d_out, "
            "Tensor(a!) d_q, Tensor(b!) d_k, Tensor(c!) d_v, Tensor(d!)? d_sinks, "
            "int stream) -> ()")

RL_REGISTER(decode_kernel,
            "(Tensor q, Tensor k, Tensor v, Tensor? sinks, Tensor spans, float scale, int window, "
            "float softcap, Tensor(a!) out, int stream) -> ()")

}  // namespace rl::bindings

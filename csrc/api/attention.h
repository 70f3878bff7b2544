// Arguments of the attention kernels: over a tree of packed segments, and for one decoding step.
#pragma once

#include "api/types.h"

namespace rl {

// [tokens, heads, dim], with the last axis contiguous.
struct Heads {
  const void* data;
  int64_t token_stride, head_stride, dim;

  RL_HOST_DEVICE int64_t offset(int64_t token, int64_t head) const {
    return token * token_stride + head * head_stride;
  }
};

// For each query head, one more logit in the softmax, which has no value. `data` may be null.
struct Sinks {
  const void* data;
  DType dtype;

  // A larger sink counts as this one, which stays finite in base 2.
  static constexpr float kMax = 1e38f;
};

// Query head h reads key and value head h / group(). q has the dim of k, and the output that of v.
struct Attention {
  DType dtype;
  int64_t queries, keys, q_heads, kv_heads;
  Heads q, k, v;
  float scale, softcap;  // a softcap of 0 is none
  int64_t window;        // 0 is none
  Sinks sinks = {};

  RL_HOST_DEVICE int64_t group() const { return q_heads / kv_heads; }
};

struct Segment {
  int64_t start, end;
  int64_t parent;    // an earlier segment, or -1
  int64_t position;  // of its first token, along the path from its root
};

struct Tree {
  const Segment* segments;
  int64_t count;
  bool causal;
};

// Outputs are contiguous and have the inputs' dtype, but for log_sum [queries, q_heads].
struct AttentionForward {
  Attention in;
  Tree tree;
  void* out;
  float* log_sum;
};

struct AttentionBackward {
  Attention in;
  Tree tree;
  Heads out, d_out;
  const float* log_sum;
  void *d_q, *d_k, *d_v;
  float* d_sinks = nullptr;  // [queries, q_heads]: each query's term of the sinks' gradient
};

struct Span {
  int64_t start, end;

  RL_HOST_DEVICE int64_t size() const { return end - start; }
  RL_HOST_DEVICE bool operator==(Span other) const {
    return start == other.start && end == other.end;
  }
};

// Each query sees its spans of the cache, oldest first. The last key is its own.
struct Decode {
  Attention in;
  const Span* spans;  // [queries, spans_per_query]
  int64_t spans_per_query;
  void* out;

  RL_HOST_DEVICE Span given(int64_t query, int64_t index) const {
    return spans[query * spans_per_query + index];
  }

  // How many of its newest keys a query sees.
  RL_HOST_DEVICE int64_t room() const { return in.window ? in.window : INT64_MAX; }

  // The part of a span that lies within the cache, and of that the last `room` keys.
  RL_HOST_DEVICE Span visible(int64_t query, int64_t index, int64_t room) const {
    Span s = given(query, index);
    s.end = s.end < 0 ? 0 : s.end < in.keys ? s.end : in.keys;
    s.start = s.start < 0 ? 0 : s.start < s.end ? s.start : s.end;
    if (s.size() > room) s.start = s.end - room;
    return s;
  }
};

}  // namespace rl

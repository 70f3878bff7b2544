// Attention's backward pass, with no atomics, so it is the same on every run: one kernel owns tiles
// of queries and another tiles of keys, and each forms the scores again. Bound as the forward is.
#include <algorithm>

#include "gpu/attention.cuh"

namespace rl::gpu {
namespace {

struct Backward : AttentionBackward {
  float* delta;  // [queries, q_heads]: out . d_out
  // The segments that see segment s are viewers[viewers[s]] to viewers[viewers[s + 1] - 1].
  const int64_t* viewers;
};

// Also gives each row's term of the sinks' gradient. 16 lanes to a row.
template <class T>
__global__ void __launch_bounds__(kTileThreads, 1) row_deltas(const Backward a) {
  const int64_t row = int64_t{blockIdx.x} * kSide + down();
  const int64_t token = row / a.in.q_heads, head = row % a.in.q_heads;
  float sum = 0;
  for (int d = across(); token < a.in.queries && d < a.out.dim; d += kSide) {
    sum = fmaf(widen(static_cast<const T*>(a.out.data)[a.out.offset(token, head) + d]),
               widen(static_cast<const T*>(a.d_out.data)[a.d_out.offset(token, head) + d]), sum);
  }
  sum = warp_reduce<kSide>(sum, Add{});
  if (token >= a.in.queries || across() != 0) return;
  a.delta[row] = sum;
  if (a.d_sinks) {
    const float lead = sink_of(a.in.sinks, head) - a.log_sum[row] * kLog2e;
    a.d_sinks[row] = -fast_exp2(fminf(lead, 0.0f)) * sum;
  }
}

// Turns products into weights, and the weights' gradients into the products'. The tile's rows are
// queries, or keys if ByKey.
template <bool ByKey, class T>
RL_DEVICE void differentiate(const Backward& a, const Source<T>& q, Rows keys, Sight sight,
                             Fragment& weights, Fragment& gradients) {
  const Scoring scoring(a.in);
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int r = (ByKey ? across() : down()) + kSide * i;
    const int64_t row = q.index(least(r, q.rows.count - 1), a.in.q_heads);
    const float log2_sum = a.log_sum[row] * kLog2e, delta = a.delta[row];
    const int32_t query = q.token(r);
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const int key = (ByKey ? down() : across()) + kSide * j;
      float& weight = ByKey ? weights[j][i] : weights[i][j];
      float& gradient = ByKey ? gradients[j][i] : gradients[i][j];
      const bool seen = r < q.rows.count && key < keys.count && sight.sees(query, keys.first + key);
      const float y = scoring.capped(weight);
      const float slope = scoring.squash ? a.in.scale * fmaf(-y, y, 1.0f) : a.in.scale;
      weight = seen ? fast_exp2(y * scoring.gain2 - log2_sum) : 0.0f;
      gradient = seen ? weight * (gradient - delta) * slope : 0.0f;
    }
  }
}

template <class T, int Chunks>
__global__ void __launch_bounds__(kTileThreads, 1) query_gradients(const Tiled<Backward> a) {
  const Source<T> q = a.template source<T>(a.in.q, a.tile(), true);
  const int d = a.first_element(Chunks);
  Fragment d_q[Chunks] = {};
  walk_path(a.in, a.tree, q, [&](Rows keys, Sight sight) {
    const Source<T> k = a.template source<T>(a.in.k, keys, false);
    Fragment weights, gradients;
    dots(q, k, weights);
    dots(a.template source<T>(a.d_out, q.rows, true), a.template source<T>(a.in.v, keys, false),
         gradients);
    differentiate<false>(a, q, keys, sight, weights, gradients);
    mix(gradients, k, d, d_q);
  });
#pragma unroll
  for (int c = 0; c < Chunks; ++c) q.write(a.d_q, a.in.q_heads, d + c * kTile, d_q[c]);
}

template <class T, int Chunks>
__global__ void __launch_bounds__(kTileThreads, 1) key_gradients(const Tiled<Backward> a) {
  const Rows keys = a.tile();
  const Source<T> k = a.template source<T>(a.in.k, keys, false);
  const Source<T> v = a.template source<T>(a.in.v, keys, false);
  const int d = a.first_element(Chunks);
  const int64_t group = a.in.group();
  Fragment d_k[Chunks] = {}, d_v[Chunks] = {};
  for (int64_t at = a.viewers[keys.segment]; at < a.viewers[keys.segment + 1]; ++at) {
    const int32_t s = a.viewers[at];
    const Segment viewer = a.tree.segments[s];
    const Sight sight(a.in, a.tree, viewer, a.tree.segments[keys.segment]);
    const int64_t level = keys.first - sight.shift;  // the query that lies where the first key does
    const int64_t begin = sight.causal ? most(viewer.start, level) : viewer.start;
    const int64_t end = least(viewer.end, level + keys.count - 1 + sight.window) * group;
    for (int64_t first = begin * group; first < end; first += kTile) {
      const Rows queries{s, static_cast<int32_t>(least<int64_t>(kTile, end - first)), first};
      const Source<T> q = a.template source<T>(a.in.q, queries, true);
      const Source<T> d_out = a.template source<T>(a.d_out, queries, true);
      Fragment weights, gradients;
      dots(k, q, weights);
      dots(v, d_out, gradients);
      differentiate<true>(a, q, keys, sight, weights, gradients);
      if (d < v.dim) mix(weights, d_out, d, d_v);
      if (d < k.dim) mix(gradients, q, d, d_k);
    }
  }
#pragma unroll
  for (int c = 0; c < Chunks; ++c) {
    k.write(a.d_k, a.in.kv_heads, d + c * kTile, d_k[c]);
    v.write(a.d_v, a.in.kv_heads, d + c * kTile, d_v[c]);
  }
}

std::vector<int64_t> viewers_of(const Tree& tree) {
  std::vector<std::vector<int64_t>> lists(tree.count);
  for (int64_t viewer = 0; viewer < tree.count; ++viewer) {
    if (tree.segments[viewer].start == tree.segments[viewer].end) continue;
    for (int64_t s = viewer; s >= 0; s = tree.segments[s].parent) lists[s].push_back(viewer);
  }
  std::vector<int64_t> table(tree.count + 1, tree.count + 1);
  for (int64_t s = 0; s < tree.count; ++s) {
    table.insert(table.end(), lists[s].begin(), lists[s].end());
    table[s + 1] = table.size();
  }
  return table;
}

}  // namespace

void run(const AttentionBackward& given, const Context& context) {
  const int64_t rows = given.in.queries * given.in.q_heads;
  const std::vector<int64_t> viewers = viewers_of(given.tree);
  Backward a{given, workspace<float>(context, rows),
             upload(context, viewers.data(), viewers.size())};
  a.tree.segments = upload(context, a.tree.segments, a.tree.count);
  // The first keys are seen by the most queries, so they start first.
  std::vector<Rows> key_tiles = tiles_of(given.tree, 1);
  std::reverse(key_tiles.begin(), key_tiles.end());
  with_type(a.in.dtype, [&](auto type) {
    using T = decltype(type);
    launch(row_deltas<T>, {ceil_div(rows, kSide), kTileThreads}, context, a);
    launch_tiles(key_gradients<T, 1>, key_gradients<T, 2>, a, most(a.in.k.dim, a.in.v.dim),
                 key_tiles, context);
    launch_tiles(query_gradients<T, 1>, query_gradients<T, 2>, a, a.in.q.dim,
                 tiles_of(given.tree, a.in.group()), context);
  });
}

}  // namespace rl::gpu

// Attention's forward pass. A block takes a tile of queries along their path, with the softmax kept
// running, so no scores reach memory. Bound by the fp32 units and by shared memory's bandwidth.
#include "gpu/attention.cuh"

namespace rl::gpu {
namespace {

template <class T, int Chunks>
__global__ void __launch_bounds__(kTileThreads, 1)
    attention_forward(const Tiled<AttentionForward> a) {
  const Source<T> q = a.template source<T>(a.in.q, a.tile(), true);
  const Scoring scoring(a.in);
  const int d = a.first_element(Chunks);
  Fragment out[Chunks] = {};
  float peak[4] = {-FLT_MAX, -FLT_MAX, -FLT_MAX, -FLT_MAX}, total[4] = {};

  walk_path(a.in, a.tree, q, [&](Rows keys, Sight sight) {
    Fragment scores;
    dots(q, a.template source<T>(a.in.k, keys, false), scores);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int32_t query = q.token(down() + kSide * i);
#pragma unroll
      for (int j = 0, key = across(); j < 4; ++j, key += kSide) {
        const bool seen = key < keys.count && sight.sees(query, keys.first + key);
        scores[i][j] = seen ? scoring.capped(scores[i][j]) * scoring.gain2 : -kInf;
      }
      weigh(i, scores, peak, total, out);
    }
    mix(scores, a.template source<T>(a.in.v, keys, false), d, out);
  });

#pragma unroll
  for (int i = 0, r = down(); i < 4; ++i, r += kSide) {
    float sum = warp_reduce<kSide>(total[i], Add{}), factor = 1;
    if (a.in.sinks.data) {
      const float sink = sink_of(a.in.sinks, q.head(r)), top = fmaxf(peak[i], sink);
      factor = fast_exp2(peak[i] - top);
      peak[i] = top, sum = fmaf(sum, factor, fast_exp2(sink - top));
    }
#pragma unroll
    for (int e = 0; e < 4 * Chunks; ++e) out[e / 4][i][e % 4] *= factor / sum;
    if (d == 0 && across() == 0 && r < q.rows.count) {
      a.log_sum[q.index(r, a.in.q_heads)] = fmaf(peak[i], kLn2, logf(sum));
    }
  }
  const Source<T> result = a.template source<T>(a.in.v, q.rows, true);  // Only its shape is used.
#pragma unroll
  for (int c = 0; c < Chunks; ++c) result.write(a.out, a.in.q_heads, d + c * kTile, out[c]);
}

}  // namespace

void run(const AttentionForward& given, const Context& context) {
  AttentionForward a = given;
  a.tree.segments = upload(context, a.tree.segments, a.tree.count);
  with_type(a.in.dtype, [&](auto type) {
    using T = decltype(type);
    launch_tiles(attention_forward<T, 1>, attention_forward<T, 2>, a, a.in.v.dim,
                 tiles_of(given.tree, a.in.group()), context);
  });
}

}  // namespace rl::gpu

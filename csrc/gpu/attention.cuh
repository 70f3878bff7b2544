// What attention's forward and backward kernels share: 64 x 64 tiles on the plain arithmetic units,
// in fp32 throughout. A thread holds 4 x 4 of a tile, and the head dimension goes by in chunks.
//
// A tile's queries are (token, query head) pairs of one key head, so a group shares its keys.
#pragma once

#include <vector>

#include "gpu/block.cuh"

namespace rl::gpu {

constexpr int kTile = 64, kSide = 16, kTileThreads = kSide * kSide;

// Rows are 17 x 16 bytes apart, so that 16 consecutive ones spread over all the banks.
using SharedTile = float[kTile][kTile + 4];

struct Staging {
  SharedTile a, b;
};

using Fragment = float[4][4];

// A thread's rows of a tile are down() + 16 i. Its columns are across() + 16 j where they count
// rows of the other operand, and 4 across() + j where they run along the head dimension.
RL_DEVICE int down() { return threadIdx.x / kSide; }
RL_DEVICE int across() { return threadIdx.x % kSide; }

// Up to a tile of rows: pairs or keys [first, first + count), all in one segment.
struct Rows {
  int32_t segment, count;
  int64_t first;
};

// Tiles of every segment, last first since those see the most; `each` rows to a token.
inline std::vector<Rows> tiles_of(const Tree& tree, int64_t each) {
  std::vector<Rows> tiles;
  for (int32_t s = tree.count - 1; s >= 0; --s) {
    const int64_t begin = tree.segments[s].start * each, end = tree.segments[s].end * each;
    for (int64_t first = begin + ceil_div(end - begin, kTile) * kTile - kTile; first >= begin;
         first -= kTile) {
      tiles.push_back({s, static_cast<int32_t>(least<int64_t>(kTile, end - first)), first});
    }
  }
  return tiles;
}

// Rows of q, k, v or a gradient for one key head, with `group` rows to a token.
template <class T>
struct Source {
  Heads x;
  Rows rows;
  int32_t kv_head, group, dim;

  RL_DEVICE int64_t token(int r) const {
    return group == 1 ? rows.first + r : static_cast<uint32_t>(rows.first + r) / group;
  }
  RL_DEVICE int64_t head(int r) const { return (kv_head - token(r)) * group + rows.first + r; }

  // Elements [d, d + 64) of each row, and 0 beyond either end.
  RL_DEVICE void stage(int d, SharedTile& to) const {
    d += 4 * across();
#pragma unroll
    for (int r = down(), i = 0; i < 4; ++i, r += kSide) {
      Pack<T, 4> p = {};
      if (r < rows.count && d < dim) {
        p = load<4>(static_cast<const T*>(x.data) + x.offset(token(r), head(r)) + d, 1, dim - d);
      }
      reinterpret_cast<float4*>(to[r])[across()] = {widen(p.values[0]), widen(p.values[1]),
                                                    widen(p.values[2]), widen(p.values[3])};
    }
  }

  // Row r's number in a contiguous array with `heads` heads.
  RL_DEVICE int64_t index(int r, int64_t heads) const { return token(r) * heads + head(r); }

  RL_DEVICE void write(void* to, int64_t heads, int d, const Fragment& values) const {
    d += 4 * across();
#pragma unroll
    for (int r = down(), i = 0; i < 4; ++i, r += kSide) {
      if (r >= rows.count || d >= dim) continue;
      store(static_cast<T*>(to) + index(r, heads) * dim + d, 1, dim - d, values[i]);
    }
  }
};

RL_DEVICE float4 quad(const SharedTile& x, int row, int column) {
  return *reinterpret_cast<const float4*>(&x[row][column]);
}

// out[i][j] = row i of a . row j of b
template <class T>
RL_DEVICE void dots(const Source<T>& a, const Source<T>& b, Fragment& out) {
  Staging& memory = shared<Staging>();
#pragma unroll
  for (int i = 0; i < 16; ++i) out[i / 4][i % 4] = 0;
  for (int d = 0; d < a.dim; d += kTile) {
    __syncthreads();
    a.stage(d, memory.a), b.stage(d, memory.b);
    __syncthreads();
#pragma unroll 2
    for (int e = 0; e < least(kTile, a.dim - d); e += 4) {
      float4 y[4];
#pragma unroll
      for (int j = 0; j < 4; ++j) y[j] = quad(memory.b, across() + kSide * j, e);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float4 x = quad(memory.a, down() + kSide * i, e);
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          out[i][j] =
              fmaf(x.w, y[j].w, fmaf(x.z, y[j].z, fmaf(x.y, y[j].y, fmaf(x.x, y[j].x, out[i][j]))));
        }
      }
    }
  }
}

// out[c][i] += sum over j of weights[i][j] * row j of b, for the chunks from element d.
template <int Chunks, class T>
RL_DEVICE void mix(const Fragment& weights, const Source<T>& b, int d, Fragment (&out)[Chunks]) {
  Staging& memory = shared<Staging>();
#pragma unroll
  for (int c = 0; c < Chunks; ++c) {
    __syncthreads();
#pragma unroll
    for (int i = 0; c == 0 && i < 16; ++i) {
      memory.a[down() + kSide * (i / 4)][across() + kSide * (i % 4)] = weights[i / 4][i % 4];
    }
    b.stage(d + c * kTile, memory.b);
    __syncthreads();
#pragma unroll 2
    for (int j = 0; j < b.rows.count; j += 4) {
      float4 y[4];
#pragma unroll
      for (int r = 0; r < 4; ++r) y[r] = quad(memory.b, j + r, 4 * across());
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float4 w = quad(memory.a, down() + kSide * i, j);
        float (&o)[4] = out[c][i];
        o[0] = fmaf(w.w, y[3].x, fmaf(w.z, y[2].x, fmaf(w.y, y[1].x, fmaf(w.x, y[0].x, o[0]))));
        o[1] = fmaf(w.w, y[3].y, fmaf(w.z, y[2].y, fmaf(w.y, y[1].y, fmaf(w.x, y[0].y, o[1]))));
        o[2] = fmaf(w.w, y[3].z, fmaf(w.z, y[2].z, fmaf(w.y, y[1].z, fmaf(w.x, y[0].z, o[2]))));
        o[3] = fmaf(w.w, y[3].w, fmaf(w.z, y[2].w, fmaf(w.y, y[1].w, fmaf(w.x, y[0].w, o[3]))));
      }
    }
  }
}

// Turns row i of the scores into weights under its running peak, and brings its sums to that peak.
template <int Chunks>
RL_DEVICE void weigh(int i, Fragment& scores, float (&peak)[4], float (&total)[4],
                     Fragment (&out)[Chunks]) {
  float top = peak[i];
#pragma unroll
  for (int j = 0; j < 4; ++j) top = fmaxf(top, scores[i][j]);
  top = warp_reduce<kSide>(top, Max{});
  const float factor = fast_exp2(peak[i] - top);
  peak[i] = top, total[i] *= factor;
#pragma unroll
  for (int j = 0; j < 4; ++j) total[i] += scores[i][j] = fast_exp2(scores[i][j] - top);
#pragma unroll
  for (int e = 0; e < 4 * Chunks; ++e) out[e / 4][i][e % 4] *= factor;
}

// Which keys of one segment the queries of another, or the same, can see.
struct Sight {
  int32_t shift;  // query token + shift - key token = how many places back the key lies
  int32_t window;
  bool causal;

  RL_DEVICE Sight(const Attention& in, const Tree& tree, const Segment& queries,
                  const Segment& keys)
      : shift((queries.position - queries.start) - (keys.position - keys.start)),
        window(in.window ? in.window : INT32_MAX),
        causal(tree.causal) {}

  RL_DEVICE bool sees(int32_t query, int32_t key) const {
    const int32_t age = query + shift - key;
    return age < window && (age >= 0 || !causal);
  }
};

// Calls visit(keys, sight) for each tile of keys that some of these queries can see.
template <class T, class Visit>
RL_DEVICE void walk_path(const Attention& in, const Tree& tree, const Source<T>& q,
                         const Visit& visit) {
  const Segment own = tree.segments[q.rows.segment];
  for (int32_t s = q.rows.segment; s >= 0; s = tree.segments[s].parent) {
    const Segment keys = tree.segments[s];
    const Sight sight(in, tree, own, keys);
    const int64_t oldest = q.token(0) + sight.shift - sight.window + 1;
    const int64_t end =
        sight.causal ? least(keys.end, q.token(q.rows.count - 1) + sight.shift + 1) : keys.end;
    for (int64_t first = most(keys.start, oldest); first < end; first += kTile) {
      visit(Rows{s, static_cast<int32_t>(least<int64_t>(kTile, end - first)), first}, sight);
    }
    if (oldest >= keys.start) return;
  }
}

// Turns a product of a query and a key into a score, in base 2.
struct Scoring {
  float gain2, squash;

  RL_DEVICE explicit Scoring(const Attention& in)
      : gain2((in.softcap && in.scale ? in.softcap : in.scale) * kLog2e),
        squash(in.softcap ? in.scale / in.softcap : 0) {}

  RL_DEVICE float capped(float product) const { return squash ? tanhf(product * squash) : product; }
};

// The sink of a query head, in base 2.
RL_DEVICE float sink_of(const Sinks& sinks, int64_t head) {
  const float logit = sinks.dtype == DType::kFloat32 ? static_cast<const float*>(sinks.data)[head]
                      : sinks.dtype == DType::kBFloat16
                          ? widen(static_cast<const BFloat16*>(sinks.data)[head])
                          : widen(static_cast<const Float16*>(sinks.data)[head]);
  return (logit > Sinks::kMax ? Sinks::kMax : logit) * kLog2e;
}

// A launch over tiles. A block takes one tile, one key head and one slice of the head dimension,
// so that wide heads need no more registers than narrow ones.
template <class Args>
struct Tiled : Args {
  const Rows* tiles;
  uint32_t slices;

  template <class T>
  RL_DEVICE Source<T> source(const Heads& x, Rows rows, bool queries) const {
    const uint32_t heads = this->in.kv_heads;
    return {x, rows, static_cast<int32_t>(blockIdx.x / slices % heads),
            queries ? static_cast<int32_t>(static_cast<uint32_t>(this->in.q_heads) / heads) : 1,
            static_cast<int32_t>(x.dim)};
  }

  RL_DEVICE Rows tile() const {
    return tiles[blockIdx.x / slices / static_cast<uint32_t>(this->in.kv_heads)];
  }
  RL_DEVICE int first_element(int chunks) const { return blockIdx.x % slices * chunks * kTile; }
};

// Runs `narrow`, built for one chunk a slice, or `wide`, built for two, for results of `dim`.
template <class Args>
void launch_tiles(void (*narrow)(Tiled<Args>), void (*wide)(Tiled<Args>), const Args& args,
                  int64_t dim, const std::vector<Rows>& tiles, const Context& context) {
  const Attention& in = args.in;
  if (in.queries * in.group() > INT32_MAX) throw std::length_error("rl_engine: too many queries");
  const uint32_t slices = ceil_div(dim, 2 * kTile);
  const int64_t count = tiles.size();
  launch(dim <= kTile ? narrow : wide,
         {count * in.kv_heads * slices, kTileThreads, sizeof(Staging)}, context,
         Tiled<Args>{args, upload(context, tiles.data(), count), slices});
}

}  // namespace rl::gpu

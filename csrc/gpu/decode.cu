// One new token's attention for each row. Reads a row's own keys and values once for up to eight
// query heads, and is bound by that read. Several blocks share out a row's keys, and a second
// kernel merges their results.
//
// Neighbouring rows with the same first span form a team, of as many rows as fill a tile with their
// query heads. The keys that all of its rows see in their equal leading spans are its common keys.
// The team's blocks divide those among them, and each reads its share once for all the rows. Every
// block works out its team from the spans, so the grid does not depend on their values.
#include "gpu/attention.cuh"

namespace rl::gpu {
namespace {

constexpr int kThreads = kTileThreads;  // and as many of a row's own keys at a time
constexpr int kHeads = 8;
constexpr int kMaxDim = 512;
constexpr int64_t kBlocksWanted = 512, kMaxSplits = 32, kMaxTeam = 16;

struct Launch : Decode {
  uint32_t batches, splits;  // of a group's heads, and of a row's own keys
  int32_t group, most_mates, most_shares;
  // For each query, head and place: the unnormalised output, then the peak and the total. The
  // splits come first, and then the shares of the common keys.
  float* parts;
  int32_t* counts;  // of the places that each query fills

  RL_DEVICE float* part(int64_t row, int place) const {
    return parts + (row * (splits + most_shares) + place) * (in.v.dim + 2);
  }
};

struct Team {
  int32_t first, size;  // its rows
  int32_t leading;      // spans that they have alike
  int32_t common;       // how many of the last keys of those they all see
};

// One whole warp calls this. A longer run of rows with one first span is cut every `most_mates`.
RL_DEVICE Team team_of(const Launch& a, int query) {
  const Span own = a.given(query, 0);
  const int rows = a.in.queries, spans = a.spans_per_query;
  int behind = INT32_MAX, stop = rows;  // how many rows of the run come before this one
  for (int low = query + kMaxTeam - kWarp; behind == INT32_MAX; low -= kWarp) {
    const int other = low + lane();
    const bool apart = other < 0 || other >= rows || !(a.given(other, 0) == own);
    behind = warp_reduce(apart && other < query ? query - other - 1 : INT32_MAX, Min{});
    stop = warp_reduce(apart && other > query ? least(other, stop) : stop, Min{});
  }
  const int first = query - behind % a.most_mates, size = least(stop - first, a.most_mates);
  if (size == 1) return {first, 1, 0, 0};

  const int mate = first + least(lane(), size - 1);
  int leading = 1;
  while (leading < spans && a.given(mate, leading) == a.given(first, leading)) ++leading;
  leading = warp_reduce(leading, Min{});
  int64_t room = a.room(), common = 0;
  for (int index = spans - 1; index >= 0; --index) {
    const int64_t seen = a.visible(mate, index, room).size();
    room -= seen, common += index < leading ? seen : 0;
  }
  return {first, size, leading, warp_reduce<kWarp, int>(least<int64_t>(common, INT32_MAX), Min{})};
}

// Calls visit(first, count) for one of `turns` shares of a query's keys, up to Step at a time. They
// are the team's common keys, or else all the others that the query sees.
template <int Step, bool Common, class Visit>
RL_DEVICE void walk(const Launch& a, int query, const Team& team, int turn, int turns,
                    const Visit& visit) {
  // The bindings refuse 2^31 keys, so a span's numbers fit 32 bits, which saves registers.
  int room = Common ? team.common : least<int64_t>(a.room(), INT32_MAX);
  int left_out = Common ? 0 : team.common;
  for (int index = (Common ? team.leading : a.spans_per_query) - 1; index >= 0; --index) {
    const Span span = a.visible(query, index, room);
    const int size = span.size(), cut = index < team.leading ? least(size, left_out) : 0;
    const int end = static_cast<int>(span.end) - cut;
    room -= size, left_out -= cut;
    int left = size - cut - turn * Step;
    for (; left > 0; left -= turns * Step) visit(end - left, least(Step, left));
    turn = -left / Step;  // The next span's steps go on from this one's.
  }
}

// One share of the common keys, for all the team's rows and query heads, in the tiles of
// attention.cuh. It gives Chunks tiles of the output, from element d on.
template <class T, int Chunks>
RL_DEVICE void attend_together(const Launch& a, const Team& team, int kv_head, int share,
                               int shares, int d) {
  const Attention& in = a.in;
  const int group = a.group, k_dim = in.k.dim, dim = in.v.dim;
  const Source<T> q{in.q, {0, team.size * group, team.first * group}, kv_head, group, k_dim};
  const Scoring scoring(in);
  Fragment out[Chunks] = {};
  float peak[4] = {-FLT_MAX, -FLT_MAX, -FLT_MAX, -FLT_MAX}, total[4] = {};
  walk<kTile, true>(a, team.first, team, share, shares, [&](int first, int count) {
    Fragment scores;
    dots(q, Source<T>{in.k, {0, count, first}, kv_head, 1, k_dim}, scores);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
#pragma unroll
      for (int j = 0, key = across(); j < 4; ++j, key += kSide) {
        scores[i][j] = key < count ? scoring.capped(scores[i][j]) * scoring.gain2 : -kInf;
      }
      weigh(i, scores, peak, total, out);
    }
    mix(scores, Source<T>{in.v, {0, count, first}, kv_head, 1, dim}, d, out);
  });
#pragma unroll
  for (int i = 0, r = down(); i < 4; ++i, r += kSide) {
    const float sum = warp_reduce<kSide>(total[i], Add{});
    if (r >= q.rows.count) continue;
    float* part = a.part(q.index(r, in.q_heads), a.splits + share);
#pragma unroll
    for (int e = 0; e < 4 * Chunks; ++e) {
      const int at = d + e / 4 * kTile + 4 * across() + e % 4;
      if (at < dim) part[at] = out[e / 4][i][e % 4];
    }
    if (d == 0 && across() == 0) part[dim] = peak[i], part[dim + 1] = sum;
  }
}

struct Memory {
  Pack<float, 4> q[kHeads][kMaxDim / 4];
  Pack<float, 4> weights[kThreads][kHeads / 4];
  float of_warp[kThreads / 32][kHeads];
  Pack<float, 4> sums[kThreads];
};

// Reduces each head's value over the block.
template <class Combine>
RL_DEVICE void reduce_heads(float (&values)[kHeads], Combine combine) {
  Memory& memory = shared<Memory>();
  __syncthreads();
#pragma unroll
  for (int h = 0; h < kHeads; ++h) {
    values[h] = warp_reduce(values[h], combine);
    if (lane() == 0) memory.of_warp[warp()][h] = values[h];
  }
  __syncthreads();
#pragma unroll
  for (int h = 0; h < kHeads; ++h) values[h] = memory.of_warp[0][h];
#pragma unroll
  for (int w = 1; w < kThreads / kWarp; ++w) {
#pragma unroll
    for (int h = 0; h < kHeads; ++h) values[h] = combine(values[h], memory.of_warp[w][h]);
  }
}

template <class T>
RL_DEVICE void score_key(const Attention& in, const T* key, float (&scores)[kHeads]) {
  constexpr int kN = kPack<T>;
  const Memory& memory = shared<Memory>();
#pragma unroll 4
  for (int d = 0; d < in.k.dim; d += kN) {
    const Pack<T, kN> k = load<kN>(key + d, 1, in.k.dim - d);
#pragma unroll
    for (int i = 0; i < kHeads * kN / 4; ++i) {
      const int h = i % kHeads, e = i / kHeads * 4;
      const Pack<float, 4> q = memory.q[h][(d + e) / 4];
#pragma unroll
      for (int j = 0; j < 4; ++j) scores[h] = fmaf(q.values[j], widen(k.values[e + j]), scores[h]);
    }
  }
}

// One split of a query's own keys, for one batch of the query heads of a key head.
template <class T>
RL_DEVICE void attend_alone(const Launch& a, const Team& team, int query, int kv_head, int batch,
                            int split) {
  Memory& memory = shared<Memory>();
  const Attention& in = a.in;
  const int k_dim = in.k.dim, dim = in.v.dim, head = kv_head * a.group + batch * kHeads;
  const int heads = least<int>(kHeads, a.group - batch * kHeads);
  const int padded = ceil_div(k_dim, 8) * 8;
  for (int i = threadIdx.x; i < kHeads * padded; i += kThreads) {
    const int h = i / padded, d = i % padded;
    const T* q = static_cast<const T*>(in.q.data);
    memory.q[h][d / 4].values[d % 4] =
        h < heads && d < k_dim ? widen(q[in.q.offset(query, head + h) + d]) : 0.0f;
  }
  __syncthreads();

  // For the values, a thread takes four elements of every `hands`-th key.
  const int quads = ceil_div(dim, 4), hands = kThreads / quads;
  const int hand = threadIdx.x / quads, d = threadIdx.x % quads * 4;
  const Scoring scoring(in);
  float out[kHeads][4] = {}, peak[kHeads], total[kHeads] = {};
#pragma unroll
  for (int h = 0; h < kHeads; ++h) peak[h] = -FLT_MAX;

  // The first splits have taken the common keys, so they come last here.
  const int turn = a.splits - 1 - split;
  walk<kThreads, false>(a, query, team, turn, a.splits, [&](int first, int count) {
    const bool mine = static_cast<int>(threadIdx.x) < count;
    float scores[kHeads] = {}, top[kHeads];
    if (mine)
      score_key(in, static_cast<const T*>(in.k.data) + in.k.offset(first + threadIdx.x, kv_head),
                scores);
#pragma unroll
    for (int h = 0; h < kHeads; ++h) {
      scores[h] = mine ? scoring.capped(scores[h]) * scoring.gain2 : -kInf;
      top[h] = fmaxf(scores[h], peak[h]);
    }
    reduce_heads(top, Max{});
#pragma unroll
    for (int h = 0; h < kHeads; ++h) {
      const float factor = fast_exp2(peak[h] - top[h]), weight = fast_exp2(scores[h] - top[h]);
      peak[h] = top[h], total[h] = fmaf(total[h], factor, weight);
      memory.weights[threadIdx.x][h / 4].values[h % 4] = weight;
#pragma unroll
      for (int e = 0; e < 4; ++e) out[h][e] *= factor;
    }
    __syncthreads();
#pragma unroll 8
    for (int key = hand; hand < hands && key < count; key += hands) {
      const Pack<T, 4> v = load<4>(
          static_cast<const T*>(in.v.data) + in.v.offset(first + key, kv_head) + d, 1, dim - d);
      const Pack<float, 4> weights[] = {memory.weights[key][0], memory.weights[key][1]};
#pragma unroll
      for (int i = 0; i < 4 * kHeads; ++i) {
        const int h = i / 4;
        out[h][i % 4] = fmaf(weights[h / 4].values[h % 4], widen(v.values[i % 4]), out[h][i % 4]);
      }
    }
  });

  reduce_heads(total, Add{});
#pragma unroll
  for (int h = 0; h < kHeads; ++h) {
    if (h >= heads) break;
    __syncthreads();
    memory.sums[threadIdx.x] = {{out[h][0], out[h][1], out[h][2], out[h][3]}};
    __syncthreads();
    float* part = a.part(query * in.q_heads + head + h, split);
    for (int e = threadIdx.x; e < dim; e += kThreads) {
      float sum = 0;
      for (int t = 0; t < hands; ++t) sum += memory.sums[t * quads + e / 4].values[e % 4];
      part[e] = sum;
    }
    if (threadIdx.x == 0) part[dim] = peak[h], part[dim + 1] = total[h];
  }
}

template <class T, int Chunks>
__global__ void __launch_bounds__(kThreads, 1) decode(const Launch a) {
  const uint32_t split = blockIdx.x % a.splits, task = blockIdx.x / a.splits;
  const uint32_t kv_heads = a.in.kv_heads, batch = task % a.batches;
  const int kv_head = task / a.batches % kv_heads, query = task / a.batches / kv_heads;
  if (warp() == 0) {
    const Team found = team_of(a, query);
    if (lane() == 0) shared<Team>() = found;
  }
  __syncthreads();
  const Team team = shared<Team>();

  // A head of more than two tiles takes two blocks to a share, one for each half of the output.
  const int halves = Chunks > 1 && a.in.v.dim > 2 * kTile ? 2 : 1;
  const int most_shares = least<int>(team.size * a.batches * a.splits / halves, a.most_shares);
  const int shares = least<int>(most_shares, ceil_div(team.common, kTile));
  const int rank = (split * a.batches + batch) * team.size + query - team.first;
  if (threadIdx.x + split + batch + kv_head == 0) a.counts[query] = a.splits + shares;
  if (rank < shares * halves) {
    attend_together<T, Chunks>(a, team, kv_head, rank / halves, shares, rank % halves * 2 * kTile);
  }
  __syncthreads();  // The shared memory changes its use.
  attend_alone<T>(a, team, query, kv_head, batch, split);
}

// A thread to each element of the output. A query that saw no key gets 0.
template <class T>
__global__ void __launch_bounds__(kThreads, 1) merge(const Launch a) {
  const int64_t i = int64_t{blockIdx.x} * kThreads + threadIdx.x, dim = a.in.v.dim;
  if (i >= a.in.queries * a.in.q_heads * dim) return;
  const float* parts = a.part(i / dim, 0);
  const int count = a.counts[i / dim / a.in.q_heads];
  float peak = -FLT_MAX, total = 0, sum = 0;
  for (int s = 0; s < count; ++s) peak = fmaxf(peak, parts[s * (dim + 2) + dim]);
  if (a.in.sinks.data) {
    const float sink = sink_of(a.in.sinks, i / dim % a.in.q_heads);
    peak = fmaxf(peak, sink), total = fast_exp2(sink - peak);
  }
  for (int s = 0; s < count; ++s, parts += dim + 2) {
    const float factor = fast_exp2(parts[dim] - peak);
    total = fmaf(factor, parts[dim + 1], total), sum = fmaf(factor, parts[i % dim], sum);
  }
  narrow(total != 0 ? sum / total : 0.0f, static_cast<T*>(a.out)[i]);
}

}  // namespace

void run(const Decode& given, const Context& context) {
  const Attention& in = given.in;
  if (in.queries == 0) return;
  if (most(in.k.dim, in.v.dim) > kMaxDim) {
    throw std::length_error("rl_engine: decoding takes heads of at most 512");
  }
  if (in.queries * in.group() > INT32_MAX - kMaxTeam) {
    throw std::length_error("rl_engine: too many queries");
  }
  const uint32_t batches = ceil_div(in.group(), kHeads);
  const int64_t tasks = in.queries * in.kv_heads * batches, rows = in.queries * in.q_heads;
  // Each split or share leaves a partial result, so there are no more than can be kept busy.
  const auto wanted = [&](int64_t others, int step) {
    const int64_t steps = least(in.keys, given.room()) / step + 1;
    return static_cast<int32_t>(least(ceil_div(kBlocksWanted, others), least(kMaxSplits, steps)));
  };
  const int64_t fit = in.v.dim > 4 * kTile ? 1 : most<int64_t>(kTile / in.group(), 1);
  const int32_t mates = least(fit, least(kMaxTeam, in.queries));
  const uint32_t splits = wanted(tasks, kThreads);
  const int32_t shares = least<int64_t>(wanted(ceil_div(in.queries, mates) * in.kv_heads, kTile),
                                        mates > 1 ? mates * batches * splits : 0);
  float* parts = workspace<float>(context, rows * (splits + shares) * (in.v.dim + 2));
  const Launch a{given, batches, splits, static_cast<int32_t>(in.group()),
                 mates, shares,  parts,  workspace<int32_t>(context, in.queries)};
  with_type(in.dtype, [&](auto type) {
    using T = decltype(type);
    launch(in.v.dim <= kTile ? decode<T, 1> : decode<T, 2>,
           {tasks * splits, kThreads, most(sizeof(Memory), sizeof(Staging))}, context, a);
    launch(merge<T>, {ceil_div(rows * in.v.dim, kThreads), kThreads}, context, a);
  });
}

}  // namespace rl::gpu

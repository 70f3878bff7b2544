// One new token's attention for each row. Reads a row's keys and values once for up to eight query
// heads, and is bound by that read; a prompt that rows share comes from L2. With few rows, several
// blocks share out a row's keys and a second kernel merges them.
#include "gpu/attention.cuh"

namespace rl::gpu {
namespace {

constexpr int kThreads = 128;  // and as many keys at a time
constexpr int kHeads = 8;
constexpr int kMaxDim = 512;  // four elements to each thread
constexpr int64_t kBlocksWanted = 1024, kMaxSplits = 32;

struct Launch : Decode {
  uint32_t batches, splits;  // of a group's heads, and of a row's keys
  // For each query, head and split: the unnormalised output, then the peak and the total.
  float* parts;
};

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
  for (int h = 0; h < kHeads; ++h) {
    values[h] = memory.of_warp[0][h];
    for (int w = 1; w < kThreads / kWarp; ++w) values[h] = combine(values[h], memory.of_warp[w][h]);
  }
}

template <class T>
RL_DEVICE void score_key(const Attention& in, const T* key, float (&scores)[kHeads]) {
  constexpr int kN = kPack<T>;
  const Memory& memory = shared<Memory>();
#pragma unroll 2
  for (int d = 0; d < in.dim; d += kN) {
    const Pack<T, kN> k = load<kN>(key + d, 1, in.dim - d);
#pragma unroll
    for (int i = 0; i < kHeads * kN / 4; ++i) {
      const int h = i % kHeads, e = i / kHeads * 4;
      const Pack<float, 4> q = memory.q[h][(d + e) / 4];
#pragma unroll
      for (int j = 0; j < 4; ++j) scores[h] = fmaf(q.values[j], widen(k.values[e + j]), scores[h]);
    }
  }
}

template <class T>
__global__ void __launch_bounds__(kThreads, 1) decode(const Launch a) {
  Memory& memory = shared<Memory>();
  const Attention& in = a.in;
  const uint32_t split = blockIdx.x % a.splits, task = blockIdx.x / a.splits;
  const int batch = task % a.batches, kv_head = task / a.batches % in.kv_heads, dim = in.dim;
  const int64_t query = task / a.batches / in.kv_heads,
                head = kv_head * in.group() + batch * kHeads;
  const int heads = least<int>(kHeads, in.group() - batch * kHeads);
  const int padded = ceil_div(dim, 8) * 8;
  for (int i = threadIdx.x; i < kHeads * padded; i += kThreads) {
    const int h = i / padded, d = i % padded;
    const T* q = static_cast<const T*>(in.q.data);
    memory.q[h][d / 4].values[d % 4] =
        h < heads && d < dim ? widen(q[in.q.offset(query, head + h) + d]) : 0.0f;
  }
  __syncthreads();

  // For the values, a thread takes four elements of every `teams`-th key.
  const int quads = ceil_div(dim, 4), teams = kThreads / quads;
  const int team = threadIdx.x / quads, d = threadIdx.x % quads * 4;
  const Scoring scoring(in);
  float out[kHeads][4] = {}, peak[kHeads], total[kHeads] = {};
#pragma unroll
  for (int h = 0; h < kHeads; ++h) peak[h] = -FLT_MAX;

  for (int64_t index = 0, turn = 0; index < a.spans_per_query; ++index) {
    const Span span = a.visible(query, index);
    for (int64_t first = span.start; first < span.end; first += kThreads) {
      if (static_cast<uint32_t>(turn++) % a.splits != split) continue;
      const int count = least<int64_t>(kThreads, span.end - first);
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
#pragma unroll 4
      for (int key = team; team < teams && key < count; key += teams) {
        const Pack<T, 4> v = load<4>(
            static_cast<const T*>(in.v.data) + in.v.offset(first + key, kv_head) + d, 1, dim - d);
        const Pack<float, 4> weights[] = {memory.weights[key][0], memory.weights[key][1]};
#pragma unroll
        for (int i = 0; i < 4 * kHeads; ++i) {
          const int h = i / 4;
          out[h][i % 4] = fmaf(weights[h / 4].values[h % 4], widen(v.values[i % 4]), out[h][i % 4]);
        }
      }
    }
  }

  reduce_heads(total, Add{});
#pragma unroll
  for (int h = 0; h < kHeads; ++h) {
    if (h >= heads) break;
    __syncthreads();
    memory.sums[threadIdx.x] = {{out[h][0], out[h][1], out[h][2], out[h][3]}};
    __syncthreads();
    float* part = a.parts + ((query * in.q_heads + head + h) * a.splits + split) * (dim + 2);
    for (int e = threadIdx.x; e < dim; e += kThreads) {
      float sum = 0;
      for (int t = 0; t < teams; ++t) sum += memory.sums[t * quads + e / 4].values[e % 4];
      part[e] = sum;
    }
    if (threadIdx.x == 0) part[dim] = peak[h], part[dim + 1] = total[h];
  }
}

// A thread to each element of the output. A query that saw no key gets 0.
template <class T>
__global__ void __launch_bounds__(kThreads, 1) merge(const Launch a) {
  const int64_t i = int64_t{blockIdx.x} * kThreads + threadIdx.x, dim = a.in.dim;
  if (i >= a.in.queries * a.in.q_heads * dim) return;
  const float* parts = a.parts + i / dim * a.splits * (dim + 2);
  float peak = -FLT_MAX, total = 0, sum = 0;
  for (uint32_t s = 0; s < a.splits; ++s) peak = fmaxf(peak, parts[s * (dim + 2) + dim]);
  for (uint32_t s = 0; s < a.splits; ++s, parts += dim + 2) {
    const float factor = fast_exp2(parts[dim] - peak);
    total = fmaf(factor, parts[dim + 1], total), sum = fmaf(factor, parts[i % dim], sum);
  }
  narrow(total != 0 ? sum / total : 0.0f, static_cast<T*>(a.out)[i]);
}

}  // namespace

void run(const Decode& given, const Context& context) {
  const Attention& in = given.in;
  if (in.queries == 0) return;
  if (in.dim > kMaxDim) throw std::length_error("rl_engine: decoding takes heads of at most 512");
  const uint32_t batches = ceil_div(in.group(), kHeads);
  const int64_t tasks = in.queries * in.kv_heads * batches, rows = in.queries * in.q_heads;
  const uint32_t splits =
      least(ceil_div(kBlocksWanted, tasks), least(kMaxSplits, in.keys / kThreads + 1));
  const Launch a{given, batches, splits, workspace<float>(context, rows * splits * (in.dim + 2))};
  with_type(in.dtype, [&](auto type) {
    using T = decltype(type);
    launch(decode<T>, {tasks * splits, kThreads, sizeof(Memory)}, context, a);
    launch(merge<T>, {ceil_div(rows * in.dim, kThreads), kThreads}, context, a);
  });
}

}  // namespace rl::gpu

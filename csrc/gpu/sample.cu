// A block to a row. The row comes from memory once and from L2 after that, and those passes bound
// the time. Top-k and top-p are cut-offs on the logit, found by narrowing an interval: no sort.
#include "gpu/softmax.cuh"

namespace rl::gpu {
namespace {

constexpr int kThreads = 1024;
constexpr int kStash = 11;

struct Memory {
  Slots slots;
  float stash[kStash * kThreads];
};

template <class T>
struct Sampler {
  static constexpr int kN = kPack<T>;
  static constexpr int kBatch = 8 / kN;  // what 1024 threads have registers for
  using Batch = const float (&)[kBatch][kN];

  LogitRow<T> row;
  float peak, gain2;

  RL_DEVICE float weight(float y) const { return fast_exp2((y - peak) * gain2); }

  RL_DEVICE float logit_of(float log2_weight) const {
    return clamp(peak + log2_weight / gain2, -FLT_MAX, peak);
  }

  template <class Body>
  RL_DEVICE void for_each(const Body& body) const {
    row.template sweep<kBatch>([&](int64_t, Batch y) {
#pragma unroll
      for (int i = 0; i < kBatch * kN; ++i) body(y[i / kN][i % kN]);
    });
  }

  RL_DEVICE float mass_from(float low) const {
    float mass = 0;
    for_each([&](float y) { mass += y >= low ? weight(y) : 0.0f; });
    return block_reduce(mass, Add{});
  }

  // The highest logit from `low` up such that the tokens at or above it reach `wanted`, in mass or
  // in number. Bounds snap to real logits, so ties and outliers cost one pass each. Once every
  // thread's remaining candidates fit its stash, passes read that instead of the row.
  template <bool ByMass>
  RL_DEVICE float cutoff(float low, float wanted) const {
    float* stash = shared<Memory>().stash + threadIdx.x;
    int count = 0;
    float settled = 0;  // this thread's tokens above those stashed
    for (float high = peak, stashed = kInf; low < high;) {
      const float middle = low / 2 + high / 2, pivot = middle > low ? fminf(middle, high) : high;
      float measure = 0, above = kInf, below = -kInf;  // the last two: the pivot's neighbours
      const auto visit = [&](float y, float w) {
        if (y >= pivot) measure += w, above = fminf(above, y);
        if (y < pivot) below = fmaxf(below, y);
      };
      if (stashed <= kStash) {
        for (int i = 0; i < count; ++i)
          visit(stash[i * kThreads], ByMass ? weight(stash[i * kThreads]) : 1);
      } else {
        count = 0, settled = 0;
        for_each([&](float y) {
          const float w = ByMass ? weight(y) : 1;
          const bool over = y > high, candidate = !over && y >= low;
          settled += over ? w : 0.0f;
          visit(over ? -kInf : y, w);
          if (candidate && count < kStash) stash[count * kThreads] = y;
          count += candidate;
        });
        stashed = block_reduce(static_cast<float>(count), Max{});
      }
      if (block_reduce(settled + measure, Add{}) >= wanted) {
        low = fminf(block_reduce(above, Min{}), high);
      } else {
        high = block_reduce(below, Max{});
      }
    }
    return low;
  }

  // Inverts the CDF of the kept tokens. Each warp sums a part of the range, and the part that holds
  // the draw is split again. A draw that rounding leaves past the end takes the last kept token.
  RL_DEVICE int64_t draw(float least_logit, float least_weight, double uniform) const {
    const auto kept = [&](float y) {
      const float w = weight(y);
      return y >= least_logit && w >= least_weight ? w : 0.0f;
    };
    double rest = 0;
    const auto find = [&](int count, const auto& mass) {
      int last = 0;
      for (int i = 0; i < count; ++i) {
        const double w = mass(i);
        if (w > rest) return i;
        if (w > 0) last = i, rest -= w;
      }
      rest = kInf;
      return last;
    };

    double* sums = shared<Slots>().of_warp;
    int64_t begin = 0, end = row.vocab;
    for (bool whole = true; whole || end - begin > kN; whole = false) {
      const int64_t part = ceil_div(end - begin, kN * warps()) * kN, from = begin + warp() * part;
      double sum = 0;
      row.template sweep<kBatch>(from + lane() * kN, kWarp * kN, least(from + part, end),
                                 [&](int64_t, Batch y) {
                                   float batch = 0;
#pragma unroll
                                   for (int i = 0; i < kBatch * kN; ++i)
                                     batch += kept(y[i / kN][i % kN]);
                                   sum += batch;
                                 });
      sum = warp_reduce(sum, Add{});
      __syncthreads();
      if (lane() == 0) sums[warp()] = sum;
      __syncthreads();
      for (int w = 0; whole && w < warps(); ++w) rest += uniform * sums[w];
      begin += part * find(warps(), [&](int w) { return sums[w]; });
      end = least(begin + part, end);
    }
    return begin + find(end - begin, [&](int i) { return kept(row.at(begin + i)); });
  }

  RL_DEVICE int64_t first_peak() const {
    long long first = row.vocab - 1;
    row.template sweep<kBatch>([&](int64_t column, Batch y) {
#pragma unroll
      for (int i = 0; i < kBatch * kN; ++i) {
        const long long at = column + i / kN * blockDim.x * kN + i % kN;
        if (y[i / kN][i % kN] == peak) first = least(first, at);
      }
    });
    return block_reduce(first, Min{});
  }
};

template <class T>
__global__ void __launch_bounds__(kThreads) sample(const Sample a) {
  const int64_t r = blockIdx.x;
  const LogitRow<T> row(a.logits, r, 0.0f);
  const Softmax softmax = reduce<2>(row, a.gain);
  const Sampler<T> sampler{row, softmax.peak, a.gain * kLog2e};
  int64_t token = 0;
  if (softmax.total > 0 && a.greedy) {
    token = sampler.first_peak();
  } else if (softmax.total > 0) {
    float cut = sampler.logit_of(-127.0f);
    if (a.top_k) cut = sampler.template cutoff<false>(cut, a.top_k);
    if (a.top_p < 1) {
      const float mass = a.top_k ? sampler.mass_from(cut) : softmax.total;
      // Tokens lighter than this hold less than 1 - top_p of the mass even all together.
      const float light = log2f(static_cast<float>(1 - a.top_p) * mass / row.vocab) - 1;
      cut = sampler.template cutoff<true>(fmaxf(cut, sampler.logit_of(light)), a.top_p * mass);
    }
    token = sampler.draw(cut, a.min_p, a.uniforms[r]);
  }
  if (threadIdx.x == 0) a.tokens[r] = token, a.logprobs[r] = softmax.logprob(row.at(token), a.gain);
}

}  // namespace

void run(const Sample& a, const Context& context) {
  // `draw` needs two warps to split a range between.
  const int threads = most(threads_for(a.logits.vocab, 32, kThreads), 128);
  with_type(a.logits.dtype, [&](auto type) {
    launch(sample<decltype(type)>, {a.logits.rows, threads, sizeof(Memory)}, context, a);
  });
}

}  // namespace rl::gpu

// Reads each row from memory once; its other passes run from the cache, and bound the time.
// Top-k and top-p are cut-offs on the logit, found by bisection over a shrinking set: no sort.
#include <array>

#include "cpu/softmax.h"
#include "cpu/threads.h"

namespace rl::RL_ISA {
namespace {

// Logits and their weights, padded to whole vectors with -inf and 0.
struct Tokens {
  float *y, *w;
  int64_t n;
};

struct Split {
  double mass = 0;  // of the tokens at or above the pivot
  int64_t count = 0;
  float above, below;  // the logits nearest to the pivot on each side
};

Split split(const Tokens& tokens, float pivot) {
  Split result;
  Vec above = splat(kInf), below = splat(-kInf);
  for (int64_t begin = 0; begin < tokens.n; begin += kBlock) {
    Vec mass = {};
    Ints count = {};
    for (int64_t i = begin, end = std::min(begin + kBlock, tokens.n); i < end; i += kLanes) {
      const Vec y = load(tokens.y + i);
      const Ints upper = y >= pivot;
      mass += keep(upper, load(tokens.w + i));
      count -= upper;
      // Setting every bit makes a NaN, which these pass over.
      above = min((Vec)((Ints)y | ~upper), above);
      below = max((Vec)((Ints)y | upper), below);
    }
    result.mass += sum_lanes(mass);
    result.count += sum_lanes(__builtin_convertvector(count, Vec));
  }
  result.above = min_lanes(above);
  result.below = max_lanes(below);
  return result;
}

#if defined(RL_AVX2)
// For each set of lanes, their numbers in order, one a byte.
constexpr auto kSetLanes = [] {
  std::array<uint64_t, 256> table = {};
  for (int set = 0; set < 256; ++set) {
    for (int lane = 7; lane >= 0; --lane) {
      if (set >> lane & 1) table[set] = table[set] << 8 | lane;
    }
  }
  return table;
}();
#endif

// The lanes in `set`, moved to the front.
RL_INLINE Vec compress(Vec v, uint32_t set) {
#if defined(RL_AVX512)
  return _mm512_maskz_compress_ps(set, v);
#elif defined(RL_AVX2)
  return _mm256_permutevar8x32_ps(v, _mm256_cvtepu8_epi32(_mm_cvtsi64_si128(kSetLanes[set])));
#else
  float lanes[kLanes] = {};
  for (int i = 0, n = 0; i < kLanes; n += set >> i++ & 1) lanes[n] = v[i];
  return load(lanes);
#endif
}

// Moves the tokens with logits in [low, high] to `to`, which may be where they are.
Tokens compact(const Tokens& from, float low, float high, Tokens to) {
  to.n = 0;
  for (int64_t i = 0; i < from.n; i += kLanes) {
    const Vec y = load(from.y + i), w = load(from.w + i);
    const uint32_t set = to_bits((y >= low) & (y <= high));
    store(to.y + to.n, compress(y, set)), store(to.w + to.n, compress(w, set));
    to.n += __builtin_popcount(set);
  }
  for (; to.n % kLanes; ++to.n) to.y[to.n] = -kInf, to.w[to.n] = 0;
  return to;
}

// The highest logit in [low, high] such that the tokens at or above it reach `wanted`, in mass or
// in number. Bounds snap to real logits, so ties and outliers cost one pass each.
float cutoff(Tokens tokens, const Tokens& spare, float low, float high, bool by_mass,
             double wanted) {
  int64_t from_low = tokens.n, over_high = 0;  // how many tokens lie >= low and > high
  double measure_over_high = 0;
  while (low < high) {
    const float middle = low / 2 + high / 2;
    const Split s = split(tokens, middle > low ? std::min(middle, high) : high);
    const double measure = by_mass ? s.mass : s.count;
    if (measure >= wanted) {
      low = s.above, from_low = s.count;
    } else {
      high = s.below, over_high = s.count, measure_over_high = measure;
    }
    if ((from_low - over_high) * 3 <= tokens.n && tokens.n > 16 * kLanes) {
      tokens = compact(tokens, low, high, spare);
      wanted -= measure_over_high;
      from_low = tokens.n, over_high = 0, measure_over_high = 0;
    }
  }
  return low;
}

// Inverts the CDF of the kept tokens: first over block sums, then within one block.
int64_t draw(const Tokens& tokens, float least_logit, float least_weight, double uniform,
             float* sums) {
  constexpr int64_t kSpan = 256;
  const int64_t spans = ceil_div(tokens.n, kSpan);
  double total = 0;
  for (int64_t s = 0; s < spans; ++s) {
    Vec sum = {};
    for (int64_t i = s * kSpan, end = std::min(i + kSpan, tokens.n); i < end; i += kLanes) {
      const Vec w = load(tokens.w + i);
      sum += keep((load(tokens.y + i) >= least_logit) & (w >= least_weight), w);
    }
    total += sums[s] = sum_lanes(sum);
  }

  // Rounding can leave the draw past the end; it then belongs to the last kept token.
  const auto walk = [](double& rest, int64_t begin, int64_t end, const auto& weight) {
    int64_t last = begin;
    for (int64_t i = begin; i < end; ++i) {
      const double w = weight(i);
      if (w > rest) return i;
      if (w > 0) last = i, rest -= w;
    }
    rest = kInf;
    return last;
  };
  double rest = uniform * total;
  const int64_t begin = kSpan * walk(rest, 0, spans, [&](int64_t s) { return sums[s]; });
  return walk(rest, begin, std::min(begin + kSpan, tokens.n), [&](int64_t i) {
    return tokens.y[i] >= least_logit && tokens.w[i] >= least_weight ? tokens.w[i] : 0.0f;
  });
}

int64_t first_peak(const LogitRow& row, int64_t vocab, float peak) {
  alignas(64) float buffer[kBlock];
  for (int64_t begin = 0; begin < vocab; begin += kBlock) {
    const int64_t n = std::min(kBlock, vocab - begin);
    const float* y = row.block(begin, n, buffer);
    for (int64_t i = 0; i < n; i += kLanes) {
      const uint32_t bits = to_bits(load(y + i) == peak);
      if (bits) return begin + i + __builtin_ctz(bits);
    }
  }
  return 0;
}

int64_t choose(const Sample& a, const LogitRow& row, const Softmax& softmax, double uniform) {
  const int64_t vocab = a.logits.vocab, n = round_up(vocab, kStep);
  float* memory = scratch(4 * n);
  const Tokens tokens{memory, memory + n, n}, spare{memory + 2 * n, memory + 3 * n, 0};
  const float gain2 = a.gain * kLog2e;
  for (int64_t begin = 0; begin < vocab; begin += kBlock) {
    const int64_t count = std::min(kBlock, vocab - begin);
    const float* block = row.block(begin, count, tokens.y + begin);
    for (int64_t i = 0, padded = round_up(count, kStep); i < padded; i += kLanes) {
      const Vec y = load(block + i);
      store(tokens.y + begin + i, y);
      store(tokens.w + begin + i, exp2(log2_weight(y, splat(softmax.peak), splat(gain2))));
    }
  }

  const auto logit_of = [&](double log2_w) {
    return static_cast<float>(std::max<double>(softmax.peak + log2_w / gain2, kLowest));
  };
  float least = logit_of(kExp2Floor);
  if (a.top_k) least = cutoff(tokens, spare, least, softmax.peak, false, a.top_k);
  if (a.top_p < 1) {
    const double mass = a.top_k ? split(tokens, least).mass : softmax.total;
    // Tokens lighter than this hold less than 1 - top_p of the mass even all together.
    least = std::max(least, logit_of(std::log2((1 - a.top_p) * mass / vocab) - 1));
    least =
        cutoff(tokens, spare, std::min(least, softmax.peak), softmax.peak, true, a.top_p * mass);
  }
  return draw(tokens, least, a.min_p, uniform, spare.y);
}

}  // namespace

void run(const Sample& a, const Context& context) {
  parallel(context, a.logits.rows, 4 * a.logits.vocab, [&](int64_t r) {
    const LogitRow row(a.logits, r, 0.0f);
    const Softmax softmax = reduce<false>(row, a.logits.vocab, a.gain);
    if (std::isnan(softmax.total)) {
      a.tokens[r] = 0, a.logprobs[r] = kNaN;
      return;
    }
    a.tokens[r] = a.greedy ? first_peak(row, a.logits.vocab, softmax.peak)
                           : choose(a, row, softmax, a.uniforms[r]);
    a.logprobs[r] = softmax.logprob(row.at(a.tokens[r]), a.gain);
  });
}

}  // namespace rl::RL_ISA

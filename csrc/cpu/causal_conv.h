// What the convolution over a tree shares with its decoding step: the filter in fp32, and the
// arithmetic of one token. So the two give the same bits.
#pragma once

#include "cpu/math.h"
#include "cpu/rows.h"

namespace rl::RL_ISA {

// Some neighbouring channels. So few that their filter and state stay in the first-level cache.
struct Channels {
  static constexpr int64_t kMost = 512;

  int64_t first, count;

  // Floats between rows of working memory. The odd line keeps rows apart in the cache's sets.
  int64_t pitch() const { return round_up(count, 16) + 16; }
};

// Cuts the channels into equal pieces of whole cache lines: at least `wanted`, if there is room.
struct Pieces {
  int64_t channels, length, count;

  Pieces(int64_t channels, int64_t wanted)
      : channels(channels),
        length(round_up(ceil_div(channels, std::max(wanted, ceil_div(channels, Channels::kMost))),
                        32)),
        count(ceil_div(channels, length)) {}

  Channels operator[](int64_t i) const {
    return {i * length, std::min(length, channels - i * length)};
  }
};

// Widens `count` elements from element `start` on.
inline void widen(const InputRows& x, int64_t start, int64_t count, float* to) {
  with_type(x.dtype, [&](auto type) {
    const auto* from = static_cast<const decltype(type)*>(x.data) + start;
    each_vector(count, [&](int64_t i, int64_t n) RL_BODY { store(to + i, load(from + i, n), n); });
  });
}

// Calls body with the reach, which is a constant if it is the usual one.
template <class Body>
RL_INLINE void with_reach(int64_t reach, const Body& body) {
  reach == 3 ? body(std::integral_constant<int64_t, 3>{}) : body(reach);
}

// The filter of some channels: a row for each column of the weight, and then one for the bias.
struct Taps {
  const float* rows;
  int64_t pitch;

  static int64_t room(const ConvFilter& filter, Channels channels) {
    return (2 * filter.reach + 3) * channels.pitch();
  }

  Taps(const ConvFilter& filter, Channels channels, float* memory)
      : rows(memory), pitch(channels.pitch()) {
    const int64_t width = filter.reach + 1;
    float *bias = memory + width * pitch, *plain = bias + pitch;
    std::fill(memory, plain, 0.0f);
    if (filter.bias.data) widen(filter.bias, channels.first, channels.count, bias);
    widen(filter.weight, channels.first * width, channels.count * width, plain);
    with_reach(filter.reach, [&](auto reach) {
      const int64_t step = pitch;
#pragma GCC ivdep
      for (int64_t c = 0; c < channels.count; ++c) {
        for (int64_t j = 0; j <= reach; ++j) memory[j * step + c] = plain[c * (reach + 1) + j];
      }
    });
  }

  RL_INLINE Vec at(int64_t j, int64_t i) const { return load(rows + j * pitch + i); }
};

// The last inputs of some channels, oldest first.
struct Window {
  float* rows;
  int64_t pitch;

  RL_INLINE float* operator[](int64_t j) const { return rows + j * pitch; }
};

// The sum before the activation, for the vector at channel i whose newest input is x.
template <class Reach>
RL_INLINE Vec filtered(Taps taps, Window window, Reach reach, Vec x, int64_t i, int64_t n) {
  Vec total = taps.at(reach + 1, i);
  for (int64_t j = 0; j < reach; ++j) total = fma(taps.at(j, i), load(window[j] + i, n), total);
  return fma(taps.at(reach, i), x, total);
}

template <class Reach>
RL_INLINE void push(Window window, Reach reach, Vec x, int64_t i, int64_t n) {
  for (int64_t j = 1; j < reach; ++j) store(window[j - 1] + i, load(window[j] + i, n), n);
  if (reach > 0) store(window[reach - 1] + i, x, n);
}

// The logistic function and its slope. Both come from the smaller tail, so nothing overflows.
struct Logistic {
  Vec value, slope;

  RL_INLINE explicit Logistic(Vec x) {
    const Vec e = exp2(max(splat(kExp2Floor), abs(x) * -kLog2e));
    const Vec large = 1.0f / (1.0f + e), small = e * large;
    value = x < 0 ? small : large, slope = small * large;
  }
};

// The processor does not foresee the jump to a piece of another row. One line is asked for with
// each vector, since many requests at once would stall the arithmetic.
RL_INLINE void prefetch(const void* address) { __builtin_prefetch(address); }

// One token: writes its result, and moves the window on. ahead(i) prefetches for a later token.
// The activation has a loop of its own, as one long chain of dependent steps would not overlap with
// the next vector's.
template <class T, class Reach, class Ahead>
RL_INLINE void convolve(Taps taps, Window window, Reach reach, bool silu, const T* x, T* out,
                        int64_t count, const Ahead& ahead) {
  Vec totals[Channels::kMost / kLanes];
  Vec* total = totals;
  each_vector(count, [&](int64_t i, int64_t n) RL_BODY {
    const Vec newest = load(x + i, n);
    *total++ = filtered(taps, window, reach, newest, i, n);
    push(window, reach, newest, i, n);
  });
  total = totals;
  each_vector(count, [&](int64_t i, int64_t n) RL_BODY {
    ahead(i);
    const Vec y = *total++;
    store(out + i, silu ? y * Logistic(y).value : y, n);
  });
}

}  // namespace rl::RL_ISA

// A row reads and writes its state, which is W - 1 times the size of its input, and is bound by
// that. A task takes some channels of many rows, so that it prepares their filter once.
#include "cpu/causal_conv.h"
#include "cpu/threads.h"

namespace rl::RL_ISA {
namespace {

template <class T, class Reach>
void step(const ConvStep& a, Channels channels, int64_t begin, int64_t end, Reach reach) {
  const Taps taps(a.filter, channels, scratch(Taps::room(a.filter, channels)));
  const int64_t width = a.filter.channels;
  const auto window_of = [&](int64_t row) {
    return Window{reach > 0 ? a.pool.of(row) + channels.first : nullptr, width};
  };
  for (int64_t row = begin; row < end; ++row) {
    const T* x = static_cast<const T*>(a.x.data) + row * a.x.stride + channels.first;
    T* out = static_cast<T*>(a.out.data) + row * width + channels.first;
    if (a.pool.is_padding(row)) {
      std::fill_n(out, channels.count, T{});
      continue;
    }
    const int64_t gap = row + 1 < end && !a.pool.is_padding(row + 1), stride = a.x.stride;
    const Window next = window_of(row + gap);
    const auto ahead = [=](int64_t i) RL_BODY {
      for (int64_t j = 0; j < reach; ++j) prefetch(next[j] + i);
      prefetch(x + gap * stride + i), prefetch(out + gap * width + i);
    };
    convolve(taps, window_of(row), reach, a.filter.silu, x, out, channels.count, ahead);
  }
}

}  // namespace

void run(const ConvStep& a, const Context& context) {
  constexpr int64_t kRows = 32;
  const Pieces pieces(a.filter.channels, 1);
  const int64_t cost = std::min(kRows, a.rows) * pieces.length * (a.filter.reach + 1);
  parallel(context, ceil_div(a.rows, kRows) * pieces.count, cost, [&](int64_t task) {
    const int64_t begin = task / pieces.count * kRows, end = std::min(begin + kRows, a.rows);
    with_type(a.x.dtype, [&](auto type) {
      with_reach(a.filter.reach, [&](auto reach) {
        step<decltype(type)>(a, pieces[task % pieces.count], begin, end, reach);
      });
    });
  });
}

}  // namespace rl::RL_ISA

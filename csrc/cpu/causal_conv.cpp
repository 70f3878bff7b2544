// Forward reads x and writes the result. Backward reads x and the result's gradient, computes the
// sums again, and writes the gradient of x. In fp32 both are bound by memory.
//
// A backward task takes some channels of all tokens, so no sum crosses threads. It visits children
// before their parents, and hands each parent the gradient of its final state.
#include "cpu/causal_conv.h"

#include <vector>

#include "cpu/threads.h"

namespace rl::RL_ISA {
namespace {

constexpr int64_t kRowsAhead = 2;

// Finds the inputs before any token, through any number of short segments.
class Ancestry {
 public:
  explicit Ancestry(const ConvTree& in) : in_(in), before_(in.segments * in.filter.reach) {
    const int64_t reach = in.filter.reach;
    for (int64_t s = 0; s < in.segments; ++s) {
      const int64_t parent = in.parents[s];
      for (int64_t j = 0; j < reach; ++j) {
        before_[s * reach + j] =
            parent < 0 ? ~(roots * reach + j) : source(parent, in.offsets[parent + 1], j);
      }
      roots += parent < 0;
    }
  }

  // Fills `window` as it is before `token`, which lies in `segment` or is its end.
  void gather(int64_t segment, int64_t token, Channels channels, Window window) const {
    const int64_t reach = in_.filter.reach;
    for (int64_t j = 0; j < reach; ++j) {
      const int64_t row = source(segment, token, j);
      if (row >= 0) {
        widen(in_.x, row * in_.x.stride + channels.first, channels.count, window[j]);
      } else if (in_.initial) {
        const int64_t start = ~row / reach * in_.root_stride + ~row % reach * in_.row_stride;
        std::copy_n(in_.initial + start + channels.first, channels.count, window[j]);
      } else {
        std::fill_n(window[j], channels.count, 0.0f);
      }
    }
  }

  int64_t roots = 0;

 private:
  // A row of x, or the complement of a row of the initial states.
  int64_t source(int64_t segment, int64_t token, int64_t j) const {
    const int64_t reach = in_.filter.reach, place = token - in_.offsets[segment] + j;
    return place < reach ? before_[segment * reach + place] : token - reach + j;
  }

  const ConvTree& in_;
  std::vector<int64_t> before_;
};

template <class T>
const T* piece_of(const InputRows& x, int64_t row, Channels channels) {
  return static_cast<const T*>(x.data) + row * x.stride + channels.first;
}

template <class T, class Reach>
void forward(const ConvForward& a, const Ancestry& ancestry, Channels channels, int64_t begin,
             int64_t end, Reach reach) {
  const ConvTree& in = a.in;
  const int64_t pitch = channels.pitch();
  const Window window{scratch(reach * pitch + Taps::room(in.filter, channels)), pitch};
  const Taps taps(in.filter, channels, window[reach]);
  for (int64_t token = begin; token < end;) {
    const int64_t* after = std::upper_bound(in.offsets, in.offsets + in.segments, token);
    ancestry.gather(after - in.offsets - 1, token, channels, window);
    for (const int64_t last = std::min(*after, end); token < last; ++token) {
      const int64_t gap = std::min(kRowsAhead, end - 1 - token);
      T* out = static_cast<T*>(a.out.data) + token * in.filter.channels + channels.first;
      const T *x = piece_of<T>(in.x, token, channels), *later_x = x + gap * in.x.stride;
      const T* later_out = out + gap * in.filter.channels;
      convolve(taps, window, reach, in.filter.silu, x, out, channels.count,
               [=](int64_t i) RL_BODY { prefetch(later_x + i), prefetch(later_out + i); });
    }
  }
}

void add_to(float* to, const float* x, int64_t count) {
  each_vector(count, [=](int64_t i, int64_t n)
                         RL_BODY { store(to + i, load(to + i, n) + load(x + i, n), n); });
}

void narrow(const float* from, int64_t count, const OutputRows& out, int64_t start) {
  with_type(out.dtype, [&](auto type) {
    auto* to = static_cast<decltype(type)*>(out.data) + start;
    each_vector(count, [&](int64_t i, int64_t n) RL_BODY { store(to + i, load(from + i, n), n); });
  });
}

// The backward pass of some channels.
class Backward {
 public:
  Backward(const ConvBackward& a, const Ancestry& ancestry, Channels channels)
      : a_(a),
        in_(a.in),
        ancestry_(ancestry),
        channels_(channels),
        reach_(in_.filter.reach),
        pitch_(channels.pitch()),
        window_{scratch(own_room() + Taps::room(in_.filter, channels)), pitch_},
        pending_{window_[reach_], pitch_},
        recent_{pending_[reach_ + 1], pitch_},
        totals_{recent_[reach_ + 2], pitch_},
        d_states_{totals_[reach_ + 2], pitch_},
        taps_(in_.filter, channels, window_.rows + own_room()) {
    std::fill_n(window_.rows, own_room(), 0.0f);
  }

  template <class T, class Reach>
  void run(Reach reach) {
    const int64_t width = in_.filter.channels, count = channels_.count;
    for (int64_t i = 0; i < in_.final_count; ++i) {
      for (int64_t j = 0; j < reach; ++j) {
        const float* given = a_.d_states + (i * reach + j) * width + channels_.first;
        add_to(d_state(in_.finals[i])[j], given, count);
      }
    }
    int64_t root = ancestry_.roots;
    for (int64_t s = in_.segments - 1; s >= 0; --s) {
      const int64_t start = in_.offsets[s], length = in_.offsets[s + 1] - start;
      ancestry_.gather(s, start, channels_, window_);
      std::fill(pending_[0], pending_[reach + 1], 0.0f);
      for (int64_t place = 0; place < length; ++place) {
        token<T>(start + place, reach);
        deliver(s, place, pending_[0]);
      }
      for (int64_t j = 0; j < reach; ++j) {
        add_to(pending_[j + 1], d_state(s)[j], count);
        deliver(s, length + j, pending_[j + 1]);
      }
      if (in_.parents[s] < 0) finish_root(--root);
    }
    finish_filter();
  }

 private:
  // Tokens in a partial sum of the filter's gradient, which keeps a long sum accurate.
  static constexpr int64_t kRecent = 256;

  int64_t own_room() const { return ((in_.segments + 5) * reach_ + 5) * pitch_; }

  // The gradient of a segment's final state. That of -1 is the current root's initial state.
  Window d_state(int64_t segment) const { return {d_states_[(segment + 1) * reach_], pitch_}; }

  // Afterwards pending_[0] is the gradient that this segment gives the window's oldest input.
  template <class T, class Reach>
  RL_INLINE void token(int64_t row, Reach reach) {
    const int64_t count = channels_.count;
    const int64_t ahead = std::min(row + kRowsAhead, in_.offsets[in_.segments] - 1);
    const T* later_x = piece_of<T>(in_.x, ahead, channels_);
    const T* later_d_out = piece_of<T>(a_.d_out, ahead, channels_);
    const T* later_d_x =
        a_.d_x.data ? piece_of<T>({a_.d_x.data, {}, in_.filter.channels}, row, channels_) : later_x;
    const T *x = piece_of<T>(in_.x, row, channels_), *d_out = piece_of<T>(a_.d_out, row, channels_);
    const Taps taps = taps_;
    const Window window{window_.rows, taps.pitch}, pending{pending_.rows, taps.pitch};
    const Window sums{recent_.rows, taps.pitch};
    const bool silu = in_.filter.silu, trains_filter = a_.d_weight.data || a_.d_bias.data;

    Vec d_totals[Channels::kMost / kLanes];
    Vec* next = d_totals;
    each_vector(count, [&](int64_t i, int64_t n) RL_BODY {
      prefetch(later_x + i), prefetch(later_d_out + i);
      Vec d = load(d_out + i, n);
      if (silu) {
        const Vec total = filtered(taps, window, reach, load(x + i, n), i, kLanes);
        const Logistic at(total);
        d *= fma(total, at.slope, at.value);
      }
      *next++ = d;
    });
    next = d_totals;
    each_vector(count, [&](int64_t i, int64_t n) RL_BODY {
      prefetch(later_d_x + i);
      const Vec d = *next++, newest = load(x + i, n);
      if (trains_filter) {
        for (int64_t j = 0; j <= reach; ++j) {
          store(sums[j] + i, fma(d, j < reach ? load(window[j] + i) : newest, load(sums[j] + i)));
        }
        store(sums[reach + 1] + i, load(sums[reach + 1] + i) + d);
      }
      for (int64_t j = 0; j < reach; ++j) {
        store(pending[j] + i, fma(d, taps.at(j, i), load(pending[j + 1] + i)));
      }
      store(pending[reach] + i, d * taps.at(reach, i));
      push(window, reach, newest, i, kLanes);
    });
    if (row % kRecent == 0) add_recent();
  }

  // `place` counts from the oldest input before the segment.
  void deliver(int64_t segment, int64_t place, const float* gradient) const {
    if (place < reach_) {
      add_to(d_state(in_.parents[segment])[place], gradient, channels_.count);
    } else if (a_.d_x.data) {
      const int64_t row = in_.offsets[segment] + place - reach_;
      narrow(gradient, channels_.count, a_.d_x, row * in_.filter.channels + channels_.first);
    }
  }

  void finish_root(int64_t root) const {
    for (int64_t j = 0; a_.d_initial && j < reach_; ++j) {
      float* to = a_.d_initial + (root * reach_ + j) * in_.filter.channels + channels_.first;
      std::copy_n(d_state(-1)[j], channels_.count, to);
    }
    std::fill_n(d_state(-1).rows, reach_ * pitch_, 0.0f);
  }

  void add_recent() const {
    add_to(totals_.rows, recent_.rows, (reach_ + 2) * pitch_);
    std::fill_n(recent_.rows, (reach_ + 2) * pitch_, 0.0f);
  }

  void finish_filter() const {
    add_recent();
    const int64_t width = reach_ + 1, count = channels_.count;
    if (a_.d_bias.data) narrow(totals_[width], count, a_.d_bias, channels_.first);
    if (!a_.d_weight.data) return;
    for (int64_t c = 0; c < count; ++c) {
      for (int64_t j = 0; j < width; ++j) recent_.rows[c * width + j] = totals_[j][c];
    }
    narrow(recent_.rows, count * width, a_.d_weight, channels_.first * width);
  }

  const ConvBackward& a_;
  const ConvTree& in_;
  const Ancestry& ancestry_;
  const Channels channels_;
  const int64_t reach_, pitch_;
  const Window window_;
  const Window pending_;          // the gradients so far of the last W inputs
  const Window recent_, totals_;  // the filter's gradient, laid out like its Taps
  const Window d_states_;
  const Taps taps_;
};

}  // namespace

void run(const ConvForward& a, const Context& context) {
  constexpr int64_t kTokens = 64;
  const ConvTree& in = a.in;
  const Ancestry ancestry(in);
  const int64_t tokens = in.offsets[in.segments], width = in.filter.channels;
  const Pieces pieces(width, 1);
  const int64_t cost = 2 * std::min(kTokens, tokens) * pieces.length;
  parallel(context, ceil_div(tokens, kTokens) * pieces.count, cost, [&](int64_t task) {
    const int64_t begin = task / pieces.count * kTokens, end = std::min(begin + kTokens, tokens);
    with_type(in.x.dtype, [&](auto type) {
      with_reach(in.filter.reach, [&](auto reach) {
        forward<decltype(type)>(a, ancestry, pieces[task % pieces.count], begin, end, reach);
      });
    });
  });
  const int64_t size = in.filter.reach * width;
  parallel(context, in.final_count, size, [&](int64_t i) {
    const int64_t segment = in.finals[i];
    ancestry.gather(segment, in.offsets[segment + 1], {0, width}, {a.states + i * size, width});
  });
}

void run(const ConvBackward& a, const Context& context) {
  constexpr int64_t kStateFloats = 1 << 20;  // that a task should hold at most
  const ConvTree& in = a.in;
  const Ancestry ancestry(in);
  const int64_t width = in.filter.channels, threads = std::max(context.threads, 1);
  const int64_t fewest = std::max(ceil_div(width, Channels::kMost),
                                  ceil_div(in.segments * in.filter.reach * width, kStateFloats));
  const Pieces pieces(width, round_up(fewest, threads));
  parallel(context, pieces.count, 4 * in.offsets[in.segments] * pieces.length, [&](int64_t task) {
    Backward pass(a, ancestry, pieces[task]);
    with_type(in.x.dtype, [&](auto type) {
      with_reach(in.filter.reach, [&](auto reach) { pass.run<decltype(type)>(reach); });
    });
  });
}

}  // namespace rl::RL_ISA

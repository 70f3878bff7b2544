// Reads each input once and writes two outputs; bound by the cache's bandwidth.
//
// Both scans are x[t] = term[t] + decay[t] * x[t + 1]. A block of the batch takes three phases
// while it is in L1: form term and decay, solve, write out. The outer two stream along whichever
// axis is contiguous. The solve gives each row a lane, transposing if need be, so every layout
// runs the same arithmetic and gives the same bits.
#include "cpu/math.h"
#include "cpu/threads.h"

namespace rl::RL_ISA {
namespace {

constexpr int64_t kBlockSize = 2048;

// Rows [b, b + rows) at steps [t, t + steps), as lines along the contiguous axis. A buffer holds
// line i from i * pitch.
struct Block {
  bool along_time;
  int64_t b, t, rows, steps;
  int64_t lines = along_time ? rows : steps, length = along_time ? steps : rows;
  int64_t pitch = round_up(length, kLanes);

  template <class T>
  T* start(const Series<T>& x, int64_t line) const {
    return along_time ? &x.at(b + line, t) : &x.at(b, t + line);
  }

  template <class T>
  int64_t stride(const Series<T>& x) const {
    return along_time ? x.time_stride : x.batch_stride;
  }
};

// One line of an input: in place if it is contiguous, else copied. Null if the input is absent.
template <class T>
struct Input {
  const T* data = nullptr;
  T copy[kBlockSize];

  RL_INLINE Input(const Series<const T>& x, const Block& block, int64_t line) {
    if (!x.data) return;
    data = block.start(x, line);
    if (block.stride(x) == 1) return;
    for (int64_t i = 0; i < block.length; ++i) copy[i] = data[i * block.stride(x)];
    data = copy;
  }
};

// One line of an output, likewise. It is complete once this goes out of scope.
struct Output {
  float *const target, *const data;
  const int64_t stride, length;
  float copy[kBlockSize];

  RL_INLINE Output(const Series<float>& x, const Block& block, int64_t line)
      : target(block.start(x, line)),
        data(block.stride(x) == 1 ? target : copy),
        stride(block.stride(x)),
        length(block.length) {}

  RL_INLINE ~Output() {
    for (int64_t i = 0; stride != 1 && i < length; ++i) target[i * stride] = copy[i];
  }
};

// Calls body(i, n) over a line, with n a constant for all but the last vector.
template <class Body>
RL_INLINE void sweep(int64_t length, const Body& body) {
  int64_t i = 0;
  for (; i + kLanes <= length; i += kLanes) body(i, std::integral_constant<int64_t, kLanes>{});
  if (i < length) body(i, length - i);
}

// a + factor * x, where a factor of 0 stops a NaN, so one episode cannot spoil another.
RL_INLINE Vec add_scaled(Vec a, Vec factor, Vec x) { return factor != 0 ? fma(factor, x, a) : a; }

// Solves the recurrence backwards from `carry`. Leaves x[t] in `term`, and with Later also
// x[t + 1] in `decay`.
template <bool Later>
void solve(const Block& block, float* term, float* decay, float* carry) {
  const int64_t pitch = block.pitch;
  if (!block.along_time) {
    for (int64_t at = (block.lines - 1) * pitch; at >= 0; at -= pitch) {
      for (int64_t i = 0; i < pitch; i += kLanes) {
        const Vec later = load(carry + i);
        const Vec x = add_scaled(load(term + at + i), load(decay + at + i), later);
        store(carry + i, x), store(term + at + i, x);
        if (Later) store(decay + at + i, later);
      }
    }
    return;
  }
  std::fill(term + block.lines * pitch, term + kLanes * pitch, 0.0f);
  std::fill(decay + block.lines * pitch, decay + kLanes * pitch, 0.0f);
  Vec x = load(carry);
  for (int64_t t = pitch - kLanes; t >= 0; t -= kLanes) {
    Vec terms[kLanes], decays[kLanes];
    for (int r = 0; r < kLanes; ++r) terms[r] = load(term + r * pitch + t);
    transpose(terms);
    for (int r = 0; r < kLanes; ++r) decays[r] = load(decay + r * pitch + t);
    transpose(decays);
    for (int s = kLanes - 1; s >= 0; --s) {
      const Vec later = x;
      terms[s] = x = add_scaled(terms[s], decays[s], later);
      decays[s] = later;
    }
    transpose(terms);
    for (int r = 0; r < kLanes; ++r) store(term + r * pitch + t, terms[r]);
    if (!Later) continue;
    transpose(decays);
    for (int r = 0; r < kLanes; ++r) store(decay + r * pitch + t, decays[r]);
  }
  store(carry, x);
}

struct Buffers {
  float term[kBlockSize], decay[kBlockSize];
  float own[kBlockSize], onward[kBlockSize];  // V-trace's advantage is own + onward * x[t + 1]
  float value_carry[kBlockSize], excess_carry[kBlockSize];
};

// Leaves the next unmasked step's value in `decay`: a hidden step passes on the one after it.
void find_next_values(const Scan& a, const Block& block, Buffers& m) {
  for (int64_t line = 0; line < block.lines; ++line) {
    const Input<float> values(a.values, block, line);
    const Input<bool> mask(a.mask, block, line);
    const int64_t at = line * block.pitch;
    sweep(block.length, [&](int64_t i, auto n) {
      const Ints shown = mask.data ? load(mask.data + i, n) : ~Ints{};
      store(m.term + at + i, keep(shown, load(values.data + i, n)));
      store(m.decay + at + i, keep(~shown, splat(1.0f)));
    });
  }
  solve<true>(block, m.term, m.decay, m.value_carry);
}

template <bool VTrace>
void form_terms(const Scan& a, const Block& block, Buffers& m) {
  const Vec constant_gamma = splat(a.gamma), lam = splat(a.lam);
  for (int64_t line = 0; line < block.lines; ++line) {
    const Input<float> rewards(a.rewards, block, line), values(a.values, block, line),
        given_next(a.next_values, block, line), discounts(a.discounts, block, line),
        log_ratios(a.log_ratios, block, line);
    const Input<bool> terminated(a.terminated, block, line), truncated(a.truncated, block, line),
        mask(a.mask, block, line);
    const int64_t at = line * block.pitch;
    const float *r = rewards.data, *v = values.data, *gammas = discounts.data;
    const float* next = given_next.data ? given_next.data : m.decay + at;
    const bool *dead = terminated.data, *cut = truncated.data, *shown = mask.data;
    sweep(block.length, [&, at](int64_t i, auto n) __attribute__((always_inline)) {
      const Vec gamma = gammas ? load(gammas + i, n) : constant_gamma;
      Vec next_value = load(next + i, n), onward = gamma;
      if (dead) {
        const Ints alive = ~load(dead + i, n);
        next_value = keep(alive, next_value), onward = keep(alive, onward);
      }
      if (cut) onward = keep(~load(cut + i, n), onward);
      Vec term = fma(gamma, next_value, load(r + i, n)) - load(v + i, n), decay = onward * lam;
      if (VTrace) {
        const Vec ratio = exp(load(log_ratios.data + i, n)), rho = min(splat(a.rho_clip), ratio);
        term *= rho, decay *= min(splat(a.c_clip), ratio);
        store(m.own + at + i, term), store(m.onward + at + i, rho * onward);
      }
      // A hidden step hands x on unchanged, and so does the padding after the last step.
      if (shown || n < kLanes) {
        const Ints used = shown ? load(shown + i, n) : first_lanes(n);
        term = keep(used, term), decay = used ? decay : splat(1.0f);
      }
      store(m.term + at + i, term), store(m.decay + at + i, decay);
    });
  }
}

template <bool VTrace>
void write_results(const Scan& a, const Block& block, const Buffers& m) {
  for (int64_t line = 0; line < block.lines; ++line) {
    const Input<float> values(a.values, block, line);
    const Input<bool> mask(a.mask, block, line);
    const Output advantages(a.advantages, block, line), returns(a.returns, block, line);
    const int64_t at = line * block.pitch;
    const float* v = values.data;
    const bool* shown = mask.data;
    float *const to_advantages = advantages.data, *const to_returns = returns.data;
    sweep(block.length, [&, at](int64_t i, auto n) __attribute__((always_inline)) {
      Vec advantage = load(m.term + at + i), target = advantage + load(v + i, n);
      if (VTrace) {
        advantage =
            add_scaled(load(m.own + at + i), load(m.onward + at + i), load(m.decay + at + i));
      }
      if (shown) {
        const Ints used = load(shown + i, n);
        advantage = keep(used, advantage), target = keep(used, target);
      }
      store(to_advantages + i, advantage, n), store(to_returns + i, target, n);
    });
  }
}

template <bool VTrace>
void scan_rows(const Scan& a, bool along_time, int64_t b, int64_t rows) {
  alignas(64) Buffers m;
  const int64_t lanes = round_up(rows, kLanes), span = kBlockSize / lanes;
  std::fill_n(m.value_carry, lanes, 0.0f), std::fill_n(m.excess_carry, lanes, 0.0f);
  for (int64_t t = (a.time - 1) / span * span; t >= 0; t -= span) {
    const Block block{along_time, b, t, rows, std::min(span, a.time - t)};
    if (!a.next_values.data) find_next_values(a, block, m);
    form_terms<VTrace>(a, block, m);
    solve<VTrace>(block, m.term, m.decay, m.excess_carry);
    write_results<VTrace>(a, block, m);
  }
}

}  // namespace

void run(const Scan& a, const Context& context) {
  if (a.time == 0 || a.batch == 0) return;
  // Where rows lie side by side, a thread sweeps many at once to read whole runs of memory.
  const bool along_time = a.rewards.time_stride == 1 && a.time > 1;
  const int64_t share = round_up(ceil_div(a.batch, context.threads), 16);
  const int64_t strip = along_time ? kLanes : std::min(share, kBlockSize);
  parallel(context, ceil_div(a.batch, strip), strip * a.time, [&](int64_t i) {
    const int64_t b = i * strip, rows = std::min(strip, a.batch - b);
    (a.log_ratios.data ? scan_rows<true> : scan_rows<false>)(a, along_time, b, rows);
  });
}

}  // namespace rl::RL_ISA

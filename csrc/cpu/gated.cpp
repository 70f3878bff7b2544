// Forward reads two tensors and writes one; backward reads three and writes two. In fp32 both are
// bound by memory, and in 16 bits by the exponential.
#include "cpu/math.h"
#include "cpu/rows.h"
#include "cpu/threads.h"

namespace rl::RL_ISA {
namespace {

// Each activation is x * cdf(x), so its slope is cdf + x * density. Both come from the smaller
// tail, which keeps their relative accuracy far below 0 and makes the density exactly 0 far from
// it.
struct Distribution {
  Vec cdf, density;
};

// e^(-rate * x) for x >= 0.
RL_INLINE Vec decay(Vec x, float rate = 1.0f) {
  return exp2(max(splat(kExp2Floor), x * (-rate * kLog2e)));
}

RL_INLINE Distribution logistic(Vec x) {
  const Vec e = decay(abs(x)), large = 1.0f / (1.0f + e), small = e * large;
  return {x < 0 ? small : large, small * large};
}

// (1 + tanh u) / 2 is the logistic function of 2 u.
RL_INLINE Distribution nearly_normal(Vec x) {
  constexpr float kLinear = 1.5957691216057308f, kCubic = 0.044715f * kLinear;
  const Vec square = min(splat(400.0f), x * x);
  const Distribution d = logistic(x * fma(square, splat(kCubic), splat(kLinear)));
  return {d.cdf, d.density * fma(square, splat(3 * kCubic), splat(kLinear))};
}

// The tail is e^(-x^2 / 2) times a minimax polynomial in t, good to 2e-7 relative.
RL_INLINE Distribution normal(Vec x) {
  const Vec e = decay(x * x, 0.5f), t = 1.0f / fma(abs(x), splat(0.3125f), splat(1.0f));
  Vec p = fma(splat(0.035160338f), t, splat(-0.135073012f));
  p = fma(p, t, splat(0.139040667f));
  p = fma(p, t, splat(-0.00324888062f));
  p = fma(p, t, splat(0.104691115f));
  p = fma(p, t, splat(0.109900126f));
  p = fma(p, t, splat(0.124864738f));
  p = fma(p, t, splat(0.124665007f));
  const Vec tail = p * t * e;
  return {x < 0 ? tail : 1.0f - tail, e * 0.3989422804014327f};
}

template <Gate Activation>
RL_INLINE Distribution distribution(Vec x) {
  if constexpr (Activation == Gate::kSilu) return logistic(x);
  if constexpr (Activation == Gate::kGeluTanh) return nearly_normal(x);
  return normal(x);
}

// `width` elements of one row, from `column` on.
struct Piece {
  int64_t row, column, width;

  template <class T>
  const T* of(const InputRows& x) const {
    return static_cast<const T*>(x.data) + row * x.stride + column;
  }

  template <class T>
  T* of(const OutputRows& x, const Gated& in) const {
    return x.data ? static_cast<T*>(x.data) + row * in.width + column : nullptr;
  }
};

// Calls first(i, n) and then second(i, n, its result) for each vector. In one loop, their chain of
// dependent steps is too long for the processor to overlap it with the next vector's.
template <class First, class Second>
RL_INLINE void in_two_steps(int64_t width, const First& first, const Second& second) {
  constexpr int64_t kVectors = 16, kBlock = kVectors * kLanes;
  decltype(first(0, 0)) between[kVectors];
  for (int64_t at = 0; at < width; at += kBlock) {
    const int64_t count = std::min(kBlock, width - at);
    auto* next = between;
    each_vector(count, [&](int64_t i, int64_t n) RL_BODY { *next++ = first(at + i, n); });
    next = between;
    each_vector(count, [&](int64_t i, int64_t n) RL_BODY { second(at + i, n, *next++); });
  }
}

template <class T, Gate Activation>
void compute(const GatedForward& a, const Piece& piece) {
  const T *gate = piece.of<T>(a.in.gate), *up = piece.of<T>(a.in.up);
  T* out = piece.of<T>(a.out, a.in);
  in_two_steps(
      piece.width,
      [=](int64_t i, int64_t n) RL_BODY { return distribution<Activation>(load(gate + i, n)).cdf; },
      [=](int64_t i, int64_t n, Vec cdf)
          RL_BODY { store(out + i, load(gate + i, n) * cdf * load(up + i, n), n); });
}

template <class T, Gate Activation>
void compute(const GatedBackward& a, const Piece& piece) {
  const T *gate = piece.of<T>(a.in.gate), *up = piece.of<T>(a.in.up), *d_out = piece.of<T>(a.d_out);
  T *d_gate = piece.of<T>(a.d_gate, a.in), *d_up = piece.of<T>(a.d_up, a.in);
  in_two_steps(
      piece.width,
      [=](int64_t i, int64_t n) RL_BODY { return distribution<Activation>(load(gate + i, n)); },
      [=](int64_t i, int64_t n, const Distribution& at) RL_BODY {
        const Vec x = load(gate + i, n), d = load(d_out + i, n);
        if (d_gate) store(d_gate + i, fma(x, at.density, at.cdf) * load(up + i, n) * d, n);
        if (d_up) store(d_up + i, x * at.cdf * d, n);
      });
}

template <class Args>
void for_pieces(const Args& a, const Context& context) {
  constexpr int64_t kLongest = 16384, kWork = 2;  // An element costs about two plain ones.
  const int64_t pieces = ceil_div(a.in.width, kLongest);
  const int64_t length = round_up(ceil_div(a.in.width, pieces), kLanes);
  parallel(context, a.in.rows * pieces, kWork * length, [&](int64_t task) {
    const int64_t column = task % pieces * length;
    if (column >= a.in.width) return;
    const Piece piece{task / pieces, column, std::min(length, a.in.width - column)};
    with_type(a.in.gate.dtype, [&](auto type) {
      using T = decltype(type);
      if (a.in.activation == Gate::kSilu) return compute<T, Gate::kSilu>(a, piece);
      if (a.in.activation == Gate::kGeluTanh) return compute<T, Gate::kGeluTanh>(a, piece);
      compute<T, Gate::kGelu>(a, piece);
    });
  });
}

}  // namespace

void run(const GatedForward& a, const Context& context) { for_pieces(a, context); }

void run(const GatedBackward& a, const Context& context) { for_pieces(a, context); }

}  // namespace rl::RL_ISA

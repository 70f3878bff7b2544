// Each head is read once and written once, and the tables come from the cache; bound by memory, or
// with few tokens by one round trip to it. A thread takes one piece of one head: eight elements and
// the eight that they turn with. A head's pieces lie in neighbouring lanes, so its norm needs only
// shuffles. Of a head with more pieces than lanes, each run of lanes also reads the other pieces.
#include "gpu/norm.cuh"

namespace rl::gpu {
namespace {

constexpr int kThreads = 64, kMostLanes = 32;

// How a token's heads are shared out. Only their size decides the order of a head's sums.
struct Layout {
  uint32_t turning;  // the pieces that are rotated, which come first
  uint32_t lanes;    // in a run: a power of two
  uint32_t threads;  // to a head: a whole number of runs
  uint32_t blocks;   // to a token

  Layout(const Rotation& r, int64_t heads) : turning(ceil_div(r.width / 2, kEight)), lanes(1) {
    const int64_t pieces = turning + ceil_div(r.dim - r.width, 2 * kEight);
    while (lanes < least<int64_t>(pieces, kMostLanes)) lanes *= 2;
    threads = ceil_div(pieces, lanes) * lanes;
    if (heads * threads > INT32_MAX) throw std::length_error("rl_engine: a token is too wide");
    blocks = ceil_div(heads * threads, kThreads);
  }

  RL_DEVICE uint32_t token() const { return blockIdx.x / blocks; }
  RL_DEVICE uint32_t head() const { return place() / threads; }
  RL_DEVICE uint32_t piece() const { return place() % threads; }
  RL_DEVICE uint32_t place() const { return blockIdx.x % blocks * kThreads + threadIdx.x; }

  // Over this thread's run. Every lane of the warp must call it.
  template <class T>
  RL_DEVICE T sum(T value) const {
    for (int span = lanes / 2; span > 0; span /= 2) value = value + shuffle(value, lane() ^ span);
    return value;
  }
};

template <class T>
struct Two {
  T low, high;
};

struct Piece : Two<Span> {
  bool turns;
};

RL_DEVICE Piece piece_at(const Rotation& r, const Layout& layout, uint32_t index) {
  const bool turns = index < layout.turning;
  const int64_t half = r.width / 2;
  const int64_t low =
      turns ? int64_t{index} * kEight : r.width + int64_t{index - layout.turning} * 2 * kEight;
  const Span first(low, turns ? half : r.dim);
  return {{first, Span(low + (turns ? half : kEight), turns ? r.width : r.dim)}, turns};
}

RL_DEVICE Two<Stored> fetch(InputRows x, int64_t row, Piece p) {
  return {fetch(x, row, p.low), fetch(x, row, p.high)};
}

RL_DEVICE Two<Floats> widen(Two<Stored> x, DType dtype) {
  return {widen(x.low, dtype), widen(x.high, dtype)};
}

RL_DEVICE Two<Floats> gains(Two<Stored> w, DType dtype, float offset) {
  return {gains(w.low, dtype, offset), gains(w.high, dtype, offset)};
}

RL_DEVICE void put(OutputRows out, int64_t start, Piece p, Two<Floats> x) {
  put(out, start, p.low, x.low);
  put(out, start, p.high, x.high);
}

template <class Void>
RL_DEVICE StridedHeads<Void> either(bool first, StridedHeads<Void> a, StridedHeads<Void> b) {
  return {first ? a.data : b.data, first ? a.token_stride : b.token_stride,
          first ? a.head_stride : b.head_stride};
}

RL_DEVICE RotaryHeads either(bool first, RotaryHeads a, RotaryHeads b) {
  return {first ? a.heads : b.heads, either(first, a.x, b.x),
          gpu::either(first, a.weight, b.weight), either(first, a.out, b.out)};
}

RL_DEVICE RotaryGradients either(bool first, RotaryGradients a, RotaryGradients b) {
  return {first ? a.heads : b.heads,
          either(first, a.x, b.x),
          gpu::either(first, a.weight, b.weight),
          either(first, a.d_out, b.d_out),
          gpu::either(first, a.d_x, b.d_x),
          gpu::either(first, a.d_weight, b.d_weight)};
}

// One head of every token, as rows. It is absent unless it `exists`.
RL_DEVICE InputRows rows_of(StridedHeads<const void> x, DType dtype, int64_t head, bool exists) {
  if (!exists || !x.data) return {nullptr, dtype, 0};
  const int64_t bytes = head * x.head_stride * element_bytes(dtype);
  return {static_cast<const char*>(x.data) + bytes, dtype, x.token_stride};
}

struct Angles {
  Two<Stored> cos, sin;
};

RL_DEVICE Angles fetch_angles(const Rotation& r, int64_t token, Piece p) {
  return p.turns ? Angles{fetch(r.cos, token, p), fetch(r.sin, token, p)} : Angles{};
}

template <bool Transposed>
RL_DEVICE Two<Floats> rotated(Two<Floats> x, Angles angles, DType dtype) {
  const Two<Floats> cos = widen(angles.cos, dtype), sin = widen(angles.sin, dtype);
  Two<Floats> y;
  RL_UNROLL for (int i = 0; i < kEight; ++i) {
    y.low[i] = fmaf(x.low[i], cos.low[i], x.high[i] * (Transposed ? sin.high[i] : -sin.low[i]));
    y.high[i] = fmaf(x.high[i], cos.high[i], x.low[i] * (Transposed ? -sin.low[i] : sin.high[i]));
  }
  return y;
}

struct Forward {
  Rotation rotation;
  RotaryHeads q, k, v;  // The values have no heads unless there is a cache.
  const int64_t* slots;
  int64_t capacity;
  Layout layout;
};

__global__ void __launch_bounds__(kThreads) rotary_forward(const Forward a) {
  const Rotation& r = a.rotation;
  const int64_t token = a.layout.token(), slot = a.slots ? a.slots[token] : token;
  int64_t head = a.layout.head();
  const bool is_query = head < a.q.heads, is_value = head >= a.q.heads + a.k.heads;
  const RotaryHeads kind = either(is_query, a.q, either(is_value, a.v, a.k));
  head -= is_query ? 0 : is_value ? a.q.heads + a.k.heads : a.q.heads;

  const uint32_t mine = a.layout.piece();
  Piece piece = piece_at(r, a.layout, mine);
  piece.turns &= !is_value;
  const InputRows rows = rows_of(kind.x, r.dtype, head, head < kind.heads);
  const Two<Stored> stored = fetch(rows, token, piece), weight = fetch(kind.weight, 0, piece);
  const Angles angles = fetch_angles(r, token, piece);
  Two<Floats> x = widen(stored, r.dtype);

  if (a.q.weight.data || a.k.weight.data) {
    float squares = add_squares(add_squares(0, x.low), x.high);
    RL_NO_UNROLL for (uint32_t i = mine % a.layout.lanes; i < a.layout.threads;
                      i += a.layout.lanes) {
      if (i == mine) continue;
      const Two<Floats> other = widen(fetch(rows, token, piece_at(r, a.layout, i)), r.dtype);
      squares = add_squares(add_squares(squares, other.low), other.high);
    }
    const float factor = inverse_rms(a.layout.sum(squares), r.dim, r.eps);
    if (kind.weight.data) {
      const Two<Floats> gain = gains(weight, kind.weight.dtype, r.offset);
      x = {normalized(x.low, factor, gain.low), normalized(x.high, factor, gain.high)};
    }
  }
  if (piece.turns) x = rotated<false>(x, angles, r.cos.dtype);
  const bool has_place = is_query || !a.slots || (slot >= 0 && slot < a.capacity);
  if (!rows.data || !has_place) return;
  put({kind.out.data, r.dtype}, kind.out.offset(is_query ? token : slot, head), piece, x);
}

struct Backward : RotaryBackward {
  Layout layout;
  int64_t step;                 // A thread takes tokens this far apart,
  OutputRows q_parts, k_parts;  // and writes their share of a weight's gradient to these.
};

// The gradient of the rotation's input.
RL_DEVICE Two<Floats> unrotated(const Rotation& r, InputRows d_out, int64_t token, Piece p) {
  const Two<Stored> stored = fetch(d_out, token, p);
  const Angles angles = fetch_angles(r, token, p);
  const Two<Floats> d = widen(stored, r.dtype);
  return p.turns ? rotated<true>(d, angles, r.cos.dtype) : d;
}

RL_DEVICE TwoSums add_moments(TwoSums sums, Two<Floats> x, Two<Floats> d, Two<Floats> gain) {
  return add_moments(add_moments(sums, x.low, d.low, gain.low), x.high, d.high, gain.high);
}

// Without a norm it needs far fewer registers.
template <bool Normed>
__global__ void __launch_bounds__(kThreads, 1) rotary_backward(const Backward a) {
  const Rotation& r = a.rotation;
  const bool is_query = a.layout.head() < a.q.heads;
  const RotaryGradients kind = either(is_query, a.q, a.k);
  const int64_t head = a.layout.head() - (is_query ? 0 : a.q.heads), first = a.layout.token();
  const bool exists = head < kind.heads;
  const InputRows rows = rows_of(kind.x, r.dtype, head, exists);
  const InputRows d_out = rows_of(kind.d_out, r.dtype, head, exists);
  const uint32_t mine = a.layout.piece();
  const Piece piece = piece_at(r, a.layout, mine);
  const auto gain_at = [&](Piece p) {
    return gains(fetch(kind.weight, 0, p), kind.weight.dtype, r.offset);
  };
  Two<Floats> d_weight = {};

  for (int64_t token = first; token < r.tokens; token += a.step) {
    TwoSums moments = {};
    RL_NO_UNROLL for (uint32_t i = mine % a.layout.lanes; Normed && i < a.layout.threads;
                      i += a.layout.lanes) {
      if (i == mine) continue;
      const Piece p = piece_at(r, a.layout, i);
      const Two<Floats> d = unrotated(r, d_out, token, p);
      moments = add_moments(moments, widen(fetch(rows, token, p), r.dtype), d, gain_at(p));
    }
    const Two<Stored> stored = Normed ? fetch(rows, token, piece) : Two<Stored>{};
    Two<Floats> d = unrotated(r, d_out, token, piece);
    if constexpr (Normed) {
      const Two<Floats> x = widen(stored, r.dtype), gain = gain_at(piece);
      const NormSlope slope(a.layout.sum(add_moments(moments, x, d, gain)), r.dim, r.eps);
      if (kind.weight.data) {
        d = {slope.apply(x.low, d.low, gain.low, d_weight.low),
             slope.apply(x.high, d.high, gain.high, d_weight.high)};
      }
    }
    if (exists) put({kind.d_x.data, r.dtype}, (token * kind.heads + head) * r.dim, piece, d);
  }
  if (Normed && exists) {
    put(gpu::either(is_query, a.q_parts, a.k_parts), (first * kind.heads + head) * r.dim, piece,
        d_weight);
  }
}

}  // namespace

void run(const RotaryForward& a, const Context& context) {
  const RotaryHeads v = a.slots ? RotaryHeads{a.k.heads, a.v, {}, a.values} : RotaryHeads{};
  const Layout layout(a.rotation, a.q.heads + a.k.heads + v.heads);
  launch(rotary_forward, {a.rotation.tokens * layout.blocks, kThreads}, context,
         Forward{a.rotation, a.q, a.k, v, a.slots, a.capacity, layout});
}

void run(const RotaryBackward& a, const Context& context) {
  const Rotation& r = a.rotation;
  const Layout layout(r, a.q.heads + a.k.heads);
  const int64_t enough = ceil_div(kSummingThreads, int64_t{kThreads} * layout.blocks);
  const int64_t step = a.q.d_weight.data || a.k.d_weight.data ? least(r.tokens, enough) : r.tokens;
  const Parts q = parts_for(a.q.d_weight, step * a.q.heads, r.dim, context);
  const Parts k = parts_for(a.k.d_weight, step * a.k.heads, r.dim, context);
  launch(a.q.weight.data || a.k.weight.data ? rotary_backward<true> : rotary_backward<false>,
         {step * layout.blocks, kThreads}, context, Backward{a, layout, step, q.rows, k.rows});
  sum_parts(q, k, r.dim, context);
}

}  // namespace rl::gpu

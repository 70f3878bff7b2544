// Forward and backward read each head once from memory and write it once, and are bound by that.
// One thread takes all the heads of a token, which share its row of each table.
#include "cpu/norm.h"

namespace rl::RL_ISA {
namespace {

// One token's rows of the tables in fp32, and room for one head. They are in the thread's scratch.
struct Turn {
  int64_t half, dim;
  float *cos, *sin, *head;

  Turn(const Rotation& rotation, int64_t token) : half(rotation.width / 2), dim(rotation.dim) {
    const int64_t pitch = round_up(dim, 16);
    cos = scratch(3 * pitch), sin = cos + pitch, head = sin + pitch;
    if (!half) return;
    read(rotation.cos.data, rotation.cos.dtype, token * rotation.cos.stride, 1, 2 * half, cos);
    read(rotation.sin.data, rotation.sin.dtype, token * rotation.sin.stride, 1, 2 * half, sin);
  }
};

// Writes the rotation, or its transpose, of the head whose values are value(i, n).
template <bool Transposed, class Value, class Out>
RL_INLINE void rotate(const Turn turn, const Value& value, Out* out) {
  const int64_t half = turn.half;
  each_vector(half, [&](int64_t i, int64_t n) RL_BODY {
    const Vec first = value(i, n), second = value(half + i, n);
    const Vec low = -load(turn.sin + i, n), high = load(turn.sin + half + i, n);
    const Vec to_first = second * (Transposed ? high : low);
    const Vec to_second = first * (Transposed ? low : high);
    store(out + i, fma(first, load(turn.cos + i, n), to_first), n);
    store(out + half + i, fma(second, load(turn.cos + half + i, n), to_second), n);
  });
  each_vector(turn.dim - 2 * half, [&](int64_t i, int64_t n) RL_BODY {
    store(out + 2 * half + i, value(2 * half + i, n), n);
  });
}

template <bool Transposed, class T, class Out>
void rotate_head(const Turn& turn, const T* x, Out* out) {
  rotate<Transposed>(turn, [x](int64_t i, int64_t n) RL_BODY { return load(x + i, n); }, out);
}

template <class T>
const T* head_of(const StridedHeads<const void>& x, int64_t token, int64_t head) {
  return static_cast<const T*>(x.data) + x.offset(token, head);
}

template <class T>
T* head_of(const StridedHeads<void>& x, int64_t token, int64_t head) {
  return static_cast<T*>(x.data) + x.offset(token, head);
}

// The heads of `token` go to `row` of the output.
template <class T>
void forward_heads(const RotaryHeads& a, const Turn& turn, const float* gains, float eps,
                   int64_t token, int64_t row) {
  // A head's inverse RMS is one long chain, so several are found together, where they overlap.
  constexpr int64_t kTogether = 8;
  float inverse[kTogether];
  for (int64_t head = 0; head < a.heads; ++head) {
    const T* x = head_of<T>(a.x, token, head);
    T* out = head_of<T>(a.out, row, head);
    if (!gains) {
      rotate_head<false>(turn, x, out);
      continue;
    }
    for (int64_t j = 0; head % kTogether == 0 && j < std::min(kTogether, a.heads - head); ++j) {
      inverse[j] = inverse_rms(head_of<T>(a.x, token, head + j), turn.dim, eps);
    }
    const float r = inverse[head % kTogether];
    const auto normed = [=](int64_t i, int64_t n)
                            RL_BODY { return load(x + i, n) * r * load(gains + i, n); };
    rotate<false>(turn, normed, out);
  }
}

template <class T>
void backward_heads(const RotaryGradients& a, const Turn& turn, const float* gains, float eps,
                    int64_t token, float* d_weight) {
  for (int64_t head = 0; head < a.heads; ++head) {
    const T* d_out = head_of<T>(a.d_out, token, head);
    T* d_x = static_cast<T*>(a.d_x.data);
    if (d_x) d_x += (token * a.heads + head) * turn.dim;
    if (!gains) {
      if (d_x) rotate_head<true>(turn, d_out, d_x);
      continue;
    }
    rotate_head<true>(turn, d_out, turn.head);
    const RowGradient<T, float> gradient(head_of<T>(a.x, token, head), turn.head, gains, turn.dim,
                                         eps);
    if (d_x) gradient.write(nullptr, d_x);
    if (a.d_weight.data) gradient.add_to(d_weight);
  }
}

}  // namespace

void run(const RotaryForward& a, const Context& context) {
  const Rotation& rotation = a.rotation;
  const auto q_gains = gains_of(a.q.weight, rotation.dim, rotation.offset);
  const auto k_gains = gains_of(a.k.weight, rotation.dim, rotation.offset);
  parallel(context, rotation.tokens, (a.q.heads + a.k.heads) * rotation.dim, [&](int64_t token) {
    with_type(rotation.dtype, [&](auto type) {
      using T = decltype(type);
      const Turn turn(rotation, token);
      forward_heads<T>(a.q, turn, q_gains.get(), rotation.eps, token, token);
      const int64_t row = a.slots ? a.slots[token] : token;
      if (a.slots && (row < 0 || row >= a.capacity)) return;
      forward_heads<T>(a.k, turn, k_gains.get(), rotation.eps, token, row);
      for (int64_t head = 0; a.slots && head < a.k.heads; ++head) {
        std::memmove(head_of<T>(a.values, row, head), head_of<T>(a.v, token, head),
                     rotation.dim * sizeof(T));
      }
    });
  });
}

void run(const RotaryBackward& a, const Context& context) {
  const Rotation& rotation = a.rotation;
  const int64_t dim = rotation.dim, cost = (a.q.heads + a.k.heads) * dim;
  const auto q_gains = gains_of(a.q.weight, dim, rotation.offset);
  const auto k_gains = gains_of(a.k.weight, dim, rotation.offset);
  // `sums` is the gradient of the queries' weight, followed by that of the keys'.
  const auto body = [&](int64_t token, float* sums) {
    with_type(rotation.dtype, [&](auto type) {
      using T = decltype(type);
      const Turn turn(rotation, token);
      backward_heads<T>(a.q, turn, q_gains.get(), rotation.eps, token, sums);
      backward_heads<T>(a.k, turn, k_gains.get(), rotation.eps, token, sums ? sums + dim : nullptr);
    });
  };
  const OutputRows &d_q = a.q.d_weight, &d_k = a.k.d_weight;
  if (!d_q.data && !d_k.data) {
    return parallel(context, rotation.tokens, cost, [&](int64_t token) { body(token, nullptr); });
  }
  const auto totals = sum_over_rows(context, rotation.tokens, cost, 2 * dim, body);
  if (d_q.data) write(totals.get(), dim, d_q.data, d_q.dtype, 0);
  if (d_k.data) write(totals.get() + dim, dim, d_k.data, d_k.dtype, 0);
}

}  // namespace rl::RL_ISA

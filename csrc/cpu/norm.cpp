// Forward and backward read each input once from memory and write each output once; a row's later
// passes find it in the cache. Both are bound by memory. One thread takes a whole row.
#include "cpu/norm.h"

#include <type_traits>

namespace rl::RL_ISA {
namespace {

template <class X, class Out>
void scale_row(const X* x, float r, const float* gains, int64_t width, Out* out) {
  each_vector(width, [&](int64_t i, int64_t n)
                         RL_BODY { store(out + i, load(x + i, n) * r * load(gains + i, n), n); });
}

// Writes the sum, and gives its inverse RMS after rounding.
template <class X, class Residual, class Sum>
float add_row(const X* x, const Residual* residual, int64_t width, float eps, Sum* sum) {
  Dot squares;
  each_vector(width, [&](int64_t i, int64_t n) RL_BODY {
    store(sum + i, load(x + i, n) + load(residual + i, n), n);
    const Vec rounded = load(sum + i, n);
    squares.add(rounded, rounded);
  });
  return inverse_rms(squares, width, eps);
}

void forward_row(const NormForward& a, const float* gains, int64_t row) {
  const int64_t width = a.in.width;
  const auto finish = [&](const auto* x, float r) {
    with_row(a.out, row, width, [&](auto* out) { scale_row(x, r, gains, width, out); });
  };
  with_row(a.in.x, row, [&](auto* x) {
    if (!a.residual.data) return finish(x, inverse_rms(x, width, a.in.eps));
    with_row(a.residual, row, [&](auto* residual) {
      using X = std::decay_t<decltype(*x)>;
      using Sum = std::conditional_t<std::is_same_v<decltype(x), decltype(residual)>, X, float>;
      Sum* sum = static_cast<Sum*>(a.sum.data) + row * width;
      finish(sum, add_row(x, residual, width, a.in.eps, sum));
    });
  });
}

template <class X, class D>
void backward_row(const NormBackward& a, const X* x, const D* d_out, const float* gains,
                  int64_t row, float* d_weight) {
  const RowGradient gradient(x, d_out, gains, a.in.width, a.in.eps);
  const X* d_sum = static_cast<const X*>(a.d_sum.data);
  if (d_sum) d_sum += row * a.d_sum.stride;
  for (const OutputRows& to : {a.d_x, a.d_copy}) {
    if (to.data) with_row(to, row, a.in.width, [&](auto* d_x) { gradient.write(d_sum, d_x); });
  }
  if (d_weight) gradient.add_to(d_weight);
}

}  // namespace

void run(const NormForward& a, const Context& context) {
  const auto gains = gains_of(a.in.weight, a.in.width, a.in.offset);
  parallel(context, a.in.rows, a.in.width, [&](int64_t row) { forward_row(a, gains.get(), row); });
}

void run(const NormBackward& a, const Context& context) {
  const int64_t rows = a.in.rows, width = a.in.width;
  const auto gains = gains_of(a.in.weight, width, a.in.offset);
  const auto body = [&](int64_t row, float* d_weight) {
    with_row(a.in.x, row, [&](auto* x) {
      with_row(a.d_out, row,
               [&](auto* d_out) { backward_row(a, x, d_out, gains.get(), row, d_weight); });
    });
  };
  if (!a.d_weight.data) {
    return parallel(context, rows, width, [&](int64_t row) { body(row, nullptr); });
  }
  const auto totals = sum_over_rows(context, rows, width, width, body);
  write(totals.get(), width, a.d_weight.data, a.d_weight.dtype, 0);
}

}  // namespace rl::RL_ISA

// Each element is read once and written once; bound by memory, or with few rows by one round trip
// to it. A block holds a row in registers across its reduction. A row too wide for that is cut into
// slices, and the block of each also reads the others, mostly from the L2 cache.
#include "gpu/norm.cuh"

namespace rl::gpu {
namespace {

constexpr int kDepth = 2;  // spans to a thread
constexpr int kMaxThreads = 512, kMaxSumThreads = 1024;

// The width alone decides which thread takes which column, so a row's bits are its own.
struct Layout {
  int threads;
  uint32_t slices;

  explicit Layout(int64_t width)
      : threads(threads_for(width, kDepth * kEight, kMaxThreads)),
        slices(ceil_div(width, threads * kDepth * kEight)) {}
};

RL_DEVICE Span span_of(int64_t slice, int depth, int64_t width) {
  return {((slice * kDepth + depth) * blockDim.x + threadIdx.x) * kEight, width};
}

struct Forward : NormForward {
  uint32_t slices;
};

// The norm's input, from x and the residual.
RL_DEVICE Floats input_of(const Forward& a, Stored x, Stored residual) {
  Floats sum = widen(x, a.in.x.dtype);
  if (!a.residual.data) return sum;
  const Floats other = widen(residual, a.residual.dtype);
  RL_UNROLL for (int i = 0; i < kEight; ++i) sum[i] += other[i];
  return widen(narrow(sum, a.sum.dtype), a.sum.dtype);
}

__global__ void __launch_bounds__(kMaxThreads, 2) norm_forward(const Forward a) {
  const int64_t row = blockIdx.x / a.slices, width = a.in.width;
  const uint32_t slice = blockIdx.x % a.slices;
  Stored stored[kDepth], residual[kDepth], weight[kDepth];
  RL_UNROLL for (int d = 0; d < kDepth; ++d) {
    const Span span = span_of(slice, d, width);
    stored[d] = fetch(a.in.x, row, span);
    residual[d] = fetch(a.residual, row, span);
    weight[d] = fetch(a.in.weight, 0, span);
  }
  Floats x[kDepth];
  float squares = 0;
  RL_UNROLL for (int d = 0; d < kDepth; ++d) {
    x[d] = input_of(a, stored[d], residual[d]);
    put(a.sum, row * width, span_of(slice, d, width), x[d]);
    squares = add_squares(squares, x[d]);
  }
  RL_NO_UNROLL for (uint32_t other = 0; other < a.slices * kDepth; ++other) {
    if (other / kDepth == slice) continue;
    const Span span = span_of(0, other, width);
    const Floats y = input_of(a, fetch(a.in.x, row, span), fetch(a.residual, row, span));
    squares = add_squares(squares, y);
  }
  const float r = inverse_rms(block_reduce(squares, Add{}), width, a.in.eps);
  RL_UNROLL for (int d = 0; d < kDepth; ++d) {
    const Floats gain = gains(weight[d], a.in.weight.dtype, a.in.offset);
    put(a.out, row * width, span_of(slice, d, width), normalized(x[d], r, gain));
  }
}

struct Backward : NormBackward {
  uint32_t slices;
  int64_t step;      // A block takes rows this far apart,
  OutputRows parts;  // and writes their share of the weight's gradient to one row of this.
};

__global__ void __launch_bounds__(kMaxThreads, 1) norm_backward(const Backward a) {
  const Norm& in = a.in;
  const uint32_t first = blockIdx.x / a.slices, slice = blockIdx.x % a.slices;
  const auto gain_at = [&](Span span) {
    return gains(fetch(in.weight, 0, span), in.weight.dtype, in.offset);
  };
  Floats gain[kDepth], d_weight[kDepth] = {};
  RL_UNROLL for (int d = 0; d < kDepth; ++d) gain[d] = gain_at(span_of(slice, d, in.width));

  for (int64_t row = first; row < in.rows; row += a.step) {
    TwoSums moments = {};
    RL_NO_UNROLL for (uint32_t other = 0; other < a.slices * kDepth; ++other) {
      if (other / kDepth == slice) continue;
      const Span span = span_of(0, other, in.width);
      moments = add_moments(moments, widen(fetch(in.x, row, span), in.x.dtype),
                            widen(fetch(a.d_out, row, span), a.d_out.dtype), gain_at(span));
    }
    Stored stored[kDepth], upstream[kDepth], d_sum[kDepth];
    RL_UNROLL for (int d = 0; d < kDepth; ++d) {
      const Span span = span_of(slice, d, in.width);
      stored[d] = fetch(in.x, row, span);
      upstream[d] = fetch(a.d_out, row, span);
      d_sum[d] = fetch(a.d_sum, row, span);
    }
    Floats x[kDepth], d_out[kDepth];
    RL_UNROLL for (int d = 0; d < kDepth; ++d) {
      x[d] = widen(stored[d], in.x.dtype), d_out[d] = widen(upstream[d], a.d_out.dtype);
      moments = add_moments(moments, x[d], d_out[d], gain[d]);
    }
    const NormSlope slope(block_reduce(moments, Add{}), in.width, in.eps);
    RL_UNROLL for (int d = 0; d < kDepth; ++d) {
      Floats d_x = slope.apply(x[d], d_out[d], gain[d], d_weight[d]);
      const Floats passed = widen(d_sum[d], in.x.dtype);
      RL_UNROLL for (int i = 0; i < kEight; ++i) d_x[i] += passed[i];
      put(a.d_x, row * in.width, span_of(slice, d, in.width), d_x);
      put(a.d_copy, row * in.width, span_of(slice, d, in.width), d_x);
    }
  }
  RL_UNROLL for (int d = 0; d < kDepth; ++d) {
    put(a.parts, first * in.width, span_of(slice, d, in.width), d_weight[d]);
  }
}

struct Sum {
  Parts first, second;
  int64_t width;
  uint32_t spans;  // of a weight
};

// A block to each span of each weight.
__global__ void __launch_bounds__(kMaxSumThreads) weight_gradients(const Sum a) {
  const bool first = blockIdx.x < a.spans;
  const Parts parts{either(first, a.first.rows, a.second.rows),
                    first ? a.first.count : a.second.count,
                    either(first, a.first.total, a.second.total)};
  const Span span(int64_t{blockIdx.x % a.spans} * kEight, a.width);
  Floats total = {};
  for (int64_t part = threadIdx.x; part < parts.count; part += blockDim.x) {
    const Stored stored = fetch(parts.rows.data, DType::kFloat32, part * a.width, span);
    const Floats x = widen(stored, DType::kFloat32);
    RL_UNROLL for (int i = 0; i < kEight; ++i) total[i] += x[i];
  }
  RL_UNROLL for (int i = 0; i < kEight; i += 2) {
    const TwoSums sums = block_reduce(TwoSums{total[i], total[i + 1]}, Add{});
    total[i] = sums.first, total[i + 1] = sums.second;
  }
  if (threadIdx.x == 0) put(parts.total, 0, span, total);
}

}  // namespace

void sum_parts(Parts first, Parts second, int64_t width, const Context& context) {
  if (first.count == 0) first = second, second = {};
  const int64_t weights = (first.count > 0) + (second.count > 0);
  const uint32_t spans = ceil_div(width, kEight);
  const int threads = threads_for(most(first.count, second.count), 4, kMaxSumThreads);
  launch(weight_gradients, {weights * spans, threads, sizeof(Slots)}, context,
         Sum{first, second, width, spans});
}

void run(const NormForward& a, const Context& context) {
  const Layout layout(a.in.width);
  launch(norm_forward, {a.in.rows * layout.slices, layout.threads, sizeof(Slots)}, context,
         Forward{a, layout.slices});
}

void run(const NormBackward& a, const Context& context) {
  const Layout layout(a.in.width);
  const int64_t enough = ceil_div(kSummingThreads, int64_t{layout.threads} * layout.slices);
  const int64_t step = a.d_weight.data ? least(a.in.rows, enough) : a.in.rows;
  const Parts parts = parts_for(a.d_weight, step, a.in.width, context);
  launch(norm_backward, {step * layout.slices, layout.threads, sizeof(Slots)}, context,
         Backward{a, layout.slices, step, parts.rows});
  sum_parts(parts, {}, a.in.width, context);
}

}  // namespace rl::gpu

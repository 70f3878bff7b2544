// Forward reads two tensors and writes one; backward reads three and writes two. Both are bound by
// memory. A thread takes eight columns, so that even a few rows make many blocks.
#include "gpu/rows.cuh"

namespace rl::gpu {
namespace {

constexpr int kMaxThreads = 128;

// Each activation is x * cdf(x), so its slope is cdf + x * density.
struct Distribution {
  float cdf, density;
};

// Both come from the smaller tail, so nothing overflows and the density is exactly 0 far out.
RL_DEVICE Distribution logistic(float x) {
  const float e = fast_exp2(-fabsf(x) * kLog2e), large = fast_reciprocal(1.0f + e);
  return {x < 0 ? e * large : large, e * large * large};
}

// (1 + tanh u) / 2 is the logistic function of 2 u.
RL_DEVICE Distribution nearly_normal(float x) {
  constexpr float kLinear = 1.5957691216057308f, kCubic = 0.044715f * kLinear;
  const float square = fminf(x * x, 400.0f);
  const Distribution d = logistic(x * fmaf(square, kCubic, kLinear));
  return {d.cdf, d.density * fmaf(square, 3 * kCubic, kLinear)};
}

RL_DEVICE Distribution normal(float x) {
  constexpr float kRootHalf = 0.7071067811865476f, kPeak = 0.3989422804014327f;
  return {0.5f * erfcf(-x * kRootHalf), kPeak * fast_exp2(-0.5f * kLog2e * x * x)};
}

RL_DEVICE void evaluate(Gate activation, Floats x, Distribution (&at)[kEight]) {
  if (activation == Gate::kSilu) {
    RL_UNROLL for (int i = 0; i < kEight; ++i) at[i] = logistic(x[i]);
  } else if (activation == Gate::kGeluTanh) {
    RL_UNROLL for (int i = 0; i < kEight; ++i) at[i] = nearly_normal(x[i]);
  } else {
    RL_UNROLL for (int i = 0; i < kEight; ++i) at[i] = normal(x[i]);
  }
}

template <class Args>
struct Sliced : Args {
  uint32_t slices;  // blocks to a row

  RL_DEVICE int64_t row() const { return blockIdx.x / slices; }
  RL_DEVICE Span span() const {
    return {(int64_t{blockIdx.x % slices} * blockDim.x + threadIdx.x) * kEight, this->in.width};
  }
};

__global__ void __launch_bounds__(kMaxThreads) gated_forward(const Sliced<GatedForward> a) {
  const int64_t row = a.row();
  const Span span = a.span();
  const Stored gate = fetch(a.in.gate, row, span), up = fetch(a.in.up, row, span);
  const Floats x = widen(gate, a.in.gate.dtype);
  Floats y = widen(up, a.in.gate.dtype);
  Distribution at[kEight];
  evaluate(a.in.activation, x, at);
  RL_UNROLL for (int i = 0; i < kEight; ++i) y[i] *= x[i] * at[i].cdf;
  put(a.out, row * a.in.width, span, y);
}

__global__ void __launch_bounds__(kMaxThreads) gated_backward(const Sliced<GatedBackward> a) {
  const int64_t row = a.row();
  const Span span = a.span();
  const DType dtype = a.in.gate.dtype;
  const Stored gate = fetch(a.in.gate, row, span), upstream = fetch(a.d_out, row, span);
  const Stored up = a.d_gate.data ? fetch(a.in.up, row, span) : Stored{};
  const Floats x = widen(gate, dtype);
  Floats d_gate = widen(up, dtype), d_up = widen(upstream, dtype);
  Distribution at[kEight];
  evaluate(a.in.activation, x, at);
  RL_UNROLL for (int i = 0; i < kEight; ++i) {
    d_gate[i] = fmaf(x[i], at[i].density, at[i].cdf) * d_gate[i] * d_up[i];
    d_up[i] *= x[i] * at[i].cdf;
  }
  put(a.d_gate, row * a.in.width, span, d_gate);
  put(a.d_up, row * a.in.width, span, d_up);
}

template <class Args>
void launch_slices(void (*kernel)(Sliced<Args>), const Args& a, const Context& context) {
  const int threads = threads_for(a.in.width, kEight, kMaxThreads);
  const uint32_t slices = ceil_div(a.in.width, threads * kEight);
  launch(kernel, {a.in.rows * slices, threads}, context, Sliced<Args>{a, slices});
}

}  // namespace

void run(const GatedForward& a, const Context& context) {
  launch_slices(gated_forward, a, context);
}

void run(const GatedBackward& a, const Context& context) {
  launch_slices(gated_backward, a, context);
}

}  // namespace rl::gpu

// The step reads and writes each state once, and is bound by that. A block takes 64 columns of one
// head's state, and keeps their first 128 rows in registers. Any further rows are read again, from
// the cache. The result is exp(g) S^T q + (k . q) u with the old S, so one round of sums is enough.
#include "gpu/elements.cuh"

namespace rl::gpu {
namespace {

constexpr int kColumns = 4, kAcross = 16;  // of a thread; threads side by side
constexpr int kDown = 16, kKept = 8;       // threads above each other; rows that each keeps
constexpr int kThreads = kAcross * kDown;

using Columns = Pack<float, kColumns>;

struct Sums {
  Columns with_k, with_q;  // S^T k and S^T q
  float kk, qq, kq;
};

struct Partials {
  Columns with_k[kDown][kAcross], with_q[kDown][kAcross];
  Columns dots[kDown];
};

RL_DEVICE void add_row(Sums& sums, Columns row, float q, float k) {
  RL_UNROLL for (int c = 0; c < kColumns; ++c) {
    sums.with_k.values[c] = fmaf(k, row.values[c], sums.with_k.values[c]);
    sums.with_q.values[c] = fmaf(q, row.values[c], sums.with_q.values[c]);
  }
  sums.kk = fmaf(k, k, sums.kk), sums.qq = fmaf(q, q, sums.qq), sums.kq = fmaf(k, q, sums.kq);
}

// Over the threads above each other, in order. Each of them gets the result.
RL_DEVICE Sums sum_down(Sums own, int down, int across) {
  Partials& partials = shared<Partials>();
  partials.with_k[down][across] = own.with_k, partials.with_q[down][across] = own.with_q;
  if (across == 0) partials.dots[down] = {{own.kk, own.qq, own.kq, 0.0f}};
  __syncthreads();
  Sums sums = {};
  _Pragma("unroll 2") for (int d = 0; d < kDown; ++d) {
    const Columns with_k = partials.with_k[d][across], with_q = partials.with_q[d][across];
    const Columns dots = partials.dots[d];
    RL_UNROLL for (int c = 0; c < kColumns; ++c) {
      sums.with_k.values[c] += with_k.values[c], sums.with_q.values[c] += with_q.values[c];
    }
    sums.kk += dots.values[0], sums.qq += dots.values[1], sums.kq += dots.values[2];
  }
  return sums;
}

struct Sliced : DeltaStep {
  uint32_t slices;  // blocks to a head
};

__global__ void __launch_bounds__(kThreads) delta_step(const Sliced a) {
  const uint32_t task = blockIdx.x / a.slices, heads = a.heads, group = a.group;
  const int64_t row = task / heads, head = task % heads, key_head = task % heads / group;
  const int down = threadIdx.x / kAcross, across = threadIdx.x % kAcross;
  const int64_t column = (int64_t{blockIdx.x % a.slices} * kAcross + across) * kColumns;
  const int64_t width = a.value_dim, place = task * width + column;
  const int count = least<int64_t>(width - column, kColumns);  // may be 0 or less
  float out[kColumns] = {};
  if (a.pool.is_padding(row)) {
    if (down == 0) put_some(a.out, place, count, out);
    return;
  }
  float* state = a.pool.of(row) + head * a.key_dim * width + column;
  const int64_t q_at = a.q.offset(row, key_head), k_at = a.k.offset(row, key_head);

  Columns kept[kKept];
  uint32_t q[kKept], k[kKept], v[kColumns];
  RL_UNROLL for (int i = 0; i < kKept; ++i) {
    const int r = down + i * kDown;
    kept[i] = load<kColumns>(state + r * width, 1, r < a.key_dim ? count : 0);
    q[i] = fetch_one(a.q.data, a.q.dtype, q_at + r, r < a.key_dim);
    k[i] = fetch_one(a.k.data, a.k.dtype, k_at + r, r < a.key_dim);
  }
  RL_UNROLL for (int c = 0; c < kColumns; ++c) {
    v[c] = fetch_one(a.v.data, a.v.dtype, a.v.offset(row, head) + column + c, c < count);
  }
  const uint32_t g = fetch_one(a.g.data, a.g.dtype, a.g.offset(row, head));
  const bool is_delta = a.beta.data != nullptr;
  const uint32_t beta = fetch_one(a.beta.data, a.beta.dtype, a.beta.offset(row, head), is_delta);

  Sums sums = {};
  RL_UNROLL for (int i = 0; i < kKept; ++i) {
    add_row(sums, kept[i], widen_one(q[i], a.q.dtype), widen_one(k[i], a.k.dtype));
  }
  RL_NO_UNROLL for (int64_t r = down + kKept * kDown; r < a.key_dim; r += kDown) {
    add_row(sums, load<kColumns>(state + r * width, 1, count),
            widen_one(fetch_one(a.q.data, a.q.dtype, q_at + r), a.q.dtype),
            widen_one(fetch_one(a.k.data, a.k.dtype, k_at + r), a.k.dtype));
  }
  sums = sum_down(sums, down, across);

  const float decay = expf(widen_one(g, a.g.dtype));
  const float k_factor = a.normalize ? 1.0f / sqrtf(sums.kk + DeltaStep::kEps) : 1.0f;
  const float q_factor = a.normalize ? a.scale / sqrtf(sums.qq + DeltaStep::kEps) : a.scale;
  float u[kColumns];  // times the factor of k
  RL_UNROLL for (int c = 0; c < kColumns; ++c) {
    u[c] = widen_one(v[c], a.v.dtype);
    if (is_delta) {
      u[c] = widen_one(beta, a.beta.dtype) * fmaf(-decay, k_factor * sums.with_k.values[c], u[c]);
    }
    u[c] *= k_factor;
    out[c] = q_factor * fmaf(decay, sums.with_q.values[c], sums.kq * u[c]);
  }
  if (down == 0) put_some(a.out, place, count, out);

  const auto update = [&](int64_t r, Columns old, uint32_t key) {
    float next[kColumns];
    RL_UNROLL for (int c = 0; c < kColumns; ++c) {
      next[c] = fmaf(decay, old.values[c], widen_one(key, a.k.dtype) * u[c]);
    }
    store(state + r * width, 1, count, next);
  };
  RL_UNROLL for (int i = 0; i < kKept; ++i) {
    if (down + i * kDown < a.key_dim) update(down + i * kDown, kept[i], k[i]);
  }
  RL_NO_UNROLL for (int64_t r = down + kKept * kDown; r < a.key_dim; r += kDown) {
    update(r, load<kColumns>(state + r * width, 1, count),
           fetch_one(a.k.data, a.k.dtype, k_at + r));
  }
}

}  // namespace

void run(const DeltaStep& a, const Context& context) {
  const uint32_t slices = ceil_div(a.value_dim, kAcross * kColumns);
  launch(delta_step, {a.rows * a.heads * slices, kThreads, sizeof(Partials)}, context,
         Sliced{a, slices});
}

}  // namespace rl::gpu

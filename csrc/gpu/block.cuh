// Wide loads and stores, and reductions whose order is fixed.
#pragma once

#include "gpu/platform.cuh"

namespace rl::gpu {

template <class T, int N>
struct alignas(sizeof(T) * N) Pack {
  T values[N];
};

// Elements in 16 bytes.
template <class T>
constexpr int kPack = 16 / sizeof(T);

template <class P>
RL_DEVICE bool aligned_for(const void* address) {
  return reinterpret_cast<uintptr_t>(address) % sizeof(P) == 0;
}

// The first n of from[0], from[stride], ...: in one instruction if they allow it. The rest are 0.
template <int N, class T>
RL_DEVICE Pack<T, N> load(const T* from, int64_t stride, int64_t n) {
  using P = Pack<T, N>;
  if (stride == 1 && n >= N && aligned_for<P>(from)) return *reinterpret_cast<const P*>(from);
  P pack = {};
#pragma unroll
  for (int i = 0; i < N; ++i) {
    if (i < n) pack.values[i] = from[i * stride];
  }
  return pack;
}

template <int N, class T>
RL_DEVICE void store(T* to, int64_t stride, int64_t n, const float (&values)[N]) {
  using P = Pack<T, N>;
  P pack;
#pragma unroll
  for (int i = 0; i < N; i += 2) narrow_pair(values[i], values[i + 1], pack.values + i);
  if (stride == 1 && n >= N && aligned_for<P>(to)) {
    *reinterpret_cast<P*>(to) = pack;
    return;
  }
#pragma unroll
  for (int i = 0; i < N; ++i) {
    if (i < n) to[i * stride] = pack.values[i];
  }
}

struct Add {
  template <class T>
  RL_DEVICE T operator()(T a, T b) const {
    return a + b;
  }
};
struct Max {
  RL_DEVICE float operator()(float a, float b) const { return fmaxf(a, b); }
};
struct Min {
  template <class T>
  RL_DEVICE T operator()(T a, T b) const {
    return least(a, b);
  }
};

// Over each run of Width lanes; all of them get the result.
template <int Width = kWarp, class T, class Combine>
RL_DEVICE T warp_reduce(T value, Combine combine) {
#pragma unroll
  for (int span = Width / 2; span > 0; span /= 2) {
    value = combine(value, shuffle(value, lane() ^ span));
  }
  return value;
}

// Shared memory for the block's reductions.
struct Slots {
  double of_warp[kMaxWarps];
};

// Every thread gets the result. The block's warps are a power of two in number.
template <class T, class Combine>
RL_DEVICE T block_reduce(T value, Combine combine) {
  value = warp_reduce(value, combine);
  T* slots = reinterpret_cast<T*>(shared<Slots>().of_warp);
  __syncthreads();  // The slots may still be being read for the reduction before.
  if (lane() == 0) slots[warp()] = value;
  __syncthreads();
  value = slots[lane() & (warps() - 1)];
  for (int span = warps() / 2; span > 0; span /= 2) {
    value = combine(value, shuffle(value, lane() ^ span));
  }
  return value;
}

// Unlike fminf and fmaxf, this lets NaN through.
RL_DEVICE float clamp(float x, float low, float high) {
  return x < low ? low : x > high ? high : x;
}

// The smallest power of two from 64 to `limit` that gives each thread at most `each` of n.
inline int threads_for(int64_t n, int64_t each, int limit) {
  int threads = 64;
  while (threads < limit && threads * each < n) threads *= 2;
  return threads;
}

}  // namespace rl::gpu

// Eight elements at a time of a tensor whose dtype is known only at run time. The decoder layers'
// kernels mix up to five dtypes, and a branch on each costs less than a template instance for each
// mixture. Fetching is apart from widening, so that all of a thread's loads are in flight together.
#pragma once

#include "gpu/block.cuh"

#define RL_UNROLL _Pragma("unroll")
#define RL_NO_UNROLL _Pragma("unroll 1")

namespace rl::gpu {

constexpr int kEight = 8;

// Threads that fill any GPU about twice. A kernel that sums over rows starts no more.
constexpr int64_t kSummingThreads = 1 << 17;

// Chooses field by field. A choice between references into a kernel's arguments would move all of
// those to the stack.
RL_DEVICE InputRows either(bool first, InputRows a, InputRows b) {
  return {first ? a.data : b.data, first ? a.dtype : b.dtype, first ? a.stride : b.stride};
}

RL_DEVICE OutputRows either(bool first, OutputRows a, OutputRows b) {
  return {first ? a.data : b.data, first ? a.dtype : b.dtype};
}

struct Floats {
  float values[kEight];

  RL_DEVICE float& operator[](int i) { return values[i]; }
  RL_DEVICE float operator[](int i) const { return values[i]; }
};

// Elements as they are in memory. Those of 16 bits fill the first half.
struct Stored {
  using Half = Pack<uint32_t, 4>;
  Half halves[2];

  RL_DEVICE uint32_t& word(int i) { return halves[i / 4].values[i % 4]; }
  RL_DEVICE uint16_t bits(int i) { return word(i / 2) >> i % 2 * 16; }
};

// The elements of a row from `column` on. Only the first `count` exist, which may be none.
struct Span {
  int64_t column;
  int count;

  RL_DEVICE Span(int64_t column, int64_t end)
      : column(column), count(most<int64_t>(least<int64_t>(end - column, kEight), 0)) {}
};

// The hint moves the other paths out of line, since a short kernel waits for its instructions too.
RL_DEVICE bool is_whole(Span span, const void* address) {
  return __builtin_expect(span.count == kEight && aligned_for<Stored::Half>(address), true);
}

// A span of the row that begins at element `start`. What does not exist is 0.
RL_DEVICE Stored fetch(const void* data, DType dtype, int64_t start, Span span) {
  Stored x = {};
  if (!data || span.count == 0) return x;
  const void* from = static_cast<const char*>(data) + (start + span.column) * element_bytes(dtype);
  if (is_whole(span, from)) {
    x.halves[0] = static_cast<const Stored::Half*>(from)[0];
    if (dtype == DType::kFloat32) x.halves[1] = static_cast<const Stored::Half*>(from)[1];
  } else if (dtype == DType::kFloat32) {
    RL_UNROLL for (int i = 0; i < kEight; ++i) {
      if (i < span.count) x.word(i) = static_cast<const uint32_t*>(from)[i];
    }
  } else {
    RL_UNROLL for (int i = 0; i < kEight; ++i) {
      const uint32_t bits = i < span.count ? static_cast<const uint16_t*>(from)[i] : 0;
      x.word(i / 2) |= bits << i % 2 * 16;
    }
  }
  return x;
}

RL_DEVICE Stored fetch(InputRows x, int64_t row, Span span) {
  return fetch(x.data, x.dtype, row * x.stride, span);
}

RL_DEVICE void put(void* data, DType dtype, int64_t start, Span span, Stored x) {
  if (span.count == 0) return;
  void* to = static_cast<char*>(data) + (start + span.column) * element_bytes(dtype);
  if (is_whole(span, to)) {
    static_cast<Stored::Half*>(to)[0] = x.halves[0];
    if (dtype == DType::kFloat32) static_cast<Stored::Half*>(to)[1] = x.halves[1];
  } else if (dtype == DType::kFloat32) {
    RL_UNROLL for (int i = 0; i < kEight; ++i) {
      if (i < span.count) static_cast<uint32_t*>(to)[i] = x.word(i);
    }
  } else {
    RL_UNROLL for (int i = 0; i < kEight; ++i) {
      if (i < span.count) static_cast<uint16_t*>(to)[i] = x.bits(i);
    }
  }
}

RL_DEVICE Floats widen(Stored x, DType dtype) {
  Floats y;
  if (dtype == DType::kFloat32) {
    RL_UNROLL for (int i = 0; i < kEight; ++i) y[i] = bit_cast<float>(x.word(i));
  } else if (dtype == DType::kBFloat16) {
    RL_UNROLL for (int i = 0; i < kEight; ++i) y[i] = widen(BFloat16{x.bits(i)});
  } else {
    RL_UNROLL for (int i = 0; i < kEight; ++i) y[i] = widen(Float16{x.bits(i)});
  }
  return y;
}

template <class T>
RL_DEVICE uint32_t word_of(float low, float high) {
  T pair[2];
  narrow_pair(low, high, pair);
  return pair[0].bits | uint32_t{pair[1].bits} << 16;
}

RL_DEVICE Stored narrow(Floats x, DType dtype) {
  Stored y = {};
  if (dtype == DType::kFloat32) {
    RL_UNROLL for (int i = 0; i < kEight; ++i) y.word(i) = bit_cast<uint32_t>(x[i]);
  } else if (dtype == DType::kBFloat16) {
    RL_UNROLL for (int i = 0; i < 4; ++i) y.word(i) = word_of<BFloat16>(x[2 * i], x[2 * i + 1]);
  } else {
    RL_UNROLL for (int i = 0; i < 4; ++i) y.word(i) = word_of<Float16>(x[2 * i], x[2 * i + 1]);
  }
  return y;
}

// Rounds and writes, unless the output is absent.
RL_DEVICE void put(OutputRows out, int64_t start, Span span, Floats x) {
  if (out.data) put(out.data, out.dtype, start, span, narrow(x, out.dtype));
}

}  // namespace rl::gpu

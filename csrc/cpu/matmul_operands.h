// What the two matrix products share: reading an operand of any dtype and layout, and writing sums.
//
// The tiles multiply 32-bit words. A word is an fp32 value or, where the processor has a bf16 dot
// product, a pair of bf16 values that are neighbours along k. Words are moved about as floats.
#pragma once

#if defined(RL_AVX512)
#include <cpuid.h>
#endif

#include "cpu/convert.h"

namespace rl::RL_ISA {

#if defined(RL_AVX512)
constexpr bool kMayPair = true;

inline bool has_bfloat16_products() {
  static const bool has = [] {
    unsigned a, b, c, d;
    return __get_cpuid_count(7, 1, &a, &b, &c, &d) && (a >> 5 & 1);
  }();
  return has;
}
#else
constexpr bool kMayPair = false;

inline bool has_bfloat16_products() { return false; }
#endif

template <bool Pairs>
RL_INLINE Vec multiply_add(Vec a, Vec b, Vec sum) {
#if defined(RL_AVX512)
  if constexpr (Pairs) {
    // The intrinsic would let the compiler use the extension in code that runs without it.
    asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
  }
#endif
  return fma(a, b, sum);
}

// Unlike splat, this does no arithmetic, which could change a pair's bits.
RL_INLINE Vec broadcast_word(const float* from) {
#if defined(RL_AVX512)
  return _mm512_set1_ps(*from);
#else
  return splat(*from);
#endif
}

RL_INLINE Halves load_halves(const uint16_t* from) {
  Halves h;
  std::memcpy(&h, from, sizeof h);
  return h;
}

// The rows of a, or the columns of b, as lines of words along k.
struct Lines {
  TypedMatrix<const void> x;  // [lines, k]
  int64_t k;
  DType precision;  // what the values are rounded to
  bool pairs;

  Lines(TypedMatrix<const void> matrix, const Matmul& product)
      : x(matrix),
        k(product.k),
        precision(product.a.dtype),
        pairs(precision == DType::kBFloat16 && has_bfloat16_products()) {}

  bool rounds() const { return precision != DType::kFloat32 && precision != x.dtype; }
  int64_t words() const { return pairs ? ceil_div(k, 2) : k; }

  const char* address(int64_t line, int64_t word) const {
    const int64_t offset = x.offset(line, pairs ? 2 * word : word);
    return static_cast<const char*>(x.data) + offset * element_bytes(x.dtype);
  }

  // Whether each line already lies in memory as its words, `pitch()` after the one before.
  bool in_place() const {
    if (k == 0 || x.column_stride != 1 || x.dtype != precision) return false;
    if (!pairs) return x.dtype == DType::kFloat32;
    return k % 2 == 0 && x.row_stride % 2 == 0 && reinterpret_cast<uintptr_t>(x.data) % 4 == 0;
  }
  int64_t pitch() const { return pairs ? x.row_stride / 2 : x.row_stride; }
  const float* at(int64_t line, int64_t word) const {
    return reinterpret_cast<const float*>(address(line, word));
  }

  // Whether neighbouring lines are closer in memory than neighbouring words.
  bool lies_across() const { return x.row_stride == 1 && x.column_stride != 1; }

  // Copies `count` words of a line, with zeros beyond its end.
  void read_along(int64_t line, int64_t word, int64_t count, float* to) const {
    if (count == 0) return;
    const int64_t each = pairs ? 2 : 1, first = word * each, n = std::min(count * each, k - first);
    if (!pairs) {
      read_values(x.offset(line, first), x.column_stride, n, to);
    } else if (x.dtype == precision && x.column_stride == 1) {
      std::memcpy(to, address(line, word), 2 * n);
    } else {
      float values[kRun];
      for (int64_t i = 0; i < n; i += kRun) {
        const int64_t size = std::min(kRun, n - i);
        read(x.data, x.dtype, x.offset(line, first + i), x.column_stride, size, values);
        write(values, size, to, precision, i);
      }
    }
    const int64_t filled = n * 4 / each;
    if (filled < 4 * count)
      std::memset(reinterpret_cast<char*>(to) + filled, 0, 4 * count - filled);
  }

  // One word of each of `count` lines, at most kLanes, that lie across. Other lanes are 0.
  RL_INLINE Vec read_across(int64_t line, int64_t word, int64_t count) const {
    if (!pairs) return load_values(x.offset(line, word), count);
    const Vec low = load_values(x.offset(line, 2 * word), count);
    const Vec high = 2 * word + 1 < k ? load_values(x.offset(line, 2 * word + 1), count) : Vec{};
    return (Vec)((Bits)low >> 16 | (Bits)high);
  }

 private:
  static constexpr int64_t kRun = 256;

  RL_INLINE Vec rounded(Vec v) const {
    if (precision == DType::kBFloat16) return from_bfloat16(to_bfloat16(v));
    return from_float16(to_float16(v));
  }

  void read_values(int64_t offset, int64_t stride, int64_t n, float* to) const {
    read(x.data, x.dtype, offset, stride, n, to);
    for (int64_t i = 0; rounds() && i < n; i += kLanes) {
      store(to + i, rounded(load(to + i, n - i)), n - i);
    }
  }

  RL_INLINE Vec load_values(int64_t offset, int64_t n) const {
    Vec v;
    if (x.dtype == DType::kFloat32) {
      v = load(static_cast<const float*>(x.data) + offset, n);
    } else if (n >= kLanes) {
      const Halves h = load_halves(static_cast<const uint16_t*>(x.data) + offset);
      v = x.dtype == DType::kBFloat16 ? from_bfloat16(h) : from_float16(h);
    } else {
      float values[kLanes] = {};
      read(x.data, x.dtype, offset, 1, n, values);
      v = load(values);
    }
    return rounds() ? rounded(v) : v;
  }
};

// Scales `n` sums, adds `bias` if there is one, and stores or adds them in c from (row, column) on.
// It overwrites the sums, whose buffer is a whole number of vectors.
inline void finish(const Matmul& x, int64_t row, int64_t column, int64_t n, float* sums,
                   const float* bias) {
  const int64_t start = x.c.offset(row, column), stride = x.c.column_stride;
  const bool plain = x.c.dtype == DType::kFloat32 && stride == 1;
  for (int64_t j = 0; j < n; j += kLanes) {
    Vec v = x.alpha * load(sums + j);
    if (bias) v += load(bias + j, n - j);
    if (x.add) {
      float old[kLanes] = {};
      read(x.c.data, x.c.dtype, start + j * stride, stride, std::min<int64_t>(kLanes, n - j), old);
      v += load(old);
    }
    store(plain ? static_cast<float*>(x.c.data) + start + j : sums + j, v, n - j);
  }
  if (plain) return;
  if (stride == 1) return write(sums, n, x.c.data, x.c.dtype, start);
  for (int64_t j = 0; j < n; ++j) write(sums + j, 1, x.c.data, x.c.dtype, start + j * stride);
}

// Fetches the place where results will soon be stored.
RL_INLINE void prefetch_result(const void* from, int64_t bytes) {
  const uintptr_t start = reinterpret_cast<uintptr_t>(from);
  for (uintptr_t line = start & -64; line < start + bytes; line += 64) {
    __builtin_prefetch(reinterpret_cast<const void*>(line), 1, 2);
  }
}

// How many threads a product of this many multiply-adds pays for waking.
inline int64_t useful_threads(const Context& context, int64_t work) {
  constexpr int64_t kWorkPerThread = 1 << 18;
  return std::clamp<int64_t>(work / kWorkPerThread, 1, context.threads);
}

}  // namespace rl::RL_ISA

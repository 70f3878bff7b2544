// Arguments of the CPU's fp32 matrix product for decoding: few rows, and a transposed weight.
#pragma once

#include "api/types.h"

namespace rl {

template <class T>
struct Matrix {
  T* data;
  int64_t row_stride, column_stride;

  T& at(int64_t row, int64_t column) const {
    return data[row * row_stride + column * column_stride];
  }
  Matrix from(int64_t row, int64_t column) const {
    return {&at(row, column), row_stride, column_stride};
  }
  Matrix transposed() const { return {data, column_stride, row_stride}; }
};

// c [m, n] = a [m, k] @ b [k, n], or c += that.
struct Matmul {
  int64_t m, n, k;
  Matrix<const float> a, b;
  Matrix<float> c;
  bool add;
  // A b of 16 bits lies here in place of b.data, with b's strides.
  const void* narrow_b = nullptr;
  DType narrow_dtype = DType::kBFloat16;
};

}  // namespace rl

// Arguments of the CPU's matrix product.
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

// A matrix of any of the three dtypes. `Data` is void or const void.
template <class Data>
struct TypedMatrix {
  Data* data;
  DType dtype;
  int64_t row_stride, column_stride;

  int64_t offset(int64_t row, int64_t column) const {
    return row * row_stride + column * column_stride;
  }
  TypedMatrix transposed() const { return {data, dtype, column_stride, row_stride}; }
};

struct LinearLayer {
  int64_t outputs;
  TypedMatrix<const void> weight;  // [outputs, k]
  TypedMatrix<const void> bias;    // [1, outputs], or no data
};

// c [m, n] = alpha * a [m, k] @ b [k, n], or c += that. The values of b are rounded to a's dtype,
// the sums are in fp32, and c is rounded once.
struct Matmul {
  int64_t m, n, k;
  TypedMatrix<const void> a, b;
  TypedMatrix<void> c;
  bool add;
  float alpha = 1;
  // For decoding, these stand in for b: c holds their outputs side by side, and a row's bits do not
  // depend on m.
  const LinearLayer* layers = nullptr;
  int64_t layer_count = 0;
};

}  // namespace rl

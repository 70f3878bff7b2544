// Turns tensors into the rows of api/rows.h, with the checks that tensors.h describes.
#pragma once

#include "bindings/tensors.h"

namespace rl::bindings {

// `rows` rows of `width` elements, on the device of `on`.
struct RowShape {
  const Tensor& on;
  int64_t rows, width;

  // That of `x` [..., width], which is not empty.
  static RowShape of(const Tensor& x) {
    const int64_t count = x.numel();
    STD_TORCH_CHECK(x.dim() > 0 && count > 0, "expected at least one dimension and one element");
    const int64_t width = x.sizes().back();
    return {x, count / width, width};
  }

  RowShape one_row() const { return {on, 1, width}; }

  InputRows input(const Tensor& x) const {
    check_device(x, on);
    const auto sizes = x.sizes(), strides = x.strides();
    bool fits = !sizes.empty() && sizes.back() == width && (width == 1 || strides.back() == 1);
    int64_t count = 1, stride = 0;
    for (int64_t d = static_cast<int64_t>(sizes.size()) - 2; d >= 0; --d) {
      if (sizes[d] == 1) continue;
      if (count == 1) stride = strides[d];
      fits &= strides[d] == count * stride;
      count *= sizes[d];
    }
    STD_TORCH_CHECK(fits && count == rows, "expected ", rows, " evenly spaced, dense rows of ",
                    width);
    return {x.const_data_ptr(), float_type(x), stride};
  }

  OutputRows output(const Tensor& x) const {
    check_flat(x, rows * width, on);
    expect_write(x);
    return {x.mutable_data_ptr(), float_type(x)};
  }

  InputRows input(const Optional& x) const { return x ? input(*x) : InputRows{}; }
  OutputRows output(const Optional& x) const { return x ? output(*x) : OutputRows{}; }
};

// `x` itself, which has `dtype` unless it is absent.
template <class Rows>
Rows having(DType dtype, const Rows& x) {
  STD_TORCH_CHECK(!x.data || x.dtype == dtype, "wrong dtype");
  return x;
}

}  // namespace rl::bindings

// Turns tensors into the pool of api/state_pool.h, with the checks that tensors.h describes.
#pragma once

#include "bindings/tensors.h"

namespace rl::bindings {

// States of `size` elements, and a slot for each row of `on`.
inline StatePool pool_of(const Tensor& states, const Tensor& slots, int64_t size,
                         const Tensor& on) {
  const int64_t capacity = states.dim() ? states.size(0) : 0;
  return {flat<float>(states, capacity * size, on), flat<const int64_t>(slots, on.size(0), on),
          capacity, size};
}

}  // namespace rl::bindings

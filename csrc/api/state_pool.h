// The recurrent states that a decoding step updates in place.
#pragma once

#include "api/types.h"

namespace rl {

// Row r has the state slots[r]. The slots are distinct, but for those outside [0, capacity), whose
// rows are padding: their inputs are not read, and their results are 0.
struct StatePool {
  float* states;  // contiguous
  const int64_t* slots;
  int64_t capacity, size;  // states, and the elements of each

  RL_HOST_DEVICE bool is_padding(int64_t row) const {
    return slots[row] < 0 || slots[row] >= capacity;
  }
  RL_HOST_DEVICE float* of(int64_t row) const { return states + slots[row] * size; }
};

}  // namespace rl

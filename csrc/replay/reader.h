// Gathers n-step transitions, as rl_engine/replay/readers.py defines them.
#pragma once

#include <cstdint>
#include <vector>

#include "replay/ring.h"

namespace rl::replay {

struct Output {
  Column column;
  char *now, *next;  // [n, ...]; `next` is null unless it is an observation or a mask
};

struct Reader {
  const Ring& ring;
  int64_t n, n_step, heads, width;
  float* stored;     // the ring's rewards, [slots, width]
  double* powers;    // of the gammas, [n_step + 1, heads]
  float* rewards;    // [n, heads, width]
  float* discounts;  // [n, heads]
  std::vector<Output> outputs;
  std::vector<int64_t> following;

  // `limits` may be null. Returns false, having written nothing, if a slot holds no step.
  bool read(const int64_t* slots, const int64_t* limits);
};

}  // namespace rl::replay

// Arguments of the gated activation. All tensors have one dtype, and at least one element.
#pragma once

#include "api/rows.h"

namespace rl {

enum class Gate : int32_t { kSilu, kGeluTanh, kGelu };

// y = activation(gate) * up, in fp32.
struct Gated {
  int64_t rows, width;
  InputRows gate, up;
  Gate activation;
};

struct GatedForward {
  Gated in;
  OutputRows out;
};

struct GatedBackward {
  Gated in;
  InputRows d_out;
  OutputRows d_gate, d_up;  // each is optional
};

}  // namespace rl

// Sends a kernel's arguments to the code built for the tensors' device.
#pragma once

#include <torch/csrc/stable/tensor.h>

#include "api/kernels.h"

namespace rl::bindings {

// `stream` is a GPU stream's handle, and is ignored on the CPU.
#define RL_DECLARE_LAUNCH(Args) \
  void launch(const Args& args, const torch::stable::Tensor& on, int64_t stream);
RL_FOR_EACH_KERNEL(RL_DECLARE_LAUNCH)
#undef RL_DECLARE_LAUNCH

}  // namespace rl::bindings

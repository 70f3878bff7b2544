// The list of kernels. Each instruction set, and the GPU, provides `run` for all of them.
#pragma once

#include "api/attention.h"
#include "api/logprob.h"
#include "api/loss.h"
#include "api/matmul.h"
#include "api/sample.h"
#include "api/scan.h"

#define RL_FOR_EACH_KERNEL(X) \
  X(LogprobForward)           \
  X(LogprobBackward)          \
  X(Sample) X(Scan) X(PolicyTerms) X(AttentionForward) X(AttentionBackward) X(Decode) X(Matmul)

#define RL_DECLARE_RUN(Args) void run(const Args& args, const Context& context);

#define RL_DECLARE_KERNELS(target)   \
  namespace rl::target {             \
  RL_FOR_EACH_KERNEL(RL_DECLARE_RUN) \
  }

RL_DECLARE_KERNELS(portable)
RL_DECLARE_KERNELS(avx2)
RL_DECLARE_KERNELS(avx512)
RL_DECLARE_KERNELS(neon)

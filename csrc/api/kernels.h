// The list of kernels. Each instruction set provides `run` for all of them, and the GPU for the
// first group. There a matrix product is the vendor's, and graphs do for small networks what the
// second group does here.
#pragma once

#include "api/actions.h"
#include "api/adam.h"
#include "api/attention.h"
#include "api/causal_conv.h"
#include "api/delta_rule.h"
#include "api/delta_step.h"
#include "api/gated.h"
#include "api/logprob.h"
#include "api/loss.h"
#include "api/matmul.h"
#include "api/mlp.h"
#include "api/norm.h"
#include "api/rotary.h"
#include "api/sample.h"
#include "api/scale.h"
#include "api/scan.h"

#define RL_FOR_EACH_LAYER_KERNEL(X) \
  X(NormForward) X(NormBackward) X(RotaryForward) X(RotaryBackward) X(GatedForward) X(GatedBackward)

#define RL_FOR_EACH_GPU_KERNEL(X) \
  RL_FOR_EACH_LAYER_KERNEL(X)     \
  X(ConvStep)                     \
  X(DeltaStep)                    \
  X(LogprobForward)               \
  X(LogprobBackward)              \
  X(Sample) X(Scale) X(Scan) X(PolicyTerms) X(AttentionForward) X(AttentionBackward) X(Decode)

#define RL_FOR_EACH_RECURRENT_KERNEL(X) \
  X(RecurrenceForward) X(RecurrenceBackward) X(ConvForward) X(ConvBackward)

#define RL_FOR_EACH_CPU_ONLY_KERNEL(X) \
  RL_FOR_EACH_RECURRENT_KERNEL(X)      \
  X(Matmul) X(MlpForward) X(MlpBackward) X(SampleActions) X(ActorCriticLoss) X(Adam)

#define RL_FOR_EACH_KERNEL(X) RL_FOR_EACH_GPU_KERNEL(X) RL_FOR_EACH_CPU_ONLY_KERNEL(X)

#define RL_DECLARE_RUN(Args) void run(const Args& args, const Context& context);

#define RL_DECLARE_KERNELS(target)   \
  namespace rl::target {             \
  RL_FOR_EACH_KERNEL(RL_DECLARE_RUN) \
  }

RL_DECLARE_KERNELS(portable)
RL_DECLARE_KERNELS(avx2)
RL_DECLARE_KERNELS(avx512)
RL_DECLARE_KERNELS(neon)

namespace rl::gpu {
RL_FOR_EACH_GPU_KERNEL(RL_DECLARE_RUN)
}

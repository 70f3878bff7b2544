#include "bindings/tensors.h"

namespace rl::bindings {
namespace {

void logprob_forward_kernel(Tensor x, Tensor tokens, Optional mask, double gain, double squash,
                            Tensor logprobs, Tensor entropy, Tensor peak, Tensor log_sum,
                            int64_t stream) {
  const Logits logits = logits_of(x);
  const auto out = [&](const Tensor& t) { return flat<float>(t, logits.rows, x); };
  launch(LogprobForward{logits,
                        {static_cast<float>(gain), static_cast<float>(squash)},
                        flat<const int64_t>(tokens, logits.rows, x),
                        flat<const bool>(mask, logits.rows, x),
                        out(logprobs),
                        out(entropy),
                        out(peak),
                        out(log_sum)},
         x, stream);
}

void logprob_backward_kernel(Tensor x, Tensor tokens, Optional mask, double gain, double squash,
                             Tensor entropy, Tensor peak, Tensor log_sum, Tensor d_logprobs,
                             Tensor d_entropy, Tensor d_logits, int64_t stream) {
  const Logits logits = logits_of(x);
  const auto in = [&](const Tensor& t) { return flat<const float>(t, logits.rows, x); };
  check_flat(d_logits, x.numel(), x);
  STD_TORCH_CHECK(logits.dtype == DType::kFloat32 || logits.dtype == float_type(d_logits),
                  "16-bit logits have a gradient of their own dtype");
  expect_write(d_logits);
  launch(LogprobBackward{logits,
                         {static_cast<float>(gain), static_cast<float>(squash)},
                         flat<const int64_t>(tokens, logits.rows, x),
                         flat<const bool>(mask, logits.rows, x),
                         in(entropy),
                         in(peak),
                         in(log_sum),
                         in(d_logprobs),
                         in(d_entropy),
                         d_logits.mutable_data_ptr(),
                         float_type(d_logits)},
         x, stream);
}

}  // namespace

RL_REGISTER(logprob_forward_kernel,
            "(Tensor logits, Tensor tokens, Tensor? mask, float gain, float squash, "
            "Tensor(a!) logprobs, Tensor(b!) entropy, Tensor(c!) peak, Tensor(d!) log_sum, "
            "int stream) -> ()")

RL_REGISTER(logprob_backward_kernel,
            "(Tensor logits, Tensor tokens, Tensor? mask, float gain, float squash, "
            "Tensor entropy, Tensor peak, Tensor log_sum, Tensor d_logprobs, Tensor d_entropy, "
            "Tensor(a!) d_logits, int stream) -> ()")

}  // namespace rl::bindings

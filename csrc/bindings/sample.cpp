#include "bindings/tensors.h"

namespace rl::bindings {
namespace {

void sample_kernel(Tensor x, Tensor uniforms, double gain, bool greedy, int64_t top_k, double top_p,
                   double min_p, Tensor tokens, Tensor logprobs, int64_t stream) {
  const Logits logits = logits_of(x);
  STD_TORCH_CHECK(top_k >= 0 && top_p > 0 && gain > 0, "expected positive filters");
  launch(Sample{logits, flat<const double>(uniforms, logits.rows, x), static_cast<float>(gain),
                greedy, top_k, top_p, static_cast<float>(min_p),
                flat<int64_t>(tokens, logits.rows, x), flat<float>(logprobs, logits.rows, x)},
         x, stream);
}

}  // namespace

RL_REGISTER(sample_kernel,
            "(Tensor logits, Tensor uniforms, float gain, bool greedy, int top_k, float top_p, "
            "float min_p, Tensor(a!) tokens, Tensor(b!) logprobs, int stream) -> ()")

}  // namespace rl::bindings

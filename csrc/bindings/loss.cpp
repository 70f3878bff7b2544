#include "bindings/tensors.h"

namespace rl::bindings {
namespace {

// Tokens with no rows of their own are cut into pieces of this length, to share between threads.
constexpr int64_t kPiece = 4096;

void policy_terms_kernel(Tensor logprobs, Optional entropy, Optional old_logprobs,
                         Tensor advantages, Optional ref_logprobs, Optional weights,
                         Optional sampler_logprobs, Optional mask, Optional offsets,
                         int64_t row_length, bool row_advantages, int64_t kind, double ratio_low,
                         double ratio_high, double dual_clip, int64_t kl_kind, double kl_coef,
                         bool kl_importance, double entropy_coef, bool sequence_correction,
                         bool mask_correction, double correction_low, double correction_high,
                         bool sequence_mean, Tensor sums, Tensor d_logprobs, Tensor d_entropy,
                         int64_t stream) {
  PolicyTerms a{};
  a.tokens = logprobs.numel();
  a.offsets = offsets ? checked_offsets(*offsets, a.tokens) : nullptr;
  a.row_length = row_length > 0 ? row_length : kPiece;
  a.rows = offsets ? offsets->numel() - 1 : ceil_div(a.tokens, a.row_length);

  const auto in = [&](const Optional& x) { return flat<const float>(x, a.tokens, logprobs); };
  a.logprobs = in(logprobs), a.entropy = in(entropy), a.old_logprobs = in(old_logprobs);
  a.ref_logprobs = in(ref_logprobs), a.weights = in(weights);
  a.sampler_logprobs = in(sampler_logprobs);
  a.mask = flat<const bool>(mask, a.tokens, logprobs);
  a.row_advantages = row_advantages && a.tokens > 0;
  if (a.tokens > 0) {
    a.advantages = flat<const float>(advantages, row_advantages ? a.rows : a.tokens, logprobs);
  }

  const auto f = [](double x) { return static_cast<float>(x); };
  a.objective = {static_cast<Surrogate>(kind),
                 f(ratio_low),
                 f(ratio_high),
                 f(dual_clip),
                 static_cast<KlEstimator>(kl_kind),
                 f(kl_coef),
                 kl_importance,
                 f(entropy_coef),
                 sequence_correction,
                 mask_correction,
                 f(correction_low),
                 f(correction_high),
                 sequence_mean};
  a.sums = flat<float>(sums, kSums, logprobs);
  a.d_logprobs = flat<float>(d_logprobs, a.tokens, logprobs);
  a.d_entropy = flat<float>(d_entropy, entropy ? a.tokens : 0, logprobs);
  launch(a, logprobs, stream);
}

}  // namespace

RL_REGISTER(policy_terms_kernel,
            "(Tensor logprobs, Tensor? entropy, Tensor? old_logprobs, Tensor advantages, "
            "Tensor? ref_logprobs, Tensor? weights, Tensor? sampler_logprobs, Tensor? mask, "
            "Tensor? offsets, int row_length, bool row_advantages, int kind, float ratio_low, "
            "float ratio_high, float dual_clip, int kl_kind, float kl_coef, bool kl_importance, "
            "float entropy_coef, bool sequence_correction, bool mask_correction, "
            "float correction_low, float correction_high, bool sequence_mean, Tensor(a!) sums, "
            "Tensor(b!) d_logprobs, Tensor(c!) d_entropy, int stream) -> ()")

}  // namespace rl::bindings

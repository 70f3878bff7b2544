#include "bindings/tensors.h"

namespace rl::bindings {
namespace {

template <class T>
Series<T> series(const Optional& x, const Tensor& like, int64_t dim) {
  if (!x) return {};
  check_device(*x, like);
  STD_TORCH_CHECK(x->dim() == 2 && x->size(0) == like.size(0) && x->size(1) == like.size(1),
                  "expected two-dimensional tensors of one shape");
  return {pointer<T>(*x), x->stride(1 - dim), x->stride(dim)};
}

void scan_kernel(Tensor rewards, Tensor values, Optional next_values, Optional discounts,
                 Optional log_ratios, Optional terminated, Optional truncated, Optional mask,
                 int64_t dim, double gamma, double lam, double rho_clip, double c_clip,
                 Tensor advantages, Tensor returns, int64_t stream) {
  STD_TORCH_CHECK(rewards.dim() == 2 && (dim == 0 || dim == 1), "expected dim 0 or 1 of two");
  const auto numbers = [&](const Optional& x) { return series<const float>(x, rewards, dim); };
  const auto flags = [&](const Optional& x) { return series<const bool>(x, rewards, dim); };
  expect_write(advantages);
  expect_write(returns);
  launch(Scan{rewards.size(1 - dim), rewards.size(dim), numbers(rewards), numbers(values),
              numbers(next_values), numbers(discounts), numbers(log_ratios), flags(terminated),
              flags(truncated), flags(mask), static_cast<float>(gamma), static_cast<float>(lam),
              static_cast<float>(rho_clip), static_cast<float>(c_clip),
              series<float>(advantages, rewards, dim), series<float>(returns, rewards, dim)},
         rewards, stream);
}

}  // namespace

RL_REGISTER(scan_kernel,
            "(Tensor rewards, Tensor values, Tensor? next_values, Tensor? discounts, "
            "Tensor? log_ratios, Tensor? terminated, Tensor? truncated, Tensor? mask, int dim, "
            "float gamma, float lam, float rho_clip, float c_clip, Tensor(a!) advantages, "
            "Tensor(b!) returns, int stream) -> ()")

}  // namespace rl::bindings

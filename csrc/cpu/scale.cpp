// One read and one write; bound by memory.
#include "cpu/convert.h"
#include "cpu/threads.h"

namespace rl::RL_ISA {

void run(const Scale& a, const Context& context) {
  constexpr int64_t kRun = 2048;
  const float factor = *a.factor;
  parallel(context, ceil_div(a.count, kRun), kRun, [&](int64_t task) {
    const int64_t at = task * kRun, n = std::min(kRun, a.count - at);
    alignas(64) float scaled[kRun];
    for (int64_t i = 0; i < n; i += kLanes) store(scaled + i, load(a.x + at + i, n - i) * factor);
    write(scaled, n, a.out, a.dtype, at);
  });
}

}  // namespace rl::RL_ISA

// Runs a loop on the caller's threads, and gives each thread memory to work in.
#pragma once

#include <atomic>
#include <memory>

#include "cpu/vec.h"

namespace rl::RL_ISA {

// Calls body(i) for each i < count. `cost` is about how many elements one call touches: a thread
// is only woken for enough of them to pay for the waking.
template <class Body>
void parallel(const Context& context, int64_t count, int64_t cost, const Body& body) {
  constexpr int64_t kElementsPerThread = 16384;
  const auto range = [](int64_t begin, int64_t end, void* closure) {
    for (int64_t i = begin; i < end; ++i) (*static_cast<const Body*>(closure))(i);
  };
  const int64_t grain = ceil_div(kElementsPerThread, std::max<int64_t>(cost, 1));
  if (count > 0) context.parallel_for(count, grain, range, const_cast<Body*>(&body));
}

// The same for large tasks of unequal cost: a thread takes the next one when it is free.
template <class Body>
void parallel_uneven(const Context& context, int64_t count, const Body& body) {
  std::atomic<int64_t> next{0};
  parallel(context, std::min<int64_t>(context.threads, count), INT32_MAX, [&](int64_t) {
    for (int64_t i = next++; i < count; i = next++) body(i);
  });
}

// This thread's buffer of at least n floats, on a cache line. It is kept between calls, because
// first touching memory costs more than most kernels do. The next call may move it.
inline float* scratch(int64_t n) {
  struct alignas(64) Line {
    float values[16];
  };
  thread_local std::unique_ptr<Line[]> lines;
  thread_local int64_t capacity = -1;
  if (n > capacity) {
    lines.reset(new Line[n / 16 + 1]);
    capacity = n;
  }
  return reinterpret_cast<float*>(lines.get());
}

}  // namespace rl::RL_ISA

// Runs a launch on the CPU: blocks in random order, and within one, each warp in turn as far as the
// next barrier. That is the most skewed order a GPU may choose, so a missing barrier shows.
//
// This file is built without the sanitizers, which cannot follow a jump between stacks.
#include "emulator.h"

#include <sanitizer/asan_interface.h>
#include <ucontext.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <mutex>
#include <numeric>
#include <random>
#include <set>
#include <vector>

dim3 threadIdx, blockIdx, blockDim, gridDim;

constexpr size_t kMaxShared = 48 << 10;

namespace rl::gpu {
__shared__ float4 shared_memory[4 * kMaxShared / sizeof(float4)];
}

namespace emulator {
namespace {

constexpr unsigned kMaxThreads = 1024;
constexpr size_t kStackBytes = (256 << 10) + 320;  // uneven, to spread the stacks over the cache

// What a thread waits at: a barrier's place in the source, or one of the two below.
struct Stop {
  const char* file;
  int line;

  bool operator==(Stop other) const {
    return line == other.line && (file == other.file || !std::strcmp(file, other.file));
  }
};
constexpr Stop kShuffle{"a shuffle", -1}, kEnd{"the end", -2};

struct Fiber {
  void* registers[5];
  Stop stop;
  char* stack;
};

Fiber scheduler, fibers[kMaxThreads];
const std::function<void()>* body;
uint64_t given[kLanes], exchanged[kLanes];
std::minstd_rand random_order;

std::mutex one_launch;
Stream only_stream;
std::set<const void*> launched;
int64_t launches;

// swapcontext makes a system call, and takes 30 times as long as these.
__attribute__((noipa)) void jump(Fiber& to) { __builtin_longjmp(to.registers, 1); }

__attribute__((noipa)) void transfer(Fiber& from, Fiber& to) {
  if (!__builtin_setjmp(from.registers)) jump(to);
}

void wait_at(Stop stop) {
  fibers[threadIdx.x].stop = stop;
  transfer(fibers[threadIdx.x], scheduler);
}

void serve_launches() {
  for (;; wait_at(kEnd)) (*body)();
}

__attribute__((noipa)) void start(Fiber& fiber) {
  ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = fiber.stack = new char[kStackBytes];
  context.uc_stack.ss_size = kStackBytes;
  makecontext(&context, serve_launches, 0);
  if (!__builtin_setjmp(scheduler.registers)) setcontext(&context);
}

void expect_together(Stop a, Stop b) {
  if (a == b) return;
  std::fprintf(stderr, "one thread is at %s:%d, another at %s:%d\n", a.file, a.line, b.file,
               b.line);
  fail(a == kShuffle || b == kShuffle ? "divergent shuffle" : "divergent barrier");
}

Stop run_warp(unsigned warp) {
  Fiber* lanes = fibers + warp * kLanes;
  for (;; std::memcpy(exchanged, given, sizeof given)) {
    const unsigned flip = random_order() % kLanes;
    for (unsigned i = 0; i < kLanes; ++i) {
      threadIdx.x = warp * kLanes + (i ^ flip);
      Fiber& fiber = lanes[i ^ flip];
      fiber.stack ? transfer(scheduler, fiber) : start(fiber);
      expect_together(lanes[flip].stop, fiber.stop);
    }
    if (!(lanes[0].stop == kShuffle)) return lanes[0].stop;
  }
}

std::vector<unsigned> shuffled(unsigned count) {
  std::vector<unsigned> order(count);
  std::iota(order.begin(), order.end(), 0);
  std::shuffle(order.begin(), order.end(), random_order);
  return order;
}

void run_block() {
  std::vector<unsigned> warps = shuffled(blockDim.x / kLanes);
  do {
    std::shuffle(warps.begin(), warps.end(), random_order);
    for (unsigned warp : warps) {
      const Stop stop = run_warp(warp);
      expect_together(fibers[warps[0] * kLanes].stop, stop);
    }
  } while (!(fibers[0].stop == kEnd));
}

// Reads back what __launch_bounds__ left. Padding adds fewer than 32 no-ops.
unsigned bound_of(const void* kernel) {
#if defined(__x86_64__)
  const uint8_t nop = 0x90, *code = static_cast<const uint8_t*>(kernel);
#else
  const uint32_t nop = 0xd503201f, *code = static_cast<const uint32_t*>(kernel);
#endif
  unsigned count = 0;
  while (*--code == nop) ++count;
  return count < 32 ? kMaxThreads : count / 32 * 32;
}

}  // namespace

void fail(const char* fault) {
  std::fprintf(stderr, "emulator: %s in block %u\n", fault, blockIdx.x);
  std::abort();
}

void barrier(const char* file, int line) { wait_at({file, line}); }

const uint64_t* exchange(uint64_t mine) {
  given[threadIdx.x % kLanes] = mine;
  wait_at(kShuffle);
  return exchanged;
}

Error launch(const void* kernel, const std::function<void()>& thread, dim3 blocks, dim3 threads,
             size_t shared_bytes, Stream stream) {
  if (stream != only_stream) return "invalid stream";
  if (blocks.x == 0 || blocks.x > INT32_MAX) return "invalid number of blocks";
  if (threads.x == 0 || threads.x > std::min(kMaxThreads, bound_of(kernel))) {
    return "invalid number of threads";
  }
  if (shared_bytes > kMaxShared) return "too much shared memory";
  if (threads.x % kLanes || blocks.y * blocks.z * threads.y * threads.z != 1) {
    return "only whole warps, in one dimension, are emulated";
  }

  const std::lock_guard lock(one_launch);
  launched.insert(kernel), ++launches;
  body = &thread, gridDim = blocks, blockDim = threads, threadIdx = blockIdx = {0, 0, 0};
  __asan_poison_memory_region(rl::gpu::shared_memory, sizeof rl::gpu::shared_memory);
  __asan_unpoison_memory_region(rl::gpu::shared_memory, shared_bytes);
  for (unsigned block : shuffled(blocks.x)) {
    blockIdx.x = block;
    std::memset(rl::gpu::shared_memory, 0xff, shared_bytes);  // NaN in every floating type
    run_block();
  }
  return nullptr;
}

// For the tests, through ctypes.
#pragma GCC visibility push(default)
extern "C" void emulator_accept_only(Stream stream) { only_stream = stream; }
extern "C" int64_t emulator_launches() { return launches; }
extern "C" bool emulator_has_run(const void* kernel) { return launched.count(kernel); }
#pragma GCC visibility pop

}  // namespace emulator

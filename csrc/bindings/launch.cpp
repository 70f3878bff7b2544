#include "bindings/launch.h"

#include <torch/csrc/stable/accelerator.h>
#include <torch/csrc/stable/ops.h>

#include <cstdlib>
#include <optional>
#include <string>
#include <vector>

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace rl::bindings {
namespace {

// What this machine can run, slowest first.
std::vector<std::string> available_isas() {
  std::vector<std::string> isas = {"portable"};
#if defined(__x86_64__)
  __builtin_cpu_init();
  // Every processor with AVX2 also has the F16C conversions.
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return isas;
  isas.push_back("avx2");
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl")) {
    isas.push_back("avx512");
  }
#elif defined(__aarch64__)
  isas.push_back("neon");
#endif
  return isas;
}

// The fastest, or the one that RL_ENGINE_CPU_ISA names; empty if that one cannot run here.
const std::string& chosen_isa() {
  static const std::string isa = []() -> std::string {
    const char* wanted = std::getenv("RL_ENGINE_CPU_ISA");
    if (!wanted || !*wanted) return available_isas().back();
    for (const std::string& name : available_isas()) {
      if (name == wanted) return name;
    }
    return "";
  }();
  return isa;
}

// What decides whether torch's own matrix products are the faster here.
std::string cpu_traits() {
  std::string traits;
#if defined(__x86_64__)
  __builtin_cpu_init();
  if (__builtin_cpu_is("intel")) traits += "intel ";
  unsigned a, b, c, d;
  if (__get_cpuid_count(7, 0, &a, &b, &c, &d) && (d >> 22 & 1)) traits += "amx ";
#elif defined(__aarch64__) && defined(__linux__)
  if (getauxval(AT_HWCAP2) >> 14 & 1) traits += "bfmmla ";
#endif
  return traits;
}

template <class Args>
using Kernel = void (*)(const Args&, const Context&);

template <class Args>
Kernel<Args> cpu_kernel() {
#if defined(__x86_64__)
  if (chosen_isa() == "avx512") return avx512::run;
  if (chosen_isa() == "avx2") return avx2::run;
#elif defined(__aarch64__)
  if (chosen_isa() == "neon") return neon::run;
#endif
  return portable::run;
}

void on_torch_threads(int64_t count, int64_t grain, Context::Body body, void* closure) {
  torch::stable::parallel_for(0, count, grain,
                              [&](int64_t begin, int64_t end) { body(begin, end, closure); });
}

#if defined(RL_GPU)
// Workspaces come from torch's allocator, which knows about streams and graph capture.
struct Workspaces {
  const torch::stable::Tensor& on;
  std::vector<torch::stable::Tensor> held;

  static void* allocate(void* owner, int64_t bytes) {
    Workspaces& self = *static_cast<Workspaces*>(owner);
    const auto type = torch::headeronly::ScalarType::Byte;
    return self.held.emplace_back(torch::stable::new_empty(self.on, {bytes}, type)).data_ptr();
  }
};

template <class Args>
void run_on_gpu(const Args& args, const torch::stable::Tensor& on, int64_t stream) {
  std::optional<torch::stable::accelerator::DeviceGuard> guard;
  if (!on.is_cpu()) guard.emplace(on.get_device_index());
  Workspaces memory{on, {}};
  gpu::run(args, {nullptr, 0, reinterpret_cast<void*>(stream), Workspaces::allocate, &memory});
}

// The tests build the GPU sources against an emulator, which takes CPU tensors.
#if defined(RL_GPU_TAKES_CPU_TENSORS)
bool for_gpu(const torch::stable::Tensor&) { return true; }
#else
bool for_gpu(const torch::stable::Tensor& x) { return x.is_cuda(); }
#endif
#endif

template <class Args>
void run_on_cpu(const Args& args, const torch::stable::Tensor& on) {
  STD_TORCH_CHECK(on.is_cpu(), "rl_engine was built without kernels for this device");
  static const Kernel<Args> kernel = cpu_kernel<Args>();
  kernel(args, {on_torch_threads, static_cast<int>(torch::stable::get_num_threads()), nullptr});
}

template <class Args>
void route(const Args& args, const torch::stable::Tensor& on, [[maybe_unused]] int64_t stream) {
#if defined(RL_GPU)
  if (for_gpu(on)) return run_on_gpu(args, on, stream);
#endif
  run_on_cpu(args, on);
}

}  // namespace

#define RL_DEFINE_LAUNCH(Args)                                                     \
  void launch(const Args& args, const torch::stable::Tensor& on, int64_t stream) { \
    route(args, on, stream);                                                       \
  }
RL_FOR_EACH_GPU_KERNEL(RL_DEFINE_LAUNCH)

#define RL_DEFINE_CPU_LAUNCH(Args) \
  void launch(const Args& args, const torch::stable::Tensor& on, int64_t) { run_on_cpu(args, on); }
RL_FOR_EACH_CPU_ONLY_KERNEL(RL_DEFINE_CPU_LAUNCH)

// The facts that module.cpp reports. It finds this function by name.
extern "C" __attribute__((visibility("default"))) const char* rl_engine_fact(const char* key) {
  static const std::string isas = [] {
    std::string joined;
    for (const std::string& name : available_isas()) joined += name + " ";
    return joined;
  }();
  static const std::string traits = cpu_traits();
  if (std::string(key) == "cpu_traits") return traits.c_str();
  if (std::string(key) == "isa") return chosen_isa().c_str();
  if (std::string(key) == "available_isas") return isas.c_str();
#if defined(RL_GPU)
  if (std::string(key) == "gpu") return RL_GPU;
#endif
  return "";
}

}  // namespace rl::bindings

// Counts how often the C++ decoding kernels read each key. The kernels are compiled to call these
// hooks of the address sanitizer at every access, and are linked without its runtime.
#include <cstdint>
#include <cstdlib>
#include <memory>
#include <vector>

#include "api/kernels.h"

namespace {

uintptr_t watched, watched_bytes, key_bytes;
int64_t* bytes_read;

void note(uintptr_t at, uintptr_t bytes) {
  if (at - watched < watched_bytes) bytes_read[(at - watched) / key_bytes] += bytes;
}

void* allocate(void* owner, int64_t bytes) {
  auto& held = *static_cast<std::vector<std::unique_ptr<char[]>>*>(owner);
  return held.emplace_back(new char[bytes]).get();
}

}  // namespace

#define HOOKS(bytes)                                                              \
  extern "C" void __asan_load##bytes##_noabort(uintptr_t at) { note(at, bytes); } \
  extern "C" void __asan_store##bytes##_noabort(uintptr_t) {}
HOOKS(1)
HOOKS(2)
HOOKS(4)
HOOKS(8)
HOOKS(16)
extern "C" void __asan_loadN_noabort(uintptr_t at, uintptr_t bytes) { note(at, bytes); }
extern "C" void __asan_storeN_noabort(uintptr_t, uintptr_t) {}
extern "C" void __asan_handle_no_return() {}
extern "C" void __asan_poison_memory_region(const void*, size_t) {}
extern "C" void __asan_unpoison_memory_region(const void*, size_t) {}

// `sizes` are the rows, slots, query heads, key heads, head size, spans of a row, and window.
extern "C" __attribute__((visibility("default"))) void decode(bool on_gpu, const int64_t* sizes,
                                                              const float* q, const float* k,
                                                              const float* v, const rl::Span* spans,
                                                              float* out, int64_t* counts) {
  const int64_t rows = sizes[0], slots = sizes[1], q_heads = sizes[2], kv_heads = sizes[3];
  const int64_t dim = sizes[4], pitch = kv_heads * dim;
  const rl::Heads queries{q, q_heads * dim, dim, dim};
  const rl::Heads keys{k, pitch, dim, dim}, values{v, pitch, dim, dim};
  const rl::Attention in{rl::DType::kFloat32,
                         rows,
                         slots,
                         q_heads,
                         kv_heads,
                         queries,
                         keys,
                         values,
                         0.25f,
                         0,
                         sizes[6]};
  watched = reinterpret_cast<uintptr_t>(k), key_bytes = pitch * sizeof(float);
  watched_bytes = slots * key_bytes, bytes_read = counts;

  std::vector<std::unique_ptr<char[]>> held;
  const auto serial = [](int64_t n, int64_t, rl::Context::Body body, void* x) { body(0, n, x); };
  const rl::Context context{serial, 1, nullptr, allocate, &held};
  const rl::Decode args{in, spans, sizes[5], out};
  on_gpu ? rl::gpu::run(args, context) : rl::portable::run(args, context);
}

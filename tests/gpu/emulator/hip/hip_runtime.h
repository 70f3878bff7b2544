// Stands in for HIP's header: warps of 64 lanes.
#pragma once

#include "emulator.h"

using hipStream_t = emulator::Stream;
using hipError_t = emulator::Error;
constexpr hipError_t hipSuccess = nullptr;

// HIP takes the kernel as a void*, which cannot be called. Its type is that of the caller's
// `kernel`.
#define hipLaunchKernel(address, ...) \
  emulator::launch(reinterpret_cast<decltype(kernel)>(const_cast<void*>(address)), __VA_ARGS__)

inline const char* hipGetErrorString(hipError_t error) { return error; }

template <class T>
T __shfl(T value, int from, int width = emulator::kLanes) {
  return emulator::shuffle(value, from, width);
}

// Stands in for CUDA's header: warps of 32 lanes.
#pragma once

#include "emulator.h"

using cudaStream_t = emulator::Stream;
using cudaError_t = emulator::Error;
constexpr cudaError_t cudaSuccess = nullptr;

#define cudaLaunchKernel emulator::launch

inline const char* cudaGetErrorString(cudaError_t error) { return error; }

template <class T>
T __shfl_sync(unsigned mask, T value, int from, int width = emulator::kLanes) {
  if (mask != 0xffffffffu) emulator::fail("a shuffle over part of a warp is not emulated");
  return emulator::shuffle(value, from, width);
}

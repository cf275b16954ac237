// As much of CUDA as the kernels use, for g++. Each CUDA thread is a fibre: see runtime.cpp.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <functional>

#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(...)

struct alignas(16) uint4 { uint32_t x, y, z, w; };
struct alignas(16) float4 { float x, y, z, w; };
struct alignas(8) float2 { float x, y; };
struct dim3 {
  unsigned x, y, z;
  dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
};

extern dim3 threadIdx, blockIdx, blockDim;

namespace emulator {

// What a warp does once all of its lanes have arrived. lanes[i] is what lane i passed to `converge`.
using Collective = void (*)(void* const* lanes);

void converge(Collective collective, void* arguments);
void barrier();
char* shared_memory();
void start_copy(void* shared, const void* global);
void commit_copies();
void wait_copies(int pending);
int run(const void* kernel, dim3 grid, dim3 block, size_t shared_bytes, const std::function<void()>& thread);
int allow_shared(const void* kernel, int bytes);
int shared_limit();
[[noreturn]] void fail(const char* why);

}  // namespace emulator

inline void __syncthreads() { emulator::barrier(); }
inline void __syncwarp() { emulator::converge([](void* const*) {}, nullptr); }

template <class Value>
Value __shfl_xor_sync(unsigned members, Value value, int mask) {
  if (members != 0xffffffffu) emulator::fail("only whole warps can shuffle here");
  struct Lane { Value sent, received; int mask; } mine{value, {}, mask};
  emulator::converge(
      [](void* const* lanes) {
        for (int i = 0; i < 32; ++i) {
          Lane* lane = static_cast<Lane*>(lanes[i]);
          lane->received = static_cast<Lane*>(lanes[i ^ lane->mask])->sent;
        }
      },
      &mine);
  return mine.received;
}

inline float __fdividef(float a, float b) { return a * (1.0f / b); }
inline uint32_t __float_as_uint(float x) { return __builtin_bit_cast(uint32_t, x); }
inline float __uint_as_float(uint32_t x) { return __builtin_bit_cast(float, x); }

using cudaError_t = int;
using cudaStream_t = struct Stream*;
struct cudaFuncAttributes {};
enum { cudaSuccess, cudaErrorInvalidValue };
enum { cudaDevAttrMaxSharedMemoryPerBlockOptin, cudaFuncAttributeMaxDynamicSharedMemorySize };
enum { cudaMemcpyHostToDevice, cudaMemcpyDeviceToHost };

inline const char* cudaGetErrorString(cudaError_t) { return "invalid argument"; }
inline cudaError_t cudaGetLastError() { return cudaSuccess; }
inline cudaError_t cudaSetDevice(int device) { return device == 0 ? cudaSuccess : cudaErrorInvalidValue; }
inline cudaError_t cudaDeviceGetAttribute(int* value, int, int) { return *value = emulator::shared_limit(), cudaSuccess; }
inline cudaError_t cudaMalloc(void** pointer, size_t bytes) { return *pointer = malloc(bytes), cudaSuccess; }
inline cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, int) { return memcpy(to, from, bytes), cudaSuccess; }

template <class Argument>
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes*, void (*)(Argument)) { return cudaSuccess; }

template <class Argument>
cudaError_t cudaFuncSetAttribute(void (*kernel)(Argument), int, int bytes) {
  return emulator::allow_shared(reinterpret_cast<const void*>(kernel), bytes);
}

template <class Argument>
cudaError_t cudaLaunchKernel(void (*kernel)(Argument), dim3 grid, dim3 block, void** arguments, size_t shared_bytes,
                             cudaStream_t) {
  return emulator::run(reinterpret_cast<const void*>(kernel), grid, block, shared_bytes,
                       [=] { kernel(*static_cast<Argument*>(arguments[0])); });
}

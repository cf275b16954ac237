// Stands in for csrc/ptx.cuh. primitives.cpp has the instructions.
#pragma once

#include <cuda_runtime.h>

namespace chvit::ptx {

struct Float16 { uint16_t bits; };
struct BFloat16 { uint16_t bits; };

inline char* shared_memory() { return emulator::shared_memory(); }
inline void copy_async(void* shared, const void* global) { emulator::start_copy(shared, global); }
inline void commit_copies() { emulator::commit_copies(); }
template <int kPending>
void wait_copies() { emulator::wait_copies(kPending); }

void load_matrices(uint32_t (&m)[4], const void* row);
void load_matrices_transposed(uint32_t (&m)[4], const void* row);
void mma(Float16, float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1);
void mma(BFloat16, float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1);
uint32_t pack(Float16, float low, float high);
uint32_t pack(BFloat16, float low, float high);
float2 unpack(Float16, uint32_t pair);
float2 unpack(BFloat16, uint32_t pair);
float exp2(float x);

}  // namespace chvit::ptx

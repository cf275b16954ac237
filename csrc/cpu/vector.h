// A vector of floats in the instruction set that the file is compiled for. All that differs between the sets is here.
//
// The kernels are compiled once for each set and linked together. So all their functions are local to their object
// file, and they call no template of the standard library: the linker could give its AVX-512 copy to every set.
#pragma once

#include <stdint.h>

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define CHVIT_INLINE inline __attribute__((always_inline))
#define CHVIT_FLAT __attribute__((flatten))
#define CHVIT_UNROLL _Pragma("GCC unroll 16")

namespace chvit::cpu {
namespace {

// A product keeps kTileRows x kTileVectors sums in registers: 24 of 32 registers, or 12 of 16.
constexpr int kTileRows = 6;
#if defined(__AVX512F__)
constexpr int kLanes = 16, kTileVectors = 4;
#define CHVIT_ZIP(a, b) \
  a, b, a + 1, b + 1, a + 2, b + 2, a + 3, b + 3, a + 4, b + 4, a + 5, b + 5, a + 6, b + 6, a + 7, b + 7
#elif defined(__AVX2__)
constexpr int kLanes = 8, kTileVectors = 2;
#define CHVIT_ZIP(a, b) a, b, a + 1, b + 1, a + 2, b + 2, a + 3, b + 3
#elif defined(__aarch64__)
constexpr int kLanes = 4, kTileVectors = 4;
#define CHVIT_ZIP(a, b) a, b, a + 1, b + 1
#else
constexpr int kLanes = 4, kTileVectors = 2;
#define CHVIT_ZIP(a, b) a, b, a + 1, b + 1
#endif

typedef float Vec __attribute__((vector_size(4 * kLanes)));
typedef int32_t Ints __attribute__((vector_size(4 * kLanes)));
typedef float UnalignedVec __attribute__((vector_size(4 * kLanes), aligned(4)));

constexpr int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }
constexpr int64_t parts_of(int64_t count, int64_t size) { return (count + size - 1) / size; }

CHVIT_INLINE Vec load(const float* from) { return *reinterpret_cast<const UnalignedVec*>(from); }
CHVIT_INLINE void store(float* to, Vec x) { *reinterpret_cast<UnalignedVec*>(to) = x; }
CHVIT_INLINE Vec all(float x) { return x - Vec{}; }
CHVIT_INLINE Vec larger(Vec a, Vec b) { return a > b ? a : b; }  // b, if either is NaN

// The first `count` floats, or all if there are more. The other lanes read as zero, and are not written.
CHVIT_INLINE Vec load(const float* from, int64_t count) {
  if (count >= kLanes) return load(from);
  Vec x{};
  for (int lane = 0; lane < count; lane++) x[lane] = from[lane];
  return x;
}

CHVIT_INLINE void store(float* to, Vec x, int64_t count) {
  if (count >= kLanes) return store(to, x);
  for (int lane = 0; lane < count; lane++) to[lane] = x[lane];
}

CHVIT_INLINE Vec first_lanes(Vec x, int count) {
  for (int lane = count; lane < kLanes; lane++) x[lane] = 0;
  return x;
}

// a * b + c. It is spelt out so that two sums of the same terms round alike, whatever the compiler would contract.
CHVIT_INLINE Vec fused(Vec a, Vec b, Vec c) {
#if defined(__AVX512F__)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(__AVX2__)
  return _mm256_fmadd_ps(a, b, c);
#elif defined(__aarch64__)
  return vfmaq_f32(c, a, b);
#else
  return a * b + c;
#endif
}

// The polynomial with these coefficients, from the constant one up.
CHVIT_INLINE Vec polynomial(Vec, float last) { return all(last); }

template <class... Rest>
CHVIT_INLINE Vec polynomial(Vec x, float first, float second, Rest... rest) {
  return fused(polynomial(x, second, rest...), x, all(first));
}

// 2^x for x from -1/2 to 1/2, to 2e-7 of its value. It is exactly 1 at 0.
CHVIT_INLINE Vec two_to_fraction(Vec x) {
  return polynomial(x, 1.0f, 0.693147004f, 0.240222424f, 0.0555073358f, 0.00967151299f, 0.00132647273f);
}

// The same for any x below 127.
CHVIT_INLINE Vec two_to(Vec x) {
#if defined(__AVX512F__)
  const Vec fraction = _mm512_maskz_reduce_ps(-1, x, _MM_FROUND_TO_NEAREST_INT);
  return _mm512_maskz_scalef_ps(-1, two_to_fraction(fraction), x - fraction);
#else
  typedef uint32_t Bits __attribute__((vector_size(4 * kLanes)));
  x = larger(all(-127), x);
  const Vec shift = all(0x1.8p23f + 127), shifted = x + shift;  // The sum rounds x; its low bits are the exponent's.
  return two_to_fraction(x - (shifted - shift)) * Vec(Bits(shifted) << 23);
#endif
}

CHVIT_INLINE Vec exponential(Vec x) { return two_to(x * 1.44269504f); }

// Lanes of `a` and `b` by turns, from lane kFirst of each.
template <int kFirst>
CHVIT_INLINE Vec zip(Vec a, Vec b) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, CHVIT_ZIP(kFirst, kFirst + kLanes));
#else
  return __builtin_shuffle(a, b, Ints{CHVIT_ZIP(kFirst, kFirst + kLanes)});
#endif
}

// In every lane.
CHVIT_INLINE Vec sum_of_lanes(Vec x) {
  CHVIT_UNROLL
  for (int round = 0; round < __builtin_ctz(kLanes); round++) x = zip<0>(x, x) + zip<kLanes / 2>(x, x);
  return x;
}

CHVIT_INLINE void transpose(Vec (&rows)[kLanes]) {
  CHVIT_UNROLL
  for (int round = 0; round < __builtin_ctz(kLanes); round++) {
    Vec zipped[kLanes];
    CHVIT_UNROLL
    for (int i = 0; i < kLanes / 2; i++) {
      zipped[2 * i] = zip<0>(rows[i], rows[i + kLanes / 2]);
      zipped[2 * i + 1] = zip<kLanes / 2>(rows[i], rows[i + kLanes / 2]);
    }
    CHVIT_UNROLL
    for (int i = 0; i < kLanes; i++) rows[i] = zipped[i];
  }
}

// While one lives, results below 1e-38 are zero. Sharp attention makes many, and each would cost an x86 150 cycles.
struct FlushToZero {
#if defined(__x86_64__)
  const unsigned before = _mm_getcsr();
  FlushToZero() { _mm_setcsr(before | _MM_FLUSH_ZERO_ON); }
  ~FlushToZero() { _mm_setcsr(before); }
#endif
};

}  // namespace
}  // namespace chvit::cpu

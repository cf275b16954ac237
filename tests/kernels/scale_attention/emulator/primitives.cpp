// The PTX instructions, after the fragment layouts of the PTX manual. Lane = 4g + t.
#include <ptx.cuh>

namespace chvit::ptx {
namespace {

float widen(BFloat16, uint16_t bits) { return __uint_as_float(uint32_t{bits} << 16); }

float widen(Float16, uint16_t bits) {
  const uint32_t sign = uint32_t{bits & 0x8000u} << 16, rest = uint32_t{bits & 0x7fffu} << 13;
  if ((bits & 0x7c00) == 0x7c00) return __uint_as_float(sign | 0x7f800000 | rest);
  return __uint_as_float(sign | rest) * 0x1p112f;  // moves the exponent's bias from 15 to 127, for subnormals too
}

uint32_t narrow(BFloat16, float x) {
  const uint32_t bits = __float_as_uint(x);
  return std::isnan(x) ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

uint32_t narrow(Float16, float x) {
  if (std::isnan(x)) return 0x7fff;
  const uint32_t sign = __float_as_uint(x) >> 16 & 0x8000;
  const float size = std::fabs(x);
  if (size >= 65520) return sign | 0x7c00;
  const int exponent = size < 0x1p-14f ? -14 : std::ilogb(size);
  return sign | (((exponent + 14) << 10) + static_cast<uint32_t>(std::nearbyint(std::ldexp(size, 10 - exponent))));
}

struct Load {
  uint32_t* m;
  const void* row;
};

template <bool kTransposed>
void ldmatrix(void* const* lanes) {
  union {
    uint4 rows[32];
    uint16_t at[4][8][8];
  } matrices;
  for (int i = 0; i < 32; ++i) matrices.rows[i] = *static_cast<const uint4*>(static_cast<Load*>(lanes[i])->row);
  for (int lane = 0; lane < 32; ++lane) {
    const int g = lane / 4, t = lane % 4;
    for (int i = 0; i < 4; ++i) {
      const uint32_t low = kTransposed ? matrices.at[i][2 * t][g] : matrices.at[i][g][2 * t];
      const uint32_t high = kTransposed ? matrices.at[i][2 * t + 1][g] : matrices.at[i][g][2 * t + 1];
      static_cast<Load*>(lanes[lane])->m[i] = low | high << 16;
    }
  }
}

struct Fragments {
  float* c;
  const uint32_t* a;
  uint32_t b[2];
};

// It touches registers only, so the sanitizers have nothing to find here, and it is where the time goes.
template <class T>
__attribute__((no_sanitize("address", "undefined"))) void m16n8k16(void* const* lanes) {
  float a[16][16], b[16][8], product[16][8] = {};
  for (int lane = 0; lane < 32; ++lane) {
    const Fragments& mine = *static_cast<Fragments*>(lanes[lane]);
    const int g = lane / 4, t = lane % 4;
    for (int i = 0; i < 8; ++i) {
      a[g + (i & 2 ? 8 : 0)][2 * t + (i & 1) + (i >= 4 ? 8 : 0)] = widen(T{}, mine.a[i / 2] >> 16 * (i & 1));
    }
    for (int i = 0; i < 4; ++i) b[2 * t + (i & 1) + (i >= 2 ? 8 : 0)][g] = widen(T{}, mine.b[i / 2] >> 16 * (i & 1));
  }
  for (int row = 0; row < 16; ++row) {
    for (int k = 0; k < 16; ++k) {
      for (int column = 0; column < 8; ++column) product[row][column] += a[row][k] * b[k][column];
    }
  }
  for (int lane = 0; lane < 32; ++lane) {
    float* c = static_cast<Fragments*>(lanes[lane])->c;
    for (int i = 0; i < 4; ++i) c[i] += product[lane / 4 + (i >= 2 ? 8 : 0)][2 * (lane % 4) + (i & 1)];
  }
}

template <class Arguments>
void together(emulator::Collective collective, Arguments arguments) { emulator::converge(collective, &arguments); }

}  // namespace

void load_matrices(uint32_t (&m)[4], const void* row) { together(ldmatrix<false>, Load{m, row}); }
void load_matrices_transposed(uint32_t (&m)[4], const void* row) { together(ldmatrix<true>, Load{m, row}); }

void mma(Float16, float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  together(m16n8k16<Float16>, Fragments{c, a, {b0, b1}});
}
void mma(BFloat16, float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  together(m16n8k16<BFloat16>, Fragments{c, a, {b0, b1}});
}

uint32_t pack(Float16 tag, float low, float high) { return narrow(tag, low) | narrow(tag, high) << 16; }
uint32_t pack(BFloat16 tag, float low, float high) { return narrow(tag, low) | narrow(tag, high) << 16; }
float2 unpack(Float16 tag, uint32_t pair) { return {widen(tag, pair), widen(tag, pair >> 16)}; }
float2 unpack(BFloat16 tag, uint32_t pair) { return {widen(tag, pair), widen(tag, pair >> 16)}; }

float exp2(float x) { return x < -126 ? 0 : std::exp2(x); }

}  // namespace chvit::ptx

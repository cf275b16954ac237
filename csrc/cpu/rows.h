// What lies between a block's products: the bias with GELU, and the residual add with LayerNorm. Each is one pass over
// the rows, where PyTorch's operators make two to five. A call takes one chunk of rows, and gives that chunk's sums.
#pragma once

#include <math.h>
#include <string.h>

#include "kernels.h"
#include "vector.h"

namespace chvit::cpu {
namespace {

// `visit(column, count)` for each vector of a row. Only the last can have fewer than kLanes.
template <class Visit>
CHVIT_INLINE void across(int width, Visit visit) {
  int at = 0;
  for (; at + kLanes <= width; at += kLanes) visit(at, kLanes);
  if (at < width) visit(at, width - at);
}

CHVIT_INLINE void add_to(float* sums, Vec x, int count) { store(sums, load(sums, count) + x, count); }

struct Normal {
  Vec below, density;  // the standard normal's share below x, and its density there
};

// The tail beyond |x| is the density times a polynomial in 1 / (1 + p |x|), fitted to 2e-8.
CHVIT_INLINE Normal normal(Vec x) {
  const Vec bell = two_to(x * x * -0.721347520f), t = 1 / fused(larger(x, -x), all(0.2775f), all(1));
  const Vec tail =
      bell * t * polynomial(t, 0.117295206f, 0.0539831407f, 0.303533703f, -0.286810905f, 0.422984302f, -0.110985465f);
  return {x < 0 ? tail : 1 - tail, bell * 0.398942280f};
}

CHVIT_FLAT void gelu_forward(const GeluForward& arguments, Chunk chunk) {
  [[maybe_unused]] const FlushToZero flush;
  const GeluForward a = arguments;
  for (int64_t row = chunk.first * a.width; row < chunk.last * a.width; row += a.width) {
    across(a.width, [&](int at, int count) {
      const Vec x = load(a.pre + row + at, count) + load(a.bias + at, count);
      store(a.pre + row + at, x, count);
      store(a.hidden + row + at, x * normal(x).below, count);
    });
  }
}

CHVIT_FLAT void gelu_backward(const GeluBackward& arguments, Chunk chunk) {
  [[maybe_unused]] const FlushToZero flush;
  const GeluBackward a = arguments;
  float* const sums = a.sums + chunk.index * a.width;
  memset(sums, 0, a.width * sizeof(float));
  for (int64_t row = chunk.first * a.width; row < chunk.last * a.width; row += a.width) {
    across(a.width, [&](int at, int count) {
      const Vec x = load(a.pre + row + at, count);
      const auto [below, density] = normal(x);
      const Vec d_pre = load(a.gradient + row + at, count) * fused(x, density, below);
      store(a.gradient + row + at, d_pre, count);
      store(a.hidden + row + at, x * below, count);
      add_to(sums + at, d_pre, count);
    });
  }
}

CHVIT_FLAT void norm_forward(const NormForward& arguments, Chunk chunk) {
  const NormForward a = arguments;
  for (int64_t index = chunk.first; index < chunk.last; index++) {
    const int64_t row = index * a.width;
    const Vec scale = all(a.scale ? a.scale[index] : 1);
    Vec sum{}, rest{}, squares{};
    across(a.width, [&](int at, int count) {
      const Vec total = fused(load(a.x + row + at, count), scale, load(a.residual + row + at, count));
      store(a.total + row + at, total, count);
      sum += total;
    });
    // A mean far from zero loses its last bits in that sum. The pass for the variance finds them again.
    const Vec rough = sum_of_lanes(sum) / float(a.width);
    across(a.width, [&](int at, int count) {
      const Vec centred = first_lanes(load(a.total + row + at, count) - rough, count);
      rest += centred;
      squares = fused(centred, centred, squares);
    });
    rest = sum_of_lanes(rest) / float(a.width);
    const Vec mean = rough + rest, variance = larger(Vec{}, sum_of_lanes(squares) / float(a.width) - rest * rest);
    const float rstd = 1 / sqrtf(variance[0] + a.eps);
    across(a.width, [&](int at, int count) {
      const Vec unit = (load(a.total + row + at, count) - mean) * rstd;
      store(a.normed + row + at, fused(unit, load(a.weight + at, count), load(a.bias + at, count)), count);
    });
    a.stats[2 * index] = mean[0];
    a.stats[2 * index + 1] = rstd;
  }
}

CHVIT_FLAT void norm_backward(const NormBackward& arguments, Chunk chunk) {
  const NormBackward a = arguments;
  float* const sums = a.sums + chunk.index * 3 * a.width;
  memset(sums, 0, 3 * a.width * sizeof(float));
  for (int64_t index = chunk.first; index < chunk.last; index++) {
    const int64_t row = index * a.width;
    const float mean = a.stats[2 * index], rstd = a.stats[2 * index + 1], scale = a.scale ? a.scale[index] : 1;
    Vec level{}, slope{};
    across(a.width, [&](int at, int count) {
      const Vec unit = (load(a.total + row + at, count) - mean) * rstd, d_normed = load(a.d_normed + row + at, count);
      const Vec d_unit = d_normed * load(a.weight + at, count);
      level += d_unit;
      slope = fused(d_unit, unit, slope);
      add_to(sums + at, d_normed * unit, count);
      add_to(sums + a.width + at, d_normed, count);
    });
    level = sum_of_lanes(level) / float(a.width);
    slope = sum_of_lanes(slope) / float(a.width);
    across(a.width, [&](int at, int count) {
      const Vec unit = (load(a.total + row + at, count) - mean) * rstd;
      const Vec d_unit = load(a.d_normed + row + at, count) * load(a.weight + at, count);
      const Vec d_sum = fused(d_unit - fused(unit, slope, level), all(rstd), load(a.d_total + row + at, count));
      store(a.d_residual + row + at, d_sum, count);
      store(a.d_x + row + at, d_sum * scale, count);
      add_to(sums + 2 * a.width + at, d_sum * scale, count);
    });
  }
}

}  // namespace
}  // namespace chvit::cpu

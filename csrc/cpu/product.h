// The matrix product of small blocks that lie in the cache. All seven products of attention's two passes are this one.
#pragma once

#include "vector.h"

namespace chvit::cpu {
namespace {

// Rows of floats, `stride` apart. A row that is read as vectors holds a whole number of them.
struct Block {
  float* data;
  int64_t stride;

  float* row(int64_t index) const { return data + index * stride; }
  Block from(int64_t index, int64_t vector = 0) const { return {row(index) + vector * kLanes, stride}; }
  float at(int64_t index, int64_t column) const { return row(index)[column]; }
  Vec get(int64_t index, int64_t vector) const { return load(row(index) + vector * kLanes); }
  void set(int64_t index, int64_t vector, Vec x) const { store(row(index) + vector * kLanes, x); }
};

// A block read as its transpose.
struct Turned {
  Block block;

  Turned from(int64_t index) const { return {{block.data + index, block.stride}}; }
  float at(int64_t index, int64_t column) const { return block.at(column, index); }
};

// How a product joins what its result holds already: not at all, as a sum, or as a sum after a factor for each row.
struct Replacing {
  Vec operator()(int64_t, Vec, Vec sum) const { return sum; }
};

struct Adding {
  Vec operator()(int64_t, Vec before, Vec sum) const { return before + sum; }
};

struct Shrinking {
  const float* factors;

  Vec operator()(int64_t row, Vec before, Vec sum) const { return fused(before, all(factors[row]), sum); }
};

// Inlined, its addresses would be hoisted out of the loops around it, and crowd the registers.
template <int kRows, int kVectors, class Left, class Join>
__attribute__((noinline)) void tile(Block to, Left left, Block right, int64_t depth, Join join, int64_t first_row) {
  Vec sums[kRows][kVectors] = {};
  int64_t k = 0;
  do {
    Vec across[kVectors];
    CHVIT_UNROLL
    for (int j = 0; j < kVectors; j++) across[j] = right.get(k, j);
    CHVIT_UNROLL
    for (int i = 0; i < kRows; i++) {
      const Vec factor = all(left.at(i, k));
      CHVIT_UNROLL
      for (int j = 0; j < kVectors; j++) sums[i][j] = fused(factor, across[j], sums[i][j]);
    }
  } while (++k < depth);
  CHVIT_UNROLL
  for (int i = 0; i < kRows; i++) {
    CHVIT_UNROLL
    for (int j = 0; j < kVectors; j++) to.set(i, j, join(first_row + i, to.get(i, j), sums[i][j]));
  }
}

struct Sizes {
  int rows, depth, vectors;
};

// A panel kVectors wide, from `row` down: whole tiles, then lower ones for the rest.
template <int kRows, int kVectors, class Left, class Join>
CHVIT_INLINE void panel(Block to, Left left, Block right, Sizes sizes, Join join, int row) {
  for (; row + kRows <= sizes.rows; row += kRows) {
    tile<kRows, kVectors>(to.from(row), left.from(row), right, sizes.depth, join, row);
  }
  if constexpr (kRows > 1) panel<(kRows > 2 ? kRows - 2 : 1), kVectors>(to, left, right, sizes, join, row);
}

// `left` [rows, depth] times `right` [depth, vectors], joined with `to`. The depth is 1 at least. A sum takes its terms
// in order, so its bits do not depend on the tile that it falls in.
template <int kVectors = kTileVectors, class Left, class Join>
void product(Block to, Left left, Block right, Sizes sizes, Join join, int vector = 0) {
  for (; vector + kVectors <= sizes.vectors; vector += kVectors) {
    panel<kTileRows, kVectors>(to.from(0, vector), left, right.from(0, vector), sizes, join, 0);
  }
  if constexpr (kVectors > 1) {
    if (vector < sizes.vectors) product<kVectors - 1>(to, left, right, sizes, join, vector);
  }
}

}  // namespace
}  // namespace chvit::cpu

// FlashAttention for one head of one sequence.
//
// A task copies its keys and values into dense rows. Each block of queries then walks over them, a step at a time.
// Scores lie as [key, query], with the queries across the lanes, so the softmax never sums across lanes. The backward
// pass is one walk too: a task owns its keys' gradients, so it adds to them in a fixed order, with no atomics.
#pragma once

#include <math.h>
#include <string.h>

#include "kernels.h"
#include "product.h"

namespace chvit::cpu {
namespace {

struct Range {
  int64_t first;
  int count;

  int vectors() const { return parts_of(count, kLanes); }
};

// Cuts `length` into the fewest parts of at most `most`. They are about equal, and start at multiples of `unit`, so a
// length of 197 leaves no part of 5.
class Parts {
 public:
  Parts(int64_t length, int most, int unit)
      : count(parts_of(length, most)), length_(length), unit_(unit), units_(parts_of(length, unit)) {}

  Range operator[](int64_t index) const { return {edge(index), int(edge(index + 1) - edge(index))}; }

  const int64_t count;

 private:
  int64_t edge(int64_t index) const { return smaller(length_, index * units_ / count * unit_); }

  const int64_t length_, unit_, units_;
};

// What both passes do with a task's rows and its scratch.
struct Head {
  Head(const Attention& attention, const Task& task, float* scratch)
      : a(attention), task(task), size(attention.head_size), vectors(parts_of(size, kLanes)), free(scratch) {}

  const Attention& a;
  const Task& task;
  const int size, vectors;
  float* free;

  // From the scratch: `count` rows of the head's size, or rows with a lane for each query.
  Block new_rows(int64_t count) { return take(count, vectors * kLanes); }
  Block new_lanes(int64_t count) { return take(count, kQueries); }

  Block take(int64_t count, int64_t stride) {
    free += count * stride;
    return {free - count * stride, stride};
  }

  Block of(const Operand& x, int64_t first = 0) const {
    return {x.data + (task.start + first) * x.row_stride + task.head * x.head_stride, x.row_stride};
  }

  // Rows far apart lie on different pages, where the processor does not read ahead by itself.
  void read(Block to, Block from, int64_t count, float factor = 1) const {
    for (int64_t i = 0; i < count; i++) {
      const float* ahead = from.row(smaller(i + 8, count - 1));
      for (int j = 0; j < size; j += kWidest) __builtin_prefetch(ahead + j);
      for (int j = 0; j < vectors; j++) to.set(i, j, load(from.row(i) + j * kLanes, size - j * kLanes) * factor);
    }
  }

  template <class Factor>
  void write(Block to, Block from, int64_t count, Factor factor) const {
    for (int64_t i = 0; i < count; i++) {
      const float* ahead = to.row(smaller(i + 8, count - 1));
      for (int j = 0; j < size; j += kWidest) __builtin_prefetch(ahead + j, 1);
      const Vec times = all(factor(i));
      for (int j = 0; j < vectors; j++) store(to.row(i) + j * kLanes, from.get(i, j) * times, size - j * kLanes);
    }
  }

  // [queries, head size] -> [head size, queries]. The lanes past the last query are zero.
  void turn(Block to, Block from, Range own) const {
    for (int i = 0; i < own.vectors(); i++) {
      for (int j = 0; j < vectors; j++) {
        Vec square[kLanes];
        CHVIT_UNROLL
        for (int r = 0; r < kLanes; r++) square[r] = i * kLanes + r < own.count ? from.get(i * kLanes + r, j) : Vec{};
        transpose(square);
        CHVIT_UNROLL
        for (int r = 0; r < kLanes; r++) to.set(j * kLanes + r, i, square[r]);
      }
    }
  }

  static void clear(Block rows, int64_t count) { memset(rows.data, 0, count * rows.stride * sizeof(float)); }
};

// The online softmax of a block of queries. `top` is the largest score so far, and `total` the sum of the weights
// relative to it. `shrink` is the factor that the last step put on all that was summed before it.
struct Softmax {
  alignas(64) float top[kQueries], total[kQueries], shrink[kQueries];

  Softmax() {
    for (int i = 0; i < kQueries; i++) top[i] = -INFINITY, total[i] = 0;
  }

  // Turns a step's scores into weights.
  void step(Block scores, int keys, int vectors) {
    for (int j = 0; j < vectors; j++) {
      const int at = j * kLanes;
      const Vec before = load(top + at);
      Vec tops[4] = {before, before, before, before}, sum{};
      for (int key = 0; key < keys; key += 4) {
        CHVIT_UNROLL
        for (int i = 0; i < 4; i++) tops[i] = larger(scores.get(smaller(key + i, keys - 1), j), tops[i]);
      }
      const Vec now = larger(larger(tops[0], tops[1]), larger(tops[2], tops[3]));
      const Vec factor = exponential(before - now);
#pragma GCC unroll 4
      for (int key = 0; key < keys; key++) {
        const Vec weight = exponential(scores.get(key, j) - now);
        scores.set(key, j, weight);
        sum += weight;
      }
      store(top + at, now);
      store(shrink + at, factor);
      store(total + at, fused(load(total + at), factor, sum));
    }
  }
};

struct Forward : Head {
  using Head::Head;

  const Block keys = new_rows(task.length), values = new_rows(task.length), scores = new_lanes(kKeys);

  struct Queries {
    Range own;
    Block sums, turned;
    Softmax softmax;
  };

  void begin() {
    read(keys, of(a.k), task.length);
    read(values, of(a.v), task.length);
  }

  Queries open(Range own) {
    const Queries q{own, new_rows(kQueries), new_lanes(vectors * kLanes), {}};
    read(q.sums, of(a.q, own.first), own.count, a.scale);
    turn(q.turned, q.sums, own);
    clear(q.sums, own.count);
    return q;
  }

  void step(Queries& q, Range step) {
    const auto [first, count] = step;
    product(scores, keys.from(first), q.turned, {count, size, q.own.vectors()}, Replacing{});
    q.softmax.step(scores, count, q.own.vectors());
    product(q.sums, Turned{scores}, values.from(first), {q.own.count, count, vectors}, Shrinking{q.softmax.shrink});
  }

  void close(const Queries& q) {
    const Block lse = of(a.lse, q.own.first);
    write(of(a.out, q.own.first), q.sums, q.own.count, [&](int64_t i) { return 1 / q.softmax.total[i]; });
    for (int i = 0; i < q.own.count; i++) *lse.row(i) = q.softmax.top[i] + logf(q.softmax.total[i]);
  }

  void end() {}
};

struct Backward : Head {
  using Head::Head;

  const Block keys = new_rows(task.length), values = new_rows(task.length);
  const Block d_keys = new_rows(task.length), d_values = new_rows(task.length);
  const Block weights = new_lanes(kKeys), d_scores = new_lanes(kKeys);

  struct Queries {
    Range own;
    Block rows, d_rows, d_outs, turned, d_outs_turned, lse, delta;
  };

  void begin() {
    read(keys, of(a.k), task.length);
    read(values, of(a.v), task.length);
    clear(d_keys, task.length);
    clear(d_values, task.length);
  }

  Queries open(Range own) {
    Queries q{own, new_rows(kQueries), new_rows(kQueries), new_rows(kQueries),
              new_lanes(vectors * kLanes), new_lanes(vectors * kLanes), new_lanes(1), new_lanes(1)};
    read(q.d_outs, of(a.d_out, own.first), own.count);
    turn(q.d_outs_turned, q.d_outs, own);
    find_delta(q);
    read(q.rows, of(a.q, own.first), own.count, a.scale);
    turn(q.turned, q.rows, own);
    for (int i = 0; i < kQueries; i++) q.lse.data[i] = i < own.count ? *of(a.lse, own.first).row(i) : 0;
    clear(q.d_rows, own.count);
    return q;
  }

  // `delta` is d_out . out. It is summed just as the products sum d_out . value, so the two cancel exactly where a
  // query sees one key alone. The outputs pass through the queries' own blocks, which are still free.
  void find_delta(const Queries& q) const {
    read(q.rows, of(a.out, q.own.first), q.own.count);
    turn(q.turned, q.rows, q.own);
    for (int j = 0; j < q.own.vectors(); j++) {
      Vec sum{};
      for (int k = 0; k < size; k++) sum = fused(q.turned.get(k, j), q.d_outs_turned.get(k, j), sum);
      q.delta.set(0, j, sum);
    }
  }

  void step(const Queries& q, Range step) {
    const auto [first, count] = step;
    const Sizes across_queries{count, size, q.own.vectors()}, over_queries{count, q.own.count, vectors};
    product(weights, keys.from(first), q.turned, across_queries, Replacing{});
    product(d_scores, values.from(first), q.d_outs_turned, across_queries, Replacing{});
    through_softmax(weights, d_scores, q, count);
    product(d_values.from(first), weights, q.d_outs, over_queries, Adding{});
    product(d_keys.from(first), d_scores, q.rows, over_queries, Adding{});
    product(q.d_rows, Turned{d_scores}, keys.from(first), {q.own.count, count, vectors}, Adding{});
  }

  // In place: from the scores and the weights' gradient to the weights and the scores' gradient.
  static void through_softmax(Block scores, Block slopes, const Queries& q, int keys) {
    for (int j = 0; j < q.own.vectors(); j++) {
      const Vec lse = q.lse.get(0, j), delta = q.delta.get(0, j);
#pragma GCC unroll 4
      for (int key = 0; key < keys; key++) {
        const Vec weight = exponential(scores.get(key, j) - lse);
        scores.set(key, j, weight);
        slopes.set(key, j, weight * (slopes.get(key, j) - delta));
      }
    }
  }

  void close(const Queries& q) {
    write(of(a.d_q, q.own.first), q.d_rows, q.own.count, [&](int64_t) { return a.scale; });
  }

  void end() {
    write(of(a.d_k), d_keys, task.length, [](int64_t) { return 1.0f; });
    write(of(a.d_v), d_values, task.length, [](int64_t) { return 1.0f; });
  }
};

// Where the keys have more floats than this, a task outgrows a core's own cache. Several blocks of queries then take
// each step together.
constexpr int kNearFloats = 1 << 16;

template <class Direction>
void walk(const Attention& attention, const Task& task, float* scratch) {
  [[maybe_unused]] const FlushToZero flush;
  const Parts blocks{task.length, kQueries, kLanes}, steps{task.length, kKeys, kTileRows};
  const int64_t first = blocks.count * task.share / task.shares, last = blocks.count * (task.share + 1) / task.shares;
  const int together = task.length * attention.head_size > kNearFloats ? kTogether : 1;
  Direction pass(attention, task, scratch);
  float* const for_queries = pass.free;
  pass.begin();
  for (int64_t block = first; block < last; block += together) {
    const int count = smaller(together, last - block);
    typename Direction::Queries queries[kTogether];
    pass.free = for_queries;
    for (int i = 0; i < count; i++) queries[i] = pass.open(blocks[block + i]);
    for (int64_t step = 0; step < steps.count; step++) {
      for (int i = 0; i < count; i++) pass.step(queries[i], steps[step]);
    }
    for (int i = 0; i < count; i++) pass.close(queries[i]);
  }
  pass.end();
}

}  // namespace
}  // namespace chvit::cpu

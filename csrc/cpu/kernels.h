// The kernels for a CPU, in float32: their arguments, a table of them for each instruction set, and how to run them.
// The bits of every result are the same on any number of threads.
#pragma once

#include <stdint.h>

namespace chvit::cpu {

constexpr int kQueries = 64;    // the most in a block
constexpr int kTogether = 4;    // the most blocks that take a step together
constexpr int kKeys = 72;       // the most in a step
constexpr int kWidest = 16;     // the floats in a cache line, and in the widest vector
constexpr int kChunkRows = 64;  // of the kernels on rows

// A tensor [T, H, d] whose last axis is dense. The strides are in floats.
struct Operand {
  float* data;
  int64_t row_stride, head_stride;
};

// `lse` is the log-sum-exp of each query's scores. The forward pass writes it and `out`, and uses no gradient.
struct Attention {
  int heads, head_size;
  float scale;
  Operand q, k, v, out, lse, d_out{}, d_q{}, d_k{}, d_v{};
};

// The rows of a sequence, of which there is one at least.
struct Span {
  int32_t start, end;
};

// One head of the sequence in rows `start` to `start + length`. Of its blocks of queries, the forward pass takes share
// number `share` of `shares`.
struct Task {
  int64_t start, length;
  int head, share, shares;
};

// The kernels on rows take dense [T, width] and [width]. `scale` is [T] or null, `stats` is [T, 2], and `sums` has a
// part for each chunk. chvit_kernels/chain/choices.py says what they hold.
struct GeluForward {
  int width;
  float *pre, *bias, *hidden;  // `pre` comes without the bias and leaves with it, unless `hidden` is the same memory.
};

struct GeluBackward {
  int width;
  float *gradient, *pre, *hidden, *sums;  // `gradient` comes as that of `hidden`, and leaves as that of `pre`.
};

struct NormForward {
  int width;
  float *x, *residual, *weight, *bias, *scale, *normed, *total, *stats;
  float eps;
};

struct NormBackward {
  int width;
  float *d_normed, *d_total, *total, *stats, *weight, *scale, *d_x, *d_residual, *sums;
};

struct Chunk {
  int64_t index, first, last;
};

template <class Arguments>
using RowKernel = void (*)(const Arguments&, Chunk);
using AttentionKernel = void (*)(const Attention&, const Task&, float* scratch);

struct Kernels {
  AttentionKernel attention_forward, attention_backward;
  RowKernel<GeluForward> gelu_forward;
  RowKernel<GeluBackward> gelu_backward;
  RowKernel<NormForward> norm_forward;
  RowKernel<NormBackward> norm_backward;
};

extern const Kernels avx512, avx2, baseline;  // On ARM there is only the last, which is NEON there.

// What one thread needs for attention on sequences up to `longest`. It is a whole number of cache lines.
int64_t scratch_floats(int64_t longest, int head_size, bool backward);

// A pass over `count` sequences. `scratch` has `scratch_floats` for each thread.
void attend(const Kernels& kernels, bool backward, const Attention& attention, const Span* spans, int64_t count,
            int threads, float* scratch);

template <class Arguments>
void on_rows(RowKernel<Arguments> kernel, const Arguments& arguments, int64_t rows, int threads);

}  // namespace chvit::cpu

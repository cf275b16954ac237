// Runs every CPU kernel beside its formula in double, without Python: for the sanitizers, and for other processors.
// Each buffer has exactly its size and starts as NaN, so that a stray access or a value never written shows.
#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <random>
#include <vector>

#include "kernels.h"

using namespace chvit::cpu;
using Floats = std::vector<float>;
using Doubles = std::vector<double>;

int compared = 0;

Floats blank(size_t count) { return Floats(count, NAN); }

Floats drawn(size_t count) {
  static std::mt19937 generator(0);
  Floats x(count);
  for (float& value : x) value = std::normal_distribution<float>()(generator);
  return x;
}

void compare(const char* name, const Floats& got, const Doubles& exact) {
  double largest = 1;
  for (double value : exact) largest = std::max(largest, std::abs(value));
  for (size_t i = 0; i < exact.size(); i++) {
    if (std::abs(got.at(i) - exact[i]) <= 4e-6 * largest) continue;
    std::printf("%s[%zu of %zu] is %.9g, not %.9g\n", name, i, exact.size(), got[i], exact[i]);
    std::exit(1);
  }
  compared++;
}

void check_attention(const std::vector<Span>& spans, int heads, int size, int threads) {
  const int rows = spans.back().end, width = heads * size, count = spans.size();
  const float scale = 1 / std::sqrt(size);
  Floats q = drawn(rows * width), k = drawn(q.size()), v = drawn(q.size()), d_out = drawn(q.size());
  Floats out = blank(q.size()), d_q = out, d_k = out, d_v = out, lse = blank(heads * rows);
  const auto of = [&](Floats& x) { return Operand{x.data(), width, size}; };
  const Attention attention{heads, size, scale, of(q), of(k), of(v), of(out), {lse.data(), 1, rows},
                            of(d_out), of(d_q), of(d_k), of(d_v)};
  int longest = 0;
  for (const Span& span : spans) longest = std::max(longest, span.end - span.start);
  for (bool backward : {false, true}) {
    Floats scratch = blank(threads * scratch_floats(longest, size, backward));
    attend(CHVIT_SET, backward, attention, spans.data(), count, threads, scratch.data());
  }

  Doubles o(q.size()), dq = o, dk = o, dv = o, sums(lse.size());
  for (const Span& span : spans) {
    const int start = span.start, end = span.end;
    for (int head = 0; head < heads; head++) {
      const auto at = [&](int row) { return row * width + head * size; };
      for (int i = start; i < end; i++) {
        Doubles weights(end), slopes(end);
        double total = 0, delta = 0;
        for (int j = start; j < end; j++) {
          double score = 0;
          for (int d = 0; d < size; d++) score += double(q[at(i) + d]) * k[at(j) + d];
          for (int d = 0; d < size; d++) slopes[j] += double(d_out[at(i) + d]) * v[at(j) + d];
          total += weights[j] = std::exp(score * scale);
        }
        sums[head * rows + i] = std::log(total);
        for (int j = start; j < end; j++) delta += (weights[j] /= total) * slopes[j];
        for (int j = start; j < end; j++) {
          const double d_score = weights[j] * (slopes[j] - delta) * scale;
          for (int d = 0; d < size; d++) {
            o[at(i) + d] += weights[j] * v[at(j) + d], dv[at(j) + d] += weights[j] * d_out[at(i) + d];
            dq[at(i) + d] += d_score * k[at(j) + d], dk[at(j) + d] += d_score * q[at(i) + d];
          }
        }
      }
    }
  }
  compare("out", out, o), compare("lse", lse, sums);
  compare("d_q", d_q, dq), compare("d_k", d_k, dk), compare("d_v", d_v, dv);
}

void check_gelu(int rows, int width, int threads) {
  const int chunks = (rows + kChunkRows - 1) / kChunkRows;
  const Floats x = drawn(rows * width), d_hidden = drawn(x.size());
  Floats pre = x, gradient = d_hidden, bias = drawn(width), hidden = blank(x.size()), again = hidden;
  Floats sums = blank(chunks * width);
  on_rows(CHVIT_SET.gelu_forward, {width, pre.data(), bias.data(), hidden.data()}, rows, threads);
  on_rows(CHVIT_SET.gelu_backward, {width, gradient.data(), pre.data(), again.data(), sums.data()}, rows, threads);

  Doubles y(x.size()), d_x = y, d_bias(sums.size());
  for (int i = 0; i < rows * width; i++) {
    const double z = x[i] + bias[i % width], below = std::erfc(-z / std::sqrt(2)) / 2;
    y[i] = z * below;
    d_x[i] = d_hidden[i] * (below + z * std::exp(-z * z / 2) / std::sqrt(2 * M_PI));
    d_bias[i / width / kChunkRows * width + i % width] += d_x[i];
  }
  compare("hidden", hidden, y), compare("hidden again", again, y);
  compare("d_pre", gradient, d_x), compare("d_bias", sums, d_bias);
}

void check_norm(int rows, int width, int threads) {
  const int chunks = (rows + kChunkRows - 1) / kChunkRows, count = rows * width;
  Floats x = drawn(count), residual = drawn(count), d_normed = drawn(count), d_total = drawn(count);
  Floats weight = drawn(width), bias = drawn(width), scale = drawn(rows), stats = blank(2 * rows);
  Floats normed = blank(count), total = normed, d_x = normed, d_residual = normed, sums = blank(chunks * 3 * width);
  on_rows(CHVIT_SET.norm_forward,
          {width, x.data(), residual.data(), weight.data(), bias.data(), scale.data(), normed.data(), total.data(),
           stats.data(), 0.1f},
          rows, threads);
  on_rows(CHVIT_SET.norm_backward,
          {width, d_normed.data(), d_total.data(), total.data(), stats.data(), weight.data(), scale.data(), d_x.data(),
           d_residual.data(), sums.data()},
          rows, threads);

  Doubles t(count), y = t, dx = t, dr = t, parts(sums.size());
  for (int row = 0; row < rows; row++) {
    const int first = row * width;
    double mean = 0, variance = 0, level = 0, slope = 0, *part = &parts[row / kChunkRows * 3 * width];
    for (int i = first; i < first + width; i++) mean += (t[i] = double(scale[row]) * x[i] + residual[i]) / width;
    for (int i = first; i < first + width; i++) variance += (t[i] - mean) * (t[i] - mean) / width;
    const double rstd = 1 / std::sqrt(variance + 0.1f);
    for (int j = 0, i = first; j < width; j++, i++) {
      level += d_normed[i] * weight[j] / width, slope += d_normed[i] * weight[j] * (t[i] - mean) * rstd / width;
    }
    for (int j = 0, i = first; j < width; j++, i++) {
      const double unit = (t[i] - mean) * rstd;
      y[i] = unit * weight[j] + bias[j];
      dr[i] = (d_normed[i] * weight[j] - level - unit * slope) * rstd + d_total[i], dx[i] = dr[i] * scale[row];
      part[j] += d_normed[i] * unit, part[width + j] += d_normed[i], part[2 * width + j] += dx[i];
    }
  }
  compare("total", total, t), compare("normed", normed, y);
  compare("d_x", d_x, dx), compare("d_residual", d_residual, dr), compare("sums", sums, parts);
}

int main() {
  for (int threads : {1, 3}) {
    for (int size : {1, 24, 64, 83}) check_attention({{0, 1}, {1, 18}, {18, 91}, {91, 96}}, 2, size, threads);
    check_attention({{0, 333}}, 1, 200, threads);
    for (int rows : {0, 1, 130}) {
      for (int width : {3, 16, 67}) check_gelu(rows, width, threads), check_norm(rows, width, threads);
    }
  }
  std::printf("%d results are right\n", compared);
}

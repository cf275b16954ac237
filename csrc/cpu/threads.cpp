// Cuts a pass into tasks, and hands them to threads.
#include <dlfcn.h>

#include <algorithm>
#include <atomic>
#include <functional>
#include <thread>
#include <vector>

#include "kernels.h"

namespace chvit::cpu {
namespace {

constexpr int kTasksPerThread = 4;

// PyTorch's OpenMP threads spin for a while after each of its operators, and would compete with threads of our own. So
// they do the work, if the process has an OpenMP runtime. Linking one could load a second.
void on_threads(int threads, std::function<void()> work) {
  using Parallel = void (*)(void (*)(void*), void*, unsigned threads, unsigned flags);
  static const auto parallel = reinterpret_cast<Parallel>(dlsym(RTLD_DEFAULT, "GOMP_parallel"));
  if (parallel && threads > 1) {
    return parallel([](void* job) { (*static_cast<std::function<void()>*>(job))(); }, &work, threads, 0);
  }
  std::vector<std::thread> others;
  for (int i = 1; i < threads; i++) others.emplace_back(work);
  work();
  for (std::thread& other : others) other.join();
}

// The tasks of head 0, the longest first. The forward pass shares out the queries of a sequence that would keep the
// other threads waiting.
std::vector<Task> tasks_of(const Span* spans, int64_t count, int heads, int threads, bool backward) {
  const auto cost = [](int64_t length) { return double(length) * length; };
  double total = 0;
  for (int64_t i = 0; i < count; i++) total += heads * cost(spans[i].end - spans[i].start);
  std::vector<Task> tasks;
  for (int64_t i = 0; i < count; i++) {
    const int64_t length = spans[i].end - spans[i].start;
    const int64_t wanted = backward || threads == 1 ? 1 : 1 + int64_t(cost(length) / total * threads * kTasksPerThread);
    const int shares = std::min(wanted, (length + kQueries - 1) / kQueries);
    for (int share = 0; share < shares; share++) tasks.push_back({spans[i].start, length, 0, share, shares});
  }
  std::stable_sort(tasks.begin(), tasks.end(), [](const Task& a, const Task& b) { return a.length > b.length; });
  return tasks;
}

}  // namespace

int64_t scratch_floats(int64_t longest, int head_size, bool backward) {
  const int64_t width = (head_size + kWidest - 1) / kWidest * kWidest;
  if (backward) return (4 * longest + 5 * kTogether * kQueries) * width + (2 * kKeys + 2 * kTogether) * kQueries;
  return (2 * longest + 2 * kTogether * kQueries) * width + kKeys * kQueries;
}

void attend(const Kernels& kernels, bool backward, const Attention& attention, const Span* spans, int64_t count,
            int threads, float* scratch) {
  const std::vector<Task> tasks = tasks_of(spans, count, attention.heads, threads, backward);
  if (tasks.empty()) return;
  const int64_t total = tasks.size() * attention.heads;
  const int64_t floats = scratch_floats(tasks.front().length, attention.head_size, backward);
  std::atomic<int64_t> started{0}, taken{0};
  on_threads(std::min<int64_t>(threads, total), [&] {
    float* own = scratch + started++ * floats;
    for (int64_t index; (index = taken++) < total;) {
      Task task = tasks[index / attention.heads];
      task.head = index % attention.heads;
      (backward ? kernels.attention_backward : kernels.attention_forward)(attention, task, own);
    }
  });
}

template <class Arguments>
void on_rows(RowKernel<Arguments> kernel, const Arguments& arguments, int64_t rows, int threads) {
  const int64_t chunks = (rows + kChunkRows - 1) / kChunkRows;
  std::atomic<int64_t> taken{0};
  on_threads(std::min<int64_t>(threads, chunks), [&] {
    for (int64_t index; (index = taken++) < chunks;) {
      kernel(arguments, {index, index * kChunkRows, std::min(rows, (index + 1) * kChunkRows)});
    }
  });
}

template void on_rows(RowKernel<GeluForward>, const GeluForward&, int64_t, int);
template void on_rows(RowKernel<GeluBackward>, const GeluBackward&, int64_t, int);
template void on_rows(RowKernel<NormForward>, const NormForward&, int64_t, int);
template void on_rows(RowKernel<NormBackward>, const NormBackward&, int64_t, int);

}  // namespace chvit::cpu

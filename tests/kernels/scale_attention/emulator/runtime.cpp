// Runs a grid on one host thread, with a fibre for each CUDA thread.
//
// The schedule is as unfair as the hardware may be: a warp runs alone until it meets a block barrier, and a lane until
// it meets its warp. EMULATOR_ORDER takes them "up", "down" or "shuffled". Shared memory starts as NaN, and an
// asynchronous copy turns its target to NaN at once and lands only when it is waited for. So a missing barrier or wait
// changes the result. EMULATOR_SHARED_BYTES is the device's limit on shared memory.
#include <cuda_runtime.h>
#include <ucontext.h>

#include <cstdio>
#include <cstdlib>
#include <map>
#include <numeric>
#include <random>
#include <string>
#include <vector>

// Switching stacks is none of the sanitizers' business; swapcontext would cost a system call each time.
#define UNCHECKED __attribute__((no_sanitize("address", "undefined"), noinline, noipa))

dim3 threadIdx, blockIdx, blockDim;

namespace emulator {
namespace {

constexpr size_t kStackBytes = 256 << 10;

struct Copy {
  uint4* to;
  const uint4* from;
  int group;
};

enum class State { kAtCollective, kAtBarrier, kDone };

struct Fibre {
  void* context[5];
  char* stack;
  dim3 index;
  State state;
  Collective collective;
  void* arguments;
  int groups;
  std::vector<Copy> copies;
};

Fibre fibres[1024];
Fibre* current;
void* scheduler[5];
const std::function<void()>* body;
char* shared;
size_t shared_size;
std::map<const void*, size_t> allowed;

UNCHECKED void jump(void** to) { __builtin_longjmp(to, 1); }

UNCHECKED void switch_to(void** from, void** to) {
  if (__builtin_setjmp(from) == 0) jump(to);
}

void pause(State state) {
  current->state = state;
  switch_to(current->context, scheduler);
}

void fibre_main() {
  for (;;) {
    (*body)();
    if (!current->copies.empty()) fail("a thread ended with copies in flight");
    pause(State::kDone);
  }
}

UNCHECKED void start(Fibre& fibre) {
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = fibre.stack = static_cast<char*>(malloc(kStackBytes));
  context.uc_stack.ss_size = kStackBytes;
  makecontext(&context, fibre_main, 0);
  if (__builtin_setjmp(scheduler) == 0) setcontext(&context);
}

void resume(Fibre& fibre) {
  current = &fibre;
  threadIdx = fibre.index;
  fibre.stack ? switch_to(scheduler, fibre.context) : start(fibre);
}

std::vector<int> order(int count) {
  static const std::string name = getenv("EMULATOR_ORDER") ?: "up";
  static std::mt19937 random;
  std::vector<int> indices(count);
  std::iota(indices.begin(), indices.end(), 0);
  if (name == "down") std::reverse(indices.begin(), indices.end());
  if (name == "shuffled") std::shuffle(indices.begin(), indices.end(), random);
  return indices;
}

// Up to the next block barrier, or the end.
State run_warp(Fibre* lanes) {
  const std::vector<int> turns = order(32);
  for (;;) {
    for (const int lane : turns) resume(lanes[lane]);
    void* arguments[32];
    for (int lane = 0; lane < 32; ++lane) {
      if (lanes[lane].state != lanes[0].state || lanes[lane].collective != lanes[0].collective) fail("a warp diverged");
      arguments[lane] = lanes[lane].arguments;
    }
    if (lanes[0].state != State::kAtCollective) return lanes[0].state;
    lanes[0].collective(arguments);
  }
}

void run_block(int threads) {
  for (int i = 0; i < threads; ++i) {
    fibres[i].index = dim3(i % blockDim.x, i / blockDim.x % blockDim.y, i / blockDim.x / blockDim.y);
  }
  memset(shared, 0xff, shared_size);
  for (int done = 0; done == 0;) {
    for (const int warp : order(threads / 32)) done += run_warp(fibres + 32 * warp) == State::kDone;
    if (done != 0 && done != threads / 32) fail("some warps ended while others wait at a barrier");
  }
}

}  // namespace

void fail(const char* why) {
  fprintf(stderr, "emulator: %s\n", why);
  _Exit(1);
}

void converge(Collective collective, void* arguments) {
  current->collective = collective;
  current->arguments = arguments;
  pause(State::kAtCollective);
}

void barrier() { pause(State::kAtBarrier); }
char* shared_memory() { return shared; }

void start_copy(void* to, const void* from) {
  if (to < shared || to >= shared + shared_size) fail("a copy's target is not in shared memory");
  *static_cast<uint4*>(to) = {~0u, ~0u, ~0u, ~0u};
  current->copies.push_back({static_cast<uint4*>(to), static_cast<const uint4*>(from), current->groups});
}

void commit_copies() { ++current->groups; }

void wait_copies(int pending) {
  auto copy = current->copies.begin();
  for (; copy != current->copies.end() && copy->group < current->groups - pending; ++copy) *copy->to = *copy->from;
  current->copies.erase(current->copies.begin(), copy);
}

int shared_limit() { return atoi(getenv("EMULATOR_SHARED_BYTES") ?: "232448"); }

int allow_shared(const void* kernel, int bytes) {
  if (bytes > shared_limit()) return cudaErrorInvalidValue;
  allowed[kernel] = bytes;
  return cudaSuccess;
}

int run(const void* kernel, dim3 grid, dim3 block, size_t shared_bytes, const std::function<void()>& thread) {
  const int threads = block.x * block.y * block.z;
  if (threads < 1 || threads > 1024 || grid.x < 1 || grid.x > INT32_MAX) return cudaErrorInvalidValue;
  if (shared_bytes > (allowed.count(kernel) ? allowed[kernel] : 48 << 10)) return cudaErrorInvalidValue;
  if (threads % 32 || grid.y != 1 || grid.z != 1) fail("only whole warps and grids of one axis can run here");
  body = &thread;
  blockDim = block;
  shared = static_cast<char*>(malloc(shared_size = shared_bytes));
  for (const int index : order(grid.x)) {
    blockIdx = dim3(index, 0, 0);
    run_block(threads);
  }
  free(shared);
  return cudaSuccess;
}

}  // namespace emulator

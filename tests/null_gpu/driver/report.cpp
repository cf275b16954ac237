// What the driver tells: its counts, the rules that were broken, and CUDA's error codes.
#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <map>
#include <unordered_map>
#include <utility>

#include "null_gpu.h"

namespace null_gpu {
namespace {

struct Counts {
  std::map<std::string, long> named;
  std::unordered_map<KernelName, long> launched;
  std::unordered_map<KernelName, long> replayed;
};

std::string as_lines(Counts counts) {
  for (auto [kernel, times] : counts.launched) {
    counts.named["launches"] += times;
    counts.named[std::string("launch: ") + kernel] += times;
  }
  for (auto [kernel, times] : counts.replayed) {
    counts.named["replayed launches"] += times;
    counts.named[std::string("replayed: ") + kernel] += times;
  }
  std::string lines;
  for (const auto& [name, times] : counts.named) {
    lines += std::to_string(times) + " " + name + "\n";
  }
  return lines;
}

}  // namespace

Lock::Lock() : lock_guard(the<std::recursive_mutex>()) {}

void count(const std::string& what) {
  Lock lock;
  the<Counts>().named[what]++;
}

void count_wait(const std::string& what) {
  count("waits");
  count("wait: " + what);
}

void count_launch(KernelName kernel) { the<Counts>().launched[kernel]++; }

void count_replayed(KernelName kernel, long times) { the<Counts>().replayed[kernel] += times; }

cudaError_t break_rule(const std::string& rule, cudaError_t error, const std::string& detail) {
  count("broken rules");
  count("broken: " + rule);
  std::string line = detail.empty() ? rule : rule + " (" + detail + ")";
  std::fprintf(stderr, "null GPU: %s\n", line.c_str());
  // The launcher reads this file, so a rule counts even if the error was caught, or was a child's.
  if (const char* path = std::getenv("NULL_GPU_BROKEN_RULES")) {
    std::ofstream(path, std::ios::app) << line << "\n";
  }
  return error;
}

}  // namespace null_gpu

using namespace null_gpu;

// Lines of "<count> <name>", since the last call.
extern "C" const char* null_gpu_take_counts() {
  Lock lock;
  thread_local std::string lines;
  lines = as_lines(std::exchange(the<Counts>(), {}));
  return lines.c_str();
}

const char* cudaGetErrorString(cudaError_t error) {
  switch (error) {
    case cudaErrorInvalidValue:
      return "invalid argument";
    case cudaErrorMemoryAllocation:
      return "out of memory";
    case cudaErrorInitializationError:
      return "initialization error";
    case cudaErrorInvalidDevice:
      return "invalid device ordinal";
    case cudaErrorStreamCaptureUnsupported:
      return "operation not permitted when stream is capturing";
    case cudaErrorStreamCaptureInvalidated:
      return "operation failed due to a previous error during capture";
    case cudaErrorStreamCaptureUnjoined:
      return "capturing stream has unjoined work";
    case cudaErrorStreamCaptureIsolation:
      return "dependency created on uncaptured work in another stream";
    case cudaErrorStreamCaptureImplicit:
      return "operation would make the legacy stream depend on a capturing blocking stream";
    case cudaErrorCapturedEvent:
      return "operation not permitted on an event last recorded in a capturing stream";
    default:
      return "an error of the null GPU";
  }
}

const char* cudaGetErrorName(cudaError_t error) { return cudaGetErrorString(error); }

CUresult cuGetErrorString(CUresult error, const char** text) {
  *text = cudaGetErrorString(static_cast<cudaError_t>(error));
  return CUDA_SUCCESS;
}

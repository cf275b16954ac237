// A stand-in for CUDA's driver, its runtime, cuBLAS, cuDNN and NCCL. Preloaded, it lets the CUDA build of PyTorch and
// Triton's launcher run their host code. Kernels do nothing; what the host asks for is counted and held to CUDA's rules.
#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

#include <cstdint>
#include <mutex>
#include <string>

namespace null_gpu {

// One lock guards all state.
struct Lock : std::lock_guard<std::recursive_mutex> {
  Lock();
};

// The process's only T. It is never destroyed, since PyTorch calls CUDA both before main and after it.
template <class T>
T& the() {
  static T* const instance = new T;
  return *instance;
}

// report.cpp

// The launch counts are kept by the address of a kernel's name, which must live as long as the process.
using KernelName = const char*;

void count(const std::string& what);
void count_wait(const std::string& what);
void count_launch(KernelName kernel);
void count_replayed(KernelName kernel, long times);
// Reports the rule, and gives back `error`.
cudaError_t break_rule(const std::string& rule, cudaError_t error, const std::string& detail = "");

// The two APIs give the same numbers to the errors that occur here.
inline CUresult as_driver_result(cudaError_t error) { return static_cast<CUresult>(error); }

// devices.cpp

constexpr int kMaxThreadsPerBlock = 1024;
constexpr unsigned kMaxGridX = 2147483647;
constexpr unsigned kMaxGridYZ = 65535;
constexpr int kDefaultSharedBytes = 48 << 10;
constexpr size_t kDeviceBytes = size_t{80} << 30;

int current_device();
int architecture(int device);
int max_shared_bytes(int device);
// An error in a process that was forked from one that had used CUDA.
cudaError_t check_process();
uintptr_t next_handle();

template <class Handle>
Handle new_handle() {
  return reinterpret_cast<Handle>(next_handle());
}

// streams.cpp

// Puts a kernel or a copy on the stream, or in the graph that the stream is capturing.
cudaError_t enqueue(KernelName work, cudaStream_t stream);
bool is_capturing(cudaStream_t stream);
bool any_capture();
// Reports the rule and spoils the captures under way, as CUDA does.
cudaError_t break_capture(const std::string& rule, cudaError_t error = cudaErrorStreamCaptureUnsupported);

// cudnn.cpp

// One launch on the stream of this thread's handle. It gives cuDNN's status.
int run_cudnn();

}  // namespace null_gpu

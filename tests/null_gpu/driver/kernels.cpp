// Kernels: those that nvcc compiled into a library, which the runtime launches, and those of modules, such as Triton's,
// which the driver launches. Each launch is held to the limits on grids, blocks and shared memory.
#include <cxxabi.h>

#include <cstdlib>
#include <map>
#include <optional>
#include <unordered_map>
#include <utility>

#include "null_gpu.h"

namespace null_gpu {
namespace {

constexpr int kRegistersPerThread = 32;
constexpr int kBlocksPerMultiprocessor = 2;

struct Kernel {
  std::string name;
  std::optional<int> device;  // A module belongs to the device on which it was loaded.
  std::map<int, size_t> shared_bytes_allowed;  // by device
};

struct Launch {
  dim3 grid;
  dim3 block;
  size_t shared_bytes;
  cudaStream_t stream;
};

struct Library {
  std::unordered_map<const void*, const char*> mangled_names;
  std::unordered_map<const void*, Kernel> kernels;
};

thread_local Launch pushed_launch;
thread_local cudaError_t last_error = cudaSuccess;

std::string demangled(const char* name) {
  char* text = abi::__cxa_demangle(name, nullptr, nullptr, nullptr);
  std::string result = text ? text : name;
  std::free(text);
  return result;
}

// PyTorch registers tens of thousands of kernels, so a name is made readable only when it is needed.
Kernel& kernel_of(const void* host_function) {
  Lock lock;
  Library& library = the<Library>();
  auto [entry, is_new] = library.kernels.try_emplace(host_function);
  if (is_new) {
    const char* name = library.mangled_names[host_function];
    entry->second.name = name ? demangled(name) : "a kernel without a name";
  }
  return entry->second;
}

Kernel& kernel_of(CUfunction function) { return *reinterpret_cast<Kernel*>(function); }

cudaError_t allow_shared_bytes(Kernel& kernel, int bytes) {
  Lock lock;
  if (bytes > max_shared_bytes(current_device())) {
    return break_rule("a kernel asks for more shared memory than the device has", cudaErrorInvalidValue, kernel.name);
  }
  kernel.shared_bytes_allowed[current_device()] = bytes;
  return cudaSuccess;
}

const char* rule_broken_by(const Kernel& kernel, const Launch& launch) {
  auto [grid, block, shared_bytes, stream] = launch;
  if (grid.x == 0 || grid.y == 0 || grid.z == 0) {
    return "a grid is empty";
  }
  if (grid.x > kMaxGridX || grid.y > kMaxGridYZ || grid.z > kMaxGridYZ) {
    return "a grid is too large";
  }
  if (block.x * block.y * block.z > kMaxThreadsPerBlock) {
    return "a block has too many threads";
  }
  auto allowed = kernel.shared_bytes_allowed.find(current_device());
  if (shared_bytes > (allowed == kernel.shared_bytes_allowed.end() ? kDefaultSharedBytes : allowed->second)) {
    return "a launch takes more shared memory than its kernel asked for";
  }
  if (kernel.device && kernel.device != current_device()) {
    return "a kernel is launched on a device that has not loaded it";
  }
  return nullptr;
}

cudaError_t start(const Kernel& kernel, const Launch& launch) {
  Lock lock;
  if (const char* rule = rule_broken_by(kernel, launch)) {
    return break_rule(rule, cudaErrorInvalidValue, kernel.name);
  }
  return enqueue(kernel.name.c_str(), launch.stream);
}

}  // namespace
}  // namespace null_gpu

using namespace null_gpu;

// What nvcc's generated code calls. No public header declares these.
extern "C" {

void** __cudaRegisterFatBinary(void*) { return new_handle<void**>(); }

void __cudaRegisterFunction(void**, const char* host_function, char*, const char* name) {
  Lock lock;
  the<Library>().mangled_names[host_function] = name;
}

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared_bytes, cudaStream_t stream) {
  pushed_launch = {grid, block, shared_bytes, stream};
  return 0;
}

cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared_bytes, cudaStream_t* stream) {
  *grid = pushed_launch.grid;
  *block = pushed_launch.block;
  *shared_bytes = pushed_launch.shared_bytes;
  *stream = pushed_launch.stream;
  return cudaSuccess;
}

cudaError_t __cudaGetKernel(const void** kernel, const void* host_function) {
  *kernel = host_function;
  return cudaSuccess;
}

cudaError_t __cudaLaunchKernel(const void* kernel, dim3 grid, dim3 block, void** arguments, size_t shared_bytes,
                               cudaStream_t stream) {
  return cudaLaunchKernel(kernel, grid, block, arguments, shared_bytes, stream);
}

}  // extern "C"

// The runtime

cudaError_t cudaLaunchKernel(const void* function, dim3 grid, dim3 block, void**, size_t shared_bytes,
                             cudaStream_t stream) {
  cudaError_t error = start(kernel_of(function), {grid, block, shared_bytes, stream});
  if (error != cudaSuccess) {
    last_error = error;
  }
  return error;
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void* function, void** arguments) {
  return cudaLaunchKernel(function, config->gridDim, config->blockDim, arguments, config->dynamicSmemBytes,
                          config->stream);
}

// A launch written with <<< >>> has no result, so its caller asks afterwards.
cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }

cudaError_t cudaPeekAtLastError() { return last_error; }

cudaError_t cudaFuncSetAttribute(const void* function, cudaFuncAttribute attribute, int value) {
  if (attribute == cudaFuncAttributeMaxDynamicSharedMemorySize) {
    return allow_shared_bytes(kernel_of(function), value);
  }
  return cudaSuccess;
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void*) {
  *attributes = {};
  attributes->maxThreadsPerBlock = kMaxThreadsPerBlock;
  attributes->numRegs = kRegistersPerThread;
  attributes->maxDynamicSharedSizeBytes = kDefaultSharedBytes;
  // PyTorch ships no code for sm_89, which runs that of sm_86. CUB refuses a version that it was not built for.
  attributes->binaryVersion = architecture(current_device()) == 89 ? 86 : architecture(current_device());
  attributes->ptxVersion = attributes->binaryVersion;
  return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, const void*, int, size_t, unsigned) {
  *blocks = kBlocksPerMultiprocessor;
  return cudaSuccess;
}

// The driver

CUresult cuModuleLoadData(CUmodule* module, const void*) {
  *module = new_handle<CUmodule>();
  count("modules loaded");
  return CUDA_SUCCESS;
}

CUresult cuModuleLoad(CUmodule* module, const char*) { return cuModuleLoadData(module, nullptr); }

CUresult cuModuleGetFunction(CUfunction* function, CUmodule, const char* name) {
  *function = reinterpret_cast<CUfunction>(new Kernel{name, current_device(), {}});
  return CUDA_SUCCESS;
}

CUresult cuFuncGetAttribute(int* value, CUfunction_attribute attribute, CUfunction) {
  switch (attribute) {
    case CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK:
      *value = kMaxThreadsPerBlock;
      break;
    case CU_FUNC_ATTRIBUTE_NUM_REGS:
      *value = kRegistersPerThread;
      break;
    default:
      *value = 0;
  }
  return CUDA_SUCCESS;
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
  if (attribute == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES) {
    return as_driver_result(allow_shared_bytes(kernel_of(function), value));
  }
  // Triton tries an attribute of later drivers first, and counts on this refusal.
  return attribute < CU_FUNC_ATTRIBUTE_MAX ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, CUfunction, int, size_t) {
  *blocks = kBlocksPerMultiprocessor;
  return CUDA_SUCCESS;
}

CUresult cuLaunchKernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                        unsigned block_y, unsigned block_z, unsigned shared_bytes, CUstream stream, void**, void**) {
  Launch launch{{grid_x, grid_y, grid_z}, {block_x, block_y, block_z}, shared_bytes, stream};
  return as_driver_result(start(kernel_of(function), launch));
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction function, void** arguments, void** extra) {
  return cuLaunchKernel(function, config->gridDimX, config->gridDimY, config->gridDimZ, config->blockDimX,
                        config->blockDimY, config->blockDimZ, config->sharedMemBytes, config->hStream, arguments, extra);
}

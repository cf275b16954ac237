// The cards. NULL_GPU_ARCHS lists their architectures, as "90,80"; in all but shared memory each is an H100.
#include <dlfcn.h>
#include <unistd.h>

#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <sstream>
#include <vector>

#include "null_gpu.h"

namespace null_gpu {
namespace {

constexpr int kReservedSharedBytes = 1024;

struct Cards {
  std::vector<int> architectures;

  Cards() {
    const char* listed = std::getenv("NULL_GPU_ARCHS");
    std::istringstream list(listed ? listed : "90");
    for (std::string item; std::getline(list, item, ',');) {
      architectures.push_back(std::stoi(item));
    }
  }
};

thread_local int device_of_thread = 0;

int device_count() { return the<Cards>().architectures.size(); }

CUcontext context_of(int device) { return reinterpret_cast<CUcontext>(uintptr_t(device) + 1); }

int attribute_of(int device, cudaDeviceAttr attribute) {
  switch (attribute) {
    case cudaDevAttrComputeCapabilityMajor:
      return architecture(device) / 10;
    case cudaDevAttrComputeCapabilityMinor:
      return architecture(device) % 10;
    case cudaDevAttrMaxThreadsPerBlock:
    case cudaDevAttrMaxBlockDimX:
    case cudaDevAttrMaxBlockDimY:
      return kMaxThreadsPerBlock;
    case cudaDevAttrMaxBlockDimZ:
      return 64;
    case cudaDevAttrMaxGridDimX:
      return kMaxGridX;
    case cudaDevAttrMaxGridDimY:
    case cudaDevAttrMaxGridDimZ:
      return kMaxGridYZ;
    case cudaDevAttrMaxSharedMemoryPerBlock:
      return kDefaultSharedBytes;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin:
      return max_shared_bytes(device);
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor:
      return max_shared_bytes(device) + kReservedSharedBytes;
    case cudaDevAttrWarpSize:
    case cudaDevAttrMaxBlocksPerMultiprocessor:
      return 32;
    case cudaDevAttrMaxRegistersPerBlock:
    case cudaDevAttrMaxRegistersPerMultiprocessor:
      return 65536;
    case cudaDevAttrMultiProcessorCount:
      return 132;
    case cudaDevAttrMaxThreadsPerMultiProcessor:
      return 2048;
    case cudaDevAttrClockRate:
      return 1980000;
    case cudaDevAttrMemoryClockRate:
      return 2619000;
    case cudaDevAttrGlobalMemoryBusWidth:
      return 5120;
    case cudaDevAttrL2CacheSize:
      return 50 << 20;
    default:
      return 0;
  }
}

int succeed() { return 0; }

}  // namespace

int current_device() { return device_of_thread; }

int architecture(int device) { return the<Cards>().architectures.at(device); }

int max_shared_bytes(int device) {
  switch (architecture(device)) {
    case 80:
      return 163 << 10;
    case 90:
    case 100:
      return 227 << 10;
    default:
      return 99 << 10;
  }
}

cudaError_t check_process() {
  static const pid_t first_user = getpid();
  if (getpid() != first_user) {
    return break_rule("CUDA is used in a forked child", cudaErrorInitializationError);
  }
  return cudaSuccess;
}

uintptr_t next_handle() {
  static std::atomic<uintptr_t> last = 0x1000;
  return last += 16;
}

}  // namespace null_gpu

using namespace null_gpu;

cudaError_t cudaGetDeviceCount(int* count) {
  *count = device_count();
  return cudaSuccess;
}

cudaError_t cudaGetDevice(int* device) {
  *device = device_of_thread;
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
  if (device < 0 || device >= device_count()) {
    return cudaErrorInvalidDevice;
  }
  device_of_thread = device;
  return check_process();
}

cudaError_t cudaDriverGetVersion(int* version) {
  *version = CUDA_VERSION;
  return cudaSuccess;
}

cudaError_t cudaRuntimeGetVersion(int* version) { return cudaDriverGetVersion(version); }

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device) {
  *value = attribute_of(device, attribute);
  return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* card, int device) {
  auto get = [device](cudaDeviceAttr attribute) { return attribute_of(device, attribute); };
  *card = {};
  std::snprintf(card->name, sizeof card->name, "Null GPU sm_%d", architecture(device));
  card->totalGlobalMem = kDeviceBytes;
  card->major = get(cudaDevAttrComputeCapabilityMajor);
  card->minor = get(cudaDevAttrComputeCapabilityMinor);
  card->multiProcessorCount = get(cudaDevAttrMultiProcessorCount);
  card->warpSize = get(cudaDevAttrWarpSize);
  card->maxThreadsPerBlock = get(cudaDevAttrMaxThreadsPerBlock);
  card->maxThreadsPerMultiProcessor = get(cudaDevAttrMaxThreadsPerMultiProcessor);
  card->maxBlocksPerMultiProcessor = get(cudaDevAttrMaxBlocksPerMultiprocessor);
  card->maxThreadsDim[0] = get(cudaDevAttrMaxBlockDimX);
  card->maxThreadsDim[1] = get(cudaDevAttrMaxBlockDimY);
  card->maxThreadsDim[2] = get(cudaDevAttrMaxBlockDimZ);
  card->maxGridSize[0] = get(cudaDevAttrMaxGridDimX);
  card->maxGridSize[1] = get(cudaDevAttrMaxGridDimY);
  card->maxGridSize[2] = get(cudaDevAttrMaxGridDimZ);
  card->sharedMemPerBlock = get(cudaDevAttrMaxSharedMemoryPerBlock);
  card->sharedMemPerBlockOptin = get(cudaDevAttrMaxSharedMemoryPerBlockOptin);
  card->sharedMemPerMultiprocessor = get(cudaDevAttrMaxSharedMemoryPerMultiprocessor);
  card->regsPerBlock = get(cudaDevAttrMaxRegistersPerBlock);
  card->regsPerMultiprocessor = get(cudaDevAttrMaxRegistersPerMultiprocessor);
  card->l2CacheSize = get(cudaDevAttrL2CacheSize);
  card->memoryBusWidth = get(cudaDevAttrGlobalMemoryBusWidth);
  return cudaSuccess;
}

cudaError_t cudaDeviceCanAccessPeer(int* can, int, int) {
  *can = 1;
  return cudaSuccess;
}

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned, unsigned long long,
                                             cudaDriverEntryPointQueryResult* status) {
  void* defined = dlsym(RTLD_DEFAULT, name);
  *function = defined ? defined : reinterpret_cast<void*>(succeed);
  if (status) {
    *status = cudaDriverEntryPointSuccess;
  }
  return cudaSuccess;
}

CUresult cuDriverGetVersion(int* version) { return as_driver_result(cudaDriverGetVersion(version)); }

CUresult cuDeviceGetCount(int* count) { return as_driver_result(cudaGetDeviceCount(count)); }

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  *device = ordinal;
  return CUDA_SUCCESS;
}

// The two APIs number the attributes alike.
CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
  *value = attribute_of(device, static_cast<cudaDeviceAttr>(attribute));
  return CUDA_SUCCESS;
}

CUresult cuCtxGetDevice(CUdevice* device) { return as_driver_result(cudaGetDevice(device)); }

CUresult cuCtxGetCurrent(CUcontext* context) {
  *context = context_of(device_of_thread);
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  *context = context_of(device);
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxGetState(CUdevice, unsigned* flags, int* active) {
  *flags = 0;
  *active = 1;
  return CUDA_SUCCESS;
}

// NVRTC looks for the driver's private tables, and does without them.
CUresult cuGetExportTable(const void** table, const CUuuid*) {
  *table = nullptr;
  return CUDA_ERROR_NOT_SUPPORTED;
}

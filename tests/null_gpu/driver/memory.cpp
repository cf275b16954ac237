// Device memory is address space that the host cannot touch. It reads as zero, except that a small upload can be read
// back whole, as the lengths of sequences are.
#include <sys/mman.h>

#include <cstdlib>
#include <cstring>
#include <map>

#include "null_gpu.h"

namespace null_gpu {
namespace {

// Less than the least is a scalar, whose address the allocator soon gives to the result of some kernel.
constexpr size_t kLeastRemembered = 9;
constexpr size_t kMostRemembered = 64 << 10;
constexpr size_t kPageBytes = 4096;

struct Allocation {
  size_t bytes;
  int device;
};

using Allocations = std::map<const char*, Allocation>;

struct Memory {
  Allocations on_device;
  Allocations pinned;
  std::map<int, size_t> used_by_device;
  std::map<const void*, std::string> uploads;
};

const Allocation* find(const Allocations& allocations, const void* pointer) {
  auto address = static_cast<const char*>(pointer);
  auto after = allocations.upper_bound(address);
  if (after == allocations.begin()) {
    return nullptr;
  }
  const auto& [start, allocation] = *std::prev(after);
  return address < start + allocation.bytes ? &allocation : nullptr;
}

const Allocation* on_device(const void* pointer) { return find(the<Memory>().on_device, pointer); }

bool is_pinned(const void* pointer) { return find(the<Memory>().pinned, pointer); }

const char* uploaded(const void* address, size_t bytes) {
  auto& uploads = the<Memory>().uploads;
  auto upload = uploads.find(address);
  return upload != uploads.end() && upload->second.size() == bytes ? upload->second.data() : nullptr;
}

// `contents` is null where they are not known.
void write_device(void* to, const void* contents, size_t bytes) {
  if (contents && kLeastRemembered <= bytes && bytes <= kMostRemembered) {
    the<Memory>().uploads[to] = std::string(static_cast<const char*>(contents), bytes);
  } else {
    the<Memory>().uploads.erase(to);
  }
}

void read_device(void* to, const void* from, size_t bytes) {
  if (const char* contents = uploaded(from, bytes)) {
    std::memcpy(to, contents, bytes);
  } else {
    std::memset(to, 0, bytes);
  }
}

// A graph keeps the host's address, and each replay would copy whatever lies there by then.
cudaError_t check_host_copy(const void* host, cudaStream_t stream) {
  if (!is_capturing(stream)) {
    return cudaSuccess;
  }
  if (!is_pinned(host)) {
    return break_capture("a capture copies pageable memory");
  }
  return break_rule("a graph holds a copy from or to the host", cudaSuccess);
}

}  // namespace
}  // namespace null_gpu

using namespace null_gpu;

cudaError_t cudaMalloc(void** pointer, size_t bytes) {
  Lock lock;
  if (cudaError_t error = check_process()) {
    return error;
  }
  size_t& used = the<Memory>().used_by_device[current_device()];
  if (used + bytes > kDeviceBytes) {
    return cudaErrorMemoryAllocation;
  }
  *pointer = mmap(nullptr, bytes + kPageBytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  the<Memory>().on_device[static_cast<char*>(*pointer)] = {bytes, current_device()};
  used += bytes;
  return cudaSuccess;
}

cudaError_t cudaFree(void* pointer) {
  Lock lock;
  Memory& memory = the<Memory>();
  char* start = static_cast<char*>(pointer);
  if (auto freed = memory.on_device.extract(start)) {
    auto [bytes, device] = freed.mapped();
    memory.uploads.erase(memory.uploads.lower_bound(start), memory.uploads.lower_bound(start + bytes));
    memory.used_by_device[device] -= bytes;
    munmap(start, bytes + kPageBytes);
  }
  return cudaSuccess;
}

cudaError_t cudaHostAlloc(void** pointer, size_t bytes, unsigned) {
  Lock lock;
  if (cudaError_t error = check_process()) {
    return error;
  }
  if (posix_memalign(pointer, kPageBytes, bytes)) {
    return cudaErrorMemoryAllocation;
  }
  the<Memory>().pinned[static_cast<char*>(*pointer)] = {bytes, current_device()};
  count("pinned allocations");
  return cudaSuccess;
}

cudaError_t cudaFreeHost(void* pointer) {
  Lock lock;
  the<Memory>().pinned.erase(static_cast<char*>(pointer));
  std::free(pointer);
  return cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t* free_bytes, size_t* total_bytes) {
  Lock lock;
  *total_bytes = kDeviceBytes;
  *free_bytes = kDeviceBytes - the<Memory>().used_by_device[current_device()];
  return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* pointer) {
  Lock lock;
  *attributes = {};
  if (const Allocation* allocation = on_device(pointer)) {
    attributes->type = cudaMemoryTypeDevice;
    attributes->device = allocation->device;
  } else if (is_pinned(pointer)) {
    attributes->type = cudaMemoryTypeHost;
  }
  return cudaSuccess;
}

// Triton's launcher asks this about each tensor that it gives a kernel.
CUresult cuPointerGetAttribute(void* value, CUpointer_attribute attribute, CUdeviceptr address) {
  Lock lock;
  auto pointer = reinterpret_cast<const void*>(address);
  const Allocation* allocation = on_device(pointer);
  if (!allocation && !is_pinned(pointer)) {
    return CUDA_ERROR_INVALID_VALUE;
  }
  if (attribute != CU_POINTER_ATTRIBUTE_DEVICE_POINTER) {
    return CUDA_ERROR_NOT_SUPPORTED;
  }
  if (allocation && allocation->device != current_device()) {
    break_rule("a kernel is given memory of another device", cudaSuccess);
  }
  *static_cast<CUdeviceptr*>(value) = address;
  return CUDA_SUCCESS;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind, cudaStream_t stream) {
  Lock lock;
  if (on_device(to) && on_device(from)) {
    write_device(to, uploaded(from, bytes), bytes);
    return enqueue("copy on the device", stream);
  }
  if (cudaError_t error = check_host_copy(on_device(to) ? from : to, stream)) {
    return error;
  }
  if (on_device(to)) {
    write_device(to, from, bytes);
    return enqueue(is_pinned(from) ? "copy from pinned memory" : "copy from pageable memory", stream);
  }
  if (on_device(from)) {
    read_device(to, from, bytes);
    return enqueue(is_pinned(to) ? "copy to pinned memory" : "copy to pageable memory", stream);
  }
  std::memcpy(to, from, bytes);
  return cudaSuccess;
}

cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, cudaMemcpyKind kind) {
  count_wait("copy");
  return cudaMemcpyAsync(to, from, bytes, kind, nullptr);
}

cudaError_t cudaMemcpyPeerAsync(void* to, int, const void* from, int, size_t bytes, cudaStream_t stream) {
  return cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToDevice, stream);
}

cudaError_t cudaMemsetAsync(void* to, int, size_t bytes, cudaStream_t stream) {
  Lock lock;
  write_device(to, nullptr, bytes);
  return enqueue("memset", stream);
}

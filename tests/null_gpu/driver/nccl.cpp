// NCCL: a collective is one launch. It moves nothing, and never waits for the other ranks. As with cuBLAS, its header
// needs more of the toolkit than PyTorch installs.
#include "null_gpu.h"

namespace null_gpu {
namespace {

using Result = int;
constexpr Result kSuccess = 0;
constexpr Result kCudaFailed = 1;

Result communicate(cudaStream_t stream) { return enqueue("NCCL", stream) == cudaSuccess ? kSuccess : kCudaFailed; }

}  // namespace
}  // namespace null_gpu

using namespace null_gpu;

extern "C" {

Result ncclCommInitAll(void** communicators, int devices) {
  for (int rank = 0; rank < devices; rank++) {
    communicators[rank] = new_handle<void*>();
  }
  return kSuccess;
}

Result ncclCommInitRankConfig(void** communicator) { return ncclCommInitAll(communicator, 1); }

Result ncclCommGetAsyncError(void* /*communicator*/, Result* error) {
  *error = kSuccess;
  return kSuccess;
}

Result ncclBcast(void* /*data*/, size_t /*count*/, int /*type*/, int /*root*/, void* /*communicator*/,
                 cudaStream_t stream) {
  return communicate(stream);
}

Result ncclBroadcast(void* /*from*/, void* /*to*/, size_t /*count*/, int /*type*/, int /*root*/,
                     void* /*communicator*/, cudaStream_t stream) {
  return communicate(stream);
}

Result ncclReduce(void* /*from*/, void* /*to*/, size_t /*count*/, int /*type*/, int /*operation*/, int /*root*/,
                  void* /*communicator*/, cudaStream_t stream) {
  return communicate(stream);
}

Result ncclAllReduce(void* /*from*/, void* /*to*/, size_t /*count*/, int /*type*/, int /*operation*/,
                     void* /*communicator*/, cudaStream_t stream) {
  return communicate(stream);
}

Result ncclAllGather(void* /*from*/, void* /*to*/, size_t /*count*/, int /*type*/, void* /*communicator*/,
                     cudaStream_t stream) {
  return communicate(stream);
}

}  // extern "C"

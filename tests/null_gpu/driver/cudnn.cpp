// cuDNN: every graph of operations has one engine, which needs no workspace and runs as one launch. So this does not
// know which shapes the real library would refuse.
#include <cudnn.h>

#include <cstring>

#include "null_gpu.h"

namespace null_gpu {
namespace {

// PyTorch keeps a handle for each thread, and sets its stream before each call.
thread_local cudaStream_t stream_of_thread;

}  // namespace

int run_cudnn() {
  return enqueue("cuDNN", stream_of_thread) == cudaSuccess ? CUDNN_STATUS_SUCCESS : CUDNN_STATUS_EXECUTION_FAILED;
}

}  // namespace null_gpu

using namespace null_gpu;

size_t cudnnGetCudartVersion() { return CUDA_VERSION; }

cudnnStatus_t cudnnCreate(cudnnHandle_t* handle) {
  *handle = new_handle<cudnnHandle_t>();
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnSetStream(cudnnHandle_t, cudaStream_t stream) {
  stream_of_thread = stream;
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnGetStream(cudnnHandle_t, cudaStream_t* stream) {
  *stream = stream_of_thread;
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendCreateDescriptor(cudnnBackendDescriptorType_t type, cudnnBackendDescriptor_t* descriptor) {
  *descriptor = new_handle<cudnnBackendDescriptor_t>();
  if (type == CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR) {
    count("cuDNN plans");
  }
  return CUDNN_STATUS_SUCCESS;
}

// A number is one zero, a list of descriptors has one entry unless it holds knobs, and any other list is empty.
cudnnStatus_t cudnnBackendGetAttribute(cudnnBackendDescriptor_t, cudnnBackendAttributeName_t name,
                                       cudnnBackendAttributeType_t type, int64_t room, int64_t* found, void* values) {
  bool is_number = type == CUDNN_TYPE_INT64 || type == CUDNN_TYPE_INT32;
  bool is_knobs = name == CUDNN_ATTR_ENGINE_KNOB_INFO || name == CUDNN_ATTR_ENGINECFG_KNOB_CHOICES;
  if (found) {
    *found = is_number || (type == CUDNN_TYPE_BACKEND_DESCRIPTOR && !is_knobs);
  }
  if (is_number && room > 0) {
    std::memset(values, 0, type == CUDNN_TYPE_INT64 ? sizeof(int64_t) : sizeof(int32_t));
  }
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendExecute(cudnnHandle_t, cudnnBackendDescriptor_t, cudnnBackendDescriptor_t) {
  return static_cast<cudnnStatus_t>(run_cudnn());
}

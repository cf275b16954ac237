// cuBLAS: a product is one launch. Its headers need more of the toolkit than PyTorch installs, so handles are plain
// pointers here, and a function leaves out the last parameters where it reads none of them.
#include "null_gpu.h"

namespace null_gpu {
namespace {

using Status = int;
constexpr Status kSuccess = 0;
constexpr Status kExecutionFailed = 13;

// PyTorch keeps a handle for each thread, and sets its stream before each call.
thread_local cudaStream_t stream_of_thread;

Status multiply(cudaStream_t stream) { return enqueue("cuBLAS", stream) == cudaSuccess ? kSuccess : kExecutionFailed; }

Status create(void** handle) {
  *handle = new_handle<void*>();
  return kSuccess;
}

}  // namespace
}  // namespace null_gpu

using namespace null_gpu;

extern "C" {

// Making a handle allocates, which a capture forbids. It happens when a thread's first product is a captured one.
Status cublasCreate_v2(void** handle) {
  if (any_capture()) {
    break_capture("cuBLAS starts up during a capture");
  }
  return create(handle);
}

Status cublasSetStream_v2(void*, cudaStream_t stream) {
  stream_of_thread = stream;
  return kSuccess;
}

Status cublasGetMathMode(void*, int* mode) {
  *mode = 0;
  return kSuccess;
}

Status cublasGetPointerMode_v2(void*, int* mode) {
  *mode = 0;
  return kSuccess;
}

Status cublasGemmEx() { return multiply(stream_of_thread); }
Status cublasGemmStridedBatchedEx() { return multiply(stream_of_thread); }
Status cublasSgemmEx() { return multiply(stream_of_thread); }
Status cublasSgemm_v2() { return multiply(stream_of_thread); }
Status cublasDgemm_v2() { return multiply(stream_of_thread); }
Status cublasSgemv_v2() { return multiply(stream_of_thread); }
Status cublasDgemv_v2() { return multiply(stream_of_thread); }
Status cublasSgemmStridedBatched() { return multiply(stream_of_thread); }
Status cublasDgemmStridedBatched() { return multiply(stream_of_thread); }

Status cublasLtCreate(void** handle) { return create(handle); }
Status cublasLtMatmulDescCreate(void** description) { return create(description); }
Status cublasLtMatmulPreferenceCreate(void** preference) { return create(preference); }
Status cublasLtMatrixLayoutCreate(void** layout) { return create(layout); }

Status cublasLtMatmulAlgoGetHeuristic(void* /*handle*/, void* /*description*/, void* /*a_layout*/, void* /*b_layout*/,
                                      void* /*c_layout*/, void* /*d_layout*/, void* /*preference*/, int /*wanted*/,
                                      void* /*algorithms*/, int* found) {
  *found = 1;
  return kSuccess;
}

Status cublasLtMatmul(void* /*handle*/, void* /*description*/, void* /*alpha*/, void* /*a*/, void* /*a_layout*/,
                      void* /*b*/, void* /*b_layout*/, void* /*beta*/, void* /*c*/, void* /*c_layout*/, void* /*d*/,
                      void* /*d_layout*/, void* /*algorithm*/, void* /*workspace*/, size_t /*workspace_bytes*/,
                      cudaStream_t stream) {
  return multiply(stream);
}

}  // extern "C"

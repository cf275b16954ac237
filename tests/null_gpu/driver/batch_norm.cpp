// cuDNN's batch norm, which has calls of its own: it needs no workspace, and a pass is one launch. They have up to 30
// parameters, so each leaves out those after the last that it reads, and cuDNN's header is not included.
#include "null_gpu.h"

using namespace null_gpu;

namespace {

int need_no_room(size_t* bytes) {
  *bytes = 0;
  return 0;
}

}  // namespace

extern "C" {

int cudnnGetBatchNormalizationForwardTrainingExWorkspaceSize(void* /*handle*/, int /*mode*/, int /*fused*/, void* /*x*/,
                                                             void* /*z*/, void* /*y*/, void* /*weights*/,
                                                             void* /*activation*/, size_t* bytes) {
  return need_no_room(bytes);
}

int cudnnGetBatchNormalizationBackwardExWorkspaceSize(void* /*handle*/, int /*mode*/, int /*fused*/, void* /*x*/,
                                                      void* /*y*/, void* /*dy*/, void* /*dz*/, void* /*dx*/,
                                                      void* /*weights*/, void* /*activation*/, size_t* bytes) {
  return need_no_room(bytes);
}

int cudnnGetBatchNormalizationTrainingExReserveSpaceSize(void* /*handle*/, int /*mode*/, int /*fused*/,
                                                         void* /*activation*/, void* /*x*/, size_t* bytes) {
  return need_no_room(bytes);
}

int cudnnBatchNormalizationForwardTrainingEx() { return run_cudnn(); }
int cudnnBatchNormalizationForwardInference() { return run_cudnn(); }
int cudnnBatchNormalizationBackwardEx() { return run_cudnn(); }

}  // extern "C"

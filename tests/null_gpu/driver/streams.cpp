// Streams, events and graphs, with the rules of stream capture. PyTorch allows one capture at a time, as this does.
#include <algorithm>
#include <map>
#include <optional>
#include <unordered_map>
#include <utility>

#include "null_gpu.h"

namespace null_gpu {
namespace {

using Graph = std::map<KernelName, long>;
// The work that a stream or an event comes after: for each stream of the capture, how many of its launches.
using Progress = std::map<cudaStream_t, long>;

struct Capture {
  cudaGraph_t graph;
  cudaStream_t origin;
  std::map<cudaStream_t, Progress> streams;
  std::map<cudaEvent_t, Progress> events;
  bool spoilt = false;
};

struct Queues {
  std::optional<Capture> capture;
  std::unordered_map<void*, Graph> graphs;
  // The clock ticks once a launch, so timings are the same in every run.
  long clock = 0;
  std::unordered_map<cudaEvent_t, long> recorded_at;
};

constexpr float kMillisecondsPerTick = 1;

std::optional<Capture>& capture() { return the<Queues>().capture; }

bool is_captured(cudaEvent_t event) { return capture() && capture()->events.count(event); }

bool all_joined(Capture& ended) {
  Progress& of_origin = ended.streams[ended.origin];
  for (auto& [stream, progress] : ended.streams) {
    if (of_origin[stream] < progress[stream]) {
      return false;
    }
  }
  return true;
}

cudaStreamCaptureStatus status_of(cudaStream_t stream) {
  if (!is_capturing(stream)) {
    return cudaStreamCaptureStatusNone;
  }
  return capture()->spoilt ? cudaStreamCaptureStatusInvalidated : cudaStreamCaptureStatusActive;
}

}  // namespace

bool any_capture() {
  Lock lock;
  return capture().has_value();
}

bool is_capturing(cudaStream_t stream) {
  Lock lock;
  return capture() && capture()->streams.count(stream);
}

cudaError_t break_capture(const std::string& rule, cudaError_t error) {
  Lock lock;
  capture()->spoilt = true;
  return break_rule(rule, error);
}

cudaError_t enqueue(KernelName work, cudaStream_t stream) {
  Lock lock;
  if (is_capturing(stream)) {
    capture()->streams[stream][stream]++;
    the<Queues>().graphs[capture()->graph][work]++;
    return capture()->spoilt ? cudaErrorStreamCaptureInvalidated : cudaSuccess;
  }
  // CUDA runs such work once, without a word, and no replay does.
  if (capture()) {
    break_rule("work goes to a stream outside the capture", cudaSuccess, work);
  }
  the<Queues>().clock++;
  count_launch(work);
  return cudaSuccess;
}

}  // namespace null_gpu

using namespace null_gpu;

// Streams

cudaError_t cudaStreamCreate(cudaStream_t* stream) {
  *stream = new_handle<cudaStream_t>();
  return check_process();
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned) { return cudaStreamCreate(stream); }

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int) { return cudaStreamCreate(stream); }

cudaError_t cudaStreamGetPriority(cudaStream_t, int* priority) {
  *priority = 0;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  *greatest = -5;
  return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  if (is_capturing(stream)) {
    return break_capture("the host waits for a capturing stream");
  }
  count_wait("stream");
  return cudaSuccess;
}

cudaError_t cudaDeviceSynchronize() {
  if (any_capture()) {
    return break_capture("the host waits for the device during a capture");
  }
  count_wait("device");
  return cudaSuccess;
}

// Waiting for a captured event is how a stream joins a capture, and how its work comes back to the origin.
cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags) {
  Lock lock;
  if (!is_captured(event)) {
    bool external = flags == cudaEventWaitExternal;
    if (is_capturing(stream) && the<Queues>().recorded_at.count(event) && !external) {
      return break_capture("a capture waits for work outside it", cudaErrorStreamCaptureIsolation);
    }
    return cudaSuccess;
  }
  if (stream == nullptr) {
    return break_capture("the default stream joins a capture", cudaErrorStreamCaptureImplicit);
  }
  Progress& progress = capture()->streams[stream];
  for (auto [other, launches] : capture()->events[event]) {
    progress[other] = std::max(progress[other], launches);
  }
  return cudaSuccess;
}

// Events

cudaError_t cudaEventCreate(cudaEvent_t* event) {
  *event = new_handle<cudaEvent_t>();
  return check_process();
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) { return cudaEventCreate(event); }

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  Lock lock;
  the<Queues>().recorded_at.erase(event);
  return check_process();
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  Lock lock;
  if (is_capturing(stream)) {
    capture()->events[event] = capture()->streams[stream];
    return cudaSuccess;
  }
  if (capture()) {
    capture()->events.erase(event);
  }
  the<Queues>().recorded_at[event] = the<Queues>().clock;
  return check_process();
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned) {
  return cudaEventRecord(event, stream);
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  Lock lock;
  if (is_captured(event)) {
    return break_capture("the host asks after a captured event", cudaErrorCapturedEvent);
  }
  return cudaSuccess;
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  count_wait("event");
  return cudaEventQuery(event);
}

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  Lock lock;
  auto& recorded_at = the<Queues>().recorded_at;
  *milliseconds = kMillisecondsPerTick * std::max(1L, recorded_at[end] - recorded_at[start]);
  return cudaSuccess;
}

// Capture

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode) {
  Lock lock;
  if (capture()) {
    return break_capture("a capture begins inside another");
  }
  capture() = Capture{new_handle<cudaGraph_t>(), stream, {{stream, {}}}, {}};
  count("captures");
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  Lock lock;
  *graph = nullptr;
  if (!capture() || capture()->origin != stream) {
    return cudaErrorIllegalState;
  }
  Capture ended = *std::exchange(capture(), std::nullopt);
  if (ended.spoilt) {
    return cudaErrorStreamCaptureInvalidated;
  }
  if (!all_joined(ended)) {
    return break_rule("a capture ends before a stream has joined it again", cudaErrorStreamCaptureUnjoined);
  }
  *graph = ended.graph;
  return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  Lock lock;
  *status = status_of(stream);
  return cudaSuccess;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status, unsigned long long* id,
                                     cudaGraph_t* graph, const cudaGraphNode_t** dependencies,
                                     const cudaGraphEdgeData**, size_t* dependency_count) {
  Lock lock;
  *status = status_of(stream);
  if (id && is_capturing(stream)) {
    *id = reinterpret_cast<uintptr_t>(capture()->graph);
  }
  if (graph && is_capturing(stream)) {
    *graph = capture()->graph;
  }
  if (dependencies) {
    *dependencies = nullptr;
  }
  if (dependency_count) {
    *dependency_count = 0;
  }
  return cudaSuccess;
}

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  thread_local cudaStreamCaptureMode of_thread = cudaStreamCaptureModeGlobal;
  std::swap(*mode, of_thread);
  return cudaSuccess;
}

// Graphs

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t*, size_t* nodes) {
  Lock lock;
  *nodes = the<Queues>().graphs[graph].size();
  return cudaSuccess;
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* executable, cudaGraph_t graph, unsigned long long) {
  *executable = reinterpret_cast<cudaGraphExec_t>(graph);
  return cudaSuccess;
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t) { return check_process(); }

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t) {
  Lock lock;
  count("replays");
  for (auto [kernel, times] : the<Queues>().graphs[executable]) {
    count_replayed(kernel, times);
    the<Queues>().clock += times;
  }
  return cudaSuccess;
}

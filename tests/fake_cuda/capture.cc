// Graph capture, as far as a bystander can feel it: which streams are capturing, and which calls
// on which threads spoil a capture. The graphs are empty tokens.
#include <cuda.h>

#include <memory>
#include <thread>
#include <utility>

#include "tests/fake_cuda/driver.h"

namespace fake_cuda {
namespace {

thread_local CUstreamCaptureMode thread_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;

bool IsMode(CUstreamCaptureMode mode) { return mode <= CU_STREAM_CAPTURE_MODE_RELAXED; }

}  // namespace

bool InvalidateCaptures(const std::function<bool(const Capture&)>& conflicts) {
  bool any = false;
  for (const auto& capture : State().captures) {
    if (!conflicts(*capture)) continue;
    capture->status = CU_STREAM_CAPTURE_STATUS_INVALIDATED;
    any = true;
  }
  return any;
}

bool UnsafeCallBreaksCapture() {
  if (thread_mode == CU_STREAM_CAPTURE_MODE_RELAXED) return false;
  return InvalidateCaptures([](const Capture& capture) {
    if (capture.thread == std::this_thread::get_id()) {
      return capture.mode != CU_STREAM_CAPTURE_MODE_RELAXED;
    }
    return capture.mode == CU_STREAM_CAPTURE_MODE_GLOBAL &&
           thread_mode == CU_STREAM_CAPTURE_MODE_GLOBAL;
  });
}

}  // namespace fake_cuda

using namespace fake_cuda;

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
  return Call("cuThreadExchangeStreamCaptureMode", Needs::kInit, [&](Driver&) {
    if (mode == nullptr || !IsMode(*mode)) return CUDA_ERROR_INVALID_VALUE;
    std::swap(*mode, thread_mode);
    return CUDA_SUCCESS;
  });
}

CUresult cuStreamBeginCapture(CUstream handle, CUstreamCaptureMode mode) {
  return Call("cuStreamBeginCapture", Needs::kContext, [&](Driver& driver) {
    if (!IsMode(mode)) return CUDA_ERROR_INVALID_VALUE;
    const StreamPtr stream = FindStream(handle);
    if (!stream) return CUDA_ERROR_INVALID_HANDLE;
    if (stream->kind == Stream::Kind::kLegacy) return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
    if (stream->Capturing()) return CUDA_ERROR_ILLEGAL_STATE;
    stream->capture = std::make_shared<Capture>(Capture{
        .mode = mode,
        .thread = std::this_thread::get_id(),
        .context = stream->context,
        .origin = stream->id,
        .blocking = stream->kind == Stream::Kind::kBlocking,
    });
    driver.captures.push_back(stream->capture);
    return CUDA_SUCCESS;
  });
}

CUresult cuStreamEndCapture(CUstream handle, CUgraph* graph) {
  return Call("cuStreamEndCapture", Needs::kContext, [&](Driver& driver) {
    if (graph == nullptr) return CUDA_ERROR_INVALID_VALUE;
    *graph = nullptr;
    const StreamPtr stream = FindStream(handle);
    if (!stream) return CUDA_ERROR_INVALID_HANDLE;
    if (!stream->Capturing()) return CUDA_ERROR_ILLEGAL_STATE;
    Capture& capture = *stream->capture;
    if (capture.origin != stream->id) return CUDA_ERROR_STREAM_CAPTURE_UNMATCHED;
    if (capture.mode != CU_STREAM_CAPTURE_MODE_RELAXED &&
        capture.thread != std::this_thread::get_id()) {
      return CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD;
    }
    const auto status = std::exchange(capture.status, CU_STREAM_CAPTURE_STATUS_NONE);
    std::erase(driver.captures, stream->capture);
    if (status != CU_STREAM_CAPTURE_STATUS_ACTIVE) return CUDA_ERROR_STREAM_CAPTURE_INVALIDATED;
    *graph = reinterpret_cast<CUgraph>(driver.NewId());
    driver.graphs.insert(*graph);
    return CUDA_SUCCESS;
  });
}

CUresult cuStreamIsCapturing(CUstream handle, CUstreamCaptureStatus* status) {
  return Call("cuStreamIsCapturing", Needs::kContext, [&](Driver& driver) {
    if (status == nullptr) return CUDA_ERROR_INVALID_VALUE;
    const StreamPtr stream = FindStream(handle);
    if (!stream) return CUDA_ERROR_INVALID_HANDLE;
    for (const auto& capture : driver.captures) {
      const bool implied = capture->blocking && capture->context->legacy == stream;
      if (implied) return CUDA_ERROR_STREAM_CAPTURE_IMPLICIT;
    }
    *status = stream->capture ? stream->capture->status : CU_STREAM_CAPTURE_STATUS_NONE;
    return CUDA_SUCCESS;
  });
}

CUresult cuGraphDestroy(CUgraph graph) {
  return Call("cuGraphDestroy", Needs::kNoFault, [&](Driver& driver) {
    return driver.graphs.erase(graph) != 0 ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
  });
}

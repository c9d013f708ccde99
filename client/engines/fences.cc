#include "client/engines/fences.h"

#include <algorithm>
#include <map>
#include <shared_mutex>

#include "client/base/background.h"
#include "client/engines/gpu_transfer.h"
#include "common/cuda/driver.h"

namespace mtier::client {
namespace {

std::shared_mutex captures_mutex;
int noted_captures = 0;

// No capture is noted to begin while this is held.
std::shared_lock<std::shared_mutex> BlockCaptures() {
  std::shared_lock lock(captures_mutex);
  if (noted_captures == 0) return lock;
  Fail(Code::kUnsupported,
       "a CUDA graph is being captured, which waiting for the whole GPU would spoil. Try again "
       "after the capture");
}

void Synchronize(int device) {
  const cuda::DeviceScope scope(device);
  const auto no_capture = BlockCaptures();
  cuda::Check(cuda::Api().CtxSynchronize(), "wait for the GPU");
}

// Not on the caller's thread, since a stream may be waiting for something that the caller has yet
// to do.
TransferPtr SynchronizeInBackground(int device) {
  auto fence = std::make_shared<Transfer>();
  RunInBackground([fence, device] {
    try {
      Synchronize(device);
    } catch (const Failure& failure) {
      fence->MarkFailed(failure);
    }
    fence->MarkEnded();
  });
  return fence;
}

// It is given no other work, so a fence that is held up holds up only what asked to follow it.
CUstream FenceStream(int device) {
  static std::mutex mutex;
  static auto* const streams = new std::map<int, CUstream>;
  const std::lock_guard lock(mutex);
  CUstream& stream = (*streams)[device];
  if (stream == nullptr) stream = TakeStream(device);
  return stream;
}

}  // namespace

bool IsCapturing(const Stream& stream) {
  const cuda::ContextScope scope(stream.device);
  return cuda::IsCapturing(static_cast<CUstream>(stream.handle));
}

void MakeStreamFollow(Transfer& transfer, const Stream& stream) {
  if (transfer.ended()) return;
  const cuda::ContextScope scope(stream.device);
  RefuseCapture(stream);
  transfer.Precede(stream);
}

TransferPtr Fence(const Stream& stream) {
  const cuda::ContextScope scope(stream.device);
  RefuseCapture(stream);
  auto fence = std::make_shared<GpuTransfer>(stream);
  fence->Record();
  return fence;
}

TransferPtr FenceDevice(const Stream& stream) {
  const cuda::ContextScope scope(stream.device);
  RefuseCapture(stream);
  const auto no_capture = BlockCaptures();
  if (cuda::Api().CtxRecordEvent == nullptr) return SynchronizeInBackground(stream.device);
  auto fence = std::make_shared<GpuTransfer>(Stream{FenceStream(stream.device), stream.device});
  fence->RecordDevice(scope.context());
  return fence;
}

void AwaitDevice(const Stream& stream) {
  const cuda::ContextScope scope(stream.device);
  RefuseCapture(stream);
  Synchronize(stream.device);
}

void NoteCapture(bool begins) {
  const std::lock_guard lock(captures_mutex);
  noted_captures = std::max(0, noted_captures + (begins ? 1 : -1));
}

}  // namespace mtier::client

// Transfers that end with a CUDA event.
#pragma once

#include <cuda.h>

#include <mutex>

#include "client/segments/segment.h"

namespace mtier::client {

/// A stream that is never destroyed, since PyTorch may be told of it and record events there at any
/// later time. One that has been given back is used again. Both in the device's ContextScope.
CUstream TakeStream(int device);
void GiveBackStream(int device, CUstream stream);

/// In the stream's ContextScope. Throws if work put on it would go into a CUDA graph.
void RefuseCapture(const Stream& stream);

// NOLINTNEXTLINE(misc-multiple-inheritance): the second base only gives it its own shared_ptr
class GpuTransfer final : public Transfer, public std::enable_shared_from_this<GpuTransfer> {
 public:
  /// In the ContextScope of the stream's device, as are the next two.
  explicit GpuTransfer(const Stream& stream);
  ~GpuTransfer() override;

  /// It ends with the work now on its stream.
  void Record();
  /// It ends with the work now on every stream of the device, which its own is made to follow.
  void RecordDevice(CUcontext context);

  /// Only before other threads know of it.
  void FailIfLost(DaemonWatch watch) { watch_ = std::move(watch); }

  bool Await(Deadline deadline) override;
  void Precede(const Stream& stream) override;
  void Then(Urgency urgency, Callback callback) override;
  std::optional<Stream> stream() const override { return stream_; }

 private:
  bool Query();
  void GiveBackEvent();

  const Stream stream_;
  uint64_t position_ = 0;  // rises with each record
  std::mutex event_mutex_;
  CUevent event_ = nullptr;
  DaemonWatch watch_;
};

}  // namespace mtier::client

#include "client/engines/cuda_engine.h"

#include <algorithm>
#include <map>
#include <mutex>
#include <thread>

#include "client/engines/gpu_copies.h"
#include "common/cuda/driver.h"

namespace mtier::client {
namespace {

using namespace std::chrono_literals;
using cuda::Api;
using cuda::Check;

// cuEventSynchronize has no time-out, so waits poll. The shortest sleep would add several percent
// to a copy shorter than this; after it, sleeps are a small part of the time waited so far.
constexpr auto kSpinTime = 4ms;
constexpr int kSleepPart = 200;
constexpr Clock::duration kLongestSleep = 1ms;
// For each device and direction. More would only share the driver's few hardware queues.
constexpr size_t kMaxCopyStreams = 4;

CUstream Native(const Stream& stream) { return static_cast<CUstream>(stream.handle); }

// In the stream's DeviceScope.
void RefuseCapture(const Stream& stream) {
  if (!cuda::IsCapturing(Native(stream))) return;
  Fail(Code::kUnsupported,
       "a CUDA graph is being captured, and replaying it would use blocks that have since been "
       "freed. Offload and prefetch outside the capture");
}

class DeviceTransfer final : public Transfer {
 public:
  /// In the device's DeviceScope, as is Record.
  explicit DeviceTransfer(int device) : device_(device) {
    Check(Api().EventCreate(&event_, CU_EVENT_DISABLE_TIMING), "create a CUDA event");
  }
  ~DeviceTransfer() override { DestroyEvent(); }

  /// The transfer ends with the work now on `stream`.
  void Record(CUstream stream) { Check(Api().EventRecord(event_, stream), "record a CUDA event"); }
  /// These two only before other threads know of it.
  using Transfer::MarkFailed;
  void FailIfLost(DaemonWatch watch) { watch_ = std::move(watch); }

  bool Await(Deadline deadline) override {
    const Deadline start = Clock::now();
    while (!Query()) {
      const Deadline now = Clock::now();
      if (now >= deadline) return false;
      if (now - start < kSpinTime) {
        std::this_thread::yield();
      } else {
        std::this_thread::sleep_for(std::min((now - start) / kSleepPart, kLongestSleep));
      }
    }
    return true;
  }

  void Precede(const Stream& stream) override {
    const std::lock_guard lock(mutex_);
    if (ended()) return;
    const cuda::DeviceScope scope(stream.device);
    RefuseCapture(stream);
    Check(Api().StreamWaitEvent(Native(stream), event_, 0), "make a stream wait");
  }

 private:
  bool Query() {
    const std::lock_guard lock(mutex_);
    if (ended()) return true;
    try {
      const cuda::DeviceScope scope(device_);
      const CUresult result = Api().EventQuery(event_);
      if (result == CUDA_ERROR_NOT_READY) return false;
      // Any other answer means that the context is dead, and runs nothing more.
      Check(result, "finish a transfer, as the GPU has failed");
      if (watch_ && !watch_()) FailLost();
    } catch (const Failure& failure) {
      MarkFailed(failure);
    }
    DestroyEvent();
    MarkEnded();
    return true;
  }

  void DestroyEvent() {
    if (event_ == nullptr) return;
    cuda::CleanUp(device_, [this](const cuda::Driver& api) { api.EventDestroy(event_); });
    event_ = nullptr;
  }

  const int device_;
  std::mutex mutex_;
  CUevent event_ = nullptr;
  DaemonWatch watch_;
};

class CudaEngine final : public Engine {
 public:
  ~CudaEngine() override {
    for (const auto& [key, lanes] : lanes_) {
      cuda::CleanUp(key.first, [&lanes = lanes](const cuda::Driver& api) {
        for (const OwnStream& lane : lanes) api.StreamDestroy(lane.stream);
      });
    }
  }

  TransferPtr Submit(Batch& batch) override {
    const cuda::DeviceScope scope(batch.device);
    const std::vector<GpuCopy> copies = PlanCopies(batch);
    CUstream stream = CopyStream(batch);
    auto transfer = std::make_shared<DeviceTransfer>(batch.device);
    // Segments that are not lost yet are all of the same run of the daemon.
    const auto mortal =
        std::find_if(batch.pieces.begin(), batch.pieces.end(),
                     [](const Piece& piece) { return piece.segment->watch() != nullptr; });
    if (mortal != batch.pieces.end()) transfer->FailIfLost(mortal->segment->watch());
    for (const TransferPtr& earlier : batch.after) earlier->Precede({stream, batch.device});
    batch.CheckSources();
    try {
      batch.cast ? caster_.Queue(copies, batch, stream)
                 : QueueCopies(copies, batch.direction, stream);
    } catch (const Failure& failure) {
      if (copies.size() == 1 && !batch.cast) throw;
      transfer->MarkFailed(failure);
    }
    try {
      transfer->Record(stream);
    } catch (const Failure& failure) {
      // An event that was not recorded reads as finished, so that must be made true.
      Api().StreamSynchronize(stream);
      transfer->MarkFailed(failure);
    }
    return transfer;
  }

 private:
  struct OwnStream {
    void* origin;
    CUstream stream;
  };

  CUstream CopyStream(const Batch& batch) {
    const std::lock_guard lock(mutex_);
    std::vector<OwnStream>& lanes = lanes_[{batch.device, batch.direction}];
    auto lane = std::find_if(lanes.begin(), lanes.end(),
                             [&](const OwnStream& known) { return known.origin == batch.origin; });
    if (lane == lanes.end() && lanes.size() < kMaxCopyStreams) {
      CUstream stream = nullptr;
      Check(Api().StreamCreate(&stream, CU_STREAM_NON_BLOCKING), "create a copy stream");
      lane = lanes.insert(lanes.end(), {batch.origin, stream});
    } else if (lane == lanes.end()) {
      lane = lanes.begin();  // the one unused for longest
      lane->origin = batch.origin;
    }
    std::rotate(lane, lane + 1, lanes.end());
    return lanes.back().stream;
  }

  Caster caster_;
  std::mutex mutex_;
  std::map<std::pair<int, Direction>, std::vector<OwnStream>> lanes_;
};

}  // namespace

std::unique_ptr<Engine> NewCudaEngine() { return std::make_unique<CudaEngine>(); }

bool IsCapturing(const Stream& stream) {
  const cuda::DeviceScope scope(stream.device);
  return cuda::IsCapturing(Native(stream));
}

TransferPtr Fence(const Stream& stream) {
  const cuda::DeviceScope scope(stream.device);
  RefuseCapture(stream);
  auto fence = std::make_shared<DeviceTransfer>(stream.device);
  fence->Record(Native(stream));
  return fence;
}

void AwaitDevice(const Stream& stream) {
  const cuda::DeviceScope scope(stream.device);
  RefuseCapture(stream);
  Check(Api().CtxSynchronize(), "wait for the GPU");
}

}  // namespace mtier::client

#include "client/engines/gpu_transfer.h"

#include <algorithm>
#include <map>
#include <thread>
#include <vector>

#include "client/base/background.h"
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

// Streams or events that are not in use. It is never destroyed, and nor are they.
template <typename Handle>
class HandlePool {
 public:
  static HandlePool& Get() {
    static auto* const pool = new HandlePool;
    return *pool;
  }

  /// Null if there is none.
  Handle Take(int device) {
    const std::lock_guard lock(mutex_);
    std::vector<Handle>& idle = idle_[device];
    if (idle.empty()) return nullptr;
    Handle handle = idle.back();
    idle.pop_back();
    return handle;
  }

  void GiveBack(int device, Handle handle) {
    const std::lock_guard lock(mutex_);
    idle_[device].push_back(handle);
  }

 private:
  std::mutex mutex_;
  std::map<int, std::vector<Handle>> idle_;
};

std::atomic<uint64_t> events_recorded = 0;

CUstream Native(const Stream& stream) { return static_cast<CUstream>(stream.handle); }

}  // namespace

CUstream TakeStream(int device) {
  CUstream stream = HandlePool<CUstream>::Get().Take(device);
  if (stream != nullptr) return stream;
  const cuda::RelaxedCapture relaxed;
  Check(Api().StreamCreate(&stream, CU_STREAM_NON_BLOCKING), "create a copy stream");
  return stream;
}

void GiveBackStream(int device, CUstream stream) {
  HandlePool<CUstream>::Get().GiveBack(device, stream);
}

void RefuseCapture(const Stream& stream) {
  if (!cuda::IsCapturing(Native(stream))) return;
  Fail(Code::kUnsupported,
       "a CUDA graph is being captured, and replaying it would use blocks that have since been "
       "freed. Offload and prefetch outside the capture");
}

GpuTransfer::GpuTransfer(const Stream& stream)
    : stream_(stream), event_(HandlePool<CUevent>::Get().Take(stream.device)) {
  if (event_ != nullptr) return;
  const cuda::RelaxedCapture relaxed;
  Check(Api().EventCreate(&event_, CU_EVENT_DISABLE_TIMING), "create a CUDA event");
}

GpuTransfer::~GpuTransfer() { GiveBackEvent(); }

// A wait binds to the record that it finds, so the event can be recorded again at once.
void GpuTransfer::GiveBackEvent() {
  if (event_ == nullptr) return;
  HandlePool<CUevent>::Get().GiveBack(stream_.device, std::exchange(event_, nullptr));
}

void GpuTransfer::Record() {
  const CUresult result = Api().EventRecord(event_, Native(stream_));
  position_ = ++events_recorded;
  if (result == CUDA_SUCCESS) return;
  // The event still stands for whatever it was last used for.
  GiveBackEvent();
  MarkEnded();
  Check(result, "record a CUDA event");
}

void GpuTransfer::RecordDevice(CUcontext context) {
  Check(Api().CtxRecordEvent(context, event_), "follow the GPU's streams");
  position_ = ++events_recorded;
  Check(Api().StreamWaitEvent(Native(stream_), event_, 0), "make a stream wait");
}

bool GpuTransfer::Await(Deadline deadline) {
  if (ended()) return true;
  const cuda::RelaxedCapture relaxed;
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

// Only the poller calls back, and not a thread of the program's that happens to see the end first.
void GpuTransfer::Then(Urgency urgency, Callback callback) {
  if (ended()) return callback();
  PollUntilTrue({{stream_.device, stream_.handle}, position_}, urgency,
                [self = shared_from_this(), callback = std::move(callback)] {
                  static thread_local const cuda::RelaxedCapture relaxed;  // the poller stays so
                  const bool over = self->Query();
                  if (over) callback();
                  return over;
                });
}

void GpuTransfer::Precede(const Stream& stream) {
  const std::lock_guard lock(event_mutex_);
  if (ended()) return;
  const cuda::ContextScope scope(stream.device);
  Check(Api().StreamWaitEvent(Native(stream), event_, 0), "make a stream wait");
}

bool GpuTransfer::Query() {
  const std::lock_guard lock(event_mutex_);
  if (ended()) return true;
  try {
    CUresult result = Api().EventQuery(event_);
    // cuda.h asks for no context, but a driver that did must not make this end early.
    if (result == CUDA_ERROR_INVALID_CONTEXT) {
      const cuda::ContextScope scope(stream_.device);
      result = Api().EventQuery(event_);
    }
    if (result == CUDA_ERROR_NOT_READY) return false;
    // Any other answer means that the context is dead, and runs nothing more.
    Check(result, "finish a transfer, as the GPU has failed");
    if (watch_ && !watch_()) FailLost();
  } catch (const Failure& failure) {
    MarkFailed(failure);
  }
  GiveBackEvent();
  MarkEnded();
  return true;
}

}  // namespace mtier::client

#include <algorithm>
#include <map>
#include <mutex>

#include "client/engines/gpu_copies.h"
#include "client/engines/gpu_transfer.h"
#include "common/cuda/driver.h"

namespace mtier::client {
namespace {

// For each device and direction. More would only share the driver's few hardware queues.
constexpr size_t kMaxCopyStreams = 4;

class CudaEngine final : public Engine {
 public:
  ~CudaEngine() override {
    for (const auto& [key, streams] : streams_) {
      for (const OwnStream& own : streams) GiveBackStream(key.first, own.stream);
    }
  }

  TransferPtr Submit(Batch& batch) override {
    const cuda::ContextScope scope(batch.device);
    std::vector<GpuCopy> copies = PlanCopies(batch);
    std::optional<cuda::RelaxedCapture> relaxed;  // a copy of pageable memory waits
    if (std::ranges::any_of(copies, [](const GpuCopy& copy) { return copy.stored.pageable; })) {
      relaxed.emplace();
    }
    CUstream stream = CopyStream(batch);
    auto transfer = std::make_shared<GpuTransfer>(Stream{stream, batch.device});
    // Segments that are not lost yet are all of the same run of the daemon.
    const auto watched =
        std::find_if(batch.pieces.begin(), batch.pieces.end(),
                     [](const Piece& piece) { return piece.segment->watch() != nullptr; });
    if (watched != batch.pieces.end()) transfer->FailIfLost(watched->segment->watch());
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
      transfer->Record();
    } catch (const Failure& failure) {
      // It now reads as ended, so that must be made true.
      if (!relaxed) relaxed.emplace();
      cuda::Api().StreamSynchronize(stream);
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
    std::vector<OwnStream>& streams = streams_[{batch.device, batch.direction}];
    auto own = std::find_if(streams.begin(), streams.end(),
                            [&](const OwnStream& known) { return known.origin == batch.origin; });
    if (own == streams.end() && streams.size() < kMaxCopyStreams) {
      own = streams.insert(streams.end(), {batch.origin, TakeStream(batch.device)});
    } else if (own == streams.end()) {
      own = streams.begin();  // the one unused for longest
      own->origin = batch.origin;
    }
    std::rotate(own, own + 1, streams.end());
    return streams.back().stream;
  }

  GpuCaster caster_;
  std::mutex mutex_;
  std::map<std::pair<int, Direction>, std::vector<OwnStream>> streams_;
};

}  // namespace

std::unique_ptr<Engine> NewCudaEngine() { return std::make_unique<CudaEngine>(); }

}  // namespace mtier::client

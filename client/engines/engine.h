// An engine moves bytes between segments and one kind of the caller's memory. It knows nothing of
// blocks: the arena says what a batch must follow, and keeps its segments mapped until it ends.
#pragma once

#include <vector>

#include "client/engines/cast.h"
#include "client/segments/segment.h"
#include "client/segments/transfer.h"
#include "common/failure.h"

namespace mtier::client {

struct Piece {
  Segment* segment = nullptr;
  uint64_t offset = 0;
  std::byte* pointer = nullptr;
  uint64_t length = 0;  // in the segment; not 0
  bool ends_block = false;
};

struct Batch {
  Direction direction = Direction::kWrite;
  int device = kHost;  // where the pointers point
  Cast cast;
  void* origin = nullptr;  // the caller's stream; batches from different ones need not queue up
  bool caller_waits = false;
  std::vector<Piece> pieces;
  /// Nothing is copied before all these have ended.
  std::vector<TransferPtr> after;
  /// Those that produce bytes which this relies on, so that their failure is its own.
  std::vector<TransferPtr> sources;

  void CheckSources() const {
    constexpr std::string_view kHalfWritten = "the data was left half written";
    for (const TransferPtr& source : sources) {
      const Failure* failure = source->failure();
      if (failure == nullptr) continue;
      // Or the message would grow with each transfer of a chain.
      if (std::string_view(failure->what()).starts_with(kHalfWritten)) throw Failure(*failure);
      Fail(Code::kDataLoss, "{} ({}). Write all of it again", kHalfWritten, failure->what());
    }
  }
};

/// Thread-safe. Destroy it only when its transfers have ended.
class Engine {
 public:
  virtual ~Engine() = default;

  /// Null if the batch is already done. Throws Failure only if it has copied, and will copy,
  /// nothing; any later failure is the transfer's.
  virtual TransferPtr Submit(Batch& batch) = 0;
};

/// Copies between segments and GPU memory, on streams of its own so that they overlap the caller's
/// kernels. Only events order them. It does not load the driver until it is given a batch.
std::unique_ptr<Engine> NewCudaEngine();

}  // namespace mtier::client

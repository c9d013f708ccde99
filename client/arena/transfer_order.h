// Orders transfers by block: each block remembers its last, and the next follows that one.
//
// A thread claims a batch's blocks, all or none, while it hands them to an engine. So the lock is
// free during a copy, and yet no other thread can free a block or slip a transfer in between.
#pragma once

#include <span>

#include "client/arena/block_table.h"
#include "client/engines/engine.h"
#include "mtier/mtier.h"

namespace mtier::client {

class TransferOrder {
 public:
  TransferOrder(std::mutex& mutex, BlockTable& blocks) : mutex_(mutex), blocks_(blocks) {}

  /// Submits the spans to `engine`, ordered after each block's earlier transfers.
  TransferPtr Submit(Engine& engine, std::span<const mtier_span> spans, Batch& batch);
  /// The block, once no thread is starting a transfer on it.
  BlockTable::Block& AwaitUnclaimed(ArenaLock& lock, BlockId id);

 private:
  void Claim(std::span<const mtier_span> spans, Batch& batch);
  void Unclaim(std::span<const mtier_span> spans, const TransferPtr* transfer, Direction direction);

  std::mutex& mutex_;
  BlockTable& blocks_;
  std::condition_variable unclaimed_;
};

}  // namespace mtier::client

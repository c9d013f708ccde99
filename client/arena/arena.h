// Gives out blocks from the segments it has, and leases another only when none fits. Empty segments
// stay until the daemon asks for them, so a warm program makes no call and no system call.
//
// One lock guards all its parts, and is never held while waiting or calling the supplier: the
// daemon may answer a lease only after this client, too, has answered its request to trim.
#pragma once

#include "client/arena/bank_chooser.h"
#include "client/arena/segment_cache.h"
#include "client/arena/transfer_order.h"

namespace mtier::client {

/// Thread-safe, as are its parts. Refusals are thrown as Failure.
class Arena {
 public:
  struct Location {
    Segment* segment = nullptr;  // valid while the block is
    uint64_t offset = 0;
    uint64_t size = 0;
    uint32_t bank_id = 0;
    bool dedicated = false;
    bool movable = false;
  };

  /// BlockTable, BankChooser and SegmentCache say what the last three are.
  Arena(
      Supplier& supplier, uint64_t owner, Clock::duration timeout,
      std::function<void()> release_later = [] {})
      : banks_(mutex_, supplier),
        blocks_(owner),
        chooser_(mutex_, banks_, blocks_, supplier, timeout),
        cache_(mutex_, banks_, blocks_, supplier, std::move(release_later)) {}

  BankTable& banks() { return banks_; }
  BankChooser& chooser() { return chooser_; }
  SegmentCache& cache() { return cache_; }
  TransferOrder& order() { return order_; }

  /// A dedicated block, of a segment that was not leased: a share's.
  BlockId Adopt(const Supplier::Bank& bank, std::unique_ptr<Segment> segment, uint64_t size);
  /// Ends a writable dedicated block whose transfers have ended, and hands over its segment.
  std::unique_ptr<Segment> Surrender(BlockId id);
  /// Its place is used again only after its transfers and `fences`.
  void Free(BlockId id, std::vector<TransferPtr> fences);
  Location Locate(BlockId id);
  /// The CPU is given its address. A child forked from now on may view it, so once it is freed its
  /// memory is not used again while such a child lives.
  void NoteView(BlockId id);
  /// All that must end before the arena is destroyed.
  std::vector<TransferPtr> Transfers();

 private:
  std::mutex mutex_;
  BankTable banks_;
  BlockTable blocks_;
  BankChooser chooser_;
  SegmentCache cache_;
  TransferOrder order_{mutex_, blocks_};
};

}  // namespace mtier::client

// The segments that this client holds, the blocks cut from them, and what each block must wait for.
//
// A block is live, then retiring, then free. It retires while a transfer or a stream may still
// touch it, and a segment is given up only when all of it is free.
//
// Plain logic: it never waits, and asks nothing of the daemon or the driver. Its owner serialises
// access.
#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <vector>

#include "client/arena/heap.h"
#include "client/arena/segment.h"

namespace mtier::client {

using BlockId = uint64_t;
inline constexpr BlockId kNoBlock = 0;

class Blocks {
 public:
  /// The segments from one bank.
  using Pool = Heap::Pool;

  struct Usage {
    uint64_t active_bytes = 0;
    uint64_t leased_bytes = 0;
    uint64_t leases_taken = 0;

    Usage& operator+=(const Usage& other) {
      active_bytes += other.active_bytes;
      leased_bytes += other.leased_bytes;
      leases_taken += other.leases_taken;
      return *this;
    }
  };

  struct Held {
    std::unique_ptr<Segment> segment;
    Pool pool = 0;
    uint64_t live_blocks = 0;
  };

  struct Block {
    uint32_t serial = 0;  // tells this block from earlier ones with its index
    bool live = false;
    bool claimed = false;  // a thread is starting a transfer on it
    uint64_t size = 0;
    Held* held = nullptr;
    TransferPtr last;   // follows every earlier transfer, so it alone need be waited for
    TransferPtr write;  // the one that says whether the bytes are whole
  };

  static constexpr size_t kMaxBlocks = size_t{1} << 24;

  /// Ids of other tables are refused unless their `owner` agrees in its low bits.
  explicit Blocks(uint64_t owner);

  Pool AddPool();
  void AddSegment(Pool pool, std::unique_ptr<Segment> segment);
  /// The segments of `pool` that hold nothing, no longer counted.
  std::vector<std::unique_ptr<Segment>> TakeEmpty(Pool pool);
  bool HasLost(Pool pool) const;
  const Usage& usage(Pool pool) const { return usage_[pool]; }

  bool Fits(Pool pool, uint64_t size) const;
  /// kNoBlock if nothing fits.
  BlockId Cut(Pool pool, uint64_t size);
  /// Throws Failure unless the block is live. The reference holds until the next Cut.
  Block& Find(BlockId id);
  uint64_t Offset(BlockId id) const { return heap_.offset(IndexOf(id)); }
  /// The block is live and unclaimed. It becomes free after its transfers and `fences`.
  void Free(BlockId id, std::vector<TransferPtr> fences);

  struct Wait {
    TransferPtr transfer;
    Pool pool;
    bool frees_segment;  // no live block shares its segment
  };
  /// What retiring blocks wait for, oldest first.
  std::vector<Wait> Waits() const;
  /// Frees those whose waits are known to have ended.
  void Sweep();
  /// Every transfer and fence, of live blocks too, that is not known to have ended.
  std::vector<TransferPtr> Unfinished() const;

  static uint64_t Footprint(uint64_t size);

 private:
  struct Retiring {
    Heap::Index index;
    std::vector<TransferPtr> waits;
  };

  static Heap::Index IndexOf(BlockId id);
  BlockId IdOf(Heap::Index index) const;
  [[noreturn]] void Refuse(BlockId id) const;

  const uint64_t owner_;
  Heap heap_;
  std::vector<Block> blocks_;         // by the heap's index
  std::map<Heap::Index, Held> held_;  // by its range
  std::vector<Usage> usage_;
  std::deque<Retiring> retiring_;
  size_t count_ = 0;
};

}  // namespace mtier::client

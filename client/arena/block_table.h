// The table from a block's id to its place. An id names only a row, so a block could be moved by
// writing another place there.
//
// The place of a freed block retires while a transfer or a stream may still touch it, or a forked
// child view it.
#pragma once

#include <deque>

#include "client/arena/pool.h"

namespace mtier::client {

using BlockId = uint64_t;
inline constexpr BlockId kNoBlock = 0;
inline constexpr size_t kMaxBlocks = size_t{1} << 24;

using ArenaLock = std::unique_lock<std::mutex>;

/// Used under the arena's lock.
class BlockTable {
 public:
  struct Block {
    BlockId id = kNoBlock;  // of its row's present block, or else of the next
    Place place;            // in no segment while the row is unused
    TransferPtr last;       // follows every earlier transfer, so it alone need be waited for
    TransferPtr write;      // the one that says whether the bytes are whole
    std::optional<uint64_t> first_child;  // once the CPU views it: the next to be forked
    bool claimed = false;                 // a thread is starting a transfer on it
    bool movable = false;                 // it is dedicated, and no bank was named for it
  };

  struct Retiring {
    Place place;
    std::vector<TransferPtr> waits;
    std::function<bool()> viewed;  // which may last for hours, so nothing waits for it
  };

  /// Ids of other tables are refused unless their `owner` agrees in its low bits.
  explicit BlockTable(uint64_t owner);

  /// Makes the place active. If this throws Failure, the place is vacant.
  BlockId Add(const Place& place);
  /// Takes over a retiring place of that size that waits only for work on `stream`, or is kNoBlock.
  BlockId Reuse(const Pool& pool, uint64_t size, const Stream& stream);
  /// Throws Failure unless the block is live. The reference holds until the next Add.
  Block& Find(BlockId id);
  /// The block is unclaimed. Its place becomes vacant after its transfers and `fences`.
  void Free(Block& block, std::vector<TransferPtr> fences);

  /// Vacates the retiring places that nothing touches any more. Lets go of the lock meanwhile.
  void Collect(ArenaLock& lock);
  /// What the retiring places that are `wanted` wait for, oldest first.
  std::vector<TransferPtr> Waits(const std::function<bool(const Place&)>& wanted) const;
  /// The same for all places, with the last transfer of each live block.
  std::vector<TransferPtr> AllTransfers() const;

 private:
  const uint64_t owner_;
  std::vector<Block> rows_;
  std::vector<uint32_t> unused_rows_;
  std::deque<Retiring> retiring_;
};

}  // namespace mtier::client

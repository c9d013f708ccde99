// The segments that this client holds, the blocks cut from them, and what each block must wait for.
//
// A block is live, then retiring, then free. It retires while a transfer or a stream may still
// touch it, or a forked child view it. A segment is given up only when all of it is free.
//
// Plain logic: it never waits, and asks nothing of the daemon or the driver. Its owner serialises
// access.
#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "client/arena/heap.h"
#include "client/segments/segment.h"

namespace mtier::client {

using BlockId = uint64_t;
inline constexpr BlockId kNoBlock = 0;

class Blocks {
 public:
  /// The segments from one bank.
  using Pool = Heap::Pool;

  struct Usage {
    uint64_t active_bytes = 0;
    uint64_t peak_bytes = 0;
    uint64_t leased_bytes = 0;
    uint64_t cached_bytes = 0;  // of empty segments
    uint64_t idle_bytes = 0;    // of those, and of ones with only retiring blocks
    uint64_t leases_taken = 0;
  };

  struct Held {
    std::unique_ptr<Segment> segment;
    Pool pool = 0;
    /// It is all one block, a share's, is not counted in Usage, and ends with that block.
    bool solo = false;
    uint64_t live_blocks = 0;
    uint64_t retiring_blocks = 0;

    bool empty() const { return live_blocks + retiring_blocks == 0; }
  };

  using Segments = std::vector<std::unique_ptr<Segment>>;

  struct Block {
    uint32_t serial = 0;  // tells this block from earlier ones with its index
    bool live = false;
    bool claimed = false;  // a thread is starting a transfer on it
    uint64_t size = 0;
    Held* held = nullptr;
    TransferPtr last;   // follows every earlier transfer, so it alone need be waited for
    TransferPtr write;  // the one that says whether the bytes are whole
    std::optional<uint64_t> first_child;  // once the CPU views it: the next to be forked
  };

  static constexpr size_t kMaxBlocks = size_t{1} << 24;

  /// Ids of other tables are refused unless their `owner` agrees in its low bits.
  explicit Blocks(uint64_t owner);

  /// Its blocks start at multiples of `alignment`, a power of two from Heap::kAlignment up.
  Pool AddPool(uint64_t alignment);
  void AddSegment(Pool pool, std::unique_ptr<Segment> segment);
  /// Makes the whole segment one block.
  BlockId AddSolo(Pool pool, std::unique_ptr<Segment> segment, uint64_t size);
  /// Moves segments that hold nothing to `taken`, the largest first, until `pool`, or without one
  /// all pools together, cache at most `keep` bytes.
  void TakeEmpty(std::optional<Pool> pool, uint64_t keep, Segments& taken);
  /// The segments of solo blocks that have become free.
  Segments TakeSpent() { return std::exchange(spent_, {}); }
  std::unique_ptr<Segment> TakeLastSpent();
  bool HasLost(Pool pool) const;

  /// Without a pool, of all.
  const Usage& usage(std::optional<Pool> pool) const { return pool ? usage_[*pool] : total_; }
  void ResetPeak(std::optional<Pool> pool);

  bool Fits(Pool pool, uint64_t size) const;
  /// A block of `size` bytes with `room` for at least that many; kNoBlock if nothing fits.
  BlockId Cut(Pool pool, uint64_t size, uint64_t room);
  /// A retiring block of that size that waits only for work on `stream`, or kNoBlock.
  BlockId Reuse(Pool pool, uint64_t size, const Stream& stream);
  /// Throws Failure unless the block is live. The reference holds until the next Cut.
  Block& Find(BlockId id);
  uint64_t Offset(BlockId id) const { return heap_.offset(IndexOf(id)); }
  /// The block is live and unclaimed. It becomes free after its transfers and `fences`, and once
  /// `viewed`, if given, is false. Returns whether it must wait for any of those.
  bool Free(BlockId id, std::vector<TransferPtr> fences, std::function<bool()> viewed = {});

  struct Wait {
    TransferPtr transfer;
    Pool pool;
    bool frees_segment;  // no live block shares its segment
    bool solo;
  };
  bool HasRetiring() const { return !retiring_.empty(); }
  /// The transfers that retiring blocks wait for, oldest first.
  std::vector<Wait> Waits() const;
  /// Frees those whose waits are known to have ended.
  void Sweep();
  /// Every transfer and fence, of live blocks too, that is not known to have ended.
  std::vector<TransferPtr> Unfinished() const;

  uint64_t Footprint(Pool pool, uint64_t size) const;

 private:
  struct Retiring {
    Heap::Index index;
    std::vector<TransferPtr> waits;
    std::function<bool()> viewed;  // which may last for hours, so nothing waits for it
  };

  static Heap::Index IndexOf(BlockId id);
  BlockId IdOf(Heap::Index index) const;
  BlockId Occupy(Heap::Index index, Held& held, uint64_t size, uint64_t room);
  BlockId MakeLive(Heap::Index index, Held& held, uint64_t size);
  void Vacate(Heap::Index index);
  template <typename Change>
  void Count(const Held& held, const Change& change);
  [[noreturn]] void Refuse(BlockId id) const;

  const uint64_t owner_;
  Heap heap_;
  std::vector<Block> blocks_;         // by the heap's index
  std::map<Heap::Index, Held> held_;  // by its range
  std::vector<uint64_t> alignments_;  // by pool, as is the next
  std::vector<Usage> usage_;
  Usage total_;
  Segments spent_;
  std::deque<Retiring> retiring_;
  size_t count_ = 0;
};

}  // namespace mtier::client

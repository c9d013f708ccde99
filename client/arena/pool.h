// The segments that this client holds in one bank, and the places cut from them. A place is active
// while its block lives, then retiring while something may still touch it, and then vacant. A
// segment is given up only when all of it is vacant.
//
// Plain logic: it never waits, and asks nothing of the daemon or the driver.
#pragma once

#include <map>
#include <mutex>
#include <optional>

#include "client/arena/heap.h"
#include "client/arena/supplier.h"
#include "common/protocol.h"

namespace mtier::client {

/// What this client has in one bank, or in all, and its limits there.
struct Account {
  PinnedBudget pinned;
  uint64_t memory_limit = kMaxBytes;
  uint64_t cache_limit = kMaxBytes;
  uint64_t active_bytes = 0;
  uint64_t peak_bytes = 0;
  uint64_t leased_bytes = 0;
  uint64_t cached_bytes = 0;  // of empty segments
  uint64_t idle_bytes = 0;    // of those, and of ones with only retiring places
  uint64_t leases_taken = 0;
};

class Pool;

struct HeldSegment {
  std::unique_ptr<Segment> segment;
  Pool* pool = nullptr;
  Heap::Index range = Heap::kNone;
  /// It is all one block, a share's, is counted in no Account, and ends with that block.
  bool dedicated = false;
  uint64_t places = 0;  // active or retiring
  uint64_t active_places = 0;
};

struct Place {
  HeldSegment* held = nullptr;
  Heap::Index piece = Heap::kNone;
  uint64_t offset = 0;
  uint64_t size = 0;

  Segment& segment() const { return *held->segment; }
  Pool& pool() const { return *held->pool; }
};

class Pool {
 public:
  using Segments = std::vector<std::unique_ptr<Segment>>;

  Pool(Supplier::Bank own, Account& total)
      : bank(std::move(own)), account{PinnedBudget(&total.pinned)}, total_(total) {}

  uint64_t Footprint(uint64_t size) const;
  bool Fits(uint64_t size) const { return heap_.Find(Footprint(size)) != Heap::kNone; }

  void Add(std::unique_ptr<Segment> segment);
  /// The whole segment, as a place that is not active yet.
  Place AddDedicated(std::unique_ptr<Segment> segment, uint64_t size);
  /// A place of `size` bytes, not active yet, with `room` for at least that many.
  std::optional<Place> Cut(uint64_t size, uint64_t room);
  void Activate(const Place& place);
  void Deactivate(const Place& place);
  void Vacate(const Place& place);

  void ListEmpty(std::vector<HeldSegment*>& empty);
  std::unique_ptr<Segment> RemoveEmpty(HeldSegment& held);
  bool HasLostSegment() const;
  uint64_t CacheLimit() const { return abandoned ? 0 : account.cache_limit; }
  /// Now, or once the retiring places are vacant.
  bool PassesCacheLimit() const {
    return account.idle_bytes > CacheLimit() || total_.idle_bytes > total_.cache_limit;
  }

  Supplier::Bank bank;
  Account account;
  /// Dedicated segments whose places are vacant, until someone takes them to destroy them.
  Segments spent;
  /// No more is cut from it: its segments have gone, or no daemon would count them.
  bool abandoned = false;
  /// The daemon no longer has the bank, and its number may be another's.
  bool unlisted = false;
  /// Since the last report to the daemon.
  uint64_t written_bytes = 0;
  uint64_t read_bytes = 0;
  /// Blocks this large were refused just now, and go to an overflow bank without asking again.
  uint64_t refused_size = 0;
  Deadline refused_until;
  /// So that threads which miss together take one lease between them.
  std::mutex leasing;

 private:
  HeldSegment& Hold(std::unique_ptr<Segment> segment, uint64_t room, bool dedicated);
  /// Applies `change` to the bank's account and to the total.
  void Count(const HeldSegment& held, const auto& change);

  Account& total_;
  Heap heap_;
  std::map<Heap::Index, HeldSegment> held_;  // by range
};

}  // namespace mtier::client

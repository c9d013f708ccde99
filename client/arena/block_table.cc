#include "client/arena/block_table.h"

#include <algorithm>
#include <bit>

#include "client/base/fork.h"

namespace mtier::client {
namespace {

// From the top, an id is an owner, a serial that tells a row's blocks apart, and the row.
constexpr unsigned kOwnerShift = 52;
constexpr uint64_t kOwners = (uint64_t{1} << (64 - kOwnerShift)) - 1;
static_assert(std::has_single_bit(kMaxBlocks));

constexpr ptrdiff_t kMostLookedAtForReuse = 256;

bool Pending(const TransferPtr& transfer) { return transfer && !transfer->ended(); }

// Says whether a child that was forked since the block was viewed still lives. Empty if none does.
std::function<bool()> ViewedByChild(const BlockTable::Block& block) {
  // A dedicated segment's memory is never used again.
  if (!block.first_child || block.place.held->dedicated) return {};
  const auto viewed = [first = *block.first_child, end = ChildCount()] {
    return ChildLives(first, end);
  };
  return viewed() ? viewed : std::function<bool()>();
}

}  // namespace

// No owner is 0, so no id is.
BlockTable::BlockTable(uint64_t owner) : owner_(owner % kOwners + 1) {}

BlockId BlockTable::Add(const Place& place) {
  if (unused_rows_.empty()) {
    if (rows_.size() == kMaxBlocks) {
      place.pool().Vacate(place);
      Fail(Code::kOutOfMemory, "this client is at the limit of {} blocks. Free some, or use larger",
           kMaxBlocks);
    }
    rows_.push_back({.id = owner_ << kOwnerShift | rows_.size()});
    unused_rows_.push_back(rows_.size() - 1);
  }
  Block& block = rows_[unused_rows_.back()];
  unused_rows_.pop_back();
  block.place = place;
  place.pool().Activate(place);
  return block.id;
}

BlockId BlockTable::Reuse(const Pool& pool, uint64_t size, const Stream& stream) {
  // Add would fail, and vacate a place that is still in use.
  if (unused_rows_.empty() && rows_.size() == kMaxBlocks) return kNoBlock;
  const auto suits = [&](const Retiring& one) {
    return one.place.size == size && &one.place.pool() == &pool && !one.place.held->dedicated &&
           !one.viewed && std::ranges::all_of(one.waits, [&](const TransferPtr& transfer) {
             return transfer->stream() == stream;
           });
  };
  const auto last = retiring_.rbegin() + std::min(std::ssize(retiring_), kMostLookedAtForReuse);
  const auto found = std::find_if(retiring_.rbegin(), last, suits);
  if (found == last) return kNoBlock;
  const BlockId id = Add(found->place);
  retiring_.erase(std::next(found).base());
  return id;
}

BlockTable::Block& BlockTable::Find(BlockId id) {
  const size_t row = id % kMaxBlocks;
  if (row < rows_.size() && rows_[row].id == id && rows_[row].place.held != nullptr) {
    return rows_[row];
  }
  if (id >> kOwnerShift == owner_) {
    Fail(Code::kInvalidArgument, "block {:#x} has been freed. Allocate another", id);
  }
  Fail(Code::kInvalidArgument,
       "block {:#x} is not this client's. A block cannot be used through another client, or after "
       "a fork by the child",
       id);
}

void BlockTable::Free(Block& block, std::vector<TransferPtr> fences) {
  const Place place = block.place;
  if (Pending(block.last)) fences.push_back(block.last);
  std::function<bool()> viewed = ViewedByChild(block);
  const bool retires = !fences.empty() || viewed;
  if (retires) retiring_.push_back({place, std::move(fences), std::move(viewed)});
  block = {.id = owner_ << kOwnerShift | (block.id + kMaxBlocks) % (uint64_t{1} << kOwnerShift)};
  unused_rows_.push_back(block.id % kMaxBlocks);
  place.pool().Deactivate(place);
  if (!retires) place.pool().Vacate(place);
}

void BlockTable::Collect(ArenaLock& lock) {
  if (retiring_.empty()) return;
  const std::vector<TransferPtr> waits = Waits([](const Place&) { return true; });
  lock.unlock();
  for (const TransferPtr& wait : waits) wait->Poll();
  lock.lock();
  std::erase_if(retiring_, [](const Retiring& one) {
    if (std::ranges::any_of(one.waits, Pending) || (one.viewed && one.viewed())) return false;
    one.place.pool().Vacate(one.place);
    return true;
  });
}

std::vector<TransferPtr> BlockTable::Waits(const std::function<bool(const Place&)>& wanted) const {
  std::vector<TransferPtr> waits;
  for (const Retiring& one : retiring_) {
    if (wanted(one.place)) waits.insert(waits.end(), one.waits.begin(), one.waits.end());
  }
  return waits;
}

std::vector<TransferPtr> BlockTable::AllTransfers() const {
  std::vector<TransferPtr> transfers = Waits([](const Place&) { return true; });
  for (const Block& block : rows_) {
    if (Pending(block.last)) transfers.push_back(block.last);
  }
  return transfers;
}

}  // namespace mtier::client

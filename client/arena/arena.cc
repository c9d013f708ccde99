#include "client/arena/arena.h"

#include "client/base/fork.h"

namespace mtier::client {

BlockId Arena::Adopt(const Supplier::Bank& bank, std::unique_ptr<Segment> segment, uint64_t size) {
  const ArenaLock lock(mutex_);
  return blocks_.Add(banks_.PoolOf(bank).AddDedicated(std::move(segment), size));
}

std::unique_ptr<Segment> Arena::Surrender(BlockId id) {
  const ArenaLock lock(mutex_);
  BlockTable::Block& block = blocks_.Find(id);
  if (block.claimed || (block.last && !block.last->ended())) {
    Fail(Code::kInvalidArgument, "another thread is using the block. Let it finish first");
  }
  Pool::Segments& spent = block.place.pool().spent;
  blocks_.Free(block, {});
  std::unique_ptr<Segment> segment = std::move(spent.back());
  spent.pop_back();
  return segment;
}

void Arena::Free(BlockId id, std::vector<TransferPtr> fences) {
  ArenaLock lock(mutex_);
  BlockTable::Block& block = order_.AwaitUnclaimed(lock, id);
  const HeldSegment& held = *block.place.held;
  const bool dedicated = held.dedicated;  // and then `held` may go with the block
  blocks_.Free(block, std::move(fences));
  if (!dedicated && (held.active_places > 0 || !held.pool->PassesCacheLimit())) return;
  const bool retiring = !dedicated && held.places > 0;
  lock.unlock();
  retiring ? cache_.ReleaseLater() : cache_.ReleaseSurplus();
}

Arena::Location Arena::Locate(BlockId id) {
  const ArenaLock lock(mutex_);
  const BlockTable::Block& block = blocks_.Find(id);
  const Place& place = block.place;
  return {&place.segment(),     place.offset,          place.size,
          place.pool().bank.id, place.held->dedicated, block.movable};
}

void Arena::NoteView(BlockId id) {
  const ArenaLock lock(mutex_);
  BlockTable::Block& block = blocks_.Find(id);
  if (!block.first_child) block.first_child = ChildCount();
}

std::vector<TransferPtr> Arena::Transfers() {
  const ArenaLock lock(mutex_);
  return blocks_.AllTransfers();
}

}  // namespace mtier::client

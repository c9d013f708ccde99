#include "client/arena/blocks.h"

#include <algorithm>

#include "common/sizes.h"

namespace mtier::client {
namespace {

// An id is an owner, a serial and an index. Free pieces lie between blocks, so there are about
// twice as many indexes as blocks.
constexpr unsigned kIndexBits = 26;
constexpr unsigned kSerialBits = 26;
constexpr unsigned kOwnerShift = kIndexBits + kSerialBits;
constexpr uint64_t kOwners = (uint64_t{1} << (64 - kOwnerShift)) - 1;

bool Pending(const TransferPtr& transfer) { return transfer && !transfer->ended(); }

}  // namespace

// No owner is 0, so no id is.
Blocks::Blocks(uint64_t owner) : owner_(owner % kOwners + 1) {}

uint64_t Blocks::Footprint(uint64_t size) {
  return RoundUp(std::max<uint64_t>(size, 1), Heap::kAlignment);
}

Heap::Index Blocks::IndexOf(BlockId id) { return id % (uint64_t{1} << kIndexBits); }

BlockId Blocks::IdOf(Heap::Index index) const {
  const uint64_t serial = blocks_[index].serial % (uint64_t{1} << kSerialBits);
  return owner_ << kOwnerShift | serial << kIndexBits | index;
}

Blocks::Pool Blocks::AddPool() {
  usage_.emplace_back();
  return heap_.AddPool();
}

void Blocks::AddSegment(Pool pool, std::unique_ptr<Segment> segment) {
  const uint64_t size = segment->size();
  held_[heap_.AddRange(pool, size)] = {std::move(segment), pool};
  usage_[pool].leased_bytes += size;
  ++usage_[pool].leases_taken;
}

std::vector<std::unique_ptr<Segment>> Blocks::TakeEmpty(Pool pool) {
  std::vector<std::unique_ptr<Segment>> empty;
  for (auto at = held_.begin(); at != held_.end();) {
    if (at->second.pool != pool || !heap_.RangeIsFree(at->first)) {
      ++at;
      continue;
    }
    usage_[pool].leased_bytes -= empty.emplace_back(std::move(at->second.segment))->size();
    heap_.RemoveFreeRange(at->first);
    at = held_.erase(at);
  }
  return empty;
}

bool Blocks::HasLost(Pool pool) const {
  return std::any_of(held_.begin(), held_.end(), [pool](const auto& entry) {
    return entry.second.pool == pool && entry.second.segment->Lost();
  });
}

bool Blocks::Fits(Pool pool, uint64_t size) const {
  return heap_.Find(pool, Footprint(size)) != Heap::kNone;
}

BlockId Blocks::Cut(Pool pool, uint64_t size) {
  const Heap::Index index = heap_.Find(pool, Footprint(size));
  if (index == Heap::kNone) return kNoBlock;
  if (count_ == kMaxBlocks) {
    Fail(Code::kOutOfMemory, "this client is at the limit of {} blocks. Free some, or use larger",
         kMaxBlocks);
  }
  if (index >= blocks_.size()) blocks_.resize(heap_.index_limit());
  heap_.Take(index, Footprint(size));
  Block& block = blocks_[index];
  block.live = true;
  block.size = size;
  block.held = &held_.find(heap_.range(index))->second;
  ++block.held->live_blocks;
  usage_[pool].active_bytes += size;
  ++count_;
  return IdOf(index);
}

Blocks::Block& Blocks::Find(BlockId id) {
  const Heap::Index index = IndexOf(id);
  if (index >= blocks_.size() || !blocks_[index].live || IdOf(index) != id) Refuse(id);
  return blocks_[index];
}

void Blocks::Refuse(BlockId id) const {
  if (id >> kOwnerShift == owner_) {
    Fail(Code::kInvalidArgument, "block {:#x} has been freed. Allocate another", id);
  }
  Fail(Code::kInvalidArgument,
       "block {:#x} is not this client's. A block cannot be used through another client, or after "
       "a fork by the child",
       id);
}

void Blocks::Free(BlockId id, std::vector<TransferPtr> fences) {
  const Heap::Index index = IndexOf(id);
  Block& block = blocks_[index];
  if (Pending(block.last)) fences.push_back(block.last);
  if (fences.empty()) {
    heap_.Free(index);
    --count_;
  } else {
    retiring_.push_back({index, std::move(fences)});
  }
  block.live = false;
  ++block.serial;
  block.last.reset();
  block.write.reset();
  --block.held->live_blocks;
  usage_[block.held->pool].active_bytes -= block.size;
}

std::vector<Blocks::Wait> Blocks::Waits() const {
  std::vector<Wait> waits;
  for (const Retiring& retiring : retiring_) {
    const Held& held = *blocks_[retiring.index].held;
    for (const TransferPtr& transfer : retiring.waits) {
      waits.push_back({transfer, held.pool, held.live_blocks == 0});
    }
  }
  return waits;
}

void Blocks::Sweep() {
  std::erase_if(retiring_, [this](const Retiring& retiring) {
    if (std::any_of(retiring.waits.begin(), retiring.waits.end(), Pending)) return false;
    heap_.Free(retiring.index);
    --count_;
    return true;
  });
}

std::vector<TransferPtr> Blocks::Unfinished() const {
  std::vector<TransferPtr> unfinished;
  for (const Block& block : blocks_) {
    if (Pending(block.last)) unfinished.push_back(block.last);
  }
  for (const Retiring& retiring : retiring_) {
    std::copy_if(retiring.waits.begin(), retiring.waits.end(), std::back_inserter(unfinished),
                 Pending);
  }
  return unfinished;
}

}  // namespace mtier::client

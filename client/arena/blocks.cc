#include "client/arena/blocks.h"

#include <algorithm>

namespace mtier::client {
namespace {

// An id is an owner, a serial and an index. Free pieces lie between blocks, so there are about
// twice as many indexes as blocks.
constexpr unsigned kIndexBits = 26;
constexpr unsigned kSerialBits = 26;
constexpr unsigned kOwnerShift = kIndexBits + kSerialBits;
constexpr uint64_t kOwners = (uint64_t{1} << (64 - kOwnerShift)) - 1;

constexpr ptrdiff_t kMostLookedAtForReuse = 256;

bool Pending(const TransferPtr& transfer) { return transfer && !transfer->ended(); }

}  // namespace

// No owner is 0, so no id is.
Blocks::Blocks(uint64_t owner) : owner_(owner % kOwners + 1) {}

uint64_t Blocks::Footprint(Pool pool, uint64_t size) const {
  const uint64_t mask = alignments_[pool] - 1;
  return (std::max<uint64_t>(size, 1) + mask) & ~mask;
}

Heap::Index Blocks::IndexOf(BlockId id) { return id % (uint64_t{1} << kIndexBits); }

BlockId Blocks::IdOf(Heap::Index index) const {
  const uint64_t serial = blocks_[index].serial % (uint64_t{1} << kSerialBits);
  return owner_ << kOwnerShift | serial << kIndexBits | index;
}

Blocks::Pool Blocks::AddPool(uint64_t alignment) {
  alignments_.push_back(alignment);
  usage_.emplace_back();
  return heap_.AddPool();
}

template <typename Change>
void Blocks::Count(const Held& held, const Change& change) {
  if (held.solo) return;
  change(usage_[held.pool]);
  change(total_);
}

void Blocks::AddSegment(Pool pool, std::unique_ptr<Segment> segment) {
  const uint64_t size = segment->size();
  const Held& held = held_[heap_.AddRange(pool, size)] = {std::move(segment), pool};
  Count(held, [size](Usage& usage) {
    usage.leased_bytes += size;
    usage.cached_bytes += size;
    usage.idle_bytes += size;
    ++usage.leases_taken;
  });
}

BlockId Blocks::AddSolo(Pool pool, std::unique_ptr<Segment> segment, uint64_t size) {
  const uint64_t room = Footprint(pool, segment->size());
  const Heap::Index index = heap_.AddRange(pool, room);
  return Occupy(index, held_[index] = {std::move(segment), pool, true}, size, room);
}

void Blocks::TakeEmpty(std::optional<Pool> pool, uint64_t keep, Segments& taken) {
  if (usage(pool).cached_bytes <= keep) return;
  std::vector<std::pair<uint64_t, Heap::Index>> empty;
  for (const auto& [range, held] : held_) {
    if (held.empty() && held.pool == pool.value_or(held.pool)) {
      empty.emplace_back(held.segment->size(), range);
    }
  }
  std::sort(empty.begin(), empty.end());
  for (; usage(pool).cached_bytes > keep; empty.pop_back()) {
    const uint64_t size = empty.back().first;
    const auto held = held_.find(empty.back().second);
    taken.push_back(std::move(held->second.segment));
    Count(held->second, [size](Usage& usage) {
      usage.leased_bytes -= size;
      usage.cached_bytes -= size;
      usage.idle_bytes -= size;
    });
    heap_.RemoveFreeRange(held->first);
    held_.erase(held);
  }
}

std::unique_ptr<Segment> Blocks::TakeLastSpent() {
  std::unique_ptr<Segment> segment = std::move(spent_.back());
  spent_.pop_back();
  return segment;
}

void Blocks::ResetPeak(std::optional<Pool> pool) {
  Usage& own = pool ? usage_[*pool] : total_;
  own.peak_bytes = own.active_bytes;
}

bool Blocks::HasLost(Pool pool) const {
  return std::any_of(held_.begin(), held_.end(), [pool](const auto& entry) {
    return entry.second.pool == pool && entry.second.segment->Lost();
  });
}

bool Blocks::Fits(Pool pool, uint64_t size) const {
  return heap_.Find(pool, Footprint(pool, size)) != Heap::kNone;
}

BlockId Blocks::Cut(Pool pool, uint64_t size, uint64_t room) {
  const Heap::Index index = heap_.Find(pool, Footprint(pool, room));
  if (index == Heap::kNone) return kNoBlock;
  if (count_ >= kMaxBlocks) {
    Fail(Code::kOutOfMemory, "this client is at the limit of {} blocks. Free some, or use larger",
         kMaxBlocks);
  }
  return Occupy(index, held_.find(heap_.range(index))->second, size, Footprint(pool, room));
}

BlockId Blocks::Occupy(Heap::Index index, Held& held, uint64_t size, uint64_t room) {
  if (index >= blocks_.size()) blocks_.resize(heap_.index_limit());
  heap_.Take(index, room);
  ++count_;
  return MakeLive(index, held, size);
}

BlockId Blocks::Reuse(Pool pool, uint64_t size, const Stream& stream) {
  const auto suits = [&](const Retiring& retiring) {
    const Block& block = blocks_[retiring.index];
    return block.size == size && block.held->pool == pool && !block.held->solo &&
           !retiring.viewed &&
           std::ranges::all_of(retiring.waits, [&](const TransferPtr& transfer) {
             return transfer->stream() == stream;
           });
  };
  const auto last = retiring_.rbegin() + std::min(std::ssize(retiring_), kMostLookedAtForReuse);
  const auto found = std::find_if(retiring_.rbegin(), last, suits);
  if (found == last) return kNoBlock;
  Held& held = *blocks_[found->index].held;
  const BlockId id = MakeLive(found->index, held, size);
  --held.retiring_blocks;
  retiring_.erase(std::next(found).base());
  return id;
}

BlockId Blocks::MakeLive(Heap::Index index, Held& held, uint64_t size) {
  Block& block = blocks_[index];
  block.live = true;
  block.size = size;
  block.held = &held;
  Count(held, [size, &held](Usage& usage) {
    usage.active_bytes += size;
    usage.peak_bytes = std::max(usage.peak_bytes, usage.active_bytes);
    if (held.empty()) usage.cached_bytes -= held.segment->size();
    if (held.live_blocks == 0) usage.idle_bytes -= held.segment->size();
  });
  ++held.live_blocks;
  return IdOf(index);
}

// The block is no longer counted in its segment.
void Blocks::Vacate(Heap::Index index) {
  Held& held = *blocks_[index].held;
  held.segment->Forget(heap_.offset(index), blocks_[index].size);
  heap_.Free(index);
  --count_;
  if (!held.empty()) return;
  Count(held, [&held](Usage& usage) { usage.cached_bytes += held.segment->size(); });
  if (!held.solo) return;
  spent_.push_back(std::move(held.segment));
  heap_.RemoveFreeRange(index);
  held_.erase(index);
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

bool Blocks::Free(BlockId id, std::vector<TransferPtr> fences, std::function<bool()> viewed) {
  const Heap::Index index = IndexOf(id);
  Block& block = blocks_[index];
  if (Pending(block.last)) fences.push_back(block.last);
  const bool retires = !fences.empty() || viewed;
  if (retires) retiring_.push_back({index, std::move(fences), std::move(viewed)});
  block.live = false;
  ++block.serial;
  block.last.reset();
  block.write.reset();
  block.first_child.reset();
  --block.held->live_blocks;
  Count(*block.held, [&block](Usage& usage) {
    usage.active_bytes -= block.size;
    if (block.held->live_blocks == 0) usage.idle_bytes += block.held->segment->size();
  });
  retires ? void(++block.held->retiring_blocks) : Vacate(index);
  return retires;
}

std::vector<Blocks::Wait> Blocks::Waits() const {
  std::vector<Wait> waits;
  for (const Retiring& retiring : retiring_) {
    const Held& held = *blocks_[retiring.index].held;
    for (const TransferPtr& transfer : retiring.waits) {
      waits.push_back({transfer, held.pool, held.live_blocks == 0, held.solo});
    }
  }
  return waits;
}

void Blocks::Sweep() {
  std::erase_if(retiring_, [this](const Retiring& retiring) {
    if (std::any_of(retiring.waits.begin(), retiring.waits.end(), Pending)) return false;
    if (retiring.viewed && retiring.viewed()) return false;
    --blocks_[retiring.index].held->retiring_blocks;
    Vacate(retiring.index);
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

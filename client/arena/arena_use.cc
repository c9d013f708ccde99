// The arena's part in using a block, once it has been cut.
//
// A thread claims a batch's blocks, all or none, while it hands them to an engine. So the lock is
// free during a copy, and yet no other thread can free a block or slip a transfer in between.
#include <algorithm>

#include "client/arena/arena.h"
#include "client/base/fork.h"

namespace mtier::client {
namespace {

// A batch's blocks were mostly written together, so this keeps the lists short without a set.
void Add(std::vector<TransferPtr>& list, const TransferPtr& transfer) {
  if (list.empty() || list.back() != transfer) list.push_back(transfer);
}

// Says whether a child that was forked since the block was viewed still lives. Empty if none does.
std::function<bool()> ViewedByChild(const Blocks::Block& block) {
  // A solo block's memory is never used again.
  if (!block.first_child || block.held->solo) return {};
  const auto viewed = [first = *block.first_child, end = ChildCount()] {
    return ChildLives(first, end);
  };
  return viewed() ? viewed : std::function<bool()>();
}

}  // namespace

Arena::Leftover Arena::Free(BlockId id, std::vector<TransferPtr> fences) {
  Lock lock(mutex_);
  unclaimed_.wait(lock, [&] { return !blocks_.Find(id).claimed; });
  const Blocks::Held& held = *blocks_.Find(id).held;
  const Pool& pool = pools_[held.pool];
  const bool solo = held.solo;
  const bool last = held.live_blocks == 1;
  const bool behind_others = held.retiring_blocks > 0;
  const bool retires = blocks_.Free(id, std::move(fences), ViewedByChild(blocks_.Find(id)));
  if (!solo && !(last && PassesCacheLimit(pool))) return Leftover::kNone;
  return retires || behind_others ? Leftover::kLater : Leftover::kNow;
}

std::unique_ptr<Segment> Arena::SurrenderSolo(BlockId id) {
  const Lock lock(mutex_);
  const Blocks::Block& block = blocks_.Find(id);
  if (block.claimed || (block.last && !block.last->ended())) {
    Fail(Code::kInvalidArgument, "another thread is using the block. Let it finish first");
  }
  blocks_.Free(id, {});
  return blocks_.TakeLastSpent();
}

Arena::Place Arena::Locate(BlockId id) {
  const Lock lock(mutex_);
  const Blocks::Block& block = blocks_.Find(id);
  return {block.held->segment.get(), blocks_.Offset(id), block.size,
          pools_[block.held->pool].bank.id, block.held->solo};
}

void Arena::NoteView(BlockId id) {
  const Lock lock(mutex_);
  Blocks::Block& block = blocks_.Find(id);
  if (!block.first_child) block.first_child = ChildCount();
}

std::optional<std::pair<std::string, std::string>> Arena::Overflow(const Request& request,
                                                                   uint32_t bank_id) {
  const Lock lock(mutex_);
  const Chain* chain = KnownChain(request.bank, request.device);
  for (size_t place = 1; chain != nullptr && place < chain->size(); ++place) {
    const Supplier::Bank& bank = (*chain)[place]->bank;
    if (bank.id == bank_id) return std::pair(chain->front()->bank.name, bank.name);
  }
  return std::nullopt;
}

TransferPtr Arena::Submit(Engine& engine, std::span<const mtier_span> spans, Batch& batch) {
  const Direction direction = batch.direction;
  Claim(spans, batch);
  TransferPtr transfer;
  try {
    transfer = engine.Submit(batch);
  } catch (...) {
    Unclaim(spans, nullptr, direction);
    throw;
  }
  Unclaim(spans, &transfer, direction);
  return transfer;
}

void Arena::Claim(std::span<const mtier_span> spans, Batch& batch) {
  batch.pieces.reserve(spans.size());
  Lock lock(mutex_);
  unclaimed_.wait(lock, [&] {
    return std::none_of(spans.begin(), spans.end(),
                        [&](const mtier_span& span) { return blocks_.Find(span.block).claimed; });
  });
  for (const mtier_span& span : spans) {
    const Blocks::Block& block = blocks_.Find(span.block);
    if (span.offset > block.size || span.length > block.size - span.offset) {
      Fail(Code::kInvalidArgument, "{} bytes at offset {} do not lie in a block of {} bytes",
           span.length, span.offset, block.size);
    }
    if (span.length > 0 && span.pointer == nullptr) {
      Fail(Code::kInvalidArgument, "a span of {} bytes has a null pointer", span.length);
    }
    if (batch.direction == Direction::kWrite && block.held->segment->read_only()) {
      Fail(Code::kPermission, "a share cannot be written. Publish a new version instead");
    }
    if (block.last && !block.last->ended()) Add(batch.after, block.last);
    const bool replaces = batch.direction == Direction::kWrite && span.length == block.size;
    if (block.write && !replaces) Add(batch.sources, block.write);
    if (span.length == 0) continue;
    batch.pieces.push_back({block.held->segment.get(), blocks_.Offset(span.block) + span.offset,
                            static_cast<std::byte*>(span.pointer), span.length,
                            span.offset + span.length == block.size});
  }
  for (const mtier_span& span : spans) blocks_.Find(span.block).claimed = true;
}

// `transfer` is null if nothing was started.
void Arena::Unclaim(std::span<const mtier_span> spans, const TransferPtr* transfer,
                    Direction direction) {
  const Lock lock(mutex_);
  for (const mtier_span& span : spans) {
    Blocks::Block& block = blocks_.Find(span.block);
    block.claimed = false;
    if (transfer == nullptr) continue;
    Pool& pool = pools_[block.held->pool];
    (direction == Direction::kWrite ? pool.written_bytes : pool.read_bytes) += span.length;
    block.last = *transfer;
    if (direction == Direction::kWrite) block.write = *transfer;
  }
  unclaimed_.notify_all();
}

}  // namespace mtier::client

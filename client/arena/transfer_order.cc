#include "client/arena/transfer_order.h"

#include <algorithm>

namespace mtier::client {
namespace {

// A batch's blocks were mostly written together, so this keeps the lists short without a set.
void AddUnlessLast(std::vector<TransferPtr>& list, const TransferPtr& transfer) {
  if (list.empty() || list.back() != transfer) list.push_back(transfer);
}

}  // namespace

BlockTable::Block& TransferOrder::AwaitUnclaimed(ArenaLock& lock, BlockId id) {
  unclaimed_.wait(lock, [&] { return !blocks_.Find(id).claimed; });
  return blocks_.Find(id);
}

TransferPtr TransferOrder::Submit(Engine& engine, std::span<const mtier_span> spans, Batch& batch) {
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

void TransferOrder::Claim(std::span<const mtier_span> spans, Batch& batch) {
  batch.pieces.reserve(spans.size());
  ArenaLock lock(mutex_);
  const auto claimed = [&](const mtier_span& span) { return blocks_.Find(span.block).claimed; };
  unclaimed_.wait(lock, [&] { return std::ranges::none_of(spans, claimed); });
  for (const mtier_span& span : spans) {
    const BlockTable::Block& block = blocks_.Find(span.block);
    const Place& place = block.place;
    if (span.offset > place.size || span.length > place.size - span.offset) {
      Fail(Code::kInvalidArgument, "{} bytes at offset {} do not lie in a block of {} bytes",
           span.length, span.offset, place.size);
    }
    if (span.length > 0 && span.pointer == nullptr) {
      Fail(Code::kInvalidArgument, "a span of {} bytes has a null pointer", span.length);
    }
    if (batch.direction == Direction::kWrite && place.segment().read_only()) {
      Fail(Code::kPermission, "a share cannot be written. Publish a new version instead");
    }
    if (block.last && !block.last->ended()) AddUnlessLast(batch.after, block.last);
    const bool replaces = batch.direction == Direction::kWrite && span.length == place.size;
    if (block.write && !replaces) AddUnlessLast(batch.sources, block.write);
    if (span.length == 0) continue;
    batch.pieces.push_back({&place.segment(), place.offset + span.offset,
                            static_cast<std::byte*>(span.pointer), span.length,
                            span.offset + span.length == place.size});
  }
  for (const mtier_span& span : spans) blocks_.Find(span.block).claimed = true;
}

// `transfer` is null if nothing was started.
void TransferOrder::Unclaim(std::span<const mtier_span> spans, const TransferPtr* transfer,
                            Direction direction) {
  const ArenaLock lock(mutex_);
  for (const mtier_span& span : spans) {
    BlockTable::Block& block = blocks_.Find(span.block);
    block.claimed = false;
    if (transfer == nullptr) continue;
    Pool& pool = block.place.pool();
    (direction == Direction::kWrite ? pool.written_bytes : pool.read_bytes) += span.length;
    block.last = *transfer;
    if (direction == Direction::kWrite) block.write = *transfer;
  }
  unclaimed_.notify_all();
}

}  // namespace mtier::client

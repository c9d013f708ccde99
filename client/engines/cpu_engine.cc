#include "client/engines/cpu_engine.h"

#include <algorithm>

#include "client/engines/host_job.h"
#include "common/sizes.h"

namespace mtier::client {
namespace {

constexpr uint64_t kCastAtOnce = 4 * kMiB;

// Handing so little to the worker would take the caller longer than copying it.
bool IsSmallHostCopy(const Batch& batch) {
  uint64_t total = 0;
  for (const Piece& piece : batch.pieces) {
    if (piece.segment->host() == nullptr) return false;
    total += piece.length;
  }
  return total < CopyPool::kLeastShared;
}

void CheckSegments(const Batch& batch) {
  for (const Piece& piece : batch.pieces) piece.segment->CheckIntact();
}

}  // namespace

TransferPtr CpuEngine::Submit(Batch& batch) {
  const bool here = (batch.caller_waits || IsSmallHostCopy(batch)) &&
                    std::ranges::all_of(batch.after, &Transfer::Poll);
  batch.CheckSources();
  CheckSegments(batch);
  if (!here) {
    CheckJobLimit();
    pool_.workers().Start();
    const auto copy = [this](const Batch& ready, unsigned) {
      CheckSegments(ready);
      Copy(ready);
    };
    return StartJob(std::move(batch), {{&pool_.workers(), copy}});
  }
  try {
    Copy(batch);
    return nullptr;
  } catch (const Failure& failure) {
    auto failed = std::make_shared<Transfer>();
    failed->MarkFailed(failure);
    failed->MarkEnded();
    return failed;
  }
}

void CpuEngine::Copy(const Batch& batch) {
  std::vector<CopyPool::Copy> copies;
  copies.reserve(batch.pieces.size());
  for (const Piece& piece : batch.pieces) {
    if (std::byte* host = piece.segment->host()) {
      copies.push_back({host + piece.offset, piece.pointer, piece.length});
    } else {
      CopyWithGpuBank(piece, batch);
      piece.segment->CheckIntact();
    }
  }
  pool_.Run(copies, batch.direction, batch.cast);
}

void CpuEngine::CopyWithGpuBank(const Piece& piece, const Batch& batch) {
  Segment& segment = *piece.segment;
  const Direction direction = batch.direction;
  if (!batch.cast)
    return segment.CopyWithHost(direction, piece.offset, piece.pointer, piece.length);
  std::vector<std::byte> buffer(std::min(piece.length, kCastAtOnce));
  for (uint64_t done = 0; done < piece.length; done += buffer.size()) {
    const CopyPool::Copy part = {buffer.data(), piece.pointer + batch.cast.OwnBytes(done),
                                 std::min(buffer.size(), piece.length - done)};
    if (direction == Direction::kWrite) pool_.Run({&part, 1}, direction, batch.cast);
    segment.CopyWithHost(direction, piece.offset + done, part.stored, part.length);
    if (direction == Direction::kRead) pool_.Run({&part, 1}, direction, batch.cast);
  }
}

}  // namespace mtier::client

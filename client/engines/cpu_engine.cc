#include "client/engines/cpu_engine.h"

#include <algorithm>

#include "common/sizes.h"
#include "common/threads.h"

namespace mtier::client {
namespace {

constexpr uint64_t kCastAtOnce = 4 * kMiB;

// Handing so little to the worker would take the caller longer than copying it.
bool Trifling(const Batch& batch) {
  uint64_t total = 0;
  for (const Piece& piece : batch.pieces) {
    if (piece.segment->host() == nullptr) return false;
    total += piece.length;
  }
  return total < CopyPool::kLeastShared;
}

// Throws if what the batch follows has ended badly.
void CheckStart(const Batch& batch) {
  batch.CheckSources();
  for (const Piece& piece : batch.pieces) piece.segment->CheckIntact();
}

}  // namespace

CpuEngine::~CpuEngine() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  queued_.notify_all();
  if (worker_.joinable()) worker_.join();
}

TransferPtr CpuEngine::Submit(Batch& batch) {
  const bool here = (batch.caller_waits || Trifling(batch)) &&
                    std::all_of(batch.after.begin(), batch.after.end(),
                                [](const TransferPtr& earlier) { return earlier->Poll(); });
  CheckStart(batch);
  if (!here) return Enqueue(batch);
  try {
    Copy(batch);
    return nullptr;
  } catch (const Failure& failure) {
    auto failed = std::make_shared<HostTransfer>();
    failed->Spoil(failure);
    failed->End();
    return failed;
  }
}

TransferPtr CpuEngine::Enqueue(Batch& batch) {
  auto transfer = std::make_shared<HostTransfer>();
  {
    const std::lock_guard lock(mutex_);
    CheckQueueRoom(queue_.size());
    if (!worker_.joinable()) worker_ = StartThread("mtier-transfer", [this] { Work(); });
    queue_.push_back({std::move(batch), transfer});
  }
  queued_.notify_one();
  return transfer;
}

void CpuEngine::Work() {
  while (true) {
    std::unique_lock lock(mutex_);
    queued_.wait(lock, [this] { return stopping_ || !queue_.empty(); });
    if (queue_.empty()) return;
    const Job job = std::move(queue_.front());
    queue_.pop_front();
    lock.unlock();
    for (const TransferPtr& earlier : job.batch.after) earlier->Await(Deadline::max());
    try {
      CheckStart(job.batch);
      Copy(job.batch);
    } catch (const std::exception& error) {
      job.transfer->Spoil(error);
    }
    job.transfer->End();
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

#include "client/engines/cpu_engine.h"

#include <algorithm>

#include "common/threads.h"

namespace mtier::client {
namespace {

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

class CpuEngine::HostTransfer final : public Transfer {
 public:
  bool Await(Deadline deadline) override {
    if (ended() || Clock::now() >= deadline) return ended();
    std::unique_lock lock(mutex_);
    return changed_.wait_until(lock, deadline, [this] { return ended(); });
  }

  // A stream could wait for the host only in a host function or on a value, and both can deadlock.
  void Precede(const Stream&) override { Await(Deadline::max()); }

  /// `error` may be null.
  void End(const std::exception* error) {
    const std::lock_guard lock(mutex_);
    if (const auto* failure = dynamic_cast<const Failure*>(error)) MarkFailed(*failure);
    if (error != nullptr) MarkFailed(Failure(Code::kInternal, error->what()));
    MarkEnded();
    changed_.notify_all();
  }

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
};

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
    failed->End(&failure);
    return failed;
  }
}

TransferPtr CpuEngine::Enqueue(Batch& batch) {
  auto transfer = std::make_shared<HostTransfer>();
  {
    const std::lock_guard lock(mutex_);
    if (queue_.size() >= kMaxQueued) {
      Fail(Code::kOutOfMemory, "{} transfers are queued, which is the limit. Wait for some first",
           kMaxQueued);
    }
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
      job.transfer->End(nullptr);
    } catch (const std::exception& error) {
      job.transfer->End(&error);
    }
  }
}

void CpuEngine::Copy(const Batch& batch) {
  const bool write = batch.direction == Direction::kWrite;
  std::vector<CopyPool::Copy> copies;
  copies.reserve(batch.pieces.size());
  for (const Piece& piece : batch.pieces) {
    if (std::byte* host = piece.segment->host()) {
      host += piece.offset;
      copies.push_back({write ? host : piece.pointer, write ? piece.pointer : host, piece.length});
    } else {
      piece.segment->CopyWithHost(batch.direction, piece.offset, piece.pointer, piece.length);
      piece.segment->CheckIntact();
    }
  }
  pool_.Run(copies);
}

}  // namespace mtier::client

#pragma once

#include <condition_variable>
#include <mutex>

#include "client/segments/transfer.h"

namespace mtier::client {

/// A transfer that one of this process's threads ends.
class HostTransfer : public Transfer {
 public:
  bool Await(Deadline deadline) final {
    if (ended() || Clock::now() >= deadline) return ended();
    std::unique_lock lock(mutex_);
    return changed_.wait_until(lock, deadline, [this] { return ended(); });
  }

  // A stream could wait for the host only in a host function or on a value, and both can deadlock.
  void Precede(const Stream&) final { Await(Deadline::max()); }

  /// It goes on until End. The first failure stands.
  void Spoil(const std::exception& error) {
    const std::lock_guard lock(mutex_);
    const auto* failure = dynamic_cast<const Failure*>(&error);
    MarkFailed(failure != nullptr ? *failure : Failure(Code::kInternal, error.what()));
  }

  void End() {
    const std::lock_guard lock(mutex_);
    MarkEnded();
    changed_.notify_all();
  }

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
};

}  // namespace mtier::client

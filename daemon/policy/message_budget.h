// Bounds the bytes that large messages take in the daemon at once. A reply stays in memory until
// its client has read it, so no one client may take more than a part.
#pragma once

#include <map>

#include "common/sizes.h"
#include "daemon/call/monitor.h"

namespace mtier::daemon {

/// Thread-safe.
class MessageBudget {
 public:
  /// Up to this size a message is not counted: the limit on threads bounds those.
  static constexpr uint64_t kSmallBytes = 256 << 10;

  class Reservation {
   public:
    /// Waits for room. Throws Failure at the deadline, or once the call is cancelled.
    Reservation(MessageBudget& budget, const CallContext& call, uint64_t bytes, Deadline deadline)
        : budget_(budget), client_(call.client.id), bytes_(bytes > kSmallBytes ? bytes : 0) {
      if (bytes_ == 0) return;
      const MutexLock lock(budget.mutex_);
      const auto fits = [&]() REQUIRES(budget.mutex_) {
        const auto own = budget.taken_by_.find(client_);
        return budget.taken_ + bytes <= budget.in_all_ &&
               (own == budget.taken_by_.end() || own->second + bytes <= budget.for_client_);
      };
      if (!budget.mutex_.Await(call, deadline, fits)) {
        Fail(Code::kUnavailable, "no room for a message of {}: mtierd is busy with {}. Try again",
             FormatSize(bytes), FormatSize(budget.taken_));
      }
      budget.taken_ += bytes;
      budget.taken_by_[client_] += bytes;
    }
    Reservation(const Reservation&) = delete;
    Reservation& operator=(const Reservation&) = delete;
    ~Reservation() {
      if (bytes_ == 0) return;
      const MutexLock lock(budget_.mutex_);
      budget_.taken_ -= bytes_;
      if ((budget_.taken_by_[client_] -= bytes_) == 0) budget_.taken_by_.erase(client_);
      budget_.mutex_.Notify();
    }

   private:
    MessageBudget& budget_;
    const ClientId client_;
    const uint64_t bytes_;
  };

  MessageBudget(uint64_t in_all, uint64_t for_client) : in_all_(in_all), for_client_(for_client) {}

 private:
  const uint64_t in_all_;
  const uint64_t for_client_;
  Monitor mutex_;
  uint64_t taken_ GUARDED_BY(mutex_) = 0;
  std::map<ClientId, uint64_t> taken_by_ GUARDED_BY(mutex_);
};

}  // namespace mtier::daemon

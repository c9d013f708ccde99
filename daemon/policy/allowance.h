// Bounds the bytes that large messages take in the daemon at once. A reply stays in memory until
// its client has read it, so no one client may take more than a part.
#pragma once

#include <condition_variable>
#include <cstdint>
#include <functional>
#include <map>
#include <mutex>

#include "common/clock.h"
#include "daemon/ledger/ledger.h"

namespace mtier::daemon {

/// Thread-safe.
class Allowance {
 public:
  /// Up to this size a message is not counted: the limit on threads bounds those.
  static constexpr uint64_t kSmallBytes = 256 << 10;

  /// Holds bytes until it goes.
  class Portion {
   public:
    /// Waits for room. Throws Failure at the deadline, or once `cancelled`.
    Portion(Allowance& allowance, ClientId client, uint64_t bytes, Deadline deadline,
            const std::function<bool()>& cancelled);
    Portion(const Portion&) = delete;
    Portion& operator=(const Portion&) = delete;
    ~Portion();

   private:
    Allowance& allowance_;
    ClientId client_;
    uint64_t bytes_;
  };

  Allowance(uint64_t in_all, uint64_t for_client) : in_all_(in_all), for_client_(for_client) {}

 private:
  const uint64_t in_all_;
  const uint64_t for_client_;
  std::mutex mutex_;
  std::condition_variable freed_;
  uint64_t taken_ = 0;
  std::map<ClientId, uint64_t> taken_by_;
};

}  // namespace mtier::daemon

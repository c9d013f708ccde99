#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "client/segments/segment.h"
#include "common/text.h"

namespace mtier::client {

/// Where the arena gets segments: the daemon, or a model of it. Thread-safe. Every call may be
/// slow, and throws Failure.
class Supplier {
 public:
  struct Bank {
    uint32_t id = 0;
    int kind = 0;
    std::string name;
    bool addressable = true;
  };

  struct Order {
    uint64_t epoch = 0;
    uint32_t bank_id = 0;
    uint32_t overflow_limit = 0;
    uint64_t least_bytes = 0;
    uint64_t preferred_bytes = 0;
    int device = kHost;
    bool addressable = false;  // banks that are not are passed over
    bool for_share = false;
  };

  struct Delivery {
    uint32_t bank_id = 0;
    std::unique_ptr<Segment> segment;
  };

  virtual ~Supplier() = default;

  /// An order came to nothing because the epoch has ended. A new one may succeed.
  class Stale : public Failure {
   public:
    explicit Stale(const Failure& cause) : Failure(cause) {}
  };

  /// Whether the other calls can do without waiting for a new daemon. Quick.
  virtual bool Present() { return true; }
  /// Rises when the daemon has restarted or reloaded, and its banks may have changed.
  virtual uint64_t Epoch() = 0;
  /// The bank that `text` means ("" for the daemon's choice), then each that it overflows to.
  virtual std::vector<Bank> FindBank(std::string_view text, int device) = 0;
  /// Throws Stale for an order of an earlier epoch.
  virtual Delivery Deliver(const Order& order) = 0;
};

inline void CheckAddressable(const Supplier::Bank& bank) {
  if (bank.addressable) return;
  Fail(Code::kUnsupported,
       "bank {} is a disk or dpu bank, so its memory has no addresses. Choose a host or gpu bank",
       Quote(bank.name));
}

}  // namespace mtier::client

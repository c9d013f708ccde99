#pragma once

#include "client/arena/supplier.h"
#include "client/connection/connection.h"

namespace mtier::client {

/// Leases segments from the daemon, and maps them.
class DaemonSupplier final : public Supplier {
 public:
  explicit DaemonSupplier(Connection& connection) : connection_(connection) {}

  uint64_t Epoch() override { return connection_.Get().epoch; }
  std::vector<Bank> FindBank(std::string_view text, int device) override;
  Delivery Deliver(const Order& order) override;

  /// As FindBank, with all that the daemon says of each.
  v1::FindBankResponse Describe(std::string_view text, int device);

 private:
  Connection& connection_;
};

}  // namespace mtier::client

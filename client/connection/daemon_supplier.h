#pragma once

#include "client/arena/supplier.h"
#include "client/connection/agents.h"
#include "client/connection/connection.h"

namespace mtier::client {

/// Gets segments from the daemon, leased or a share's, and opens them.
class DaemonSupplier final : public Supplier {
 public:
  DaemonSupplier(Connection& connection, Agents& agents)
      : connection_(connection), agents_(agents) {}

  bool Present() override { return connection_.Peek().has_value(); }
  uint64_t Epoch() override { return connection_.Get().epoch; }
  std::vector<Bank> FindBank(std::string_view text, int device) override;
  Delivery Deliver(const Order& order) override;

  /// As FindBank, with all that the daemon says of each.
  v1::FindBankResponse Describe(std::string_view text, int device);

  struct Attachment {
    v1::AttachResponse response;
    Bank bank;
    std::unique_ptr<Segment> segment;
  };
  Attachment Attach(std::string_view name, int device);
  /// The share of that name, among the readable or the damaged, if there is one.
  v1::ListSharesResponse FindShare(const std::string& name);
  /// Throws unless the run of the daemon that granted a segment goes on, as Publish needs.
  void CheckPublishable(const Segment& segment, const std::string& name);
  /// Unmaps a segment that Deliver gave, and makes it a share. `request` lacks only the ids.
  /// Returns the new version.
  uint64_t Publish(std::unique_ptr<Segment> segment, v1::PublishRequest& request);
  void Unpublish(const std::string& name);

 private:
  Connection& connection_;
  Agents& agents_;
};

}  // namespace mtier::client

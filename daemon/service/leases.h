// Grants leases: finds a bank with room, has it make the segment, and says why if none can.
#pragma once

#include "daemon/policy/refusal.h"
#include "daemon/service/state.h"

namespace mtier::daemon {

/// Thread-safe. Refusals are thrown as Failure.
class LeaseService {
 public:
  explicit LeaseService(ServiceState& state) : state_(state) {}

  v1::LeaseResponse Lease(const CallContext& call, const v1::LeaseRequest& request);
  /// Ends a lease or a hold. Does not wait for an agent to hear of it.
  void Release(ClientId client, LeaseId lease);

 private:
  /// One bank's turn to serve a request.
  struct Attempt {
    const CallContext& call;
    const v1::LeaseRequest& request;
    const Catalog& catalog;
    Tenant tenant;
    BankId bank = 0;
    uint64_t least = 0;  // with the checksums, where a share in this bank has them
  };

  SegmentId Grant(const CallContext& call, const v1::LeaseRequest& request) REQUIRES(state_.mutex);
  std::optional<SegmentId> GrantFrom(const Attempt& attempt) REQUIRES(state_.mutex);
  /// The size to grant, or 0. Reclaims caches if it must.
  uint64_t FindRoom(const Attempt& attempt, uint64_t preferred) REQUIRES(state_.mutex);
  SegmentId Make(const Attempt& attempt, uint64_t size) REQUIRES(state_.mutex);
  Refusal::Shortage DescribeShortage(const Attempt& attempt) REQUIRES(state_.mutex);

  ServiceState& state_;
};

}  // namespace mtier::daemon

// Getting a segment's handle to a client, for a lease or for a hold on a share. All of it may be
// slow, and needs no lock.
#pragma once

#include <string>

#include "common/fd.h"
#include "daemon/banks/bank.h"
#include "daemon/ledger/ledger.h"
#include "daemon/service/catalog.h"
#include "mtier/v1/service.pb.h"

namespace mtier::daemon {

/// The fields that a LeaseRequest and an AttachRequest have in common. The request outlives it.
class Delivery {
 public:
  /// Throws Failure if a field is wrong.
  template <typename Request>
  explicit Delivery(const Request& request)
      : lease_(request.lease_id()),
        gpu_uuid_(request.gpu_uuid()),
        accepted_(request.accepted_handles()) {
    Validate();
  }

  /// Why `bank` could not serve this client however much room it had, or "".
  std::string Mismatch(const Bank& bank) const;

  /// Sends the descriptor, if the handle is one, and returns the rest.
  v1::LeaseResponse Send(const Catalog& catalog, const Ledger::Entry& entry, const Segment& segment,
                         const Fd& socket) const;

 private:
  void Validate() const;
  std::optional<v1::HandleType> AgreeOnHandle(const Bank& bank) const;

  LeaseId lease_;
  const std::string& gpu_uuid_;
  const google::protobuf::RepeatedField<int>& accepted_;
};

}  // namespace mtier::daemon

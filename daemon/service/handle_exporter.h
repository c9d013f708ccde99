// Gets a segment's handle to a client, for a lease or for a hold on a share. All of it may be slow,
// and needs no lock.
#pragma once

#include <string>

#include "daemon/service/catalog.h"
#include "daemon/service/client_channel.h"
#include "mtier/v1/service.pb.h"

namespace mtier::daemon {

/// A segment, and where it counts.
struct BankSegment {
  BankId bank = 0;
  uint64_t size = 0;
  std::shared_ptr<Segment> segment;
};

class HandleExporter {
 public:
  /// For a LeaseRequest or an AttachRequest, which outlives it. Throws Failure if a field is wrong.
  template <typename Request>
  explicit HandleExporter(const Request& request)
      : lease_(request.lease_id()),
        gpu_uuid_(request.gpu_uuid()),
        accepted_(request.accepted_handles()) {
    Validate();
  }

  /// Why `bank` could not serve this client however much room it had, or "".
  std::string Mismatch(const Bank& bank) const;

  /// Sends the descriptor, if the handle is one, and returns the rest.
  v1::LeaseResponse Export(const Catalog& catalog, const BankSegment& held,
                           ClientChannel& channel) const;

 private:
  void Validate() const;
  std::optional<v1::HandleType> AgreeOnHandle(const Bank& bank) const;

  LeaseId lease_;
  const std::string& gpu_uuid_;
  const google::protobuf::RepeatedField<int>& accepted_;
};

}  // namespace mtier::daemon

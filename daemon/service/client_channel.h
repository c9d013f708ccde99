#pragma once

#include "common/fd.h"
#include "daemon/ledger/ledger.h"
#include "mtier/v1/side.pb.h"

namespace mtier::daemon {

/// How the service reaches a client outside a call's reply: over the side socket, through the
/// agent, or in the simulation. Thread-safe. Neither method waits for the client.
class ClientChannel {
 public:
  virtual ~ClientChannel() = default;

  /// Called under the service's lock, and not again until the client has reported on this notice.
  /// False if there was no room for it.
  virtual bool SendNotice(const v1::Notice& notice) = 0;

  /// Comes before the reply that grants the lease. Throws Failure.
  virtual void SendDescriptor(LeaseId lease, Fd descriptor) = 0;
};

}  // namespace mtier::daemon

// Stands in front of the broker, for what involves agents. A share in a dpu bank lives at its
// agent, where other nodes see it, so the broker never hears of it. With no dpu bank, every call
// goes straight through. The shares are in router_shares.cc.
#pragma once

#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "daemon/service/broker.h"
#include "daemon/service/far_shares.h"
#include "daemon/service/turns.h"

namespace mtier::daemon {

/// Thread-safe. Calls are as the broker's of the same name.
class Router {
 public:
  Router(const Catalog& catalog, Broker& broker);
  /// From here on nothing is released at any agent. The clients outlive this daemon, and so must
  /// the leases that go with the broker.
  ~Router();

  Broker& broker() const { return broker_; }

  /// Brings the figures of every dpu bank up to date, within a short bound.
  void Refresh() const { far_.Refresh(); }
  v1::FindBankResponse FindBank(const std::string& token, const v1::FindBankRequest& request) const;

  /// Does not wait for any agent.
  void Disconnect(ClientId client);
  v1::LeaseResponse Lease(ClientId client, const v1::LeaseRequest& request,
                          const Broker::Cancelled& cancelled);
  /// Waits a moment for agents to hear of it, so that another node can at once have the space.
  void Release(ClientId client, const v1::ReleaseRequest& request);

  v1::Share Publish(ClientId client, const v1::PublishRequest& request,
                    const Broker::Cancelled& cancelled);
  /// `make_room` may be called more than once. The last size is the one that holds.
  Broker::Attachment Attach(ClientId client, const v1::AttachRequest& request,
                            const Broker::Cancelled& cancelled,
                            const std::function<void(size_t)>& make_room);
  void Unpublish(ClientId client, const std::string& name, const Broker::Cancelled& cancelled);
  v1::ListSharesResponse ListShares(ClientId client, const v1::ListSharesRequest& request,
                                    const Broker::Cancelled& cancelled) const;

 private:
  struct Hold {
    ShareKey key;
    BankId bank = 0;
    std::shared_ptr<FarSegment> segment;
  };
  /// What a client has at agents, beyond the leases that the broker counts.
  struct Guest {
    std::map<LeaseId, Hold> holds;
    /// Its latest shares, and the leases that they were, for a retry whose reply was lost.
    std::deque<std::pair<LeaseId, v1::Share>> published;
  };

  /// A call's sole right to one of a client's lease ids. A client that dies during the call may
  /// have been given more after its Disconnect, so this then disconnects it again.
  class Call {
   public:
    Call(Router& router, ClientId client, LeaseId lease, const Wait& wait);
    Call(const Call&) = delete;
    Call& operator=(const Call&) = delete;
    ~Call();

   private:
    Router& router_;
    ClientId client_;
    Turns<std::pair<ClientId, LeaseId>>::Turn turn_;
  };

  void Dismiss(ClientId client);
  std::optional<Hold> FindHold(ClientId client, LeaseId lease) const;

  v1::Share PublishFar(ClientId client, const v1::PublishRequest& request,
                       const Broker::Leased& leased, const Wait& wait);
  /// Removes this node's own version, which would hide the one just published at an agent.
  void RemoveLocal(ClientId client, const std::string& name);
  Hold NewHold(ClientId client, const v1::AttachRequest& request, const ShareKey& key,
               const Wait& wait);
  Broker::Attachment AttachFar(ClientId client, const v1::AttachRequest& request, const Hold& hold,
                               const Wait& wait, const std::function<void(size_t)>& make_room);

  const Catalog& catalog_;
  Broker& broker_;
  const FarShares far_;
  Turns<std::pair<ClientId, LeaseId>> lease_turns_;
  Turns<ShareKey> name_turns_;
  mutable std::mutex mutex_;
  std::map<ClientId, Guest> guests_;
};

}  // namespace mtier::daemon

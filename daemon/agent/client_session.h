// What one holder has at the agent. To the service it is an ordinary client, so quotas, trimming,
// shares and listings need to know nothing of the network.
#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <set>
#include <vector>

#include "daemon/agent/agent_channel.h"
#include "daemon/agent/region.h"
#include "daemon/service/service.h"

namespace mtier::daemon::agent {

/// Thread-safe. Refusals are thrown as Failure. Every call may be repeated.
class ClientSession {
  struct Held;

 public:
  /// Keeps a segment open for one read or write.
  class Use {
   public:
    /// `session` is null for a holder that has nothing. `socket` is the data connection's, and
    /// is shut down if it holds up the segment's end.
    Use(std::shared_ptr<ClientSession> session, LeaseId lease, int socket);
    Use(const Use&) = delete;
    Use& operator=(const Use&) = delete;
    ~Use();

    const Region& region() const { return *region_; }

   private:
    std::shared_ptr<ClientSession> session_;
    std::shared_ptr<Held> held_;
    const Region* region_ = nullptr;
    int socket_;
  };

  ClientSession(Service& service, Identity identity);

  std::string label() const { return Label(identity_); }
  AgentChannel& channel() { return *channel_; }
  /// Holds too.
  std::vector<LeaseId> Leases() const;

  v1::LeaseResponse Lease(v1::LeaseRequest request);
  v1::AttachResponse Attach(v1::AttachRequest request,
                            const std::function<void(size_t)>& make_room);
  v1::Share Publish(const v1::PublishRequest& request);
  void Release(LeaseId lease);
  void Report(const v1::Report& report);
  /// Once, before it goes. Calls in progress and later ones fail.
  void End();

 private:
  using LeaseLock = KeyedMutex<LeaseId>::Lock;

  struct Held {
    v1::LeaseResponse grant;
    bool is_share = false;
    std::unique_ptr<const Region> region;  // null while it is being published or released
    std::set<int> users;                   // their sockets
  };

  CallContext NewCall() const;
  std::shared_ptr<Held> Find(LeaseId lease) const;
  /// Takes in what the service has just granted, or gives it back.
  void Keep(LeaseId lease, const v1::LeaseResponse& grant, bool is_share);
  void Open(LeaseId lease, const std::shared_ptr<Held>& held, Fd descriptor);
  /// Returns once reads and writes have ended, and the segment is unmapped or closed.
  void Close(Held& held, Deadline shut_down_at);
  void Forget(LeaseId lease);

  Service& service_;
  const std::shared_ptr<AgentChannel> channel_ = std::make_shared<AgentChannel>();
  Identity identity_;
  std::atomic<bool> ended_ = false;  // set under the lock
  /// Calls about other ids go on meanwhile: a lease may wait for this very holder to release one.
  KeyedMutex<LeaseId> lease_locks_;
  /// Also guards the region and the users of each Held.
  mutable Monitor mutex_;
  std::map<LeaseId, std::shared_ptr<Held>> held_ GUARDED_BY(mutex_);
};

}  // namespace mtier::daemon::agent

// What one holder has at the agent. To the broker it is an ordinary client, so quotas, trimming,
// shares and listings need to know nothing of the network.
#pragma once

#include <atomic>
#include <condition_variable>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <vector>

#include "daemon/agent/mailbox.h"
#include "daemon/agent/region.h"
#include "daemon/service/broker.h"

namespace mtier::daemon::agent {

/// Thread-safe. Refusals are thrown as Failure. Every call may be repeated.
class Tenancy {
  struct Held;

 public:
  /// Keeps a segment open for one read or write.
  class Use {
   public:
    /// `tenancy` is null for a holder that has nothing. `socket` is the lane's, and is cut if it
    /// holds up the segment's end.
    Use(std::shared_ptr<Tenancy> tenancy, LeaseId lease, int socket);
    Use(const Use&) = delete;
    Use& operator=(const Use&) = delete;
    ~Use();

    const Region& region() const { return *region_; }

   private:
    std::shared_ptr<Tenancy> tenancy_;
    std::shared_ptr<Held> held_;
    const Region* region_ = nullptr;
    int socket_;
  };

  /// `noticed` is the mailbox's.
  Tenancy(Broker& broker, const Identity& identity, std::function<void()> noticed);

  const std::string& label() const { return label_; }
  Mailbox& mailbox() { return mailbox_; }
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
  using Lock = std::unique_lock<std::mutex>;

  struct Held {
    v1::LeaseResponse grant;
    bool is_share = false;
    std::unique_ptr<const Region> region;  // null while it is being published or released
    std::set<int> users;                   // their sockets
  };

  /// One call's sole right to change what a lease id means. Calls about others go on meanwhile: a
  /// lease may be waiting for this very holder to release something.
  class Turn {
   public:
    Turn(Tenancy& tenancy, LeaseId lease);
    Turn(const Turn&) = delete;
    Turn& operator=(const Turn&) = delete;
    ~Turn();

   private:
    Tenancy& tenancy_;
    LeaseId lease_;
  };

  std::shared_ptr<Held> Find(LeaseId lease) const;
  /// Takes in what the broker has just granted, or gives it back.
  void Keep(LeaseId lease, const v1::LeaseResponse& grant, bool is_share);
  void Open(LeaseId lease, const std::shared_ptr<Held>& held, Fd descriptor);
  /// Returns once reads and writes have ended, and the segment is unmapped or closed.
  void Close(Held& held, Deadline cut_lanes_at);
  void Forget(LeaseId lease);

  Broker& broker_;
  const std::string label_;
  Mailbox mailbox_;
  const ClientId client_;
  std::atomic<bool> ended_ = false;  // set under the lock
  const Broker::Cancelled cancelled_ = [this] { return ended_.load(); };
  mutable std::mutex mutex_;
  std::condition_variable changed_;
  std::map<LeaseId, std::shared_ptr<Held>> held_;
  std::set<LeaseId> turns_;
};

}  // namespace mtier::daemon::agent

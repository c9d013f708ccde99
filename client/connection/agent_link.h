// This client's link to one agent, which needs no daemon: a control connection that keeps its
// leases there alive, and data connections. A background task keeps the control connection up,
// sends releases on it, and answers the agent's notices.
//
// All connections belong to an epoch. When one breaks, the epoch ends and takes the others with it.
// The agent welcomes the next only once nothing of the last can still write.
#pragma once

#include "client/arena/arena.h"
#include "client/base/background.h"
#include "client/connection/path_chooser.h"

namespace mtier::client {

/// Thread-safe. Destroying it ends all that the client holds at the agent.
class AgentLink {
 public:
  /// Any of the holder's tickets will do.
  AgentLink(const v1::Ticket& ticket, Arena& arena);
  ~AgentLink();

  /// Ends the task, after which the arena is not used.
  void Stop();

  const std::string& address() const { return ticket_.address(); }

  struct Terms {
    uint64_t chunk_bytes = 0;
    unsigned queue_depth = 0;
  };
  /// Takes charge of the lease, once the agent has been reached by its transport. Throws Failure.
  Terms Adopt(const v1::Ticket& ticket, const std::string& bank);
  /// Without waiting. With `for_share` the lease is to become a share, and is not released.
  void Drop(uint64_t lease, bool for_share);
  /// The agent has said that it does not know the lease.
  void NoteLost(uint64_t lease);
  /// Why the lease is gone; empty if it is not known to be.
  std::string Loss(uint64_t lease) const;
  /// Whether this ticket from this bank shows that the link will be given no more leases, and no
  /// share depends on it.
  bool IsReplacedBy(const v1::Ticket& ticket, const std::string& bank) const;
  /// Adds the way that it takes for each bank that left the choice to it.
  void ReportPaths(v1::Report& report) const;

  /// Runs `exchange` on a data connection for the ticket's transport. If that breaks, runs it again
  /// on a new one, waiting as long as a cut may last. Throws Failure: kDataLoss, which is worth
  /// another try, if the agent answers and yet the exchange does not get through.
  void Use(const v1::Ticket& ticket, const std::function<void(wire::Wire&)>& exchange);

 private:
  using Lock = std::unique_lock<std::mutex>;

  struct Held {
    std::string bank;
    std::string boot_id;
    std::string loss;
  };

  class DataConnection;

  // The task, which is the only user of the control connection.
  void Serve();
  void ConnectControl();
  void BeginAnswer(const v1::Notice& notice);
  void SendReleases();

  // These are entered with the lock held.
  void AwaitControl(Lock& lock);
  void EndEpoch(uint64_t epoch, const std::string& cause);
  void MarkLost(Held& held);

  const v1::Ticket ticket_;
  Arena& arena_;
  const wire::Address where_;

  mutable std::mutex mutex_;
  std::condition_variable changed_;
  std::chrono::milliseconds grace_;
  std::optional<v1::AgentWelcome> welcome_;  // the latest
  uint64_t epoch_ = 1;
  bool connected_ = false;  // the control connection has been welcomed
  Deadline give_up_;        // while it is not connected
  std::string last_error_ = "it has not answered";
  PathChooser paths_{ticket_.address()};
  bool published_ = false;
  bool stopping_ = false;
  std::map<uint64_t, Held> held_;
  std::set<std::string> banks_;  // all that it has had a lease from
  std::set<std::string> banks_on_auto_;
  std::set<uint64_t> unreleased_;
  std::deque<uint64_t> released_;  // the latest in this epoch, which may not have arrived
  std::vector<std::unique_ptr<AgentSocket>> idle_;
  std::set<const AgentSocket*> busy_;
  std::optional<AgentSocket> control_;  // the task changes it only under the lock

  // Only the task uses these.
  std::optional<v1::AgentRequest> answer_;  // to a notice of this epoch, and not sent yet
  std::function<bool()> trim_is_over_;
  uint64_t control_epoch_ = 0;
  Deadline reconnect_at_;
  Clock::duration pause_{};
  BackgroundTask task_{[this] { Serve(); }};
};

}  // namespace mtier::client

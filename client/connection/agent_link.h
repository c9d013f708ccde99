// This client's tie to one agent, which needs no daemon: an anchor connection that keeps its leases
// there alive, and lanes that move the data. One thread keeps the anchor up, and another
// answers the agent's notices, which may be slow.
//
// All connections belong to an epoch. When one breaks, the epoch ends and takes the others with it.
// The agent welcomes the next only once nothing of the last can still write.
#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <map>
#include <mutex>
#include <optional>
#include <set>
#include <thread>
#include <vector>

#include "client/connection/agent_socket.h"

namespace mtier::client {

/// Thread-safe. Destroying it ends all that the client holds at the agent.
class AgentLink {
 public:
  /// Called with none of the link's locks held, and on any thread.
  struct Handlers {
    /// Gives up the cached segments of these banks, if asked, and returns their active bytes.
    std::function<uint64_t(const std::set<std::string>& banks, bool trim)> notice;
    /// Some segment is gone.
    std::function<void()> lost;
  };

  /// Any of the holder's tickets will do.
  AgentLink(const v1::Ticket& ticket, Handlers handlers);
  ~AgentLink();

  const std::string& address() const { return ticket_.address(); }

  struct Terms {
    uint64_t chunk_bytes = 0;
    unsigned queue_depth = 0;
  };
  /// Takes charge of a lease, once the agent has been reached. Throws Failure.
  Terms Adopt(uint64_t lease, const std::string& bank);
  /// Without waiting. With `handed_over` the lease is to become a share, and is not released.
  void Drop(uint64_t lease, bool handed_over);
  /// The agent has said that it does not know the lease.
  void NoteLost(uint64_t lease);
  /// Why the lease is gone; empty if it is not known to be.
  std::string Loss(uint64_t lease) const;
  /// Whether this ticket from this bank shows that the link will be given no more leases, and no
  /// share depends on it.
  bool IsReplacedBy(const v1::Ticket& ticket, const std::string& bank) const;

  /// Runs `exchange` on a lane for the ticket's transport. If that breaks, runs it again on a new
  /// one, waiting as long as a cut may last. Throws Failure: kDataLoss, which is worth another try,
  /// if the agent answers and yet the exchange does not get through.
  void Use(const v1::Ticket& ticket, const std::function<void(wire::Wire&)>& exchange);

 private:
  using Lock = std::unique_lock<std::mutex>;

  struct Held {
    std::string bank;
    std::string boot_id;
    std::string loss;
  };

  class Lane;

  // In agent_anchor.cc.
  void Keep();
  void Dial(AgentSocket& anchor, uint64_t epoch);
  void Listen(AgentSocket& anchor, uint64_t epoch);
  void Speak(AgentSocket& anchor);
  void Answer();
  void Stop();
  void Wake() const;

  // These are entered with the lock held.
  void AwaitAnchor(Lock& lock);
  void EndEpoch(uint64_t epoch, const std::string& cause);
  void MarkLost(Held& held);

  const v1::Ticket ticket_;
  const Handlers handlers_;
  const wire::Address where_;
  const PrivateFd wake_;

  mutable std::mutex mutex_;
  std::condition_variable changed_;
  std::condition_variable noticed_;
  std::chrono::milliseconds grace_;
  std::optional<v1::AgentWelcome> welcome_;  // the latest
  uint64_t epoch_ = 1;
  bool anchored_ = false;
  Deadline give_up_;  // while it is not anchored
  std::string trouble_ = "it has not answered";
  bool ucx_has_worked_ = false;
  bool ucx_given_up_ = false;
  bool published_ = false;
  bool stopping_ = false;
  std::map<uint64_t, Held> held_;
  std::set<std::string> banks_;  // all that it has had a lease from
  std::set<uint64_t> unreleased_;
  std::deque<uint64_t> released_;     // the latest on this anchor, which may not have arrived
  std::optional<v1::Notice> notice_;  // both of this epoch
  std::optional<v1::Report> report_;
  std::vector<std::unique_ptr<AgentSocket>> idle_;
  std::set<const AgentSocket*> busy_;
  const AgentSocket* dialling_ = nullptr;
  std::thread keeper_;
  std::thread answerer_;
};

}  // namespace mtier::client

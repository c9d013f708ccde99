// Keeps a link to the daemon through its restarts. A background task sends releases, answers the
// daemon's notices and finds a new run of it, so that an idle program still gives up its cache, and
// is still counted.
#pragma once

#include "client/arena/arena.h"
#include "client/base/background.h"
#include "client/connection/agents.h"
#include "client/connection/daemon_link.h"
#include "client/connection/holdings.h"

namespace mtier::client {

/// Thread-safe.
class Connection {
 public:
  struct Current {
    std::shared_ptr<DaemonLink> link;
    uint64_t epoch = 0;  // rises with each link and each reload
  };

  /// It uses `arena` and `agents` from the first Open until Stop.
  Connection(Settings settings, Arena& arena, Agents& agents)
      : settings_(std::move(settings)), arena_(arena), agents_(agents) {}

  Holdings& holdings() { return holdings_; }

  /// The link, if it is open.
  std::optional<Current> Peek();
  /// An open link. Tries once to make one, and throws Failure.
  Current Open();
  /// The same, but waits for a daemon that may be restarting, up to the time-out since it went.
  Current Get();

  /// Runs `attempt(link)`, and again with a new link if the daemon goes meanwhile.
  auto RetryAcrossRestarts(const auto& attempt) {
    for (const Deadline give_up = Clock::now() + settings_.timeout;;) {
      const std::shared_ptr<DaemonLink> link = Get().link;
      try {
        return attempt(link);
      } catch (const HungUp&) {
        if (Clock::now() >= give_up || !link->AwaitClose()) throw;
      }
    }
  }

  /// For a call that is safe to repeat.
  template <typename Response>
  Response Call(std::string_view method, const google::protobuf::MessageLite& request) {
    return RetryAcrossRestarts(
        [&](const auto& link) { return link->template Call<Response>(method, request); });
  }

  /// Has the task look whether there is something to declare.
  void Wake() { task_.Schedule(); }
  /// Waits, up to the time-out, until the daemon has heard of every release so far.
  void SendReleases();
  /// A transfer has started, which the daemon will hear of within a second.
  void NoteTraffic();
  /// Reports what has moved, if anything has and the link is open. Never waits.
  void ReportTraffic();

  /// Never waits for the daemon afterwards. Leases last until it is destroyed.
  void Stop();

 private:
  uint64_t NextEpoch() const { return first_epoch_ + 1 + (link_ ? link_->reloads() : 0); }
  std::shared_ptr<DaemonLink> Connect();
  void Serve();
  void Answer(const std::shared_ptr<DaemonLink>& link);
  void Report(DaemonLink& link, uint64_t sequence);

  Settings settings_;  // its sockets are guarded by `connecting_`
  Arena& arena_;
  Agents& agents_;
  Holdings holdings_;
  std::atomic<bool> unreported_traffic_ = false;

  std::timed_mutex connecting_;  // taken before `mutex_`
  std::mutex mutex_;
  std::shared_ptr<DaemonLink> link_;
  std::shared_ptr<DaemonLink> next_link_;  // the one being made
  uint64_t first_epoch_ = 0;               // of `link_`
  std::optional<Deadline> lost_at_;
  bool closing_ = false;

  // Only the task uses these.
  std::shared_ptr<DaemonLink> served_;
  uint64_t unanswered_ = 0;  // the sequence of a notice; no other comes until it is answered
  std::function<bool()> trim_is_over_;
  Clock::duration pause_{};
  BackgroundTask task_{[this] { Serve(); }};
};

Supplier::Bank BankOf(uint32_t id, v1::BankKind kind, const std::string& name);
std::vector<Supplier::Bank> BanksOf(const google::protobuf::RepeatedPtrField<v1::Bank>& described);

}  // namespace mtier::client

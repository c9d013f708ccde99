// Keeps a link to the daemon through its restarts. A thread of its own answers the daemon's
// notices and finds a new run of it, so that an idle program still gives up its cache, and is still
// counted.
#pragma once

#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <thread>
#include <vector>

#include "client/connection/holdings.h"
#include "client/connection/link.h"

namespace mtier::client {

/// Thread-safe.
class Connection {
 public:
  /// Called on any thread. None may use the connection, except to release leases.
  struct Handlers {
    /// Does what the notice asks.
    std::function<void(const v1::Notice&)> notice;
    /// What is active, and what has moved since this was last called.
    std::function<v1::Report()> report;
    /// Whether anything has.
    std::function<bool()> moved;
    std::function<void()> closed;
    /// With the banks and the first epoch of a new run, before anyone else is given its link.
    std::function<void(const v1::ListBanksResponse&, uint64_t epoch)> restarted;
  };

  struct Current {
    std::shared_ptr<Link> link;
    uint64_t epoch = 0;  // rises with each link and each reload
  };

  Connection(Settings settings, Handlers handlers)
      : settings_(std::move(settings)), handlers_(std::move(handlers)) {}
  ~Connection() { Silence(); }

  const std::shared_ptr<Holdings>& holdings() const { return holdings_; }

  /// The link, if it is open.
  std::optional<Current> Peek();
  /// An open link. Tries once to make one, and throws Failure.
  Current Open();
  /// The same, but waits for a daemon that may be restarting, up to the time-out since it went.
  Current Get();

  /// Runs `attempt(link)`, and again with a new link if the daemon goes meanwhile.
  auto Persist(const auto& attempt) {
    for (const Deadline give_up = Clock::now() + settings_.timeout;;) {
      const std::shared_ptr<Link> link = Get().link;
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
    return Persist(
        [&](const auto& link) { return link->template Call<Response>(method, request); });
  }

  /// Has the thread look whether there is something to declare.
  void Wake() const;
  /// Reports what has moved, if anything has and the link is open. Never waits.
  void ReportTraffic();

  /// Calls no handler, and never waits for the daemon, afterwards. Leases last until it is
  /// destroyed.
  void Silence();

 private:
  uint64_t NextEpoch() const { return first_epoch_ + 1 + (link_ ? link_->reloads() : 0); }
  std::shared_ptr<Link> Connect();
  void Listen();
  void Answer(const std::shared_ptr<Link>& link);

  Settings settings_;  // its sockets are guarded by `connecting_`
  const Handlers handlers_;
  const std::shared_ptr<Holdings> holdings_ = std::make_shared<Holdings>();

  std::timed_mutex connecting_;  // taken before `mutex_`
  std::mutex mutex_;
  std::shared_ptr<Link> link_;
  std::shared_ptr<Link> unready_;  // the one being made
  uint64_t first_epoch_ = 0;       // of `link_`
  std::optional<Deadline> lost_at_;
  bool closing_ = false;
  PrivateFd wake_;
  std::thread thread_;
};

}  // namespace mtier::client

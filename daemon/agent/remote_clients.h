// The holders that the agent knows: their connections, their epochs, and when those with no anchor
// end. A holder outlives its tenancy, and may get another, for as long as it has a connection.
#pragma once

#include <atomic>
#include <condition_variable>
#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <thread>

#include "daemon/agent/rate_limited_log.h"
#include "daemon/agent/settings.h"
#include "daemon/agent/sockets.h"
#include "daemon/agent/tenancy.h"

namespace mtier::daemon::agent {

/// Thread-safe. Refusals are thrown as Failure.
class RemoteClientTable {
  struct Holder;

 public:
  static constexpr size_t kMaxHolders = 4096;
  static constexpr size_t kMaxAnchors = 4;

  /// An anchor or a lane, for as long as it is served.
  class Connection {
   public:
    /// Returns once the connections that this one supersedes have been let go: those of a lower
    /// epoch and, if the holder is at its limit, the one likeliest to be dead.
    Connection(RemoteClientTable& holders, const v1::AgentHello& hello, int socket);
    Connection(const Connection&) = delete;
    Connection& operator=(const Connection&) = delete;
    ~Connection();

    int socket() const { return socket_; }
    const std::string& holder_id() const { return holder_id_; }
    /// Null while the holder has none.
    std::shared_ptr<Tenancy> tenancy() const;
    /// For an anchor: an eventfd that counts up when there is a notice, or another tenancy.
    int bell() const { return bell_.get(); }
    /// How often a lane of this holder has fallen silent with a staging buffer.
    std::atomic<uint64_t>& stalls() const;
    void HeardFrom() { heard_ = Clock::now(); }

   private:
    friend class RemoteClientTable;

    void Supersede();
    void Leave();

    RemoteClientTable& holders_;
    const std::string holder_id_;
    const int socket_;
    const v1::Role role_;
    const uint64_t epoch_;
    Fd bell_;
    std::atomic<Deadline> heard_ = Clock::now();
    Holder* holder_ = nullptr;
    bool cut_ = false;
  };

  /// A lease or an attach in progress. It makes the holder if need be, and keeps it from expiring.
  class ActiveCall {
   public:
    ActiveCall(RemoteClientTable& holders, const std::string& id, const Identity& identity);
    ActiveCall(const ActiveCall&) = delete;
    ActiveCall& operator=(const ActiveCall&) = delete;
    ~ActiveCall();

    Tenancy& tenancy() const { return *tenancy_; }

   private:
    RemoteClientTable& holders_;
    Holder* holder_ = nullptr;
    std::shared_ptr<Tenancy> tenancy_;
    bool first_ = false;
  };

  RemoteClientTable(Service& service, const Settings& settings);
  /// Comes after Stop, and after every Connection and ActiveCall has gone.
  ~RemoteClientTable();

  /// Null if the holder has none.
  std::shared_ptr<Tenancy> Find(const std::string& id) const;
  void Release(const std::string& id, const v1::ReleaseRequest& request) const;
  /// Ends all that the holder has. Its connections stay.
  void Dismiss(const std::string& id);
  /// Ends every tenancy, and makes no more.
  void Stop();

 private:
  using Lock = std::unique_lock<std::mutex>;

  struct Holder {
    bool Anchored() const;
    void RingAnchors() const;

    uint64_t epoch = 0;
    std::list<Connection*> links;
    std::shared_ptr<Tenancy> tenancy;
    size_t visits = 0;
    Deadline expiry;  // meaningful while it has no anchor and no visit
    std::atomic<uint64_t> stalls = 0;
  };

  // These three are entered with the lock held.
  Holder& FindOrMake(const std::string& id);
  void StartGrace(Holder& holder);
  void Schedule(const Holder& holder);

  void Expire();

  Service& service_;
  const Settings& settings_;
  RateLimitedLog log_;
  mutable std::mutex mutex_;
  std::condition_variable link_left_;
  std::condition_variable expiry_changed_;
  std::map<std::string, Holder> holders_;
  Deadline next_expiry_ = Deadline::max();  // when the expirer wakes by itself
  bool stopping_ = false;
  std::thread expirer_;
};

}  // namespace mtier::daemon::agent

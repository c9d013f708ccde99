// The clients that the agent knows, which agent.proto calls holders: their connections, their
// epochs, and when those with no control connection expire. A client outlives its session, and may
// get another, for as long as it has a connection.
#pragma once

#include <atomic>
#include <condition_variable>
#include <list>
#include <map>
#include <thread>

#include "common/mutex.h"
#include "daemon/agent/client_session.h"
#include "daemon/agent/rate_limited_log.h"
#include "daemon/agent/settings.h"
#include "daemon/agent/sockets.h"

namespace mtier::daemon::agent {

/// Thread-safe. Refusals are thrown as Failure.
class RemoteClientTable {
 public:
  /// A control or data connection, for as long as it is served.
  class Connection {
   public:
    /// Returns once the connections that this one supersedes have ended: those of a lower epoch
    /// and, if the client is at its limit, the one likeliest to be dead. `hello` outlives this.
    Connection(RemoteClientTable& table, const v1::AgentHello& hello, int socket);
    Connection(const Connection&) = delete;
    Connection& operator=(const Connection&) = delete;
    ~Connection();

    int socket() const { return socket_; }
    const std::string& client_id() const { return hello_.holder_id(); }
    std::shared_ptr<ClientSession> session() const { return table_.Find(client_id()); }
    /// For a control connection: an eventfd that counts up at a notice, or a change of session.
    int wakeup_fd() const { return wakeup_.get(); }
    /// How often a data connection of this client has timed out while it held a staging buffer.
    std::atomic<uint64_t>& stalls() const { return *stalls_; }
    void MarkActive() { last_active_ = Clock::now(); }

   private:
    friend class RemoteClientTable;

    bool is_control() const { return hello_.role() == v1::ROLE_CONTROL; }

    RemoteClientTable& table_;
    const v1::AgentHello& hello_;
    const int socket_;
    const Fd wakeup_;
    std::atomic<uint64_t>* stalls_ = nullptr;
    std::atomic<Deadline> last_active_ = Clock::now();
    bool superseded_ = false;  // under the table's lock
  };

  /// A lease or an attach in progress. It adds the client if need be, and keeps it from expiring.
  class ActiveCall {
   public:
    ActiveCall(RemoteClientTable& table, std::string id, const Identity& identity);
    ActiveCall(const ActiveCall&) = delete;
    ActiveCall& operator=(const ActiveCall&) = delete;
    ~ActiveCall();

    ClientSession& session() const { return *session_; }

   private:
    RemoteClientTable& table_;
    const std::string id_;
    std::shared_ptr<ClientSession> session_;
    bool first_lease_ = false;
  };

  RemoteClientTable(Service& service, const Settings& settings);
  /// Comes after every Connection and ActiveCall has gone.
  ~RemoteClientTable();

  /// Null if the client has no session.
  std::shared_ptr<ClientSession> Find(const std::string& id) const;
  void Release(const std::string& id, const v1::ReleaseRequest& request) const;
  /// Ends all that the client has. Its connections stay.
  void EndSession(const std::string& id);
  /// Ends every session, and starts no more.
  void Stop();

 private:
  struct Client {
    bool CanExpire() const;
    void SetSession(std::shared_ptr<ClientSession> next);

    uint64_t epoch = 0;
    std::list<Connection*> connections;
    std::shared_ptr<ClientSession> session;
    size_t active_calls = 0;
    Deadline expiry;  // meaningful while it CanExpire
    std::atomic<uint64_t> stalls = 0;
  };

  Client& FindOrAdd(const std::string& id) REQUIRES(mutex_);
  void Supersede(const Client& client, const Connection& added) const REQUIRES(mutex_);
  void Remove(Connection& connection) REQUIRES(mutex_);
  void StartGrace(Client& client) REQUIRES(mutex_);
  void ScheduleExpiry(const Client& client) REQUIRES(mutex_);
  void RunExpirer();

  Service& service_;
  const Settings& settings_;
  RateLimitedLog log_;
  mutable Mutex mutex_;
  std::condition_variable_any connection_removed_;
  std::condition_variable_any expiry_changed_;
  std::map<std::string, Client> clients_ GUARDED_BY(mutex_);
  Deadline next_expiry_ GUARDED_BY(mutex_) = Deadline::max();  // when the expirer wakes by itself
  bool stopping_ GUARDED_BY(mutex_) = false;
  std::thread expirer_;
};

}  // namespace mtier::daemon::agent

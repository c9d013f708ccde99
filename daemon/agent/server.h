// The agent: serves this daemon's host and disk banks to other machines, as agent.proto describes.
// Connections are accepted on the event loop, and each that proves a key gets a thread.
#pragma once

#include <condition_variable>
#include <list>
#include <mutex>
#include <string>
#include <thread>

#include "daemon/agent/handshake_queue.h"
#include "daemon/agent/port.h"
#include "daemon/agent/roles.h"
#include "daemon/loop/listeners.h"

namespace mtier::daemon::agent {

/// Made and destroyed on the loop's thread. Its arguments outlive it.
class Server {
 public:
  static constexpr size_t kMaxConnections = 16384;

  /// Throws Failure if it cannot listen.
  Server(EventLoop& loop, const Settings& settings, Service& service, std::string boot_id);
  /// Closes every connection, and ends every holder's leases.
  ~Server();

 private:
  struct Connection {
    IncomingConnection caller;
    std::thread thread;
  };
  using ConnectionRef = std::list<Connection>::iterator;

  void Admit(IncomingConnection& caller);
  void Run(ConnectionRef connection);
  /// `wire` becomes the one that the caller listens on.
  [[noreturn]] void Serve(int socket, const v1::AgentHello& hello,
                          std::unique_ptr<wire::Wire>& wire);
  v1::AgentReply Welcome() const;

  const std::string boot_id_;
  const bool has_ucx_;
  const bool has_rdma_;
  Context context_;
  std::mutex mutex_;
  std::condition_variable emptied_;
  std::list<Connection> connections_;
  /// Each thread that finishes joins the one before it.
  std::thread last_finished_;
  HandshakeQueue handshakes_;
  std::list<Acceptor> acceptors_;
};

}  // namespace mtier::daemon::agent

// The agent: serves this daemon's host and disk banks to other machines, as agent.proto describes.
// Connections are accepted on the event loop, and each that proves a key gets a thread.
#pragma once

#include <condition_variable>
#include <list>
#include <string>
#include <thread>

#include "common/mutex.h"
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
  Server(EventLoop& loop, const Settings& settings, Service& service, const std::string& boot_id);
  /// Closes every connection, and ends every client's leases.
  ~Server();

 private:
  struct Connection {
    IncomingConnection incoming;
    std::thread thread;
  };
  using ConnectionRef = std::list<Connection>::iterator;

  void Admit(IncomingConnection& incoming);
  void Run(ConnectionRef connection);
  /// Returns the thread that finished before this one, if any.
  std::thread Remove(ConnectionRef connection);
  /// `wire` becomes the one that the peer listens on.
  [[noreturn]] void Serve(int socket, const v1::AgentHello& hello,
                          std::unique_ptr<wire::Wire>& wire);

  const v1::AgentReply welcome_;  // the part that is the same for all
  Context context_;
  Mutex mutex_;
  std::condition_variable_any emptied_;
  std::list<Connection> connections_ GUARDED_BY(mutex_);
  /// Each thread that finishes joins the one before it.
  std::thread last_finished_ GUARDED_BY(mutex_);
  HandshakeQueue handshakes_;
  std::list<Acceptor> acceptors_;
};

}  // namespace mtier::daemon::agent

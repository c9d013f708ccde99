// Connections that have not proved a key yet. They get no thread, little memory and little time.
// When there are too many, the oldest from the address that has the most is dropped, so that
// strangers cannot keep real clients out.
#pragma once

#include <functional>
#include <list>
#include <map>
#include <string>

#include "daemon/agent/rate_limited_log.h"
#include "daemon/agent/sockets.h"
#include "daemon/loop/event_loop.h"

namespace mtier::daemon::agent {

/// Used on the loop's thread.
class HandshakeQueue {
 public:
  /// Takes the connection's socket, or throws Failure to refuse it.
  using Admit = std::function<void(IncomingConnection&)>;

  HandshakeQueue(EventLoop& loop, std::string token, Admit admit)
      : loop_(loop), token_(std::move(token)), admit_(std::move(admit)) {}

  void Adopt(Fd socket);
  /// Tells a connection that was never adopted why.
  void Reject(const Fd& socket, const Failure& why);

 private:
  struct Pending {
    IncomingConnection connection;
    std::string host;
    std::string received;
    EventLoop::Source watch;
    EventLoop::Source timer;
  };
  using PendingRef = std::list<Pending>::iterator;

  void Read(PendingRef pending);
  void Refuse(PendingRef pending, const Failure& why);
  void Drop(PendingRef pending);
  void MakeRoom();

  EventLoop& loop_;
  const std::string token_;
  const Admit admit_;
  RateLimitedLog log_;
  std::list<Pending> queue_;  // oldest first
  std::map<std::string, size_t> count_by_host_;
};

}  // namespace mtier::daemon::agent

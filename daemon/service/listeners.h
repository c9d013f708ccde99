// The daemon's socket files. It accepts on both itself, gRPC's too: that library stops listening
// for good when it runs out of descriptors, and cannot bind a long path.
#pragma once

#include <functional>
#include <optional>
#include <string>

#include "common/fd.h"
#include "daemon/service/event_loop.h"

namespace mtier::daemon {

/// The sole right to a socket path, so that two daemons cannot each end up with one of the sockets.
class SocketLock {
 public:
  /// Creates the directory if need be. Throws Failure if another daemon holds the path.
  explicit SocketLock(const std::string& socket_path);
  ~SocketLock();

 private:
  std::string path_;
  Fd file_;
};

/// Listens at a path that a SocketLock covers, and removes the file when it goes.
class Listener {
 public:
  /// `accepted` gets each connection, non-blocking, and may throw to drop it.
  Listener(EventLoop& loop, std::string path, int type, unsigned mode,
           std::function<void(Fd)> accepted);
  ~Listener();

 private:
  void Accept();

  std::string path_;
  std::function<void(Fd)> accepted_;
  Fd socket_;
  Fd spare_;
  std::optional<EventLoop::Watch> watch_;
};

}  // namespace mtier::daemon

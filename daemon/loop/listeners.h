// The daemon's socket files. It accepts on both itself, gRPC's too: that library stops listening
// for good when it runs out of descriptors, and cannot bind a long path.
#pragma once

#include <functional>
#include <string>

#include "common/failure.h"
#include "common/fd.h"
#include "daemon/loop/event_loop.h"

namespace mtier::daemon {

/// The sole right to a socket path, so that two daemons cannot each end up with one of the sockets.
class SocketLock {
 public:
  /// Creates the directory if need be. Throws Failure if another daemon holds the path.
  explicit SocketLock(const std::string& socket_path);
  ~SocketLock();

  /// Whether the last daemon left its file behind: it was killed, or had clients that hold memory.
  static bool IsLeftAt(const std::string& socket_path);
  bool inherited() const { return inherited_; }
  /// Whether the file stays after this daemon. By default it does if it was inherited.
  void KeepFile(bool keep) { keep_file_ = keep; }

 private:
  std::string path_;
  Fd file_;
  bool inherited_ = false;
  bool keep_file_ = false;
};

/// What becomes of the connections to a listening socket.
struct AcceptPolicy {
  /// New connections are rejected this far short of the descriptor limit, so that the clients
  /// already here can go on leasing.
  unsigned headroom = 0;
  /// Gets each connection, non-blocking, and may throw to drop it.
  std::function<void(Fd)> accepted;
  /// If set, tells a connection why it is about to be closed.
  std::function<void(const Fd&, const Failure&)> rejected;
};

/// Accepts on a listening socket that does not block, even when descriptors have run out.
class Acceptor {
 public:
  Acceptor(EventLoop& loop, Fd socket, AcceptPolicy policy);

 private:
  void Accept();

  AcceptPolicy policy_;
  Fd socket_;
  Fd spare_;
  EventLoop::Source watch_;
};

/// Listens at a path that a SocketLock covers, and removes the file when it goes.
class Listener {
 public:
  Listener(EventLoop& loop, std::string path, int type, unsigned mode, AcceptPolicy policy);
  ~Listener();

 private:
  std::string path_;
  Acceptor acceptor_;
};

}  // namespace mtier::daemon

// Keeps a link to the daemon, making a new one on demand when the last has closed, and answers the
// daemon's notices on a thread of its own, so that an idle program still gives up its cache.
#pragma once

#include <functional>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "client/connection/link.h"

namespace mtier::client {

/// Thread-safe.
class Connection {
 public:
  /// Both are called on the connection's thread.
  struct Handlers {
    /// Gives up the cache of these banks, and says what is held.
    std::function<v1::Report(const std::vector<uint32_t>& trim)> notice;
    std::function<void()> closed;
  };

  struct Current {
    std::shared_ptr<Link> link;
    uint64_t epoch = 0;  // rises with each link; bank numbers hold within one
  };

  Connection(Settings settings, Handlers handlers)
      : settings_(std::move(settings)), handlers_(std::move(handlers)) {}
  ~Connection() { Silence(); }

  /// An open link. Throws Failure if none can be made.
  Current Get();

  /// Calls no handler, and never waits for the daemon, afterwards. Leases last until it is
  /// destroyed.
  void Silence();

 private:
  void Wake() const;
  void Listen();
  void Answer(Link& link) const;

  Settings settings_;
  const Handlers handlers_;

  std::mutex mutex_;
  Current current_;
  bool closing_ = false;
  PrivateFd wake_;
  std::thread thread_;
};

}  // namespace mtier::client

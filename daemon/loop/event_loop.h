#pragma once

#include <cstdint>
#include <functional>
#include <unordered_map>

#include "common/fd.h"

namespace mtier::daemon {

/// Calls handlers as descriptors become readable, on the one thread that uses it. It has no timer,
/// so an idle daemon sleeps.
class EventLoop {
 public:
  /// Stops the watching when it goes, which a handler may cause for its own or another's.
  class Watch {
   public:
    /// `fd` outlives this. `handler` does not throw, and is called again while data is left.
    Watch(EventLoop& loop, int fd, std::function<void()> handler);
    Watch(const Watch&) = delete;
    Watch& operator=(const Watch&) = delete;
    ~Watch();

    /// While set, the handler is called only for new data: it cannot take what is there.
    void SetStuck(bool stuck);

   private:
    EventLoop& loop_;
    int fd_;
    uint64_t id_;
    bool stuck_ = false;
  };

  EventLoop();

  void Run();
  /// From a handler: makes Run return.
  void Stop() { stopping_ = true; }

 private:
  Fd epoll_;
  // By id and not by descriptor, whose number may be reused within one batch of events.
  std::unordered_map<uint64_t, std::function<void()>> handlers_;
  uint64_t last_id_ = 0;
  bool stopping_ = false;
};

}  // namespace mtier::daemon

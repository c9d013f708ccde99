// Where connections wait until they have proved a key. They get no thread, little memory and little
// time, and when there are too many the oldest from the most crowded address makes way, so that
// strangers cannot keep real callers out.
#pragma once

#include <functional>
#include <list>
#include <map>
#include <optional>
#include <string>

#include "daemon/agent/caller.h"
#include "daemon/agent/quiet_log.h"
#include "daemon/loop/event_loop.h"

namespace mtier::daemon::agent {

/// Used on the loop's thread.
class Lobby {
 public:
  /// `admit` takes the caller's socket, or throws Failure to refuse it.
  Lobby(EventLoop& loop, std::string token, std::function<void(Caller&)> admit);

  void Adopt(Fd socket);
  /// Tells a connection that was never adopted why.
  void TurnAway(const Fd& socket, const Failure& why);

 private:
  struct Guest {
    Caller caller;
    std::string host;
    std::string received;
    Deadline deadline;
    std::optional<EventLoop::Watch> watch;
  };
  using GuestRef = std::list<Guest>::iterator;

  void Hear(GuestRef guest);
  void Refuse(const Caller& caller, const Failure& why);
  void MakeRoom();
  void Drop(GuestRef guest);
  void DropLate();
  void SetTimer();

  EventLoop& loop_;
  const std::string token_;
  const std::function<void(Caller&)> admit_;
  QuietLog log_;
  std::list<Guest> guests_;               // oldest first
  std::map<std::string, size_t> crowds_;  // by host
  Fd timer_;
  EventLoop::Watch timer_watch_;
};

}  // namespace mtier::daemon::agent

#pragma once

#include <sys/timerfd.h>

#include <cerrno>
#include <chrono>
#include <functional>

#include "common/failure.h"
#include "daemon/loop/event_loop.h"

namespace mtier::daemon {

/// Calls a handler on the loop's thread, once or again and again, for as long as it lives.
class Timer {
 public:
  enum class Kind { kOnce, kRepeating };

  Timer(EventLoop& loop, Kind kind, std::chrono::microseconds after, std::function<void()> handler)
      : timer_(Open(kind, after)), watch_(loop, timer_.get(), [this, handler = std::move(handler)] {
          uint64_t expiries = 0;
          if (read(timer_.get(), &expiries, sizeof expiries) > 0) handler();
        }) {}

 private:
  static Fd Open(Kind kind, std::chrono::nanoseconds after) {
    const auto seconds = std::chrono::floor<std::chrono::seconds>(after);
    const timespec time = {seconds.count(), (after - seconds).count()};
    const itimerspec plan = {kind == Kind::kRepeating ? time : timespec(), time};
    Fd timer(timerfd_create(CLOCK_MONOTONIC, TFD_NONBLOCK | TFD_CLOEXEC));
    if (!timer || timerfd_settime(timer.get(), 0, &plan, nullptr) != 0) {
      FailErrno(errno, "set a timer");
    }
    return timer;
  }

  Fd timer_;
  EventLoop::Watch watch_;
};

}  // namespace mtier::daemon

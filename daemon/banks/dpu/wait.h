#pragma once

#include <functional>

#include "common/clock.h"

namespace mtier::daemon {

/// How long a call to an agent may take.
struct Wait {
  /// Leaves room for one last silence within a client's default time-out of 30 s.
  static constexpr std::chrono::seconds kLongest{25};

  /// Throws Failure once the caller has gone or the time is up.
  void Check() const;

  std::function<bool()> cancelled = [] { return false; };
  Deadline deadline = Clock::now() + kLongest;
};

}  // namespace mtier::daemon

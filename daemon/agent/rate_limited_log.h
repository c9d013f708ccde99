#pragma once

#include <string_view>

#include "common/clock.h"
#include "common/mutex.h"

namespace mtier::daemon::agent {

/// Warnings that peers can cause as often as they like: a few each minute are logged, and the rest
/// counted. Thread-safe.
class RateLimitedLog {
 public:
  void Warn(std::string_view text);

 private:
  Mutex mutex_;
  Deadline period_ends_ GUARDED_BY(mutex_);
  size_t in_period_ GUARDED_BY(mutex_) = 0;
};

}  // namespace mtier::daemon::agent

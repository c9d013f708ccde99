#pragma once

#include <algorithm>
#include <chrono>
#include <climits>

namespace mtier {

using Clock = std::chrono::steady_clock;
using Deadline = Clock::time_point;

/// How often a waiting call checks whether its client has hung up, which signals nothing.
inline constexpr std::chrono::milliseconds kWaitSlice{50};

/// The time left, rounded up, as poll() takes it.
inline int MillisecondsUntil(Deadline deadline) {
  const auto left = std::chrono::ceil<std::chrono::milliseconds>(deadline - Clock::now());
  return static_cast<int>(std::clamp<long>(left.count(), 0, INT_MAX));
}

}  // namespace mtier
